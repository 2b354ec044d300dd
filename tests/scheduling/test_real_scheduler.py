"""
Schedules, kills and the UI's buttons under a real scheduler, on every supported release of Airflow.

The runs execute concurrently in one Airflow, which stores its XComs in object storage and sends lineage and metrics.
"""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import httpx
import pytest

from airflow_kmeans import Execution, KMeansSpec, Registry, fit
from airflow_kmeans.compat import RELEASE
from tests.report.conftest import browser, page  # noqa: F401
from tests.support.cluster import Cluster
from tests.support.scheduler import AIRFLOW_2, RealAirflow, wait_for
from tests.support.tables import assert_same_model, generate_blobs

pytestmark = [pytest.mark.scheduler, pytest.mark.slow, pytest.mark.timeout(900)]

POINTS, _ = generate_blobs(900, [[0, 0], [2, 1], [1, 3]], spread=1.5)
# It does not converge within four steps, so the loop takes two passes.
TWO_PASSES = {"k": 4, "init": "random", "n_init": 1, "moved_threshold": 1, "max_iterations": 4, "id_column": "id"}


class PausedRun:
    """A DAG run that fits the model `name` in its own database, and whose tasks pause at `breakpoints`."""

    def __init__(self, deployment, name, breakpoints=(), dag_id="breakpoints", read="snapshot", **settings):
        self.airflow = deployment.airflow
        self.name = name
        self.directory = deployment.directory / name
        self.workspace = deployment.stack.enter_context(deployment.cluster.open_workspace())
        self.features = self.workspace.create_points_table(POINTS)
        settings = {
            "name": name,
            "k": 1,
            "where": self.workspace.build_delay_condition(),
            "execution": Execution(read=read),
            **settings,
        }
        self.directory.mkdir()
        for breakpoint_name in breakpoints:
            (self.directory / f"{breakpoint_name}.pause").touch()
        spec = self.workspace.build_spec(self.features, **settings).model_dump(mode="json")
        self.path = self.airflow.trigger_dag(dag_id, {"spec": spec, "directory": str(self.directory)})
        self.id = self.airflow.request_api("GET", self.path)["dag_run_id"]

    def wait_for_breakpoint(self, breakpoint_name):
        """Wait until a task reaches the breakpoint, and return its pid."""
        wait_for((self.directory / f"{breakpoint_name}.pid").exists, breakpoint_name, 600)
        return int((self.directory / f"{breakpoint_name}.pid").read_text())

    def resume_task(self, breakpoint_name):
        (self.directory / f"{breakpoint_name}.pause").unlink()

    def mark_failed(self):
        self.airflow.request_api("PATCH", self.path, {"state": "failed"})

    def clear_task(self, task_id):
        self.airflow.clear_tasks(self.path, task_ids=[task_id], reset_dag_runs=True)

    def wait_for_end(self):
        self.state = self.airflow.wait_for_run(self.path, 600)
        self.tasks = {task["task_id"].split(".")[-1]: task for task in self.airflow.list_tasks(self.path)}
        self.events = [
            event["extra"]["version"] for event in self.airflow.list_events() if event["extra"].get("name") == self.name
        ]
        return self


def kill_and_clear_task(deployment):
    run = PausedRun(deployment, "killed", ["before-iterate"], read="in_place", **TWO_PASSES)
    pid = run.wait_for_breakpoint("before-iterate")
    run.workspace.set_delay(10_000)
    run.resume_task("before-iterate")
    wait_for(lambda: run.workspace.list_running_queries("elapsed > 2"), "a query of the task")
    run.workspace.set_delay(0)
    os.kill(pid, signal.SIGKILL)
    if RELEASE == (3, 0):  # it retries no task that a signal has killed
        run.wait_for_end().clear_task("kmeans.lloyd.iterate")
    run.first_state = run.wait_for_end().state
    run.clear_task("kmeans.publish")
    return run.wait_for_end()


def mark_running_run_failed(deployment, name, breakpoint_name):
    run = PausedRun(deployment, name, [breakpoint_name])
    run.wait_for_breakpoint(breakpoint_name)
    run.scratch_before = run.workspace.list_scratch_tables()
    run.mark_failed()
    if breakpoint_name.startswith("before"):
        run.resume_task(breakpoint_name)  # the task continues until its next heartbeat
    run.wait_for_end()
    if breakpoint_name.startswith("after"):
        run.resume_task(breakpoint_name)  # Airflow 3 lets the process continue after SIGTERM
    return run


