"""Retires the groups that have vanished from their source. Their versions, ids and names stay stored."""

from collections.abc import Sequence

from airflow_kmeans.registry.families import GroupStatus, save_group_statuses
from airflow_kmeans.registry.name_state import load_states_for_update
from airflow_kmeans.registry.publishing import retire_version
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import load_versions

_REASON = "The group has no rows any more."


def retire_groups(store: Store, groups: Sequence[GroupStatus], run_group: str) -> list[GroupStatus]:
    """Retire `groups`, which belong to one family, for the run `run_group`. Return their new statuses."""
    if not groups:
        return []
    keys = [(group.name, group.published_version) for group in groups if group.published_version]
    if models := list(load_versions(store, keys).values()):
        with store.acquire_lease(groups[0].family) as lease, store.collect_inserts(lease):
            states = load_states_for_update(store, models, models)
            for model in models:
                if states[model.name].published_version == model.version:  # or another was published just now
                    retire_version(store, lease, states[model.name], model, _REASON)
    outcome = {"state": "retired", "reason": _REASON, "is_rejected": False, "row_count": 0, "k": 0}
    statuses = [
        group.replace(**outcome, version=None, published_version=None, drift=None, run_group=run_group)
        for group in groups
    ]
    save_group_statuses(store, statuses)
    return statuses
