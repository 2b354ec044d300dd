from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_kmeans import KMeansError
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.files.columns import RequiredColumns
from airflow_kmeans.files.loading import ROW_INDEX, load_file
from airflow_kmeans.files.options import ReadOptions
from airflow_kmeans.registry import runs
from airflow_kmeans.registry.store import Store


def load_columns(workspace, path, features):
    store = Store(Connection(workspace.client), workspace.database)
    with load_file(store, path, ReadOptions(), RequiredColumns(workspace.build_spec(features))) as loaded_file:
        return workspace.client.query_arrow(
            f"SELECT * FROM {loaded_file.table} ORDER BY {ROW_INDEX}", use_strings=True
        ).to_pydict()


def test_parquet_values_arrive_exactly_and_leave_nothing_behind(workspace, tmp_path):
    unchanged = {
        "big": [2**63 - 1, None],
        "a`b %s {x}": [0.1, None],
        "flag": [True, None],
        "day": [date(1960, 1, 2), None],
        "at": [datetime(2024, 1, 2, 3, 4, 5, 6, UTC), None],
        "text": ["цена", None],
    }
    converted = {
        "price": [Decimal("1.25"), None],
        "vector": pa.array([[1, 2], None], pa.list_(pa.float32())),
        "clock": [time(8, 30), None],
        "digits": ["1,5", "2"],
        "tags": [["x", None], None],
        "scores": pa.array([{"x": 1}, None], pa.map_(pa.string(), pa.int8())),
        "spark": [
            {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0, 3.0]},
            {"type": 0, "size": 3, "indices": [2], "values": [5.0]},
        ],
    }
    pq.write_table(pa.table({**unchanged, **converted, "unused": [{"x": 1}] * 2}), tmp_path / "data.parquet")
    assert load_columns(workspace, tmp_path / "data.parquet", [*unchanged, *converted]) == unchanged | {
        "price": [1.25, None],
        "vector": [[1, 2], []],
        "clock": [datetime(1970, 1, 1, 8, 30, tzinfo=UTC), None],
        "digits": [1.5, 2],
        "tags": [["x"], []],
        "scores": [[("x", 1)], []],
        "spark": [[1, 2, 3], [0, 0, 5]],
        ROW_INDEX: [0, 1],
    }
    assert not workspace.list_scratch_tables()
    assert not workspace.query_rows("SELECT * FROM kmeans_runs")


def test_rows_keep_their_order_across_batches(workspace, tmp_path, caplog):
    indexes = list(range(20_000))
    pq.write_table(pa.table({"a": [[index] for index in indexes]}), tmp_path / "data.parquet")
    with caplog.at_level("INFO", "airflow_kmeans.files.loading"):
        columns = load_columns(workspace, tmp_path / "data.parquet", ["a"])
    assert columns == {"a": [[index] for index in indexes], ROW_INDEX: indexes}
    assert sum(record.name == "airflow_kmeans.files.loading" for record in caplog.records) > 1


def test_a_totals_row_is_rejected_and_a_coincidental_sum_is_not(workspace, tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("shop,a\nx,1\ny,2\nz,3\nTotal,6\n")
    with pytest.raises(KMeansError, match=r"last row .* total of 'a'"):
        load_columns(workspace, path, ["a"])
    assert not workspace.list_scratch_tables()
    path.write_text("shop,a\nx,1\ny,2\nz,3\nw,6\n")
    assert load_columns(workspace, path, ["a"])["a"] == [1, 2, 3, 6]


def test_a_later_run_sweeps_the_table_of_a_dead_command_but_not_of_a_live_one(workspace, tmp_path):
    (tmp_path / "data.csv").write_text("a\n1\n")
    store = Store(Connection(workspace.client), workspace.database)
    with load_file(store, tmp_path / "data.csv", ReadOptions(), RequiredColumns(workspace.build_spec(["a"]))):
        runs.sweep_dead_runs(store)
        assert len(workspace.list_scratch_tables()) == 1
        workspace.execute_statements(
            "CREATE TABLE expired ENGINE = Memory AS "
            "SELECT * REPLACE (written_at - INTERVAL 1 YEAR AS written_at) FROM kmeans_runs",
            "TRUNCATE TABLE kmeans_runs",
            "INSERT INTO kmeans_runs SELECT * FROM expired",
        )
        runs.sweep_dead_runs(store)
        assert not workspace.list_scratch_tables()
