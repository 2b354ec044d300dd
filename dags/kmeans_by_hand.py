"""
### The operators, chained by hand

A run like that of `KMeansTaskGroup`, with a task for each K at every stage. A sensor takes each K's steps, five at a
time, so it works on every release of Airflow.
"""

from airflow.providers.common.compat.sdk import DAG, task

from airflow_kmeans import KMeansSpec, model_asset
from airflow_kmeans.operators.lloyd import K_LABEL, KMeansInitOperator, KMeansSSEOperator
from airflow_kmeans.operators.model import KMeansChooseOperator, KMeansLabelOperator, KMeansPublishOperator
from airflow_kmeans.operators.prepare import KMeansCleanupOperator, KMeansFailIfStoppedOperator, KMeansPrepareOperator
from airflow_kmeans.operators.report import KMeansReportOperator
from airflow_kmeans.sensors.iterate import KMeansIterateSensor

spec = KMeansSpec(
    name="routes", source="demo.flights", features=["distance", "air_time", "hour"], k=[3, 4, 5], id_column="id"
)

with DAG("kmeans_by_hand", schedule=None, doc_md=__doc__, default_args={"retries": 2}):

    @task(trigger_rule="none_failed_min_one_success")
    def done():
        """A placeholder for downstream tasks. It also runs if `publish` is skipped, as in a backfill."""

    mapping_args = {"map_index_template": K_LABEL}
    prepare = KMeansPrepareOperator(task_id="prepare", spec=spec)
    init = KMeansInitOperator.partial(task_id="init", **mapping_args).expand(position=prepare.output)
    iterate = KMeansIterateSensor.partial(task_id="iterate", max_steps=5, **mapping_args).expand(position=init.output)
    sse = KMeansSSEOperator.partial(task_id="sse", **mapping_args).expand(position=iterate.output)
    model = KMeansChooseOperator(task_id="choose", positions=sse.output).output
    label = KMeansLabelOperator(task_id="label", model=model)
    report = KMeansReportOperator(task_id="report", model=model)
    publish = KMeansPublishOperator(task_id="publish", model=model, outlets=[model_asset(spec.name)])
    clean_up = KMeansCleanupOperator(task_id="clean_up", prepare_task_id="prepare").as_teardown()
    fail_if_stopped = KMeansFailIfStoppedOperator(
        task_id="fail_if_stopped", prepare_task_id="prepare", last_task_id="done"
    )
    label >> [publish, report]
    [publish, report] >> done() >> clean_up >> fail_if_stopped
