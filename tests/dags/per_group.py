"""One model for each region, with the spec from the run's conf."""

from datetime import timedelta

from airflow.providers.common.compat.sdk import DAG

from airflow_kmeans import KMeansPerGroupTaskGroup, KMeansPredictOperator, KMeansSpec
from airflow_kmeans.compat import EmptyOperator


def build_spec(context):
    return KMeansSpec(**context["dag_run"].conf)


with DAG("per_group", schedule=None, default_args={"retries": 0}):
    KMeansPerGroupTaskGroup(spec=build_spec, by="region") >> EmptyOperator(task_id="downstream")

with DAG("per_region_and_year", schedule=None, default_args={"retries": 1, "retry_delay": timedelta(0)}):
    groups = KMeansPerGroupTaskGroup(spec=build_spec, by=["region", "year"], report_count=1)
    groups >> KMeansPredictOperator(
        task_id="predict", name="{{ dag_run.conf.name }}", model_database="{{ dag_run.conf.database }}"
    )
