"""Gaussian mixtures against scikit-learn's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

from airflow_kmeans import Feature, KMeansError, predict
from airflow_kmeans.algorithms.gaussian.em import compute_responsibilities, maximize_likelihood
from airflow_kmeans.algorithms.statistics import ClusterStatistics
from airflow_kmeans.clickhouse.location import Location
from airflow_kmeans.features.inputs import build_input_sql
from airflow_kmeans.features.relation import PointRelation
from airflow_kmeans.features.sample import Sample
from tests.algorithms.support import build_algorithm, fit_mixture_in_worker
from tests.support import reference

COVARIANCE_TYPES = {"full": "full", "diagonal": "diag", "tied": "tied", "spherical": "spherical"}
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def generate_elongated_clusters(row_count=600, width=3, k=3, seed=0):
    random = np.random.default_rng(seed)
    true_labels, shapes = random.integers(k, size=row_count), random.standard_normal((k, width, width))
    offsets = np.einsum("nij,nj->ni", shapes[true_labels], random.standard_normal((row_count, width)))
    return 2 * random.standard_normal((k, width))[true_labels] + offsets, true_labels


def fit_mixture(workspace, points, **settings):
    features = workspace.create_points_table(points, packed=points.shape[1] > 20)
    return workspace.fit_model(features, algorithm="gaussian", scaling="none", **settings)


def compute_initial_precisions(points, means, shape):
    """Those of the rows nearest to each given mean."""
    labels = reference.find_nearest(points, means)
    weights = np.bincount(labels) / len(points)
    matrices = np.array([np.cov(points[labels == j].T, bias=True) for j in range(len(means))])
    variances = np.diagonal(matrices, axis1=1, axis2=2)
    return weights, {
        "full": np.linalg.inv(matrices),
        "tied": np.linalg.inv(np.average(matrices, axis=0, weights=weights)),
        "diagonal": 1 / variances,
        "spherical": 1 / variances.mean(axis=1),
    }[shape]


def fit_scikit_learn(points, means, shape, step_count):
    weights, precisions = compute_initial_precisions(points, means, shape)
    start = {"means_init": means, "weights_init": weights, "precisions_init": precisions}
    return GaussianMixture(
        3, covariance_type=COVARIANCE_TYPES[shape], max_iter=step_count, tol=0, reg_covar=0, **start
    ).fit(points)


@given(seed=st.integers(0, 10**6), shape=st.sampled_from(list(COVARIANCE_TYPES)))
def test_an_update_equals_scikit_learns_and_bounds_its_gain(seed, shape):
    points, true_labels = generate_elongated_clusters(seed=seed)
    means = np.array([points[true_labels == index].mean(axis=0) for index in range(3)])
    algorithm = build_algorithm(points, algorithm="gaussian", k=3, covariance=shape)
    parameters = algorithm.initialize(3, None, means).parameters
    sums, log_likelihood = compute_responsibilities(algorithm.sample, algorithm.build_clusters(parameters))
    squares = sums.squares if sums.squares.ndim == 2 else sums.squares[:, *np.triu_indices(3)]
    columns = {"weights": sums.weights, "offsets": sums.offsets, "squares_0": squares}

    update = algorithm.update(parameters, ClusterStatistics(sums.weights, sums.weights, np.zeros(3), columns), None)

    expected = fit_scikit_learn(points, means, shape, 1)
    mixture = algorithm.build_clusters(update.parameters)
    np.testing.assert_allclose(mixture.means, expected.means_, atol=1e-7)
    np.testing.assert_allclose(mixture.weights, expected.weights_, atol=1e-7)
    assert compute_responsibilities(algorithm.sample, mixture)[1] == pytest.approx(expected.score(points), rel=1e-8)
    assert 0 < update.improvement <= expected.score(points) - log_likelihood + 1e-9


@pytest.mark.parametrize(("shape", "width"), [("tied", 3), ("spherical", 3), ("full", 26), ("diagonal", 26)])
def test_the_steps_in_sql_equal_scikit_learns_from_one_start(workspace, shape, width):
    points, true_labels = generate_elongated_clusters(width=width)
    means = np.array([points[true_labels == index][:9].mean(axis=0) for index in range(3)])

    model = fit_mixture(workspace, points, init=means, covariance=shape, max_iterations=2, moved_threshold=1)

    expected = fit_scikit_learn(points, means, shape, 2)
    np.testing.assert_allclose(model.centroids, expected.means_, atol=1e-7)
    assert model.log_likelihood == pytest.approx(expected.score(points) * len(points), rel=1e-8)
    assert model.candidates[0].bic == pytest.approx(expected.bic(points), rel=1e-8)
    assert workspace.predict_clusters(model) == expected.predict(points).tolist()
    probabilities = workspace.query_column(f"SELECT {model.probabilities_sql()} FROM data ORDER BY id")
    np.testing.assert_allclose(probabilities, expected.predict_proba(points), atol=1e-7)


@pytest.mark.parametrize(
    ("load", "k", "shape"), [(datasets.load_iris, 4, "full"), (datasets.load_wine, 3, "diagonal"), (None, 5, "tied")]
)
def test_the_default_is_as_likely_as_scikit_learns_best_of_ten(load, k, shape):
    points = load().data if load else generate_elongated_clusters(k=5)[0]
    expected = GaussianMixture(k, covariance_type=COVARIANCE_TYPES[shape], n_init=10, random_state=0).fit(points)
    _, scores, _ = fit_mixture_in_worker(points, k=k, covariance=shape)
    assert scores.log_likelihood >= expected.score(points) * len(points) - 1e-6


def test_bic_finds_long_clusters_and_predictions_give_the_probability(workspace):
    random = np.random.default_rng(0)
    true_labels = random.integers(3, size=900)
    points = random.standard_normal((900, 2)) * [8, 0.3] + np.column_stack([0 * true_labels, 2 * true_labels])
    model = fit_mixture(workspace, points, k=range(2, 5), n_init=8, id_column="id")

    assert (model.k, model.choice.clear) == (3, True)
    assert adjusted_rand_score(true_labels, workspace.predict_clusters(model)) > 0.98
    np.testing.assert_allclose(np.diagonal(model.clusters.get_covariances(), 0, 1, 2), [[64, 0.09]] * 3, rtol=0.25)
    probabilities = np.array(workspace.query_column(f"SELECT {model.probabilities_sql()} FROM data ORDER BY id"))
    written = workspace.query_rows(
        f"SELECT kmeans_cluster, kmeans_probability FROM {predict(workspace.client, model).table} ORDER BY id"
    )
    np.testing.assert_allclose(written, np.column_stack([probabilities.argmax(axis=1), probabilities.max(axis=1)]))


def test_a_constant_column_a_copied_one_and_a_far_row_break_nothing(workspace):
    points, true_labels = generate_elongated_clusters(width=2, k=2)
    points += 30 * true_labels[:, None]
    points = np.vstack([np.column_stack([points, points[:, 0], np.full(600, 5.0)]), [1e7, -1e7, 1e7, 5]]) + 1e8
    model = fit_mixture(workspace, points, k=3)
    assert np.isfinite(model.log_likelihood)
    assert sorted(model.sizes) == sorted([1, *np.bincount(true_labels)])


def test_a_threshold_counts_the_rows_that_change_component(workspace):
    points, _ = generate_elongated_clusters()
    model = fit_mixture(workspace, points, init=points[:3], moved_threshold=1)
    before, last = (fit_mixture(workspace, points, init=points[:3], max_iterations=n, name=f"n{n}") for n in (1, 2))
    moved = workspace.query_column("SELECT moved FROM kmeans_steps WHERE name = 'model' ORDER BY step")
    assert (
        moved[3]
        == np.count_nonzero(np.array(workspace.predict_clusters(before)) != workspace.predict_clusters(last))
        > 0
    )
    assert (model.stopped_by, moved[-1]) == ("moved_threshold", 0)


@pytest.mark.parametrize("shape", ["full", "diagonal"])
def test_the_compiled_scores_equal_those_of_the_worker(workspace, shape):
    points, _ = generate_elongated_clusters()
    columns = workspace.create_points_table(points)
    flag = Feature(name="flag", expression=f"{columns[0]} + id % 3 > 1")
    model = workspace.fit_model([*columns, flag], algorithm="gaussian", k=3, covariance=shape, n_init=1)
    vector = model.space.build_point(build_input_sql)
    relation = PointRelation(Location(table="data"), "1", vector, size=10**9)
    assignment = model.clusters.assign(relation)
    values = ", ".join([assignment.cluster, assignment.cost, assignment.log_density, vector.array])
    query = relation.build_select({"row": f"({values})"}, definitions=assignment.definitions)

    clusters, costs, log_densities, scaled = map(np.array, zip(*workspace.query_column(query), strict=True))

    scores = np.hstack(list(model.clusters.iterate_scores(scaled)))
    assert "dotProduct" not in query
    assert clusters.tolist() == np.array(model.clusters.owners)[scores.argmin(axis=0)].tolist()
    np.testing.assert_allclose(costs, ((scaled - model.clusters.centroids[clusters]) ** 2).sum(axis=1))
    np.testing.assert_allclose(log_densities, logsumexp(-scores / 2, axis=0))


@pytest.mark.parametrize(("sample_size", "needs_step"), [(300, True), (20_000, False)])
def test_a_step_over_all_rows_is_taken_only_if_the_sampling_error_is_large(sample_size, needs_step):
    points, _ = generate_elongated_clusters(row_count=40_000)
    algorithm = build_algorithm(points, sample_size=sample_size, algorithm="gaussian", k=3, n_init=2)
    mixture = algorithm.build_clusters(algorithm.initialize(3, None, None).parameters)
    relation = PointRelation.from_scratch_table(Location(table="points"), width=3, size=len(points))
    all_rows = Sample(points, np.ones(len(points)))

    sums, before = compute_responsibilities(all_rows, mixture)
    _, after = compute_responsibilities(all_rows, maximize_likelihood(mixture.means, sums, algorithm.constraints))

    assert (after - before > algorithm.tolerance) == needs_step
    assert bool(algorithm.build_aggregates(mixture, relation).columns) == needs_step


def test_matrices_that_are_too_large_are_rejected_before_anything_is_stored(workspace):
    with pytest.raises(KMeansError, match="Set covariance to 'diagonal'"):
        fit_mixture(workspace, np.eye(300), k=2)
    assert workspace.query_column("SHOW TABLES") == ["data"]
