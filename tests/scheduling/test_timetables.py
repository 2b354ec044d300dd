"""The windows of consecutive runs, at the times that Airflow's own timetables give them."""

from datetime import datetime, timedelta
from importlib import import_module
from itertools import pairwise
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pendulum
import pytest
from airflow.providers.common.compat.sdk import DAG
from airflow.timetables.base import TimeRestriction
from airflow.timetables.interval import DeltaDataIntervalTimetable
from airflow.timetables.trigger import CronTriggerTimetable

from airflow_kmeans import KMeansPredictOperator, Window, fit
from tests.support.dag_runs import get_release

NEW_YORK = "America/New_York"
needs_partitions = pytest.mark.skipif(get_release() < (3, 2), reason="CronPartitionTimetable needs Airflow 3.2")


@pytest.fixture
def model(workspace):
    """A model of a table with a row for each half hour of 2024, whose `day` is the date in New York."""
    workspace.execute_statements(
        "CREATE TABLE data ENGINE = MergeTree ORDER BY id AS SELECT number AS id, number % 2 AS x, "
        f"toDateTime('2024-01-01', 'UTC') + number * 1800 AS time, toDate(time, '{NEW_YORK}') AS day "
        "FROM numbers(17568)"
    )
    return workspace.fit_model(["x"], k=1, id_column="id")


def list_run_times(timetable, first_day, zone=NEW_YORK, run_count=4):
    """Return the ends of the data intervals of consecutive scheduled runs."""
    restriction = TimeRestriction(pendulum.parse(first_day, tz=zone).in_tz("UTC"), None, catchup=True)
    intervals = [None]
    for _ in range(run_count):
        info = timetable.next_dagrun_info(last_automated_data_interval=intervals[-1], restriction=restriction)
        intervals.append(info.data_interval)
    return [interval.end for interval in intervals[1:]]


def predict_ids(workspace, schedule, window, zone=NEW_YORK, **run_fields):
    """Execute a predict task for a run with these fields, and return the ids that it labels."""
    workspace.execute_statements("DROP TABLE IF EXISTS predicted")
    with DAG("windows", schedule=schedule, start_date=pendulum.datetime(2024, 1, 1, tz=zone)) as dag:
        task = KMeansPredictOperator(
            task_id="predict",
            name="model",
            model_database=workspace.database,
            into=f"{workspace.database}.predicted",
            window=window,
        )
    run = SimpleNamespace(**dict.fromkeys(("data_interval_start", "data_interval_end", "logical_date")) | run_fields)
    ti = SimpleNamespace(dag_id="windows", run_id="run", task_id="predict", map_index=-1, xcom_push=print)
    task.execute({"dag": dag, "dag_run": run, "run_id": "run", "ti": ti, "params": {}, "test_mode": True})
    return workspace.query_column("SELECT id FROM predicted ORDER BY id")


def predict_scheduled_ids(workspace, schedule, window, time, zone=NEW_YORK):
    times = dict.fromkeys(("data_interval_start", "data_interval_end", "logical_date", "run_after"), time)
    return predict_ids(workspace, schedule, window, zone, **times)


def select_day_ids(workspace, day):
    return workspace.query_column(f"SELECT id FROM data WHERE day = '{day}' ORDER BY id")


def assert_contiguous(windows):
    assert [later[0] - earlier[-1] for earlier, later in pairwise(windows)] == [1] * (len(windows) - 1)


@pytest.mark.parametrize(
    ("cron", "zone", "first_day"),
    [
        ("0 2 * * *", NEW_YORK, "2024-03-09"),
        ("0 3 * * *", NEW_YORK, "2024-03-09"),
        ("30 1 * * *", NEW_YORK, "2024-11-02"),
        ("@daily", "America/Santiago", "2024-09-07"),
    ],
)
def test_daily_windows_are_contiguous_when_the_scheduled_time_is_skipped_or_repeated(
    workspace, model, cron, zone, first_day
):
    times = list_run_times(CronTriggerTimetable(cron, timezone=zone), first_day, zone, run_count=3)
    window = Window(column="time", lookback="1 day")
    assert_contiguous([predict_scheduled_ids(workspace, cron, window, time, zone) for time in times])


def test_the_timetables_zone_defines_a_day_when_the_dag_has_another(workspace, model):
    timetable, window = CronTriggerTimetable("0 0 * * *", timezone=NEW_YORK), Window(column="time", lookback="1 day")
    end = pendulum.datetime(2024, 11, 4, tz=NEW_YORK)
    assert predict_scheduled_ids(workspace, timetable, window, end, "UTC") == select_day_ids(workspace, "2024-11-03")


def test_windows_of_a_timedelta_schedule_are_contiguous(workspace, model):
    times = list_run_times(DeltaDataIntervalTimetable(timedelta(days=1)), "2024-03-08T12:00", run_count=3)
    window = Window(column="time", lookback="1 day")
    assert_contiguous([predict_scheduled_ids(workspace, timedelta(days=1), window, time) for time in times])


