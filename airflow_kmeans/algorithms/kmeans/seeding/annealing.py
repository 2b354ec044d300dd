"""
Mini-batch k-means for many centroids, where a sweep over the sample is too slow to repeat often.

Each batch moves the centroids by a rate that falls over time, so early noise shakes them out of poor optima. A centroid
that saves little is moved into the cluster that gains most from a split. The ideas are those of e-means (Bessa and
others, 2026); here the points have weights.
"""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from airflow_kmeans.algorithms.points import Points, find_neighbors
from airflow_kmeans.algorithms.sums import sum_by_cluster
from airflow_kmeans.features.space import normalize_vectors
from airflow_kmeans.record import Floats
from airflow_kmeans.threads import map_blocks

_BATCHES_PER_EPOCH = 32
_BATCH_COUNT = 80
# The moving averages first span about this many points of a cluster, and at the end ten times as many.
_INITIAL_WINDOW = 32
_BATCHES_PER_RELOCATION = 4
_BLOCKS_PER_BATCH = 4
# Halving a normal distribution across an axis removes this share of its variance along that axis.
_SPLIT_GAIN = 2 / np.pi


class _Totals(NamedTuple):
    """
    Weighted sums over each cluster's points, in the unit of `Points`.

    :param offsets: Of the points from their centroid.
    :param axes: Those offsets times their projection on the cluster's main axis: one step of a power iteration.
    :param cubes: Of those projections. They reveal a small group at one end of the axis.
    :param utilities: By how much the points' cost would rise without their centroid.
    """

    weights: Floats
    offsets: Floats
    axes: Floats
    cubes: Floats
    utilities: Floats


def anneal_centroids(points: Points, seeds: Floats, random: np.random.Generator) -> Floats:
    """Return the centroids that mini-batches of `points` reach from `seeds`."""
    state = _Annealing(points, seeds, random)
    edges = np.linspace(0, len(points), _BATCHES_PER_EPOCH + 1).astype(int)
    initial_rate = min(edges[1] / (_INITIAL_WINDOW * len(seeds)), 1)
    last_epoch = _BATCH_COUNT - _BATCHES_PER_EPOCH
    sums, weights = np.zeros_like(seeds), np.zeros((len(seeds), 1))
    for number in range(_BATCH_COUNT):
        rows = slice(*edges[number % _BATCHES_PER_EPOCH :][:2])
        totals = state.measure_batch(rows, with_axes=number < last_epoch)
        if number >= last_epoch:
            sums += totals.weights[:, None] * state.centroids + totals.offsets * points.unit
            weights += totals.weights[:, None]
        state.apply_batch(totals, initial_rate * (0.55 + 0.45 * np.cos(np.pi * number / _BATCH_COUNT)))
        if number < last_epoch and (number + 1) % _BATCHES_PER_RELOCATION == 0:
            state.relocate_centroids()
    means: Floats = np.divide(sums, weights, out=state.centroids, where=weights > 0)
    return means


