"""
Restricts a large source to a random sample of its rows, so that a report's cost does not grow with the table.

A plain MergeTree is sampled by granule first, which skips the reading too. Other sources are read whole and thinned.
"""

import logging
import math
import re

import numpy as np

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.failures import PermanentQueryError
from airflow_kmeans.clickhouse.replies import to_matrix
from airflow_kmeans.clickhouse.scratch import count_stored_rows
from airflow_kmeans.features.encodings import is_number, unwrap_type
from airflow_kmeans.features.relation import POINT
from airflow_kmeans.features.vector import Part, Vector
from airflow_kmeans.model.model import Model
from airflow_kmeans.record import Floats
from airflow_kmeans.report.data import divide_or_zero
from airflow_kmeans.report.extras import list_extra_columns
from airflow_kmeans.scans.moments import build_moment_aggregates
from airflow_kmeans.scans.source import Source

log = logging.getLogger(__name__)

_MAX_EXACT_ROWS = 1_000_000
_MIN_SAMPLE_ROWS = 100_000
_MIN_ROWS_PER_CLUSTER = 500
# A sample above this share of the rows or of the granules saves too little.
_MAX_SHARE = 0.25
# The standard error that sampling by granule may give a column's overall mean, in the column's standard deviations.
_MAX_STANDARD_ERROR = 0.02
_MAX_COST_RATIO = 1.25
_GRANULE_ROWS = 8192
_MIN_GRANULE_COUNT = 32
_MAX_STRATUM_COUNT = 1_000_000
_PILOT_SHARE = 0.125
_ROW_OFFSET = "_part_starting_offset + _part_offset"


def sample_source(db: Connection, model: Model, source: Source) -> Source | None:
    """Return a sample of `source` with enough rows of each cluster of `model`, or None if all rows should be read."""
    smallest_size = min(size for size in model.sizes if size)
    share = max(_MIN_SAMPLE_ROWS / model.rows, _MIN_ROWS_PER_CLUSTER / smallest_size)
    if model.rows <= _MAX_EXACT_ROWS or share > _MAX_SHARE:
        return None
    try:
        granules, granule_share = _select_granules(db, model, source, share)
    except PermanentQueryError as error:  # as for a user whose column grants exclude the virtual columns
        log.info("The report cannot sample by granule, so it reads the whole source. %s", error)
        granules, granule_share = source, 1
    return _thin_rows(granules, share / granule_share).replace(size=round(share * model.rows))


def is_representative(model: Model, weights: Floats, cost: float) -> bool:
    """Return True if a sample's `weights` by cluster and its total `cost` agree with the exact ones of `model`."""
    if not weights.any():
        return False
    shares, expected = weights / weights.sum(), model.weights / model.weights.sum()
    tolerances = np.minimum(4 * _MAX_STANDARD_ERROR * np.sqrt(expected * (1 - expected)), expected / 2)
    costs = cost / weights.sum(), model.sse / model.weights.sum()
    return bool((np.abs(shares - expected) <= tolerances).all() and max(costs) <= _MAX_COST_RATIO * min(costs) + 1e-12)


def _thin_rows(source: Source, probability: float) -> Source:
    # The argument keeps ClickHouse from reusing this number for the query's other calls of randCanonical.
    condition = f"randCanonical('subsample') < {sql.format_float(probability)}"
    return source.replace(condition=sql.join_conditions(condition, source.condition))


def _select_granules(db: Connection, model: Model, source: Source, share: float) -> tuple[Source, float]:
    """
    Return `source` restricted to random granules with at least `share` of its rows, and the share that they have.

    The rows of a granule are alike in a sorted table. A pilot query measures that, and so how many granules are needed.
    """
    if not _can_skip_granules(db, model, source):
        return source, 1
    stored_rows = source.stored_rows or count_stored_rows(db, source.location)
    min_stride = max(_GRANULE_ROWS / _MAX_SHARE, stored_rows / _MAX_STRATUM_COUNT)
    stride = source.size // _query_shard_count(db, source) // _MIN_GRANULE_COUNT
    if stride < min_stride:
        return source, 1
    pilot = _thin_rows(_restrict_to_granules(source, stored_rows, stride), _PILOT_SHARE)
    row_count, standard_error = _query_sampling_error(db, model, pilot, stride)
    pilot_share = max(row_count, 1) / _PILOT_SHARE / model.rows
    factor = max(1, share / pilot_share, (standard_error / _MAX_STANDARD_ERROR) ** 2)
    stride = int(stride / factor)
    if stride < min_stride:
        return source, 1
    return _restrict_to_granules(source, stored_rows, stride), pilot_share * factor


