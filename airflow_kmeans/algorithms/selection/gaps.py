"""Tests for a density gap between neighboring clusters. Without one, they are parts of a single group."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from airflow_kmeans.features.sample import Sample
from airflow_kmeans.record import Floats

# A gap has less than this share of the density on either side. Two equal normal clusters have one from 2.6 deviations.
_MAX_GAP_DENSITY = 0.85
# In standard errors. The minimum density is compared with a maximum, so chance alone gives about 2.
SIGNIFICANT_DEPTH = 3.4
_NEIGHBOR_COUNT = 3
_MAX_POINTS, _MAX_K = 10_000, 128
# Rows are counted in bins along the line from one centroid to the other, and smoothed with a triangular kernel.
_INNER_BINS, _OUTER_BINS, _KERNEL = 20, 8, np.array([1.0, 2, 3, 4, 3, 2, 1])
_BIN_COUNT = _INNER_BINS + 2 * _OUTER_BINS + 1
_GAP_BINS = slice(_OUTER_BINS + 4, _OUTER_BINS + _INNER_BINS - 3)
_CYLINDER_SHARE = 0.9


@dataclass(frozen=True)
class Gaps:
    """
    The density gaps between the clusters of one K.

    :param group_count: The groups that remain after joining all neighbors without a significant gap.
    :param min_depth: The depth of the shallowest gap, in standard errors. It is 0 if two neighbors have none.
    """

    group_count: int
    min_depth: float


class _LazyGaps(Mapping[int, Gaps]):
    """Measures the gaps of a K when they are first read. A rule reads those of a few Ks only."""

    def __init__(self, sample: Sample, centroids: Mapping[int, Floats]) -> None:
        self._sample = sample
        self._centroids = centroids
        self._gaps: dict[int, Gaps] = {}

    @cached_property
    def _subsample(self) -> Sample:
        return self._sample.subsample(_MAX_POINTS, np.random.default_rng(0))

    def __getitem__(self, k: int) -> Gaps:
        if k not in self._gaps:
            self._gaps[k] = _measure_gaps(self._subsample, np.asarray(self._centroids[k], dtype=float))
        return self._gaps[k]

    def __contains__(self, k: object) -> bool:
        return k in self._centroids

    def __iter__(self) -> Iterator[int]:
        return iter(self._centroids)

    def __len__(self) -> int:
        return len(self._centroids)


def find_gaps(sample: Sample, centroids: Mapping[int, Floats]) -> Mapping[int, Gaps]:
    """Return the gaps in `sample` for each K above 1 in `centroids`, or none at all if a K is too large."""
    if max(centroids) > _MAX_K:
        return {}
    return _LazyGaps(sample, {k: centers for k, centers in centroids.items() if k > 1})


def _measure_gaps(sample: Sample, centroids: Floats) -> Gaps:
    """
    Measure the gap between each cluster and its nearest neighbors.

    Points are counted in a cylinder around the line between two centroids. Unlike the union of two clusters it is
    convex, so a unimodal distribution shows no gap in it.
    """
    from scipy.sparse.csgraph import connected_components

    k, weights = len(centroids), sample.weights
    # Only the span of the centroids determines a point's cluster. Other directions would add noise.
    axes = np.linalg.qr((centroids[1:] - centroids[0]).T)[0]
    offsets = sample.points - centroids[0]
    centers = (centroids - centroids[0]) @ axes
    points = offsets @ axes
    squares = (points**2).sum(axis=1) - 2 * centers @ points.T + (centers**2).sum(axis=1)[:, None]
    squared_gaps = ((centers[:, None] - centers) ** 2).sum(axis=2)
    labels = squares.argmin(axis=0)

    # In many dimensions each point measurably attracts its own centroid, which would open a gap at every boundary.
    costs = squares.min(axis=0) + np.einsum("ij,ij->i", offsets, offsets) - (points**2).sum(axis=1)
    biases = (labels == np.arange(k)[:, None]) * 2 * costs / np.bincount(labels, minlength=k)[labels]

    neighbors = np.zeros((k, k), dtype=bool)
    np.put_along_axis(neighbors, np.argsort(squared_gaps)[:, : 1 + _NEIGHBOR_COUNT], True, axis=1)
    pairs = np.triu(neighbors | neighbors.T, 1)
    depths = np.zeros((k, k))
    for i, j in np.argwhere(pairs):
        if squared_gaps[i, j] > 0 and (labels == i).any() and (labels == j).any():
            positions = (squares[i] - squares[j]) / (2 * squared_gaps[i, j]) + 0.5
            radial_squares = squares[i] - positions**2 * squared_gaps[i, j]
            squared_radius = max(_compute_squared_radius(radial_squares[labels == cluster]) for cluster in (i, j))
            is_inside = radial_squares <= squared_radius + 1e-9 * squared_gaps[i, j]
            depths[i, j] = measure_gap_depth(
                (positions + (biases[i] - biases[j]) / (2 * squared_gaps[i, j]))[is_inside], weights[is_inside]
            )
    group_count, _ = connected_components(pairs & (depths < SIGNIFICANT_DEPTH), directed=False)
    return Gaps(int(group_count), float(depths[pairs].min()))


def _compute_squared_radius(squares: Floats) -> float:
    rank = int(_CYLINDER_SHARE * len(squares))
    return float(np.partition(squares, rank)[rank])


def measure_gap_depth(positions: Floats, weights: Floats) -> float:
    """
    Return the depth in standard errors of the density minimum between 0 and 1 below the lower adjacent peak, or 0.

    :param positions: Each point's position on the line from one centroid (0) to the other (1).
    :param weights: Each point's weight.
    """
    bins = np.round(positions * _INNER_BINS + _OUTER_BINS).clip(-1, _BIN_COUNT).astype(int) + 1
    density, variance = (
        np.convolve(np.bincount(bins, weights**power, _BIN_COUNT + 2)[1:-1], _KERNEL**power, "same") for power in (1, 2)
    )
    trough = _GAP_BINS.start + density[_GAP_BINS].argmin()
    peak = min(density[: trough + 1].argmax(), trough + density[trough:].argmax(), key=density.__getitem__)
    if density[trough] >= _MAX_GAP_DENSITY * density[peak]:
        return 0.0
    return float((density[peak] - density[trough]) / np.sqrt(variance[peak] + variance[trough]))
