import json
import re

import numpy as np
import pytest
from typer.testing import CliRunner

from airflow_kmeans import KMeansError
from airflow_kmeans.cli.main import app
from tests.support.tables import generate_blobs


@pytest.fixture
def invoke_command(sharded, cluster):
    def invoke_command(*arguments):
        url = f"{cluster.urls[0]}/{sharded.database}"
        result = CliRunner().invoke(app, [*map(str, arguments), "--url", url], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return invoke_command


def test_versions_are_managed_from_the_command(sharded, invoke_command):
    assert "no models" in invoke_command("list")
    for centers in ([(0, 0), (20, 0)], [(0, 0), (21, 0)], [(0, 0), (20, 0), (90, 90)]):
        model = sharded.fit_model(sharded.create_points_table(generate_blobs(60, centers)[0]), k=len(centers))

    assert "3 (published)" in invoke_command("list")
    assert [entry["published"] for entry in invoke_command("list", "model", "--json")] == [False, False, True]
    assert "0 [red]a=b\\x1b" in invoke_command("name", "model", "0=[red]a=b\x1b")
    assert invoke_command("show", "model", "--version", 1, "--json")["names"] == {"0": "[red]a=b\x1b"}
    assert invoke_command("show", "model", "--sql").strip() == model.cluster_sql()
    assert "Cluster 2 is new." in invoke_command("compare", "model", 2)
    assert [entry["cluster_id"] for entry in invoke_command("compare", "model", 1, 2, "--json")["clusters"]] == [0, 1]
    assert "version 2 (published)" in invoke_command("rollback", "model", "--reason", "[red]bad\x1b", "--actor", "Ann")
    assert invoke_command("publish", "model", 3, "--json")["published"]
    assert invoke_command("prune", "model", "--keep", 1, "--json")["removed"] == [1]
    with pytest.raises(KMeansError, match="such as 0=commuters"):
        invoke_command("name", "model", "commuters")
    assert re.search(r"2 +rollback +Ann +\[red\]bad\\x1b", invoke_command("history", "model"))
    assert [entry["version"] for entry in invoke_command("history", "model", "--json")] == [1, 2, 3, 2, 3]
    with pytest.raises(KMeansError, match="--yes"):
        invoke_command("delete", "model")
    assert invoke_command("delete", "model", "--yes", "--json")["deleted"]
    assert "no models" in invoke_command("list")


def test_a_window_is_labelled_from_the_command(sharded, invoke_command):
    sharded.create_table(
        "day Date, x Float64", "('2024-01-01', 0), ('2024-01-02', 1), ('2024-01-02', 10), ('2024-01-03', 11)"
    )
    sharded.fit_model(["x"], k=2)
    window = ["--time-column", "day", "--lookback", "1 day", "--until", "2024-01-03"]
    assert "labelled 2 rows" in invoke_command("predict", "model", *window)
    table = invoke_command("predict", "model", *window, "--json")["table"]
    assert sharded.query_rows(f"SELECT x, kmeans_cluster FROM {table} ORDER BY x") == [(1, 0), (10, 1)]


def test_a_model_of_a_file_has_no_view_of_rows_but_labels_a_table(sharded, invoke_command, tmp_path):
    (path := tmp_path / "points.csv").write_text("x0\n0\n1\n10\n")
    assert invoke_command("fit", path, "--features", "x0", "--k", 2, "--json")["published"]
    assert sharded.query_column("SHOW TABLES LIKE 'kmeans_current%'") == ["kmeans_current_clusters_points"]
    sharded.create_points_table([9])
    assert sharded.query_column(
        f"SELECT kmeans_cluster FROM {invoke_command('predict', 'points', 'data', '--json')['table']}"
    ) == [1]
    for source, message in [([], "was fitted on a file"), ([path], "--into labelled.csv")]:
        with pytest.raises(KMeansError, match=message):
            invoke_command("predict", "points", *source)


def test_a_version_that_was_kept_back_says_why_and_how_to_publish_it(sharded, invoke_command):
    points = generate_blobs(900, [(1, 1), (20, 5), (9, 30)])[0]
    sharded.create_points_table(points)
    fit_arguments = ["fit", "data", "--features", "x0,x1", "--k", 3]
    invoke_command(*fit_arguments)
    sharded.create_points_table(points * [100, 1])
    output = [
        invoke_command(*fit_arguments, "--on-rejection", "warn"),
        invoke_command("list"),
        invoke_command("list", "data"),
        invoke_command("show", "data", "--version", 2),
    ]
    advice = f"airflow-kmeans publish --database {sharded.database} data 2"
    assert all(advice in text and "x0" in text for text in output)
    assert "version 2 (published)" in invoke_command(*advice.split()[1:])
    assert "kept back" not in invoke_command("list", "data")


def test_compare_says_who_moved(sharded, invoke_command):
    for last in (1, 100):
        sharded.create_table("id UInt8, x Float64", f"(1, 0), (2, 1), (3, 100), (4, 101), (5, {last})")
        sharded.fit_model(["x"], k=2, id_column="id", refresh={"publish": "always"})
    invoke_command("name", "model", "0=low", "1=high")
    lines = [line.split() for line in invoke_command("compare", "model", 1).splitlines()]
    assert ["Who", "moved:", "20.0%"] in [line[:3] for line in lines]
    assert ["0", "low", "1", "high", "1"] in lines


def test_a_long_tail_is_noted_and_numbers_are_rounded(sharded, invoke_command):
    sharded.create_points_table(
        np.column_stack([np.random.default_rng(0).lognormal(0, 2.5, 2000), np.full(2000, 0.1) * 3])
    )
    fit_arguments = ["fit", "data", "--features", "x0,x1", "--k", "2..3"]
    output = invoke_command(*fit_arguments)
    assert "Clustered by logarithm, for a long tail: 'x0'" in output
    assert not re.search(r"\.\d{8}|\de-1\d", output)
    assert "Clustered by logarithm" not in invoke_command(*fit_arguments, "--name", "plain", "--no-log", "x0")
