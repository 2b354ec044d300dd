import csv
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_kmeans import Registry
from tests.support.command import run_fit


def test_every_row_is_written_back_and_only_used_rows_have_a_cluster(workspace, tmp_path):
    rows = [
        ["id", "X ", "Cluster", "w", "=note", ""],
        ["007", "10,50", "mine", "1", 'a;"b"\nc', ""],
        ["8", "-1,00", "", "1", "=1+1", "@x"],
        ["9", "n/a", "", "1", "", ""],
        ["10", "11", "", "1", "left out", ""],
        ["11", "12", "", "0", "-2+3", ""],
        ["12", "0", "", "2", " spaces ", ""],
    ]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)
    options = ["--features", "x", "--k", 2, "--weight", "w", "--where", "id != 10"]
    assert run_fit(workspace, tmp_path / "in.csv", *options, "--labels", tmp_path / "out.csv").code == 0

    formulas = {text: f"'{text}" for text in ("=note", "=1+1", "@x", "-2+3")}
    clusters = ["cluster_2", "1", "0", "", "", "", "0"]
    with (tmp_path / "out.csv").open(newline="") as file:
        assert list(csv.reader(file, delimiter=";")) == [
            [*(formulas.get(cell, cell) for cell in row), cluster] for row, cluster in zip(rows, clusters, strict=True)
        ]
    assert {path.name for path in tmp_path.iterdir()} == {"in.csv", "out.csv"}


def test_a_parquet_file_of_many_row_groups_keeps_its_order_and_types(workspace, tmp_path):
    table = pa.table({"id": range(150_000), "x": pa.array([100 * (row % 7 == 0) for row in range(150_000)], pa.int8())})
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=10_000)
    outcome = run_fit(
        workspace, tmp_path / "in.parquet", "--features", "x", "--k", 2, "--labels", tmp_path / "out.parquet"
    )
    assert outcome.code == 0
    written = pq.read_table(tmp_path / "out.parquet")
    assert written.drop_columns("cluster").equals(table)
    assert written["cluster"].to_pylist() == [int(row % 7 == 0) for row in range(150_000)]


def test_a_table_gives_the_rows_that_meet_the_filter(workspace, tmp_path):
    workspace.create_table("cluster String, x Nullable(Int8)", "('a', 0), ('b', 9), ('c', NULL), ('d', 5)")
    options = ["--features", "x", "--k", 2, "--where", "cluster < 'd'", "--labels", tmp_path / "out.jsonl.gz"]
    assert run_fit(workspace, f"{workspace.database}.data", *options).code == 0
    assert list(map(json.loads, gzip.decompress((tmp_path / "out.jsonl.gz").read_bytes()).splitlines())) == [
        {"cluster": "a", "x": 0, "cluster_2": 0},
        {"cluster": "b", "x": 9, "cluster_2": 1},
        {"cluster": "c", "x": None, "cluster_2": None},
    ]


def test_addresses_and_huge_numbers_are_written_as_they_read(workspace, tmp_path):
    workspace.create_table("ip IPv4, big Nullable(UInt128), x Int8", f"('10.0.0.1', '{2**100}', 0)")
    assert (
        run_fit(
            workspace, f"{workspace.database}.data", "--features", "x", "-k", 1, "--labels", tmp_path / "out.csv"
        ).code
        == 0
    )
    assert (tmp_path / "out.csv").read_text() == f"ip,big,x,cluster\n10.0.0.1,{2**100},0,0\n"


@pytest.mark.parametrize("option", ["--labels", "--report"])
@pytest.mark.parametrize(
    ("target", "message"),
    [("in.csv", "overwrite the source"), ("link.csv", "overwrite the source"), ("no/out.csv", "directory is missing")],
)
def test_an_invalid_output_path_is_rejected_before_the_fit(workspace, tmp_path, option, target, message):
    (tmp_path / "in.csv").write_text("x\n1\n2\n")
    (tmp_path / "link.csv").hardlink_to(tmp_path / "in.csv")
    assert message in run_fit(workspace, tmp_path / "in.csv", "--features", "x", option, tmp_path / target).error
    assert (tmp_path / "in.csv").read_text() == "x\n1\n2\n"
    assert not workspace.query_column("SHOW TABLES")


def test_a_csv_file_from_r_keeps_its_na_and_gets_cluster_names(workspace, tmp_path):
    (tmp_path / "in.csv").write_text('"x","note"\n0,"a"\nNA,NA\n,\n9,""\n')
    fit = [tmp_path / "in.csv", "--features", "x", "--k", 2]
    run_fit(workspace, *fit)
    Registry(workspace.client, workspace.database).name_clusters("in", {1: "=high"})
    assert run_fit(workspace, *fit, "--labels", tmp_path / "out.csv").code == 0
    assert (tmp_path / "out.csv").read_text().replace('""', "").splitlines() == [
        "x,note,cluster_name,cluster",
        "0,a,,0",
        "NA,NA,,",
        "9,,'=high,1",
    ]
