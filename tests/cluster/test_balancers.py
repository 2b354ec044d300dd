"""Servers that share nothing, behind one address."""

import uuid
from functools import partial

import clickhouse_connect
import pytest

from airflow_kmeans import KMeansError, Registry, fit, predict, track_group_means
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.server import create_server_client
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.errors import UnavailableError
from tests.support.balancer import Balancer
from tests.support.cluster import Cluster
from tests.support.replicas import Replicas

CLIENTS = {"no session": create_server_client, "a session": lambda url: clickhouse_connect.get_client(dsn=url)}
each_client = pytest.mark.parametrize("connect", CLIENTS.values(), ids=CLIENTS)


@pytest.fixture(scope="module")
def nodes(shared_nodes):
    return shared_nodes.take_first(2)


@pytest.fixture
def data(nodes):
    """The same table on each server."""
    with Cluster.from_nodes(nodes).open_workspace() as data:
        for node in data.nodes:
            node.create_points_table([0, 1, 10, 11])
        yield data


@each_client
@pytest.mark.parametrize("sticky", [False, True], ids=["by request", "by connection"])
def test_several_servers_are_refused_before_anything_is_stored(nodes, data, connect, sticky):
    model = fit(data.client, data.build_spec(["x0"], k=2, database=f"{data.database}_models"))
    calls = [
        partial(fit, spec=data.build_spec(["x0"], k=2)),
        partial(fit, spec=data.build_spec(["x0"], k=2, database=f"{data.database}_new")),
        partial(predict, model=model, into=f"{data.database}.predicted"),
        partial(track_group_means, name="means", source="data", group_by="id", features="x0"),
    ]
    with Balancer(nodes.http_ports, sticky).serve_requests(f"{nodes.get_url()}/{data.database}") as url:
        for call in calls:
            with pytest.raises(KMeansError, match=r"balancer.*one of the servers, or .*Replicated") as raised:
                call(connect(url))
            assert not isinstance(raised.value, UnavailableError)
    for node in data.nodes:
        assert node.query_column("SHOW TABLES") == ["data"]
        assert not node.query_column(f"SHOW DATABASES LIKE '{data.database}_new'")


@each_client
def test_one_server_works_and_one_that_joins_later_is_given_no_write(nodes, data, connect):
    balancer = Balancer(nodes.http_ports[:1])
    with balancer.serve_requests(nodes.get_url()) as url:
        client = connect(url)
        assert fit(client, data.build_spec(["x0"], k=2, id_column="id")).sizes == [2, 2]
        tables = Tables(Connection(client), data.database)
        tables.create_marker("first")
        balancer.ports = nodes.http_ports[1:]
        with pytest.raises(KMeansError, match="balancer"):
            tables.create_marker("second")
    assert data.nodes[1].query_column("SHOW TABLES") == ["data"]


def test_a_restart_of_the_one_server_is_no_balancer(start_nodes):
    with start_nodes(count=1) as nodes, Cluster.from_nodes(nodes).open_workspace() as workspace:
        workspace.fit_model(workspace.create_points_table([0, 1, 10, 11]), k=2)
        registry = Registry(workspace.client)
        registry.load("model")
        nodes.kill_node(0)
        nodes.start_node(0)
        assert registry.load("model").version == 1


@pytest.mark.parametrize("sticky", [False, True], ids=["by request", "by connection"])
def test_servers_that_each_have_the_stored_tables_are_refused_before_a_version_is_published(nodes, data, sticky):
    spec = data.build_spec(["x0"], k=2)
    for client in data.clients:
        fit(client, spec)
    balancer = Balancer(nodes.http_ports, sticky)
    with balancer.serve_requests(nodes.get_url()) as url, pytest.raises(KMeansError, match="balancer"):
        fit(create_server_client(url), spec)
    assert [Registry(client).load("model").version for client in data.clients] == [1, 1]


def test_ordinary_requests_count_as_probes(nodes, data):
    statements = []
    balancer = Balancer(nodes.http_ports[:1])
    with balancer.serve_requests(f"{nodes.get_url()}/{data.database}") as url:
        db = Connection(create_server_client(url))
        balancer.truncation = statements.append
        Tables(db, "default")
        assert db.get_database(None).name == data.database
        for _ in range(12):
            db.query_row("SELECT 1")
        db.check_one_server()
    assert len(statements) == 1 + 12


def test_looking_up_an_unreplicated_database_does_not_pin_a_replicated_one(nodes, data):
    with Replicas(nodes, data.database, "Replicated").serve_requests(nodes.get_url()) as url:
        db = Connection(create_server_client(url))
        Tables(db, data.database)
        assert db.get_database("system").name == "system"
        ports = {db.query_row("SELECT tcpPort() AS port")["port"] for _ in range(20)}
    assert ports == set(nodes.tcp_ports)


def test_a_replicated_database_with_several_shards_is_refused(nodes):
    database = f"test_{uuid.uuid4().hex[:8]}"
    nodes.create_client().command(f"CREATE DATABASE {database}")
    balancer = Replicas(nodes, database, "Replicated", macros=[{"shard": "1"}, {"shard": "2"}])
    balancer.ports = nodes.http_ports[:1]
    with balancer.serve_requests(nodes.get_url()) as url, pytest.raises(KMeansError, match="has 2 shards"):
        Tables(Connection(create_server_client(url)), database)
