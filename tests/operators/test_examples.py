"""The example DAGs under `dag.test()`."""

from pathlib import Path

import pendulum
import pytest

from airflow_kmeans import Registry
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.demo.flights import load_flights
from airflow_kmeans.plugin.page import render_response
from tests.support.dag_runs import EXAMPLES, get_release, get_task_states, list_events, load_dags


@pytest.fixture
def flights(workspace):
    load_flights(Connection(workspace.client))


def test_every_example_parses_and_the_reader_is_not_paused(airflow_db):
    dags = load_dags(EXAMPLES)
    assert {Path(dag.fileloc) for dag in dags.values()} == set(EXAMPLES.glob("*.py"))
    assert dags["kmeans_daily_reader"].is_paused_upon_creation is False


def test_the_daily_example_publishes_and_labels_and_skips_a_day_that_it_has_seen(workspace, flights, load_dag):
    dag, day = load_dag("kmeans_daily", EXAMPLES), pendulum.datetime(2013, 3, 11, tz="America/New_York")
    date = "logical_date" if get_release() >= (3, 0) else "execution_date"
    run = dag.test(**{date: day})
    assert [task for task, state in get_task_states(run).items() if state != "success"] == ["kmeans.keep"]
    assert list_events(run) == [("kmeans/daily_flights", 1)]

    repeat = dag.test(**{date: day.add(hours=1)})
    executed_states = {task: state for task, state in get_task_states(repeat).items() if state != "skipped"}
    assert (repeat.state, executed_states) == ("success", {"predict": "success", "prune": "success"})
    predicted = workspace.query_column("SELECT id FROM default.kmeans_predictions_daily_flights ORDER BY id")
    assert predicted == workspace.query_column("SELECT id FROM demo.flights WHERE month = 3 AND day = 10 ORDER BY id")
    assert len(Registry(workspace.client, "default").versions("daily_flights")) == 1


def test_the_daily_example_fails_and_says_why_on_a_day_without_flights(flights, load_dag):
    run = load_dag("kmeans_daily", EXAMPLES).test()
    assert (run.state, get_task_states(run)["fresh_rows"]) == ("failed", "failed")
    assert "There are no rows in demo.flights" in render_response("kmeans_daily", run.run_id, 0)[0]


@pytest.mark.slow
def test_the_example_by_hand_labels_and_has_a_report(workspace, flights, load_dag):
    run = load_dag("kmeans_by_hand", EXAMPLES).test()
    assert {task.state for task in run.get_task_instances()} == {"success"}
    assert workspace.query_column("SELECT count() FROM default.kmeans_current_labels_routes") == [327_346]
    page, status = render_response("kmeans_by_hand", run.run_id, 0)
    assert (status, "327,346" in page) == (200, True)


@pytest.mark.slow
def test_the_example_per_airport_publishes_three_models(flights, load_dag):
    run = load_dag("kmeans_per_airport", EXAMPLES).test()
    assert sorted(list_events(run)) == [
        ("kmeans/airport_routes", None),
        *((f"kmeans/airport_routes:origin={airport}", 1) for airport in ("EWR", "JFK", "LGA")),
    ]
