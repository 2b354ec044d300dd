"""The task that keeps each group's mean vector up to date."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_kmeans.operators.base import KMeansOperator

if TYPE_CHECKING:
    from airflow.sdk import Context


class KMeansGroupMeansOperator(KMeansOperator):
    """
    Create a view with the mean of each feature for each group. `remove_group_means` drops it.

    :param name: The suffix of the view's name, `kmeans_means_<name>`. Templated.
    :param source: A table or view. Templated.
    :param group_by: The columns that identify a group.
    :param features: Columns of numbers, or of arrays of numbers.
    :param length: The array length, by default the most common one. Rows with another length are excluded.
    :param incremental: Maintain sums with a materialized view. Reads are faster, and inserts into `source` slower.
    :param model_database: The database of the view, by default the connection's. Templated.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: The view's name.
    """

    template_fields: Sequence[str] = ("name", "source", "model_database")

    def __init__(
        self,
        *,
        name: str,
        source: str,
        group_by: str | Sequence[str],
        features: str | Sequence[str],
        length: int | None = None,
        incremental: bool = False,
        model_database: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.name = name
        self.source = source
        self.group_by = group_by
        self.features = features
        self.length = length
        self.incremental = incremental
        self.model_database = model_database

    def execute(self, context: Context) -> str:
        from airflow_kmeans.group_means.tracking import create_group_means

        with self.open_store(context, self.model_database) as store:
            return create_group_means(
                store, self.name, self.source, self.group_by, self.features, self.length, self.incremental
            )
