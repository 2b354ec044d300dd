"""
### Cluster any ClickHouse table

Trigger this DAG, and enter a table, its features and the Ks to try.
Its defaults cluster the flights of `airflow-kmeans demo`.
"""

from airflow.providers.common.compat.sdk import DAG

from airflow_kmeans import KMeansTaskGroup
from airflow_kmeans.form import form_params, spec_from_params

params = form_params(
    source="demo.flights",
    features=["dep_delay", "arr_delay", "distance", "air_time", "hour"],
    k_min=2,
    k_max=7,
)

with DAG("kmeans_form", schedule=None, params=params, doc_md=__doc__):
    KMeansTaskGroup(group_id="kmeans", spec=spec_from_params)
