"""The recipe in docs/dbt.md, run by dbt itself. Its pins do not suit Airflow's, so it has its own environment."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from airflow_kmeans import Registry
from tests.support.nodes import PASSWORD
from tests.support.tables import Workspace

DBT = "tool run --quiet --from dbt-core==1.10.* --with dbt-clickhouse==1.10.* dbt --no-send-anonymous-usage-stats"


@pytest.mark.slow
def test_a_dbt_model_on_the_current_views_follows_a_publish_and_a_rollback(start_nodes, tmp_path):
    recipe = (Path(__file__).parents[2] / "docs" / "dbt.md").read_text()
    (tmp_path / "models").mkdir()
    for file, text in re.findall(r"`(models/[\w.]+)`:\n\n```\w+\n(.*?)```", recipe, re.DOTALL):
        (tmp_path / file).write_text(text)
    with start_nodes(count=1) as node:
        server = {"host": "127.0.0.1", "port": node.http_ports[0], "user": "kmeans", "password": PASSWORD}
        profile = {"target": "test", "outputs": {"test": {"type": "clickhouse", "schema": "marts", **server}}}
        (tmp_path / "profiles.yml").write_text(yaml.dump({"shop": profile}))
        (tmp_path / "dbt_project.yml").write_text(yaml.dump({"name": "shop", "profile": "shop"}))
        workspace = Workspace(node.create_client(), "models")
        workspace.execute_statements("CREATE DATABASE models")
        workspace.client.database = "models"
        features = workspace.create_points_table([0, 1, 10])
        workspace.fit_model(features, name="customers", k=2, id_column="id")

        command = [Path(sys.executable).with_name("uv"), *DBT.split(), "build", "--select", "source:kmeans+"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert "PASS=3 " in result.stdout, result.stdout + result.stderr

        segments, first = "SELECT * FROM marts.customer_segments ORDER BY 1", [(0, 0, 2, 1), (1, 0, 2, 1), (2, 1, 1, 1)]
        assert workspace.query_rows(segments) == first
        workspace.fit_model(features, name="customers", k=3, id_column="id")
        assert [row[2:] for row in workspace.query_rows(segments)] == [(1, 2)] * 3
        Registry(workspace.client).roll_back("customers")
        assert workspace.query_rows(segments) == first
