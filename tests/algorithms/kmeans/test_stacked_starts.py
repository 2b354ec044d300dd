import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.datasets import load_diabetes, load_iris, load_wine

from airflow_kmeans.algorithms.kmeans.seeding.stacked import run_stacked_starts
from airflow_kmeans.algorithms.points import Points
from airflow_kmeans.features.sample import Sample


def run_starts(values, weights, k):
    return run_stacked_starts(Points(Sample(values, weights)), k, 3 * k, np.random.default_rng(0))


@pytest.mark.parametrize("load", [load_iris, load_wine, load_diabetes])
@pytest.mark.parametrize("k", [2, 5])
def test_stacked_starts_come_close_to_ten_converged_ones(load, k):
    values = load().data
    weights = np.random.default_rng(0).integers(1, 5, len(values)).astype(float)
    sse = weights @ ((values[:, None] - run_starts(values, weights, k)) ** 2).sum(axis=2).min(axis=1)
    assert sse < 1.02 * KMeans(k, n_init=10, random_state=0).fit(values, sample_weight=weights).inertia_


def test_close_clusters_are_told_apart_beside_a_far_point():
    values = np.array([[0.0], [0.1], [5], [5.1], [1e12]])
    assert np.sort(run_starts(values, np.ones(5), 3)[:, 0]) == pytest.approx([0.05, 5.05, 1e12])
