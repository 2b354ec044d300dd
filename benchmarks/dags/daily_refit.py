"""The sensor and the task group, with the spec in the run's conf."""

from airflow.providers.common.compat.sdk import DAG

from airflow_kmeans import KMeansFreshRowsSensor, KMeansSpec, KMeansTaskGroup


def read_spec(context):
    return KMeansSpec.model_validate(context["dag_run"].conf["spec"])


with DAG("daily_refit", schedule=None):
    KMeansFreshRowsSensor(task_id="fresh", spec=read_spec) >> KMeansTaskGroup(spec=read_spec)
