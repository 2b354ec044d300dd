"""The parts that the algorithms' searches share."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from airflow_kmeans import KMeansError
from airflow_kmeans.algorithms.clusters import SampleAssignment
from airflow_kmeans.algorithms.empty_clusters import find_farthest_points, refill_empty_clusters
from airflow_kmeans.algorithms.seeds import draw_greedy_seeds
from airflow_kmeans.algorithms.sums import sum_by_cluster
from airflow_kmeans.features.sample import Sample
from tests.algorithms.support import build_algorithm
from tests.support.tables import generate_blobs


@given(seed=st.integers(0, 10**6), row_count=st.sampled_from([1, 50, 5000]), k=st.integers(1, 20))
def test_sums_by_cluster_equal_numpys(seed, row_count, k):
    random = np.random.default_rng(seed)
    values = random.standard_normal((row_count, 2, 3))
    clusters = random.integers(k, size=row_count)
    weights = random.random(row_count)
    expected = np.zeros((k, 2, 3))
    np.add.at(expected, clusters, weights[:, None, None] * values)
    np.testing.assert_allclose(sum_by_cluster(values, clusters, weights, k), expected, atol=1e-11)


@given(seed=st.integers(0, 10**6), k=st.integers(1, 12), scale=st.sampled_from([1e-20, 1, 1e20]))
def test_greedy_seeds_cover_every_distant_cluster_at_any_scale(seed, k, scale):
    points, labels = generate_blobs(300, 1e4 * np.eye(k), seed=seed)
    costs = cdist(points * scale, points * scale, "sqeuclidean")
    seeds = draw_greedy_seeds(costs.__getitem__, np.ones(300), k, np.random.default_rng(seed), candidate_count=3)
    assert sorted(labels[seeds]) == list(range(k))


def test_an_empty_cluster_cannot_be_refilled_if_every_point_is_at_a_centroid():
    assignment = SampleAssignment(np.zeros(2, int), np.ones(2), np.zeros(2), np.zeros(2))
    farthest = find_farthest_points(Sample(np.eye(2), np.ones(2)), assignment, 1)
    with pytest.raises(KMeansError, match="k=2 exceeds the number of distinct points"):
        refill_empty_clusters(np.eye(2), np.array([False, True]), farthest)


@pytest.mark.parametrize("name", ["kmeans", "gaussian", "prototypes"])
def test_published_centroids_are_kept_in_order_unless_a_fresh_start_is_better(name):
    centers = np.array([[60.0, 0], [0, 0], [30, 9]])
    algorithm = build_algorithm(generate_blobs(150, centers)[0], algorithm=name, k=3, n_init=2)
    local_optimum = np.array([[-0.5, 0], [0.5, 0], [45, 4]])

    kept = algorithm.initialize(3, centers, None)
    replaced = algorithm.initialize(3, local_optimum, None)

    assert (kept.is_warm, replaced.is_warm) == (True, False)
    np.testing.assert_allclose(kept.parameters[:, :2], centers, atol=0.5)
    assert cdist(centers, replaced.parameters[:, :2]).min(axis=1).max() < 0.6
