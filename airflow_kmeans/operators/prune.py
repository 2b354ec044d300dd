"""The task that deletes old versions of a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_kmeans.operators.base import KMeansOperator

if TYPE_CHECKING:
    from airflow.sdk import Context


class KMeansPruneOperator(KMeansOperator):
    """
    Delete old versions, except the published one, its predecessor and the indexed one.

    :param name: The model's name. Templated.
    :param keep: The number of newest versions to retain.
    :param model_database: The spec's `database`, by default the connection's. Templated.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: The numbers of the deleted versions.
    """

    template_fields: Sequence[str] = ("name", "model_database")

    def __init__(self, *, name: str, keep: int, model_database: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.name = name
        self.keep = keep
        self.model_database = model_database

    def execute(self, context: Context) -> list[int]:
        from airflow_kmeans.registry.pruning import prune

        with self.open_store(context, self.model_database) as store:
            return prune(store, self.name, self.keep)
