"""The load that a run puts on the servers, from their query logs."""

import json

import clickhouse_connect
import numpy as np
import pytest

from airflow_kmeans import Execution, KMeansError, fit
from tests.support.tables import assert_same_model, generate_blobs

POINTS, _ = generate_blobs(900, [[0, 0], [4, 1], [1, 5]])


@pytest.mark.parametrize("connected", [False, True])
def test_each_shard_reads_its_own_rows_and_sends_back_only_sums_and_the_sample(sharded, connected):
    sizes = [100_000, 500_000, 900_000]
    for node, size in zip(sharded.nodes, sizes, strict=True):
        node.execute_statements(
            f"CREATE TABLE data_local ORDER BY () AS SELECT number + {10 * size} AS id, "
            f"number % 3 * 5 + sin(number + {size}) AS x, cos(number * {size}) AS y FROM numbers({size})"
        )
    sharded.create_distributed_table()
    model = sharded.fit_model(["x", "y"], k=3, connected=connected, id_column="id" if connected else None)

    assert model.rows == sum(sizes)
    columns = "query LIKE '%L2SquaredDistance%GROUP BY%', read_rows, result_rows, ProfileEvents['NetworkSendBytes']"
    # The check for repeated ids sends every id, and so does the first entry of the label history.
    condition = "NOT is_initial_query AND query NOT LIKE '%HAVING%count() > 1%'"
    condition += " AND query NOT LIKE 'SELECT%`id`%`cluster`%FROM%kmeans_shard_labels%'"
    for size, queries in list(zip(sizes, sharded.read_query_log(columns, condition), strict=True))[1:]:
        scans = [query for query in queries if query[0] and query[1] >= size]
        assert {read_rows for _, read_rows, _, _ in scans} == {size}
        assert max(result_rows for _, _, result_rows, _ in scans) < 6000  # a histogram of distances for each cluster
        *other_bytes, sample_bytes = sorted(sent_bytes for *_, sent_bytes in queries)
        assert 0 < sum(other_bytes) < 1_000_000
        # The sample has at most 250,000 rows of under 80 bytes, however large the table is.
        assert sample_bytes < 250_000 * 80 * size / sum(sizes)
    changes = sharded.read_query_log("query_kind", "query_kind != 'Select'")[1:]
    assert all(changes) if connected else not any(changes)
    if connected:
        assert [
            node.query_column("SELECT count() FROM kmeans_shard_labels_model")[0] for node in sharded.nodes
        ] == sizes


def test_limits_and_tags_reach_every_query_that_reads_the_rows(sharded):
    limits = {"max_threads": 1, "max_memory_usage": 2**30, "max_execution_time": 900}
    model = sharded.fit_model(
        sharded.create_sharded_points(POINTS), k=3, id_column="id", connected=True, execution=Execution(**limits)
    )
    columns = f"log_comment, {', '.join(f'Settings[{name!r}]' for name in limits)}"
    for queries in sharded.read_query_log(columns, "read_rows >= 300 AND query LIKE '%input_0%'"):
        assert {tuple(map(int, values)) for _, *values in queries} == {tuple(limits.values())}
        tags = [json.loads(comment) for comment, *_ in queries]
        assert {(tag["model"], tag["kmeans_run"]) for tag in tags} == {("model", model.run_id)}


def test_a_query_over_its_time_limit_names_the_setting(sharded):
    features = sharded.create_sharded_points(POINTS)
    delay_condition = sharded.build_delay_condition()
    sharded.set_delay(10_000)
    with pytest.raises(KMeansError, match="Raise max_execution_time"):
        sharded.fit_model(features, k=3, where=delay_condition, execution=Execution(max_execution_time=1))


def test_a_clients_session_row_limit_and_unusual_settings_change_nothing(cluster, sharded):
    features = sharded.create_sharded_points(POINTS)
    unusual = {"limit": 2, "offset": 1, "distributed_group_by_no_merge": 1, "prefer_localhost_replica": 0}
    unusual |= {"async_insert": 1, "wait_for_async_insert": 0}
    clients = [clickhouse_connect.get_client(dsn=url, query_limit=2) for url in cluster.urls]
    for client in clients:
        client.command(f"SET {', '.join(f'{name} = {value}' for name, value in unusual.items())}")
    model = fit(clients[0], sharded.build_spec(features, k=3, id_column="id", name="unusual"), shards=clients)

    assert_same_model(model, sharded.fit_model(features, k=3))
    assert sharded.query_column(
        "SELECT cluster FROM kmeans_current_labels_unusual ORDER BY id"
    ) == sharded.predict_clusters(model)


@pytest.mark.parametrize(("source", "k"), [("data_local", 1024), ("data", 200)], ids=["one server", "shards"])
def test_many_centroids_of_768_dimensions_fit_within_a_servers_default_limits(sharded, source, k):
    points = np.random.default_rng(0).standard_normal((1200, 768)).astype("f4")
    features = sharded.create_sharded_points(points, np.zeros(1200) if source == "data_local" else None, packed=True)
    settings = {"k": k, "init": "random", "n_init": 1, "max_iterations": 2, "id_column": "id"}
    model = sharded.fit_model(features, execution=Execution(read="in_place"), source=source, **settings)

    points, centroids = points.astype("f8"), model.centroids
    squares = (points**2).sum(1)[:, None] - 2 * points @ centroids.T + (centroids**2).sum(1)
    assert model.sse == pytest.approx(squares.min(axis=1).sum(), rel=1e-9)
    assert sharded.query_column("SELECT cluster FROM kmeans_current_labels_model ORDER BY id") == list(
        squares.argmin(1)
    )
