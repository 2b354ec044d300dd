"""The tasks that change the published version on request, and the one that announces changes made outside Airflow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_kmeans import compat
from airflow_kmeans.operators.base import KMeansOperator, Reference, parse_version
from airflow_kmeans.operators.events import (
    ANY_MODEL,
    emit_missing_events,
    emit_task_events,
    list_task_publications,
    send_metrics,
    summarize_outcome,
)
from airflow_kmeans.operators.family_events import announce_family, is_itemized

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_kmeans.model.model import Model
    from airflow_kmeans.registry.store import Store


class VersionChangeOperator(KMeansOperator):
    """The base class of the tasks that change the published version. A retry or a clear does not repeat the change."""

    template_fields: Sequence[str] = ("name", "reason", "user", "model_database")

    def __init__(
        self,
        *,
        name: str,
        reason: str | None = None,
        user: str | None = None,
        model_database: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"outlets": [ANY_MODEL], **kwargs})
        self.name = name
        self.reason = reason
        self.user = user
        self.model_database = model_database

    def execute(self, context: Context) -> Reference:
        actor = f"DAG {self.dag_id}, task {self.task_id}, run {context['run_id']}"
        if user := self.user or compat.get_triggering_user(context):
            actor += f", user {user}"
        with self.open_store(context, self.model_database) as store:
            publications = list_task_publications(context, store, self.name, [self.task_id])
            changed_versions = [publication.version for publication in publications]
            model = self.apply_change(store, actor, changed_versions)
            emit_task_events(self, context, store, self.name)
        if model.published:
            send_metrics(model)
        return summarize_outcome(model)

    def apply_change(self, store: Store, actor: str, changed_versions: Sequence[int]) -> Model:
        """Make the change and return its version. Earlier tries of this task have published `changed_versions`."""
        raise NotImplementedError


class KMeansPublishVersionOperator(VersionChangeOperator):
    """
    Publish a stored version, even one that was kept back, and emit the event on `model_asset(name)`.

    :param name: The model's name. Templated.
    :param version: The version number. Templated.
    :param reason: The reason to record. Templated.
    :param user: The user to record beside the DAG run, by default the one who triggered it. Templated.
    :param model_database: The spec's `database`, by default the connection's. Templated.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: The version's reference and scores.
    """

    template_fields: Sequence[str] = ("version", *VersionChangeOperator.template_fields)

    def __init__(self, *, version: int | str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.version = version

    def apply_change(self, store: Store, actor: str, changed_versions: Sequence[int]) -> Model:
        from airflow_kmeans.registry.publishing import publish_manually
        from airflow_kmeans.registry.versions import load_model

        version = parse_version(self.version)
        if version in changed_versions:
            self.log.info("An earlier try has published version %d.", version)
            return load_model(store, self.name, version)
        return publish_manually(store, self.name, version, actor=actor, reason=self.reason or None)


class KMeansRollBackOperator(VersionChangeOperator):
    """
    Publish the version that was published before the current one, and emit the event on `model_asset(name)`.

    :param name: The model's name. Templated.
    :param reason: The reason to record. Templated.
    :param user: The user to record beside the DAG run, by default the one who triggered it. Templated.
    :param model_database: The spec's `database`, by default the connection's. Templated.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: The reference and scores of the version that it published.
    """

    def apply_change(self, store: Store, actor: str, changed_versions: Sequence[int]) -> Model:
        from airflow_kmeans.registry.publishing import roll_back
        from airflow_kmeans.registry.versions import load_model

        if changed_versions:
            self.log.info("An earlier try has rolled back to version %d.", changed_versions[-1])
            return load_model(store, self.name, changed_versions[-1])
        return roll_back(store, self.name, actor=actor, reason=self.reason or None)


class KMeansAnnounceOperator(KMeansOperator):
    """
    Emit an event on `model_asset(name)` for each change that has none, such as a publish from Python or the command.

    It covers every model and family in the database. Schedule one such task for each database.

    :param model_database: The specs' `database`, by default the connection's. Templated.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: The number of events.
    """

    template_fields: Sequence[str] = ("model_database",)

    def __init__(self, *, model_database: str | None = None, **kwargs: Any) -> None:
        # Two concurrent instances would both find the same event missing.
        super().__init__(**{**kwargs, "outlets": [ANY_MODEL], "max_active_tis_per_dag": 1})
        self.model_database = model_database

    def execute(self, context: Context) -> int:
        from airflow_kmeans.registry.families import list_families, list_group_statuses
        from airflow_kmeans.registry.publications import load_publications
        from airflow_kmeans.registry.registry import Registry

        with self.open_store(context, self.model_database) as store:
            names = {version.name for version in Registry(store.db.client, store.database).models()}
            event_count = 0
            for family in list_families(store):
                statuses = list_group_statuses(store, family.name)
                event_count += announce_family(context, store, family, statuses)
                if not is_itemized(statuses):
                    names -= {status.name for status in statuses}
            histories = (load_publications(store, name) for name in sorted(names))
            return event_count + sum(emit_missing_events(context, store, history) for history in histories if history)