def mark_queued_run_failed(deployment):
    run = PausedRun(deployment, "queued", dag_id="paused")
    run.mark_failed()
    deployment.airflow.request_api("PATCH", "/dags/paused", {"is_paused": False})
    return run.wait_for_end()


def wait_for_first_run(airflow, dag_id):
    """Return the API path of the only run of `dag_id`."""
    airflow.wait_for_dag(dag_id)
    (run,) = wait_for(lambda: airflow.request_api("GET", f"/dags/{dag_id}/dagRuns")["dag_runs"], dag_id, interval=1)
    return airflow.get_run_path(run)


def backfill_partition(deployment):
    """Return the partition key and the sensor's row count of the backfill and of its Asset's consumer."""
    airflow = deployment.airflow
    airflow.wait_for_dag("partitioned")
    dates = dict.fromkeys(("from_date", "to_date"), "2024-03-09T00:00:00Z")
    airflow.request_api("POST", "/backfills", {"dag_id": "partitioned", **dates})
    results = []
    for dag_id in ("partitioned", "partition_consumer"):
        run = wait_for_first_run(airflow, dag_id)
        assert airflow.wait_for_run(run, 600) == "success"
        (xcom_file,) = deployment.directory.glob(f"xcom/{dag_id}/*/fresh_rows/**/return_value.json")
        results.append((airflow.request_api("GET", run)["partition_key"], json.loads(xcom_file.read_text())["rows"]))
    return results


def run_scheduled_dag(deployment):
    def has_waited():  # from the log, since polling the API can miss the state
        logs = deployment.airflow.home.directory.glob("logs/dag_id=scheduled/*/task_id=fresh/**/*.log")
        log = "".join(file.read_text() for file in logs)
        assert deployment.airflow.request_api("GET", run)["state"] != "failed", log
        return "Waiting. There are no rows" in log

    run = wait_for_first_run(deployment.airflow, "scheduled")
    wait_for(has_waited, "the sensor", 600, interval=1)
    deployment.workspace.execute_statements(
        "INSERT INTO events SELECT toDateTime('2024-03-01', 'America/New_York') + number * 3600, "
        "number % 2 * 100 + number / 100 FROM numbers(400)"
    )
    return deployment.airflow.wait_for_run(run, 600), deployment.airflow.wait_for_run(
        wait_for_first_run(deployment.airflow, "reader")
    )


def reject_version(deployment):
    return PausedRun(deployment, "rejected", k=3, refresh={"min_cluster_share": 0.4}).wait_for_end()


def operate_example(deployment):
    """Run the DAGs of `kmeans_approval.py`. Return each step's state and event count, the events and the history."""
    airflow, name = deployment.airflow, "reviewed_routes"
    workspace = deployment.stack.enter_context(deployment.cluster.open_workspace())  # a client for this thread
    registry = Registry(workspace.client, deployment.workspace.database)
    steps = {}

    def list_extras():
        return [event["extra"] for event in airflow.list_events() if event["extra"].get("name") == name]

    def record_step(step, run):
        steps[step] = (airflow.wait_for_run(run, 600), len(list_extras()))

    def is_awaiting_approval():
        assert airflow.request_api("GET", run)["state"] not in ("success", "failed"), airflow.list_tasks(run)
        return any(task["state"] == "awaiting_input" for task in airflow.list_tasks(run))

    workspace.execute_statements(
        "CREATE DATABASE demo",
        "CREATE TABLE demo.flights ENGINE = MergeTree ORDER BY id AS SELECT number AS id, "
        "least(number % 10, 2) * 1000 + number / 10 AS distance, distance / 8 AS air_time FROM numbers(300)",
    )  # the clusters have 10%, 10% and 80% of the rows, so the example's min_cluster_share rejects them
    settings = {"features": ["distance", "air_time"], "k": 3, "id_column": "id"}
    fit(
        workspace.client,
        KMeansSpec(name=name, source="demo.flights", database=deployment.workspace.database, **settings),
    )
    record_step("fit in Python", airflow.trigger_dag("kmeans_announce"))

    run = airflow.trigger_dag("kmeans_approval")
    if RELEASE >= (3, 3):  # 3.1 and 3.2 would need a triggerer
        wait_for(is_awaiting_approval, "the request for approval", 600, interval=1)
        assert len(list_extras()) == 1
        response = {"chosen_options": ["Approve"], "params_input": {"reason": "Expected."}}
        airflow.request_api("PATCH", f"{run}/taskInstances/approve/-1/hitlDetails", response)
    else:
        if RELEASE < (3, 1):
            assert (airflow.wait_for_run(run, 600), len(list_extras())) == ("failed", 1)
        wait_for(lambda: registry.kept_back(), "the rejection", 600, interval=1)
        run = airflow.trigger_dag("kmeans_publish", {"version": 2, "reason": "Expected."})
    record_step("approval", run)

    run = airflow.trigger_dag("kmeans_roll_back", {"reason": "A mistake."})
    record_step("rollback", run)
    airflow.clear_tasks(run, task_ids=["roll_back"], reset_dag_runs=True)
    record_step("cleared rollback", run)

    registry.publish(name, 2, actor="ada")
    registry.roll_back(name, actor="ada")
    for run in [airflow.trigger_dag("kmeans_announce") for _ in range(2)]:
        airflow.wait_for_run(run, 600)
    record_step("changes in Python", run)
    return steps, sorted(list_extras(), key=lambda extra: extra["sequence"]), registry.history(name)


