import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest

from tests.support.nodes import find_free_ports
from tests.support.scheduler import wait_for

pytestmark = [pytest.mark.scheduler, pytest.mark.slow]


@contextmanager
def run_local_airflow(home):
    """Run `airflow-kmeans airflow`, and yield the URL and the password that it prints."""
    (port,) = find_free_ports(1)
    command = [Path(sys.executable).with_name("airflow-kmeans"), "airflow", "--port", str(port), "--home", home]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            password = next(match[1] for line in process.stdout if (match := re.search(r"password (\S+)", line)))
            yield f"http://127.0.0.1:{port}", password
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_a_signed_in_user_triggers_the_form_and_sees_the_report_that_others_do_not(tmp_path, page):
    with run_local_airflow(tmp_path) as (url, password):
        page.goto(url)
        page.fill("[name=username]", "admin")
        page.fill("[name=password]", password)
        page.click("[type=submit]")
        wait_for(lambda: page.request.get(f"{url}/api/v2/dags/kmeans_form").ok, "the DAG", interval=1)
        page.goto(f"{url}/dags/kmeans_form")
        page.get_by_role("button", name="Trigger").first.click()
        page.get_by_role("dialog").get_by_text("Smallest K").wait_for()
        form = page.get_by_role("dialog").inner_text()
        assert form.index("Largest K") < form.index("Name, rows and labels") < form.index("Profile columns")
        assert "null" not in form
        page.fill("textarea[name=element_features]", " dep_delay\n\ndistance, hour \n")
        page.fill("input[name=element_k_max]", "4")
        page.get_by_role("dialog").get_by_role("button", name="Trigger").click()

        runs = f"{url}/api/v2/dags/kmeans_form/dagRuns"
        (run,) = wait_for(lambda: page.request.get(runs).json()["dag_runs"], "the run")
        run_id = quote(run["dag_run_id"], safe="")
        page.goto("about:blank")
        wait_for(lambda: page.request.get(f"{runs}/{run_id}").json()["end_date"], "its end", 360, interval=1)
        assert page.request.get(f"{runs}/{run_id}").json()["state"] == "success"

        page.errors.clear()
        page.goto(f"{url}/dags/kmeans_form/runs/{run_id}")
        page.get_by_role("link", name="k-means report").click()
        report = page.frame_locator("iframe")
        report.locator("[data-chart=plane] .point").first.wait_for()
        assert report.locator("[data-chart=sse] .point").count() == 3
        assert "328,521" in report.locator(".facts").inner_text()
        assert not page.errors
        logs = "".join(file.read_text() for file in tmp_path.glob("**/logs/dag_id=kmeans_form/**/*.log"))
        assert "Publishing version 1 of flights" in logs
        log_records = map(json.loads, re.findall(r'.*"level":"(?:warning|error)".*', logs))
        assert {record["logger"] for record in log_records} == {
            "airflow_kmeans.pipeline.planning"
        }  # of the skipped rows

        anonymous = httpx.get(f"{url}/kmeans/dags/kmeans_form/runs/{run_id}", timeout=60)
        other = page.request.get(f"{url}/kmeans/dags/kmeans_by_hand/runs/{run_id}")
        assert (anonymous.status_code, other.status) == (401, 404)
        assert "flights" not in json.dumps([anonymous.text, other.text()])
