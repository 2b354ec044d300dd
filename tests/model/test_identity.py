from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from airflow_kmeans.algorithms.statistics import CrossTable
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.model.comparison import compare_models, compute_changed_share
from airflow_kmeans.model.drift import Move
from airflow_kmeans.model.identity import assign_cluster_ids
from tests.model.builders import build_model, seeds


def build_cross_table(*cells, earlier_cost=1, cost=1):
    return CrossTable(version=1, cells=cells, earlier_cost=earlier_cost, cost=cost)


def continue_model(predecessor, centers, *, spread=0.5, next_id=100, named_ids=()):
    """Return the version after `predecessor` that has a cluster of 100 rows at each of `centers`."""
    centers = np.array(centers, float).reshape(len(centers), -1)
    labels = np.repeat(range(len(centers)), 100)
    points = centers[labels] + np.random.default_rng(0).normal(0, spread, (len(labels), centers.shape[1]))
    counts = Counter(zip(cdist(points, predecessor.centroids).argmin(axis=1).tolist(), labels.tolist(), strict=True))
    cross_table = build_cross_table(*((*pair, count) for pair, count in sorted(counts.items())))
    model = build_model(centers, radius=spread * np.sqrt(centers.shape[1]), version=0)
    return assign_cluster_ids(model, predecessor, cross_table, next_id, Sample(points, np.ones(len(points))), named_ids)


def test_a_new_topic_does_not_inherit_the_id_of_a_topic_that_stopped():
    topics = np.eye(4, 384)
    topics[3, 2] = 0.3  # all rows of the new topic are nearest to the one that stopped
    model = continue_model(build_model(topics[:3], radius=1.2), topics[[0, 1, 3]], spread=0.06)
    assert list(map(str, model.drift.events)) == ["Cluster 100 is new.", "Cluster 2 has vanished."]


def test_clusters_with_one_mean_keep_their_ids_when_it_moves():
    old = build_model([0, 0.01], radius=np.array([1, 5]))
    new = build_model([0.2, 0.1], radius=np.array([5, 1]), version=0)
    model = assign_cluster_ids(new, old, build_cross_table((0, 1, 100), (1, 0, 100)), next_id=2)
    assert (model.cluster_ids, model.radii.tolist()) == ([0, 1], [1, 5])


@pytest.mark.parametrize(("center", "expected_id"), [(40.1, 2), (43, 101)])
def test_a_retired_id_returns_only_to_the_same_members(center, expected_id):
    without = continue_model(build_model([0, 20, 40]), [0, 20])
    assert continue_model(without, [0, 20, center], next_id=101).cluster_ids == [0, 1, expected_id]


def test_a_cluster_that_drifts_to_the_position_of_a_retired_one_keeps_its_id():
    model = build_model([0, 20, 40])
    for center in range(20, 41):
        model = continue_model(model, [0, center], spread=2)
    assert model.cluster_ids == [0, 1]


def test_a_named_cluster_returns_after_more_retirements_than_are_stored():
    model = build_model([0, 20, 40])
    for step in range(30):
        model = continue_model(model, [0, 20, (-2) ** step * 100], next_id=100 + step, named_ids={2})
    assert len(model.earlier_partitions) == 20
    assert continue_model(model, [0, 20, 40], next_id=200, named_ids={2}).cluster_ids == [0, 1, 2]


def test_a_model_without_a_predecessor_gets_unused_ids_and_no_drift():
    model = assign_cluster_ids(build_model([0, 10], version=0), None, None, next_id=5)
    assert (model.cluster_ids, model.drift) == ([5, 6], None)


def test_the_drift_reports_shifts_flows_and_the_cost_of_the_predecessor():
    old = build_model([0, 10], cluster_ids=[3, 7])
    new = build_model([10.5, 0], sizes=[150, 50], version=0, sse=40)
    cross_table = build_cross_table((-1, 0, 10), (0, 0, 20), (0, 1, 50), (1, 0, 120), earlier_cost=30, cost=20)
    model = assign_cluster_ids(new, old, cross_table, next_id=8)

    assert (model.cluster_ids, model.sizes) == ([3, 7], [50, 150])
    drift = model.drift
    assert [(flow.source, flow.target, flow.rows) for flow in drift.flows] == [
        (None, 7, 10),
        (3, 7, 20),
        (3, 3, 50),
        (7, 7, 120),
    ]
    assert [(shift.cluster_id, shift.shift, shift.share) for shift in drift.shifts] == [(3, 0, 0.25), (7, 0.5, 0.75)]
    assert (drift.published_sse, drift.max_shift, drift.moved_share, drift.events) == (60, 0.5, 0.15, ())


@pytest.mark.parametrize(("version", "own_id", "expected_id"), [(0, 4, 9), (2, 4, 4), (2, 1, 9)])
def test_only_a_stored_version_keeps_the_free_id_of_an_unmatched_cluster(version, own_id, expected_id):
    new = build_model([0, 100], cluster_ids=[0, own_id], version=version)
    model = assign_cluster_ids(new, build_model([0, 10]), build_cross_table((0, 0, 1), (1, 1, 1)), next_id=9)
    assert model.cluster_ids == [0, expected_id]


def test_tiers_keep_their_ranks_and_pass_no_id_to_other_models():
    tiers = build_model([0, 10], settings={"tiers": "x0"}, version=0)
    plain = build_model([0, 10], cluster_ids=[4, 5], version=0)
    cross_table = build_cross_table((0, 0, 1), (1, 1, 1))
    assert assign_cluster_ids(tiers, plain, cross_table, next_id=6).cluster_ids == [0, 1]
    assert assign_cluster_ids(plain, tiers, cross_table, next_id=6).cluster_ids == [6, 7]


@given(seeds, st.integers(1, 8))
def test_ids_survive_any_permutation_and_rescaling(seed, k):
    random = np.random.default_rng(seed)
    ids = sorted(random.choice(50, k, replace=False).tolist())
    old = build_model(random.uniform(0, 100, (k, 2)), cluster_ids=ids)
    order = random.permutation(k)
    space = old.space.replace(centre=random.normal(size=2), factor=10 ** random.uniform(-3, 3, 2))
    new = build_model(space.from_source_units(old.centroids[order]), space=space, version=0)
    cross_table = build_cross_table(*((int(source), target, 100) for target, source in enumerate(order)))

    model = assign_cluster_ids(new, old, cross_table, next_id=50)
    assert (model.cluster_ids, model.drift.moved_share) == (ids, 0)
    np.testing.assert_allclose(model.centroids, old.centroids, atol=1e-9)


def test_a_comparison_lists_continued_new_and_retired_clusters():
    old = build_model([0, 10], names={1: "retired"})
    new = build_model([1, 50], cluster_ids=[0, 2], sizes=[100, 300], version=2)
    comparison = compare_models(old, new)
    changes = [(change.cluster_id, change.share_before, change.share, change.shift) for change in comparison.clusters]
    assert changes == [(0, 0.5, 0.25, 1), (2, None, 0.75, None), (1, 0.5, None, None)]
    assert comparison.names == {1: "retired"}


def test_the_changed_share_counts_only_ids_of_both_versions():
    counts = [(None, 0, 50), (0, None, 50), (0, 0, 30), (0, 1, 10)]
    moves = [Move(from_cluster=source, to_cluster=target, rows=rows) for source, target, rows in counts]
    assert compute_changed_share(moves) == 0.25
    assert compute_changed_share(moves[:2]) is None
