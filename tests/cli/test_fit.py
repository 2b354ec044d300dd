import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from airflow_kmeans import CustomDistance, Feature, __version__
from tests.support.command import run_command, run_fit
from tests.support.nodes import PASSWORD
from tests.support.tables import generate_blobs

POINTS = generate_blobs(200, [[1, 1], [9, 1], [5, 9]])[0]
COMMAND = [sys.executable, "-c", "from airflow_kmeans.cli.main import main; main()"]


@pytest.fixture
def points_csv(tmp_path):
    np.savetxt(tmp_path / "my.points.csv.gz", POINTS, delimiter=",", header="x0,x1", comments="", fmt="%.17g")
    return tmp_path / "my.points.csv.gz"


def assert_matches_model(output, model):
    assert [output[key] for key in ("cluster_ids", "sizes", "dimensions")] == [
        model.cluster_ids,
        model.sizes,
        model.dimensions,
    ]
    np.testing.assert_allclose(output["centroids"], model.centroids, atol=1e-9)
    assert output["sse"] == pytest.approx(model.sse, rel=1e-9)


def test_a_file_a_table_and_fit_give_the_same_model(workspace, points_csv):
    expected = workspace.fit_model(workspace.create_points_table(POINTS), k=[2, 3, 4])
    for source, name in [(points_csv, "my.points"), (f"{workspace.database}.data", "data")]:
        outcome = run_fit(workspace, source, "--features", "x0", "--features", "x1", "-k", "2..4", "--json")
        assert_matches_model(outcome.json, expected)
        assert outcome.json["name"] == name
        assert "converged" in outcome.err
        assert "kmeans_scratch" not in outcome.out + outcome.err
    assert not workspace.list_scratch_tables()


def test_options_map_to_features_centroids_and_a_distance(workspace, points_csv):
    workspace.create_points_table(POINTS)
    features = [
        Feature(column="x0", log=True, weight=2),
        Feature(name="left", expression="if(x0 <= 5, 1, 0)", category=True),
        Feature(column="x1", cycle=24),
    ]
    options = ["--features", "x0", "--log", "x0", "--feature-weight", "x0=2", "--cycle", "x1=24", "--k", 3, "--json"]
    options += ["--expression", "left=if(x0 <= 5, 1, 0)", "--category", "left"]
    assert_matches_model(run_fit(workspace, points_csv, *options).json, workspace.fit_model(features, k=3))

    distance, init = "LinfDistance({point}, {centroid})", [[9, 1], [1, 1]]
    options = ["--features", "x0,x1", "--name", "own", "--distance", distance, "--init", json.dumps(init), "--json"]
    expected = workspace.fit_model(["x0", "x1"], name="expected", distance=CustomDistance(sql=distance), init=init)
    assert_matches_model(run_fit(workspace, points_csv, *options).json, expected)


def test_the_result_shows_the_elbow_and_the_clusters_in_the_units_of_the_source(workspace, tmp_path):
    (tmp_path / "six.csv").write_text("[bold]x\n0\n1\n10\n11\n20\n21\n")
    out = run_fit(workspace, tmp_path / "six.csv", "--features", "[bold]x", "--k", "1..5", "--scaling", "none").out
    lines = [line.split() for line in out.splitlines()]
    assert [line[:2] for line in lines if "◀" in line] == [["3", "1.5"]]
    assert ["cluster", "rows", "share", "[bold]x"] in lines
    assert ["2", "2", "33.3%", "20.5"] in lines


def test_the_report_of_a_file_names_the_file(workspace, points_csv, tmp_path):
    assert run_fit(workspace, points_csv, "--features", "x0,x1", "--k", 3, "--report", tmp_path / "out.html").code == 0
    page = (tmp_path / "out.html").read_text()
    assert "my.points.csv.gz" in page
    assert "kmeans_scratch" not in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "my.points.csv.gz has x0, x1."),
        (["--features", "x00"], "my.points.csv.gz has no column 'x00'. Did you mean 'x0'?"),
        (["--features", "x0", "--where", "x0 > 99"], "my.points.csv.gz has no rows where x0 > 99"),
        (["--features", "x0", "--where", "nope > 1"], "nope"),
        (["--features", "x0", "--k", "0"], "--k: K must be from 1"),
        (["--features", "x0", "--outlier-quantile", "2"], "--outlier-quantile: "),
        (["--features", "x0", "--cycle", "x0"], "--cycle takes FEATURE=VALUE"),
        (["--features", "x0", "--since", "2024-01-01"], "needs --time-column"),
    ],
)
def test_an_error_names_the_file_or_the_option(workspace, points_csv, options, message):
    error = run_fit(workspace, points_csv, *options, "--json").error
    assert message in error
    assert "kmeans_scratch" not in error
    assert not workspace.list_scratch_tables()


@pytest.mark.parametrize("source", ["trps.csv", "trips.cvs", "data/trips", "a.b.c"])
def test_a_mistyped_path_says_that_there_is_no_such_file(workspace, source):
    assert f"no such file: {source}" in run_fit(workspace, source, "--features", "x").error


