import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from airflow_kmeans import Feature
from airflow_kmeans.algorithms.kmeans.centroids import Centroids
from airflow_kmeans.algorithms.kmeans.distances import get_distance
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.location import Location
from airflow_kmeans.features.relation import PointRelation
from airflow_kmeans.features.vector import Part, Vector
from airflow_kmeans.scans.medians import scan_medians
from tests.support import reference
from tests.support.points import assert_model_describes
from tests.support.tables import assert_same_model, generate_blobs

UNSCALED = {"distance": "manhattan", "scaling": "none", "moved_threshold": 1}


def compute_medians(points, centroids):
    labels = cdist(points, centroids, "cityblock").argmin(axis=1)
    return np.array([np.median(points[labels == index], axis=0) for index in range(len(centroids))])


def generate_skewed_points(rows):
    """Two continuous dimensions, and one of small whole numbers with many ties."""
    points, _ = generate_blobs(rows, [[0, 0, 2], [3, 1, 0], [1, 4, 5]])
    return np.c_[np.exp(points[:, 0] / 2), points[:, 1], points[:, 2].round()]


def query_medians(workspace, points, centroids, weights=None):
    workspace.create_points_table(points, packed=True, weights=weights)
    vector = Vector((Part("vector", points.shape[1], is_array=True),))
    relation = PointRelation(Location(table="data"), "1", vector, len(points), None if weights is None else "w")
    clusters = Centroids(centroids=centroids, distance=get_distance("manhattan"))
    return scan_medians(Connection(workspace.client), relation, clusters, exact=True)


EXTREME_FLOATS = st.floats(-1e100, 1e100) | st.sampled_from([0.0, -0.0, 1, 1 + 2e-16, 1e-320, 5e-324, 1e8, 1e8 + 1e-7])


@settings(max_examples=20)
@given(
    st.lists(st.tuples(EXTREME_FLOATS, st.integers(1, 4)), min_size=1, max_size=30),
    EXTREME_FLOATS,
    st.sampled_from([1, 0.1]),
)
def test_a_weighted_median_is_that_of_repeated_rows_from_any_start(workspace, rows, start, unit):
    values, copies = map(np.array, zip(*rows, strict=True))
    medians = query_medians(workspace, values[:, None], np.array([[start]], float), copies * unit)
    assert medians.item() == np.median(values.repeat(copies))


def test_more_medians_than_one_query_holds(workspace):
    points = np.random.default_rng(0).normal(size=(60, 1700))
    np.testing.assert_array_equal(query_medians(workspace, points, points[:10]), compute_medians(points, points[:10]))


@pytest.mark.parametrize(("packed", "read"), [(False, "snapshot"), (True, "in_place")])
def test_every_step_is_that_of_k_medians(workspace, packed, read):
    points = generate_skewed_points(2000).astype("f4").astype(float)
    features, expected = workspace.create_points_table(points.astype("f4"), packed=packed), points[:3]
    model = workspace.fit_model(
        features, init=expected, max_iterations=3, id_column="id", execution={"read": read}, **UNSCALED
    )
    for _ in range(3):
        expected = compute_medians(points, expected)
    np.testing.assert_array_equal(model.centroids, expected)
    assert_model_describes(workspace, model, points, costs=cdist(points, expected, "cityblock"))


def test_scaled_numbers_beside_a_category(workspace):
    points = generate_skewed_points(500)
    features = [*workspace.create_points_table(points), Feature(expression="x1 > 1 ? 'high' : 'low'")]
    model = workspace.fit_model(features, k=3, distance="manhattan", moved_threshold=1)
    scaled = np.c_[reference.standardize_points(points), points[:, 1] > 1, points[:, 1] <= 1, np.zeros(500)]
    np.testing.assert_allclose(model.scaled_centroids, compute_medians(scaled, model.scaled_centroids), atol=1e-9)


def test_an_empty_cluster_is_refilled(workspace):
    model = workspace.fit_model(workspace.create_points_table([0, 1, 10, 11, 20, 21]), init=[0, 10, 500], **UNSCALED)
    assert (model.centroids.ravel().tolist(), model.sse) == ([0.5, 10.5, 20.5], 3)


def test_a_sampled_table_ends_on_exact_medians_whatever_the_order_and_threads(workspace):
    points = generate_skewed_points(155_000)[:, 1:]
    weights = np.full(len(points), 7)  # the total exceeds the weight up to which every step has exact medians
    settings = {"k": 2, "weight": "w", **UNSCALED}
    model = workspace.fit_model(workspace.create_points_table(points, weights=weights), **settings)
    np.testing.assert_array_equal(model.centroids, compute_medians(points, model.centroids))
    features = workspace.create_points_table(points[::-1], weights=weights)
    assert_same_model(model, workspace.fit_model(features, name="again", execution={"max_threads": 1}, **settings))
