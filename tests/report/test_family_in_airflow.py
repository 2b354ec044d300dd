"""A family under a real scheduler, and its pages through the plugin in a real browser."""

from pathlib import Path

import pytest

from airflow_kmeans import KMeansSpec, Registry
from tests.support.scheduler import RealAirflow

pytestmark = [pytest.mark.scheduler, pytest.mark.slow]

GROUP_COUNT = 1003


def test_a_killed_chunk_is_retried_alone_and_the_report_leads_to_each_group(start_nodes, tmp_path, page):
    with start_nodes(count=1) as nodes:
        client = nodes.create_client()
        client.command(
            f"CREATE TABLE data ORDER BY store AS SELECT number % {GROUP_COUNT} AS store, toFloat64(number) AS x "
            f"FROM numbers({4 * GROUP_COUNT + 1})"
        )
        spec = KMeansSpec(name="sales", source="data", features=["x"], k=2)
        dags = Path(__file__).parent / "family_dags"
        with RealAirflow(tmp_path, dags, {"clickhouse_default": nodes.get_url()}) as airflow:
            run = airflow.trigger_dag("stores", spec.model_dump(mode="json"))
            assert airflow.wait_for_run(run, 600) == "success"

            tasks = [task for task in airflow.list_tasks(run) if task["task_id"] == "kmeans.fit"]
            assert {task["rendered_map_index"]: task["try_number"] for task in tasks} == {
                "store=0 and 999 more": 1,
                "store=1000 and 2 more": 2,
            }
            assert [event["extra"]["groups_published"] for event in airflow.list_events()] == [GROUP_COUNT]
            assert [version.version for version in Registry(client).versions("sales")] == [1] * GROUP_COUNT

            page.goto(airflow.url)
            page.fill("[name=username]", "admin")
            page.fill("[name=password]", airflow.password)
            page.click("[type=submit]")
            page.get_by_role("link", name="Dags").first.wait_for()
            page.goto(f"{airflow.url}/dags/stores/runs/{run.rpartition('/')[2]}")
            page.get_by_role("link", name="k-means report").click()
            report = page.frame_locator("iframe")
            assert report.locator("#range").filter(has_text="of").inner_text() == "1 to 200 of 1,003"
            report.get_by_role("link", name="store=0", exact=True).click()
            report.locator("[data-chart=strip] svg").first.wait_for()
            assert report.locator("h1").inner_text() == "sales:store=0"
