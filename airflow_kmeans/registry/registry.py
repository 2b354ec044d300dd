"""`Registry`, through which users manage the stored versions of every name."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from clickhouse_connect.driver.client import Client

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.model.comparison import Comparison, compare_models
from airflow_kmeans.model.model import Model
from airflow_kmeans.record import Record
from airflow_kmeans.registry import group_views, publishing
from airflow_kmeans.registry.deletion import delete_model
from airflow_kmeans.registry.families import (
    Family,
    GroupStatus,
    build_family_condition,
    find_family,
    list_families,
    list_group_statuses,
)
from airflow_kmeans.registry.labels import count_moves
from airflow_kmeans.registry.pruning import prune
from airflow_kmeans.registry.publications import Publication, load_publications
from airflow_kmeans.registry.schema import MODELS, NAMES, PUBLISHED
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import (
    attach_names,
    build_name_condition,
    build_not_found_error,
    find_published_versions,
    list_stored_versions,
    load_model,
)


class Version(Record):
    """A version as listings show it. `kept_back` says why its run did not publish it."""

    name: str
    version: int
    published: bool
    created_at: datetime
    window_start: datetime | None
    window_end: datetime | None
    k: int
    rows: int
    sse: float
    converged: bool
    kept_back: str | None = None


class Registry:
    """
    Lists, loads, compares, publishes, prunes and deletes the versions in one database.

    :param client: Any clickhouse_connect client, embedded or not.
    :param database: The spec's `database`. By default the connection's.
    :param shards: A client for each shard, to prune or delete versions whose labels are stored there.
    """

    def __init__(self, client: Client, database: str | None = None, *, shards: Sequence[Client] = ()) -> None:
        self._db = Connection(client, shards=shards)
        self._database = database

    def models(self) -> list[Version]:
        """List each name with its published version, or its newest if none is published."""
        store = self._open_store()
        published = find_published_versions(store)
        versions_by_name = {}
        for row in store.read(MODELS, _VERSION_COLUMNS, where="NOT pruned", tail="ORDER BY name, version"):
            if published.get(row["name"]) in (None, row["version"]):
                versions_by_name[row["name"]] = Version(**row, published=row["name"] in published)
        return list(versions_by_name.values())

    def kept_back(self) -> list[Version]:
        """List each name whose newest version was kept back and has not been published since, with that version."""
        store = self._open_store()
        histories = {row["name"]: row["history"] for row in store.read(PUBLISHED, "name, history")}
        rows = store.read(
            MODELS, _VERSION_COLUMNS, where="NOT pruned", tail="ORDER BY name, version DESC LIMIT 1 BY name"
        )
        return [
            Version(**row, published=False)
            for row in rows
            if row["kept_back"] and row["version"] not in histories.get(row["name"], ())
        ]

    def families(self) -> list[Family]:
        """List the model families, by name."""
        return list_families(self._open_store())

    def groups(self, name: str) -> list[GroupStatus]:
        """
        List the groups of a family.

        :param name: The family's name.
        :return: Each group with its state and the reason for it, retired ones included, by model name.
        :raises KMeansError: If there is no such family.
        """
        store = self._open_store()
        if not find_family(store, name):
            raise KMeansError(f"The database {store.database!r} has no family {name!r}. fit_groups creates one.")
        return list_group_statuses(store, name)

    def versions(self, name: str) -> list[Version]:
        """
        List the versions of a model, or of each group of a family.

        :param name: The model's name, or else the family's.
        :return: Those that are not pruned, by name and oldest first.
        :raises KMeansError: If there are none.
        """
        store = self._open_store()
        where = build_name_condition([name])
        if not list_stored_versions(store, name) and find_family(store, name):
            where = build_family_condition(store, name)
        rows = store.read(MODELS, _VERSION_COLUMNS, where=f"NOT pruned AND {where}", tail="ORDER BY name, version")
        if not rows:
            raise build_not_found_error(store, name)
        published = find_published_versions(store, {row["name"] for row in rows})
        return [Version(**row, published=row["version"] == published.get(row["name"])) for row in rows]

    def load(self, name: str, version: int | None = None) -> Model:
        """
        Load a version.

        :param name: The model's name.
        :param version: By default the published one.
        :return: The model, with the current names of its clusters.
        :raises KMeansError: If the version does not exist or is pruned.
        """
        return load_model(self._open_store(), name, version)

    def compare(self, name: str, old: int, new: int | None = None) -> Comparison:
        """
        Compare two versions.

        :param name: The model's name.
        :param old: The version to compare from.
        :param new: The version to compare to. By default the published one.
        :return: The changes of the clusters, and the moves of the rows if both versions have labels.
        :raises KMeansError: If either version does not exist or is pruned.
        """
        store = self._open_store()
        before, after = (load_model(store, name, version) for version in (old, new))
        return compare_models(before, after, count_moves(store, before, after))

    def publish(self, name: str, version: int, *, actor: str | None = None, reason: str | None = None) -> Model:
        """
        Publish a version, even one that was kept back. Publishing the published one only renews its views.

        :param name: The model's name.
        :param version: The version to publish.
        :param actor: Who publishes it, for `history`. By default the operating system's user.
        :param reason: Why, for `history`.
        :return: The published model. Its `kept_back` still says why its run did not publish it.
        :raises KMeansError: If the version does not exist, is pruned or has incomplete labels.
        """
        return publishing.publish_manually(self._open_store(), name, version, actor=actor, reason=reason)

    def roll_back(self, name: str, *, actor: str | None = None, reason: str | None = None) -> Model:
        """
        Publish the version that was published before the current one. Each call goes one further back.

        :param name: The model's name.
        :param actor: Who rolls back, for `history`. By default the operating system's user.
        :param reason: Why, for `history`.
        :return: The published model.
        :raises KMeansError: If no such version is stored.
        """
        return publishing.roll_back(self._open_store(), name, actor=actor, reason=reason)

    def history(self, name: str) -> list[Publication]:
        """
        List who published which version, when and why.

        :param name: The model's name.
        :return: A record for each change of the published version, oldest first, pruned versions included.
        :raises KMeansError: If `name` has no version.
        """
        store = self._open_store()
        publications = load_publications(store, name)
        if not (publications or list_stored_versions(store, name)):
            raise build_not_found_error(store, name)
        return publications

    def prune(self, name: str, keep: int) -> list[int]:
        """
        Remove old versions, except the published one, the one before it, and those that a run or an index uses.

        :param name: The model's name, or else a family's to prune each of its groups.
        :param keep: The number of newest versions to keep as well.
        :return: The numbers of the removed versions.
        :raises KMeansError: If `keep` is below 1 or `name` has no version.
        """
        return prune(self._open_store(), name, keep)

    def delete_model(self, name: str) -> None:
        """
        Remove a name with its versions, runs, labels, history, views, index and default result tables.

        A run of the name that is in progress is canceled. After a failure, call it again to finish.

        :param name: The model's name, or else a family's to remove it with all its groups.
        :raises KMeansError: If nothing is stored under `name`, or it has tables on shards without a connection.
        """
        delete_model(self._open_store(), name)

    def name_clusters(self, name: str, names: Mapping[int, str], version: int | None = None) -> Model:
        """
        Name clusters, in every version that has their ids.

        :param name: The model's name.
        :param names: The name of each cluster id. An empty string removes a name.
        :param version: The version that must have these ids. By default the published one.
        :return: That version with its names.
        :raises KMeansError: If the version or an id does not exist, or a name is not a string.
        """
        store = self._open_store()
        model = load_model(store, name, version)
        for id_, text in names.items():
            if id_ not in model.cluster_ids:
                ids = ", ".join(map(str, model.cluster_ids[:50]))
                raise KMeansError(f"Version {model.version} of {name!r} has no cluster {id_!r}. Its ids are {ids}.")
            if not isinstance(text, str):
                raise KMeansError(f"The name of cluster {id_} must be a text, not {text!r}.")
        key = {"name": name, "numbering": model.numbering}
        store.write(NAMES, *(key | {"cluster_id": id_, "cluster_name": text} for id_, text in names.items()))
        return attach_names(store, model)

    def create_group_views(self, name: str) -> None:
        """
        Give one group the views that a model without a family has. Every later publish keeps them current.

        :param name: The name of the group's model, such as `trips:region=north`.
        :raises KMeansError: If that is no group, or it has no published version.
        """
        group_views.create_group_views(self._open_store(), name)

    def drop_group_views(self, name: str) -> None:
        """
        Drop the views of single groups, with their label history. The family's views and all labels stay.

        :param name: The name of a group's model, or a family's for all its groups.
        :raises KMeansError: If that is neither.
        """
        group_views.drop_group_views(self._open_store(), name)

    def _open_store(self) -> Store:
        """Open the store anew, because a run may have created the tables since the last call."""
        return Store(self._db, self._database)


_VERSION_COLUMNS = ", ".join(field for field in Version.model_fields if field != "published")
