"""Reads the cluster sizes of a model's earlier versions, and the moves since the previous one."""

from airflow_kmeans.model.model import Model
from airflow_kmeans.registry.labels import count_moves
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import (
    list_stored_versions,
    load_cluster_sizes,
    load_model,
    load_publication_history,
)
from airflow_kmeans.report.data import Moves

_MAX_VERSIONS = 30


def load_published_sizes(store: Store, model: Model) -> dict[int, dict[int, int]]:
    """Return the row counts by version and cluster id, for the latest published versions up to `model`."""
    return load_cluster_sizes(store, model, _list_published_versions(store, model)[-_MAX_VERSIONS:])


def query_moves(store: Store, model: Model) -> Moves | None:
    """Return the moves since the version published before `model`, or None unless both have comparable labels."""
    earlier = [version for version in _list_published_versions(store, model) if version != model.version]
    if not earlier or earlier[-1] not in list_stored_versions(store, model.name):
        return None
    previous = load_model(store, model.name, earlier[-1])
    counts = count_moves(store, previous, model) if previous.numbering == model.numbering else ()
    return Moves(since_version=previous.version, counts=counts) if counts else None


def _list_published_versions(store: Store, model: Model) -> list[int]:
    """Return the versions in publication order up to `model`, or the lower versions if it was never published."""
    published = load_publication_history(store, model.name)
    if model.version in published:
        return published[: published.index(model.version) + 1]
    return [version for version in published if version < model.version]
