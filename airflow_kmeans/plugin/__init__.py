"""The report in Airflow's web interface. Every Airflow process loads this module, so the page is imported on use."""

from airflow.plugins_manager import AirflowPlugin

from airflow_kmeans import compat
from airflow_kmeans.operators.link import ReportLink


def _render_response(dag_id: str, run_id: str, model_index: int, may_read_logs: bool, group: str) -> tuple[str, int]:
    from airflow_kmeans.plugin.page import render_response

    return render_response(dag_id, run_id, model_index, may_read_logs, group)


KMeansPlugin = type(
    "KMeansPlugin", (AirflowPlugin,), {"name": "kmeans", **compat.build_plugin_views(ReportLink.name, _render_response)}
)
