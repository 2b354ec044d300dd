"""The task that labels a table with a stored model."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.operators.base import Reference, render_untrusted_template
from airflow_kmeans.operators.lineage import Lineage
from airflow_kmeans.operators.stored_model import StoredModelOperator
from airflow_kmeans.operators.window import resolve_run_period

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_kmeans.spec import Window


class KMeansPredictOperator(StoredModelOperator):
    """
    Write each row's cluster, distance and outlier flag to a table.

    :param name: The model's name, or a family's to label each row with its group's model. Templated.
    :param version: The version number, by default the one that is published when the task runs. Templated.
    :param source: A table, view or `Query` with the model's features, by default the model's source. Templated.
    :param model_database: The spec's `database`, by default the connection's. Templated.
    :param into: The output table. It is created if it does not exist. Templated.
    :param columns: The source columns to copy, by default the spec's `id_column`, or else its other columns.
    :param where: A SQL condition that rows must meet. Templated.
    :param window: Label only the run's period. The rows of other periods are unchanged.
    :param overwrite: Replace all of this model's rows in the window, regardless of their source and filter, even if the
        result is empty.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: The table's name, the version and the row counts.
    """

    template_fields: Sequence[str] = (*StoredModelOperator.template_fields, "into", "where")

    def __init__(
        self,
        *,
        into: str | None = None,
        columns: Sequence[str] | None = None,
        where: str | None = None,
        window: Window | None = None,
        overwrite: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.into = into
        self.columns = columns
        self.where = where
        self.window = window
        self.overwrite = overwrite

    def execute(self, context: Context) -> Reference:
        from airflow_kmeans.predictions.predict import write_predictions
        from airflow_kmeans.predictions.targets import get_representative, load_target
        from airflow_kmeans.registry.versions import get_models_table_name

        with self.open_store(context, self.model_database) as store:
            target = load_target(store, self.name, self.get_version())
            period = resolve_run_period(self.window, context)
            result = write_predictions(
                store.db,
                target,
                self.source,
                into=self.into,
                columns=self.columns,
                where=self.where,
                period=period,
                overwrite=self.overwrite,
                render=partial(_render_stored_template, context) if context.get("ds") else None,
            )
            inputs = [
                self.source or get_representative(target).source,
                store.tables.qualify_name(get_models_table_name()),
            ]
            self._lineage = Lineage(store.db, inputs, [result.table])
        return result.model_dump()


def _render_stored_template(context: Context, template: str) -> str:
    """Render a template of a stored spec. It may come from a trigger form, so it gets no connection or variable."""
    try:
        return render_untrusted_template(template, context)
    except TemplateError as error:
        raise KMeansError(
            f"The model's template {template!r:.200} cannot be rendered: {error}. Pass source and where to this task."
        ) from None
