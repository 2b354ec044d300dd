import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_kmeans.model.ordering import compute_initial_ids, renumber_clusters
from airflow_kmeans.model.topic import Topic
from tests.model.builders import build_model, seeds


def compute_ids(centroids, keeps_order=False, **settings):
    model = build_model(centroids, settings=settings)
    return compute_initial_ids(model.scaled_centroids, model.spec, model.space, keeps_order=keeps_order).tolist()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [2, 0, 1]),
        ({"keeps_order": True}, [0, 1, 2]),
        ({"tiers": "x1"}, [1, 2, 0]),
        ({"tiers": "x1", "keeps_order": True}, [1, 2, 0]),
    ],
)
def test_ids_are_ranks_by_tier_or_coordinates_unless_the_order_is_given(options, expected):
    assert compute_ids([(5, 2), (0, 9), (1, 1)], **options) == expected


def test_a_rounding_error_does_not_decide_the_order():
    assert compute_ids([(1 + 1e-14, 0), (1, 5)]) == compute_ids([(1, 0), (1 + 1e-14, 5)]) == [0, 1]


@given(seeds, st.permutations(range(6)))
def test_an_id_depends_on_the_centroid_and_not_on_its_index(seed, order):
    centroids = np.random.default_rng(seed).normal(size=(6, 2))
    assert compute_ids(centroids[order]) == np.take(compute_ids(centroids), order).tolist()


@given(st.lists(st.integers(0, 99), min_size=4, max_size=4, unique=True))
def test_renumbering_keeps_the_fields_of_each_cluster_together(ids):
    topic = Topic(words=["word"], texts=[])
    model = build_model([0, 10, 20, 30], sizes=[1, 2, 3, 4], radius=np.arange(1.0, 5), topics={2: topic})
    renumbered = renumber_clusters(model, ids)
    assert (renumbered.cluster_ids, renumbered.topics) == (sorted(ids), {ids[2]: topic})
    indexes = [renumbered.cluster_ids.index(cluster_id) for cluster_id in ids]
    for field in ("centroids", "sizes", "weights", "costs", "outlier_distances"):
        np.testing.assert_array_equal(np.asarray(getattr(renumbered, field))[indexes], getattr(model, field))
