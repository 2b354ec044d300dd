"""The task that builds a model's search index."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow_kmeans.operators.base import Reference
from airflow_kmeans.operators.stored_model import StoredModelOperator

if TYPE_CHECKING:
    from airflow.sdk import Context


class KMeansIndexOperator(StoredModelOperator):
    """
    Build a model's search index, or update it with the rows that changed.

    :param name: The model's name. Templated.
    :param version: The version number, by default the one that is published when the task runs. Templated.
    :param source: A table, view or `Query` with the model's features, by default the model's source. Templated.
    :param model_database: The spec's `database`, by default the connection's. Templated.
    :param compress: Also store one byte for every eight vector elements, so that a search reads fewer bytes.
    :param cells: The approximate number of cells, by default 4 times the square root of the row count.
    :param duplicates_within: Also write `kmeans_duplicates_<name>`, with the groups of rows within this distance.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: The version and the row counts.
    """

    def __init__(
        self,
        *,
        compress: bool = False,
        cells: int | None = None,
        duplicates_within: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.compress = compress
        self.cells = cells
        self.duplicates_within = duplicates_within

    def execute(self, context: Context) -> Reference:
        from airflow_kmeans.vector_search.build import write_index
        from airflow_kmeans.vector_search.duplicates import write_duplicates

        with self.open_model(context) as (store, model):
            result = write_index(store.db, model, self.source, compress=self.compress, cells=self.cells).model_dump()
            if self.duplicates_within is not None:
                result["duplicates"] = write_duplicates(store, self.name, self.duplicates_within).model_dump()
        return result