def _can_skip_granules(db: Connection, model: Model, source: Source) -> bool:
    """Return True if `source` is a MergeTree in which no row replaces another. FINAL needs all versions of a row."""
    if source.copies:
        return True
    engine = source.engine
    if source.location.local:
        engine = db.query_row(
            "SELECT any(engine) AS local_engine FROM system.tables "
            f"WHERE concat('`', database, '`.`', name, '`') = {sql.quote_string(source.location.local)}"
        )["local_engine"]
    pattern = r"(Replicated|Shared)?MergeTree" if model.spec.execution.final else r"\w*MergeTree"
    return bool(re.fullmatch(pattern, engine))


def _query_shard_count(db: Connection, source: Source) -> int:
    """Return the number of shards of `source`. Each has its own row offsets, from 0."""
    if not source.location.cluster:
        return 1
    rows = db.query_rows(f"SELECT shardCount() AS shard_count FROM {source.location.table} LIMIT 1", {"final": 0})
    return max([1, *(row["shard_count"] for row in rows)])


def _restrict_to_granules(source: Source, stored_rows: int, stride: int) -> Source:
    """Return `source` with one pseudorandom granule from each stratum of `stride` rows. No granule spans two strata."""
    offsets = (
        f"SELECT number * {stride} + {_GRANULE_ROWS} + cityHash64(number + 1) % {stride - 2 * _GRANULE_ROWS} "
        f"FROM numbers({math.ceil(stored_rows / stride)})"
    )
    return source.replace(condition=sql.join_conditions(f"indexHint({_ROW_OFFSET} IN ({offsets}))", source.condition))


def _query_sampling_error(db: Connection, model: Model, pilot: Source, stride: int) -> tuple[int, float]:
    """Return the row count of `pilot`, and the largest standard error of a column's mean in its standard deviations."""
    rows = pilot.build_relation(model.space, model.spec.weight)
    extras = [Part(_build_number_sql(pilot, column)) for column in list_extra_columns(model)]
    values = Vector((Part(POINT, rows.vector.width, is_array=True), *extras))
    shift = np.r_[np.average(model.scaled_centroids, axis=0, weights=model.weights), np.zeros(len(extras))]
    aggregates = build_moment_aggregates(values, shift, rows.weight, allows_missing=True)
    columns = {"stratum": f"intDiv({_ROW_OFFSET}, {stride})", "rows": "count()", **aggregates.columns}
    query = rows.build_select(columns, group_by=["stratum"], order_by=["stratum"])
    reply = db.query_columns(query, {**rows.build_settings(), "compile_expressions": 0})
    row_counts = reply["rows"].to_pylist()
    if len(row_counts) < _MIN_GRANULE_COUNT / 2:  # the filter matches few granules, so their error is unknown
        return sum(row_counts), math.sqrt(1 / max(len(row_counts), 1))
    strata = aggregates.read({key: to_matrix(reply[key], values.width) for key in aggregates.columns})
    shares = divide_or_zero(strata.weights, strata.weights.sum(axis=0))
    offsets = strata.mean - (shares * strata.mean).sum(axis=0)
    variance = (shares * (strata.variance + offsets**2)).sum(axis=0)
    # The successive-difference estimator: stratification cancels a trend along the table, so that is no error.
    squared_errors = (np.diff(shares * offsets, axis=0) ** 2).sum(axis=0) / 2
    varies = variance > 1e-20 * (strata.mean**2).max(axis=0)
    return sum(row_counts), math.sqrt(np.nan_to_num(divide_or_zero(squared_errors, variance * varies)).max())


def _build_number_sql(source: Source, column: str) -> str:
    """Return SQL for `column` as a Float64: its value for a number or a date, and else a hash of it."""
    column_type = unwrap_type(source.get_type(column))
    value = source.read(column)
    if not (is_number(column_type) or column_type.startswith("Date")):
        value = f"cityHash64(toString({value})) % 1024"
    return f"ifNull(toFloat64({value}), nan)"
