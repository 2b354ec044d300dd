"""Finds the stored version that a new one continues, and compares with its stored labels."""

import math

import numpy as np

from airflow_kmeans.algorithms.statistics import CrossTable
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.model.batch_checks import explain_broken_batch
from airflow_kmeans.model.model import Model
from airflow_kmeans.registry.labels import locate_labels
from airflow_kmeans.registry.name_state import NameState
from airflow_kmeans.registry.store import Store
from airflow_kmeans.scans.source import Source

_MAX_JOINED_IDS = 1_000_000


def find_predecessor(store: Store, state: NameState) -> Model | None:
    """
    Return the version whose ids a new model continues, or None if there is none.

    That is the published version of `state`, or else the newest one that was not fitted on a broken batch.
    """
    predecessor = state.load_published(store)
    if not predecessor:
        predecessor = state.load_latest(store)
        if predecessor and predecessor.drift and predecessor.drift.against_version in state.stored_versions:
            earlier = state.load_model(store, predecessor.drift.against_version)
            predecessor = earlier if explain_broken_batch(predecessor, earlier) else predecessor
    return predecessor


def cross_tabulate_labels(store: Store, source: Source, model: Model, earlier: Model) -> CrossTable | None:
    """
    Return how the ids of `source` divide between the stored labels of `earlier` and the clusters of `model`.

    :return: None unless both have the same `id_column`. The counts of a large table are estimated from a part of it.
    """
    id_column = model.spec.id_column
    if not (id_column and id_column == earlier.spec.id_column):
        return None
    step = math.ceil(max(model.rows, earlier.rows) / _MAX_JOINED_IDS)
    relation = source.build_relation(model.space, model.spec.weight)
    assignment = model.clusters.assign(relation)
    row_id = f"toString({source.read(id_column)})"
    new_labels = relation.build_select(
        {"row_id": row_id, "new_index": assignment.cluster},
        definitions=assignment.definitions,
        where=f"cityHash64({row_id}) % {step} = 0",
    )
    old_labels = locate_labels(store, model.name).build_select(
        f"toString(id) AS old_id, indexOf({sql.format_array(earlier.cluster_ids)}, cluster) AS old_position",
        f"version = {earlier.version} AND cityHash64(old_id) % {step} = 0",
    )
    rows = store.db.query_rows(
        f"SELECT ifNull(old_position, 0) - 1 AS old, {sql.get_output_alias('new_index')} AS new, count() AS row_count "
        f"FROM ({new_labels}) AS new_labels GLOBAL LEFT JOIN ({old_labels}) AS old_labels "
        f"ON {sql.get_output_alias('row_id')} = old_id GROUP BY 1, 2 ORDER BY 1, 2",
        relation.build_settings(model.k),
    )
    return CrossTable(
        version=earlier.version,
        cells=[(row["old"], row["new"], row["row_count"] * step) for row in rows],
        earlier_cost=0,
        cost=0,
        earlier_means=np.full((model.k, len(earlier.space.dimensions)), np.nan),
    )
