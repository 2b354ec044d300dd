"""Encodings of numbers: alone, or in a Tuple, an Array or a Map."""

from typing import Literal

import numpy as np

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.features.encodings.base import BaseEncoding, cast_to_float, format_number
from airflow_kmeans.features.graph import Graph, Tensor
from airflow_kmeans.features.raw_rows import TextColumn
from airflow_kmeans.features.vector import Part
from airflow_kmeans.record import Floats


class Number(BaseEncoding):
    """
    One number.

    :param long_tailed: It has a logarithm because a run found a long tail, and not because the spec asks for one.
    """

    kind: Literal["number"] = "number"
    long_tailed: bool = False

    def build_graph(self, graph: Graph) -> Tensor:
        return graph.read_scalar(self.input_name)

    def with_automatic_log(self) -> "Number":
        """Return this encoding with a logarithm that the spec did not request."""
        return self.replace(feature=self.feature.model_copy(update={"log": True}), long_tailed=True)


class Tuple(BaseEncoding):
    """One dimension for each element of a Tuple."""

    kind: Literal["tuple"] = "tuple"
    elements: tuple[str, ...]

    @property
    def dimensions(self) -> list[str]:
        return [f"{self.label}.{element}" for element in self.elements]

    def build_parts(self, column: str) -> list[Part]:
        return [Part(cast_to_float(f"tupleElement({column}, {index + 1})")) for index in range(len(self.elements))]

    def build_graph(self, graph: Graph) -> Tensor:
        return graph.read_array(self.input_name, self.width)


class Array(BaseEncoding):
    """One dimension for each element of an Array or a QBit. An empty array counts as missing."""

    kind: Literal["array"] = "array"
    element_type: str
    length: int = 0

    @property
    def dimensions(self) -> list[str]:
        return [f"{self.label}[{index + 1}]" for index in range(self.length)]

    @property
    def width(self) -> int:
        return self.length

    @property
    def is_float32(self) -> bool:
        """Whether `build_floats_sql` gives an array of Float32."""
        return self.element_type in ("Float32", "BFloat16") or (
            self.element_type.startswith("QBit") and "Float64" not in self.element_type
        )

    def build_floats_sql(self, column: str) -> str:
        """Return SQL for `column` as an array of Float32 or Float64. `element_type` is QBit(...) for a QBit."""
        if self.element_type in ("Float32", "Float64"):
            return column
        if self.element_type == "BFloat16" or self.element_type.startswith("QBit"):
            return f"CAST({column}, 'Array({'Float32' if self.is_float32 else 'Float64'})')"
        return f"arrayMap(_km_element -> {cast_to_float('_km_element')}, {column})"

    def build_parts(self, column: str) -> list[Part]:
        return [Part(self.build_floats_sql(column), self.length, is_array=True, ragged=True)]

    def build_graph(self, graph: Graph) -> Tensor:
        return graph.read_array(self.input_name, self.width)


class Map(BaseEncoding):
    """
    One dimension for each common key of a Map. A key that a row lacks counts as 0.

    :param values: The common keys, as text, out of about `all_keys`.
    """

    kind: Literal["map"] = "map"
    text_keys: bool
    values: tuple[str, ...] = ()
    all_keys: int = 0

    @property
    def dimensions(self) -> list[str]:
        return [f"{self.label}[{key}]" for key in self.values]

    def build_texts_sql(self, column: str) -> str:
        """Return SQL for a row's keys, as an array of text."""
        return f"arrayMap(_km_key -> toString(_km_key), mapKeys({column}))"

    def build_amounts_sql(self, column: str) -> str:
        """Return SQL for a row's values, in the order of `build_texts_sql`."""
        return f"arrayMap(_km_amount -> ifNull(toFloat64(_km_amount), 0.), mapValues({column}))"

    def encode_texts(self, column: TextColumn) -> Floats:
        """Return what `build_parts` gives for the rows of `column`."""
        values = np.zeros((len(column.lengths), len(self.values) + 1))
        cells = column.row_indexes * values.shape[1] + column.find_value_indexes(self.values, len(self.values))
        cells, first_entries = np.unique(cells, return_index=True)  # of two equal keys, the first counts
        values.flat[cells] = column.amounts[first_entries]
        return values[:, :-1]

    def build_parts(self, column: str) -> list[Part]:
        if not self.text_keys:
            column = f"mapFromArrays({self.build_texts_sql(column)}, mapValues({column}))"
        return [Part(f"ifNull(toFloat64({column}[{sql.quote_string(key)}]), 0.)") for key in self.values]

    def describe(self, values: Floats) -> str:
        largest = np.argsort(-np.abs(values), kind="stable")[:4]
        text = ", ".join(f"{self.values[index]}: {format_number(values[index])}" for index in largest)
        return f"{text}, ..." if len(values) > len(largest) else text
