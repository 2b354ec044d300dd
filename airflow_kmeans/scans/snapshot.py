"""A copy of the source's inputs, so that every pass reads the same rows, and reads them quickly."""

import re
from collections.abc import Sequence

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.column_types import get_storable_type
from airflow_kmeans.clickhouse.scratch import Scratch, count_stored_rows
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings import Array, build_encoding
from airflow_kmeans.features.inputs import build_input_sql
from airflow_kmeans.features.relation import ARRAY_BLOCK_ROWS
from airflow_kmeans.scans.source import Source
from airflow_kmeans.spec import MAX_DIMENSIONS, Feature, KMeansSpec

_PURPOSE = "snapshot"
_APPROVAL = f"{_PURPOSE}_approved"
_MAX_CHEAP_COPY_ROWS = 500_000
# A filter that may select other rows in each scan, or that runs a query of its own each time.
_VOLATILE_FILTER = r"(?i)\b(rand\w*|now\w*|today|yesterday|select)\b"
_PLAIN_ENGINES = ("MergeTree", "ReplicatedMergeTree", "SharedMergeTree", "Distributed")


def needs_snapshot(scratch: Scratch, source: Source, spec: KMeansSpec) -> bool:
    """Return True if a copy of the rows saves work, or is needed for a consistent result."""
    if source.is_query:  # it may be slow, and may give other rows each time
        return True
    if spec.execution.read == "snapshot" and not scratch.can_colocate(source.location):
        raise KMeansError(
            f"A snapshot of the Distributed table {source.name} must sit on its shards. "
            "Give a connection for each shard, or set read to 'auto'."
        )
    if spec.execution.read != "auto":
        return spec.execution.read == "snapshot"
    is_filtered = source.condition != "1"
    saves_work = source.engine not in _PLAIN_ENGINES or (
        is_filtered and bool(spec.moved_threshold or spec.init != "auto")
    )
    # A copy makes the labels agree with the sizes on a table that is being written. For a large one it would cost more
    # than the fit, so there the labels are checked instead.
    keeps_labels_exact = spec.id_column and source.size <= _MAX_CHEAP_COPY_ROWS
    is_needed = keeps_labels_exact or re.search(_VOLATILE_FILTER, spec.where or "")
    if not (saves_work or is_needed) or not scratch.can_colocate(source.location):
        return False
    return scratch.has_disk_space(source.location, source.size * _estimate_row_bytes(scratch, source))


def _estimate_row_bytes(scratch: Scratch, source: Source) -> float:
    if not any("Array" in type_name or "String" in type_name for type_name in source.types.values()):
        return 8.0 * sum(1 + type_name.count(",") for type_name in source.types.values())
    first_rows = source.build_select({"bytes": f"byteSize({', '.join(source.types)})"}, limit=1000)
    query = f"SELECT avgOrDefault({sql.get_output_alias('bytes')}) AS bytes FROM ({first_rows})"
    return float(scratch.db.query_row(query)["bytes"])


def find_snapshot(scratch: Scratch, source: Source, size: int) -> Source | None:
    """Return the approved snapshot of `source`, if any. One without `size` rows, as after a power loss, is dropped."""
    location = scratch.find(_APPROVAL) and scratch.find(_PURPOSE, source.location.cluster)
    if not location:
        return None
    if count_stored_rows(scratch.db, location) != size:
        drop_snapshot(scratch)
        return None
    return source.replace(
        location=location, condition="1", copies=_get_copy_columns(source), size=size, stored_rows=size
    )


def approve_snapshot(scratch: Scratch) -> None:
    """Let other tasks use the snapshot, once it is known to hold the run's rows."""
    scratch.create_marker(_APPROVAL)


def take_snapshot(scratch: Scratch, source: Source, unchecked_features: Sequence[Feature] = ()) -> Source:
    """
    Copy the inputs of `source` to a scratch table in their own types, and return that as a source.

    :param unchecked_features: The copy fails at the first block where one of these exceeds `MAX_DIMENSIONS`.
    """
    copies = _get_copy_columns(source)
    origin = source.location
    arrays = [feature for feature in unchecked_features if _is_number_array(feature, source.get_type(feature))]
    guards = {build_input_sql(feature): _build_length_guard(feature) for feature in arrays}
    query = sql.build_select(
        {copy: guards.get(expression, expression) for expression, copy in copies.items()},
        origin.local or origin.table,
        where=source.condition,
    )
    columns = {copy: get_storable_type(source.types[expression]) for expression, copy in copies.items()}
    settings = {"max_block_size": ARRAY_BLOCK_ROWS} if arrays else {}
    location = scratch.fill(_PURPOSE, columns, query, cluster=origin.cluster, settings=settings)
    size = count_stored_rows(scratch.db, location)
    return source.replace(location=location, condition="1", copies=copies, size=size, stored_rows=size)


def drop_snapshot(scratch: Scratch) -> None:
    """Drop the snapshot in `scratch`, if it exists."""
    scratch.drop(_PURPOSE)


def _is_number_array(feature: Feature, column_type: str) -> bool:
    return column_type.startswith("Array(") and isinstance(build_encoding(feature, column_type), Array)


def _build_length_guard(feature: Feature) -> str:
    """Return SQL for the feature's array, which throws if its length exceeds `MAX_DIMENSIONS`."""
    array = build_input_sql(feature)
    message = f"The feature {feature.label!r} has too many dimensions: the limit is {MAX_DIMENSIONS:,}. Use fewer."
    guard = f"throwIf(length({array}) > {MAX_DIMENSIONS}, {sql.quote_string(message)})"
    return f"if({guard}, [], {array})"


def _get_copy_columns(source: Source) -> dict[str, str]:
    return {expression: f"input_{index}" for index, expression in enumerate(source.types)}
