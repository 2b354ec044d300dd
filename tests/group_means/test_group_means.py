import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from clickhouse_connect.driver.exceptions import DatabaseError

from airflow_kmeans import KMeansError, remove_group_means, track_group_means
from tests.support.nodes import PASSWORD
from tests.support.scheduler import wait_for
from tests.support.tables import Workspace

COLUMNS = "customer UInt32, v Array(Float32)"


def build_insert(table, start, count):
    return f"INSERT INTO {table} SELECT number % 7, [toFloat64(number), sin(number)] FROM numbers({start}, {count})"


with_and_without_incremental = pytest.mark.parametrize("incremental", [False, True])


def track_means(workspace, **settings):
    defaults = {"source": "data", "group_by": "customer", "features": "v", "incremental": True}
    return track_group_means(workspace.client, "m", **defaults | settings)


def assert_equal_to_group_by(workspace):
    means = workspace.query_rows("SELECT customer, kmeans_rows, v FROM kmeans_means_m ORDER BY 1")
    direct = workspace.query_rows("SELECT customer, count(), avgForEach(v) FROM data GROUP BY 1 ORDER BY 1")
    assert [row[:2] for row in means] == [row[:2] for row in direct] != []
    np.testing.assert_allclose([row[2] for row in means], [row[2] for row in direct], rtol=1e-9, atol=1e-9)


@contextmanager
def run_concurrent_inserts(cluster, table):
    """Another client inserts without a pause, from before the block until after it. A failed insert fails the test."""
    done = threading.Event()
    batches = []

    def insert_batches():
        client = cluster.create_client()
        for batch in itertools.takewhile(lambda _: not done.is_set(), itertools.count(1)):
            client.command(build_insert(table, 1000 * batch, 50))
            batches.append(batch)

    def wait_for_next_batch():
        before = len(batches)
        wait_for(lambda: writer.done() or len(batches) > before + 1, "an insert", interval=0.01)

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(insert_batches)
        try:
            wait_for_next_batch()
            yield
            wait_for_next_batch()
        finally:
            done.set()
    writer.result()


def test_old_and_new_rows_count_once_however_often_it_runs(workspace):
    workspace.create_table(COLUMNS, "")
    workspace.execute_statements(build_insert("data", 0, 100))
    assert track_means(workspace) == f"{workspace.database}.kmeans_means_m"
    workspace.execute_statements(build_insert("data", 100, 50))
    assert_equal_to_group_by(workspace)
    track_means(workspace)
    workspace.execute_statements("OPTIMIZE TABLE kmeans_sums_m FINAL")
    assert_equal_to_group_by(workspace)


def test_a_later_run_applies_deleted_and_updated_rows(workspace):
    workspace.create_table(COLUMNS, "")
    workspace.execute_statements(build_insert("data", 0, 100))
    track_means(workspace)
    workspace.execute_statements(
        "DELETE FROM data WHERE customer = 3",
        "ALTER TABLE data UPDATE v = [1, 2] WHERE customer = 4 SETTINGS mutations_sync = 1",
    )
    track_means(workspace)
    assert_equal_to_group_by(workspace)


@with_and_without_incremental
def test_ragged_and_missing_vectors_are_left_out_and_break_no_insert(workspace, incremental):
    invalid_rows = "('a', [], 1), ('a', [1, 2, 3], 1), ('a', [NULL, 1], 1), "
    invalid_rows += "('a', [inf, 1], 1), ('a', [1, 1], NULL), ('c', [nan, 0], 1)"
    rows = f"('a', [1, 2], 10), ('a', [3, 4], 20), (NULL, [5, 6], 30), {invalid_rows}"
    workspace.create_table(
        "`a``b` LowCardinality(Nullable(String)), v Array(Nullable(Float64)), rows Nullable(Decimal(9, 2))", rows
    )
    track_means(workspace, group_by="a`b", features=["v", "rows"], incremental=incremental)
    workspace.execute_statements(f"INSERT INTO data VALUES {rows}", "INSERT INTO data VALUES ('d', [7], 1)")
    assert workspace.query_rows("SELECT * FROM kmeans_means_m ORDER BY 1") == [
        ("a", [2, 3], 15, 4),
        (None, [5, 6], 30, 2),
    ]
    assert workspace.query_column("SELECT count() FROM data") == [19]


def test_the_means_can_be_clustered(workspace):
    workspace.create_table("customer UInt8, x Float64", "(1, 0), (1, 2), (2, 3), (3, 50), (3, 52)")
    model = workspace.fit_model(
        ["x"], source=track_means(workspace, features="x", incremental=False), k=2, id_column="customer"
    )
    np.testing.assert_allclose(model.centroids, [[2], [51]])


