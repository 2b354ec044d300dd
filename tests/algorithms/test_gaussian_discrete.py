"""Gaussian mixtures on categories, on columns with few values, and on groups of very different scales."""

import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, poisson
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score

from airflow_kmeans import Registry
from airflow_kmeans.model.model import Model
from tests.algorithms.support import fit_mixture_in_worker

DISCRETE_EXPRESSIONS = {
    "category": "if(x2 = 1, 'F', 'M')",
    "bool": "toBool(x2)",
    "tags": "if(x2 = 1, ['sale'], ['new', 'gift'])",
    "integer": "toUInt8(x2)",
}


def generate_customers(row_count=600):
    """Return the columns spend, visit count and a random 0/1 flag, and each row's true group."""
    random = np.random.default_rng(0)
    groups = random.integers(2, size=row_count)
    columns = [random.normal(20 + 60 * groups, 5), random.poisson(2 + 7 * groups), random.integers(2, size=row_count)]
    return np.column_stack(columns), groups


def fit_mixture(workspace, features, **settings):
    return workspace.fit_model(features, algorithm="gaussian", **settings)


@pytest.mark.parametrize(
    ("column_type", "covariance"),
    [
        *((name, "full") for name in DISCRETE_EXPRESSIONS),
        *(("category", name) for name in ("diagonal", "tied", "spherical")),
    ],
)
def test_a_random_two_valued_column_does_not_determine_the_clusters(workspace, column_type, covariance):
    points, groups = generate_customers()
    workspace.create_points_table(points)
    features = ["x0", {"expression": DISCRETE_EXPRESSIONS[column_type], "name": "flag"}, "x1"]
    model = fit_mixture(workspace, features, k=2, covariance=covariance)
    assert adjusted_rand_score(groups, workspace.predict_clusters(model)) > 0.98


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_the_likelihood_is_a_product_of_normal_and_categorical_terms(workspace, covariance):
    random = np.random.default_rng(0)
    groups = random.integers(2, size=500)
    numbers = random.standard_normal((500, 2)) + 2 * groups[:, None]
    codes = random.binomial(2, 0.25 + 0.5 * groups)
    has_tag = random.random(500) < 0.2 + 0.5 * groups
    workspace.create_points_table(np.column_stack([numbers, codes, has_tag]))
    category = {"expression": "concat('v', toString(x2))", "name": "code", "weight": 3}
    tags = {"expression": "if(x3 = 1, ['sale'], [])", "name": "tags"}
    fit_mixture(workspace, ["x0", category, "x1", tags], k=2, scaling="none", covariance=covariance)
    model = Registry(workspace.client).load("model")

    def get_means(dimension):
        return model.centroids[:, model.dimensions.index(dimension)]

    indexes = [model.dimensions.index(name) for name in ("x0", "x1")]
    normals = zip(model.centroids[:, indexes], model.clusters.get_covariances()[:, indexes][:, :, indexes], strict=True)
    log_densities = np.column_stack([multivariate_normal(*normal).logpdf(numbers) for normal in normals])
    log_densities += np.log([get_means(f"code = v{code}") for code in range(3)])[codes]
    log_densities += poisson.logpmf(has_tag[:, None].astype(int), get_means("tags has sale"))
    log_densities += np.log(model.clusters.weights[np.argsort(model.clusters.owners)])
    totals = logsumexp(log_densities, axis=1, keepdims=True)
    expected = np.exp(log_densities - totals)

    np.testing.assert_allclose(
        workspace.query_column(f"SELECT {model.probabilities_sql()} FROM data ORDER BY id"), expected
    )
    np.testing.assert_allclose(get_means("code = v2"), (codes == 2) @ expected / expected.sum(axis=0), atol=1e-4)
    assert model.log_likelihood == pytest.approx(totals.sum())
    parameter_count = 1 + 2 * (2 + (3 if covariance == "full" else 2) + 2 + 1)
    assert model.candidates[0].bic == pytest.approx(parameter_count * np.log(500) - 2 * totals.sum())


