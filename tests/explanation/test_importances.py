import numpy as np
import pytest
from sklearn.preprocessing import scale

from airflow_kmeans import Feature
from tests.support.tables import generate_blobs

CENTERS = [[0, 0, 0], [12, 0, 0], [6, 6, 0]]


def test_importances_are_the_shares_of_the_variance_between_the_clusters(workspace):
    points, _ = generate_blobs(900, CENTERS)
    features = workspace.create_points_table(points)
    model = workspace.fit_model([Feature(column="x0", weight=2), *features[1:]], k=3)
    labels = np.array(workspace.predict_clusters(model))
    scaled = scale(points) * [2, 1, 1]
    between = sum((labels == label).sum() * scaled[labels == label].mean(axis=0) ** 2 for label in range(3))
    assert model.feature_importances == pytest.approx(dict(zip(features, between / between.sum(), strict=True)))


@pytest.mark.parametrize("algorithm", ["kmeans", "gaussian", "ward", "prototypes"])
def test_a_noise_feature_is_named_with_the_advice_to_drop_it(workspace, algorithm):
    features = workspace.create_points_table(generate_blobs(600, CENTERS)[0])
    coin = Feature(expression="['heads', 'tails'][cityHash64(id) % 2 + 1]", name="coin")
    model = workspace.fit_model([*features, coin], k=3, algorithm=algorithm)
    assert model.noise_features == ["x2", "coin"]
    assert model.warnings[-1].startswith("The clusters hardly differ in 'x2', 'coin', so")
    assert "Drop them" in model.warnings[-1]
    assert model.feature_importances["x2"] + model.feature_importances["coin"] < 0.02


def test_a_redundant_feature_and_one_that_marks_a_small_cluster_are_not_noise(workspace):
    points, _ = generate_blobs(20000, [[0, 0, 0], [20, 20, 0]])
    points[:10, 2] += 6
    features = workspace.create_points_table(points * [0.1, 0.1, 1] + np.outer(np.arange(20000) < 10, [50, 0, 0]))
    assert (
        workspace.fit_model(features, k=3, scaling="none", init=[[0, 0, 0], [2, 2, 0], [51, 1, 6]]).noise_features == []
    )


def test_features_in_which_only_the_covariances_of_a_mixture_differ_are_not_noise(workspace):
    points, labels = generate_blobs(2000, [[0, 0, 0, 0], [0, 0, 9, 0]])
    points[:, 1] = points[:, 0] * (2 * labels - 1) + 0.3 * points[:, 1]
    model = workspace.fit_model(workspace.create_points_table(points), k=2, algorithm="gaussian")
    assert model.noise_features == ["x3"]


def test_few_rows_prove_no_feature_to_be_noise(workspace):
    assert workspace.fit_model(workspace.create_points_table(generate_blobs(60, CENTERS)[0]), k=3).noise_features == []
