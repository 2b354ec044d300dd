"""Resolves a name that a user gives, which is that of a model or of a family."""

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.model.model import Model
from airflow_kmeans.registry.families import Family, find_family
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import list_stored_versions, load_model


def find_family_unless_model(store: Store, name: str) -> Family | None:
    """Return the family `name`, or None if there is none or a model has that name too."""
    return None if list_stored_versions(store, name) else find_family(store, name)


def load_model_or_family(store: Store, name: str, version: int | None = None) -> Model | Family:
    """
    Return `version` of the model `name`, by default the published one, or else the family `name`.

    :raises KMeansError: If there is neither, or if a family is given a `version`.
    """
    family = find_family_unless_model(store, name)
    if not family:
        return load_model(store, name, version)
    if version is not None:
        raise KMeansError(f"version={version}: {name!r} is a family, and each of its groups has its own versions.")
    return family
