"""The weighted sample of points on which the worker trains."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.record import Floats
from airflow_kmeans.threads import map_blocks

_VALUES_PER_BLOCK = 2**17


@dataclass(frozen=True)
class Sample:
    """
    Distinct points, in a shuffled order that depends only on the points.

    :param points: Shape (points, dimensions). Float32 if Float64 would be too large.
    :param weights: The total weight of the rows that each point represents.
    :param counts: The number of rows that equal each point, if known.
    :param is_complete: It holds every distinct point of the source, unrounded, so its statistics are exact.
    """

    points: Floats
    weights: Floats
    counts: Floats | None = None
    is_complete: bool = False

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def copies(self) -> Floats:
        """`counts`, or 1 for each point if they are unknown."""
        return np.ones(len(self)) if self.counts is None else self.counts

    @cached_property
    def mean(self) -> Floats:
        """The weighted mean of the points."""
        totals = _map_blocks(self.points, lambda block, points: self.weights[block] @ points)
        mean: Floats = np.sum(totals, axis=0) / self.weights.sum()
        return mean

    @cached_property
    def spreads(self) -> Floats:
        """The squared distance of each point from the mean."""
        mean = self.mean

        def compute_spreads(_: slice, points: Floats) -> Floats:
            offsets = points - mean
            spreads: Floats = np.einsum("ij,ij->i", offsets, offsets)
            return spreads

        return np.concatenate(_map_blocks(self.points, compute_spreads))

    def compute_cost_at(self, center: Floats) -> float:
        """Return the weighted sum of the points' squared distances to `center`."""
        return float(self.weights @ self.spreads + self.weights.sum() * ((self.mean - center) ** 2).sum())

    def subsample(self, size: int, random: np.random.Generator) -> "Sample":
        """Return about `size` points in Float64, half drawn by weight and half by their share of the variance."""
        if len(self) <= size:
            return Sample(self.points.astype(float, copy=False), self.weights)
        spread = self.weights * self.spreads
        probability = np.minimum(1, size / 2 * (self.weights / self.weights.sum() + spread / spread.sum()))
        drawn = np.diff(np.floor(np.cumsum(probability) + random.random()), prepend=0) > 0
        return Sample(self.points[drawn].astype(float, copy=False), self.weights[drawn] / probability[drawn])


def build_sample(points: Floats, weights: Floats, counts: Floats, *, is_complete: bool = False) -> Sample:
    """Merge equal `points`, add up their `weights` and `counts`, and shuffle them independently of their order."""
    if not len(points):
        return Sample(points, weights, counts, is_complete)
    # Sorting by one random projection is far faster than sorting by each dimension in turn.
    random = np.random.default_rng(0)
    direction = random.uniform(0.5, 1, points.shape[1])
    keys = np.concatenate(_map_blocks(points, lambda _, block_points: block_points @ direction))
    order = np.argsort(keys)
    is_close = ~(np.diff(keys[order]) > 1e-13 * np.abs(keys).max())  # rounding may have ordered these
    tied = np.flatnonzero(np.r_[is_close, False] | np.r_[False, is_close])
    tie_groups = np.cumsum(np.r_[True, ~is_close])[tied]
    order[tied] = order[tied][np.lexsort([*points[order[tied]].T[::-1], tie_groups])]
    is_first_copy = np.ones(len(order), bool)
    is_first_copy[tied[1:]] = (points[order[tied[1:]]] != points[order[tied[:-1]]]).any(axis=1)
    starts = np.flatnonzero(is_first_copy)
    shuffle = random.permutation(len(starts))
    weights, counts = (np.add.reduceat(values[order], starts)[shuffle] for values in (weights, counts))
    return Sample(points.take(order[starts][shuffle], axis=0), weights, counts, is_complete)


def compute_quantiles(values: Floats, weights: Floats, levels: list[float], unit_weight: float) -> Floats:
    """Return what `numpy.quantile` gives if each finite value is repeated once for each `unit_weight` of its weight."""
    order = np.argsort(values)
    order = order[np.isfinite(values[order])]
    if not len(order):
        return np.full(len(levels), np.nan)
    ends = np.cumsum(weights[order] / unit_weight)
    position = np.maximum(ends[-1] - 1, 0) * np.array(levels)
    below, above = (
        values[order][np.minimum(np.searchsorted(ends, np.floor(position) + step + 0.5), len(order) - 1)]
        for step in (0, 1)
    )
    quantiles: Floats = below + (above - below) * (position % 1)
    return quantiles


def group_indexes(labels: NDArray[np.intp], label_count: int) -> list[NDArray[np.intp]]:
    """Return, for each label from 0 to `label_count` - 1, the indexes at which it occurs in `labels`."""
    order = np.argsort(labels)
    return np.split(order, np.searchsorted(labels[order], np.arange(1, label_count)))


def _map_blocks(points: Floats, function: Callable[[slice, Floats], Floats]) -> list[Floats]:
    """Apply `function` to one Float64 block of `points` at a time, so that no Float64 copy of all is made."""
    block_size = max(1, _VALUES_PER_BLOCK // points.shape[1])
    return map_blocks(lambda block: function(block, points[block].astype(float, copy=False)), len(points), block_size)
