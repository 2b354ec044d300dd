import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import datetime

import numpy as np
import pytest

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.registry.schema import RUNS, STEPS
from airflow_kmeans.registry.store import Store


@pytest.fixture
def store(workspace):
    store = Store(Connection(workspace.client), flush_interval_seconds=np.inf)
    store.create()
    return store


def test_numbers_are_stored_to_the_last_bit(store):
    numbers = np.random.default_rng(0).integers(2**64, size=(100, 1000), dtype="u8").view("f8")
    numbers[0, :4] = [np.inf, -np.inf, np.nan, 5e-324]
    store.write(STEPS, {"run_id": "run", "moved": 2**63, "sse": None, "scaled_centroids": numbers.tolist()})
    (row,) = store.read(STEPS, "moved, sse, scaled_centroids")
    np.testing.assert_array_equal(row.pop("scaled_centroids"), numbers)
    assert row == {"moved": 2**63, "sse": None}


def test_text_and_times_are_stored_as_they_are(store):
    timestamp = datetime.fromisoformat("2024-03-10T01:02:03.456789-05:00")
    row = {"run_id": "2024-01-01", "name": "цена\n\"'\\\0", "started_at": timestamp}
    store.write(RUNS, row)
    assert store.read(RUNS, "run_id, name, started_at", where="written_at > now() - 3600") == [row]


def test_the_steps_of_a_run_do_not_load_pandas():
    script = """
import sys, clickhouse_connect
from airflow_kmeans import KMeansSpec, fit
client = clickhouse_connect.get_client(interface="chdb")
client.command("CREATE TABLE data ORDER BY x AS SELECT number AS x FROM numbers(6)")
before = set(sys.modules)
model = fit(client, KMeansSpec(name="model", source="data", features=["x"], init=[0, 5], id_column="x"))
print(model.sizes, "pandas" in set(sys.modules) - before)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[3, 3] False\n"


def test_threads_take_turns_with_a_lock_in_the_embedded_default_database(client):
    def acquire_and_release():
        with Store(Connection(client), "default").acquire_lease("name"):
            return "entered"

    with ThreadPoolExecutor() as pool, Store(Connection(client), "default").acquire_lease("name"):
        second = pool.submit(acquire_and_release)
        assert wait([second], timeout=0.5).not_done
    assert second.result() == "entered"


def test_steps_are_buffered_until_they_are_read_or_the_block_ends(workspace, store):
    def count_rows_and_inserts():
        return workspace.query_rows("SELECT count(), uniqExact(written_at) FROM kmeans_steps")[0]

    with store.buffer_writes():
        for step in range(3):
            with store.buffer_writes():
                store.write(STEPS, {"step": step})
        assert count_rows_and_inserts() == (0, 0)
        assert len(store.read(STEPS, "step")) == 3
        store.write(STEPS, {"step": 3})
    assert count_rows_and_inserts() == (4, 2)


def test_rows_that_are_read_together_keep_their_values_in_a_sparse_column(store):
    """ClickHouse stores a column of mostly zeros as sparse, and `groupArray` then returns its other values first."""
    store.write(STEPS, *({"run_id": "run", "step": step, "refilled": int(step > 97)} for step in range(100)))
    rows = store.read_together({"steps": store.build_subquery(STEPS, "step", "refilled", where="1")})["steps"]
    assert sorted(row["step"] for row in rows if row["refilled"]) == [98, 99]
