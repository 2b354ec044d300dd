"""The pages of a model family in a DAG run's report."""

from collections.abc import Sequence
from urllib.parse import urlencode

from airflow_kmeans.plugin.dag_run import StoredModel
from airflow_kmeans.registry.families import GroupStatus, find_family, list_group_statuses, load_group_statuses
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import list_stored_versions, load_model
from airflow_kmeans.report.family import get_reported_version, render_family_page
from airflow_kmeans.report.page import render_stored_page
from airflow_kmeans.report.templating import Link, Problem, Progress


def render_family_list(
    store: Store,
    stored: StoredModel,
    *,
    may_read_logs: bool,
    links: Sequence[Link],
    problems: Sequence[Problem],
    progress: Progress | None,
) -> str | None:
    """Return the list of the groups of the family `stored`, or None if it has been deleted."""
    family = find_family(store, stored.name)
    if not family:
        return None
    statuses = list_group_statuses(store, family.name)
    if not may_read_logs:  # without a version, the reason is an error's message, which can quote a source row
        statuses = [
            status if status.version or status.state == "retired" else status.replace(reason=None)
            for status in statuses
        ]
    family_url = next(link.url for link in links if link.current)

    def build_url(status: GroupStatus) -> str | None:
        return _build_group_url(family_url, status) if get_reported_version(status) else None

    note = "" if family.run_group == stored.run_id else "This is the current state. Another run has changed it too."
    return render_family_page(family, statuses, build_url, note=note, links=links, problems=problems, progress=progress)


def render_group_page(store: Store, stored: StoredModel, model_name: str, links: Sequence[Link]) -> str | None:
    """Return the report of the group `model_name`, or None if the family `stored` has no such model."""
    status = next((item for item in load_group_statuses(store, [model_name]) if item.family == stored.name), None)
    version = status and get_reported_version(status)
    if not status or version not in list_stored_versions(store, model_name):
        return None
    family_url = next(link.url for link in links if link.current)
    group_links = [
        Link(f"{stored.name} (all groups)", family_url, current=False),
        Link(status.name, _build_group_url(family_url, status), current=True),
    ]
    return render_stored_page(store, load_model(store, model_name, version), links=group_links)


def _build_group_url(family_url: str, status: GroupStatus) -> str:
    return f"{family_url}&{urlencode({'group': status.name})}"
