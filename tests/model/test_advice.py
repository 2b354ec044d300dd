import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from airflow_kmeans.features.sample import Sample
from airflow_kmeans.model.advice import build_outlier_warnings, build_warnings
from airflow_kmeans.model.remoteness import compute_remoteness
from tests.model.builders import build_model, build_model_from_points, seeds

NORMAL_VALUES = np.random.default_rng(0).normal(size=3000)


def build_sample(values):
    return Sample(np.reshape(values, (-1, 1)), np.ones(len(values)))


def list_warnings(values, centroids):
    return build_outlier_warnings(build_model_from_points(values, centroids), build_sample(values))


@pytest.mark.parametrize(
    ("remote_values", "expected"),
    [
        ([-999] * 20, "Cluster 1 holds only 20 rows, which share one value of 'x0'"),
        (np.linspace(400, 500, 20), "Cluster 1 holds only 20 rows, with extreme values of 'x0'"),
        ([50], "Cluster 1 holds only 1 row, with extreme values of 'x0'"),
    ],
)
def test_a_tiny_remote_cluster_is_diagnosed(remote_values, expected):
    (warning,) = list_warnings([*NORMAL_VALUES, *remote_values], [0, np.mean(remote_values)])
    assert warning.startswith(expected)


def test_the_end_of_a_long_tail_gets_the_advice_to_take_a_logarithm():
    values = np.exp(1.5 * NORMAL_VALUES)
    (warning,) = list_warnings(values, [2.5, 100])
    assert "long tail of 'x0'" in warning
    assert "log=True" in warning


@pytest.mark.parametrize(
    "group", [np.linspace(11, 13, 20), np.full(300, 999)], ids=["tiny but near", "remote but large"]
)
def test_a_plausible_group_gets_no_warning(group):
    assert list_warnings([*NORMAL_VALUES, *group], [0, group.mean()]) == []


def test_a_tiny_cluster_between_large_ones_has_no_extreme_values():
    assert list_warnings([*NORMAL_VALUES - 100, 1, *NORMAL_VALUES + 100], [-100, 1, 100]) == []


def test_other_tiers_a_missed_convergence_and_a_changed_source_are_reported():
    sample = build_sample([0, 10])
    predecessor = build_model([0, 10])
    assert build_warnings(predecessor, None, sample, 200) == []
    model = build_model([0, 10], settings={"tiers": "x0"}, stopped_by="max_iterations", rows_changed=True)
    assert build_warnings(model, predecessor, sample, 150) == [
        "The tiers differ from version 1, so its ids and names do not carry over.",
        "K=2 stopped after 3 steps without converging: max_iterations was reached.",
        "The source changed during the run, from 150 usable rows to 200.",
    ]


@pytest.mark.parametrize(
    ("position", "share", "k", "expected"),
    [(10, 0.0099, 2, 5), (10, 0.01, 2, 0), (2.1, 0.005, 2, 1.05), (2, 0.005, 2, 0), (10, 0.005, 20, 0)],
)
def test_the_thresholds_that_flag_outliers_of_stored_models_are_fixed(position, share, k, expected):
    centroids = np.array([position, *range(0, 1 - k, -1)], float)[:, None]
    shares = np.array([share, *[(1 - share) / (k - 1)] * (k - 1)])
    assert compute_remoteness(centroids, shares, np.ones(k), cdist).tolist() == [expected, *[0] * (k - 1)]


@given(seeds, st.floats(-6, 6))
def test_remoteness_does_not_depend_on_the_unit_or_the_order(seed, exponent):
    random = np.random.default_rng(seed)
    centroids = random.uniform(0, 100, (5, 3))
    radii = random.uniform(0.1, 1, 5)
    shares = np.array([0.001, 0.002, 0.297, 0.3, 0.4])
    order = random.permutation(5)
    factor = 10**exponent
    actual = compute_remoteness(centroids[order] * factor, shares[order], radii[order] * factor, cdist)
    assert np.count_nonzero(actual) == 2
    np.testing.assert_allclose(actual, compute_remoteness(centroids, shares, radii, cdist)[order])
