import csv
import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from airflow_kmeans import Feature
from tests.support.command import run_command


@pytest.fixture
def run_predict(workspace):
    home = Path(os.environ["AIRFLOW_HOME"]).parent
    return lambda *arguments: run_command(
        "predict", "model", *arguments, "--home", home, "--database", workspace.database
    )


def test_every_row_of_a_file_gets_a_cluster_a_distance_and_an_outlier_flag(workspace, run_predict, tmp_path):
    model = workspace.fit_model(workspace.create_points_table([0, 2, 10, 12]), k=2, scaling="none")
    rows = [["note", "X0"], ["007", "10,5"], ["a;b", "NA"], ["far", "-3"], ["left out", "1"]]
    with (tmp_path / "new.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)
    counts = run_predict(
        tmp_path / "new.csv", "--into", tmp_path / "out.csv", "--where", "note != 'left out'", "--json"
    ).json

    assert [counts[key] for key in ("rows", "skipped_rows", "outliers")] == [3, 1, 1]
    with (tmp_path / "out.csv").open(newline="") as file:
        written = list(csv.reader(file, delimiter=";"))
    assert [row[:2] for row in written] == rows
    assert [row[2:6] for row in written] == [
        ["kmeans_cluster", "kmeans_distance", "kmeans_outlier", "kmeans_version"],
        ["1", "0.5", "false", "1"],
        ["", "", "", "1"],
        ["0", "4.0", "true", "1"],
        ["", "", "", ""],
    ]
    assert written[0][2:] == list(model.labeller.types)
    assert not workspace.list_scratch_tables()


def test_a_category_stays_one_where_a_file_holds_only_its_numbers(workspace, run_predict, tmp_path):
    workspace.create_table("code String, x Int8", "('7', 0), ('7', 0), ('A', 1), ('A', 1)")
    model = workspace.fit_model(["code", Feature(expression="x * 0 + 1")], k=2)
    (tmp_path / "new.csv").write_text("code,x\n7,5\n")
    assert run_predict(tmp_path / "new.csv", "--into", tmp_path / "out.parquet").code == 0
    (row,) = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert row["kmeans_distance"] == 0
    assert model.space.describe(model.centroids[row["kmeans_cluster"]])["code"] == "7 (100%)"


def test_a_table_is_labelled_into_a_file(workspace, run_predict, tmp_path):
    workspace.create_table("`a, b` String, x Int8", "('low', 0), ('high', 9)")
    workspace.fit_model(["x"], k=2)
    assert run_predict("--into", tmp_path / "out.parquet", "--columns", '["a, b"]').code == 0
    written = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert (written["a, b"], written["kmeans_cluster"], "x" in written) == (["low", "high"], [0, 1], False)


def test_an_incompatible_file_is_rejected_and_nothing_is_written(workspace, run_predict, tmp_path):
    workspace.fit_model(workspace.create_points_table([0, 1]), k=2)
    path = tmp_path / "new.csv"
    for content, into, message in [
        ("y\n1\n", "out.csv", "new.csv has no column 'x0'"),
        ("x0\nsmall\n", "out.csv", "new.csv, unlike the column"),
        ("x0\n1\n", "new.csv", "would overwrite the source"),
    ]:
        path.write_text(content)
        assert message in run_predict(path, "--into", tmp_path / into).error
        assert [file.read_text() for file in tmp_path.iterdir()] == [content]


def test_a_bool_and_tags_are_read_as_they_were_at_the_fit(workspace, run_predict, tmp_path):
    workspace.create_table("flag Bool, tags Array(String)", "(true, ['a', 'b']), (false, ['c'])")
    workspace.fit_model(["flag", "tags"], k=2)
    (tmp_path / "new.jsonl").write_text('{"flag": "TRUE", "tags": ["b", "a"]}')
    assert run_predict(tmp_path / "new.jsonl", "--into", tmp_path / "out.parquet").code == 0
    assert pq.read_table(tmp_path / "out.parquet")["kmeans_distance"].to_pylist() == [pytest.approx(0, abs=1e-6)]


def test_missing_text_is_inherited_from_the_fit(workspace, run_predict, tmp_path):
    (path := tmp_path / "model.csv").write_text("age\n20\n22\n60\n62\n999\n")
    home = ["--home", Path(os.environ["AIRFLOW_HOME"]).parent, "--database", workspace.database]
    assert run_command("fit", path, "--features", "age", "--k", "2", "--missing-text", "999", "--json", *home).json
    assert run_predict(path, "--into", tmp_path / "out.csv", "--json").json["skipped_rows"] == 1
