from airflow.providers.common.compat.sdk import DAG

from airflow_kmeans import KMeansIndexOperator

with DAG("index", schedule=None):
    KMeansIndexOperator(
        task_id="index", name="model", duplicates_within=0.2, model_database="{{ dag_run.conf.database }}"
    )
