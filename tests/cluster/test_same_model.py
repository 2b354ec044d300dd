"""A Distributed table gives the model that one server gives."""

from itertools import cycle

import numpy as np
import pytest

from airflow_kmeans import Execution, Feature, KMeansError, fit
from tests.support import reference
from tests.support.tables import assert_same_model, generate_blobs

CENTRES = [[0, 0], [4, 1], [1, 5], [6, 6]]
POINTS, TRUE_LABELS = generate_blobs(3000, CENTRES, spread=1.3)
IN_PLACE = Execution(read="in_place")
each_connection_mode = pytest.mark.parametrize("connected", [False, True], ids=["initiator only", "shard connections"])


def query_labels(workspace):
    return workspace.query_rows("SELECT id, cluster FROM kmeans_current_labels_model ORDER BY id")


@each_connection_mode
def test_a_search_gives_the_single_server_model_and_labels(sharded, workspace, connected):
    features = sharded.create_sharded_points(POINTS)
    workspace.create_points_table(POINTS)
    settings = {"k": [2, 4, 5], "id_column": "id", "execution": Execution(read="auto" if connected else "in_place")}
    model = sharded.fit_model(features, connected=connected, **settings)

    assert_same_model(model, workspace.fit_model(features, **settings))
    points = reference.standardize_points(POINTS)
    assert model.sse == pytest.approx(reference.compute_sse(points, model.scaled_centroids), rel=1e-9)
    assert query_labels(sharded) == list(enumerate(reference.find_nearest(points, model.scaled_centroids)))
    assert sharded.predict_clusters(model) == workspace.predict_clusters(model)
    assert not sharded.list_scratch_tables()


@each_connection_mode
@pytest.mark.parametrize(
    "shard_of",
    [1 + (np.arange(3000) > 0), TRUE_LABELS % 3],
    ids=["shards of 0, 1 and 2,999 rows", "other clusters on each shard"],
)
def test_the_distribution_of_the_rows_changes_nothing(sharded, workspace, connected, shard_of):
    features = sharded.create_sharded_points(POINTS, shard_of)
    workspace.create_points_table(POINTS)
    model = sharded.fit_model(features, k=4, connected=connected, execution=IN_PLACE)
    assert_same_model(model, workspace.fit_model(features, k=4, execution=IN_PLACE))


MIXED_QUERY = (
    "SELECT number AS id, sin(number) * 3 + number % 3 * 5 AS x, "
    "if(number = 7, 1e6, cos(number * 7) + number % 2) AS y, "
    "if(number % 50 = 0, NULL, number % 11) AS z, toLowCardinality(['a', 'b', 'c', 'd'][1 + number % 7 % 4]) AS kind, "
    "[x, cos(number), 2]::Array(Float32) AS vector, 1 + number % 4 AS w, "
    "toDateTime('2024-01-01', 'UTC') + number * 977 AS at FROM numbers(900)"
)
OPTIONS = {
    "cosine": (["vector"], {"distance": "cosine", "weight": "w"}),
    "manhattan": (["x", "z"], {"distance": "manhattan", "missing": "fill", "scaling": "robust", "max_iterations": 8}),
    "categories": (["x", "kind", Feature(column="at", cycle="day")], {"where": "id % 5 > 0", "scaling": "minmax"}),
    "outliers and tiers": (["x", "y", "z"], {"outliers": "drop", "tiers": "x"}),
    "refilled cluster": (["x"], {"init": [0, 5, 5000]}),
}


@pytest.mark.parametrize(("option", "connected"), list(zip(OPTIONS, cycle([True, False]))))
def test_options_and_a_second_version_work_on_shards(sharded, workspace, connected, option):
    features, settings = OPTIONS[option]
    settings = {"k": 3, "id_column": "id", **settings}
    for shard, node in enumerate(sharded.nodes):
        node.execute_statements(
            f"CREATE TABLE data_local ENGINE = MergeTree ORDER BY id AS {MIXED_QUERY} WHERE id % 100 % 3 = {shard}"
        )
    sharded.create_distributed_table()
    workspace.execute_statements(f"CREATE TABLE data ENGINE = MergeTree ORDER BY id AS {MIXED_QUERY}")

    for condition, read in [("id < 600", "auto"), ("id >= 200", "in_place")]:
        version = settings | {"where": f"{condition} AND {settings.get('where', 1)}", "execution": Execution(read=read)}
        model, expected = (
            sharded.fit_model(features, connected=connected, **version),
            workspace.fit_model(features, **version),
        )
        assert_same_model(model, expected)
        assert query_labels(sharded) == query_labels(workspace)
    assert model.drift.flows == expected.drift.flows


