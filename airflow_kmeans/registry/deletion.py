"""Removes a name with all that it owns."""

import re
from collections.abc import Collection, Sequence

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.leases import Lease
from airflow_kmeans.clickhouse.results import ResultTable
from airflow_kmeans.registry import group_labels, indexes, outputs
from airflow_kmeans.registry.families import find_family, find_family_name, list_group_names, split_into_pages
from airflow_kmeans.registry.family_views import FAMILY_VIEW_TYPES, get_family_view_name
from airflow_kmeans.registry.label_history import get_changes_table
from airflow_kmeans.registry.labels import get_labels_table, locate_labels
from airflow_kmeans.registry.runs import end_runs, sweep_dead_runs
from airflow_kmeans.registry.schema import (
    CANDIDATES,
    CLUSTERS,
    FAMILIES,
    FLOWS,
    GROUPS,
    MODELS,
    NAMES,
    PARTITIONS,
    PUBLISHED,
    REPORTS,
    RUNS,
    STEPS,
)
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import build_name_condition, build_not_found_error
from airflow_kmeans.registry.views import list_view_names

# Each DELETE is a mutation, so one covers this many names.
_MAX_NAMES_PER_DELETE = 10_000


def delete_model(store: Store, name: str) -> None:
    """
    Run `Registry.delete_model` on an open `store`.

    The versions are marked as pruned before any of their parts is removed, and their rows are deleted last. So after
    a crash each version is whole or invisible, and the next call still finds the name.
    """
    if not any(store.read(table, "name", tail="LIMIT 1", name=name) for table in (MODELS, RUNS, GROUPS, FAMILIES)):
        raise build_not_found_error(store, name)
    store.create()
    # A model with a family's name goes first, alone. Its pruned rows count, since an interrupted call leaves them.
    if store.read(MODELS, "name", tail="LIMIT 1", name=name) or not find_family(store, name):
        _delete_name(store, name)
        return
    group_names = list_group_names(store, name)
    _delete_groups(store, name, group_names)
    _delete_name(store, name, group_names)
    store.delete(GROUPS, family=name)
    store.delete(FAMILIES, name=name)


def _delete_groups(store: Store, family_name: str, names: Sequence[str]) -> None:
    """Remove the groups `names` of a family, its views and its labels. The records of the groups stay."""
    labels = group_labels.get_group_labels_table(store, family_name)
    user_tables = _list_user_tables(store)
    if labels.name not in user_tables:
        labels.list_stored_parts()  # a missing shard connection fails before anything is lost
    # The name of every table of a group contains the hash of the group's name.
    digests = set(re.findall("(?<=_)[0-9a-f]{12}", " ".join(store.tables.list_by_prefix("kmeans_"))))
    for name in names:
        if sql.compute_digest(name) in digests:
            _delete_name(store, name)
    with store.acquire_lease(family_name) as lease:
        for run in store.read(RUNS, "run_id", name=family_name, status="running"):
            end_runs(store, group_labels.get_partition(run["run_id"]))  # the prefix that its groups' runs share
        views = {get_family_view_name(view_type, family_name) for view_type in FAMILY_VIEW_TYPES}
        store.tables.drop(*views - user_tables)
        pages = split_into_pages(names, _MAX_NAMES_PER_DELETE)
        for page in pages:
            _end_runs_of(store, page)
            _hide_versions(store, page)
        if labels.name not in user_tables:
            labels.drop()
        for page in pages:
            _delete_rows(store, lease, page)


