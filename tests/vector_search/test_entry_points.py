import os
from pathlib import Path

from tests.support.command import run_command


def test_the_commands_build_search_and_find_duplicates(workspace):
    workspace.fit_model(workspace.create_points_table([(0, 0), (0, 0.1), (9, 9)], packed=True), k=2, id_column="id")
    options = ["--home", Path(os.environ["AIRFLOW_HOME"]).parent, "--database", workspace.database]
    assert "no index for 'model'" in run_command("search", "model", "[0, 0]", *options).error
    assert "3 rows were added" in run_command("index", "model", *options).out
    assert run_command("search", "model", "[9, 8]", "--top", 1, "--json", *options).json == [{"id": 2, "distance": 1}]
    assert "JSON array" in run_command("search", "model", "9 8", *options).error
    assert "1 of 3 rows are duplicates" in run_command("duplicates", "model", "--within", 0.2, *options).out


def test_the_task_builds_the_index_and_finds_duplicates(workspace, load_dag):
    workspace.fit_model(workspace.create_points_table([(0, 0), (0, 0.1), (9, 9)], packed=True), k=2, id_column="id")
    dag = load_dag("index", Path(__file__).parent / "dags")
    assert dag.test(run_conf={"database": workspace.database}).state == "success"
    assert workspace.query_rows("SELECT * FROM kmeans_duplicates_model ORDER BY id") == [(0, 0), (1, 0), (2, 2)]