class _Annealing:
    """The `centroids` of `points`, which start at `seeds`, and the moving averages of their `_Totals`."""

    def __init__(self, points: Points, seeds: Floats, random: np.random.Generator) -> None:
        self.centroids = seeds.copy()
        self._points = points
        self._point_weights = points.weights / points.weights.mean()
        self._weights, self._cubes, self._utilities = np.zeros((3, len(seeds)))
        self._axes = 1e-15 * random.standard_normal(seeds.shape)

    def measure_batch(self, rows: slice, *, with_axes: bool) -> _Totals:
        """Return the totals of the points in `rows`. Their `axes` and `cubes` are 0 unless `with_axes`."""
        dtype = self._points.values.dtype
        directions = normalize_vectors(self._axes).astype(dtype) if with_axes else None
        measure_block = partial(self._measure_block, rows.start, self.centroids.astype(dtype), directions)
        row_count = rows.stop - rows.start
        blocks = map_blocks(measure_block, row_count, -(-row_count // _BLOCKS_PER_BATCH))
        return _Totals(*(reduce(np.add, terms) for terms in zip(*blocks, strict=True)))

    def apply_batch(self, totals: _Totals, rate: float) -> None:
        """Move each average towards `totals` by the share `rate`."""
        self._weights += rate * (totals.weights - self._weights)
        self.centroids += totals.offsets * (rate * self._points.unit / np.maximum(self._weights, 1e-30))[:, None]
        self._utilities += rate * (totals.utilities - self._utilities)
        self._cubes += rate * (totals.cubes - self._cubes)
        self._axes += rate * (totals.axes - self._axes)

    def relocate_centroids(self) -> None:
        """Move the least useful centroids into the widest clusters, wherever that is expected to lower the SSE."""
        centroids, k = self.centroids, len(self.centroids)
        neighbors, squared_gaps = find_neighbors(centroids)
        # A small, far cluster may have had no point in the recent batches.
        min_weight = self._point_weights.min() / _BATCHES_PER_EPOCH
        # A merge with the neighbor costs less than `utilities` say, because that centroid then moves.
        weights = self._weights + min_weight
        merged_weights = weights * weights[neighbors] / (weights + weights[neighbors])
        squared_gaps /= self._points.unit**2
        utilities = np.clip(self._utilities, min_weight * squared_gaps, merged_weights * squared_gaps)
        spreads = np.linalg.norm(self._axes, axis=1)
        is_locked = np.zeros(k, bool)
        widest_first = iter(np.argsort(-spreads, kind="stable"))
        for removed in np.argsort(utilities, kind="stable"):
            if is_locked[removed]:
                continue
            # Two close centroids both have a low utility, so only one of them may leave.
            is_locked[[removed, neighbors[removed]]] = True
            split = next((index for index in widest_first if not is_locked[index]), None)
            if split is None or _SPLIT_GAIN * spreads[split] <= utilities[removed]:
                return
            is_locked[split] = True
            self._split_cluster(split, removed)

    def _split_cluster(self, index: int, free_index: int) -> None:
        """Replace the centroids at `index` and `free_index` by two on the main axis of the cluster `index`."""
        spread = np.linalg.norm(self._axes[index])
        deviation = np.sqrt(spread / self._weights[index])
        # Two points at these multiples of the deviation have the cluster's mean, variance and skewness.
        half_skewness = self._cubes[index] / (2 * spread * deviation)
        positions = half_skewness + np.array([1, -1]) * np.hypot(1, half_skewness)
        shifts = positions * deviation * np.sqrt(_SPLIT_GAIN) * self._points.unit
        pair = [free_index, index]
        self.centroids[pair] = self.centroids[index] + np.outer(shifts, self._axes[index] / spread)
        self._weights[pair] = self._weights[index] / (1 + positions**2)
        self._utilities[pair] = max(self._utilities[index], 2 * _SPLIT_GAIN * spread)
        self._axes[pair] = self._axes[index] / 4
        self._cubes[pair] = 0

    def _measure_block(self, start: int, centroids: Floats, directions: Floats | None, block: slice) -> _Totals:
        points, k = self._points, len(centroids)
        rows = slice(start + block.start, start + block.stop)
        clusters, _, costs, second_costs = points.find_nearest(self.centroids, rows)
        weights = self._point_weights[rows]
        offsets = centroids.take(clusters, axis=0)
        np.subtract(points.values[rows], offsets, out=offsets)
        offsets *= 1 / points.unit
        axes: Floats = np.zeros(1)
        cubes: Floats = np.zeros(1)
        if directions is not None:
            projections = np.einsum("ij,ij->i", offsets, directions.take(clusters, axis=0))
            axes = sum_by_cluster(offsets, clusters, (weights * projections).astype(offsets.dtype), k)
            cubes = np.bincount(clusters, weights * projections * projections * projections, k).astype(float)
        return _Totals(
            np.bincount(clusters, weights, k).astype(float),
            sum_by_cluster(offsets, clusters, weights.astype(offsets.dtype), k),
            axes,
            cubes,
            np.bincount(clusters, weights * (second_costs - costs), k) / points.unit**2,
        )
