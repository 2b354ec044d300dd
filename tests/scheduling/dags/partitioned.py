"""A partitioned DAG and the consumer of its Asset. Each counts the rows of its window: N on day N of March 2024."""

import pendulum

from airflow_kmeans import KMeansFreshRowsSensor, KMeansSpec, Query, Window
from airflow_kmeans.compat import RELEASE

if RELEASE >= (3, 4):
    from airflow.sdk import DAG, Asset, CronPartitionTimetable, PartitionedAssetTimetable, StartOfDayMapper

    zone = "America/New_York"
    source = Query(sql="SELECT toDate('2024-02-29') + number AS day, arrayJoin(range(number)) AS x FROM numbers(20)")
    spec = KMeansSpec(name="partitioned", source=source, features=["x"], window=Window(column="day", lookback="1 day"))
    asset = Asset("partitioned_rows")

    with DAG(
        "partitioned",
        schedule=CronPartitionTimetable("0 0 * * *", timezone=zone, run_offset=-1),
        start_date=pendulum.datetime(2024, 3, 1),
        end_date=pendulum.datetime(2024, 4, 1),
    ):
        KMeansFreshRowsSensor(task_id="fresh_rows", spec=spec, timeout=0, outlets=[asset])

    timetable = PartitionedAssetTimetable(assets=asset, default_partition_mapper=StartOfDayMapper(timezone=zone))
    with DAG("partition_consumer", schedule=timetable):
        KMeansFreshRowsSensor(task_id="fresh_rows", spec=spec, timeout=0)
