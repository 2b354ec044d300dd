"""Proxies that close a connection during a query, or that limit the size of the response headers."""

import uuid

import pyarrow as pa
import pytest

from airflow_kmeans import fit, predict
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.keep_alive import set_progress_interval
from airflow_kmeans.clickhouse.server import create_server_client
from airflow_kmeans.errors import UnavailableError
from tests.support.balancer import Balancer
from tests.support.nginx import run_nginx
from tests.support.replicas import Replicas

STATUS_LINE = b"HTTP/1.1 200 OK\r\n"
PROGRESS_HEADER = b'X-ClickHouse-Progress: {"read_rows":"1"}\r\n'
# clickhouse-connect 1.10.1 and later detect the truncation only if there is no header but the progress header.
TRUNCATED_RESPONSE = STATUS_LINE + b"Via: 1.1 proxy\r\n" + PROGRESS_HEADER
# Removes the last two digits of the interval, so that 4.2 s produce the progress headers of 7 minutes.
SCALE_INTERVAL = r"if ($args ~ ^(.*progress_interval_ms=\d+)\d\d(.*)$) { set $args $1$2; }"


@pytest.fixture
def balancer(node, node_workspace):
    balancer = Balancer(node.http_ports)
    with balancer.serve_requests(node.get_url()) as url:
        balancer.client = create_server_client(f"{url}/{node_workspace.database}")
        yield balancer


def test_predict_raises_and_keeps_the_rows_whichever_response_is_truncated(node_workspace, balancer):
    model = node_workspace.fit_model(node_workspace.create_points_table(range(1500)), k=2, id_column="id")
    predict(balancer.client, model, into="predicted")
    for keyword in ("INSERT INTO", "CREATE TABLE", "count()", "_partition_id", "REPLACE PARTITION", "serverUUID"):
        balancer.truncation = lambda text, keyword=keyword: keyword in text and TRUNCATED_RESPONSE
        with pytest.raises(UnavailableError, match="incomplete"):
            predict(balancer.client, model, into="predicted")
        assert node_workspace.query_column("SELECT count() FROM predicted") == [1500]


def test_predict_keeps_the_rows_on_cloud_if_the_response_to_its_insert_is_truncated(node, node_workspace):
    cloud = Replicas(node, node_workspace.database, "Shared")
    node_workspace.create_points_table(range(1500))
    with cloud.serve_requests(node.get_url()) as url:
        client = create_server_client(f"{url}/{node_workspace.database}")
        model = fit(client, node_workspace.build_spec(["x0"], k=2))
        predict(client, model, into="predicted")
        cloud.truncation = lambda text: text.startswith("INSERT INTO") and TRUNCATED_RESPONSE
        with pytest.raises(UnavailableError, match="incomplete"):
            predict(client, model, into="predicted")
    assert node_workspace.query_column("SELECT count() FROM predicted") == [1500]


def test_fit_raises_if_the_response_to_a_registry_insert_is_truncated(node_workspace, balancer):
    spec = node_workspace.build_spec(node_workspace.create_points_table([0, 1, 10, 11]), k=2)
    balancer.truncation = lambda text: text.startswith("INSERT") and "kmeans_published" in text and TRUNCATED_RESPONSE
    with pytest.raises(UnavailableError, match="incomplete"):
        fit(balancer.client, spec)


def test_a_result_that_is_truncated_between_two_blocks_is_an_error(node_workspace, balancer, tmp_path):
    query = "SELECT number FROM numbers(4)"
    body = node_workspace.client.raw_query(query, settings={"max_block_size": 2}, fmt="ArrowStream")
    truncated_body = body[: body.rindex(b"\xff\xff\xff\xff", 0, -8)]
    assert pa.ipc.open_stream(truncated_body).read_all().num_rows == 2
    balancer.truncation = lambda text: query in text and TRUNCATED_RESPONSE + b"\r\n" + truncated_body
    connection = Connection(balancer.client)
    with pytest.raises(UnavailableError, match="incomplete"):
        connection.query_rows(query)
    with pytest.raises(UnavailableError, match="incomplete"):
        connection.download(query, tmp_path / "rows.parquet")


def predict_slowly_through_nginx(node, node_workspace, directory, directives, row_count, interval_seconds=None):
    """Run `predict` with an insert that takes 20 ms for each row, and return the number of stored rows."""
    model = node_workspace.fit_model(node_workspace.create_points_table(range(row_count)), k=2, id_column="id")
    view = f"slow_{uuid.uuid4().hex}"
    node_workspace.execute_statements(
        f"CREATE VIEW {view} AS SELECT number + sleepEachRow(0.02) AS id, toFloat64(number) AS x0 "
        f"FROM numbers({row_count}) SETTINGS max_block_size = 1"
    )
    with run_nginx(directory, node.http_ports[0], directives) as port:
        client = create_server_client(
            f"{node.get_url().replace(f':{node.http_ports[0]}', f':{port}')}/{node_workspace.database}"
        )
        if interval_seconds:
            set_progress_interval(client, interval_seconds)
        client.set_client_setting("interactive_delay", 1000)
        predict(client, model, source=view, into="predicted")
    return node_workspace.query_column("SELECT count() FROM predicted")[0]


def test_the_progress_headers_of_seven_minutes_fit_into_the_default_buffer_of_nginx(node, node_workspace, tmp_path):
    assert predict_slowly_through_nginx(node, node_workspace, tmp_path, SCALE_INTERVAL, 210) == 210
    assert "too big header" not in (tmp_path / "error.log").read_text()


def test_an_insert_that_overflows_the_buffer_of_nginx_is_repeated(node, node_workspace, tmp_path):
    assert predict_slowly_through_nginx(node, node_workspace, tmp_path, "", 80, interval_seconds=0.02) == 80
    assert "too big header" in (tmp_path / "error.log").read_text()
