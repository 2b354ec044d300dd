"""
Asset events of a model family.

The family's Asset gets an event when the set of its published versions differs from that of its last event.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from airflow_kmeans import compat
from airflow_kmeans.operators.events import (
    ANY_MODEL,
    MAX_COMPARED_EVENTS,
    add_alias_events,
    exclude_announced,
    filter_task_publications,
    is_run_unfinished,
    model_asset,
)

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_kmeans.registry.families import Family, GroupStatus
    from airflow_kmeans.registry.store import Store

#: The XCom key of the `name`, the `database` and the `run_group` of the family that a DAG run fits.
FAMILY_KEY = "family"
#: Up to this many groups, each has its own Asset events, gauges and XCom entry. Airflow's database stores them all.
MAX_ITEMIZED_GROUPS = 1000


def emit_family_events(context: Context, store: Store, name: str, task_ids: Collection[str]) -> None:
    """Add to `ANY_MODEL` the missing events of the family `name`, and of the groups that `task_ids` have changed."""
    from airflow_kmeans.registry.families import list_group_statuses
    from airflow_kmeans.registry.publications import load_publications_of

    statuses = list_group_statuses(store, name)
    if is_itemized(statuses):
        publications = load_publications_of(store, [status.name for status in statuses])
        missing = [
            publication
            for publication in filter_task_publications(context, publications, task_ids)
            if exclude_announced([publication], compat.list_asset_events(model_asset(publication.name)))
        ]
        add_alias_events(context, ANY_MODEL, store, missing)
    _add_family_event(context, store, name, statuses)


def announce_family(context: Context, store: Store, family: Family, statuses: Sequence[GroupStatus]) -> bool:
    """Add the family's event if it is missing and its last run has ended. Return True if it was added."""
    from airflow_kmeans.registry.publications import load_publications

    fitted = (status for status in statuses if status.run_group == family.run_group and status.state == "published")
    example = next(fitted, None)
    if example and any(is_run_unfinished(context, item) for item in load_publications(store, example.name)[-1:]):
        return False
    return _add_family_event(context, store, family.name, statuses)


def is_itemized(statuses: Sequence[GroupStatus]) -> bool:
    """Return True if each group of the family with these `statuses` has its own events."""
    return sum(status.state != "retired" for status in statuses) <= MAX_ITEMIZED_GROUPS


def _add_family_event(context: Context, store: Store, name: str, statuses: Sequence[GroupStatus]) -> bool:
    from airflow_kmeans.clickhouse.sql import compute_digest

    def digest_versions(versions: list[tuple[str, int]]) -> str:
        return compute_digest(store.database, versions)

    digest = digest_versions(
        [(status.name, status.published_version) for status in statuses if status.published_version]
    )
    events = compat.list_asset_events(model_asset(name), MAX_COMPARED_EVENTS)
    announced = (event.extra["versions_digest"] for event in events if "versions_digest" in event.extra)
    if digest == next(announced, digest_versions([])):
        return False
    # Airflow 2 hashes the values, so none may be a dictionary.
    state_counts = Counter(f"groups_{status.state}" for status in statuses)
    extra: dict[str, Any] = {"name": name, "database": store.database, "versions_digest": digest, **state_counts}
    compat.register_alias(ANY_MODEL.name)
    context["outlet_events"][ANY_MODEL].add(model_asset(name), extra=extra)
    return True
