"""Requests that the server carries out, and whose replies do not arrive whole."""

from contextlib import contextmanager

import pyarrow as pa
import pytest

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.server import create_server_client
from airflow_kmeans.errors import KMeansError, UnavailableError
from airflow_kmeans.registry.schema import PUBLISHED
from airflow_kmeans.registry.store import Store
from tests.support.relay import run_relay

LATE_FAILURE_QUERY = "SELECT rand64() + sleep(0.005) + throwIf(number = 3500000, 'too far') AS n FROM numbers(4000000)"


@contextmanager
def drop_first_insert_reply(node, database):
    inserts = []

    def is_first_insert(request):
        if b"INSERT" in request:
            inserts.append(request)
        return b"INSERT" in request and len(inserts) == 1

    with run_relay(node.http_ports[0], drops_reply=is_first_insert) as port:
        url = node.get_url().replace(f":{node.http_ports[0]}", f":{port}")
        yield Connection(create_server_client(f"{url}/{database}"))
    assert inserts


@pytest.mark.parametrize(
    "write",
    [lambda db: db.upload("data", pa.table({"n": [7]})), lambda db: db.insert_select("data", "SELECT 7")],
    ids=["upload", "insert select"],
)
def test_rows_are_not_written_twice_when_the_reply_is_lost(node, node_workspace, write):
    node_workspace.execute_statements("CREATE OR REPLACE TABLE data (n Int64) ORDER BY n")
    with drop_first_insert_reply(node, node_workspace.database) as db, pytest.raises(UnavailableError):
        write(db)
    assert node_workspace.query_rows("SELECT n FROM data") == [(7,)]


def test_a_write_to_the_store_outlives_a_lost_reply(node, node_workspace):
    with drop_first_insert_reply(node, node_workspace.database) as db:
        store = Store(db)
        store.create()
        store.write(PUBLISHED, {"name": "model", "version": 3})
        assert store.read(PUBLISHED, "version") == [{"version": 3}]


def test_an_error_after_the_first_rows_is_reported_as_itself(node, tmp_path):
    db = Connection(node.create_client())
    with pytest.raises(KMeansError, match="too far"):
        db.query_columns(LATE_FAILURE_QUERY)
    with pytest.raises(KMeansError, match="too far"):
        db.download(LATE_FAILURE_QUERY, tmp_path / "rows.parquet")
