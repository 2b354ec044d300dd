"""The base of the tasks that apply a stored model to a source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from airflow_kmeans.operators.base import KMeansOperator, parse_version
from airflow_kmeans.spec import Query

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_kmeans.model.model import Model
    from airflow_kmeans.registry.store import Store


class StoredModelOperator(KMeansOperator):
    """
    The base class of the tasks that load a model by its name.

    :param name: The model's name. Templated.
    :param version: The version number, by default the one that is published when the task runs. Templated.
    :param source: A table, view or `Query` with the model's features, by default the model's source. Templated.
    :param model_database: The spec's `database`, by default the connection's. Templated.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    """

    template_fields: Sequence[str] = ("name", "version", "source", "model_database")

    def __init__(
        self,
        *,
        name: str,
        version: int | str | None = None,
        source: str | Query | None = None,
        model_database: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.name = name
        self.version = version
        self.source = source
        self.model_database = model_database

    @contextmanager
    def open_model(self, context: Context) -> Iterator[tuple[Store, Model]]:
        """Yield the store and the model. Raise `KMeansError` if `version` is invalid or not stored."""
        from airflow_kmeans.registry.versions import load_model

        with self.open_store(context, self.model_database) as store:
            yield store, load_model(store, self.name, self.get_version())

    def get_version(self) -> int | None:
        """Return the rendered `version` as a number, or None for the published one."""
        return None if self.version is None else parse_version(self.version)

    def render_template(self, content: Any, *args: Any, **kwargs: Any) -> Any:
        """Render `content`, including the SQL of a `Query`."""
        if isinstance(content, Query):
            return Query(sql=super().render_template(content.sql, *args, **kwargs))
        return super().render_template(content, *args, **kwargs)
