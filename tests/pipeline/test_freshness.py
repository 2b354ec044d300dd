from datetime import UTC, datetime

from airflow_kmeans import Refresh, Window, fit
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.period import resolve_period
from airflow_kmeans.pipeline.freshness import measure_freshness
from airflow_kmeans.registry.store import Store


def build_date(number):
    return datetime(2024, 1, number, tzinfo=UTC)


def measure_counts(workspace, spec, until=None):
    freshness = measure_freshness(Store(Connection(workspace.client)), spec, resolve_period(spec.window, None, until))
    return freshness.rows, freshness.fresh_rows, freshness.repeat


def insert_rows(workspace, on_day, rows):
    workspace.execute_statements(f"INSERT INTO data SELECT '2024-01-{on_day:02}', number FROM numbers({rows})")


def test_without_a_window_added_rows_are_fresh_and_a_change_makes_all_fresh(workspace):
    spec = workspace.build_spec(workspace.create_points_table([0, 1, 10, 11]), k=2)
    assert measure_counts(workspace, spec) == (4, 4, False)
    fit(workspace.client, spec)
    assert measure_counts(workspace, spec) == (4, 0, False)
    assert measure_counts(workspace, spec.replace(k=3)) == (4, 4, False)
    workspace.create_points_table([0, 1, 10, 11, 12])
    assert measure_counts(workspace, spec) == (5, 1, False)
    workspace.create_points_table([0, 1, 10, 99])
    assert measure_counts(workspace, spec) == (4, 4, False)


def test_in_a_window_later_and_late_rows_are_fresh(workspace):
    workspace.create_table("day Date, x Float64", "")
    spec = workspace.build_spec(["x"], k=2, window=Window(column="day", lookback="3 days"))
    for on_day, rows in [(1, 7), (7, 10), (8, 20), (9, 30)]:
        insert_rows(workspace, on_day, rows)
    fit(workspace.client, spec, until=build_date(10))

    assert measure_counts(workspace, spec, build_date(10)) == (60, 0, True)
    assert measure_counts(workspace, spec, build_date(11)) == (50, 0, False)
    insert_rows(workspace, 10, 4)
    assert measure_counts(workspace, spec, build_date(11)) == (54, 4, False)
    insert_rows(workspace, 9, 2)
    assert measure_counts(workspace, spec, build_date(11)) == (56, 6, False)
    assert measure_counts(workspace, spec, build_date(10)) == (62, 2, False)
    assert measure_counts(workspace, spec, build_date(13)) == (4, 4, False)
    assert measure_counts(workspace, spec, build_date(20)) == (0, 0, False)
    assert measure_counts(workspace, spec, build_date(9)) == (
        30,
        30,
        False,
    )  # a backfill is not measured against a later window


def test_a_version_that_was_kept_back_has_seen_its_rows_but_an_unfinished_one_has_not(workspace):
    spec = workspace.build_spec(workspace.create_points_table([0, 1, 10, 11]), k=2)
    fit(workspace.client, spec)
    workspace.execute_statements("TRUNCATE TABLE kmeans_published")
    assert measure_counts(workspace, spec) == (4, 4, False)

    staged = spec.replace(refresh=Refresh(publish="never"))
    fit(workspace.client, staged)
    assert measure_counts(workspace, staged) == (4, 0, False)
