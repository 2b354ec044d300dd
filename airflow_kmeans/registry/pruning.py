"""Removes old versions. Each keeps its row in the models table, so that no number and no id is used twice."""

from collections import defaultdict
from collections.abc import Sequence

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.registry import group_labels
from airflow_kmeans.registry.families import PAGE_SIZE, find_family_name, list_group_names, split_into_pages
from airflow_kmeans.registry.indexes import get_indexed_versions
from airflow_kmeans.registry.labels import get_labels_table
from airflow_kmeans.registry.name_state import load_states
from airflow_kmeans.registry.runs import IDLE_HOURS
from airflow_kmeans.registry.schema import CANDIDATES, CLUSTERS, FLOWS, MODELS, PARTITIONS, REPORTS, RUNS, STEPS
from airflow_kmeans.registry.store import Row, Store
from airflow_kmeans.registry.versions import (
    VersionKey,
    build_name_condition,
    build_not_found_error,
    build_versions_condition,
    list_stored_versions,
    load_versions,
)

_UNUSED_VERSION = 0
# The `details` of a pruned version until its parts are gone.
_REMOVE_ALL, _KEEP_CLUSTERS = '{"remove": "all"}', '{"remove": "all but the clusters"}'
# Each DELETE is a mutation, so one covers several pages of versions.
_MAX_VERSIONS_PER_DELETE = 10 * PAGE_SIZE


def prune(store: Store, name: str, keep: int) -> list[int]:
    """
    Remove the versions of `name` except the `keep` newest and those in use, and finish any interrupted call.

    If `name` is a family and no model, do so for each of its groups.

    :return: The numbers of the removed versions.
    :raises KMeansError: If `keep` is below 1 or `name` has no version.
    """
    if keep < 1:
        raise KMeansError(f"keep must be 1 or more, not {keep}.")
    if list_stored_versions(store, name):
        return sorted(_prune_names(store, [name], find_family_name(store, name), keep))
    if group_names := list_group_names(store, name):
        return sorted(_prune_names(store, group_names, name, keep))
    raise build_not_found_error(store, name)


def _prune_names(store: Store, names: Sequence[str], family_name: str | None, keep: int) -> set[int]:
    """Prune one name, or groups of the family `family_name`."""
    # Unreachable labels fail before anything is lost.
    if family_name:
        group_labels.drop_unused_partitions(store, family_name)
    else:
        get_labels_table(store, names[0]).drop_partition(_UNUSED_VERSION)
    pages = split_into_pages(names)
    removed_versions = {version for page in pages for _, version in _mark_expired_versions(store, page, keep)}
    if family_name:
        group_labels.drop_unused_partitions(store, family_name)
    for page in pages:
        where = f"{build_name_condition(page)} AND pruned AND details != ''"
        tail = f"LIMIT {_MAX_VERSIONS_PER_DELETE}"
        while pruned_rows := store.read(MODELS, "name, version, run_id, details", where=where, tail=tail):
            _remove_parts(store, pruned_rows, family_name)
    return removed_versions


def _mark_expired_versions(store: Store, names: Sequence[str], keep: int) -> list[VersionKey]:
    expired_keys: list[VersionKey] = []
    with store.acquire_lease(names[0]) as lease:
        states = load_states(store, names, with_models=False)
        versions_in_use = _find_versions_in_use(store, names)
        for name, state in states.items():
            rollback_versions = [version for version in state.stack if version in state.versions]
            protected_versions = {*state.history[-2:], *rollback_versions[-2:], *versions_in_use[name]}
            expired_keys += [
                (name, version) for version in state.stored_versions[:-keep] if version not in protected_versions
            ]
        # One name may have many large models, so as many are loaded at once as there are names.
        for start in range(0, len(expired_keys), len(names)):
            keys = expired_keys[start : start + len(names)]
            # Users' own views may hold a large model's `cluster_sql()`, which reads its clusters, so those stay.
            referenced = [
                key for key, model in load_versions(store, keys).items() if model.labeller.reads_stored_vectors
            ]
            markers = ", ".join(map(sql.quote_string, (_KEEP_CLUSTERS, _REMOVE_ALL)))
            details = f"if({build_versions_condition(referenced)}, {markers})"
            lease.check()
            changes = {"pruned": "true", "labelled": "false", "details": details}
            store.update(MODELS, changes, where=build_versions_condition(keys))
    return expired_keys


def _find_versions_in_use(store: Store, names: Sequence[str]) -> defaultdict[str, set[int]]:
    """Return, by name, the versions that a run in progress has created or continues, and that of the search index."""
    where = build_name_condition(names)
    is_alive = f"{where} AND status = 'running' AND written_at > now() - INTERVAL {IDLE_HOURS} HOUR"
    runs = store.read(RUNS, "name, run_id, JSONExtractUInt(plan, 'continues') AS version", where=is_alive)
    run_ids = sql.format_strings(run["run_id"] for run in runs)
    versions = defaultdict(set, get_indexed_versions(store.tables, names))
    for row in (*runs, *store.read(MODELS, "name, version", where=f"{where} AND has({run_ids}, run_id)")):
        versions[row["name"]].add(row["version"])
    return versions


def _remove_parts(store: Store, pruned_rows: Sequence[Row], family_name: str | None) -> None:
    """Do what the `details` of `pruned_rows` say is left to do, and then empty them."""
    keys = [(row["name"], row["version"]) for row in pruned_rows]
    if family_name:
        group_labels.delete_group_labels(store, family_name, keys)
    else:
        for name, version in keys:
            get_labels_table(store, name).drop_partition(version)
    run_ids = {row["run_id"] for row in pruned_rows}
    is_remaining = f"{build_name_condition({name for name, _ in keys})} AND run_id IN {sql.format_strings(run_ids)}"
    run_ids -= {row["run_id"] for row in store.read(MODELS, "run_id", where=f"NOT pruned AND {is_remaining}")}
    for table in (STEPS, CANDIDATES, PARTITIONS) if run_ids else ():
        store.delete(table, where=f"run_id IN {sql.format_strings(sorted(run_ids))}")
    if family_name and run_ids:  # a family adds a record with a plan for each group in every run
        store.delete(RUNS, where=f"run_id IN {sql.format_strings(sorted(run_ids))}")
    for table in (REPORTS, FLOWS):
        store.delete(table, where=build_versions_condition(keys))
    unreferenced_keys = [(row["name"], row["version"]) for row in pruned_rows if row["details"] == _REMOVE_ALL]
    store.delete(CLUSTERS, where=build_versions_condition(unreferenced_keys))
    store.update(MODELS, {"details": "''"}, where=build_versions_condition(keys))
