"""Every kernel and every way of skipping gives the steps of plain Lloyd."""

import uuid
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from airflow_kmeans.algorithms.base import POINT_SUMS, UpdateAggregates
from airflow_kmeans.algorithms.kmeans.algorithm import update_centroids
from airflow_kmeans.algorithms.kmeans.centroids import Centroids
from airflow_kmeans.algorithms.kmeans.distances import Euclidean
from airflow_kmeans.algorithms.kmeans.region import CANDIDATES_FROM_K, Region
from airflow_kmeans.algorithms.points import Points
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.location import Location
from airflow_kmeans.clickhouse.scratch import Scratch
from airflow_kmeans.features.relation import COMPILE_FROM_ROWS, PointRelation
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.features.vector import Part, Vector
from airflow_kmeans.scans.assignment import ClusterRequest, assign_rows
from airflow_kmeans.scans.condense import condense
from airflow_kmeans.scans.sample import SampleScanner
from tests.support import reference
from tests.support.tables import generate_blobs


def generate_near_ties(seed, width, k, offset):
    """Two nearby sets of centroids far from the origin, and points of which many all but tie under one of them."""
    random = np.random.default_rng(seed)
    previous = 3 * random.standard_normal((k, width))
    current = previous + 0.05 * random.standard_normal((k, width))
    points = [previous[np.arange(300) % k] + random.standard_normal((300, width)), current]
    for centroids in (previous, current):
        first, second = centroids[random.integers(k, size=(2, 100))]
        perturbation = random.choice([-1, 1], (100, 1)) * max(1e-11, offset * 1e-14)
        points.append((first + second) / 2 + perturbation * (first - second))
    points, previous, current = np.vstack(points) + offset, previous + offset, current + offset
    is_decidable = np.ones(len(points), bool)
    for centroids in (previous, current):  # closer than this, NumPy's own rounding would decide
        squares = np.sort(reference.compute_squared_distances(points, centroids), axis=1)
        is_decidable &= squares[:, 1] - squares[:, 0] > 1e-14 * squares[:, 1]
    return points[is_decidable], previous, current, random.uniform(0.5, 3, is_decidable.sum())


def create_relation(workspace, points, weights, kernel):
    features = workspace.create_points_table(points, packed=kernel == "array", weights=weights)
    parts = [Part("vector", points.shape[1], is_array=True)] if kernel == "array" else map(Part, features)
    size = {"compiled": COMPILE_FROM_ROWS, "scalars": COMPILE_FROM_ROWS - 1}.get(kernel, len(points))
    return PointRelation(Location(table="data"), "1", Vector(tuple(parts)), size, None if weights is None else "w")


def condense_twice(scratch, purpose, relation, region):
    wide = condense(scratch, f"{purpose}_wide", relation, replace(region, radii=3 * region.radii))
    return condense(scratch, purpose, wide, region)


def build_clusters(centroids):
    return Centroids(centroids=centroids, distance=Euclidean())


def scan_statistics(db, relation, centroids, previous=None):
    request = ClusterRequest(build_clusters(centroids), UpdateAggregates({POINT_SUMS: relation.point_sums}), previous)
    return assign_rows(db, relation, [request])[0]


@pytest.mark.parametrize("shortcut", [None, condense, condense_twice, "worker"])
@settings(max_examples=3)
@given(
    seed=st.integers(0, 10**6),
    width=st.integers(1, 8),
    k=st.integers(2, 12),
    offset=st.sampled_from([0, 20_000, 1e8]),
    weighted=st.booleans(),
    kernel=st.sampled_from(["array", "scalars", "compiled"]),
)
@example(seed=0, width=30, k=12, offset=1e8, weighted=True, kernel="joined")
@example(seed=1, width=6, k=64, offset=20_000, weighted=False, kernel="scalars")
@example(seed=2, width=8, k=130, offset=1e8, weighted=True, kernel="array")
def test_a_step_equals_numpy_near_ties_and_far_from_the_origin(
    workspace, shortcut, seed, width, k, offset, weighted, kernel
):
    points, previous, current, weights = generate_near_ties(seed, width, k, offset)
    labels, weights = reference.find_nearest(points, current), weights if weighted else None
    assume(len(set(labels)) == k)
    db = Connection(workspace.client)
    relation = create_relation(workspace, points, weights, kernel)
    if callable(shortcut):
        anchors = (previous + current) / 2  # the tightest region that holds both
        region = Region(anchors, np.linalg.norm([current - anchors, previous - anchors], axis=2).max(axis=0))
        relation = shortcut(Scratch(db, workspace.database, uuid.uuid4().hex), "quick", relation, region)

    if shortcut == "worker":
        sample = Sample(points, np.ones(len(points)) if weights is None else weights)
        scanner = SampleScanner(db, Points(sample), None)
        statistics = scanner.compute_statistics(build_clusters(current), build_clusters(previous), points.mean(axis=0))
    else:
        statistics = scan_statistics(db, relation, current, build_clusters(previous))
    updated = update_centroids(current, statistics, None, Euclidean()).parameters

    assert statistics.moved == (labels != reference.find_nearest(points, previous)).sum()
    assert statistics.sizes.tolist() == np.bincount(labels).tolist()
    rounding = 1e-12 + offset * 1e-14
    np.testing.assert_allclose(updated, reference.run_lloyd(points, current, 1, weights)[0][0], rtol=0, atol=rounding)
    sse = reference.compute_sse(points, current, 1 if weights is None else weights)
    assert statistics.sse == pytest.approx(sse, rel=10 * rounding)


