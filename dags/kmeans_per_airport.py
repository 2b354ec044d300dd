"""
### One model for each airport

Clusters the flights of each of New York's three airports on their own, as the models `airport_routes:origin=JFK` and
so on. The run's report lists them, and leads to the page of each.
"""

from airflow.providers.common.compat.sdk import DAG

from airflow_kmeans import KMeansPerGroupTaskGroup, KMeansSpec

spec = KMeansSpec(name="airport_routes", source="demo.flights", features=["distance", "dep_delay", "hour"], k=4)

with DAG("kmeans_per_airport", schedule=None, doc_md=__doc__):
    KMeansPerGroupTaskGroup(group_id="airports", spec=spec, by="origin")