def test_invalid_arguments_are_refused_before_any_table_is_created(workspace):
    workspace.create_table(f"{COLUMNS}, note String", "")
    workspace.create_table(COLUMNS, "(1, [1])", name="replacing", engine="ReplacingMergeTree ORDER BY customer")
    for settings, message in [
        ({}, "Pass length"),
        ({"features": "note"}, "numbers or arrays of numbers"),
        ({"features": "customer"}, "no column given twice"),
        ({"source": "replacing"}, "is a ReplacingMergeTree"),
    ]:
        with pytest.raises(KMeansError, match=message):
            track_means(workspace, **settings)
    assert workspace.query_column("SHOW TABLES") == ["data", "replacing"]
    track_means(workspace, length=2)
    with pytest.raises(KMeansError, match="other settings"):
        track_means(workspace, length=3)
    with pytest.raises(KMeansError, match=r"no group means 'other'\. It has m"):
        remove_group_means(workspace.client, "other")


def test_starting_and_removing_during_inserts_loses_doubles_and_breaks_none(sharded, cluster):
    sharded.create_table(COLUMNS, "")
    for _ in range(2):
        with run_concurrent_inserts(cluster, f"{sharded.database}.data"):
            track_means(sharded)
        assert_equal_to_group_by(sharded)
        with run_concurrent_inserts(cluster, f"{sharded.database}.data"):
            remove_group_means(sharded.client, "m")
        assert not sharded.query_column("SHOW TABLES LIKE 'kmeans\\_%\\_m'")


def test_a_slow_insert_that_began_earlier_is_counted_by_two_runs_once(sharded, cluster):
    sharded.create_table(COLUMNS, "(1, [1, 2])")
    track_means(sharded, features=["v"], group_by=["customer"])
    remove_group_means(sharded.client, "m")
    slow_insert = build_insert(f"{sharded.database}.data", 0, 10) + " WHERE NOT sleepEachRow(0.15)"
    settings = {
        "source": f"{sharded.database}.data",
        "group_by": "customer",
        "features": "v",
        "database": sharded.database,
        "incremental": True,
    }
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(cluster.create_client().command, slow_insert)
        wait_for(
            lambda: writer.done() or sharded.query_rows("SELECT 1 FROM system.processes WHERE query_kind = 'Insert'"),
            "the insert",
            interval=0.01,
        )
        runs = [pool.submit(track_group_means, cluster.create_client(), "m", **settings) for _ in range(2)]
    for future in [writer, *runs]:
        future.result()
    assert_equal_to_group_by(sharded)


def test_each_shard_sums_its_own_rows(sharded):
    for index, node in enumerate(sharded.nodes):
        node.create_table(COLUMNS, "", name="data_local")
        node.execute_statements(build_insert("data_local", 100 * index, 20))
    sharded.create_distributed_table()
    with pytest.raises(KMeansError, match="connection for each shard"):
        track_means(sharded)
    track_means(sharded, incremental=False)
    assert_equal_to_group_by(sharded)
    track_means(sharded, shards=sharded.clients)
    sharded.nodes[-1].execute_statements(build_insert("data_local", 900, 20))
    assert_equal_to_group_by(sharded)

    remove_group_means(sharded.client, "m", shards=sharded.clients)
    assert [node.query_column("SHOW TABLES") for node in sharded.nodes[1:]] == [["data_local"]] * (
        len(sharded.nodes) - 1
    )


def test_by_default_superseded_rows_are_excluded_and_no_materialized_view_is_created(workspace):
    workspace.create_table("customer UInt8, id UInt8, v Float64", "", engine="ReplacingMergeTree ORDER BY id")
    view = track_group_means(workspace.client, "m", source="data", group_by="customer", features="v")
    workspace.execute_statements(
        "SYSTEM STOP MERGES data", *(f"INSERT INTO data VALUES (1, 1, {v}), (1, 2, 11)" for v in (5, 10))
    )
    assert workspace.query_rows(f"SELECT * FROM {view}") == [(1, 10.5, 2)]
    assert not workspace.query_column(
        "SELECT name FROM system.tables WHERE engine = 'MaterializedView' AND name LIKE '%_m'"
    )


@with_and_without_incremental
def test_a_deleted_huge_value_leaves_no_trace(workspace, incremental):
    workspace.create_table("customer UInt8, v Float64", "(1, 10), (1, 11), (1, 1e20)")
    view = track_means(workspace, incremental=incremental)
    workspace.execute_statements("DELETE FROM data WHERE v > 100")
    if incremental:
        track_means(workspace)
    assert workspace.query_rows(f"SELECT * FROM {view}") == [(1, 10.5, 2)]