@pytest.mark.parametrize(("end", "day"), [("2024-03-11T00:00", "2024-03-10"), ("2024-11-03T23:30", "2024-11-02")])
def test_24_hours_of_a_date_column_are_one_day(workspace, model, end, day):
    window, time = Window(column="day", lookback="24 hours"), pendulum.parse(end, tz=NEW_YORK)
    assert predict_scheduled_ids(workspace, f"{time.minute} {time.hour} * * *", window, time) == select_day_ids(
        workspace, day
    )


def test_windows_of_fit_are_contiguous_when_until_is_a_skipped_time(workspace, model):
    spec = workspace.build_spec(["x"], k=1, name="windowed", window=Window(column="time", lookback="1 day"))
    ends = [datetime(2024, 3, day, 2, tzinfo=ZoneInfo(NEW_YORK)) for day in (10, 11)]
    periods = [fit(workspace.client, spec, until=end).period for end in ends]
    assert [(period.start.timestamp(), period.end.timestamp()) for period in periods] == [
        ((end - timedelta(days=1)).timestamp(), end.timestamp()) for end in ends
    ]


@needs_partitions
@pytest.mark.parametrize(
    ("run_offset", "lookback", "run_day", "expected_day"),
    [
        pytest.param(-1, "1 day", 9, "2024-03-09", id="backfill"),
        pytest.param(-1, None, 10, "2024-03-09", id="scheduled, without lookback"),
        pytest.param(-2, "1 day", 11, "2024-03-09", id="scheduled two days later"),
        pytest.param(0, "1 day", 9, "2024-03-08", id="scheduled at the partition's start"),
        pytest.param(1, "1 day", 9, "2024-03-07", id="backfill of a partition that is scheduled ahead"),
    ],
)
def test_a_partitioned_run_reads_its_partition_if_that_ends_by_its_scheduled_time(
    workspace, model, run_offset, lookback, run_day, expected_day
):
    timetable = import_module("airflow.sdk").CronPartitionTimetable(
        "0 0 * * *", timezone=NEW_YORK, run_offset=run_offset
    )
    ids = predict_ids(
        workspace,
        timetable,
        Window(column="time", lookback=lookback),
        run_after=pendulum.datetime(2024, 3, run_day, tz=NEW_YORK),
        partition_date=pendulum.datetime(2024, 3, 9, tz=NEW_YORK).in_tz("UTC"),
        partition_key="2024-03-09T00:00:00",
    )
    assert ids == select_day_ids(workspace, expected_day)


@needs_partitions
def test_a_partition_key_without_a_time_or_a_partition_date_selects_the_partition_of_that_day(workspace, model):
    timetable = import_module("airflow.sdk").CronPartitionTimetable(
        "0 2 * * *", timezone=NEW_YORK, run_offset=-1, key_format="%Y-%m-%d"
    )
    window = Window(column="day", lookback="1 day")
    ids = predict_ids(workspace, timetable, window, run_after=pendulum.now(), partition_key="2024-03-09")
    assert ids == select_day_ids(workspace, "2024-03-09")


@pytest.mark.skipif(get_release() < (3, 4), reason="the test uses the partition mappers of Airflow 3.4")
def test_a_run_of_a_partitioned_asset_reads_its_partition_regardless_of_the_trigger_time(workspace, model):
    sdk = import_module("airflow.sdk")
    asset = sdk.Asset("rows")
    daily = sdk.StartOfDayMapper(timezone=NEW_YORK)

    def predict_partition(lookback, zone="UTC", **mappers):
        return predict_ids(
            workspace,
            sdk.PartitionedAssetTimetable(assets=asset, **mappers),
            Window(column="time", lookback=lookback),
            zone,
            run_after=pendulum.datetime(2024, 6, 1),
            partition_date=pendulum.datetime(2024, 3, 10, tz=NEW_YORK).in_tz("UTC"),
            partition_key="2024-03-10",
        )

    expected = select_day_ids(workspace, "2024-03-10")  # it has 23 hours
    rollup = sdk.RollupMapper(upstream_mapper=daily, window=sdk.DayWindow())
    fan_out = sdk.FanOutMapper(
        upstream_mapper=sdk.StartOfWeekMapper(), window=sdk.WeekWindow(), downstream_mapper=daily
    )
    for mapper in (daily, rollup, fan_out, sdk.ChainMapper(sdk.IdentityMapper(), daily)):
        assert predict_partition(None, default_partition_mapper=mapper) == expected
    assert predict_partition("1 day", partition_mapper_config={asset: daily}) == expected
    # The identity mapper has no partition length, so the window ends at the partition's date.
    assert predict_partition("1 day", NEW_YORK) == select_day_ids(workspace, "2024-03-09")
