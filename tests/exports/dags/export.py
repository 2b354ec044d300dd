from airflow.providers.common.compat.sdk import DAG

from airflow_kmeans import KMeansExportOperator

with DAG("export", schedule=None):
    KMeansExportOperator(
        task_id="export", name="model", path="{{ dag_run.conf.path }}", model_database="{{ dag_run.conf.database }}"
    )
