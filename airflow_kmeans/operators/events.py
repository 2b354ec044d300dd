"""
Asset events and metrics of a model version.

Each entry of the registry's history gets one event. Airflow commits events together with their task's success, so the
stored events show which are missing. While the DAG run that made a change is unfinished, only that run announces it.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import Asset, AssetAlias, BaseOperator, Stats

from airflow_kmeans import compat

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_kmeans.model.model import Model
    from airflow_kmeans.registry.publications import Publication
    from airflow_kmeans.registry.store import Store

#: The outlet of a task whose model name is known only at run time.
ANY_MODEL = AssetAlias("kmeans")
MAX_COMPARED_EVENTS = 100


def model_asset(name: str) -> Asset:
    """
    Return the Asset that gets an event for each change of the published version of a model.

    :param name: The model's name.
    :return: The Asset `kmeans/<name>`, with non-ASCII characters escaped.
    """
    return Asset(f"kmeans/{_escape_non_ascii(name)}")


def _escape_non_ascii(name: str) -> str:
    return name.encode("ascii", "backslashreplace").decode()


def summarize_model(model: Model) -> dict[str, Any]:
    """Return the reference and the scores of `model`, for XCom and for Asset events."""
    (selected,) = (candidate for candidate in model.candidates if candidate.k == model.k)
    score_fields = {"k", "sse", "calinski_harabasz", "silhouette", "iterations", "converged"}
    reference_fields = {"database", "run_id", "name", "version", "rows"}
    return model.model_dump(mode="json", include=reference_fields) | selected.model_dump(include=score_fields)


def summarize_outcome(model: Model) -> dict[str, Any]:
    """Return `summarize_model` with the result of the publish decision."""
    fields = ("published", "kept_back", "is_rejected", "clusters_kept")
    return summarize_model(model) | {field: getattr(model, field) for field in fields}


def list_task_publications(context: Context, store: Store, name: str, task_ids: Collection[str]) -> list[Publication]:
    """Return the publications of `name` that any try of `task_ids` has made in this DAG run."""
    from airflow_kmeans.registry.publications import load_publications

    return filter_task_publications(context, load_publications(store, name), task_ids)


def filter_task_publications(
    context: Context, publications: Sequence[Publication], task_ids: Collection[str]
) -> list[Publication]:
    """Return those of `publications` that any try of `task_ids` has made in this DAG run."""
    keys = {(context["ti"].dag_id, context["run_id"], task_id) for task_id in task_ids}
    return [item for item in publications if tuple(map(item.tags.get, ("dag", "run", "task"))) in keys]


def is_run_unfinished(context: Context, publication: Publication) -> bool:
    """Return True if a DAG run made `publication`, and has a task that has not ended."""
    tags = publication.tags
    return "dag" in tags and compat.has_unfinished_tasks(context, tags["dag"], tags["run"])


def emit_task_events(
    task: BaseOperator, context: Context, store: Store, name: str, task_ids: Collection[str] = ()
) -> None:
    """Add to each outlet of `task` the missing events for the publications of `task_ids`, by default of `task`."""
    publications = list_task_publications(context, store, name, task_ids or [task.task_id])
    outlets = []
    for outlet in task.outlets:
        if isinstance(outlet, Asset | AssetAlias):
            asset = model_asset(name) if isinstance(outlet, AssetAlias) else outlet
            missing = exclude_announced(publications, compat.list_asset_events(asset)) if publications else []
            if isinstance(outlet, AssetAlias):
                add_alias_events(context, outlet, store, missing)
            elif missing:
                context["outlet_events"][outlet].extra = _build_extras(store, missing[-1:])[0]
            else:
                continue  # Airflow emits an event for every Asset in `outlets` when the task succeeds
        outlets.append(outlet)
    task.outlets = outlets


def emit_missing_events(context: Context, store: Store, history: Sequence[Publication]) -> int:
    """Add to `ANY_MODEL` the events for one name's `history` that no other task will emit, and return their count."""
    list_events = partial(compat.list_asset_events, model_asset(history[0].name), MAX_COMPARED_EVENTS)
    missing = select_unannounced(history, list_events())
    # A retired group has no version that a consumer could load. The family's event covers it.
    missing = [publication for publication in missing if publication.action != "retire"]
    missing = [publication for publication in missing if not is_run_unfinished(context, publication)]
    if missing:  # a task may have ended, and committed its event, since the events were read
        missing = exclude_announced(missing, list_events())
    add_alias_events(context, ANY_MODEL, store, missing)
    return len(missing)


def select_unannounced(history: Sequence[Publication], events: Sequence[compat.AssetEvent]) -> list[Publication]:
    """
    Return the publications in `history` that need an event.

    One that precedes all `events` may have an event that was deleted or not read, so only the last is returned then.
    """
    start = min((event.timestamp for event in events), default=None)
    recent = [publication for publication in history[:-1] if start and publication.published_at > start]
    return exclude_announced([*recent, *history[-1:]], events)


def exclude_announced(publications: Sequence[Publication], events: Sequence[compat.AssetEvent]) -> list[Publication]:
    """Return the `publications` that have none of `events`."""
    announced_ids = {event.extra.get("publication_id") for event in events}
    return [publication for publication in publications if publication.id not in announced_ids]


def add_alias_events(context: Context, alias: AssetAlias, store: Store, publications: Sequence[Publication]) -> None:
    """Add an event on the model's Asset to `alias` for each of `publications`."""
    if not publications:
        return
    compat.register_alias(alias.name)
    for publication, extra in zip(publications, _build_extras(store, publications), strict=True):
        context["outlet_events"][alias].add(model_asset(publication.name), extra=extra)


def _build_extras(store: Store, publications: Sequence[Publication]) -> list[dict[str, Any]]:
    """Return the `extra` of the event for each of `publications`. A pruned version has no scores."""
    from airflow_kmeans.registry.versions import find_published_versions, load_versions

    models = load_versions(store, {(publication.name, publication.version) for publication in publications})
    published_versions = find_published_versions(store, {publication.name for publication in publications})
    extras = []
    for publication in publications:
        extra = publication.model_dump(include={"name", "version", "sequence", "action", "actor", "reason"})
        is_published = published_versions.get(publication.name) == publication.version
        extra |= {"publication_id": publication.id, "database": store.database, "published": is_published}
        if model := models.get((publication.name, publication.version)):
            extra |= summarize_model(model) | {"clusters_kept": model.clusters_kept}
        extras.append(extra)
    return extras


def send_metrics(model: Model) -> None:
    """Send the gauges of `model`, such as `kmeans.<name>.sse`, to Airflow's metrics backend."""
    if not (model.published or model.kept_back):  # a replaced version must not overwrite its successor's gauges
        return
    gauges = {"rows": model.rows, "k": model.k, "sse": model.sse, "published": int(model.published)}
    if model.drift:
        gauges["moved_share"] = model.drift.moved_share
    send_gauges(model.name, gauges)


def send_gauges(name: str, gauges: Mapping[str, float]) -> None:
    """Send `gauges` as `kmeans.<name>.<gauge>`."""
    metric_name = re.sub(r"[^A-Za-z0-9_-]", "_", _escape_non_ascii(name))
    for gauge, value in gauges.items():
        Stats.gauge(f"kmeans.{metric_name}.{gauge}", value)
