"""Moves the centroid of an empty cluster to the point that is farthest from its own centroid."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.algorithms.clusters import SampleAssignment
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.record import Floats


@dataclass(frozen=True)
class FarthestPoints:
    """Points by descending cost, each with its cluster and the weight of its copies, or 0 if that is unknown."""

    points: Floats
    clusters: NDArray[np.intp]
    weights: Floats


def find_farthest_points(sample: Sample, assignment: SampleAssignment, count: int) -> FarthestPoints:
    """Return up to `count` points of `sample` whose cost in `assignment` can be lowered, by descending cost."""
    costs = np.where(assignment.costs > assignment.min_costs, assignment.costs, -np.inf)
    indexes = np.flatnonzero((costs >= np.sort(costs)[-min(count, len(costs))]) & (costs > -np.inf))
    indexes = indexes[np.lexsort([*sample.points[indexes].T[::-1], -costs[indexes]])][:count]
    weights = sample.weights[indexes] if sample.is_complete else np.zeros(len(indexes))
    return FarthestPoints(sample.points[indexes].astype(float), assignment.clusters[indexes], weights)


def refill_empty_clusters(centroids: Floats, is_empty: NDArray[np.bool_], farthest: FarthestPoints | None) -> Floats:
    """
    Return `centroids`, with those where `is_empty` moved to the `farthest` points.

    :raises KMeansError: If every point already lies at a centroid.
    """
    if farthest is None:
        return centroids
    if not len(farthest.points):
        raise KMeansError(f"k={len(centroids)} exceeds the number of distinct points under the distance. Reduce k.")
    refilled = centroids.copy()
    refilled[np.flatnonzero(is_empty)[: len(farthest.points)]] = farthest.points
    return refilled
