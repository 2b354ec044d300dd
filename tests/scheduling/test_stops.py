"""Runs that are marked as failed or cleared under a real scheduler, on embedded ClickHouse."""

import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from airflow_kmeans import KMeansSpec
from airflow_kmeans.compat import RELEASE
from tests.support.scheduler import RealAirflow, wait_for

pytestmark = [pytest.mark.scheduler, pytest.mark.slow, pytest.mark.timeout(900)]

TIMEOUT_SECONDS = 600
ROWS = "SELECT 'north' AS region, toFloat64(number) AS x FROM numbers(10)"


def query_embedded(path, query):
    """Return the result's lines. It uses a subprocess, since one process can open only one embedded directory."""
    script = "import sys, chdb.session; print(chdb.session.Session(sys.argv[1]).query(sys.argv[2], 'TSV'))"
    with FileLock(path.with_suffix(".lock")):
        return subprocess.check_output([sys.executable, "-c", script, path, query], text=True).split()


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    directory = tmp_path_factory.mktemp("airflow")
    query_embedded(directory / "clickhouse", f"CREATE TABLE data ORDER BY x AS {ROWS}")
    settings = {
        # A marked task usually continues until its own check, not until a heartbeat's signal. The interval must stay
        # short, because Airflow sometimes records a task's failure only at the next heartbeat.
        "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "20",
        "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.5",
    }
    with RealAirflow(directory, Path(__file__).parent / "stop_dags", settings=settings) as airflow:
        yield airflow


class PausedRun:
    """A DAG run that fits the model `name`, and whose `paused_tasks` wait before they execute."""

    def __init__(self, airflow, dag_id, name, paused_tasks=()):
        self.airflow = airflow
        self.name = name
        self.directory = airflow.home.directory / name
        self.directory.mkdir()
        for task in paused_tasks:
            (self.directory / f"{task}.pause").touch()
        spec = KMeansSpec(name=name, source="data", features=["x"], k=1).model_dump(mode="json")
        self.path = airflow.trigger_dag(dag_id, {"spec": spec, "directory": str(self.directory)})

    def wait_for_breakpoint(self, task):
        wait_for((self.directory / f"{task}.reached").exists, task, TIMEOUT_SECONDS)

    def wait_for_state(self, task, *states):
        wait_for(lambda: self.get_states()[task] in states, f"{task} in {states}", TIMEOUT_SECONDS, interval=1)

    def resume_task(self, task):
        (self.directory / f"{task}.pause").unlink()

    def mark_failed(self):
        self.airflow.request_api("PATCH", self.path, {"state": "failed"})

    def wait_for_end(self):
        return self.airflow.wait_for_run(self.path, TIMEOUT_SECONDS)

    def get_states(self):
        return {task["task_id"].split(".")[-1]: task["state"] for task in self.airflow.list_tasks(self.path)}

    def get_event_versions(self):
        events = [event["extra"] for event in self.airflow.list_events()]
        return [event["version"] for event in events if event["name"].startswith(f"{self.name}:")]

    def get_stored_versions(self, table):
        if query_embedded(self.airflow.clickhouse, f"EXISTS {table}") == ["0"]:
            return []
        query = f"SELECT version FROM {table} FINAL WHERE startsWith(name, '{self.name}:')"
        return list(map(int, query_embedded(self.airflow.clickhouse, query)))


def test_a_fit_that_is_marked_as_failed_while_it_waits_for_its_connection_publishes_nothing(airflow):
    run = PausedRun(airflow, "groups", "waiting", ["fit"])
    run.wait_for_breakpoint("fit")
    with FileLock(airflow.clickhouse.with_suffix(".lock")):
        run.resume_task("fit")
        run.mark_failed()
    assert (run.wait_for_end(), run.get_states()["fit"]) == ("failed", "failed")
    assert (run.get_stored_versions("kmeans_published"), run.get_event_versions()) == ([], [])


def test_a_cleared_fit_stores_no_second_version_and_sends_no_second_event(airflow):
    run = PausedRun(airflow, "groups", "cleared")
    assert run.wait_for_end() == "success"
    airflow.clear_tasks(run.path, task_ids=["kmeans.fit"], reset_dag_runs=True)
    assert run.wait_for_end() == "success"
    assert [task["try_number"] for task in airflow.list_tasks(run.path) if task["task_id"] == "kmeans.fit"] == [2]
    assert (run.get_stored_versions("kmeans_models"), run.get_event_versions()) == ([1], [1])


def test_a_run_that_is_marked_as_failed_during_a_task_after_the_group_fails(airflow):
    run = PausedRun(airflow, "followed", "running", ["predict", "clean_up"])
    run.wait_for_breakpoint("predict")
    run.mark_failed()
    run.resume_task("clean_up")
    run.resume_task("predict")
    assert (run.wait_for_end(), run.get_states()["predict"]) == ("failed", "failed")


@pytest.mark.skipif((3, 0) <= RELEASE < (3, 2), reason="the task API does not show whether a skipped task started")
def test_a_run_that_is_marked_as_failed_before_the_task_after_the_group_starts_fails(airflow):
    airflow.request_api("POST", "/pools", {"name": "single_slot", "slots": 1})
    blocker = PausedRun(airflow, "followed_by_queued_task", "blocker", ["predict"])
    blocker.wait_for_breakpoint("predict")
    run = PausedRun(airflow, "followed_by_queued_task", "queued", ["clean_up"])
    run.wait_for_state("predict", "scheduled")
    run.mark_failed()
    run.resume_task("clean_up")
    blocker.resume_task("predict")
    assert (run.wait_for_end(), run.get_states()["predict"]) == ("failed", "skipped")
    assert blocker.wait_for_end() == "success"


def test_a_run_with_a_teardown_of_its_own_fails_when_it_is_marked_as_failed_after_the_clean_up(airflow):
    run = PausedRun(airflow, "followed_by_teardown", "teardown", ["predict"])
    run.wait_for_breakpoint("predict")
    run.wait_for_state("fail_if_stopped", "up_for_reschedule", "success")
    run.mark_failed()
    run.resume_task("predict")
    assert run.wait_for_end() == "failed"
