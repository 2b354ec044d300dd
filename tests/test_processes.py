"""No process outlives the tests or the local Airflow."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from airflow_kmeans.demo.airflow_home import AirflowHome
from airflow_kmeans.demo.services import AirflowServices
from tests.support.scheduler import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")

LEAKING_TEST = """
import subprocess

def test_that_starts_a_daemon():
    subprocess.run("sleep 60 & echo $! > pid", shell=True, start_new_session=True)
"""
# As Airflow's supervisor does for a task, it starts a child in another process group.
FAKE_AIRFLOW = """
import subprocess, time

task = subprocess.Popen(["sleep", "60"], process_group=0)
print(task.pid, flush=True)
time.sleep(60)
"""


def wait_until_exited(pid):
    def has_exited():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_exited, f"the exit of process {pid}", timeout=10, interval=0.05)


def test_a_session_fails_if_a_test_leaves_an_orphan_and_kills_it(tmp_path):
    (tmp_path / "test_leak.py").write_text(LEAKING_TEST)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.processes"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    pid = int((tmp_path / "pid").read_text())
    assert result.returncode == 1
    assert f"left processes behind:\npid {pid}" in result.stdout
    wait_until_exited(pid)


def test_stopping_a_service_kills_its_tasks_in_other_process_groups(tmp_path):
    (tmp_path / "airflow.py").write_text(FAKE_AIRFLOW)
    services = AirflowServices(AirflowHome(tmp_path, tmp_path), port=0, settings={"PYTHONPATH": str(tmp_path)})
    services.start_service("scheduler")
    try:
        pid = int(wait_for((tmp_path / "scheduler.log").read_text, "the task's pid", timeout=30, interval=0.05))
    finally:
        services.stop_service("scheduler")
    wait_until_exited(pid)
