"""A run keeps the published clusters until a refit lowers their cost by `min_improvement`."""

import numpy as np
import pytest

from airflow_kmeans import Execution, Feature, Refresh, Registry
from airflow_kmeans.algorithms.clusters import SampleAssignment
from airflow_kmeans.model.assessment import find_far_points
from tests.support.tables import generate_blobs

CENTERS = np.array([(0.0, 0), (12, 0), (0, 12)])
each_algorithm = pytest.mark.parametrize("algorithm", ["kmeans", "gaussian", "prototypes", "ward"])


def fit_points(workspace, points, **settings):
    return workspace.fit_model(workspace.create_points_table(points), **{"k": 3} | settings)


def assert_same_clusters(model, published):
    assert model.cluster_ids == published.cluster_ids
    np.testing.assert_array_equal(model.scaled_centroids, published.scaled_centroids)
    assert model.space.model_dump() == published.space.model_dump()


@each_algorithm
def test_similar_rows_keep_the_clusters_and_get_fresh_sizes_and_labels(workspace, algorithm):
    points, truth = generate_blobs(1600, CENTERS, seed=1)
    earlier_points = CENTERS[truth[:1500]] + np.random.default_rng(0).standard_normal((1500, 2))
    first = fit_points(workspace, earlier_points, algorithm=algorithm, id_column="id")
    second = fit_points(workspace, points, algorithm=algorithm, id_column="id")

    assert (second.version, second.published, second.clusters_kept) == (2, True, True)
    assert "clusters of version 1 were kept" in second.choice.reason
    assert_same_clusters(second, first)
    assert sorted(second.sizes) == sorted(np.bincount(truth))
    labels = workspace.query_column("SELECT cluster FROM kmeans_current_labels_model ORDER BY id")
    assert labels == workspace.predict_clusters(first)
    assert second.drift.moved_share == 0
    assert second.sse == pytest.approx((((points - second.centroids[labels]) * second.space.factor) ** 2).sum())


@each_algorithm
def test_a_refit_that_earns_its_cost_replaces_the_clusters(workspace, algorithm):
    fit_points(workspace, generate_blobs(900, CENTERS)[0], algorithm=algorithm)
    shifted = CENTERS + np.array([(0, 0), (1.2, 0), (0, 0)])
    second = fit_points(workspace, generate_blobs(900, shifted, seed=1)[0], algorithm=algorithm)

    assert not second.clusters_kept
    assert second.assessment.improvement > 0.1
    assert second.centroids[:, 0].max() == pytest.approx(13.2, abs=0.2)


def test_the_improvement_is_the_share_of_the_cost_that_a_refit_saves(workspace):
    first = fit_points(workspace, generate_blobs(900, CENTERS)[0])
    points, truth = generate_blobs(900, CENTERS + 0.1, seed=1)
    second = fit_points(workspace, points, refresh=Refresh(min_improvement=0.5))

    def compute_cost(centroids):
        return (((points[:, None] - centroids) * first.space.factor) ** 2).sum(axis=2).min(axis=1).sum()

    means = np.array([points[truth == index].mean(axis=0) for index in range(3)])
    assert second.assessment.improvement == pytest.approx(1 - compute_cost(means) / compute_cost(first.centroids))
    assert second.assessment.cost_ratio == pytest.approx(compute_cost(first.centroids) / first.sse)


@pytest.mark.parametrize("change", [{"refresh": Refresh(min_improvement=0)}, {"scaling": "robust"}])
def test_a_margin_of_zero_or_another_setting_gives_a_refit(workspace, change):
    fit_points(workspace, generate_blobs(900, CENTERS)[0])
    points, truth = generate_blobs(900, CENTERS, seed=1)
    second = fit_points(workspace, points, **change)

    assert not second.clusters_kept
    means = [points[truth == index].mean(axis=0) for index in range(3)]
    np.testing.assert_allclose(np.sort(second.centroids, axis=0), np.sort(means, axis=0))