def test_categories_alone_give_the_latent_classes(workspace):
    random = np.random.default_rng(0)
    groups = random.integers(3, size=600)
    columns = workspace.create_points_table(
        np.where(random.random((600, 5)) < 0.7, groups[:, None], random.integers(3, size=(600, 5)))
    )
    model = fit_mixture(workspace, [{"column": name, "category": True} for name in columns], k=range(2, 5))
    assert model.k == 3
    assert adjusted_rand_score(groups, workspace.predict_clusters(model)) > 0.85


def test_districts_of_distant_cities_are_separated(workspace):
    centers = np.array([[52.52, 13.40], [52.52, 13.44], [40.75, -73.99], [40.75, -73.95]])
    points = centers.repeat(200, axis=0) + np.random.default_rng(0).normal(0, 0.002, (800, 2))
    model = fit_mixture(workspace, workspace.create_points_table(points), k=4)
    assert model.sizes == [200] * 4
    assert adjusted_rand_score(np.arange(800) // 200, workspace.predict_clusters(model)) == 1


def test_the_search_on_iris_finds_two_groups():
    _, _, labels = fit_mixture_in_worker(datasets.load_iris().data, k=range(2, 6))
    assert sorted(np.bincount(labels)) == [50, 100]


def test_an_integer_count_adds_no_components():
    points, groups = generate_customers(3000)
    choice, _, labels = fit_mixture_in_worker(points[:, :2], k=range(2, 6), init="kmeans++", n_init=4)
    assert (choice.k, choice.clear) == (2, True)
    assert adjusted_rand_score(groups, labels) == 1


@pytest.mark.parametrize("layout", ["overlapping", "crossing"])
def test_the_search_keeps_groups_that_overlap(layout):
    random = np.random.default_rng(0)
    groups = random.integers(2, size=3000)
    points = random.standard_normal((3000, 2))
    if layout == "overlapping":
        points[:, 0] += 3.5 * groups
    else:
        points *= np.array([[10, 1], [1, 10]])[groups]
    assert fit_mixture_in_worker(points, k=range(1, 4), init="kmeans++", n_init=4)[0].k == 2


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        (np.repeat([0, 1], [990, 10]), {"k": 2}),
        (np.repeat([0, 1, 2, 3], [5, 900, 90, 5]), {"k": 4, "covariance": "tied"}),
        (np.random.default_rng(0).standard_normal(300), {"init": [[0], [1], [1000]]}),
    ],
    ids=["rare_flag", "one_component_per_value", "remote_start"],
)
def test_no_component_is_empty(workspace, values, settings):
    model = fit_mixture(workspace, workspace.create_points_table(values), **settings)
    assert min(model.sizes) > 0
    assert model.converged
    assert np.bincount(workspace.predict_clusters(model)).tolist() == model.sizes


def test_a_mixture_stored_in_format_2_stays_normal_in_its_category_dimensions(workspace):
    points, _ = generate_customers(200)
    workspace.create_points_table(points)
    model = fit_mixture(
        workspace, ["x0", {"expression": DISCRETE_EXPRESSIONS["bool"], "name": "flag"}], k=2, scaling="none"
    )
    variances = np.array([np.diag([900, 1e-3, 0.3, 1e-6]), np.diag([900, 0.3, 1e-3, 1e-6])])
    parameters = {"cluster_of": None, "weights": [0.5, 0.5], "variances": variances.tolist()}
    stored = Model(**{name: getattr(model, name) for name in Model.model_fields} | {"parameters": parameters})

    encoded = np.column_stack([points[:, 0], 1 - points[:, 2], points[:, 2], np.zeros(200)])
    offsets = encoded[:, None] - stored.centroids
    expected = (offsets**2 / np.diagonal(variances, axis1=1, axis2=2)).sum(axis=2).argmin(axis=1)
    assert workspace.predict_clusters(stored) == expected.tolist() != workspace.predict_clusters(model)
