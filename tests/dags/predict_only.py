from airflow.providers.common.compat.sdk import DAG

from airflow_kmeans import KMeansPredictOperator

with DAG("predict_only"):
    KMeansPredictOperator(task_id="predict", name="model", model_database="{{ dag_run.conf.database }}", into="out")
