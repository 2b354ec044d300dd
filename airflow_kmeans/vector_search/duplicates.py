"""Finds the groups of rows that lie within a distance of each other."""

import logging
import math
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from clickhouse_connect.driver.client import Client

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.deployments import Layout
from airflow_kmeans.clickhouse.results import ResultTable
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings import Array, Encoding
from airflow_kmeans.features.relation import build_scan_settings
from airflow_kmeans.features.space import Space
from airflow_kmeans.model.model import Model
from airflow_kmeans.record import Record
from airflow_kmeans.registry.indexes import get_index_view_name, get_table_prefix
from airflow_kmeans.registry.outputs import get_duplicates_table_name
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import read_model
from airflow_kmeans.scans.ids import check_ids
from airflow_kmeans.scans.source import Source, use_database
from airflow_kmeans.vector_search.components import find_components
from airflow_kmeans.vector_search.index import (
    GRANULE_READ_SETTINGS,
    Index,
    read_centroids,
    require_index,
    resolve_model_name,
)
from airflow_kmeans.vector_search.source import get_indexed_source, upgrade_index

log = logging.getLogger(__name__)

_GROUP_COLUMNS = {"checksum": "UInt64", "leader": "UInt64"}
_ROWS_PER_INSERT = 200_000
_POINT_COLUMNS = {"cell": "UInt16", "checksum": "UInt64", "vector": "Array(Float64)"}
_POINT_LAYOUT = Layout("cell, checksum", settings={**GRANULE_READ_SETTINGS, "index_granularity": 64})
# The index's Float32 vectors are compared only if their rounding error is at most this share of the radius.
_MAX_RELATIVE_ERROR = 1e-4


class Duplicates(Record):
    """
    The result of `find_duplicates`.

    :param table: The output table, as `database.table`.
    :param rows: The number of ids in it.
    :param duplicates: The number of ids whose `keep_id` is another id.
    :param groups: The number of groups with two or more rows.
    """

    table: str
    rows: int
    duplicates: int
    groups: int


def find_duplicates(
    client: Client, name: str | Model, within: float, *, into: str | None = None, database: str | None = None
) -> Duplicates:
    """
    Write a table with each `id` of an index's source and its `keep_id`, which is the smallest id of its group.

    Two rows are in one group if they lie within the distance of each other, or if a chain of such pairs joins them.

    :param client: A ClickHouse client.
    :param name: A model or its name, for which `build_index` was called.
    :param within: The largest distance between duplicates, as `search` returns it. 0 finds equal feature values.
    :param into: The table whose rows are replaced, or `database.table`. By default `kmeans_duplicates_<name>`.
    :param database: The spec's `database`. By default the connection's.
    :return: The table's name and the counts.
    :raises KMeansError: If there is no index, `within` is negative, an id repeats, or `into` is an unrelated table.
    """
    name, database = resolve_model_name(name, database)
    return write_duplicates(Store(Connection(client), database), name, within, into)


def write_duplicates(store: Store, name: str, within: float, into: str | None = None) -> Duplicates:
    """Run `find_duplicates` on an open `store`, with the same arguments, result and errors."""
    if not 0 <= within < math.inf:
        raise KMeansError(f"within must be a distance of 0 or more, not {within!r}.")
    database, table = sql.split_table(into) if into else (None, get_duplicates_table_name(name))
    tables = Tables(store.db, database or store.database)
    if tables.filter_existing(table) and list(tables.query_column_types(table)) != ["id", "keep_id"]:
        raise KMeansError(f"into='{tables.database}.{table}' has other columns than id and keep_id. Use another table.")
    require_index(store.tables, name)
    with store.acquire_lease(get_index_view_name(name)):  # a build would drop the tables that this reads
        index = upgrade_index(store.tables, require_index(store.tables, name))
        source = get_indexed_source(index)
        spec = read_model(store, name, index.version).spec
        store = store.with_connection(store.db.with_limits(spec.execution))
        db = store.db
        tables = Tables(db, tables.database)
        with use_database(db, index.lookup_database):
            check_ids(db, source, spec)
        target = ResultTable(tables, table, {"id": index.id_type, "keep_id": index.id_type})
        tables.create_database()
        target.ensure_columns()
        with (
            use_database(db, index.lookup_database),
            _prepare_groups_query(store.tables, index, source, within) as groups_query,
            target.stage_rows(_build_keep_ids_sql(groups_query), build_scan_settings(0, index.width)) as staging_table,
        ):
            duplicate_counts = {"duplicates": "countIf(id != keep_id)", "groups": "uniqExactIf(keep_id, id != keep_id)"}
            counts = staging_table.query_totals({"rows": "count()", **duplicate_counts})
            staging_table.replace()
    result = Duplicates(table=f"{tables.database}.{table}", **counts)
    log.info("Found %s duplicates in %s groups", f"{result.duplicates:,}", f"{result.groups:,}")
    return result