@each_connection_mode
def test_only_the_newer_version_of_a_replaced_row_counts(sharded, connected):
    for shard, node in enumerate(sharded.nodes):
        node.create_table("id UInt8, x Float64", f"({shard}, 1000)", "data_local", "ReplacingMergeTree ORDER BY id")
        node.execute_statements("SYSTEM STOP MERGES data_local", f"INSERT INTO data_local VALUES ({shard}, {shard})")
    sharded.create_distributed_table()
    model = sharded.fit_model(["x"], k=1, scaling="none", id_column="id", connected=connected)
    assert (model.rows, model.centroids.tolist(), model.sse) == (3, [[1]], 2)
    assert query_labels(sharded) == [(0, 0), (1, 0), (2, 0)]


def test_replicas_are_read_once(sharded, workspace):
    for node in (*sharded.nodes, workspace):
        features = node.create_points_table(POINTS, "data" if node is workspace else "data_local")
    sharded.create_distributed_table(cluster="replicated")
    sharded.client.set_client_setting("prefer_localhost_replica", 0)
    expected = workspace.fit_model(features, k=4, id_column="id")
    for name, shards in [("alone", []), ("connected", sharded.clients[1:2])]:
        spec = sharded.build_spec(features, k=4, id_column="id", name=name)
        assert_same_model(fit(sharded.client, spec, shards=shards), expected)
        assert sharded.query_column(f"SELECT count() FROM kmeans_current_labels_{name}") == [len(POINTS)]


@pytest.mark.parametrize("nodes", [[0, 1], [1, 2], [0, 1, 1], [0, 1, 2, 2]])
def test_shard_connections_must_match_the_shards(sharded, nodes):
    spec = sharded.build_spec(sharded.create_sharded_points(POINTS), k=2)
    with pytest.raises(KMeansError, match="exactly one connection for each shard of the cluster 'sharded'"):
        fit(sharded.client, spec, shards=[sharded.clients[node] for node in nodes])
    assert not sharded.list_scratch_tables()


def test_a_snapshot_of_shards_needs_their_connections(sharded):
    with pytest.raises(KMeansError, match="Give a connection for each shard"):
        sharded.fit_model(sharded.create_sharded_points(POINTS), k=2, execution=Execution(read="snapshot"))


def test_a_table_larger_than_its_sample_gives_the_single_server_model(sharded, workspace, caplog):
    points, labels = generate_blobs(270_000, CENTRES, spread=1.3)
    features = sharded.create_sharded_points(points, labels % 3)
    workspace.create_points_table(points)
    expected = workspace.fit_model(features, k=4)

    for connected, read in [(False, "auto"), (True, "snapshot")]:
        model = sharded.fit_model(features, k=4, name=read, connected=connected, execution=Execution(read=read))
        assert_same_model(model, expected)
    expected_sse = reference.compute_sse(reference.standardize_points(points), expected.scaled_centroids)
    assert expected.sse == pytest.approx(expected_sse, rel=1e-9)
    assert sharded.query_column("SELECT JSONExtractBool(plan, 'sample_is_complete') FROM kmeans_runs FINAL") == [0, 0]


def test_the_database_of_the_results_is_created_on_the_shards(sharded):
    results = f"{sharded.database}_results"
    sharded.fit_model(
        sharded.create_sharded_points(np.arange(6)), k=2, id_column="id", database=results, connected=True
    )
    for node in sharded.nodes:
        assert node.query_column(f"SELECT count() FROM {results}.kmeans_shard_labels_model") == [2]
        node.execute_statements(f"DROP DATABASE {results}")
