"""The assignment scan against NumPy."""

from functools import reduce

import numpy as np
import pytest

from airflow_kmeans.algorithms.base import POINT_SUMS, UpdateAggregates
from airflow_kmeans.algorithms.kmeans.centroids import Centroids
from airflow_kmeans.algorithms.kmeans.distances import Euclidean
from airflow_kmeans.algorithms.statistics import ClusterStatistics
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.features.space import Space
from airflow_kmeans.scans.assignment import ClusterRequest, EarlierVersion, ScanOptions, assign_rows, scan_assignment
from airflow_kmeans.scans.preparation import SourceProfiler
from airflow_kmeans.scans.source import open_training_source
from tests.support import reference
from tests.support.tables import generate_blobs

CENTROIDS = np.array([[0.0, 0], [6, 1], [1, 7]])
POINTS, _ = generate_blobs(20_000, CENTROIDS)
WEIGHTS = np.random.default_rng(1).integers(1, 4, len(POINTS))


def build_clusters(centroids):
    return Centroids(centroids=centroids, distance=Euclidean())


@pytest.fixture
def db(workspace):
    return Connection(workspace.client)


@pytest.fixture
def relation(workspace, db):
    spec = workspace.build_spec(workspace.create_points_table(POINTS, weights=WEIGHTS), k=3, weight="w")
    source = open_training_source(db, spec, None)
    return source.build_relation(Space.from_encodings(SourceProfiler(db, source, spec).detect_encodings(None)), "w")


def test_statistics_by_key_merge_into_those_of_all_rows(db, relation):
    centroid_sets = [CENTROIDS, np.vstack([CENTROIDS[:2] + 0.5, [[99, 99]], CENTROIDS[2:]])]
    earlier_centroids = CENTROIDS[1:]
    aggregates = UpdateAggregates({POINT_SUMS: relation.point_sums})
    requests = [
        ClusterRequest(build_clusters(centroids), aggregates, build_clusters(centroids + 1), np.ones(len(centroids)))
        for centroids in centroid_sets
    ]
    earlier = EarlierVersion(1, build_clusters(earlier_centroids), relation.vector, "id % 10 > 0", earlier_centroids)
    options = ScanOptions(np.zeros(2), earlier, relation.vector)
    parts = scan_assignment(db, relation, requests, options, ["x0 > 3", "toString(id % 2)"])
    merged_sets = [reduce(ClusterStatistics.merge, statistics) for statistics in zip(*parts.values(), strict=True)]
    whole_sets = assign_rows(db, relation, requests, options)
    earlier_labels = np.where(np.arange(len(POINTS)) % 10, reference.find_nearest(POINTS, earlier_centroids), -1)

    assert len(parts) == 4
    for centroids, merged, whole in zip(centroid_sets, merged_sets, whole_sets, strict=True):
        labels = reference.find_nearest(POINTS, centroids)
        memberships = np.eye(len(centroids))[labels].T * WEIGHTS
        costs = ((POINTS - centroids[labels]) ** 2).sum(axis=1)
        earlier_costs = np.where(earlier_labels < 0, costs, ((POINTS - earlier_centroids[earlier_labels]) ** 2).sum(1))
        pairs, pair_counts = np.unique(np.c_[earlier_labels, labels], axis=0, return_counts=True)
        for statistics in (merged, whole):
            np.testing.assert_array_equal(statistics.sizes, (memberships > 0).sum(axis=1))
            np.testing.assert_array_equal(statistics.weights, memberships.sum(axis=1))
            np.testing.assert_allclose(statistics.costs, memberships @ costs)
            np.testing.assert_allclose(statistics.sums[POINT_SUMS], memberships @ POINTS)
            np.testing.assert_allclose(statistics.source_sums[:, 0], memberships @ POINTS)
            np.testing.assert_array_equal(statistics.cross_table.cells, np.c_[pairs, pair_counts])
            assert statistics.cross_table.earlier_cost == pytest.approx(WEIGHTS @ earlier_costs)
            assert statistics.baseline == pytest.approx(WEIGHTS @ (POINTS**2).sum(axis=1))
            assert statistics.moved == (labels != reference.find_nearest(POINTS, centroids + 1)).sum()
        np.testing.assert_array_equal(merged.histogram.compute_quantiles(0.99), whole.histogram.compute_quantiles(0.99))


@pytest.mark.parametrize(("reference_error", "tolerance"), [(1.02, 0.003), (0.7, 0.01), (3, 0.05)])
def test_outlier_distances_match_numpy_even_with_a_wrong_reference(db, relation, reference_error, tolerance):
    labels = reference.find_nearest(POINTS, CENTROIDS)
    distances = np.linalg.norm(POINTS - CENTROIDS[labels], axis=1)
    expected = np.array(
        [np.quantile(distances[labels == label].repeat(WEIGHTS[labels == label]), 0.99) for label in range(3)]
    )
    request = ClusterRequest(build_clusters(CENTROIDS), reference_distances=expected * reference_error)
    (statistics,) = assign_rows(db, relation, [request])
    np.testing.assert_allclose(statistics.summarize(0.01).outlier_distances, expected, rtol=tolerance)
