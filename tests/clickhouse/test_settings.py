"""Settings that a user's profile, or a release's defaults, may have changed."""

from contextlib import closing

import clickhouse_connect
import pytest

from airflow_kmeans import Feature, Refresh, Registry, fit, predict
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.failures import PermanentQueryError
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.registry.schema import PUBLISHED
from airflow_kmeans.registry.store import Store
from tests.support.cluster import Cluster
from tests.support.tables import assert_same_model

UNUSUAL_SETTINGS = {
    "additional_result_filter": "0",
    "apply_deleted_mask": 0,
    "asterisk_include_virtual_columns": 1,
    "cast_keep_nullable": 1,
    "data_type_default_nullable": 1,
    "describe_compact_output": 1,
    "describe_include_subcolumns": 1,
    "describe_include_virtual_columns": 1,
    "enable_positional_arguments": 0,
    "extremes": 1,
    "group_by_use_nulls": 1,
    "input_format_arrow_allow_missing_columns": 0,
    "input_format_defaults_for_omitted_fields": 0,
    "insert_null_as_default": 0,
    "join_use_nulls": 1,
    "sql_compatible_division_for_integers": 1,
    "transform_null_in": 1,
}


@pytest.fixture
def client_with(workspace, embedded_directory):
    """A second client of the same embedded ClickHouse, with settings of its own."""
    with closing(clickhouse_connect.get_client(interface="chdb", path=str(embedded_directory))) as client:

        def apply_settings(**settings):
            for name in settings.keys() & client.server_settings.keys():
                client.set_client_setting(name, settings[name])
            return client

        yield apply_settings


def test_odd_settings_change_neither_the_models_nor_the_labels(workspace, client_with):
    workspace.execute_statements(
        "CREATE TABLE data ENGINE = MergeTree ORDER BY id AS SELECT number AS id, "
        "nullIf(id % 3 * 10 + id % 7, 1) AS x, toLowCardinality(['a', 'b', 'c'][id % 3 + 1]) AS kind, "
        "toDateTime('2024-01-01', 'UTC') + id * 1777 AS time FROM numbers(300)",
        "DELETE FROM data WHERE id >= 280",
    )
    features, always = ["x", "kind", Feature(column="time", cycle="week")], Refresh(publish="always")

    def fit_two_versions(client, name):
        for k in (3, 4):
            model = fit(client, workspace.build_spec(features, name=name, k=k, id_column="id", refresh=always))
        predict(client, model, into=f"{workspace.database}.{name}")
        columns = {
            name: "kmeans_cluster",
            f"kmeans_current_rows_{name}": "kmeans_cluster",
            f"kmeans_current_labels_{name}": "cluster",
        }
        queries = [f"SELECT id, {column} FROM {table} ORDER BY id" for table, column in columns.items()]
        return model, list(map(workspace.query_rows, queries))

    (odd, odd_labels), (plain, labels) = (
        fit_two_versions(client_with(**UNUSUAL_SETTINGS), "odd"),
        fit_two_versions(workspace.client, "plain"),
    )
    assert_same_model(odd, plain)
    assert odd_labels == labels
    assert Registry(workspace.client).load("odd").drift.flows == plain.drift.flows


def test_a_limit_fails_a_query_and_never_cuts_its_result_short(client_with):
    db = Connection(client_with(max_rows_in_distinct=5, distinct_overflow_mode="break", max_block_size=3))
    with pytest.raises(PermanentQueryError, match="a limit in this ClickHouse user's profile"):
        db.query_rows("SELECT DISTINCT number % 50 AS n FROM numbers(100)")


def test_a_table_is_dropped_whatever_the_limit_on_its_size(workspace, client_with):
    tables = Tables(Connection(client_with(max_table_size_to_drop=1)), workspace.database)
    tables.create("large", {"n": "UInt8"})
    workspace.execute_statements("INSERT INTO large SELECT 1")
    tables.drop("large")
    assert not workspace.query_column("SHOW TABLES")


def test_a_profile_that_locks_the_limit_on_drops_and_forces_parallel_replicas_works(start_nodes):
    nodes = start_nodes(count=1)
    nodes.add_config_file(
        "users.d/cloud.xml",
        "<clickhouse><profiles><default><enable_parallel_replicas>2</enable_parallel_replicas>"
        "<cluster_for_parallel_replicas>replicated</cluster_for_parallel_replicas>"
        "<parallel_replicas_for_non_replicated_merge_tree>1</parallel_replicas_for_non_replicated_merge_tree>"
        "<max_table_size_to_drop>1000000000</max_table_size_to_drop>"
        "<constraints><max_table_size_to_drop><const/></max_table_size_to_drop></constraints>"
        "</default></profiles></clickhouse>",
    )
    with nodes, Cluster.from_nodes(nodes).open_workspace() as data:
        assert data.fit_model(data.create_points_table([0, 1, 10, 11]), k=2, id_column="id").sizes == [2, 2]
        assert not data.list_scratch_tables()


def test_a_row_that_was_written_before_is_written_again_where_the_server_deduplicates(workspace):
    store = Store(Connection(workspace.client))
    store.create()
    workspace.execute_statements(
        "ALTER TABLE kmeans_published MODIFY SETTING non_replicated_deduplication_window = 100"
    )
    for version in (1, 2, 1):
        store.write(PUBLISHED, {"name": "model", "version": version})
    assert store.read(PUBLISHED, "version") == [{"version": 1}]


def test_it_is_no_error_that_there_is_no_query_to_cancel(client, caplog):
    db = Connection(client)
    db.embedded = False  # the embedded engine is the only one of the latest release that the tests have
    db.try_to_cancel()
    assert not caplog.messages
