"""
Detects tiny clusters that lie far from all large ones.

A few outliers that attracted a centroid are close to it, so their own distance does not reveal them. The thresholds
determine the outlier flags of stored models: changing one changes their predictions.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.record import Floats

# A cluster is tiny below both this share of the total weight and this fraction of the share 1 / K.
_MAX_TINY_SHARE = 0.01
_MAX_TINY_FRACTION = 0.1
# The approximate ratio of a cluster's outlier distance to its radius.
_OUTLIER_DISTANCE_RADII = 2


def find_tiny_clusters(shares: Floats, size_factor: float = 1) -> NDArray[np.bool_]:
    """Return the mask of the tiny clusters, given their `shares` of the weight. `size_factor` scales the limit."""
    return shares < size_factor * min(_MAX_TINY_SHARE, _MAX_TINY_FRACTION / len(shares))


def compute_remoteness(
    centroids: Floats,
    shares: Floats,
    radii: Floats,
    compute_distances: Callable[[Floats, Floats], Floats],
    size_factor: float = 1,
) -> Floats:
    """
    Return each tiny centroid's lowest anomaly score in a large cluster if that exceeds 1, and 0 for other clusters.

    :param centroids: Shape (K, dimensions). `shares` and `radii` have shape (K,).
    :param compute_distances: Returns the matrix of distances between two sets of centroids.
    :param size_factor: As for `find_tiny_clusters`.
    """
    remoteness = np.zeros(len(shares))
    is_tiny = find_tiny_clusters(shares, size_factor)
    is_large = ~is_tiny & (radii > 0)
    if not is_large.any():
        return remoteness
    for index in np.flatnonzero(is_tiny):
        distances = compute_distances(centroids[[index]], centroids[is_large])
        remoteness[index] = (distances / (_OUTLIER_DISTANCE_RADII * radii[is_large])).min()
    return np.where(remoteness > 1, remoteness, 0)
