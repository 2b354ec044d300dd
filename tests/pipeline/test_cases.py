"""Small inputs that k-means tools often get wrong."""

from functools import partial

import numpy as np
import pytest

from airflow_kmeans import Feature, KMeansError

SIX = [0, 1, 10, 11, 20, 21]


@pytest.fixture(params=["snapshot", "in_place"])
def fit(request, workspace):
    return partial(workspace.fit_model, scaling="none", execution={"read": request.param})


def list_centroid_values(model):
    return model.centroids.ravel().tolist()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_close_centroids_far_from_the_origin_are_told_apart(workspace, fit, dtype):
    features = workspace.create_points_table(np.array([20000, 20001, 20000.9], dtype), packed=True)
    model = fit(features, init=[20000, 20001], id_column="id")
    assert (
        workspace.predict_clusters(model)
        == workspace.query_column("SELECT cluster FROM kmeans_current_labels_model ORDER BY id")
        == [0, 1, 1]
    )


def test_large_values_keep_their_small_differences(workspace, fit):
    model = fit(workspace.create_points_table([100_000_000, 100_000_002]), k=1)
    assert (list_centroid_values(model), model.sse) == ([100_000_001], 2)


def test_close_pairs_far_apart_make_four_clusters(workspace, fit):
    model = fit(workspace.create_points_table([0, 1, 100_000_000, 100_000_002]), k=4)
    assert (model.sizes, model.sse) == ([1, 1, 1, 1], 0)


def test_close_triples_far_apart_are_split_at_their_gaps(workspace, fit):
    model = fit(workspace.create_points_table([0, 1, 5, 1e12, 1e12 + 1, 1e12 + 5]), k=4, moved_threshold=1)
    assert (model.sizes, model.sse) == ([2, 1, 2, 1], 1)


@pytest.mark.parametrize(
    ("engine", "batches"),
    [
        ("ReplacingMergeTree", ["(1, 100, 1)", "(1, 4, 1), (2, 6, 1)"]),
        ("CollapsingMergeTree(sign)", ["(1, 100, 1)", "(1, 100, -1)", "(1, 4, 1), (2, 6, 1)"]),
    ],
)
def test_only_the_newer_version_of_a_row_counts(workspace, fit, engine, batches):
    workspace.create_table("key UInt8, x Float64, sign Int8", "", engine=f"{engine} ORDER BY key")
    workspace.execute_statements("SYSTEM STOP MERGES data", *(f"INSERT INTO data VALUES {batch}" for batch in batches))
    model = fit(["x"], k=1)
    assert (model.rows, list_centroid_values(model)) == (2, [5])


def test_a_k_above_the_distinct_points_fails_alone_and_is_left_out_of_a_search(workspace, fit):
    features = workspace.create_points_table([2, 2, 2, 9, 9])
    with pytest.raises(KMeansError, match=r"K=3 needs 3 distinct points.* only 2"):
        fit(features, k=3)
    assert [candidate.k for candidate in fit(features, k=[1, 2, 3]).candidates] == [1, 2]


def test_an_empty_cluster_is_refilled(workspace, fit):
    model = fit(workspace.create_points_table(SIX), init=[0, 10, 500])
    assert (list_centroid_values(model), model.sse) == ([0.5, 10.5, 20.5], 1.5)


def test_many_empty_clusters_are_refilled_with_distinct_points(workspace, fit):
    model = fit(workspace.create_points_table([0, 1, 10, *[50] * 3000]), init=[0, 0, 0, 0])
    assert (sorted(list_centroid_values(model)), model.sse) == ([0, 1, 10, 50], 0)


def test_a_search_over_six_points_chooses_three(workspace, fit):
    model = fit(workspace.create_points_table(SIX), k=range(1, 7))
    assert [candidate.sse for candidate in model.candidates] == [401.5, 101.5, 1.5, 1, 0.5, 0]
    assert (model.k, model.choice.clear) == (3, True)
    first, *_, last = model.candidates
    assert (first.calinski_harabasz, first.silhouette, last.calinski_harabasz, last.silhouette) == (None, None, None, 0)


@pytest.mark.parametrize(("k", "scaling"), [(3, "none"), (2, "standard"), (4, "minmax")])
def test_ids_do_not_depend_on_threads_or_the_order_of_rows(workspace, k, scaling):
    labels = []
    for threads, points in [(1, SIX), (8, SIX), (8, SIX[::-1])]:
        features, name = workspace.create_points_table(points), f"model{len(labels)}"
        model = workspace.fit_model(features, name=name, k=k, scaling=scaling, execution={"max_threads": threads})
        labels.append(workspace.predict_clusters(model, order="x0"))
    assert labels[0] == labels[1] == labels[2] == sorted(labels[0])


def test_rows_that_are_not_numbers_are_counted_and_get_no_cluster(workspace, fit):
    workspace.create_table(
        "id UInt8, x Nullable(Float64)", "(0, 0), (1, 1), (2, nan), (3, NULL), (4, inf), (5, 10), (6, 11)"
    )
    model = fit(["x"], k=2, id_column="id")
    assert (list_centroid_values(model), model.rows, model.skipped_rows) == ([0.5, 10.5], 4, 3)
    assert workspace.predict_clusters(model) == [0, 0, None, None, None, 1, 1]
    labels = workspace.query_rows("SELECT id, cluster, distance FROM kmeans_current_labels_model ORDER BY id")
    assert labels == [(0, 0, 0.5), (1, 0, 0.5), (5, 1, 0.5), (6, 1, 0.5)]


def test_a_row_of_weight_zero_takes_no_cluster(workspace, fit):
    model = fit(workspace.create_points_table([0, 10, 1000], weights=[3, 1, 0]), k=2, weight="w")
    assert (list_centroid_values(model), model.sse) == ([0, 10], 0)


def test_weights_pull_the_centroid_and_count_in_the_sse(workspace, fit):
    model = fit(workspace.create_points_table([0, 4], weights=[3, 1]), k=1, weight="w")
    assert (list_centroid_values(model), model.sse, model.sizes) == ([1], 12, [2])


def test_the_sse_is_over_all_rows(workspace, fit):
    workspace.execute_statements(
        "CREATE TABLE data ENGINE = Log AS SELECT [-1, 1, 99, 101][number % 4 + 1] AS x FROM numbers(2000000)"
    )
    model = fit(["x"], k=2)
    assert (model.sse, model.sizes) == (2_000_000, [1_000_000, 1_000_000])


def test_a_view_with_a_join_an_expression_and_a_filter(workspace, fit):
    workspace.create_points_table(SIX)
    workspace.execute_statements(
        "CREATE VIEW joined AS SELECT a.id AS id, a.x0 + b.w AS x FROM data AS a JOIN data AS b ON a.id = b.id"
    )
    model = fit([Feature(expression="2 * x -- doubled")], source="joined", where="id < 2 OR id > 3 -- the ends", k=2)
    assert (list_centroid_values(model), model.rows) == ([3, 43], 4)
