"""The command with `--group-by`, and with a family's name."""

import json
import os
from pathlib import Path

import pytest

from tests.support.command import run_command, run_fit

ROWS = "Region,year,x\nb,1,9\ntiny,1,5\n,1,1\nb,1,0\n,1,2\n"


@pytest.fixture
def run_in_workspace(workspace, tmp_path, monkeypatch):
    """A function that runs a command on the workspace, in a directory with `in.csv`."""
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text(ROWS)
    home = Path(os.environ["AIRFLOW_HOME"]).parent
    return lambda *arguments: run_command(*arguments, "--home", home, "--database", workspace.database)


def test_a_file_is_fitted_labelled_and_predicted_by_several_columns(run_in_workspace):
    options = ["--features", "x", "--k", 2, "--group-by", "region,year", "--labels", "out.csv", "--json"]
    printed = run_in_workspace("fit", "in.csv", *options).json
    assert [(entry["value"], entry["centroids"]) for entry in printed["models"]] == [
        (["b", "1"], [[0], [9]]),
        (["tiny", "1"], [[5]]),
        ([None, "1"], [[1], [2]]),
    ]
    assert [entry["state"] for entry in printed["groups"]] == ["published", "too_small", "published"]
    assert Path("out.csv").read_text() == "Region,year,x,cluster\nb,1,9,1\ntiny,1,5,0\n,1,1,0\nb,1,0,0\n,1,2,1\n"

    Path("new.csv").write_text("Region,year,x\nb,2,8\nb,1,8\n,1,0\n")
    outcome = run_in_workspace("predict", "in", "new.csv", "--into", "predicted.csv")
    assert "in a group without a model: 1 unknown" in outcome.out
    cells = [line.split(",") for line in Path("predicted.csv").read_text().splitlines()]
    assert [(row[3], row[-1]) for row in cells] == [
        ("kmeans_cluster", "kmeans_group_state"),
        ("", "unknown"),
        ("1", "published"),
        ("0", "published"),
    ]


def test_a_failed_group_fails_the_command_after_the_others_are_stored_and_labelled(workspace, tmp_path):
    workspace.create_table("region String, x Float64", "('a', 0), ('a', 9), " + ", ".join(["('b', nan)"] * 4))
    options = ["--features", "x", "--k", 2, "--group-by", "region", "--json", "--labels", tmp_path / "out.csv"]
    outcome = run_fit(workspace, f"{workspace.database}.data", *options)
    assert (outcome.code, [entry["value"] for entry in json.loads(outcome.out)["failures"]]) == (1, ["b"])
    assert sorted((tmp_path / "out.csv").read_text().split()) == [
        "a,0.0,0",
        "a,9.0,1",
        *["b,nan,"] * 4,
        "region,x,cluster",
    ]


def test_list_report_prune_and_delete_take_the_familys_name(workspace, run_in_workspace):
    for _ in range(3):
        fitted = run_in_workspace("fit", "in.csv", "--features", "x", "--k", 2, "--group-by", "region")
    assert "Groups: 1 too_small, 2 published." in fitted.out

    overview = run_in_workspace("list").out
    assert ("1 too_small, 2 published" in overview, "in:region" in overview) == (True, False)
    assert "in:region=tiny: K=2 needs" in run_in_workspace("list", "in").out
    groups = run_in_workspace("list", "in", "--json").json
    assert {group["value"]: (group["k"], group["published_version"]) for group in groups} == {
        None: (2, 3),
        "b": (2, 3),
        "tiny": (1, 3),
    }

    assert run_in_workspace("report", "in").out.strip() == str(Path("in.html").resolve())
    assert sorted(map(str, Path().glob("*.html"))) == ["in-b.html", "in-is-NULL.html", "in-tiny.html", "in.html"]
    assert "each of its groups has its own versions" in run_in_workspace("report", "in", "--version", 1).error

    assert run_in_workspace("prune", "in", "--keep", 1, "--json").json["removed"] == [1]
    assert [entry["version"] for entry in run_in_workspace("list", "in:region=b", "--json").json] == [2, 3]
    assert run_in_workspace("delete", "in", "--yes").code == 0
    assert run_in_workspace("list").out.strip() == "There are no models yet."
