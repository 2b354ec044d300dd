"""The task that writes a stored model to a file."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_kmeans.exports.formats import export_model
from airflow_kmeans.operators.base import KMeansOperator, Reference, parse_version

if TYPE_CHECKING:
    from airflow.sdk import Context


class KMeansExportOperator(KMeansOperator):
    """
    Write a model as ONNX or JSON. The file is replaced in one step, so a reader never sees a part of it.

    :param name: The model's name. Templated.
    :param path: The file on the worker. Its extension, `.onnx` or `.json`, selects the format. Templated.
    :param version: The version number, by default the one that is published when the task runs. Templated.
    :param model_database: The spec's `database`, by default the connection's. Templated.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: The model's `name` and `version`, and the file's absolute `path`.
    """

    template_fields: Sequence[str] = ("name", "path", "version", "model_database")

    def __init__(
        self,
        *,
        name: str,
        path: str | Path,
        version: int | str | None = None,
        model_database: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.name = name
        self.path = path
        self.version = version
        self.model_database = model_database

    def execute(self, context: Context) -> Reference:
        from airflow_kmeans.registry.versions import load_model

        with self.open_store(context, self.model_database) as store:
            model = load_model(store, self.name, None if self.version is None else parse_version(self.version))
            path = export_model(model, Path(self.path))
        return {"name": model.name, "version": model.version, "path": str(path.absolute())}
