import sys
import traceback

import pytest

from airflow_kmeans import KMeansError
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.embedded import open_embedded_client
from airflow_kmeans.clickhouse.failures import PermanentQueryError
from airflow_kmeans.clickhouse.scratch import Scratch, count_stored_rows
from airflow_kmeans.clickhouse.server import create_server_client
from airflow_kmeans.clickhouse.sql import split_table
from airflow_kmeans.errors import UnavailableError
from tests.support.nodes import find_free_ports


def test_a_server_before_25_8_is_refused(client, monkeypatch):
    monkeypatch.setattr(client, "server_version", "25.3.6.56")
    with pytest.raises(KMeansError, match=r"25\.3\.6\.56 is too old\. Use 25\.8"):
        Connection(client)


def test_embedded_clickhouse_without_its_extra_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "chdb", None)
    with pytest.raises(KMeansError, match=r"pip install 'airflow-kmeans\[local\]'"), open_embedded_client(tmp_path):
        pass


@pytest.mark.parametrize(
    ("call", "url", "message"),
    [
        (create_server_client, "clickhouse://user:{}@127.0.0.1:{}?sslmode=require", r"options \(sslmode\) is unknown"),
        (create_server_client, "clickhouse://127.0.0.1:{1}?pasword={0}", r"options \(pasword\) is unknown"),
        (create_server_client, "clickhouse://user:{}@127.0.0.1:{}?compress=zip", "compression method zip"),
        (create_server_client, "clickhouse://user:a/{}@127.0.0.1:{}", "Percent-encode"),
        (create_server_client, "mysql://user:{}@127.0.0.1:{}", "not of the form"),
        (split_table, "clickhouse://user:{}@127.0.0.1:{}", "A URL was given"),
    ],
)
def test_a_wrong_url_is_not_worth_a_retry_and_its_password_is_not_repeated(call, url, message):
    password = "s3cret"
    with pytest.raises(KMeansError, match=message) as raised:
        call(url.format(password, *find_free_ports(1)))
    assert not isinstance(raised.value, UnavailableError)
    assert password not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "expression", ["{day:Date}", "toUUID('x')", "match('a', '(')", "(SELECT number FROM numbers(2))", "sumState(1) + 1"]
)
def test_sql_that_can_never_work_is_not_worth_a_retry(client, expression):
    with pytest.raises(PermanentQueryError):
        Connection(client).query_rows(f"SELECT {expression}")


def test_bad_sql_is_not_worth_a_retry_and_its_message_does_not_echo_the_query(client):
    with pytest.raises(PermanentQueryError, match="missing_column") as raised:
        Connection(client).query_rows("SELECT missing_column, 'a long literal'")
    assert "a long literal" not in str(raised.value)


def test_running_out_of_memory_names_the_setting_and_is_worth_a_retry(client):
    with pytest.raises(UnavailableError, match="Raise max_memory_usage"):
        Connection(client).query_rows(
            "SELECT length(groupArray(number)) FROM numbers(1e7)", {"max_memory_usage": 10**7}
        )


def test_a_scratch_table_that_fails_half_way_is_not_found_and_is_dropped_with_the_rest(workspace):
    scratch = Scratch(Connection(workspace.client), workspace.database, "run")
    with pytest.raises(KMeansError):
        scratch.fill("rows", {"n": "UInt64"}, "SELECT throwIf(number = 5) FROM numbers(9)")
    assert scratch.find("rows") is None
    scratch.drop()
    assert not workspace.list_scratch_tables()


def test_a_scratch_table_that_has_gone_is_worth_a_retry(workspace):
    scratch = Scratch(Connection(workspace.client), workspace.database, "run")
    location = scratch.fill("rows", {"n": "UInt64"}, "SELECT 1")
    scratch.drop()
    with pytest.raises(UnavailableError, match="scratch table is gone"):
        count_stored_rows(scratch.db, location)


def test_a_users_table_is_never_dropped_whatever_its_name(workspace):
    workspace.create_table("n UInt8", "(1)", "kmeans_scratch_run_rows")
    Scratch(Connection(workspace.client), workspace.database, "run").drop()
    assert workspace.query_column("SELECT n FROM kmeans_scratch_run_rows") == [1]
