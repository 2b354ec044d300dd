from airflow_kmeans import Registry
from tests.support.command import run_fit
from tests.support.tables import generate_blobs


def test_the_command_prints_rules_importances_and_suggested_names(workspace):
    features = workspace.create_points_table(generate_blobs(600, [[0, 0, 0], [12, 0, 0], [6, 9, 0]])[0])
    arguments = f"{workspace.database}.data", "--name", "model", "--features", ",".join(features), "--k", 3
    lines = run_fit(workspace, *arguments).out.splitlines()
    model = Registry(workspace.client).load("model")
    assert f"Cluster 0 (suggested name: {model.suggested_names[0]})" in lines
    assert [line.rpartition("%  ")[2] for line in lines if "precision" in line] == [rule.sql for rule in model.rules]
    assert any(line.startswith("Feature importances: ") and line.endswith("x2 0%") for line in lines)
    assert any("'x2'" in line and "Drop it" in line for line in lines)
    printed = run_fit(workspace, *arguments, "--json").json
    assert list(printed["rules"][0]) == ["cluster_id", "sql", "precision", "recall"]
    assert printed["noise_features"] == ["x2"]
