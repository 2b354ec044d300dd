"""The link from a task to its run's report."""

from collections.abc import Sequence
from typing import Any

from airflow.providers.common.compat.sdk import BaseOperator, BaseOperatorLink

from airflow_kmeans import compat
from airflow_kmeans.operators.base import KMeansOperator


class ReportLink(BaseOperatorLink):
    """The button on a task that opens its run's report."""

    name = "k-means report"

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        """Return the URL of the report of the DAG run in `ti_key`."""
        return compat.build_report_link(ti_key.dag_id, ti_key.run_id)


class ReportedOperator(KMeansOperator):
    """The base class of the tasks whose XComs identify a run's versions for the report. It tags the DAG `kmeans`."""

    # As a template field, the connection's id is part of the serialized DAG, where the web server reads it.
    template_fields: Sequence[str] = ("clickhouse_conn_id",)
    operator_extra_links = (ReportLink(),)

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if dag := self.get_dag():
            compat.tag_dag(dag)
