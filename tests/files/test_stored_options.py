import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.support.command import run_command, run_fit


def predict_file(workspace, path, *options):
    output, home = path.with_name("out.parquet"), Path(os.environ["AIRFLOW_HOME"]).parent
    outcome = run_command(
        "predict", "model", path, "--into", output, *options, "--home", home, "--database", workspace.database
    )
    assert outcome.code == 0, outcome.err
    return pq.read_table(output)["kmeans_distance"].to_pylist()


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (b'x,y\n"1.000",a\n"9.000",b\n', ["--decimal", ","]),
        (b"x\n01/02/2024\n03/02/2024\n", ["--date-format", "%d/%m/%Y"]),
        ("x\nKöln\nZürich\n".encode("cp1252"), ["--encoding", "cp1252"]),
        (b"a:b\n1:5\n9:5\n", ["--header", "x,y", "--skip-lines", "1", "--separator", ":"]),
        (b'x,y\n"a\\"b",1\n"c",2\n', ["--escape", "\\"]),
    ],
)
def test_predict_reads_a_file_with_the_options_of_the_fit(workspace, tmp_path, content, options):
    (path := tmp_path / "model.csv").write_bytes(content)
    assert run_fit(workspace, path, "--features", "x", "--k", "2", *options).code == 0
    assert predict_file(workspace, path) == pytest.approx([0, 0], abs=1e-6)


def test_an_explicit_option_another_file_type_and_utf8_text_take_precedence(workspace, tmp_path):
    (path := tmp_path / "model.csv").write_bytes("title\nx\nKöln\nZürich\n".encode("cp1252"))
    assert (
        run_fit(workspace, path, "--features", "x", "--k", "2", "--encoding", "cp1252", "--skip-lines", "1").code == 0
    )
    for name, options in [("new.csv", ["--skip-lines", "0"]), ("new.tsv", [])]:
        (path := tmp_path / name).write_text("x\nKöln\n", encoding="utf-8")
        assert predict_file(workspace, path, *options) == pytest.approx([0], abs=1e-6)
