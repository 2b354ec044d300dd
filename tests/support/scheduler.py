"""A real Airflow of any supported release with its scheduler, driven through its REST API."""

import secrets
import time
from functools import cached_property
from importlib.metadata import version
from urllib.parse import quote

import httpx

from airflow_kmeans.demo.airflow_home import AirflowHome
from airflow_kmeans.demo.services import AirflowServices
from tests.support.nodes import find_free_ports

AIRFLOW_2 = version("apache-airflow").startswith("2.")


def wait_for(condition, description, timeout=240, interval=0.25):
    """Return the first truthy value of `condition()`. Raise `TimeoutError` after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {timeout} s waiting for {description}.")
        time.sleep(interval)
    return result


class Airflow3(AirflowServices):
    """
    :param dags: The directory of DAG files.
    :param connections: URLs of ClickHouse servers by connection id. Without them, `clickhouse_default` is embedded.
    """

    prefix = "/api/v2"
    trigger_fields = {"logical_date": None}

    def __init__(self, directory, dags, connections=None, settings=None):
        self.clickhouse = directory / "clickhouse"
        urls = {f"AIRFLOW_CONN_{conn_id.upper()}": url for conn_id, url in (connections or {}).items()}
        settings = {"AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "False", **urls, **(settings or {})}
        super().__init__(AirflowHome(directory / "airflow", self.clickhouse, dags), *find_free_ports(1), settings)

    def sign_in(self, http):
        reply = http.post(f"{self.url}/auth/token", json={"username": "admin", "password": self.password})
        http.headers["Authorization"] = f"Bearer {reply.json()['access_token']}"

    @cached_property
    def _http(self):
        # A connection that is kept open can be closed by the server just as it is used again.
        limits = httpx.Limits(max_keepalive_connections=0)
        http = httpx.Client(base_url=self.url + self.prefix, limits=limits, timeout=120)
        self.sign_in(http)
        return http

    def request_api(self, method, path, body=None, **query):
        def send_request():  # while another process writes to SQLite, Airflow 3.4 gives 503, and 3.3 a database error
            self.check_services()
            reply = self._http.request(method, path, json=body, params=query)
            is_busy = reply.status_code == 503 or (reply.status_code == 500 and "Database error" in reply.text)
            return not is_busy and reply

        reply = wait_for(send_request, f"{method} {path}", timeout=60)
        assert reply.is_success, reply.text
        return reply.json() if reply.content else None

    def wait_for_dag(self, dag_id):
        def is_parsed():
            assert not (errors := self.request_api("GET", "/importErrors")["import_errors"]), errors
            return dag_id in {dag["dag_id"] for dag in self.request_api("GET", "/dags")["dags"]}

        wait_for(is_parsed, f"the DAG {dag_id}")

    def trigger_dag(self, dag_id, conf=None):
        """Trigger a DAG, and return the run's API path."""
        self.wait_for_dag(dag_id)
        return self.get_run_path(
            self.request_api("POST", f"/dags/{dag_id}/dagRuns", {**self.trigger_fields, "conf": conf or {}})
        )

    def get_run_path(self, run):
        return f"/dags/{run['dag_id']}/dagRuns/{quote(run['dag_run_id'])}"

    def wait_for_run(self, run, timeout=240):
        """Wait for a run to end, and return its state."""
        return wait_for(
            lambda: {self.request_api("GET", run)["state"]} & {"success", "failed"}, run, timeout, interval=0.5
        ).pop()

    def clear_tasks(self, run, **filters):
        """Clear the tasks that the API fields in `filters` select, and their downstream tasks."""
        run = self.request_api("GET", run)
        request = {"dag_run_id": run["dag_run_id"], "include_downstream": True, "dry_run": False, "only_failed": False}
        self.request_api("POST", f"/dags/{run['dag_id']}/clearTaskInstances", request | filters)

    def list_tasks(self, run):
        return self.request_api("GET", f"{run}/taskInstances", limit=100)["task_instances"]

    def list_events(self):
        return self.request_api("GET", "/assets/events")["asset_events"]


class Airflow2(Airflow3):
    prefix = "/api/v1"
    trigger_fields = {}
    commands = {"api-server": ("webserver", "--workers", "1"), "scheduler": ("scheduler", "--skip-serve-logs")}
    password = secrets.token_hex(8)

    def __enter__(self):
        self.home.environment |= {
            "AIRFLOW__WEBSERVER__WEB_SERVER_HOST": "127.0.0.1",
            "AIRFLOW__WEBSERVER__WEB_SERVER_PORT": str(self.port),
            "AIRFLOW__API__AUTH_BACKENDS": "airflow.api.auth.backend.basic_auth,airflow.api.auth.backend.session",
            "AIRFLOW__CORE__EXECUTOR": "LocalExecutor",
            # SQLite has no row locks, so a task that has ended and the scheduler could both schedule the next.
            "AIRFLOW__SCHEDULER__SCHEDULE_AFTER_TASK_EXECUTION": "False",
            "_AIRFLOW__SKIP_DATABASE_EXECUTOR_COMPATIBILITY_CHECK": "1",  # which lets that executor use SQLite
        }
        self.home.directory.mkdir(parents=True)
        list(self.home.run_command("db", "migrate"))
        admin = f"--username admin --password {self.password} --role Admin -f A -l A -e admin@example.org"
        list(self.home.run_command("users", "create", *admin.split()))
        return super().__enter__()

    def sign_in(self, http):
        http.auth = ("admin", self.password)

    def list_events(self):
        return self.request_api("GET", "/datasets/events")["dataset_events"]


RealAirflow = Airflow2 if AIRFLOW_2 else Airflow3
