"""Replicated databases whose replicas stop, are removed, or span several shards. They run on the simulator."""

import uuid
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest

from airflow_kmeans import KMeansError, Registry, Window, fit, predict
from airflow_kmeans.clickhouse.server import create_server_client
from tests.support.replicas import Replicas, ReplicatedWorkspace

ROW_COUNT = 12
COLUMNS = "id UInt8, x Float64, time DateTime('UTC')"
ROWS = f"SELECT number AS id, id % 3 * 10, toDateTime('2024-01-01', 'UTC') + id * 21600 FROM numbers({ROW_COUNT})"
TWO_SHARD_MACROS = [{"cluster": "main", "shard": shard, "replica": replica} for shard in "12" for replica in "ab"]


@pytest.fixture(scope="module")
def two_nodes(shared_nodes):
    return shared_nodes.take_first(2)


@pytest.fixture(scope="module")
def four_nodes(start_nodes):
    """Two shards of two replicas, with the rows in the Distributed table `default.events`."""
    nodes = start_nodes(count=4)
    shards = "".join(
        f"<shard>{''.join(f'<replica><host>127.0.0.1</host><port>{port}</port></replica>' for port in ports)}</shard>"
        for ports in (nodes.tcp_ports[:2], nodes.tcp_ports[2:])
    )
    cluster_xml = f"<clickhouse><remote_servers><main>{shards}</main></remote_servers></clickhouse>"
    nodes.add_config_file("config.d/main.xml", cluster_xml)
    with nodes:
        for index in range(4):
            client = nodes.create_client(index)
            client.command(f"CREATE TABLE events_local ({COLUMNS}) ORDER BY id")
            client.command(f"INSERT INTO events_local {ROWS} WHERE id % 2 = {index // 2}")
            client.command("CREATE TABLE events AS events_local ENGINE = Distributed(main, default, events_local)")
        yield nodes


@contextmanager
def open_replicated_database(nodes, **options):
    database = f"test_{uuid.uuid4().hex[:8]}"
    for index in range(len(nodes.http_ports)):
        nodes.create_client(index).command(f"CREATE DATABASE {database}")
    replicas = Replicas(nodes, database, "Replicated", **options)
    with replicas.serve_requests(nodes.get_url()) as url:
        yield replicas, ReplicatedWorkspace(f"{url}/{database}")


def fit_model(workspace, **settings):
    spec = workspace.build_spec(["x"], k=3, scaling="none", id_column="id", **settings)
    return fit(create_server_client(workspace.url), spec)


def predict_day(workspace, model, day):
    period = {"since": datetime(2024, 1, day, tzinfo=UTC), "until": datetime(2024, 1, day + 1, tzinfo=UTC)}
    return predict(create_server_client(workspace.url), model, into="days", window=Window(column="time"), **period).rows


def get_expected_labels(model):
    cluster_by_value = dict(zip(model.centroids[:, 0].tolist(), model.cluster_ids, strict=True))
    return [(row_id, cluster_by_value[row_id % 3 * 10]) for row_id in range(ROW_COUNT)]


def test_versions_are_found_after_one_of_two_replicas_is_removed_and_after_it_is_replaced(two_nodes):
    with open_replicated_database(two_nodes) as (replicas, workspace):
        workspace.create_replicated_table("data", COLUMNS)
        workspace.insert_rows("data", ROWS)
        fit_model(workspace)
        other_model = fit_model(workspace, name="other")

        replicas.remove_replica(two_nodes.http_ports[1])
        assert fit_model(workspace).version == 2
        assert Registry(workspace.client).load("model").version == 2
        read_only_client = create_server_client(workspace.url.replace("//kmeans:", "//reader:"))
        assert Registry(read_only_client).load("model").version == 2
        labels = workspace.query_rows("SELECT id, cluster FROM kmeans_current_labels_other ORDER BY id")
        assert labels == get_expected_labels(other_model)

        replicas.synchronize_replica(two_nodes.http_ports[1])
        replicas.start_replica(two_nodes.http_ports[1])
        assert Registry(workspace.client).load("model").version == 2
        assert fit_model(workspace).version == 3


def test_two_shards_of_two_replicas_work_behind_a_balancer_while_one_replica_is_down(four_nodes):
    options = {"macros": TWO_SHARD_MACROS, "shard_name": "{cluster}"}
    with open_replicated_database(four_nodes, **options) as (replicas, workspace):
        model = fit_model(workspace, source="default.events")
        expected_labels = get_expected_labels(model)
        for index in range(4):
            query = f"SELECT id, cluster FROM {workspace.database}.kmeans_labels_model ORDER BY id"
            assert four_nodes.create_client(index).query(query).result_rows == expected_labels
        assert predict_day(workspace, model, 1) == 4

        stopped_port = four_nodes.http_ports[0]
        replicas.stop_replica(stopped_port)
        model = fit_model(workspace, source="default.events")
        assert (
            workspace.query_rows("SELECT id, cluster FROM kmeans_current_labels_model ORDER BY id") == expected_labels
        )
        assert [predict_day(workspace, model, day) for day in (2, 1)] == [4, 4]
        fit_model(workspace, source="default.events")
        assert Registry(workspace.client).prune("model", keep=1) == [1]

        # The replica returns without day 2, and the balancer prefers it.
        replicas.start_replica(stopped_port)
        replicas.preferred_port = stopped_port
        assert Registry(workspace.client).load("model").version == 3
        assert predict_day(workspace, model, 3) == 4
        assert workspace.query_rows("SELECT id, kmeans_cluster FROM days ORDER BY id") == expected_labels

        for port in four_nodes.http_ports[2:]:
            replicas.stop_replica(port)
        with pytest.raises(KMeansError, match="needs a majority"):
            fit_model(workspace, source="default.events")


@pytest.mark.parametrize(
    ("shard_name", "message"), [("{shard}", r"has 2 shards.*\{cluster\}"), ("all", "macro has split")]
)
def test_a_database_whose_tables_would_be_split_by_shard_stores_nothing(four_nodes, shard_name, message):
    with open_replicated_database(four_nodes, macros=TWO_SHARD_MACROS, shard_name=shard_name) as (_, workspace):
        with pytest.raises(KMeansError, match=message):
            fit_model(workspace, source="default.events")
        assert not workspace.query_column(
            "SELECT name FROM system.tables WHERE database = currentDatabase() AND total_rows"
        )
