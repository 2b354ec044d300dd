"""The views that follow the published version."""

import itertools
import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from airflow_kmeans import Query, Registry
from airflow_kmeans.clickhouse.server import create_server_client
from airflow_kmeans.errors import UnavailableError
from tests.registry.faults import failing_at
from tests.registry.killed_publisher import publish_until_killed
from tests.support.scheduler import wait_for
from tests.support.tables import Workspace, generate_blobs

ROWS = 300
VIEWS = {
    "labels": "SELECT version, cluster FROM {}.kmeans_current_labels_model ORDER BY id",
    "rows": "SELECT kmeans_version, kmeans_cluster FROM {}.kmeans_current_rows_model ORDER BY id",
}


@pytest.fixture
def two_versions(sharded):
    """What a reader of a whole version sees, by version. They differ in K and features, over a Distributed table."""
    features = sharded.create_sharded_points(generate_blobs(ROWS, [(0, 0), (20, 0), (0, 20)])[0])
    models = [
        sharded.fit_model(selected_features, k=k, id_column="id", connected=True)
        for selected_features, k in [(features, 3), (["x0"], 2)]
    ]
    return {
        model.version: [(model.version, cluster) for cluster in sharded.predict_clusters(model)] for model in models
    }


def query_visible_version(reader, view, expected_rows):
    rows = reader.query_rows(VIEWS[view].format(reader.database))
    assert rows in expected_rows.values()
    return rows[0][0]


def test_a_reader_polling_during_publishes_only_sees_whole_versions(sharded, cluster, two_versions):
    done, observed_versions = threading.Event(), {view: [] for view in VIEWS}

    def poll(view):
        reader = Workspace(cluster.create_client(), sharded.database)
        while not done.is_set():
            observed_versions[view].append(query_visible_version(reader, view, two_versions))

    with ThreadPoolExecutor() as pool:
        pollers = [pool.submit(poll, view) for view in VIEWS]
        try:
            for version in [1, 2] * 3:
                Registry(sharded.client).publish("model", version)
                wait_for(
                    lambda version=version: (
                        any(poller.done() for poller in pollers)
                        or all(versions[-1:] == [version] for versions in observed_versions.values())
                    ),
                    "the readers",
                    interval=0.01,
                )
        finally:
            done.set()
    for poller in pollers:
        poller.result()
    assert all(len(list(itertools.groupby(versions))) >= 6 for versions in observed_versions.values())


def test_a_publish_killed_at_each_step_leaves_one_whole_version_and_can_be_repeated(sharded, cluster, two_versions):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([publish_until_killed.__module__])
    registry, versions_after_kill = Registry(sharded.client), []
    for fatal_write in itertools.count(1):
        process = processes.Process(
            target=publish_until_killed, args=(cluster.urls[0], sharded.database, 1, fatal_write)
        )
        process.start()
        process.join()
        published = registry.load("model").version
        assert [query_visible_version(sharded, view, two_versions) for view in VIEWS] == [published, published]
        if process.exitcode != -signal.SIGKILL:
            break
        versions_after_kill.append(published)
        for lease in sharded.query_column("SHOW TABLES LIKE 'kmeans_lease_%'"):  # rather than wait for it to expire
            sharded.execute_statements(f"DROP TABLE {lease}")
        registry.publish("model", 1)
        assert [query_visible_version(sharded, view, two_versions) for view in VIEWS] == [1, 1]
        registry.publish("model", 2)
    assert (process.exitcode, published, set(versions_after_kill)) == (0, 1, {1, 2})


def test_a_read_only_user_can_read_the_views(start_nodes):
    with start_nodes(count=1) as nodes:
        writer, reader = (
            Workspace(create_server_client(nodes.get_url(0, user)), "default") for user in ("kmeans", "reader")
        )
        writer.fit_model(writer.create_points_table([0, 1, 10]), k=2, id_column="id")
        for query in VIEWS.values():
            assert reader.query_rows(query.format("default")) == [(1, 0), (1, 0), (1, 1)]


def test_the_view_labels_new_rows_and_leaves_out_superseded_and_filtered_ones(workspace):
    columns = "key UInt8, cluster Nullable(Float64), twice UInt8 MATERIALIZED key * 2"
    workspace.create_table(
        columns, "(1, 0), (2, 1), (3, 10), (4, 11), (9, 500)", engine="ReplacingMergeTree ORDER BY key"
    )
    workspace.fit_model(["cluster"], k=2, where="key != 9 -- a test row", scaling="none")
    workspace.execute_statements("SYSTEM STOP MERGES data", "INSERT INTO data VALUES (1, 10.5), (5, NULL), (6, -7)")
    view = "SELECT twice, kmeans_cluster, kmeans_distance, kmeans_outlier FROM kmeans_current_rows_model ORDER BY key"
    assert workspace.query_rows(view) == [
        (2, 1, 0, False),
        (4, 0, 0.5, False),
        (6, 1, 0.5, False),
        (8, 1, 0.5, False),
        (10, None, None, None),
        (12, 0, 7.5, True),
    ]


