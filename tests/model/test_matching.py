import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from airflow_kmeans.model.matching import SharedRows, list_events, match_clusters


def build_shared_rows(counts, far_pairs=(), old_ids=None):
    counts = np.array(counts, float)
    is_nearby = np.ones(counts.shape, bool)
    for pair in far_pairs:
        is_nearby[pair] = False
    return SharedRows(old_ids or list(range(len(counts))), counts, is_nearby)


def match_with_events(previous, *earlier):
    """Return the ids, with 100 plus its index for an unmatched cluster, and the events as text."""
    old_k, k = previous.counts.shape
    ids = match_clusters(previous, earlier, k, lambda index: 100 + index)
    retired_ids = {cluster_id for shared in earlier for cluster_id in shared.old_ids}
    return ids, list(map(str, list_events(previous, np.full(old_k, 1 / old_k), ids, retired_ids)))


def test_ids_follow_the_rows_and_not_the_order():
    assert match_with_events(build_shared_rows([[5, 95], [90, 10]])) == ([1, 0], [])


def test_a_few_common_rows_pass_no_id():
    ids, events = match_with_events(build_shared_rows([[500, 431], [0, 2]], far_pairs=[(0, 1)]))
    assert (ids, events) == ([0, 101], ["Cluster 101 is new.", "Cluster 1 has vanished."])


def test_far_rows_are_no_members():
    ids, events = match_with_events(build_shared_rows([[100, 0], [0, 100]], far_pairs=[(1, 1)]))
    assert (ids, events) == ([0, 101], ["Cluster 101 is new.", "Cluster 1 has vanished."])
    assert match_with_events(build_shared_rows([[100, 900]], far_pairs=[(0, 1)]))[0] == [0, 101]


def test_the_larger_part_of_a_split_keeps_the_id():
    assert match_with_events(build_shared_rows([[45, 55]])) == ([100, 0], ["Cluster 100 split from cluster 0."])


def test_a_cluster_merges_into_the_one_that_takes_most_of_its_rows():
    previous = build_shared_rows([[100, 0], [30, 70], [0, 100]], far_pairs=[(1, 0), (1, 1)])
    assert match_with_events(previous) == ([0, 2], ["Cluster 1 merged into cluster 2."])


def test_clusters_that_merge_into_a_new_one_have_not_vanished():
    _, events = match_with_events(build_shared_rows([[100], [100], [100]], far_pairs=[(0, 0), (2, 0)]))
    assert events == ["Cluster 100 is new.", *(f"Cluster {index} merged into cluster 100." for index in range(3))]


def test_both_parts_of_an_undone_merge_get_their_own_ids():
    merged, before = build_shared_rows([[45, 55]]), build_shared_rows([[45, 0], [0, 55]])
    assert match_with_events(merged, before) == ([0, 1], ["Cluster 1 has returned."])


@given(st.integers(0, 2**32 - 1), st.integers(1, 8), st.integers(1, 8))
def test_every_id_is_unique_and_every_change_has_an_event(seed, old_k, new_k):
    random = np.random.default_rng(seed)
    old_ids = sorted(random.choice(20, old_k, replace=False).tolist())
    previous = SharedRows(old_ids, random.pareto(0.5, (old_k, new_k)).round(), random.random((old_k, new_k)) < 0.8)
    ids = match_clusters(previous, [], new_k, lambda index: 20 + index)
    events = list_events(previous, np.full(old_k, 1 / old_k), ids, set())
    assert len(set(ids)) == new_k
    assert sorted(event.cluster_id for event in events) == sorted(set(ids) ^ set(old_ids))