def _delete_name(store: Store, name: str, group_names: Collection[str] = ()) -> None:
    """Remove one model, or what is left of a family that had the groups `group_names`."""
    # In the order in which a build of the index takes them.
    with store.acquire_lease(indexes.get_index_view_name(name)), store.acquire_lease(name) as lease:
        user_tables = _list_user_tables(store)
        family_name = find_family_name(store, name)
        labels = get_labels_table(store, name)
        predictions = _list_prediction_tables(store, name)
        for table in (locate_labels(store, name).table, *predictions):
            if table.name not in user_tables:
                table.list_stored_parts()  # a missing shard connection fails before anything is lost

        def drop_tables(*tables: ResultTable) -> None:
            lease.check()
            for table in tables:
                if table.name not in user_tables:
                    table.drop()

        indexes.drop_index_tables(store.tables, indexes.get_table_prefix(name))
        _end_runs_of(store, [name])
        unsharded_names = [
            indexes.get_search_view_name(name),
            indexes.get_index_view_name(name),
            outputs.get_duplicates_table_name(name),
            *reversed(list_view_names(name)),
        ]
        drop_tables(*(ResultTable(store.tables, table) for table in unsharded_names), get_changes_table(store, name))
        _hide_versions(store, [name])
        for table in predictions:
            _delete_predictions(store, table, name, group_names)
        drop_tables(labels)
        if family_name:
            keys = [(name, row["version"]) for row in store.read(MODELS, "version", name=name)]
            group_labels.delete_group_labels(store, family_name, keys)
        _delete_rows(store, lease, [name])
        if family_name:
            store.delete(GROUPS, name=name)


def _end_runs_of(store: Store, names: Sequence[str]) -> None:
    for run in store.read(RUNS, "run_id", where=build_name_condition(names), status="running"):
        end_runs(store, run["run_id"])
    sweep_dead_runs(store)  # without its record, a run's scratch tables would never be dropped


def _hide_versions(store: Store, names: Sequence[str]) -> None:
    store.delete(PUBLISHED, where=build_name_condition(names))
    store.update(MODELS, {"pruned": "true", "labelled": "false", "details": "''"}, where=build_name_condition(names))


def _delete_rows(store: Store, lease: Lease, names: Sequence[str]) -> None:
    for table in (NAMES, REPORTS, FLOWS, CLUSTERS, STEPS, CANDIDATES, PARTITIONS, RUNS, MODELS):
        lease.check()
        store.delete(table, where=build_name_condition(names))


def _list_user_tables(store: Store) -> set[str]:
    """Return the tables with the product's prefix that it did not create."""
    where = f"database = {sql.quote_string(store.database)} AND startsWith(name, 'kmeans_')"
    rows = store.db.query_rows(f"SELECT name FROM system.tables WHERE {where}")
    return {row["name"] for row in rows} - set(store.tables.list_by_prefix("kmeans_"))


def _list_prediction_tables(store: Store, name: str) -> list[ResultTable]:
    """Return the prediction tables whose names `predict` can have chosen for the model `name`."""
    return [
        ResultTable(store.tables, table, local=outputs.get_local_predictions_name(table))
        for table in store.tables.list_by_prefix(outputs.get_predictions_table_name(name))
        if _is_default_table(table, name) and "kmeans_version" in store.tables.query_column_types(table)
    ]


def _is_default_table(table: str, name: str) -> bool:
    default_table = outputs.get_predictions_table_name(name)
    return table == default_table or table.startswith(default_table + outputs.SOURCE_SEPARATOR)


def _delete_predictions(store: Store, table: ResultTable, name: str, group_names: Collection[str]) -> None:
    """Drop `table`, or only delete the rows of `name` and `group_names` if another model has rows in it."""
    other_names = (row["name"] for row in store.read(MODELS, "DISTINCT name") if row["name"] != name)
    # Formats 1 and 2 did not record a row's model. The table of "a" for the source "b" is also that of "a_of_b".
    owns_unattributed_rows = not any(_is_default_table(table.name, other_name) for other_name in other_names)
    is_owned = (
        f"ifNull(kmeans_model IN {sql.format_strings([name, *group_names])} AND "
        "JSONExtractString(kmeans_scope, 'model_database') = "
        f"{sql.quote_string(store.database)}, {int(owns_unattributed_rows)})"
    )
    with table.acquire_write_lease():
        parts = table.list_stored_parts()
        if "kmeans_model" not in store.tables.query_column_types(table.name):
            if owns_unattributed_rows:
                table.drop()
        elif any(
            part.tables.db.query_rows(f"SELECT 1 FROM {part.path} WHERE NOT {is_owned} LIMIT 1", {"final": 0})
            for part in parts
        ):
            for part in parts:
                part.tables.delete(part.name, is_owned)
        else:
            table.drop()
