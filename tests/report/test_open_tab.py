"""The report's tab in a browser, under a real scheduler."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.dag_runs import get_release
from tests.support.scheduler import RealAirflow, wait_for

pytestmark = [
    pytest.mark.scheduler,
    pytest.mark.slow,
    pytest.mark.skipif(get_release() < (3, 1), reason="the tab needs Airflow 3.1"),
]
RUN_TIMEOUT_SECONDS = 600
PAGE_TIMEOUT_MS = 90_000


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    settings = {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "AIRFLOW__CORE__AUTH_MANAGER": "tests.support.auth_manager.RestrictedLogsAuthManager",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin,runs_only:viewer",
    }
    with RealAirflow(tmp_path_factory.mktemp("open_tab"), Path(__file__).parent / "dags", settings=settings) as airflow:
        yield airflow


def open_tab(page, airflow, run, username="admin"):
    """Sign in, open the run's tab, and return the locator of the report's `main` element."""
    passwords = json.loads((airflow.home.directory / "simple_auth_manager_passwords.json.generated").read_text())
    credentials = {"username": username, "password": passwords[username]}
    token = page.request.post(f"{airflow.url}/auth/token", data=credentials).json()["access_token"]
    page.context.add_cookies([{"name": "_token", "value": token, "url": airflow.url}])
    page.goto(f"{airflow.url}{run.replace('/dagRuns/', '/runs/')}/plugin/kmeans-report")
    main = page.frame_locator("iframe").locator("main")
    main.wait_for()
    return main


def wait_for_task_state(airflow, run, task_id, state):
    def has_state():
        return any((task["task_id"], task["state"]) == (task_id, state) for task in airflow.list_tasks(run))

    wait_for(has_state, f"{task_id} to be {state}", RUN_TIMEOUT_SECONDS, interval=2)


def test_the_tab_shows_the_cause_of_a_retry(airflow, page, tmp_path):
    (tmp_path / "outage").touch()
    (tmp_path / "fresh_rows").touch()
    run = airflow.trigger_dag("open_tab", {"directory": str(tmp_path)})
    tab = open_tab(page, airflow, run)
    (tmp_path / "fresh_rows").unlink()
    wait_for_task_state(airflow, run, "fresh_rows", "up_for_retry")
    expect(tab).to_contain_text("ClickHouse is restarting.", timeout=PAGE_TIMEOUT_MS)


def test_a_cause_that_quotes_an_id_needs_access_to_task_logs(airflow, page, tmp_path):
    (tmp_path / "duplicates").touch()
    run = airflow.trigger_dag("open_tab", {"directory": str(tmp_path)})
    wait_for_task_state(airflow, run, "kmeans.prepare", "failed")
    assert "customer-7" in open_tab(page, airflow, run).inner_text()
    text = open_tab(page, airflow, run, "runs_only").inner_text()
    assert "The task kmeans.prepare failed" in text
    assert "customer-7" not in text


@pytest.fixture(scope="module")
def blocked_run(airflow, tmp_path_factory):
    """A run whose task `publish` is blocked, and the file that blocks it."""
    block_file = tmp_path_factory.mktemp("customers") / "kmeans.publish"
    block_file.touch()
    run = airflow.trigger_dag("open_tab", {"directory": str(block_file.parent)})
    wait_for_task_state(airflow, run, "kmeans.report", "success")
    return run, block_file


def test_an_open_tab_refreshes_until_the_run_ends(airflow, page, blocked_run):
    run, block_file = blocked_run
    tab = open_tab(page, airflow, run)
    expect(tab).to_contain_text("not the published version", timeout=PAGE_TIMEOUT_MS)
    block_file.unlink()
    assert airflow.wait_for_run(run, RUN_TIMEOUT_SECONDS) == "success"
    expect(tab.locator(".pill")).to_have_text(["version 1", "published"], timeout=PAGE_TIMEOUT_MS)
    tab.locator("[data-chart=strip] .point").first.wait_for()
    assert "customer-7" not in tab.inner_html()


def test_a_cleared_run_whose_sensor_skips_the_refit_keeps_its_report(airflow, page, blocked_run):
    run, block_file = blocked_run
    block_file.unlink(missing_ok=True)
    assert airflow.wait_for_run(run, RUN_TIMEOUT_SECONDS) == "success"
    airflow.clear_tasks(run)
    wait_for_task_state(airflow, run, "kmeans.choose", "skipped")
    assert airflow.wait_for_run(run, RUN_TIMEOUT_SECONDS) == "success"
    assert open_tab(page, airflow, run).locator(".pill").all_inner_texts() == ["version 1", "published"]
