import numpy as np
import pytest
from sklearn.metrics.pairwise import cosine_distances
from sklearn.preprocessing import normalize

from airflow_kmeans import Feature, KMeansError
from tests.support import reference
from tests.support.points import assert_model_describes
from tests.support.tables import generate_blobs

EXACT = {"distance": "cosine", "moved_threshold": 1, "id_column": "id"}


def generate_directions(rows):
    points, _ = generate_blobs(rows, [[3, 0, 1], [0, 3, 1], [-2, 1, -2]])
    return points * np.random.default_rng(1).lognormal(size=(rows, 1))


def assert_spherical(workspace, model, points, weights=1):
    units, costs = normalize(points), cosine_distances(points, model.scaled_centroids)
    assert_model_describes(workspace, model, units, weights, costs)
    sums = [(units.T * weights)[:, costs.argmin(axis=1) == index].sum(axis=1) for index in range(model.k)]
    np.testing.assert_allclose(model.scaled_centroids, normalize(sums), atol=1e-9)
    np.testing.assert_allclose(
        workspace.query_column("SELECT distance FROM kmeans_labels_model ORDER BY id"), costs.min(1), 0, 1e-9
    )


def test_length_does_not_count_and_a_row_of_zeros_is_skipped(workspace):
    model = workspace.fit_model(workspace.create_points_table([[1, 0], [0, 100], [0, 0]]), k=1, distance="cosine")
    np.testing.assert_allclose(model.centroids, [[0.5**0.5, 0.5**0.5]])
    assert model.sse == pytest.approx(2 * (1 - 0.5**0.5))
    assert (model.rows, model.skipped_rows, workspace.predict_clusters(model)) == (2, 1, [0, 0, None])
    assert "1 are all zeros" in model.warnings[0]


def test_float32_arrays_of_any_magnitude_with_row_weights(workspace):
    points, weights = generate_directions(300).astype("f4"), np.random.default_rng(2).uniform(0.1, 3, 300)
    points[:2] *= np.float32([[1e-30], [1e30]])
    features = workspace.create_points_table(points, packed=True, weights=weights)
    model = workspace.fit_model(features, k=3, weight="w", execution={"read": "in_place"}, **EXACT)
    assert_spherical(workspace, model, points / abs(points.astype(float)).max(axis=1, keepdims=True), weights)


def test_scaling_and_feature_weights_come_before_the_direction(workspace):
    points = generate_directions(300) + 50
    workspace.create_points_table(points)
    model = workspace.fit_model([Feature(column="x0", weight=3), "x1", "x2"], k=3, scaling="standard", **EXACT)
    assert_spherical(workspace, model, reference.standardize_points(points) * [3, 1, 1])


def test_a_row_that_scaling_puts_at_the_origin_is_skipped_and_explained(workspace):
    model = workspace.fit_model(
        workspace.create_points_table([[0.1, 0], [0.3, 0.7], [0.9, 2]]), k=2, distance="cosine", scaling="robust"
    )
    assert workspace.predict_clusters(model) == [0, None, 1]
    assert "1 are all zeros" in model.warnings[0]


def test_opposite_rows_keep_a_direction(workspace):
    model = workspace.fit_model(workspace.create_points_table([[1, 0], [-1, 0]]), k=1, distance="cosine")
    assert (np.linalg.norm(model.centroids), model.sse) == pytest.approx((1, 2))


def test_rows_of_one_direction_are_one_point(workspace):
    with pytest.raises(KMeansError, match="K=2 needs 2 distinct points"):
        workspace.fit_model(workspace.create_points_table([[1, 0], [5, 0]]), k=2, distance="cosine")