def test_the_views_follow_a_model_to_another_table_and_back(workspace):
    workspace.fit_model(workspace.create_points_table([0, 1, 10]), k=2, id_column="id")
    workspace.create_table("y Float64", "(5), (50)", name="other")
    workspace.fit_model(["y"], k=2, source="other")
    assert workspace.query_rows("SELECT y, kmeans_cluster FROM kmeans_current_rows_model ORDER BY y") == [
        (5, 2),
        (50, 3),
    ]
    assert workspace.query_column("EXISTS kmeans_current_labels_model") == [0]

    Registry(workspace.client).roll_back("model")
    for query in VIEWS.values():
        assert workspace.query_rows(query.format(workspace.database)) == [(1, 0), (1, 0), (1, 1)]


def test_a_source_that_is_gone_blocks_no_publish_and_leaves_no_stale_view(workspace, caplog):
    workspace.fit_model(workspace.create_points_table([0, 1, 10], "gone"), k=2, source="gone")
    workspace.fit_model(workspace.create_points_table([0, 1, 10]), k=2)
    workspace.execute_statements("DROP TABLE gone")
    assert Registry(workspace.client).roll_back("model").version == 1
    assert workspace.query_column("EXISTS kmeans_current_rows_model") == [0]
    assert "There is no view kmeans_current_rows_model" in caplog.text


def test_a_users_table_with_the_views_name_is_left_alone(workspace):
    workspace.create_table("x UInt8", "(7)", name="kmeans_current_rows_model")
    features = workspace.create_points_table(np.arange(4))
    assert all(workspace.fit_model(features, k=2).published for _ in range(2))
    assert workspace.query_column("SELECT x FROM kmeans_current_rows_model") == [7]


@pytest.mark.parametrize(("after", "version"), [(0, 2), (1, 1)], ids=["before the pointer moves", "after"])
def test_a_transient_error_at_the_rows_view_is_raised_and_the_view_goes_on_serving(workspace, after, version):
    features, registry = workspace.create_points_table([0, 1, 10]), Registry(workspace.client)
    for _ in range(2):
        workspace.fit_model(features, k=2)
    rows = VIEWS["rows"].format(workspace.database)
    with failing_at(r"CREATE .* VIEW \S*rows", UnavailableError("Down."), after), pytest.raises(UnavailableError):
        registry.publish("model", 1)
    assert registry.load("model").version == version
    assert workspace.query_rows(rows) == [(version, 0), (version, 0), (version, 1)]
    registry.publish("model", 1)
    assert workspace.query_rows(rows) == [(1, 0), (1, 0), (1, 1)]


def test_names_show_at_once_in_every_view_over_shards(sharded):
    sharded.fit_model(sharded.create_sharded_points([0, 1, 10]), k=2, id_column="id", connected=True)
    for name in ("", "it's far"):
        Registry(sharded.client).name_clusters("model", {1: name})
        for column, view in [("cluster_name", "labels"), ("kmeans_cluster_name", "rows")]:
            assert sharded.query_column(f"SELECT {column} FROM kmeans_current_{view}_model ORDER BY id") == [
                "",
                "",
                name,
            ]


def test_a_rollback_from_another_database_keeps_the_tables_of_a_query(workspace):
    workspace.create_table("id UInt8, x Float64", "(1, 0), (2, 1), (3, 10)")
    for _ in range(2):
        workspace.fit_model(["x"], source=Query(sql="SELECT id, x FROM data"), k=2)
    other = f"{workspace.database}_other"
    workspace.execute_statements(f"CREATE DATABASE {other}")
    workspace.create_table("id UInt8, x Float64", "(9, 0)", f"{other}.data")
    query = f"SELECT id FROM {workspace.database}.kmeans_current_rows_model ORDER BY id"
    workspace.client.database = other
    registry = Registry(workspace.client, workspace.database)
    with failing_at(r"INSERT INTO \S*kmeans_published", UnavailableError("Down.")), pytest.raises(UnavailableError):
        registry.roll_back("model")
    assert workspace.query_column(query) == [1, 2, 3]
    registry.roll_back("model")
    assert workspace.query_column(query) == [1, 2, 3]
    workspace.client.database = workspace.database
    workspace.execute_statements(f"DROP DATABASE {other}")
