"""The default fit of a table that is larger than its sample."""

import logging

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.preprocessing import normalize

from airflow_kmeans.algorithms.convergence import Step
from tests.algorithms.support import build_algorithm, run_steps
from tests.support import reference
from tests.support.tables import assert_same_model, generate_blobs

CENTERS = 0.7 * np.random.default_rng(0).standard_normal((200, 6))
# The sample has 150,000 points for up to 6 clusters.
POINTS, _ = generate_blobs(170_000, CENTERS[:, :2])


@pytest.mark.parametrize("distance", ["euclidean", "cosine", "manhattan"])
def test_a_few_steps_end_within_a_percent_of_convergence(distance):
    points, _ = generate_blobs(20_000, CENTERS)
    points = normalize(points) if distance == "cosine" else points
    algorithm = build_algorithm(points, sample_size=4000, k=8, distance=distance)
    exact_algorithm = build_algorithm(points, sample_size=4000, k=8, distance=distance, moved_threshold=0.002)
    start = algorithm.initialize(8, None, None)
    centroids = start.parameters
    if start.needs_refinement:
        centroids = run_steps(exact_algorithm, algorithm.sample.points, centroids)[0][-1].parameters

    steps, rule = run_steps(algorithm, points, centroids)
    exact_steps, exact_rule = run_steps(exact_algorithm, points, centroids)

    assert (rule, exact_rule) == ("no_improvement", "moved_threshold")
    assert len(steps) <= 3 < len(exact_steps)
    assert steps[-1].sse < exact_steps[-1].sse * 1.01


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e5), (1e-25, 0), (1e25, 0)])
def test_values_beyond_the_precision_of_float32_give_an_equally_good_start(scale, offset):
    points, _ = generate_blobs(900, CENTERS)
    transformed = points * scale + offset
    expected = build_algorithm(points, k=16).initialize(16, None, None).parameters
    algorithm = build_algorithm(transformed, k=16)

    centroids = algorithm.initialize(16, None, None).parameters

    nearest = algorithm.points.assign_exactly(centroids)
    assert nearest.cluster.tolist() == reference.find_nearest(algorithm.sample.points, centroids).tolist()
    assert nearest.cost.sum() == pytest.approx(reference.compute_sse(transformed, centroids), rel=1e-9, abs=0)
    assert nearest.cost.sum() / scale**2 == pytest.approx(reference.compute_sse(points, expected), rel=0.01)


def test_shards_threads_and_row_order_change_nothing_and_the_statistics_are_exact(sharded):
    features = sharded.create_sharded_points(POINTS)
    model = sharded.fit_model(features, k=4, scaling="none")
    sharded.execute_statements("CREATE TABLE gathered ENGINE = MergeTree ORDER BY -id AS SELECT * FROM data")
    settings = {"source": f"{sharded.database}.gathered", "execution": {"max_threads": 1}}
    assert_same_model(model, sharded.fit_model(features, name="single", k=4, scaling="none", **settings))

    distances = cdist(POINTS, model.centroids)
    labels = distances.argmin(axis=1)
    assert (model.stopped_by, model.sizes) == ("no_improvement", np.bincount(labels).tolist())
    assert model.sse == pytest.approx((distances.min(axis=1) ** 2).sum(), rel=1e-9)
    outlier_counts = np.bincount(labels, distances.min(axis=1) > model.outlier_distances[labels])
    np.testing.assert_allclose(outlier_counts, 0.01 * np.array(model.sizes), rtol=0.02)


def test_float32_labels_agree_with_the_sizes_and_ignore_threads_and_row_order(workspace):
    # On a coarse grid far from the origin, many rows are nearly tied.
    points = 1000 + np.random.default_rng(0).integers(0, 6, (270_000, 13)).astype("f4")
    features = workspace.create_points_table(points, packed=True)
    workspace.execute_statements("CREATE TABLE reversed ENGINE = MergeTree ORDER BY -id AS SELECT * FROM data")
    model = workspace.fit_model(features, k=16, id_column="id")
    settings = {"source": f"{workspace.database}.reversed", "execution": {"max_threads": 1}}
    assert_same_model(model, workspace.fit_model(features, name="single", k=16, **settings))

    assert model.clusters.float32_frame.origin is not None
    label_counts = f"SELECT count() FROM kmeans_labels_{model.name} GROUP BY cluster ORDER BY cluster"
    assert workspace.query_column(label_counts) == model.sizes
    assert model.sse == pytest.approx(cdist(points, model.centroids, "sqeuclidean").min(axis=1).sum(), rel=1e-8)


def test_a_sampled_table_under_the_cosine_distance_ends_on_its_mean_directions(workspace):
    points = POINTS + np.array([[4, 0], [0, 4]]).repeat(len(POINTS) // 2, axis=0)
    model = workspace.fit_model(workspace.create_points_table(points), k=2, distance="cosine", moved_threshold=1)
    costs = cdist(points, model.centroids, "cosine")
    labels = costs.argmin(axis=1)
    sums = [normalize(points[labels == index]).sum(axis=0) for index in range(2)]
    np.testing.assert_allclose(model.centroids, normalize(sums), atol=1e-9)
    assert (model.sizes, model.sse) == (np.bincount(labels).tolist(), pytest.approx(costs.min(axis=1).sum(), rel=1e-8))


@pytest.mark.parametrize(
    ("fixture_name", "dtype", "distance"),
    [("sharded", "f4", "euclidean"), ("workspace", "f8", "euclidean"), ("workspace", "f4", "cosine")],
)
def test_a_float32_sample_replaces_the_scan_only_if_it_is_unrounded(request, caplog, fixture_name, dtype, distance):
    workspace = request.getfixturevalue(fixture_name)
    create_table = workspace.create_sharded_points if fixture_name == "sharded" else workspace.create_points_table
    points = np.random.default_rng(0).random((33_000, 256), dtype)  # too many values for a Float64 sample
    caplog.set_level(logging.DEBUG, "airflow_kmeans")

    model = workspace.fit_model(create_table(points, packed=True), k=1, distance=distance)

    assert ("_km_cluster_scores" not in caplog.text) == ((dtype, distance) == ("f4", "euclidean"))
    costs = cdist(points, model.centroids, "cosine" if distance == "cosine" else "sqeuclidean")
    assert model.sse == pytest.approx(costs.sum(), rel=1e-12)


@pytest.mark.parametrize(("init", "expected_rule"), [("auto", "no_improvement"), ("random", None)])
def test_costly_steps_after_the_default_start_must_gain_more(init, expected_rule):
    points = np.random.default_rng(0).standard_normal((20_000, 100))
    criteria = build_algorithm(points, k=500, init=init).stop_criteria

    assert criteria.get_stop_rule(Step(1, points[:500], improvement=1e-4)) == expected_rule
    assert criteria.get_stop_rule(Step(1, points[:5], improvement=1e-4)) is None
