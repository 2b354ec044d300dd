"""Records each change of a name's published version in the pointer's row, so that both are written atomically."""

import getpass
from collections.abc import Collection
from datetime import datetime
from typing import Any, Literal

from airflow_kmeans.record import Record
from airflow_kmeans.registry.schema import PUBLISHED
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import build_name_condition

Action = Literal["run", "publish", "rollback", "retire"]


class Publication(Record):
    """
    One change of a name's published version.

    :param id: Unique among all names and attempts.
    :param name: The model's name.
    :param sequence: Counts the changes of the name, from 1.
    :param version: The version that was published, or that was retired.
    :param previous_version: The version that it replaced, if any.
    :param action: "run" if the version's own run published it, "publish" for a manual publish, "rollback", or
        "retire" if the model's group has vanished, after which no version is published.
    :param actor: The caller's `actor`. By default the Airflow task, or else the operating system's user.
    :param reason: The caller's `reason`, or the run's.
    :param published_at: The time of the change.
    :param valid_from: The time from which the label history shows the version's labels.
    :param tags: The "dag", "run" and "task" that made the change. Outside Airflow it has none of them.
    """

    id: str
    name: str
    sequence: int
    version: int
    previous_version: int | None
    action: Action
    actor: str
    reason: str | None
    published_at: datetime
    valid_from: datetime
    tags: dict[str, Any]


def load_publications(store: Store, name: str) -> list[Publication]:
    """Return the recorded changes of `name`, oldest first. Formats 1 and 2 recorded none."""
    return load_publications_of(store, [name])


def load_publications_of(store: Store, names: Collection[str]) -> list[Publication]:
    """Return the recorded changes of all `names` from one statement, by name and oldest first."""
    rows = store.read(PUBLISHED, "publications", where=build_name_condition(names), tail="ORDER BY name")
    return [Publication.model_validate_json(record) for row in rows for record in row["publications"]]


def get_default_actor(store: Store) -> str:
    """Return the Airflow task in the tags of `store`, or else the operating system's user."""
    tags = store.db.tags
    if tags.keys() >= {"dag", "task", "run"}:
        return f"DAG {tags['dag']}, task {tags['task']}, run {tags['run']}"
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user id may have no name
        return "unknown"
