"""
Faults under a real scheduler with the LocalExecutor, on three real nodes.

The runs with isolated faults execute concurrently. The run with a shard outage and a scheduler restart follows them.
"""

import json
import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from airflow_kmeans import Execution
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import load_model
from tests.support.cluster import Cluster
from tests.support.nodes import PASSWORD
from tests.support.scheduler import RealAirflow, wait_for
from tests.support.tables import assert_same_model, generate_blobs

pytestmark = [pytest.mark.scheduler, pytest.mark.slow, pytest.mark.timeout(1200)]

POINTS, _ = generate_blobs(900, [[0, 0], [2, 1], [1, 3]], spread=1.5)
# No K converges within four steps, so the loop takes two passes.
SETTINGS = {"k": [3, 4], "init": "random", "n_init": 1, "moved_threshold": 1, "max_iterations": 4, "id_column": "id"}
SECOND_PASS = ("iterate-2-k3", "iterate-2-k4")
BLOCKING_DELAY_SECONDS = 10_000


class DagRun:
    """A run of a DAG in `dags/disturbed.py`, on a database of its own."""

    def __init__(self, deployment, dag_id="sharded", *, paused_tasks=(), failing_tasks=(), read="auto"):
        self.airflow = deployment.airflow
        self.directory = Path(tempfile.mkdtemp(dir=deployment.airflow.home.directory))
        self.workspace = deployment.stack.enter_context(deployment.cluster.open_workspace())
        self.features = self.workspace.create_sharded_points(POINTS)
        spec = self.workspace.build_spec(
            self.features, where=self.workspace.build_delay_condition(), execution=Execution(read=read), **SETTINGS
        )
        for file in [f"{task}.pause" for task in paused_tasks] + [f"{task}.fail" for task in failing_tasks]:
            (self.directory / file).touch()
        self.path = self.airflow.trigger_dag(
            dag_id, {"spec": spec.model_dump(mode="json"), "directory": str(self.directory)}
        )

    def wait_for_pid(self, task):
        """Wait until `task` has started, and return its pid."""
        file = self.directory / f"{task}.pid"
        wait_for(file.exists, f"{task} to begin", 600)
        return int(file.read_text())

    def resume_tasks(self, *tasks):
        for task in tasks:
            (self.directory / f"{task}.pause").unlink()

    def block_in_query(self, *tasks):
        """Resume paused `tasks` into a blocking query. Return their pids and the ids of those queries."""
        pids = [self.wait_for_pid(task) for task in tasks]
        self.workspace.set_delay(BLOCKING_DELAY_SECONDS)
        self.resume_tasks(*tasks)
        wait_for(lambda: len(self.workspace.list_running_queries("elapsed > 3")) == len(tasks), "a query of each task")
        self.workspace.set_delay(0)
        return pids, self.workspace.list_running_queries()

    def list_tasks(self, name):
        return [task for task in self.airflow.list_tasks(self.path) if task["task_id"].split(".")[-1] == name]

    def get_states(self, name):
        return {task["state"] for task in self.list_tasks(name)}

    def read_logs(self):
        run_id = self.airflow.request_api("GET", self.path)["dag_run_id"]
        return "".join(
            file.read_text() for file in self.airflow.home.directory.glob(f"logs/*/run_id={run_id}/**/*.log")
        )

    def wait_for_end(self):
        self.state = self.airflow.wait_for_run(self.path, 600)
        self.remaining_queries = self.workspace.list_running_queries()
        return self

    def assert_equals_fit(self):
        assert self.state == "success"
        assert self.get_states("downstream") == self.get_states("clean_up") == {"success"}
        assert not self.workspace.list_scratch_tables()
        assert not self.remaining_queries
        assert self.workspace.query_column("SELECT version FROM kmeans_models FINAL") == [1]
        model = load_model(Store(Connection(self.workspace.client)), "model")
        expected = self.workspace.fit_model(self.features, **SETTINGS, name="expected")
        assert_same_model(model, expected)
        labels = self.workspace.query_rows("SELECT id, cluster FROM kmeans_labels_model ORDER BY id")
        assert labels == list(enumerate(self.workspace.predict_clusters(expected)))


def kill_iterate_tasks(deployment):
    run = DagRun(deployment, paused_tasks=SECOND_PASS, read="in_place")
    pids, run.blocked_queries = run.block_in_query(*SECOND_PASS)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    return run.wait_for_end()


def clear_iterate_task(deployment):
    run = DagRun(deployment, paused_tasks=SECOND_PASS)
    for task in SECOND_PASS:
        run.wait_for_pid(task)
    first = min(run.list_tasks("iterate"), key=lambda task: task["start_date"])
    deployment.airflow.clear_tasks(run.path, task_instance_ids=[first["id"]])
    run.resume_tasks(*SECOND_PASS)
    return run.wait_for_end()


def fail_one_k(deployment):
    run = DagRun(deployment, failing_tasks=["iterate-1-k3"], paused_tasks=["iterate-1-k4"])
    run.wait_for_pid("iterate-1-k4")
    wait_for(lambda: run.get_states("clean_up") & {"up_for_reschedule", "success"}, "the first poke of clean_up")
    run.resume_tasks("iterate-1-k4")
    return run.wait_for_end()


def signal_prepare_task(deployment, dag_id, signal_number):
    run = DagRun(deployment, dag_id, paused_tasks=["prepare"])
    (pid,), run.blocked_queries = run.block_in_query("prepare")
    os.kill(pid, signal_number)
    return run.wait_for_end()


