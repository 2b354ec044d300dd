"""Measures an index's recall with some of its own vectors as queries."""

from dataclasses import replace

import numpy as np

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.features.relation import build_scan_settings
from airflow_kmeans.vector_search.index import (
    Compression,
    Float32Array,
    Index,
    LoadedIndex,
    format_float32_array,
    read_vectors,
)
from airflow_kmeans.vector_search.recall import DEFAULT_RECALL, DEFAULT_TOP, MEASURED_TOPS, RecallCurves
from airflow_kmeans.vector_search.search import query_nearest_rows

_QUERY_COUNT = 256
_COMPRESSED_QUERY_COUNT = 128
_SHORTLISTS = (4, 6, 10, 16, 40, 100)
_TARGET_RECALL = 0.99
_RECALL_MARGIN = 0.015
_MAX_UNMEASURED_SHARE = 0.1
_SAMPLE_COLUMNS = {"checksum": "UInt64"}
#: Added vectors are measured once there are this many. With fewer, the confidence margin would dominate the result.
ADDED_SAMPLE_SIZE = 128


def merge_unmeasured_checksums(
    db: Connection, index: Index, added_checksums: list[int], previous: Index | None
) -> set[int]:
    """Return `added_checksums` and those unmeasured checksums of `previous` that are still in `index`."""
    checksums = set(added_checksums)
    if previous and previous.unmeasured_sample_size:
        stored = f"SELECT checksum FROM {previous.get_table_path('unmeasured')}"
        remaining = f"SELECT DISTINCT checksum FROM {index.get_table_path('rows')} WHERE checksum GLOBAL IN ({stored})"
        checksums |= {row["checksum"] for row in db.query_rows(remaining)}
    return checksums


def measure_index(tables: Tables, loaded: LoadedIndex, checksums: set[int]) -> Index:
    """
    Return the index with its recall measured on all rows, on the added rows, or both, if enough of them changed.

    Added rows may be unlike those that the cells were trained on, and an average over all rows would hide their low
    recall. They are therefore measured separately, and the lowest result holds until the cells are retrained.

    :param checksums: A sample of the added vectors that have not been measured yet.
    """
    db = tables.db
    index = loaded.index
    if index.rows and index.unmeasured_rows > _MAX_UNMEASURED_SHARE * index.rows:
        index = _measure_queries(db, loaded, _sample_queries(db, loaded, _QUERY_COUNT)).replace(unmeasured_rows=0)
    if len(checksums) >= ADDED_SAMPLE_SIZE:
        queries = read_vectors(
            db, index.get_table_path("rows"), index.width, f"checksum IN {sql.format_array(checksums)}"
        ).values
        index = _measure_queries(db, replace(loaded, index=index), queries.astype(np.float32))
        return index.replace(unmeasured_sample_size=0)
    if checksums:
        tables.create(index.tables["unmeasured"], _SAMPLE_COLUMNS)
        db.insert(
            index.get_table_path("unmeasured"), _SAMPLE_COLUMNS, [{"checksum": checksum} for checksum in checksums]
        )
    return index.replace(unmeasured_sample_size=len(checksums))


def _measure_queries(db: Connection, loaded: LoadedIndex, queries: Float32Array) -> Index:
    """Return the index with curves and a shortlist that hold for `queries` and for all earlier measurements."""
    index = loaded.index.replace(curves=loaded.index.curves.take_minimum(measure_curves(db, loaded, queries)))
    if not index.compress:
        return index
    sample = queries[np.random.default_rng(0).permutation(len(queries))[:_COMPRESSED_QUERY_COUNT]]
    measured = measure_compression(db, replace(loaded, index=index), sample)
    earlier = index.compression or measured
    shortlist, recall = max(measured.shortlist, earlier.shortlist), min(measured.recall, earlier.recall)
    return index.replace(compression=Compression(shortlist=shortlist, recall=recall))


def measure_curves(db: Connection, loaded: LoadedIndex, queries: Float32Array) -> RecallCurves:
    """Return the recall of `queries` by probe count. One scan finds the cells of all their true neighbors."""
    index = loaded.index
    columns = {str(position): _build_nearest_cells_sql(query) for position, query in enumerate(queries)}
    settings = build_scan_settings(0, index.width + 4 * len(queries))
    neighbor_cells = db.query_row(sql.build_select(columns, index.get_table_path("rows")), settings).values()
    # For each neighbour, the number of cells that lie before its own. The nearest is the query itself.
    ranks = [
        loaded.compute_cell_scores(query).argsort().argsort()[cells[1:]]
        for query, cells in zip(queries, neighbor_cells, strict=True)
    ]
    return RecallCurves.from_ranks(np.array(ranks))


def _build_nearest_cells_sql(query: Float32Array) -> str:
    """
    Return the aggregate for the cells of the rows nearest to `query`, sorted by distance bits and cell in one key.
    """
    distance = f"toUInt64(reinterpretAsUInt32(toFloat32(L2SquaredDistance(vector, {format_float32_array(query)}))))"
    return f"CAST(groupArraySorted({MEASURED_TOPS[-1] + 1})(bitShiftLeft({distance}, 16) + cell), 'Array(UInt16)')"


def measure_compression(db: Connection, loaded: LoadedIndex, queries: Float32Array) -> Compression:
    """Return the smallest shortlist with which `queries` retain `_TARGET_RECALL` of an uncompressed search's hits."""

    def query_distances(compression: Compression | None) -> list[list[float]]:
        trial = replace(loaded, index=loaded.index.replace(compression=compression))
        return [
            [hit.distance for hit in query_nearest_rows(db, trial, query, DEFAULT_TOP, DEFAULT_RECALL)]
            for query in queries
        ]

    exact = query_distances(None)
    for shortlist in _SHORTLISTS:
        pairs = zip(query_distances(Compression(shortlist=shortlist, recall=1)), exact, strict=True)
        is_retained = [
            distance <= exact_distances[-1]
            for hit_distances, exact_distances in pairs
            for distance in hit_distances[1:]
        ]
        recall = float(np.mean(is_retained or [True]))
        if recall >= _TARGET_RECALL:
            break
    return Compression(shortlist=shortlist, recall=recall - _RECALL_MARGIN)


def _sample_queries(db: Connection, loaded: LoadedIndex, count: int) -> Float32Array:
    """Return the `count` vectors with the highest checksums. Training samples take the lowest."""
    rows = loaded.index.get_table_path("rows")
    condition = f"checksum GLOBAL IN (SELECT DISTINCT checksum FROM {rows} ORDER BY checksum DESC LIMIT {count})"
    return read_vectors(db, rows, loaded.index.width, condition).values.astype(np.float32)
