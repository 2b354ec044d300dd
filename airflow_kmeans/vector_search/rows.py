"""Writes the rows of one build: the unchanged rows of the previous build, and the source's new or changed rows."""

from typing import NamedTuple

from airflow_kmeans.algorithms.kmeans.centroids import Centroids
from airflow_kmeans.algorithms.kmeans.distances import get_distance
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.deployments import Layout
from airflow_kmeans.clickhouse.results import ResultTable, StagingTable
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.relation import POINT
from airflow_kmeans.model.model import Model
from airflow_kmeans.registry.indexes import LOCAL_SUFFIX
from airflow_kmeans.scans.source import Source
from airflow_kmeans.vector_search.cells import fill_cells, train_cells
from airflow_kmeans.vector_search.index import GRANULE_READ_SETTINGS, Index, LoadedIndex
from airflow_kmeans.vector_search.measurement import ADDED_SAMPLE_SIZE

# A search reads whole granules. Small ones waste little of a cell, and a compressed search reads single vectors.
_GRANULE_ROWS = 32
_COMPRESSED_GRANULE_ROWS = 2
# Up to this many stale rows are deleted from hard-linked parts. With more, the remaining rows are copied.
_MAX_DELETED_ROWS = 5000


class RowChanges(NamedTuple):
    """How a build differs from the previous one. `added_checksums` is a sample, and empty for a first build."""

    added_count: int
    removed_count: int
    added_checksums: list[int]


def write_rows(
    tables: Tables, model: Model, source: Source, index: Index, previous: Index | None
) -> tuple[LoadedIndex, RowChanges]:
    """
    Write the rows of `source` into `index`. Return it with its cells and size, and the changes since `previous`.

    :raises KMeansError: If there is no `previous` build and `source` has no valid vector.
    """
    table = _describe_rows_table(tables, index)
    rows = source.build_relation(index.space, None)
    table.ensure_columns()
    key_columns = {"checksum": rows.vector.hash, "id": sql.quote_identifier(index.id_column)}
    key = _build_key_sql(**key_columns)
    suffix = LOCAL_SUFFIX if table.on_shards else ""
    is_new = "1"
    removed_count = 0
    if previous:
        previous_table = previous.tables["rows"] + suffix
        is_new = f"{key} GLOBAL NOT IN (SELECT {_build_key_sql()} FROM {tables.qualify_name(previous_table)})"
    # A search probes by Euclidean distance, so rows are assigned by it regardless of the model's algorithm.
    centroids = Centroids(centroids=model.scaled_centroids, distance=get_distance("euclidean"))
    assignment = centroids.allow_float32().assign(rows)
    columns = {"cell": assignment.cluster, **key_columns, "vector": index.build_stored_vector_sql(POINT)}
    query = rows.build_select(columns, definitions=assignment.definitions, where=is_new, on_shard=table.on_shards)
    with table.stage_rows(query, rows.build_settings(model.k)) as staged_rows:
        added_count = staged_rows.query_totals({"rows": "count()"})["rows"]
        if previous:
            current = rows.build_select({"key": key}, on_shard=table.on_shards)
            removed_count = sum(_copy_unchanged_rows(part, previous_table, current) for part in table.parts)
        row_count = index.rows + added_count - removed_count
        if not (row_count or previous):
            raise KMeansError(f"{source.name} has no row with a valid vector, so there is nothing to index.")
        cells = index.cells or train_cells(index, staged_rows, model.scaled_centroids - index.mean)
        loaded = LoadedIndex.load_tables(tables.db, index.replace(cells=cells, rows=row_count))
        fill_cells(loaded, staged_rows)
        return loaded, RowChanges(added_count, removed_count, _sample_checksums(staged_rows) if previous else [])


def _sample_checksums(staging_table: StagingTable) -> list[int]:
    """Return up to `ADDED_SAMPLE_SIZE` distinct checksums of `staging_table`: the lowest, a uniform sample."""
    checksums: set[int] = set()
    for part in staging_table.table.parts:
        query = f"SELECT DISTINCT checksum FROM {part.tables.qualify_name(staging_table.name)} ORDER BY checksum"
        checksums |= {row["checksum"] for row in part.tables.db.query_rows(f"{query} LIMIT {ADDED_SAMPLE_SIZE}")}
    return sorted(checksums)[:ADDED_SAMPLE_SIZE]


def _describe_rows_table(tables: Tables, index: Index) -> ResultTable:
    columns = {"cell": "UInt16", "checksum": "UInt64", "id": index.id_type, "vector": "Array(Float32)"}
    granule = _COMPRESSED_GRANULE_ROWS if index.compress else _GRANULE_ROWS
    settings = {**GRANULE_READ_SETTINGS, "index_granularity": granule, "default_compression_codec": "NONE"}
    name = index.tables["rows"]
    return ResultTable(
        tables, name, columns, Layout("cell, checksum", settings=settings), name + LOCAL_SUFFIX, index.cluster
    )


def _build_key_sql(checksum: str = "checksum", id: str = "id") -> str:
    """Return SQL for a hash that changes with a row's id or its vector."""
    return f"cityHash64(toString(tuple({id})), {checksum})"


def _copy_unchanged_rows(part: ResultTable, previous_table: str, current_keys: str) -> int:
    """Fill `part` with the rows of `previous_table` that are in `current_keys`, and return the count of the others."""
    tables = part.tables
    stored = part.tables.qualify_name(previous_table)
    totals = {"count": "count()", "keys": f"groupArray({_MAX_DELETED_ROWS})({_build_key_sql()})"}
    count, keys = tables.db.query_row(
        sql.build_select(totals, stored, where=f"{_build_key_sql()} NOT IN ({current_keys})")
    ).values()
    if count > _MAX_DELETED_ROWS:
        tables.db.insert_select(part.path, f"SELECT * FROM {stored} WHERE {_build_key_sql()} IN ({current_keys})")
    elif tables.db.query_rows(f"SELECT 1 FROM {stored} LIMIT 1"):
        tables.alter_partitions(part.name, [f"REPLACE PARTITION tuple() FROM {stored}"], previous_table)
        if keys:
            tables.delete(part.name, f"{_build_key_sql()} IN {sql.format_array(keys)}")
    return int(count)