def restart_shards_and_scheduler(deployment, run):
    run.wait_for_pid("iterate-1-k3")
    run.tasks_during_pause = run.list_tasks("iterate")
    deployment.nodes.kill_node(2)
    run.resume_tasks("iterate-1-k3")
    wait_for(lambda: "up_for_retry" in run.get_states("iterate"), "a task to fail")
    deployment.nodes.start_node(2)

    run.wait_for_pid("still_moving-2")
    deployment.nodes.kill_node(1)
    run.resume_tasks("still_moving-2")
    wait_for(lambda: "Waiting." in run.read_logs(), "the sensor to wait")
    deployment.nodes.start_node(1)

    run.wait_for_pid("iterate-2-k3")
    deployment.airflow.stop_service("scheduler")
    run.resume_tasks("iterate-2-k3")
    deployment.airflow.start_service("scheduler")
    return run.wait_for_end()


@pytest.fixture(scope="module")
def get_run(start_nodes, tmp_path_factory):
    settings = {
        "AIRFLOW__CORE__PARALLELISM": "16",
        "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.5",
        "AIRFLOW__SCHEDULER__SCHEDULER_HEARTBEAT_SEC": "1",
        "AIRFLOW__SCHEDULER__SCHEDULER_HEALTH_CHECK_THRESHOLD": "10",
        "AIRFLOW__SCHEDULER__ORPHANED_TASKS_CHECK_INTERVAL": "2",
    }
    with ExitStack() as stack:
        nodes = stack.enter_context(start_nodes())
        urls = dict(zip(["clickhouse_default", "shard_1", "shard_2"], Cluster.from_nodes(nodes).urls, strict=True))
        airflow = RealAirflow(tmp_path_factory.mktemp("airflow"), Path(__file__).parent / "dags", urls, settings)
        deployment = SimpleNamespace(nodes=nodes, cluster=Cluster.from_nodes(nodes), stack=stack, airflow=airflow)
        with airflow:
            outage = DagRun(
                deployment, "one_k_at_a_time", paused_tasks=["iterate-1-k3", "still_moving-2", "iterate-2-k3"]
            )
            with ThreadPoolExecutor(6) as pool:
                futures = {
                    "killed": pool.submit(kill_iterate_tasks, deployment),
                    "cleared": pool.submit(clear_iterate_task, deployment),
                    "one K failed": pool.submit(fail_one_k, deployment),
                    "stopped": pool.submit(signal_prepare_task, deployment, "prepare_alone", signal.SIGTERM),
                    "timed out": pool.submit(signal_prepare_task, deployment, "prepare_alone", signal.SIGALRM),
                    "killed without retry": pool.submit(
                        signal_prepare_task, deployment, "prepare_and_clean_up", signal.SIGKILL
                    ),
                }
            with ThreadPoolExecutor(1) as pool:
                futures["outage"] = pool.submit(restart_shards_and_scheduler, deployment, outage)
            yield lambda name: futures[name].result()


def test_the_ks_query_the_cluster_concurrently_and_each_query_is_tagged_with_its_task(get_run):
    run = get_run("killed")
    run.workspace.execute_statements("SYSTEM FLUSH LOGS")
    comments = run.workspace.query_rows(
        f"SELECT DISTINCT log_comment FROM system.query_log WHERE query_id IN {list(run.blocked_queries)}"
    )
    tags = sorted((json.loads(comment) for (comment,) in comments), key=lambda tag: tag["k"])
    run_id = run.airflow.request_api("GET", run.path)["dag_run_id"]
    assert [(tag["dag"], tag["run"], tag["task"], tag["k"]) for tag in tags] == [
        ("sharded", run_id, "kmeans.lloyd.iterate", k) for k in (3, 4)
    ]


def test_a_task_killed_with_sigkill_is_retried_to_the_same_model(get_run):
    get_run("killed").assert_equals_fit()


def test_a_task_cleared_in_the_loop_leads_to_the_same_model(get_run):
    run = get_run("cleared")
    assert max(task["try_number"] for task in run.list_tasks("iterate")) > 1
    run.assert_equals_fit()


def test_a_run_survives_shard_outages_and_a_restart_of_the_scheduler(get_run):
    run = get_run("outage")
    run.assert_equals_fit()
    assert "cannot be reached" in run.read_logs()
    assert PASSWORD not in run.read_logs()


def test_no_more_ks_run_at_once_than_max_active_ks(get_run):
    paused, other = sorted(get_run("outage").tasks_during_pause, key=lambda task: task["map_index"])
    assert paused["state"] == "running"
    assert other["state"] == "scheduled" or other["end_date"] < paused["start_date"]


def test_when_one_k_fails_the_run_fails_and_is_cleaned_up_after_the_other_ks(get_run):
    run = get_run("one K failed")
    assert (run.state, run.get_states("iterate"), run.get_states("clean_up")) == (
        "failed",
        {"failed", "success"},
        {"success"},
    )
    assert run.list_tasks("clean_up")[0]["start_date"] > max(task["end_date"] for task in run.list_tasks("iterate"))
    assert not run.workspace.list_scratch_tables()
    assert run.workspace.query_column("SELECT status FROM kmeans_runs FINAL") == ["failed"]


@pytest.mark.parametrize("termination", ["stopped", "timed out", "killed without retry"])
def test_a_task_that_is_terminated_leaves_no_query_running(get_run, termination):
    run = get_run(termination)
    assert run.blocked_queries
    assert (run.state, run.remaining_queries) == ("failed", set())