@each_algorithm
def test_one_far_row_is_an_outlier_and_takes_no_cluster_or_name(workspace, algorithm):
    points = generate_blobs(1500, CENTERS)[0]
    first = fit_points(workspace, points, algorithm=algorithm, id_column="id")
    names = dict(zip(first.cluster_ids, "abc", strict=True))
    Registry(workspace.client, workspace.database).name_clusters("model", names)
    damaged = points.copy()
    damaged[7, 0] = 9999
    second = fit_points(workspace, damaged, algorithm=algorithm, id_column="id")

    assert (second.published, second.names, second.assessment.far_row_count) == (True, names, 1)
    assert_same_clusters(second, first)
    assert workspace.query_column("SELECT kmeans_outlier FROM kmeans_current_rows_model WHERE id = 7") == [True]
    repaired = fit_points(workspace, points, algorithm=algorithm, id_column="id")
    assert (repaired.published, repaired.names, repaired.sizes) == (True, names, first.sizes)


@pytest.mark.parametrize("read", ["auto", "in_place"])
def test_a_refit_ignores_far_rows(workspace, read):
    first = fit_points(workspace, generate_blobs(900, CENTERS)[0], execution=Execution(read=read))
    points, truth = generate_blobs(900, CENTERS + 0.7, seed=1)
    damaged = np.vstack([points, [(9999, 0), (0, -9999)]])
    second = fit_points(workspace, damaged, execution=Execution(read=read))

    assert (second.clusters_kept, second.published, second.rows) == (False, True, 902)
    assert second.cluster_ids == first.cluster_ids
    means = [points[truth == index].mean(axis=0) for index in range(3)]
    np.testing.assert_allclose(np.sort(second.centroids, axis=0), np.sort(means, axis=0))


def test_a_search_keeps_its_clusters_until_another_k_stands_out(workspace):
    first = fit_points(workspace, generate_blobs(900, CENTERS)[0], k=range(2, 7))
    second = fit_points(workspace, generate_blobs(900, CENTERS, seed=1)[0], k=range(2, 7))
    third = fit_points(workspace, generate_blobs(1200, [*CENTERS, (12, 12)], seed=2)[0], k=range(2, 7))

    assert_same_clusters(second, first)
    assert [(candidate.k, candidate.estimated) for candidate in second.candidates] == [(k, k != 3) for k in range(2, 7)]
    assert (third.k, third.clusters_kept) == (4, False)


def test_a_feature_that_was_constant_counts_once_it_varies(workspace):
    points = generate_blobs(900, CENTERS)[0]
    first = fit_points(workspace, np.c_[points, np.zeros(900)])
    second = fit_points(workspace, np.c_[points, np.arange(900) % 2])

    assert (first.space.factor[2], second.clusters_kept) == (0, False)
    assert second.space.factor[2] == pytest.approx(2)


@pytest.mark.parametrize("settings", [{"missing": "fill"}, {"outliers": "drop"}, {"distance": "manhattan"}])
def test_the_clusters_are_kept_under_each_preparation(workspace, settings):
    features = ["x0", Feature(expression="exp(x1 / 4)", log=True), Feature(expression="toString(x0 > 6)")]
    workspace.create_points_table(generate_blobs(1500, CENTERS)[0])
    first = workspace.fit_model(features, k=3, **settings)
    workspace.create_points_table(generate_blobs(1500, CENTERS, seed=1)[0])
    second = workspace.fit_model(features, k=3, **settings)

    assert_same_clusters(second, first)
    assert second.sizes == np.bincount(workspace.predict_clusters(first)).tolist()


def test_every_id_of_a_growing_table_has_a_label_under_ward(workspace):
    points = np.random.default_rng(0).random((360, 2))
    for row_count in range(300, 361, 10):
        assert fit_points(workspace, points[:row_count], algorithm="ward", k=4, id_column="id").published
        assert workspace.query_column("SELECT count() FROM kmeans_current_labels_model") == [row_count]


@pytest.mark.parametrize(("far_count", "far_distance", "expected"), [(3, 1000, 3), (3, 4, 0), (40, 1000, 0)])
def test_only_a_handful_of_very_far_rows_is_set_aside(far_count, far_distance, expected):
    distances = np.r_[np.linspace(0, 1, 2000), np.full(far_count, far_distance)]
    weights = np.ones(len(distances))
    assignment = SampleAssignment(np.zeros(len(distances), int), weights, distances**2, distances)
    assert find_far_points(assignment, len(distances)).sum() == expected
