"""Gives a model the cluster ids of the versions that it continues, and its drift from its predecessor."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from airflow_kmeans.algorithms.prototypes.prototypes import Prototypes
from airflow_kmeans.algorithms.statistics import CrossTable
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.model.comparison import compute_shifts
from airflow_kmeans.model.drift import Drift, Flow
from airflow_kmeans.model.matching import SharedRows, list_events, match_clusters
from airflow_kmeans.model.model import Model
from airflow_kmeans.model.ordering import renumber_clusters
from airflow_kmeans.model.partition import Partition

# These bound the earlier partitions that each version stores: their number, and their centroids' values in all.
_MAX_PARTITIONS = 20
_MAX_PARTITION_VALUES = 2**17
# These bound the part of the sample on which they are compared: points times dimensions, and points times clusters.
_MAX_SAMPLE_POINTS = 20_000
_MAX_SAMPLE_VALUES = 2**21


def assign_cluster_ids(
    model: Model,
    predecessor: Model | None,
    cross_table: CrossTable | None,
    next_id: int,
    sample: Sample | None = None,
    named_ids: Collection[int] = (),
) -> Model:
    """
    Return `model` with its final ids, its drift and its earlier partitions.

    :param predecessor: The version that it continues, if any.
    :param cross_table: The row count of each pair of an old and a new cluster, if that is known.
    :param next_id: The first id that the name has never used.
    :param sample: The model's rows. Without them, no retired id returns.
    :param named_ids: The ids that have a name, whose partitions are kept longest.
    """
    unused_ids = itertools.count(next_id)

    def allocate_id(index: int) -> int:
        """Return an id for an unmatched cluster. A version that is already stored keeps its own, if that is free."""
        own_id = model.cluster_ids[index]
        return own_id if model.version and predecessor and own_id not in predecessor.cluster_ids else next(unused_ids)

    partitions = list(predecessor.earlier_partitions) if predecessor else []
    ids, events = model.cluster_ids, []
    if not model.spec.tiers:
        previous = None
        if predecessor and cross_table and not predecessor.spec.tiers:
            previous = _compare_with_predecessor(model, predecessor, cross_table)
        earlier = _compare_with_partitions(model, partitions, sample) if sample and not model.clusters_kept else []
        ids = match_clusters(previous, earlier, model.k, allocate_id)
        if predecessor and previous:
            retired_ids = {cluster_id for partition in partitions for cluster_id in partition.cluster_ids}
            events = list_events(previous, np.divide(predecessor.sizes, predecessor.rows), ids, retired_ids)
    if predecessor and not predecessor.spec.tiers:
        partitions.insert(0, _build_partition(predecessor))
    partitions = _select_partitions(partitions, [] if model.spec.tiers else ids, named_ids)
    model = renumber_clusters(model, ids).replace(earlier_partitions=tuple(partitions))
    if not (predecessor and cross_table):
        return model.replace(drift=None)
    flows = [
        Flow(source=None if source < 0 else predecessor.cluster_ids[source], target=ids[target], rows=count)
        for source, target, count in cross_table.cells
    ]
    published_sse = None
    if cross_table.earlier_means is None:
        # As a ratio within one scan, so that rows which arrived since the model was scored do not bias it.
        published_sse = cross_table.earlier_cost * (model.sse / cross_table.cost if cross_table.cost else 1)
    drift = Drift(
        against_version=predecessor.version,
        published_k=predecessor.k,
        published_sse=published_sse,
        shifts=compute_shifts(predecessor, model),
        flows=tuple(flows),
        events=tuple(events),
    )
    return model.replace(drift=drift)


def _build_partition(model: Model) -> Partition:
    clusters = model.clusters
    return Partition(
        cluster_ids=model.cluster_ids,
        space=model.space,
        centroids=model.scaled_centroids,
        radii=model.radii,
        mismatch=clusters.mismatch if isinstance(clusters, Prototypes) else np.zeros(len(model.space.dimensions)),
    )


def _compare_with_predecessor(model: Model, predecessor: Model, cross_table: CrossTable) -> SharedRows:
    counts = np.zeros((predecessor.k, model.k))
    for source, target, count in cross_table.cells:
        if source >= 0:
            counts[source, target] = count
    means = cross_table.earlier_means
    if means is None:
        means = predecessor.space.convert_from_space(model.scaled_centroids, model.space)
    partition = _build_partition(predecessor)
    has_jumped = ~partition.find_nearby(means, within_radius=True)
    return SharedRows(predecessor.cluster_ids, counts, partition.find_nearby(means), has_jumped)


def _compare_with_partitions(model: Model, partitions: Sequence[Partition], sample: Sample) -> list[SharedRows]:
    """Compare on a part of `sample`, whose points join their nearest centroid on both sides."""
    partitions = [partition for partition in partitions if partition.can_convert_from(model.space)]
    if not partitions:
        return []
    largest_k = max(model.k, *(len(partition.cluster_ids) for partition in partitions))
    point_count = min(_MAX_SAMPLE_POINTS, _MAX_SAMPLE_VALUES // max(len(model.dimensions), largest_k))
    part = slice(None, None, -(-len(sample) // point_count))
    points = sample.points[part].astype(float)
    new_indexes = _build_partition(model).compute_distances(points).argmin(axis=0)
    comparisons = []
    for partition in partitions:
        space = partition.space
        old_indexes = partition.compute_distances(space.convert_from_space(points, model.space)).argmin(axis=0)
        counts = np.zeros((len(partition.cluster_ids), model.k))
        np.add.at(counts, (old_indexes, new_indexes), sample.weights[part])
        means = space.convert_from_space(model.scaled_centroids, model.space)
        comparisons.append(SharedRows(partition.cluster_ids, counts, partition.find_nearby(means, within_radius=True)))
    return comparisons


def _select_partitions(
    partitions: Sequence[Partition], current_ids: Sequence[int], named_ids: Collection[int]
) -> list[Partition]:
    """Return the newest of `partitions` that have a retired id, and first those in which such an id has a name."""

    def get_retired_ids(partition: Partition) -> set[int]:
        return set(partition.cluster_ids) - set(current_ids)

    ranked = sorted(filter(get_retired_ids, partitions), key=lambda item: get_retired_ids(item).isdisjoint(named_ids))
    value_counts = np.cumsum([partition.centroids.size for partition in ranked[:_MAX_PARTITIONS]])
    return ranked[: int((value_counts <= _MAX_PARTITION_VALUES).sum())]
