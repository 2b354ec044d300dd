"""Stores the serialized definition of each set of group means."""

from airflow_kmeans.registry.schema import TRACKED_MEANS
from airflow_kmeans.registry.store import Store


def save_definition_json(store: Store, name: str, definition_json: str) -> None:
    """Store `definition_json` under `name`, replacing any earlier one."""
    store.write(TRACKED_MEANS, {"name": name, "definition": definition_json})


def find_definition_json(store: Store, name: str) -> str | None:
    """Return the definition stored under `name`, or None."""
    rows = store.read(TRACKED_MEANS, "definition", name=name)
    return rows[0]["definition"] if rows else None


def list_definition_names(store: Store) -> list[str]:
    """Return the names of all definitions, sorted."""
    return sorted(row["name"] for row in store.read(TRACKED_MEANS, "name"))


def delete_definition(store: Store, name: str) -> None:
    """Delete the definition stored under `name`."""
    store.delete(TRACKED_MEANS, name=name)
