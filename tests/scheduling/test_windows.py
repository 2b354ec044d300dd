"""The period of each type of DAG run, and its SQL condition."""

from datetime import datetime, timedelta
from types import SimpleNamespace

import pendulum
import pytest

from airflow_kmeans import KMeansError, Window
from airflow_kmeans.operators.window import resolve_run_period
from airflow_kmeans.period import resolve_period

NOW = "2030-01-01T17:30Z"


def resolve_window(lookback, start=None, end=None, logical_date=None, zone="America/New_York"):
    """Return the period of a run with these times, which reach a task in UTC."""
    times = {"data_interval_start": start, "data_interval_end": end, "logical_date": logical_date, "run_after": NOW}
    run = SimpleNamespace(**{key: time and datetime.fromisoformat(time) for key, time in times.items()})
    context = {"dag_run": run, "dag": SimpleNamespace(timezone=pendulum.timezone(zone), timetable=None)}
    return resolve_run_period(Window(column="time", lookback=lookback), context)


MARCH_10, MARCH_11 = "2024-03-10T05:00Z", "2024-03-11T04:00Z"
RUNS = {
    "cron string": (("1 day", MARCH_11, MARCH_11, MARCH_11), MARCH_10, MARCH_11),
    "interval timetable": ((None, MARCH_10, MARCH_11, MARCH_10), MARCH_10, MARCH_11),
    "interval and look-back": (("1 month", MARCH_10, MARCH_11, MARCH_10), "2024-02-11T05:00Z", MARCH_11),
    "hours are not days": (("24 hours", MARCH_11, MARCH_11, MARCH_11), "2024-03-10T04:00Z", MARCH_11),
    "Asset, or manual without a date": (("1 day",), "2029-12-31T17:30Z", NOW),
    "logical date from the command line": (("1 day", NOW, NOW, MARCH_11), MARCH_10, MARCH_11),
    "the hour that happens twice": (
        (None, "2024-11-03T05:00Z", "2024-11-03T06:00Z"),
        "2024-11-03T05:00Z",
        "2024-11-03T06:00Z",
    ),
}


@pytest.mark.parametrize(("run", "start", "end"), RUNS.values(), ids=RUNS)
def test_each_run_type_gets_its_window(run, start, end):
    period = resolve_window(*run)
    assert (period.start, period.end) == (datetime.fromisoformat(start), datetime.fromisoformat(end))


def test_a_run_without_an_interval_needs_a_lookback():
    with pytest.raises(KMeansError, match="Give its window a lookback"):
        resolve_window(None, MARCH_11, MARCH_11, MARCH_11)


def test_times_that_would_be_ignored_or_are_reversed_are_rejected():
    now = datetime.fromisoformat(NOW)
    with pytest.raises(KMeansError, match="Give a window"):
        resolve_period(None, None, now)
    with pytest.raises(KMeansError, match="after its end"):
        resolve_period(Window(column="time"), now + timedelta(1), now)


@pytest.mark.parametrize(
    ("column_type", "zone", "first_day", "expected_counts"),
    [
        ("DateTime('Asia/Tokyo')", "America/New_York", "2024-11-02", [24, 25, 24]),
        ("Nullable(DateTime64(3))", "Europe/Berlin", "2024-03-30", [24, 23, 24]),
        ("Date", "Asia/Tokyo", "2024-03-30", [24, 24, 24]),
        ("Date32", "America/New_York", "2024-11-02", [24, 24, 24]),
    ],
)
def test_daily_windows_share_no_row_and_miss_none(workspace, column_type, zone, first_day, expected_counts):
    workspace.create_table(f"time {column_type}", "")
    workspace.execute_statements(
        "INSERT INTO data SELECT toDateTime('2024-01-01', 'UTC') + number * 3600 FROM numbers(9000)"
    )
    midnights = [pendulum.parse(first_day, tz=zone).add(days=day).in_tz("UTC").isoformat() for day in (1, 2, 3)]
    conditions = [resolve_window("1 day", end, end, end, zone).build_condition(column_type) for end in midnights]
    assert [
        workspace.query_column(f"SELECT count() FROM data WHERE {condition}")[0] for condition in conditions
    ] == expected_counts
    assert workspace.query_column(f"SELECT count() FROM data WHERE {' OR '.join(conditions)}") == [sum(expected_counts)]
    if "Time" not in column_type:
        assert workspace.query_column(f"SELECT DISTINCT toString(time) FROM data WHERE {conditions[0]}") == [first_day]
