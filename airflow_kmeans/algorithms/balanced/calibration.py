"""Adjusts the offsets until the limits hold on every row, and not only on the sample."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from airflow_kmeans.algorithms.balanced.clusters import OffsetCentroids
from airflow_kmeans.algorithms.balanced.limits import SizeLimits
from airflow_kmeans.algorithms.balanced.rounding import find_offsets
from airflow_kmeans.algorithms.balanced.transport import TransportProblem, compute_gaps, solve_transport
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.sample import Sample, compute_quantiles
from airflow_kmeans.record import Floats

_MAX_WORKER_ATTEMPTS, _MAX_SCAN_ATTEMPTS, _MAX_SCANS = 40, 10, 30
# The points that a scan should return, and a bound on their scores. Twice as many are accepted where that makes the
# result exact, and the scan fails beyond `_OVERFLOW_FACTOR` times as many.
_POINTS_PER_SCAN, _SCORES_PER_SCAN, _OVERFLOW_FACTOR = 100_000, 2**22, 4
# A scan covers this many standard errors of the sizes on each side of a boundary.
_STANDARD_ERRORS = 6
# A scan gives exact offsets if they change by less than its band's width. The rest of that is left for rounding.
_MAX_EXACT_SHIFT = 0.9
_WIDENING_FACTOR = 4
_GAP_SAMPLE_SIZE = 20_000
# The jitter of the centroids grows by this factor with each attempt, up to this share of a cluster's radius.
_JITTER_GROWTH, _MAX_JITTER = 1.3, 0.1


@dataclass(frozen=True)
class BoundaryRequest:
    """
    A scan for a sample of the distinct points near the boundaries.

    A point is in the band if another cluster's score exceeds its own by at most the sum of the two clusters' `radii`.

    :param rate: The probability that a point in the band is returned. Outside, it falls with the squared excess.
    :param max_points: The scan gives no result if the sample is larger.
    """

    clusters: OffsetCentroids
    radii: Floats
    rate: float = 1
    max_points: int = 0

    def compute_probabilities(self, scores: Floats) -> Floats:
        """Return the probability that each point is returned, given `scores` of shape (clusters, points)."""
        gaps, labels = compute_gaps(scores)
        gaps /= self.radii[:, None] + self.radii[labels]
        probabilities: Floats = self.rate / np.maximum(gaps.min(axis=0), 1) ** 2
        return probabilities

    def measure_shift(self, offsets: Floats) -> float:
        """Return the change to `offsets`, in widths of the band. Up to 1, no point outside it changes cluster."""
        changes = offsets - self.clusters.offsets
        return float((np.subtract.outer(changes, changes) / np.add.outer(self.radii, self.radii)).max())


@dataclass(frozen=True)
class Boundary:
    """
    The result of a `BoundaryRequest`.

    :param sizes: The exact weight of each cluster.
    :param scores: Shape (clusters, points).
    :param weights: The total weight of each point's rows.
    """

    sizes: Floats
    scores: Floats
    weights: Floats


BoundaryScan = Callable[[BoundaryRequest], Boundary | None]


def calibrate_in_worker(
    clusters: OffsetCentroids, limits: SizeLimits, sample: Sample, random: np.random.Generator
) -> OffsetCentroids:
    """Return `clusters` adjusted to meet `limits` on the complete `sample`. Raise `KMeansError` if that fails."""
    split_weight = 0.0
    attempted = clusters
    for attempt in range(_MAX_WORKER_ATTEMPTS):
        costs = attempted.compute_costs(sample.points)
        problem = TransportProblem(costs, sample.weights, limits.minimum, limits.maximum)
        rounding = find_offsets(problem, limits, solve_transport(problem, clusters.offsets))
        if rounding.offsets is not None:
            return attempted.replace(offsets=rounding.offsets)
        split_weight = max(split_weight, rounding.split_weight)
        attempted = _jitter_centroids(clusters, sample, rounding.split_weight / limits.total, attempt, random)
    raise limits.build_indivisible_error(split_weight)


def calibrate_with_scans(
    clusters: OffsetCentroids,
    limits: SizeLimits,
    sample: Sample,
    distinct_count: int,
    scan_boundary: BoundaryScan,
    random: np.random.Generator,
) -> OffsetCentroids:
    """
    Return `clusters` adjusted to meet `limits` on all rows. Raise `KMeansError` if that fails.

    The sample's error can only be corrected by rows near a boundary. If those fit in the worker, one scan gives exact
    offsets. Otherwise a sample of them gives better offsets, and the next scan covers a narrower band.

    :param distinct_count: An estimate of the distinct points among the rows.
    """
    k = limits.k
    point_budget = min(_POINTS_PER_SCAN, _SCORES_PER_SCAN // k)
    effective_size = sample.weights.sum() ** 2 / (sample.weights**2).sum()
    share = min(_STANDARD_ERRORS * math.sqrt(k / effective_size), 0.5)
    # Some points with the number of distinct points that each represents, which predict the size of a scan's result.
    costs = clusters.compute_costs(sample.points[:_GAP_SAMPLE_SIZE])
    weights = sample.weights[:_GAP_SAMPLE_SIZE]
    point_counts = weights * (distinct_count / weights.sum())
    radii = _estimate_radii(costs + clusters.offsets[:, None], weights, share)
    attempt = 0
    for _ in range(_MAX_SCANS):
        # The optimal offsets tie on some points, which kernels that round differently would assign differently.
        dither = 1e-6 * radii * random.standard_normal(k)
        clusters = clusters.replace(offsets=np.where(clusters.offsets, clusters.offsets + dither, 0))
        request = BoundaryRequest(clusters, radii, max_points=_OVERFLOW_FACTOR * point_budget)
        point_count = point_counts @ request.compute_probabilities(costs + clusters.offsets[:, None])
        request = replace(request, rate=1 if point_count <= 2 * point_budget else point_budget / point_count)
        while not (boundary := scan_boundary(request)):
            request = replace(request, rate=request.rate / (2 * _OVERFLOW_FACTOR))
        if not limits.compute_violations(boundary.sizes).any():
            return clusters
        limits.check_total(boundary.sizes.sum())

        point_counts = 1 / request.compute_probabilities(boundary.scores)
        costs = boundary.scores - clusters.offsets[:, None]
        weights = boundary.weights * point_counts
        fixed_sizes = boundary.sizes - np.bincount(boundary.scores.argmin(axis=0), weights, k)
        problem = TransportProblem(costs, weights, limits.minimum, limits.maximum, fixed_sizes)
        flow = solve_transport(problem, clusters.offsets)
        if not flow.is_optimal:
            radii = radii * _WIDENING_FACTOR
            continue
        offsets, shift = flow.offsets, request.measure_shift(flow.offsets)
        if request.rate < 1 or shift > _MAX_EXACT_SHIFT:
            remaining_error = _STANDARD_ERRORS / 2 * math.sqrt(k / len(weights)) * max(1, shift)
            fitting_factor = request.rate * point_budget / len(weights)
            radii = radii * min(max(remaining_error, fitting_factor), 1)
        else:
            rounded, split_weight = find_offsets(problem, limits, flow, (1 - _MAX_EXACT_SHIFT) * radii.min())
            if rounded is not None and request.measure_shift(rounded) <= 1:
                return clusters.replace(offsets=rounded)
            if attempt == _MAX_SCAN_ATTEMPTS or split_weight > limits.maximum:
                raise limits.build_indivisible_error(split_weight)
            if rounded is None:
                clusters = _jitter_centroids(clusters, sample, split_weight / limits.total, attempt, random)
            else:
                offsets = rounded
            attempt += 1
        clusters = clusters.replace(offsets=offsets)
    raise KMeansError(
        f"k={k}: the size limits of {limits} were not met after {_MAX_SCANS} scans. "
        "Widen the range from size_min to size_max."
    )


def _estimate_radii(scores: Floats, weights: Floats, share: float) -> Floats:
    """Return radii for a band with about `share` of the `weights` of points with `scores`, equally at each cluster."""
    gaps, _ = compute_gaps(scores)
    gaps[gaps <= 1e-9 * np.abs(scores)] = np.inf  # a split point has no gap, however heavy it is
    widths = [compute_quantiles(row, weights, [share / (len(gaps) - 1)], weights.min())[0] for row in gaps]
    radii: Floats = np.nan_to_num(widths, nan=1) / 2
    return radii


def _jitter_centroids(
    clusters: OffsetCentroids, sample: Sample, split_share: float, attempt: int, random: np.random.Generator
) -> OffsetCentroids:
    """Move the centroids randomly, by enough that a point with `split_share` of all weight leaves its boundary."""
    k, width = clusters.centroids.shape
    radius = np.sqrt(clusters.compute_costs(sample.points[:_GAP_SAMPLE_SIZE]).min(axis=0).mean())
    deviation = radius * min(k * split_share * _JITTER_GROWTH**attempt, _MAX_JITTER) / math.sqrt(width)
    moved = clusters.centroids + deviation * random.standard_normal((k, width))
    return clusters.replace(centroids=clusters.distance.compute_centers(moved, np.ones(k)))
