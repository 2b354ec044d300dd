"""
### Cluster the flights again every day

Each run clusters the 30 days before it. The clusters keep their ids from day to day, and the run fails if its rows
look broken. Otherwise it then labels the day's flights.

The flights are those of 2013, so run a backfill over some days of that year, or trigger it with such a logical date.
A run for any other day finds no rows and fails, as it would if a table's load had stopped.
"""

from itertools import chain

import pendulum
from airflow.providers.common.compat.sdk import DAG, task

from airflow_kmeans import (
    KMeansFreshRowsSensor,
    KMeansPredictOperator,
    KMeansPruneOperator,
    KMeansSpec,
    KMeansTaskGroup,
    Window,
    model_asset,
)

spec = KMeansSpec(
    name="daily_flights",
    source="demo.flights",
    features=["dep_delay", "distance", "hour"],
    k=4,
    id_column="id",
    window=Window(column="time_hour", lookback="30 days"),
)

with DAG(
    "kmeans_daily",
    schedule="@daily",
    start_date=pendulum.datetime(2013, 1, 2, tz="America/New_York"),
    catchup=False,
    max_active_runs=1,
    doc_md=__doc__,
):
    # No more flights will arrive, so the sensor checks once. For a table that still grows, leave out `timeout`.
    fresh_rows = KMeansFreshRowsSensor(task_id="fresh_rows", spec=spec, min_rows=100, timeout=0)
    kmeans = KMeansTaskGroup(group_id="kmeans", spec=spec)
    predict = KMeansPredictOperator(
        task_id="predict",
        name=spec.name,
        window=Window(column="time_hour", lookback="1 day"),
        trigger_rule="none_failed",  # a day with too few rows for a refit still gets its labels
    )
    fresh_rows >> kmeans >> predict >> KMeansPruneOperator(task_id="prune", name=spec.name, keep=30)

with DAG(
    "kmeans_daily_reader",
    schedule=[model_asset(spec.name)],
    start_date=pendulum.datetime(2013, 1, 1),
    is_paused_upon_creation=False,  # a paused DAG misses the events
):

    @task(task_id="announce")
    def print_versions(**context):
        """A placeholder for a consumer of the segments, such as a dashboard's refresh."""
        # Airflow 2 uses the second key.
        events = context.get("triggering_asset_events") or context.get("triggering_dataset_events", {})
        for event in chain(*events.values()):
            print(f"Version {event.extra['version']} is published, with an SSE of {event.extra['sse']:,.0f}")

    print_versions()
