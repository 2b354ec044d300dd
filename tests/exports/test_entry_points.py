import os
from pathlib import Path

import numpy as np
import onnxruntime

from airflow_kmeans import load_model
from tests.support.command import run_command, run_fit
from tests.support.dag_runs import read_xcom


def assert_labels_centroids(path, model):
    inputs = dict(zip(model.dimensions, np.ascontiguousarray(model.centroids.T), strict=True))
    (clusters,) = onnxruntime.InferenceSession(path).run(["kmeans_cluster"], inputs)
    assert clusters.tolist() == model.cluster_ids


def test_the_command_exports_by_extension(workspace, model, tmp_path):
    options = ["--home", Path(os.environ["AIRFLOW_HOME"]).parent, "--database", workspace.database]
    for extension in ("onnx", "json"):
        path = tmp_path / f"model.{extension}"
        assert run_command("export", "model", "-o", path, *options).out == f"{path}\n"

    assert_labels_centroids(tmp_path / "model.onnx", load_model(tmp_path / "model.json"))
    assert "Use .onnx or .json" in run_command("export", "model", "-o", tmp_path / "model.pkl", *options).error


def test_fit_exports_unless_the_version_is_rejected(workspace, model, tmp_path):
    path = tmp_path / "model.json"
    arguments = [f"{workspace.database}.data", "--name", "other", "--features", "x0,x1", "-k", 2, "--export", path]

    assert run_fit(workspace, *arguments).code == 0
    assert run_fit(workspace, *arguments, "--min-cluster-share", 0.9).code == 1
    assert load_model(path).version == 1


def test_fit_exports_each_group(workspace, tmp_path):
    workspace.create_table("shop String, x Float64", "('a', 1), ('b', 2)")
    run_fit(
        workspace,
        f"{workspace.database}.data",
        "--features",
        "x",
        "-k",
        1,
        "--group-by",
        "shop",
        "--export",
        tmp_path / "model.json",
    )

    assert [load_model(tmp_path / f"model-{shop}.json").centroids.item() for shop in "ab"] == [1, 2]


def test_the_task_exports_the_published_version(workspace, model, load_dag, tmp_path):
    path = str(tmp_path / "model.onnx")
    dag = load_dag("export", Path(__file__).parent / "dags")
    run = dag.test(run_conf={"database": workspace.database, "path": path})

    assert read_xcom(run, "export") == {"name": "model", "version": 1, "path": path}
    assert_labels_centroids(path, model)
