"""The graph that finds a category's value in its vocabulary."""

from collections.abc import Sequence

import numpy as np

from airflow_kmeans.clickhouse.column_types import unwrap_type
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings.base import is_number
from airflow_kmeans.features.graph import Graph, Tensor

# A string tensor has no NULL. These stand for it: the empty string, and what onnxruntime makes of Python's nulls.
_NULL_TEXTS = ("", "None", "nan", "<NA>")
_NULL_INDEX = -2
_MAX_EXACT_INTEGER = 2**53


def build_index_graph(graph: Graph, column: str, values: Sequence[str], unknown: int) -> Tensor:
    """
    Return the index in `values` of each row of `column`, as a double, with NaN for a missing value.

    :param unknown: The index for a value that is not among `values`.
    :raises KMeansError: If `column` is numeric, and a double cannot hold one of `values`.
    """
    column_type = graph.column_types.get(column, "Nullable(String)")  # format 1 stored no types of categories
    if not is_number(column_type):
        return look_up_texts(graph.read_scalar(column, str), values, unknown, is_nullable="Nullable" in column_type)
    if "Float" not in column_type and any(abs(float(value)) >= _MAX_EXACT_INTEGER for value in values):
        raise KMeansError(f"The codes in {column!r} are too large for a double. Convert them with toString in a view.")
    numbers, keys = graph.read_scalar(column), np.array(values, float)
    if unwrap_type(column_type) == "Float32":  # the input 0.1 and the text "0.1" both mean the nearest Float32
        numbers = numbers.apply("Cast", to=np.dtype(np.float32)).cast_to_float()
        keys = keys.astype(np.float32).astype(float)
    return _look_up_numbers(numbers, keys, unknown)


def look_up_texts(texts: Tensor, values: Sequence[str], unknown: int, *, is_nullable: bool) -> Tensor:
    """Return `build_index_graph` for `texts`. If `is_nullable`, those of `_NULL_TEXTS` not in `values` are missing."""
    table = dict.fromkeys(_NULL_TEXTS, _NULL_INDEX if is_nullable else unknown)
    table |= {value: index for index, value in enumerate(values)}
    indexes = texts.apply(
        "LabelEncoder", keys_strings=list(table), values_int64s=list(table.values()), default_int64=unknown
    )
    return indexes.equals(_NULL_INDEX).select(np.nan, indexes.cast_to_float())


def _look_up_numbers(numbers: Tensor, keys: np.ndarray, unknown: int) -> Tensor:
    """Return `build_index_graph` for `numbers`. NaN is missing, unless it is one of `keys`."""
    nan_index = float(np.isnan(keys).argmax()) if np.isnan(keys).any() else np.nan
    keys = np.append(keys, np.nan)  # it equals no number, and keeps the table from being empty
    order = np.argsort(keys)
    index = numbers.find_interval(keys[order]).look_up(order)
    known_index = numbers.equals(index.look_up(keys)).select(index.cast_to_float(), float(unknown))
    return numbers.equals(numbers).select(known_index, nan_index)