@with_and_without_incremental
def test_the_means_follow_widened_and_nullable_columns(workspace, incremental):
    workspace.create_table(
        "customer UInt8, kind Enum('a'), v Array(UInt8), x UInt8 MATERIALIZED ifNull(v[1], 0)", "(1, 'a', [1])"
    )
    settings = {"group_by": ["customer", "kind"], "features": ["v", "x"], "incremental": incremental}
    view = track_means(workspace, **settings)
    wider_types = {
        "customer": "Nullable(UInt32)",
        "kind": "Enum('a', 'b')",
        "v": "Array(Nullable(Int32))",
        "x": "Float64",
    }
    workspace.execute_statements(
        *(f"ALTER TABLE data MODIFY COLUMN {column} {type_name}" for column, type_name in wider_types.items())
    )
    workspace.execute_statements("INSERT INTO data VALUES (257, 'b', [1000]), (NULL, 'a', [-1]), (1, 'a', [NULL])")
    for _ in range(2):
        expected = [(1, "a", [1], 1, 1), (257, "b", [1000], 1000, 1), (None, "a", [-1], -1, 1)]
        assert workspace.query_rows(f"SELECT * FROM {view} ORDER BY 1") == expected
        track_means(workspace, **settings)


@with_and_without_incremental
@pytest.mark.parametrize(
    ("change", "repair"),
    [("RENAME COLUMN v TO w", "RENAME COLUMN w TO v"), ("MODIFY COLUMN customer Int64", "COMMENT COLUMN v ''")],
)
def test_a_change_that_it_cannot_follow_fails_the_view_and_no_insert(workspace, incremental, change, repair):
    workspace.create_table(COLUMNS, "(1, [1])")
    view = track_means(workspace, incremental=incremental)
    workspace.execute_statements(f"ALTER TABLE data {change}", "INSERT INTO data VALUES (-1, [2])")
    with pytest.raises(DatabaseError, match=r"Call track_group_means again|Unknown .* `v`"):
        workspace.query_rows(f"SELECT * FROM {view}")
    workspace.execute_statements(f"ALTER TABLE data {repair}")
    track_means(workspace, incremental=incremental)
    assert_equal_to_group_by(workspace)


@pytest.mark.parametrize("next_action", ["plain", "incremental", "removed"])
def test_means_of_format_1_work_until_they_are_tracked_again_or_removed(workspace, next_action):
    workspace.create_table(COLUMNS, "")
    script = (Path(__file__).parent / "format_1.sql").read_text().replace("test_db", workspace.database)
    workspace.execute_statements(*script.strip().split(";\n"), build_insert("data", 0, 100))
    assert_equal_to_group_by(workspace)
    if next_action == "removed":
        remove_group_means(workspace.client, "m")
    else:
        track_means(workspace, incremental=next_action == "incremental")
        workspace.execute_statements(build_insert("data", 100, 50))
        assert_equal_to_group_by(workspace)
    expected_objects = {"plain": ["means"], "incremental": ["feed", "means", "sums"], "removed": []}[next_action]
    assert workspace.query_column("SHOW TABLES LIKE 'kmeans%\\_m'") == [
        f"kmeans_{suffix}_m" for suffix in expected_objects
    ]


def test_writers_need_no_further_grant_and_row_policies_hold(start_nodes):
    grants = {"writer": "INSERT ON db.data", "analyst": "SELECT ON db.*"}
    policy = "<databases><db><data><filter>v[1] = 1</filter></data></db></databases>"
    policies = {"analyst": policy}
    users = "".join(
        f"<{user}><password>{PASSWORD}</password><networks><ip>127.0.0.1</ip></networks><profile>default</profile>"
        f"<grants><query>GRANT {grant}</query></grants>{policies.get(user, '')}</{user}>"
        for user, grant in grants.items()
    )
    nodes = start_nodes(count=1)
    nodes.add_config_file("users.d/more.xml", f"<clickhouse><users>{users}</users></clickhouse>")
    with nodes:
        workspace = Workspace(nodes.create_client(), "db")
        workspace.execute_statements("CREATE DATABASE db")
        workspace.client.database = "db"
        workspace.create_table(COLUMNS, "(1, [1])")
        for incremental in (True, False):
            view = track_means(workspace, incremental=incremental)
            nodes.create_client(0, "writer").command(
                "INSERT INTO db.data SETTINGS async_insert = 0 VALUES (1, [7]), (2, [9])"
            )
            assert_equal_to_group_by(workspace)
        assert nodes.create_client(0, "analyst").query(f"SELECT * FROM {view}").result_rows == [(1, [1], 1)]