@pytest.fixture(scope="module")
def deployment(start_nodes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("airflow")
    with ExitStack() as stack:
        cluster = Cluster.from_nodes(stack.enter_context(start_nodes(count=1)))
        workspace = stack.enter_context(cluster.open_workspace())
        workspace.create_table("time DateTime('America/New_York'), x Float64", "", name="events")
        statsd = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        statsd.bind(("127.0.0.1", 0))
        lineage = {"type": "file", "log_file_path": str(directory / "lineage.json"), "append": True}
        settings = {
            "AIRFLOW__CORE__XCOM_BACKEND": "airflow.providers.common.io.xcom.backend.XComObjectStorageBackend",
            "AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_PATH": f"file://{directory}/xcom",
            "AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_THRESHOLD": "0",
            "AIRFLOW__OPENLINEAGE__TRANSPORT": json.dumps(lineage),
            "AIRFLOW__OPENLINEAGE__EXECUTION_TIMEOUT": "120",
            "AIRFLOW__METRICS__STATSD_ON": "True",
            "AIRFLOW__METRICS__STATSD_HOST": "127.0.0.1",
            "AIRFLOW__METRICS__STATSD_PORT": str(statsd.getsockname()[1]),
            "AIRFLOW__METRICS__METRICS_USE_PATTERN_MATCH": "True",
            "AIRFLOW__METRICS__METRICS_ALLOW_LIST": r"^kmeans\.",
            "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.5",
        }
        connections = {"clickhouse_default": f"{cluster.urls[0]}/{workspace.database}"}
        airflow = stack.enter_context(RealAirflow(directory, Path(__file__).parent / "dags", connections, settings))
        deployment = SimpleNamespace(
            cluster=cluster, workspace=workspace, stack=stack, airflow=airflow, directory=directory, statsd=statsd
        )
        airflow.wait_for_dag("breakpoints")
        with ThreadPoolExecutor(1 if RELEASE == (3, 3) else 5) as pool:  # on SQLite, the API of 3.3 hangs under more
            futures = {
                "example": pool.submit(operate_example, deployment),
                "killed": pool.submit(kill_and_clear_task, deployment),
                "in the loop": pool.submit(mark_running_run_failed, deployment, "in_loop", "before-iterate"),
                "in publish": pool.submit(mark_running_run_failed, deployment, "in_publish", "after-publish"),
                "queued": pool.submit(mark_queued_run_failed, deployment),
                "scheduled": pool.submit(run_scheduled_dag, deployment),
                "rejected": pool.submit(reject_version, deployment),
            }
            if RELEASE >= (3, 4):
                futures["partitioned"] = pool.submit(backfill_partition, deployment)
        deployment.get_result = lambda name: futures[name].result()
        yield deployment


def test_a_task_killed_during_a_query_is_retried_to_the_model_of_fit(deployment):
    run = deployment.get_result("killed")
    assert (run.first_state, run.state) == ("success", "success")
    assert (
        max(task["try_number"] for task in deployment.airflow.list_tasks(run.path) if "iterate" in task["task_id"]) == 2
    )
    assert not run.workspace.list_running_queries()
    assert not run.workspace.list_scratch_tables()
    assert_same_model(
        Registry(run.workspace.client).load("killed"), run.workspace.fit_model(run.features, **TWO_PASSES)
    )


def test_a_cleared_publish_sends_no_second_event(deployment):
    run = deployment.get_result("killed")
    assert (run.tasks["publish"]["state"], run.tasks["publish"]["try_number"], run.events) == ("success", 2, [1])


def test_a_run_that_is_marked_as_failed_fails_and_is_cleaned_up(deployment):
    run = deployment.get_result("in the loop")
    assert run.scratch_before
    assert (run.state, run.events, run.workspace.list_scratch_tables()) == ("failed", [], [])
    assert run.workspace.query_column("SELECT status FROM kmeans_runs FINAL") == ["failed"]
    assert deployment.get_result("queued").state == "failed"


def test_a_version_published_while_its_run_is_marked_as_failed_gets_its_event(deployment):
    run = deployment.get_result("in publish")
    assert (run.state, run.tasks["publish"]["state"]) == ("failed", "failed")
    assert (Registry(run.workspace.client).load("in_publish").version, run.events) == (1, [1])


def test_a_rejection_an_approval_and_a_rollback_have_the_true_state_and_one_event_for_each_change(deployment):
    run = deployment.get_result("rejected")
    assert (run.state, run.tasks["report"]["state"], run.events) == ("failed", "success", [])
    assert (run.tasks["done"]["state"], run.tasks["done"]["try_number"]) == ("failed", 1)

    steps, extras, history = deployment.get_result("example")
    assert steps == {
        "fit in Python": ("success", 1),
        "approval": ("success", 2),
        "rollback": ("success", 3),
        "cleared rollback": ("success", 3),
        "changes in Python": ("success", 5),
    }
    assert [extra["version"] for extra in extras] == [entry.version for entry in history] == [1, 2, 1, 2, 1]
    assert [entry.reason for entry in history[1:3]] == ["Expected.", "A mistake."]
    assert history[2].actor.startswith("DAG kmeans_roll_back, task roll_back, run manual__")
    if RELEASE not in ((3, 0), (3, 1)):  # a task of 3.0 and of early 3.1 cannot read who triggered its run
        assert all(entry.actor.endswith(", user admin") for entry in history[1:3])


def test_a_scheduled_run_waits_for_rows_and_its_event_starts_another_dag(deployment):
    assert deployment.get_result("scheduled") == ("success", "success")
    model = Registry(deployment.workspace.client).load("daily")
    assert (model.rows, model.period.end.isoformat()) == (23, "2024-03-11T00:00:00-04:00")


@pytest.mark.skipif(RELEASE < (3, 4), reason="the test uses the backfill API of Airflow 3.4")
def test_a_partitioned_backfill_and_the_consumer_of_its_asset_read_the_day_of_the_partition(deployment):
    assert deployment.get_result("partitioned") == [("2024-03-09T00:00:00", 9), ("2024-03-09", 9)]


def test_a_fit_emits_openlineage_events_and_statsd_gauges(deployment):
    deployment.get_result("scheduled")
    events = [json.loads(line) for line in (deployment.directory / "lineage.json").read_text().splitlines()]
    (event,) = (
        event
        for event in events
        if (event["job"]["name"], event["eventType"]) == ("scheduled.kmeans.publish", "COMPLETE")
    )
    server, database = f"clickhouse://{deployment.cluster.urls[0].split('@')[1]}", deployment.workspace.database
    assert [(dataset["namespace"], dataset["name"]) for dataset in event["inputs"]] == [(server, f"{database}.events")]
    assert f"{database}.kmeans_current_clusters_daily" in {dataset["name"] for dataset in event["outputs"]}

    deployment.statsd.settimeout(5)
    expected_gauges = {"airflow.kmeans.daily.rows:23|g", "airflow.kmeans.daily.published:1|g"}
    while expected_gauges:
        expected_gauges.discard(deployment.statsd.recv(4096).decode())


def test_the_report_is_one_click_from_the_task_and_requires_authentication(deployment, page):  # noqa: F811
    run, url = deployment.get_result("killed"), deployment.airflow.url
    anonymous = httpx.get(f"{url}/kmeans/dags/breakpoints/runs/{quote(run.id)}", timeout=60)
    assert anonymous.status_code == (302 if AIRFLOW_2 else 401)

    page.goto(url)
    page.fill("[name=username]", "admin")
    page.fill("[name=password]", deployment.airflow.password)
    page.click("[type=submit]")
    page.wait_for_url(lambda address: "login" not in address)
    page.wait_for_load_state()
    task = f"grid?dag_run_id={quote(run.id)}&task_id=kmeans.report&tab=details"
    page.goto(f"{url}/dags/breakpoints/{task if AIRFLOW_2 else f'runs/{run.id}/tasks/kmeans.report/details'}")
    page.goto(page.get_by_role("link", name="k-means report").last.evaluate("link => link.href"))
    wait_for(
        lambda: any("900" in facts.inner_text() for frame in page.frames for facts in frame.locator(".facts").all()),
        "the report",
        60,
    )
