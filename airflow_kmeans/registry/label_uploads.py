"""
Writes the labels of many small groups in one scan.

The worker holds their distinct rows and assigns those. The scan joins the result to the ids by each row's hash, so
the query is the same for any number of models, and no id leaves ClickHouse.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.algorithms.points import Points
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.native import encode_row_binary
from airflow_kmeans.clickhouse.results import ResultTable, StagingTable
from airflow_kmeans.clickhouse.scratch import Scratch
from airflow_kmeans.features.preparation import convert_rows, find_usable_points
from airflow_kmeans.features.raw_rows import RawRows
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.model.model import Model
from airflow_kmeans.registry.group_labels import attach_labels, get_partition
from airflow_kmeans.registry.labels import mark_as_labeled
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import VersionKey
from airflow_kmeans.scans.group_profiles import SharedScan
from airflow_kmeans.scans.groups import build_group_index_sql
from airflow_kmeans.scans.row_reader import KEY
from airflow_kmeans.scans.sample import SampleScanner

_PURPOSE = "labels"
_UPLOADED_COLUMNS = {
    "_km_label_key": "UInt64",
    "_km_label_model": "UInt32",
    "_km_label_cluster": "UInt32",
    "_km_label_distance": "Float64",
    "_km_label_score": "Float64",
}
# Equal rows of two groups have the same hash. Adding this odd number times the group's index separates them.
_GROUP_FACTOR = 0x9E3779B97F4A7C15


def upload_labels(
    store: Store, table: ResultTable, scratch: Scratch, scan: SharedScan, models: Mapping[int, Model]
) -> set[VersionKey]:
    """
    Store the labels of `models`, whose clusters the worker can assign.

    :param table: The labels table of their family.
    :param models: By the index of their group in `scan`, which has all distinct rows of each.
    :return: The versions that have their labels now. The rows of any other have changed since `scan`.
    """
    labels = [
        _assign_rows(store.db, model, scan.profiles[index].rows, index, position)
        for position, (index, model) in enumerate(models.items())
    ]
    data = encode_row_binary([np.concatenate(column) for column in zip(*labels, strict=True)])
    del labels
    for part in table.parts:  # each has a table of the same name
        location = Scratch(part.tables.db, scratch.database, scratch.run_id).upload(_PURPOSE, _UPLOADED_COLUMNS, data)
    query = _build_join_sql(table, scan, list(models.values()), location.table)
    with table.stage_rows(query, scan.reader.settings, run_id=scratch.run_id) as staging:
        row_counts = _count_staged_rows(staging)
        keys = {(model.name, model.version) for model in models.values() if row_counts[model.name] == model.rows}
        if changed_names := [model.name for model in models.values() if row_counts[model.name] != model.rows]:
            for part in table.parts:
                part.tables.delete(staging.name, f"model_name IN {sql.format_strings(changed_names)}")
        attach_labels(staging, keys)
    mark_as_labeled(store, keys)
    return keys


def _assign_rows(db: Connection, model: Model, rows: RawRows, group_index: int, position: int) -> list[NDArray[Any]]:
    """Return the values of `_UPLOADED_COLUMNS` for the usable `rows`."""
    points = convert_rows(model.space, rows)
    is_usable = find_usable_points(model.space, points)
    points = points[is_usable]
    scanner = SampleScanner(db, Points(Sample(points, rows.weights[is_usable])), None)
    assignment = scanner.assign(model.clusters)
    scores = np.zeros(len(points))
    if model.spec.tiers:
        dimension = model.space.find_tier_dimension(model.spec.tiers)
        scores = np.linalg.norm(points, axis=1) if dimension is None else points[:, dimension]
    return [
        rows.keys[is_usable] + np.uint64(group_index * _GROUP_FACTOR % 2**64),
        np.full(len(points), position, np.uint32),
        np.array(model.cluster_ids, np.uint32)[assignment.clusters],
        assignment.distances,
        scores,
    ]


def _build_join_sql(table: ResultTable, scan: SharedScan, models: list[Model], uploaded_table: str) -> str:
    source = scan.reader.source
    id_column = models[0].spec.id_column
    assert id_column
    columns = {
        "run_group": sql.quote_string(get_partition(models[0].run_id)),
        "model_name": f"{sql.format_strings(model.name for model in models)}[_km_label_model + 1]",
        **{f"group_{index}": source.read(column) for index, column in enumerate(scan.groups[0].by)},
        "version": f"{sql.format_array(model.version for model in models)}[_km_label_model + 1]",
        "id": source.read(id_column),
        "cluster": "_km_label_cluster",
        "distance": "_km_label_distance",
        "tier_score": "_km_label_score",
    }
    rows = (table.on_shards and source.location.local) or source.location.table
    key = f"{KEY} + {build_group_index_sql(source, scan.groups)} * {_GROUP_FACTOR}"
    joined = f"{rows}\nGLOBAL ALL INNER JOIN {uploaded_table} AS _km_labels ON {key} = _km_label_key"
    return sql.build_select(columns, joined, definitions=scan.reader.definitions, where=source.condition)


def _count_staged_rows(staging: StagingTable) -> Counter[str]:
    row_counts: Counter[str] = Counter()
    for part in staging.table.parts:
        path = part.tables.qualify_name(staging.name)
        query = f"SELECT toString(model_name) AS name, count() AS row_count FROM {path} GROUP BY model_name"
        row_counts.update({row["name"]: row["row_count"] for row in part.tables.db.query_rows(query)})
    return row_counts
