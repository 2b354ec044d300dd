"""Labels a pandas, Polars or Arrow table by running a model's SQL in embedded ClickHouse."""

import re
import tempfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import numpy as np

from airflow_kmeans.clickhouse import settings, sql
from airflow_kmeans.clickhouse.view_types import get_widest_type
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings import is_number, unwrap_type
from airflow_kmeans.model.labelling import Labeller
from airflow_kmeans.scans.source import suggest_name

try:
    import chdb
    import pyarrow as pa
except ImportError:
    raise KMeansError("Labelling a frame needs embedded ClickHouse. Run: pip install 'airflow-kmeans[local]'") from None

_POSITION_COLUMN = "_km_position"
_NUMBERS_PER_BLOCK = 2**21


def label_frame(labeller: Labeller, frame: Any, column_types: Mapping[str, str], time_zone: str) -> Any:
    """
    Return a frame of the same library and order, with the columns of a prediction added.

    :param column_types: The types that the source's columns had, as which the frame's values are read.
    :param time_zone: The zone of the source's times that had none of their own.
    :raises KMeansError: If `frame` is of another type, or a feature's column is missing or unreadable.
    """
    libraries = {base.__module__.partition(".")[0] for base in type(frame).__mro__}
    if isinstance(frame, pa.Table):
        names, to_arrow = frame.column_names, frame.select
    elif "pandas" in libraries and frame.ndim == 2:
        names, to_arrow = (
            list(frame.columns),
            lambda columns: pa.Table.from_pandas(frame[columns], preserve_index=False),
        )
    elif "polars" in libraries and hasattr(frame, "hstack"):
        names, to_arrow = frame.columns, lambda columns: frame[columns].to_arrow()
    else:
        raise KMeansError(f"predict takes a pandas or Polars DataFrame or an Arrow Table, not {type(frame).__name__}.")
    try:
        inputs = to_arrow(_select_input_columns(labeller, [name for name in names if isinstance(name, str)]))
    except (pa.ArrowException, ValueError) as error:
        raise KMeansError(f"A feature's column in the frame cannot be read: {error}") from None

    labels = _compute_labels(labeller, inputs, column_types, time_zone)
    if isinstance(frame, pa.Table):
        labelled = frame.drop_columns([name for name in names if name in labeller.types])
        for name in labeller.types:
            labelled = labelled.append_column(name, labels[name])
        return labelled
    if "polars" in libraries:
        return frame.with_columns(type(frame)(labels))
    import pandas as pd

    nullable = {pa.uint32(): pd.UInt32Dtype(), pa.bool_(): pd.BooleanDtype()}
    return frame.assign(**{name: series.array for name, series in labels.to_pandas(types_mapper=nullable.get).items()})


def _select_input_columns(labeller: Labeller, names: list[str]) -> list[str]:
    """Return those of `names` that a feature reads."""
    features = [encoding.feature for encoding in labeller.space.encodings]
    columns = [column for feature in features for column in feature.columns]
    for column in columns:
        if column not in names:
            raise KMeansError(f"The frame has no column {column!r}. {suggest_name(column, names)}")
    expressions = "\n".join(feature.expression or "" for feature in features)
    return [name for name in names if name in columns or re.search(rf"(?<!\w){re.escape(name)}(?!\w)", expressions)]


def _compute_labels(labeller: Labeller, inputs: pa.Table, column_types: Mapping[str, str], time_zone: str) -> pa.Table:
    """Return the prediction columns for each row of `inputs`."""
    arrays = {_POSITION_COLUMN: pa.array(np.arange(len(inputs)))}
    select_list = [_POSITION_COLUMN]
    for name, column in zip(inputs.column_names, inputs.columns, strict=True):
        alias = f"_km_{len(select_list)}"
        source_type = unwrap_type(column_types.get(name, ""))
        arrays[alias] = column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
        if pa.types.is_temporal(column.type) and is_number(source_type):
            raise KMeansError(f"The frame's column {name!r} holds times, and the model was fitted on {source_type}.")
        conversion_sql = _build_conversion_sql(alias, arrays[alias].type, source_type, time_zone)
        select_list.append(f"{conversion_sql} AS {sql.quote_identifier(name)}")
    definitions, results = labeller.build_prediction_sql(standalone=True)
    block_size = _NUMBERS_PER_BLOCK // (len(labeller.space.dimensions) + 2 * len(labeller.cluster_ids))
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory, "frame.arrow"))
        table = pa.table(arrays)
        with pa.ipc.new_stream(path, table.schema) as file:
            file.write_table(table, max_chunksize=block_size)
        rows = f"(SELECT {', '.join(select_list)} FROM file({sql.quote_string(path)}, ArrowStream))"
        query = sql.build_select(results, rows, definitions=definitions, order_by=[_POSITION_COLUMN])
        return _execute_query(query, time_zone).rename_columns(list(results))


def _execute_query(query: str, time_zone: str) -> pa.Table:
    """Run a query in an in-memory engine, which can be open beside any other embedded database."""
    query_settings: settings.Settings = {
        "session_timezone": time_zone,
        "max_expanded_ast_elements": 2**30,
        "compile_expressions": 0,
    }
    with closing(chdb.connect(f":memory:?{urlencode(settings.LONG_QUERY)}")) as engine:
        try:
            reply = engine.query(settings.append_settings(query, query_settings), "ArrowStream").bytes()
        except RuntimeError as error:
            cause = re.split(r"(?i)[.:]? (?:in scope|while executing)", str(error).split("DB::Exception: ", 1)[-1])[0]
            raise KMeansError(f"The frame's columns are incompatible with the features: {cause:.600}") from None
    return pa.ipc.open_stream(reply).read_all()


def _build_conversion_sql(column: str, arrow_type: pa.DataType, source_type: str, time_zone: str) -> str:
    """Return SQL that converts a frame's `column` from `arrow_type` to the semantics of `source_type`."""
    if pa.types.is_null(arrow_type) and source_type:  # an all-null column has no type
        return f"defaultValueOfTypeName({sql.quote_string(get_widest_type(source_type))})"
    if pa.types.is_timestamp(arrow_type):
        zone_match = re.search("'.*'", source_type)
        zone = zone_match[0] if zone_match else sql.quote_string(time_zone)
        if not arrow_type.tz:  # a wall-clock time in the source's zone
            column = f"toDateTime64(toString({column}, 'UTC'), 6, {zone})"
        elif source_type.startswith("DateTime"):
            column = f"toTimeZone({column}, {zone})"
    if source_type.startswith(("Map", "Tuple", "Point")) and not pa.types.is_map(arrow_type):  # from dicts or lists
        target_type = source_type.replace("Point", "Tuple(Float64, Float64)")
        return f"JSONExtract(toJSONString({column}), {sql.quote_string(target_type)})"
    element_type = getattr(arrow_type, "value_type", None)
    if element_type is not None and (
        pa.types.is_floating(element_type) or pa.types.is_integer(element_type) or "Float" in source_type
    ):
        return f"arrayMap(_km_element -> ifNull(toFloat64(_km_element), nan), {column})"
    if source_type.startswith(("Date", "Bool", "Float32")) or (
        source_type.startswith("Enum") and pa.types.is_integer(arrow_type)
    ):
        return f"CAST({column}, {sql.quote_string(f'Nullable({source_type})')})"
    return column
