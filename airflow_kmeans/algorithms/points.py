"""Finds the nearest centroids in the worker: by Float32 matrix products, and in Float64 where those are ambiguous."""

from typing import NamedTuple

import numpy as np
import scipy  # its submodules load on first use, which most tasks never reach
from numpy.typing import NDArray

from airflow_kmeans.algorithms.sums import sum_by_cluster
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.record import Floats
from airflow_kmeans.threads import map_blocks

Indexes = NDArray[np.intp]
Float32s = NDArray[np.float32]

# A block fits in a core's cache.
_VALUES_PER_BLOCK = 2**18
# Up to this product of points, centroids and dimensions, Float64 is faster than the NumPy calls that would avoid it.
_MAX_DIRECT_OPERATIONS = 2**15
_FLOAT32_EPSILON = 2.0**-24
# Centroids are clipped to this offset, whose square fits a Float32. No assignment changes by that.
_MAX_OFFSET = 1e15


class Nearest(NamedTuple):
    """Each point's nearest and second nearest centroid, and its squared distances to them."""

    cluster: Indexes
    second: Indexes
    cost: Floats
    second_cost: Floats


class Points:
    """`sample`, with a centered copy whose rows are (x, 1, |x|^2), so that a squared distance is one dot product."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.values = sample.points
        self.weights = sample.weights
        self.width: int = sample.points.shape[1]
        self._block_size = max(256, _VALUES_PER_BLOCK // self.width)
        self.center = np.median(self.values[:101].astype(float), axis=0)
        self.unit = float(np.sqrt(sample.spreads.max())) or 1.0  # so that no square overflows
        self._cached_assignment: tuple[Floats, Nearest] | None = None
        self._augmented = self._build_augmented()

    def _build_augmented(self) -> Float32s:
        augmented = np.empty((len(self), self.width + 2), np.float32)

        def fill_block(block: slice) -> None:
            offsets = self._write_offsets(self.values[block], augmented[block, :-2])
            augmented[block, -2:] = np.column_stack([np.ones(len(offsets)), np.einsum("ij,ij->i", offsets, offsets)])

        map_blocks(fill_block, len(self), self._block_size)
        return augmented

    def __len__(self) -> int:
        return len(self.weights)

    def find_nearest(self, centroids: Floats, rows: slice = slice(None), *, exact: bool = False) -> Nearest:
        """
        Return the two nearest `centroids` of the points in `rows`. With one centroid, the second cost is infinite.

        :param exact: `cluster` and `cost` are those of Float64 arithmetic, and a tie goes to the lowest index.
            Otherwise a near tie may resolve either way.
        """
        k = len(centroids)
        values = self.values[rows]
        if values.size * k <= _MAX_DIRECT_OPERATIONS:
            return _find_nearest_directly(values, centroids)
        factors = self._build_factors(centroids)
        augmented = self._augmented[rows]
        index = np.arange(k, dtype=np.int32)[:, None]
        low_bits = 2 ** (k - 1).bit_length() - 1
        clusters = np.empty((2, len(augmented)), np.intp)
        costs = np.empty((2, len(augmented)))

        def measure_block(block: slice) -> None:
            # Floats sort as their bits do, so with the index in the lowest bits one minimum finds both.
            keys = (factors @ augmented[block].T).view(np.int32)
            keys &= ~low_bits
            keys |= index
            first = keys.min(axis=0)
            keys -= first + 1  # which makes the first the largest unsigned number
            best = np.array([first, keys.view(np.uint32).min(axis=0).view(np.int32) + first + 1])
            clusters[:, block] = best & low_bits
            cost, second_cost = (best & ~low_bits).view(np.float32)
            costs[:, block] = cost, second_cost if k > 1 else np.full_like(cost, np.inf)
            costs[:, block] *= self.unit**2

            error = self._bound_error(augmented[block], second_cost) + 4 * _FLOAT32_EPSILON * low_bits * np.abs(
                second_cost
            )
            is_certain = second_cost - cost > 2 * error if exact else cost > error
            uncertain = np.flatnonzero(~is_certain)
            if len(uncertain):
                is_excluded = factors @ augmented[block][uncertain].T > (second_cost + 2 * error)[uncertain]
                candidates = np.flatnonzero(~is_excluded.all(axis=1))
                uncertain += block.start
                nearest = _find_nearest_directly(values[uncertain], centroids[candidates])
                clusters[:, uncertain] = candidates[nearest.cluster], candidates[nearest.second]
                costs[:, uncertain] = nearest.cost, nearest.second_cost

        map_blocks(measure_block, len(augmented), max(512, _VALUES_PER_BLOCK // max(k, self.width)))
        return Nearest(
            clusters[0], clusters[1], self.compute_costs(centroids, clusters[0], rows) if exact else costs[0], costs[1]
        )

    def assign_exactly(self, centroids: Floats) -> Nearest:
        """Return the exact assignment to `centroids`. The last result is cached, because the next step needs it."""
        if self._cached_assignment is None or not np.array_equal(self._cached_assignment[0], centroids):
            self._cached_assignment = centroids, self.find_nearest(centroids, exact=True)
        return self._cached_assignment[1]

    def compute_costs(self, centroids: Floats, clusters: Indexes, rows: slice = slice(None)) -> Floats:
        """Return the exact squared distance of each point in `rows` to `centroids[clusters]`."""

        def measure_block(block: slice) -> Floats:
            offsets = centroids.take(clusters[block], axis=0)
            offsets -= self.values[rows][block]
            squares: Floats = np.einsum("ij,ij->i", offsets, offsets)
            return squares

        return np.concatenate(map_blocks(measure_block, len(clusters), self._block_size // 4))

    def estimate_squared_distances(self, centroids: Floats) -> Floats:
        """Return the approximate squared distances, of shape (`centroids`, points)."""
        factors = self._build_factors(centroids)
        squares = np.empty((len(centroids), len(self)))
        augmented = self._augmented

        def measure_block(block: slice) -> None:
            estimates = factors @ augmented[block].T
            np.multiply(estimates, np.float64(self.unit**2), out=squares[:, block], dtype=float)
            uncertain = np.flatnonzero(estimates.min(axis=0) <= self._bound_error(augmented[block], 0)) + block.start
            squares[:, uncertain] = scipy.spatial.distance.cdist(centroids, self.values[uncertain], "sqeuclidean")

        map_blocks(measure_block, len(self), self._block_size)
        return squares

    def sum_by_cluster(self, k: int, rows: Indexes, clusters: Indexes, signs: tuple[int, ...] = (1,)) -> Floats:
        """
        Return the weighted sum of the points at `rows` in each of `k` clusters.

        :param clusters: For each row, one cluster for each of `signs`. A sign of -1 subtracts the row.
        """

        def sum_block(block: slice) -> Floats:
            values = self.values.take(rows[block], axis=0).astype(float, copy=False)
            return sum_by_cluster(values, clusters[block], np.outer(self.weights[rows[block]], signs), k)

        return sum(map_blocks(sum_block, len(rows), max(self._block_size, 4 * k)), np.zeros((k, self.width)))

    def _write_offsets(self, values: Floats, out: Float32s) -> Float32s:
        np.multiply(values - self.center, 1 / self.unit, out=out, casting="same_kind")
        return out

    def _build_factors(self, centroids: Floats) -> Float32s:
        """Return (-2c, |c|^2, 1) for each centroid."""
        factors = np.ones((len(centroids), self.width + 2), np.float32)
        max_offset = _MAX_OFFSET * self.unit
        offsets = self._write_offsets(
            centroids.clip(self.center - max_offset, self.center + max_offset), factors[:, :-2]
        )
        factors[:, -2] = np.einsum("ij,ij->i", offsets, offsets)
        offsets *= -2
        return factors

    def _bound_error(self, augmented: Float32s, cost: Float32s | float) -> Float32s:
        """Return an upper bound on the rounding error of each point's squared distances up to `cost`."""
        error: Float32s = (self.width + 8) * _FLOAT32_EPSILON * (10 * augmented[:, -1] + 4 * np.abs(cost)) + 1e-35
        return error


def find_neighbors(centroids: Floats) -> tuple[Indexes, Floats]:
    """Return the index of the nearest other of two or more `centroids` for each, and the squared distance to it."""
    offsets = centroids - np.median(centroids, axis=0)
    squares = np.einsum("ij,ij->i", offsets, offsets)

    def search_block(block: slice) -> Indexes:
        scores = squares - 2 * offsets[block] @ offsets.T
        np.fill_diagonal(scores[:, block], np.inf)
        indexes: Indexes = scores.argmin(axis=1)
        return indexes

    neighbors = np.concatenate(map_blocks(search_block, len(offsets), max(1, _VALUES_PER_BLOCK // len(offsets))))
    return neighbors, ((offsets - offsets[neighbors]) ** 2).sum(axis=1)


def _find_nearest_directly(values: Floats, centroids: Floats) -> Nearest:
    """Return the two nearest `centroids` of each of `values`, in Float64."""
    squares = scipy.spatial.distance.cdist(values, centroids, "sqeuclidean")
    indexes = np.arange(len(values))
    first = squares.argmin(axis=1)
    costs = squares[indexes, first]
    squares[indexes, first] = np.inf
    second = squares.argmin(axis=1)
    return Nearest(first, second, costs, squares[indexes, second])
