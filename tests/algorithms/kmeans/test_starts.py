import os
import subprocess
import sys

import numpy as np
import pytest
from sklearn.cluster import KMeans

from airflow_kmeans.algorithms.kmeans.distances import Euclidean
from airflow_kmeans.algorithms.kmeans.seeding.starts import choose_start
from airflow_kmeans.algorithms.points import Points
from airflow_kmeans.features.sample import Sample
from tests.algorithms.support import build_algorithm, run_steps
from tests.support import datasets, reference
from tests.support.tables import generate_blobs


def matches_centers(centroids, centers):
    """Centroids and true centres are each other's nearest, one to one."""
    return (
        len(set(reference.find_nearest(centroids, centers)))
        == len(set(reference.find_nearest(centers, centroids)))
        == len(centers)
    )


@pytest.mark.parametrize("seed", range(3))
def test_swaps_find_every_cluster_of_a_grid_where_plain_seeding_does_not(seed):
    centers = 5.0 * np.mgrid[:8, :8].reshape(2, -1).T
    points, _ = generate_blobs(12_000, centers)
    start = choose_start(Points(Sample(points, np.ones(len(points)))), 64, "auto", None, seed, None, Euclidean())
    assert matches_centers(start.parameters, centers)
    assert not matches_centers(KMeans(64, random_state=seed).fit(points).cluster_centers_, centers)


@pytest.mark.parametrize("seed", range(2))
def test_mini_batches_find_every_cluster_of_uneven_size_and_a_tiny_far_one(seed):
    random = np.random.default_rng(seed)
    centers = np.vstack([6.0 * np.mgrid[:15, :15].reshape(2, -1).T, [400, 400]])
    values = centers.repeat([*random.integers(150, 900, 225), 3], axis=0)
    values = random.permutation(values + random.standard_normal(values.shape))
    start = choose_start(Points(Sample(values, np.ones(len(values)))), 226, "auto", None, seed, None, Euclidean())
    assert matches_centers(start.parameters, centers)


@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (1000, 1e-25)])
def test_mini_batches_reach_the_weighted_means_of_wide_clusters(shift, scale):
    random = np.random.default_rng(0)
    centers = shift + 2 * random.standard_normal((200, 100))
    values = (scale * (centers[:, None] + 0.3 * random.standard_normal((200, 200, 100)))).astype("f4")
    weights = random.uniform(1, 9, (200, 200))
    order = random.permutation(weights.size)
    points = Points(Sample(values.reshape(-1, 100)[order], weights.ravel()[order]))
    centroids = choose_start(points, 200, "auto", None, 0, None, Euclidean()).parameters / scale
    means = np.einsum("kn,knd->kd", weights, values) / weights.sum(axis=1, keepdims=True) / scale
    np.testing.assert_allclose(centroids[reference.find_nearest(means, centroids)], means, atol=1e-3)


@pytest.mark.parametrize("far", [1e4, 1e9, 1e30])
def test_tight_clusters_are_found_beside_a_far_point(far):
    centers = np.vstack([10.0 * np.mgrid[:3, :3].reshape(2, -1).T, [far, far]])
    values = np.vstack([generate_blobs(3000, centers[:-1])[0], centers[-1]])
    start = choose_start(Points(Sample(values, np.ones(3001))), 10, "auto", None, 0, None, Euclidean())
    assert matches_centers(start.parameters, centers)


def test_the_number_of_threads_does_not_change_a_start():
    script = (
        "import sys, numpy; from airflow_kmeans.algorithms.kmeans.quick import run_quick_kmeans; "
        "points = numpy.random.default_rng(0).standard_normal((5000, 40)); "
        "sys.stdout.buffer.write(run_quick_kmeans(points, 300).tobytes())"
    )
    # The thread count is read once in each process.
    outputs = [
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"OMP_NUM_THREADS": count})
        for count in ("1", "3")
    ]
    assert len(outputs[0]) == 300 * 40 * 8
    assert outputs[0] == outputs[1]


def test_the_penguins_reach_their_known_best(workspace):
    measures = datasets.load_penguins()[["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]]
    model = workspace.fit_model(workspace.create_points_table(measures.to_numpy(float)), k=3, moved_threshold=1)
    assert (model.rows, model.skipped_rows, sorted(model.sizes)) == (342, 2, [87, 123, 132])
    assert model.sse == pytest.approx(379.3925, abs=1e-4)


@pytest.mark.parametrize("init", ["auto", "kmeans++", "random"])
def test_a_seed_repeats_its_start(init):
    points = np.random.default_rng(0).random((500, 4))
    first, repeated, other = (
        build_algorithm(points, k=40, init=init, n_init=1, seed=seed).initialize(40, None, None).parameters
        for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, repeated)
    assert reference.compute_sse(points, first) != reference.compute_sse(points, other)


def test_restarts_keep_the_best():
    centers = 10.0 * np.mgrid[:3, :2].reshape(2, -1).T
    points, _ = generate_blobs(600, centers)

    def fit_centroids(**settings):
        algorithm = build_algorithm(points, k=6, init="random", **settings)
        return run_steps(algorithm, points, algorithm.initialize(6, None, None).parameters)[0][-1].parameters

    assert not all(matches_centers(fit_centroids(n_init=1, seed=seed), centers) for seed in range(6))
    assert matches_centers(fit_centroids(n_init=30), centers)


def test_a_small_far_cluster_is_found_though_a_uniform_sample_would_miss_it(workspace):
    workspace.execute_statements(
        "CREATE TABLE data ENGINE = MergeTree ORDER BY tuple() AS SELECT "
        "cityHash64(number, 1) / 1.8e19 + 300 * (number < 3) AS x, cityHash64(number, 2) / 1.8e19 AS y "
        "FROM numbers(2000000)"
    )
    for seed in range(2):
        assert min(workspace.fit_model(["x", "y"], name=f"seed{seed}", k=3, scaling="none", seed=seed).sizes) == 3


def test_a_frequent_point_has_its_true_weight_in_the_sample(workspace):
    workspace.execute_statements(
        "CREATE TABLE data ENGINE = MergeTree ORDER BY tuple() AS SELECT "
        "if(number < 600000, 0.5, cityHash64(number) / 1.8e19) AS x FROM numbers(2000000)"
    )
    for seed in range(2):
        model = workspace.fit_model(["x"], name=f"seed{seed}", k=3, scaling="none", seed=seed, max_iterations=1)
        start = workspace.query_column(
            f"SELECT scaled_centroids FROM kmeans_steps WHERE step = 0 AND name = 'seed{seed}'"
        )[0]
        np.testing.assert_allclose(sorted(start), model.centroids, atol=0.005)