@pytest.mark.parametrize("k", [2, CANDIDATES_FROM_K])
def test_an_exact_tie_goes_to_the_lowest_index(workspace, k):
    points, centroids = np.array([[0.0], [1], [1], [2]]), np.array([[2.0], [0], *[[99]] * (k - 2)])
    db, relation = Connection(workspace.client), create_relation(workspace, points, None, "scalars")
    condensed = condense(Scratch(db, workspace.database, "run"), "quick", relation, Region(centroids, np.zeros(k)))
    for scanned in (relation, condensed):
        assert scan_statistics(db, scanned, centroids).sizes[:2].tolist() == [3, 1]
    assert Points(Sample(points, np.ones(4))).assign_exactly(centroids).cluster.tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("k", "width", "dtype", "offset", "scale"),
    [(48, 32, "f8", 1e8, 1), (130, 40, "f4", 0, 1), (16, 13, "f8", 50, 1e-30), (20, 10, "f8", 0, 1e40)],
)
def test_float32_changes_only_near_ties_at_any_shift_and_scale(workspace, k, width, dtype, offset, scale):
    if not workspace.client.min_version("26.8"):
        pytest.skip("assignCentroid came with ClickHouse 26.8")
    points, _, centroids, _ = generate_near_ties(0, width, k, offset)
    far_point = np.full(width, 1e37 if dtype == "f4" else 1e100)
    points, centroids = np.vstack([points * scale, far_point]).astype(dtype), centroids * scale
    relation = replace(create_relation(workspace, points, None, "array"), release=(26, 8))
    assignment = build_clusters(centroids).allow_float32().assign(relation)
    columns = {"cluster": assignment.cluster, "cost": assignment.cost}
    query = relation.build_select(columns, definitions=assignment.definitions, order_by=["id"])

    replies = [Connection(workspace.client).query_rows(query, {"max_block_size": size}) for size in (7, 1000)]

    assert "assignCentroid" in query
    assert replies[0] == replies[1]
    clusters, costs = np.array([list(row.values()) for row in replies[0]]).T
    squares = reference.compute_squared_distances(points, centroids)
    np.testing.assert_allclose(costs, squares[np.arange(len(points)), clusters.astype(int)], rtol=1e-12)
    origin = np.median(centroids, axis=0)
    lengths = np.linalg.norm(points - origin, axis=1) + np.linalg.norm(centroids - origin, axis=1).max()
    assert (costs - squares.min(axis=1) <= width * 2.0**-22 * lengths**2).all()


def test_centroids_that_float32_cannot_resolve_keep_float64():
    centroids = np.random.default_rng(0).standard_normal((40, 8))
    assert build_clusters(centroids + 1e6).allow_float32().float32_frame
    centroids[:10] += 1e6
    assert not build_clusters(centroids).allow_float32().float32_frame


def test_a_merged_row_keeps_its_scatter_if_it_can_move_in_the_next_region(workspace):
    points, _ = generate_blobs(900, [[0, 0], [10, 0], [90, 90]])
    centroids, db = np.array([[0.0, 0], [10, 0], [90, 90]]), Connection(workspace.client)
    scratch, relation = Scratch(db, workspace.database, "run"), create_relation(workspace, points, None, "scalars")
    once = condense(scratch, "once", relation, Region(centroids, np.full(3, 0.1)))
    again = condense(scratch, "again", once, Region(centroids, np.full(3, 8.0)))

    assert once.size < 10
    assert scan_statistics(db, again, centroids).sse == pytest.approx(
        reference.compute_sse(points, centroids), rel=1e-12
    )