def _build_keep_ids_sql(groups_query: str) -> str:
    """Return the query for `id` and `keep_id`. A row without a valid point keeps itself."""
    return f"SELECT id, if(is_valid, min(id) OVER (PARTITION BY is_valid, group_key), id) FROM ({groups_query})"


@contextmanager
def _prepare_groups_query(tables: Tables, index: Index, source: Source, within: float) -> Iterator[str]:
    """Yield a query for `id`, `is_valid` and `group_key` of each current source row, and then drop its tables."""
    # A dimension that was constant at the fit has factor 0. It is compared in the source's units instead.
    space = index.space.replace(factor=np.where(index.space.factor == 0, 1, index.space.factor))

    def build_rows_sql(key: str) -> str:
        rows = source.build_select(
            {"id": source.read(index.id_column), "is_valid": space.build_valid_sql(source.read), "key": key}
        )
        columns = ", ".join(f"{sql.get_output_alias(column)} AS {column}" for column in ("id", "is_valid", "key"))
        return f"(SELECT {columns} FROM ({rows})) AS source_rows"

    if within == 0:
        values = ", ".join(_build_value_sql(encoding, source.read(encoding.feature)) for encoding in space.encodings)
        yield f"SELECT id, is_valid, key AS group_key FROM {build_rows_sql(f'sipHash128({values})')}"
        return

    db = tables.db
    prefix = f"{get_table_prefix(index.name, index.version)}{uuid.uuid4().hex[:8]}"
    groups_table, points_table = f"{prefix}_groups", f"{prefix}_points"
    radius = math.sqrt(2 * within) if space.unit_length else within
    max_norm = db.query_row(f"SELECT max(L2Norm(vector)) AS norm FROM {index.get_table_path('rows')}")["norm"]
    rounding_error = max_norm * float(np.finfo(np.float32).eps)
    try:
        if index.space.factor.all() and rounding_error <= _MAX_RELATIVE_ERROR * radius:
            vectors_path = index.get_table_path("rows")
            radius += rounding_error
        else:
            _write_exact_points(tables, points_table, index, source, space)
            vectors_path = tables.qualify_name(points_table)
        members = find_components(db, vectors_path, read_centroids(db, index.get_table_path("centroids")), radius)
        tables.create(groups_table, _GROUP_COLUMNS)
        for start in range(0, len(members), _ROWS_PER_INSERT):
            pairs = members[start : start + _ROWS_PER_INSERT].tolist()
            rows = [dict(zip(_GROUP_COLUMNS, pair, strict=True)) for pair in pairs]
            db.insert(tables.qualify_name(groups_table), _GROUP_COLUMNS, rows)
        yield (
            "SELECT id, is_valid, if(ifNull(leader, 0) = 0, key, leader) AS group_key "
            f"FROM {build_rows_sql(space.build_point(source.read).hash)} "
            f"LEFT ANY JOIN {tables.qualify_name(groups_table)} AS groups ON key = checksum"
        )
    finally:
        tables.drop_known(groups_table, points_table)


def _build_value_sql(encoding: Encoding, column: str) -> str:
    """Return a feature's unrounded value in a hashable type. Adding 0 turns -0.0 into 0.0."""
    if not isinstance(encoding, Array):
        return f"assumeNotNull({column} + 0)"
    if "Float" not in encoding.element_type:
        return f"toString({column})"
    return f"arrayMap(_km_value -> _km_value + 0, {encoding.build_floats_sql(column)})"


def _write_exact_points(tables: Tables, table: str, index: Index, source: Source, space: Space) -> None:
    """Create `table` with the Float64 point in `space` of each source row that is in the index, under its cell."""
    point = space.build_point(source.read)
    columns = {
        "indexed_checksum": index.space.build_point(source.read).hash,
        "checksum": point.hash,
        "vector": f"CAST({point.even_array}, 'Array(Float64)') - {sql.format_floats(index.mean)}",
    }
    points = source.build_select(columns, where=space.build_valid_sql(source.read))
    cells = f"SELECT checksum, any(cell) AS cell FROM {index.get_table_path('rows')} GROUP BY checksum"
    query = (
        f"SELECT cell, {sql.get_output_alias('checksum')}, {sql.get_output_alias('vector')} FROM ({points}) AS points "
        f"ALL INNER JOIN ({cells}) AS cells ON {sql.get_output_alias('indexed_checksum')} = checksum"
    )
    tables.create(table, _POINT_COLUMNS, _POINT_LAYOUT)
    tables.db.insert_select(tables.qualify_name(table), query, build_scan_settings(0, index.width))
