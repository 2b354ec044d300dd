"""
Hartigan's method: a point changes cluster whenever that lowers the SSE after both means are updated.

In Lloyd's method a point attracts its own centroid, which traps it where clusters have few points for their
dimensions. Here the means are also updated after each batch of points, with momentum.
"""

import numpy as np

from airflow_kmeans.algorithms.points import Indexes, Points
from airflow_kmeans.record import Floats

_BATCH_COUNT, _MIN_BATCH_SIZE = 8, 4096
_MOMENTUM = 0.7
_MAX_SWEEPS = 50


def run_hartigan(points: Points, centroids: Floats, tolerance: float) -> Floats:
    """Return `centroids` after sweeps over `points`, until one gains less than the share `tolerance` of the SSE."""
    partition = Partition(points, centroids)
    partition.run_sweeps(len(points), tolerance)
    return partition.means


class Partition:
    """The `clusters` of `points` and their sums, starting at `centroids`. An unassigned point has cluster K."""

    def __init__(self, points: Points, centroids: Floats) -> None:
        self.points = points
        self.k = len(centroids)
        self.means = centroids
        self.clusters = np.full(len(points), self.k)
        self.totals = np.zeros((self.k + 1, points.width))
        self.weights, self.counts = np.zeros((2, self.k + 1))

    def run_sweeps(self, size: int, tolerance: float) -> None:
        """Sweep over the first `size` points, until a sweep gains less than the share `tolerance` of their SSE."""
        if self.clusters[size - 1] == self.k:
            self._run_sweep(size, None)
        momentum = None
        for _ in range(_MAX_SWEEPS):
            previous_means = self.means
            between_sse = self._between_sse
            sse = self._run_sweep(size, momentum)
            gain = self._between_sse - between_sse
            if gain <= tolerance * sse and (gain >= 0 or momentum is None):
                return
            momentum = _MOMENTUM * (self.means - previous_means) if gain > 0 else None

    @property
    def _between_sse(self) -> float:
        """The sum of squares between the clusters, which rises by as much as the SSE falls."""
        offsets = self.means - self.points.center
        return float(self.weights[:-1] @ np.einsum("ij,ij->i", offsets, offsets))

    def _run_sweep(self, size: int, momentum: Floats | None) -> float:
        """Reassign the first `size` points once, and return their SSE before each batch's update."""
        batch_size = max(_MIN_BATCH_SIZE, -(-size // _BATCH_COUNT))
        sse = 0.0
        for start in range(0, size, batch_size):
            centroids = self.means if momentum is None else self.means + momentum
            sse += self._reassign_batch(slice(start, min(start + batch_size, size)), centroids)
        return sse

    def _reassign_batch(self, rows: slice, centroids: Floats) -> float:
        first, second, cost, second_cost = self.points.find_nearest(centroids, rows)
        old_clusters, weights = self.clusters[rows], self.points.weights[rows]
        sse = float(weights @ cost)
        # Only a point that is nearer to another cluster, or that weighs much in one, can gain by a move.
        share = np.minimum(weights / np.maximum(np.minimum(self.weights[first], self.weights[second]), 1e-300), 0.5)
        movable = np.flatnonzero((first != old_clusters) | (second_cost < cost * (1 + 6 * share)))
        first, second, old_clusters = first[movable], second[movable], old_clusters[movable]
        cost, second_cost, weights = cost[movable], second_cost[movable], weights[movable]

        def compute_added_sse(clusters: Indexes, costs: Floats) -> Floats:
            """Return each point's contribution to the SSE of `clusters`, including the shift of the mean."""
            current_weights = self.weights[clusters]
            new_weights = current_weights + np.where(clusters == old_clusters, -weights, weights)
            return costs * np.minimum(
                np.maximum(current_weights / np.maximum(new_weights, 1e-300 + current_weights / 2), 0.5), 2
            )

        new_clusters = np.where(
            compute_added_sse(second, second_cost) < compute_added_sse(first, cost) * (1 - 1e-6), second, first
        )
        moved = np.flatnonzero(new_clusters != old_clusters)
        if len(moved):
            self._move_points(movable[moved] + rows.start, new_clusters[moved])
        return sse

    def _move_points(self, rows: Indexes, new_clusters: Indexes) -> None:
        old_clusters = self.clusters[rows]
        weights = self.points.weights[rows]
        size = self.k + 1
        self.clusters[rows] = new_clusters
        self.totals += self.points.sum_by_cluster(size, rows, np.column_stack([new_clusters, old_clusters]), (1, -1))
        self.weights += np.bincount(new_clusters, weights, size) - np.bincount(old_clusters, weights, size)
        self.counts += np.bincount(new_clusters, minlength=size) - np.bincount(old_clusters, minlength=size)
        # An empty cluster keeps its centroid.
        is_filled = (self.counts[:-1] > 0) & (self.weights[:-1] > 0)
        self.means = np.divide(
            self.totals[:-1], self.weights[:-1, None], out=self.means.copy(), where=is_filled[:, None]
        )
