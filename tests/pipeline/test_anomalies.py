"""The outlier flag and the anomaly score."""

import numpy as np
import pytest

from tests.support.tables import generate_blobs


def query_scores(workspace):
    columns = "kmeans_cluster, kmeans_outlier, kmeans_anomaly"
    return map(
        np.array,
        zip(*workspace.query_rows(f"SELECT {columns} FROM kmeans_current_rows_model ORDER BY id"), strict=True),
    )


@pytest.mark.parametrize("share", [0.01, 0.1])
def test_scores_compare_between_a_tight_and_a_wide_cluster(workspace, share):
    tight, wide = generate_blobs(2000, [[0, 0]], spread=0.01)[0], generate_blobs(2000, [[100, 0]], spread=5, seed=1)[0]
    workspace.fit_model(
        workspace.create_points_table(np.vstack([tight, wide])), k=2, scaling="none", outlier_share=share
    )
    clusters, flagged, anomaly = query_scores(workspace)

    for cluster, points in enumerate((tight, wide)):
        distances = np.linalg.norm(points - points.mean(axis=0), axis=1)
        np.testing.assert_allclose(anomaly[clusters == cluster], distances / np.quantile(distances, 1 - share))
    assert flagged.tolist() == (anomaly > 1).tolist()
    assert flagged.mean() == pytest.approx(share)


def test_rows_that_took_a_far_cluster_to_themselves_are_the_most_anomalous(workspace):
    points = np.vstack([generate_blobs(5000, [[0, 0], [6, 0]])[0], generate_blobs(20, [[0, 90]])[0]])
    model = workspace.fit_model(workspace.create_points_table(points), k=3, scaling="none")
    _, flagged, anomaly = query_scores(workspace)

    assert min(model.sizes) == 20
    assert sorted(np.argsort(-anomaly)[:20]) == list(range(5000, 5020))
    assert flagged[5000:].all()


def test_trips_whose_meter_ran_all_night_are_the_most_anomalous_by_default(workspace):
    random = np.random.default_rng(0)
    miles = random.gamma(2, 1.5, 5000)
    minutes = np.r_[random.uniform(600, 1440, 20), miles[20:] * random.uniform(3, 7, 4980)]
    workspace.fit_model(workspace.create_points_table(np.c_[miles, minutes]), k=5)
    _, flagged, anomaly = query_scores(workspace)

    assert sorted(np.argsort(-anomaly)[:20]) == list(range(20))
    assert flagged[:20].all()


def test_a_small_cluster_that_is_not_tiny_is_no_anomaly(workspace):
    points = np.vstack([generate_blobs(4000, [[0, 0], [9, 0]])[0], generate_blobs(100, [[0, 90]])[0]])
    workspace.fit_model(workspace.create_points_table(points), k=3, scaling="none")
    _, flagged, _ = query_scores(workspace)
    assert flagged[4000:].sum() == 1


def test_a_cluster_of_equal_rows_gives_finite_scores(workspace):
    workspace.fit_model(workspace.create_points_table([0] * 50 + [9] * 50), k=2, scaling="none")
    workspace.execute_statements("INSERT INTO data VALUES (100, 1, 1)")
    _, flagged, anomaly = query_scores(workspace)
    assert (anomaly.tolist(), flagged.sum()) == ([0] * 100 + [1], 1)
