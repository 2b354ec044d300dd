"""The solver and the calibration of size limits, against an exact linear program. No database is involved."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import LinearConstraint, milp
from scipy.spatial.distance import cdist
from sklearn import datasets

from airflow_kmeans import KMeansError, KMeansSpec
from airflow_kmeans.algorithms.balanced import calibration
from airflow_kmeans.algorithms.balanced.limits import SizeLimits
from airflow_kmeans.algorithms.balanced.transport import TransportProblem, solve_transport
from tests.algorithms.support import build_algorithm


def solve_linear_program(costs, weights, minimum, maximum):
    """Return the lowest cost of the whole transportation problem, with a variable for each cluster and point."""
    k, point_count = costs.shape
    supplies = LinearConstraint(sparse.kron(np.ones((1, k)), sparse.eye(point_count)), weights, weights)
    sizes = LinearConstraint(sparse.kron(sparse.eye(k), np.ones((1, point_count))), minimum, maximum)
    return milp(costs.ravel(), constraints=[supplies, sizes]).fun


def build_spec(**settings):
    return KMeansSpec(name="model", source="data", features=["x"], **settings)


def compute_scores(clusters, points):
    return cdist(clusters.centroids, points, "sqeuclidean") + clusters.offsets[:, None]


def fit_in_worker(points, k, weights=None, requests=None, **settings):
    """Return the clusters and the label of each point. NumPy answers the scans, which are added to `requests`."""
    points = np.asarray(points, float).reshape(len(points), -1)
    algorithm = build_algorithm(points, weights, k=k, weight=None if weights is None else "w", **settings)

    def scan_boundary(request):
        requests.append(request)
        distinct, inverse = np.unique(points, axis=0, return_inverse=True)
        totals, scores = np.bincount(inverse, weights).astype(float), compute_scores(request.clusters, distinct)
        is_drawn = np.random.default_rng(len(requests)).random(len(totals)) < request.compute_probabilities(scores)
        boundary = calibration.Boundary(np.bincount(scores.argmin(0), totals, k), scores[:, is_drawn], totals[is_drawn])
        return boundary if is_drawn.sum() <= request.max_points else None

    parameters = algorithm.initialize(k, None, None).parameters
    clusters = algorithm.build_clusters(algorithm.calibrate(parameters, scan_boundary))
    return clusters, compute_scores(clusters, points).argmin(axis=0)


@given(seed=st.integers(0, 10**6), k=st.integers(2, 7), slack=st.sampled_from([0, 0.1, 0.7]), is_weighted=st.booleans())
def test_the_offsets_are_the_optimal_dual_variables(seed, k, slack, is_weighted):
    random = np.random.default_rng(seed)
    points = random.lognormal(size=(random.integers(k, 400), 2)).round(random.choice([0, 6]))
    weights = random.lognormal(size=len(points)) if is_weighted else np.ones(len(points))
    costs = cdist(random.lognormal(size=(k, 2)), points, "sqeuclidean")
    minimum, maximum = weights.sum() / k * np.array([1 - slack, 1 + slack])

    offsets = solve_transport(TransportProblem(costs, weights, minimum, maximum), np.zeros(k)).offsets

    dual_value = weights @ (costs + offsets[:, None]).min(axis=0) - offsets @ np.where(offsets > 0, maximum, minimum)
    assert dual_value == pytest.approx(solve_linear_program(costs, weights, minimum, maximum), rel=1e-6)


def test_a_problem_whose_fixed_sizes_break_the_limits_has_no_optimal_flow():
    problem = TransportProblem(np.array([[0.0, 1], [2, 0]]), np.ones(2), 10, 12, fixed_sizes=np.array([16.0, 4]))
    assert not solve_transport(problem, np.zeros(2)).is_optimal


@pytest.mark.parametrize(
    ("load", "k", "minimum", "maximum", "expected_sse"),
    [(datasets.load_iris, 3, 50, 50, 81.2778), (datasets.load_iris, 5, 28, 32, 70.9138)],
)
def test_the_sse_is_that_of_k_means_constrained(load, k, minimum, maximum, expected_sse):
    """`expected_sse` is the result of that package with its ten starts and random_state=0."""
    points = load().data
    clusters, labels = fit_in_worker(points, k, size_min=minimum, size_max=maximum)
    costs = cdist(clusters.centroids, points, "sqeuclidean")
    sse = costs[labels, np.arange(len(points))].sum()

    assert minimum <= np.bincount(labels).min() <= np.bincount(labels).max() <= maximum
    assert sse <= 1.001 * expected_sse
    assert sse == pytest.approx(solve_linear_program(costs, np.ones(len(points)), minimum, maximum), rel=1e-3)


RANDOM = np.random.default_rng(0)
HARD_POINTS = {
    "a grid": (np.mgrid[:12, :12].reshape(2, -1).T, None, 4, 36, 36),
    "one dimension": (RANDOM.lognormal(size=300), None, 5, 60, 60),
    "one row each": (RANDOM.random((6, 2)), None, 6, 1, 1),
    "far from the origin": (RANDOM.random((300, 2)) + 1e9, None, 3, 100, 100),
    "a far row": (np.vstack([RANDOM.random((299, 2)), [1e5, 0]]), None, 3, 100, 100),
    "many copies": (RANDOM.poisson([3, 9], (2000, 2)), None, 4, 470, 530),
    "a heavy point": (np.vstack([RANDOM.standard_normal((700, 2)), np.zeros((300, 2))]), None, 4, 200, 350),
    "weights": (RANDOM.random((200, 2)), 1 + 9 * RANDOM.random(200), 5, 200, 215),
}


@pytest.mark.parametrize("name", HARD_POINTS)
def test_the_limits_hold_on_points_that_tie_or_cannot_be_split(name):
    points, weights, k, minimum, maximum = HARD_POINTS[name]
    sizes = np.bincount(fit_in_worker(points, k, weights, size_min=minimum, size_max=maximum, n_init=2)[1], weights)
    assert len(sizes) == k
    assert minimum <= sizes.min() <= sizes.max() <= maximum


@pytest.mark.parametrize(("scores_per_scan", "min_scan_count"), [(2**22, 1), (2000, 2)])
def test_scans_make_the_sizes_exact_however_few_points_they_return(monkeypatch, scores_per_scan, min_scan_count):
    monkeypatch.setattr(calibration, "_SCORES_PER_SCAN", scores_per_scan)
    points, requests = np.random.default_rng(0).lognormal(size=(20_000, 2)), []

    _, labels = fit_in_worker(points, 4, requests=requests, sample_size=2000, size_min=0.25, size_max=0.25, n_init=1)

    assert np.bincount(labels).tolist() == [5000] * 4
    assert min_scan_count <= len(requests) <= 4 * min_scan_count


def test_scans_converge_where_the_density_of_the_boundaries_varies(monkeypatch):
    monkeypatch.setattr(calibration, "_POINTS_PER_SCAN", 800)
    points, requests = np.random.default_rng(0).lognormal(size=(24_000, 2)), []

    _, labels = fit_in_worker(points, 16, requests=requests, sample_size=3000, size_max=1500, n_init=1)

    assert np.bincount(labels).tolist() == [1500] * 16
    assert len(requests) <= 8


def test_limits_that_do_not_bind_give_plain_k_means():
    points, true_labels = datasets.make_blobs([200, 100, 50], centers=[[0, 0], [20, 0], [0, 20]], random_state=0)
    clusters, labels = fit_in_worker(points, 3, size_min=10, size_max=0.9)
    assert not clusters.offsets.any()
    assert len(set(zip(labels, true_labels, strict=True))) == 3


@pytest.mark.parametrize(
    ("copies", "settings", "expected"),
    [
        ([60, 20, 20], {"size_max": 50}, "1 to 50 rows: one point has 60 rows"),
        ([40, 30, 30], {"size_min": 45}, "45 to 100 rows: one point has [34]0 rows, and would have to be split"),
    ],
)
def test_equal_points_that_would_have_to_be_split_are_named(copies, settings, expected):
    with pytest.raises(KMeansError, match=f"k=2 cannot meet the size limits of {expected}"):
        fit_in_worker(np.repeat([0, 1, 2], copies), 2, n_init=1, **settings)


@pytest.mark.parametrize(
    ("settings", "k", "expected"),
    [
        ({"size_min": 0.18, "size_max": 0.22}, 5, (181, 220)),
        ({"size_min": 0.2, "size_max": 0.2}, 5, (200, 201)),
        ({"size_min": 1 / 3, "size_max": 1 / 3}, 3, (333, 334)),
        ({"size_max": 300.5}, 4, (1, 300)),
        ({"size_min": 0.1, "size_max": 400, "weight": "w"}, 4, (100.1, 400)),
    ],
)
def test_fractions_round_inwards_unless_whole_rows_forbid_it(settings, k, expected):
    limits = SizeLimits.from_spec(build_spec(**settings), k, total=1001, unit_weight=1)
    assert (limits.minimum, limits.maximum) == pytest.approx(expected)
    assert limits.is_feasible


def test_a_search_leaves_out_the_ks_whose_sizes_cannot_add_up():
    algorithm = build_algorithm(np.arange(100), size_min=20, size_max=0.4)
    assert algorithm.get_trained_ks((2, 3, 4, 5, 6)) == (3, 4, 5)
    with pytest.raises(KMeansError, match=r"k=2 .* 100 rows, which is 50 for each cluster. Raise size_max or k"):
        algorithm.get_trained_ks((1, 2))
    with pytest.raises(KMeansError, match=r"k=6 .* Lower size_min or k"):
        algorithm.get_trained_ks((6, 7))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"size_min": 0}, "greater than 0"),
        ({"size_min": 9, "size_max": 8}, "size_min=9 exceeds size_max=8"),
        ({"size_max": 9, "algorithm": "ward"}, "size_max does not apply to the algorithm 'ward'"),
        ({"size_max": 9, "distance": "manhattan"}, "need the distance 'euclidean' or 'cosine'"),
        ({"size_max": 9, "moved_threshold": 1}, "moved_threshold does not apply"),
        ({"size_max": 9, "k": 257}, "K must be at most 256"),
    ],
)
def test_conflicting_settings_are_rejected(settings, expected):
    with pytest.raises(KMeansError, match=expected):
        build_spec(**settings)
