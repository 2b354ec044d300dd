"""The task that measures the clusters for the report."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from airflow_kmeans.operators.base import Reference
from airflow_kmeans.operators.events import summarize_model
from airflow_kmeans.operators.link import ReportedOperator
from airflow_kmeans.operators.model import KMeansModelOperator

if TYPE_CHECKING:
    from airflow.sdk import Context


class KMeansReportOperator(KMeansModelOperator, ReportedOperator):
    """
    Compute the report's data and store it in ClickHouse.

    :param model: The version's reference, from `KMeansChooseOperator`. Templated.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: The version's reference and scores.
    """

    template_fields: Sequence[str] = (*KMeansModelOperator.template_fields, *ReportedOperator.template_fields)

    def execute(self, context: Context) -> Reference:
        from airflow_kmeans.report.stored import measure_and_store_report

        with self.resume_version(context) as stored:
            measure_and_store_report(stored.fit.store, stored.model, stored.fit.source)
        return summarize_model(stored.model)
