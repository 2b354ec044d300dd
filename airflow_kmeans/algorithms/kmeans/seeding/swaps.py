"""
Escapes local optima by relocating the least useful centroids.

A swap adds some centroids, optimizes, and removes as many. The idea is that of Fritzke's breathing k-means; here the
points have weights, and the new centroids come from greedy k-means++.
"""

import numpy as np
import scipy  # its submodules load on first use, which most tasks never reach

from airflow_kmeans.algorithms.kmeans.seeding.hartigan import run_hartigan
from airflow_kmeans.algorithms.kmeans.seeding.plus_plus import add_greedy_centroids
from airflow_kmeans.algorithms.points import Points
from airflow_kmeans.record import Floats

_CANDIDATE_COUNT = 8
_COARSE_TOLERANCE = 1e-2


def swap_centroids(points: Points, centroids: Floats, count: int, random: np.random.Generator) -> Floats:
    """Return `centroids` after adding `count` of `points` and removing the `count` least useful."""
    extended = add_greedy_centroids(points, centroids, count, random, _CANDIDATE_COUNT)
    return _remove_centroids(points, run_hartigan(points, extended, _COARSE_TOLERANCE), count)


def _remove_centroids(points: Points, centroids: Floats, count: int) -> Floats:
    """Return `centroids` without the `count` whose points lose least by joining their second nearest."""
    nearest = points.find_nearest(centroids)
    utilities = np.bincount(nearest.cluster, points.weights * (nearest.second_cost - nearest.cost), len(centroids))

    # Two close centroids both have a low utility, so the nearest neighbor of a removed centroid is protected.
    removed: list[int] = []
    protected: set[int] = set()
    for index in np.argsort(utilities, kind="stable").tolist():
        if index not in protected and len(removed) < count:
            distances = scipy.spatial.distance.cdist(centroids[[index]], centroids)[0]
            distances[index] = np.inf
            removed.append(index)
            protected.add(int(distances.argmin()))
    return np.delete(centroids, removed, axis=0)
