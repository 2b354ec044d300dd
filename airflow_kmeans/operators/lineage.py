"""The tables that a task read and wrote, as OpenLineage datasets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from airflow_kmeans.spec import Query

if TYPE_CHECKING:
    from airflow_kmeans.clickhouse.connection import Connection
    from airflow_kmeans.model.model import Model
    from airflow_kmeans.registry.store import Store
    from airflow_kmeans.spec import KMeansSpec


class Lineage:
    """The `inputs` and `outputs` of a task. Each is `table` or `database.table`. An input can also be a `Query`."""

    def __init__(self, connection: Connection, inputs: Sequence[str | Query], outputs: Sequence[str]) -> None:
        self.namespace = f"clickhouse://{'embedded' if connection.embedded else urlsplit(connection.client.uri).netloc}"
        self.database = connection.client.database or "default"
        self.inputs = inputs
        self.outputs = outputs

    @classmethod
    def from_fit(cls, store: Store, model: Model) -> Lineage:
        """Return the lineage from a model's source to the models table and the views of the published version."""
        from airflow_kmeans.registry.views import get_view_name

        views = [get_view_name(view_type, model.name) for view_type in ("clusters", "labels", "moves", "rows")]
        return cls._from_views(store, model.spec, views)

    @classmethod
    def from_family(cls, store: Store, spec: KMeansSpec) -> Lineage:
        """Return the lineage from the source of a family's `spec` to the models table and the family's views."""
        from airflow_kmeans.registry.family_views import get_family_view_name

        views = [get_family_view_name(view_type, spec.name) for view_type in ("clusters", "labels")]
        return cls._from_views(store, spec, views)

    @classmethod
    def _from_views(cls, store: Store, spec: KMeansSpec, views: Sequence[str]) -> Lineage:
        from airflow_kmeans.registry.versions import get_models_table_name

        tables = [get_models_table_name(), *sorted(store.tables.filter_existing(*views))]
        return cls(store.db, [spec.source], [store.tables.qualify_name(table) for table in tables])

    def build_datasets(self) -> dict[str, Any]:
        """Return the inputs and the outputs as datasets. It needs Airflow's OpenLineage provider."""
        return {"inputs": self._convert_to_datasets(self.inputs), "outputs": self._convert_to_datasets(self.outputs)}

    def _convert_to_datasets(self, sources: Sequence[str | Query]) -> list[Any]:
        from openlineage.client.event_v2 import Dataset
        from openlineage_sql import parse

        from airflow_kmeans.clickhouse.sql import split_table

        tables: list[tuple[str | None, str]] = []
        for source in sources:
            if isinstance(source, Query):
                tables += [(table.schema, table.name) for table in parse([source.sql], "generic").in_tables]
            else:
                tables.append(split_table(source))
        return [Dataset(self.namespace, f"{database or self.database}.{table}") for database, table in tables]
