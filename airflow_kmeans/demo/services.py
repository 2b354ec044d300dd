"""Airflow's long-running processes, on the loopback interface alone."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from typing import Self

import psutil

from airflow_kmeans.demo.airflow_home import AirflowHome
from airflow_kmeans.errors import KMeansError

_START_TIMEOUT_SECONDS = 120


class AirflowServices:
    """An API server, a DAG processor and a scheduler with the LocalExecutor. `settings` are environment variables."""

    # Not `airflow standalone`, which serves task logs on every interface. The API server reads them from the disk.
    commands: dict[str, tuple[str, ...]] = {
        "api-server": ("api-server",),
        "dag-processor": ("dag-processor",),
        "scheduler": ("scheduler", "--skip-serve-logs"),
    }

    def __init__(self, home: AirflowHome, port: int, settings: dict[str, str] | None = None) -> None:
        self.home = home
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        home.environment |= {
            "AIRFLOW__API__HOST": "127.0.0.1",
            "AIRFLOW__API__PORT": str(port),
            "AIRFLOW__API__BASE_URL": self.url,
            "AIRFLOW__API_AUTH__JWT_SECRET": secrets.token_hex(32),
            "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            # Airflow often notices a task's exit only at its next heartbeat, and the slot stays taken for those 5 s.
            "AIRFLOW__CORE__PARALLELISM": "12",
            "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.1",
            "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "60",
            **(settings or {}),
        }

    def __enter__(self) -> Self:
        self._check_port()
        self.home.initialize_database()
        try:
            for service in self.commands:
                self.start_service(service)
            self._wait_for_port()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as stack:  # a second Ctrl-C interrupts one wait, and the other services are still stopped
            for service in self.processes:
                stack.callback(self.stop_service, service)

    @property
    def password(self) -> str:
        """The password of the user `admin`."""
        passwords = self.home.directory / "simple_auth_manager_passwords.json.generated"
        return str(json.loads(passwords.read_text())["admin"])

    def check_services(self) -> None:
        """Raise `KMeansError` if a service has exited."""
        for service, process in list(self.processes.items()):
            if process.poll() is not None:
                raise KMeansError(f"Airflow's {service} has stopped. See {self.home.directory / service}.log.")

    def watch_services(self) -> None:
        """Block until a service exits, and then raise `KMeansError`."""
        while True:
            self.check_services()
            time.sleep(1)

    def start_service(self, service: str) -> None:
        """Start `service`, a key of `commands`, with its output in its own log file."""
        with (self.home.directory / f"{service}.log").open("ab") as log:
            self.processes[service] = subprocess.Popen(
                [sys.executable, "-m", "airflow", *self.commands[service]],
                env=self.home.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def stop_service(self, service: str) -> None:
        """Send SIGTERM to the process group of `service`, and SIGKILL to its whole session after at most 5 s."""
        process = self.processes.pop(service)
        try:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(5)
        finally:
            _kill_session(process.pid)
            process.wait()

    def _check_port(self) -> None:
        try:
            socket.create_server(("127.0.0.1", self.port)).close()
        except OSError:
            raise KMeansError(f"Port {self.port} is not free. Choose another with --port.") from None

    def _wait_for_port(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while time.monotonic() < deadline and self.processes["api-server"].poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 1):
                return
            time.sleep(0.2)
        raise KMeansError(
            f"Airflow's API server, which needs Airflow 3, did not start. See the logs in {self.home.directory}."
        )


def _kill_session(session_id: int) -> None:
    """Kill every process of a session. Airflow gives each task its own process group, which `killpg` would miss."""
    killed_pids: set[int] = set()
    # Repeated, because a process can fork between the listing and the signal.
    while pids := {pid for pid in psutil.pids() if _get_session_id(pid) == session_id} - killed_pids:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        killed_pids |= pids


def _get_session_id(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None
