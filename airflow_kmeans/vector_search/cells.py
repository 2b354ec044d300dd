"""Splits each of a model's clusters into cells, and assigns rows to them."""

import math

import numpy as np

from airflow_kmeans.algorithms.clusters import build_argmin_aliases
from airflow_kmeans.algorithms.kmeans.quick import run_quick_kmeans
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.results import ResultTable, StagingTable
from airflow_kmeans.features.relation import build_scan_settings
from airflow_kmeans.record import Floats
from airflow_kmeans.vector_search.index import (
    BATCH_VALUES,
    CENTROID_COLUMNS,
    CENTROID_LAYOUT,
    Index,
    LoadedIndex,
    format_float32_array,
    query_cell_sizes,
    read_vectors,
    split_into_batches,
    write_centroids,
)

MAX_CELLS = 65_536
# With more cells a search reads fewer rows but more ranges. This balances the two.
_CELLS_PER_SQRT_ROWS = 4
_MIN_ROWS_PER_CELL = 64
_SAMPLE_PER_CELL = 40
# Each of a cluster's rows is measured against each of its cells, in one query that holds their centroids.
_MAX_CELLS_PER_CLUSTER = 1024
_CLUSTERS_PER_INSERT = 64


def train_cells(index: Index, staged_rows: StagingTable, centers: Floats) -> list[int]:
    """
    Store the centroids of the cells of `index`, and return each cluster's cell count, proportional to its size.

    :param staged_rows: The rows, with their cluster's index in the column `cell`.
    :param centers: The clusters' centroids in the stored form.
    """
    tables = staged_rows.table.tables
    parts = [part.tables for part in staged_rows.table.parts]
    sizes = np.sum(
        [query_cell_sizes(part.db, part.qualify_name(staged_rows.name), len(centers)) for part in parts], axis=0
    )
    row_count = int(sizes.sum())
    target_count = index.wanted_cells or min(
        _CELLS_PER_SQRT_ROWS * math.isqrt(row_count), row_count // _MIN_ROWS_PER_CELL, MAX_CELLS
    )
    max_cells = min(_MAX_CELLS_PER_CLUSTER, BATCH_VALUES // index.width)
    cell_counts = np.minimum(1 + sizes * max(target_count - len(centers), 0) // row_count, max_cells)

    def split_cluster(cluster: int) -> Floats:
        count = int(cell_counts[cluster])
        if count == 1:
            return centers[[cluster]]
        size = min(_SAMPLE_PER_CELL * count, 2 * BATCH_VALUES // index.width)
        where = f"cell = {cluster}"
        size_per_part = size // len(parts) + 1
        samples = [
            read_vectors(part.db, part.qualify_name(staged_rows.name), index.width, where, size_per_part).values
            for part in parts
        ]
        return run_quick_kmeans(np.concatenate(samples), count, seed=cluster)

    tables.create(index.tables["centroids"], CENTROID_COLUMNS, CENTROID_LAYOUT)
    counts: list[int] = []
    for clusters in split_into_batches(range(len(centers)), cell_counts * index.width):
        centroids = list(map(split_cluster, clusters))
        write_centroids(
            tables.db, index.get_table_path("centroids"), np.concatenate(centroids), first_position=sum(counts)
        )
        counts += map(len, centroids)
    return counts


def fill_cells(loaded: LoadedIndex, staged_rows: StagingTable) -> None:
    """Insert each of `staged_rows` into its target table, in the nearest cell of its cluster in `loaded`."""
    index = loaded.index
    counts = np.array(index.cells)
    starts = np.cumsum(counts) - counts

    def fill_part(part: ResultTable) -> None:
        db = part.tables.db
        staging_path = part.tables.qualify_name(staged_rows.name)

        def build_rows_sql(cell: str, where: str, definitions: dict[str, str] = {}) -> str:
            columns = {column: column for column in part.columns} | {"cell": cell}
            return sql.build_select(columns, staging_path, definitions=definitions, where=where)

        def build_split_sql(cluster: int) -> str:
            centroids = loaded.centroids[starts[cluster] :][: counts[cluster]]
            scores = sql.format_array(
                f"L2SquaredDistance(vector, {format_float32_array(centroid)})" for centroid in centroids
            )
            definitions, nearest, _ = build_argmin_aliases(scores, "cell")
            return f"({build_rows_sql(f'{starts[cluster]} + {nearest}', f'cell = {cluster}', definitions)})"

        sizes = query_cell_sizes(db, staging_path, len(counts))
        unsplit = np.flatnonzero((sizes > 0) & (counts == 1))
        if len(unsplit):
            db.insert_select(
                part.path,
                build_rows_sql(f"{sql.format_array(starts)}[cell + 1]", f"cell IN {sql.format_array(unsplit)}"),
            )
        value_counts = np.maximum(counts * index.width, BATCH_VALUES // _CLUSTERS_PER_INSERT)
        for clusters in split_into_batches(np.flatnonzero((sizes > 0) & (counts > 1)), value_counts):
            settings = build_scan_settings(0, index.width + 2 * int(counts[clusters].max()))
            db.insert_select(
                part.path, f"SELECT * FROM ({' UNION ALL '.join(map(build_split_sql, clusters))})", settings
            )

    staged_rows.table.run_on_parts(fill_part)
