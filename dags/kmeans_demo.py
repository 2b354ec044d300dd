"""
### Find the types of flight

`airflow-kmeans demo` runs this DAG. It clusters a year of flights from New York by how far they go, when they leave
and how late they arrive.
"""

from airflow.providers.common.compat.sdk import DAG

from airflow_kmeans import KMeansSpec, KMeansTaskGroup, Profile

spec = KMeansSpec(
    name="flight_types",
    source="demo.flights",
    features=["distance", "hour", "arr_delay"],
    where="arr_delay IS NOT NULL",  # canceled and diverted flights have no arrival delay
    k=range(2, 8),
    profile=Profile(columns=["carrier", "origin", "dest"]),  # shown in the report, but not clustered
)

with DAG("kmeans_demo", schedule=None, doc_md=__doc__):
    KMeansTaskGroup(group_id="kmeans", spec=spec)
