"""The report of a model family: one page that lists its groups and leads to each group's own."""

import secrets
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from urllib.parse import quote

from airflow_kmeans.model.model import Model
from airflow_kmeans.registry.families import Family, GroupStatus, list_group_statuses, load_named_models
from airflow_kmeans.registry.store import Store
from airflow_kmeans.report.group_list import STATE_ORDER, build_group_path, count_states, sort_groups
from airflow_kmeans.report.templating import Link, Problem, Progress, render_template, write_page

# Each page takes a scan and 5 MB.
_MAX_GROUP_FILES = 100
_MAX_REASON_LENGTH = 500


def get_reported_version(status: GroupStatus) -> int | None:
    """Return the version that a group's report shows: that of its last run, or else the published one."""
    return status.version or status.published_version


def write_family_report(
    store: Store,
    family: Family,
    path: str | PathLike[str],
    write_model_report: Callable[[Store, Model, Path], object],
) -> Path:
    """
    Write the page of `family` to `path`, and those of its first 100 groups beside it. Return the absolute path.

    :param write_model_report: Writes one group's page.
    :raises KMeansError: If a file is not writable.
    """
    file = Path(path).expanduser().resolve()
    statuses = sort_groups(list_group_statuses(store, family.name))
    keys = [(status.name, version) for status in statuses if (version := get_reported_version(status))]
    models = load_named_models(store, keys[:_MAX_GROUP_FILES])
    for status in statuses:
        if model := models.get(status.name):
            model = model.replace(published=model.version == status.published_version)
            write_model_report(store, model, build_group_path(file, status))

    def build_url(status: GroupStatus) -> str | None:
        return quote(build_group_path(file, status).name) if status.name in models else None

    note = ""
    if len(keys) > _MAX_GROUP_FILES:
        note = (
            f"The first {_MAX_GROUP_FILES} groups have a page. For any other, give its model's name, such as "
            f"{keys[-1][0]}, to the command 'airflow-kmeans report'."
        )
    return write_page(file, render_family_page(family, statuses, build_url, note=note))


def render_family_page(
    family: Family,
    statuses: Sequence[GroupStatus],
    build_url: Callable[[GroupStatus], str | None],
    *,
    note: str = "",
    links: Sequence[Link] = (),
    problems: Sequence[Problem] = (),
    progress: Progress | None = None,
) -> str:
    """
    Return the HTML that lists `statuses`. The browser renders one page of rows at a time.

    :param build_url: Returns the URL of a group's own page, or None if it has none.
    :param note: A text above the list. `links`, `problems` and `progress` are those of `render_stored_page`.
    """
    rows = [
        [
            status.label,
            STATE_ORDER.index(status.state),
            status.row_count,
            status.k or None,
            status.drift,
            status.published_version,
            (status.reason or "")[:_MAX_REASON_LENGTH],
            build_url(status),
        ]
        for status in sort_groups(statuses)
    ]
    return render_template(
        "family.html",
        family=family,
        rows=rows,
        states=STATE_ORDER,
        state_counts=count_states(statuses),
        note=note,
        links=links,
        problems=problems,
        progress=progress,
        nonce=secrets.token_urlsafe(),
    )