def test_a_file_goes_to_a_server_and_no_output_holds_the_password(sharded, cluster, points_csv, tmp_path):
    options = ["--features", "x0,x1", "--k", 3, "--database", sharded.database, "--json"]
    outcome = run_command("fit", points_csv, *options, "--url", cluster.urls[0], "--labels", tmp_path / "out.csv")
    expected = sharded.fit_model(sharded.create_points_table(POINTS), k=3)
    assert_matches_model(outcome.json, expected)
    assert np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)[:, 2].tolist() == sharded.predict_clusters(
        expected
    )
    assert not sharded.list_scratch_tables()

    wrong = run_command("fit", "data", *options, "--url", cluster.urls[0].replace("@", "-wrong@"))
    misplaced = run_command("fit", cluster.urls[0], *options)
    assert "password" in wrong.error
    assert "--url" in misplaced.error
    assert not any(PASSWORD in result.out + result.err for result in (outcome, wrong, misplaced))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_command_drops_its_tables_and_shows_no_traceback(sharded, cluster, points_csv, signal_number):
    options = ["--features", "x0,x1", "--k", "2..150", "--database", sharded.database, "--url", cluster.urls[0]]
    with subprocess.Popen([*COMMAND, "fit", points_csv, *options], stderr=subprocess.PIPE, text=True) as process:
        assert any("Reading" in line for line in process.stderr)
        process.send_signal(signal_number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert not sharded.list_scratch_tables()


@pytest.mark.parametrize(
    "arguments",
    [
        "list {}",
        "{}",
        "list a {}",
        "show a --version {}",
        "show a --version={}",
        "fit a --features x --k {}",
        "fit a --features x --name {}",
        "fit a --features x --labels {}",
        "fit a --features x --since {}",
        "list --database --url {}",
        "list --url --shard-url {}",
        "list -- --url {}",
        "demo --url={}",
        "--url {}",
    ],
)
def test_no_argument_has_its_password_echoed(cluster, arguments):
    node = cluster.urls[0].rpartition("@")[2]
    for url in (
        f"clickhouse://u:secret@{node}",
        f"https://u:a /#secret@{node}",
        f"u:secret@{node}",
        f"http://{node}/?password=secret",
    ):
        outcome = run_command(*(argument.format(url) for argument in arguments.split()))
        assert outcome.code in (1, 2)
        assert "secret" not in outcome.out + outcome.err


def test_json_objects_can_be_read_by_sql_and_a_file_warns_in_the_model(workspace, tmp_path):
    (path := tmp_path / "in.jsonl").write_text('{"m": {"a": 1.5}, "city": "Rome"}\n{"m": {"a": 2.5}, "city": "ROME"}')
    features = ["--expression", "a=JSONExtractFloat(m, 'a')", "--expression", "b=m.a * 2", "--features", "city"]
    output = run_fit(workspace, path, *features, "--k", 1, "--json").json
    assert output["centroids"][0][-2:] == [2, 4]
    assert "'ROME' and 'Rome' count as two values of 'city'" in output["warnings"][0]


def test_a_query_is_clustered_and_its_rows_are_labelled(workspace, tmp_path):
    workspace.create_table("customer String, amount Int8", "('a', 1), ('a', 2), ('b', 90)")
    query = f"SELECT customer, sum(amount) AS spend FROM {workspace.database}.data GROUP BY customer"
    options = ["--features", "spend", "--k", 2, "--labels", tmp_path / "out.csv", "--json"]
    output = run_fit(workspace, "--query", query, *options).json
    assert (output["name"], output["centroids"]) == ("query", [[3], [90]])
    assert sorted((tmp_path / "out.csv").read_text().split()) == ["a,3,0", "b,90,1", "customer,spend,cluster"]
    assert "not both" in run_fit(workspace, "data", "--query", query, *options).error


def test_a_server_needs_neither_duckdb_nor_chdb_and_files_name_the_extra(sharded, cluster, points_csv, tmp_path):
    script = """
import sys
sys.modules.update(duckdb=None, chdb=None, pyarrow=None)
from tests.support.command import run_command
url, path, out = sys.argv[1:]
fit = ["fit", "--features", "x0", "--k", 2]
for arguments in ([*fit, "data", "--report", f"{out}.html"], ["predict", "data"], ["show", "data"]):
    assert run_command(*arguments, "--url", url).code == 0, arguments
for arguments in ([*fit, path, "--url", url], [*fit, "data", "--labels", out, "--url", url], [*fit, "data"],
                  ["predict", "data", "--into", out, "--url", url]):
    assert "pip install 'airflow-kmeans[local]'" in run_command(*arguments).error, arguments
"""
    sharded.create_points_table(POINTS)
    arguments = [f"{cluster.urls[0]}/{sharded.database}", points_csv, tmp_path / "out.csv"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, cwd=Path(__file__).parents[2])
    assert sharded.query_column("SELECT count() FROM kmeans_models FINAL") == [1]


def test_the_version_is_that_of_the_package():
    assert run_command("--version").out == f"airflow-kmeans {__version__}\n"


def test_help_imports_no_heavy_module():
    process = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "fit", "--help"], capture_output=True)
    modules = {line.split()[-1] for line in process.stderr.decode().splitlines()}
    assert b"--group-by" in process.stdout
    assert "typer" in modules
    assert not modules & {"airflow", "numpy", "duckdb", "pyarrow", "clickhouse_connect"}
