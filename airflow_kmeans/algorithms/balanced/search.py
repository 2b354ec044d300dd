"""Fits centroids and offsets to the sample: Lloyd's algorithm with a transportation problem as its assignment step."""

from collections.abc import Iterator

import numpy as np

from airflow_kmeans.algorithms.balanced.clusters import OffsetCentroids
from airflow_kmeans.algorithms.balanced.limits import SizeLimits
from airflow_kmeans.algorithms.balanced.transport import Flow, TransportProblem, solve_transport
from airflow_kmeans.algorithms.multi_start import MultiStartSearch, Trial, convert_to_loss
from airflow_kmeans.algorithms.seeds import draw_distinct_indexes, draw_indexes
from airflow_kmeans.algorithms.sums import sum_by_cluster
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.record import Floats

#: The costs that the worker holds at once: points times clusters.
MAX_COST_COUNT = 2**23

_MIN_SEARCH_POINTS, _SEARCH_POINTS_PER_CLUSTER = 1500, 50
_VALIDATION_FACTOR = 8
# A descent ends at a step that would gain less than this share of the cost. On all of a large sample steps are slow.
_SEARCH_TOLERANCE, _VALIDATION_TOLERANCE, _LARGE_SAMPLE_TOLERANCE, _EXACT_TOLERANCE = 2e-3, 1e-4, 3e-4, 1e-12
# It also ends after this many steps without a lower cost, since split points can make it cycle.
_MAX_STALLED_STEPS = 3
_MAX_SEARCH_STEPS = 50
# Shares are raised to this power before they enter the means, so that a split point ends up inside one cluster.
_SHARPENING_POWER = 4


class BalancedSearch(MultiStartSearch[OffsetCentroids]):
    """
    The search for clusters of `sample` that meet `limits`, if points may be split.

    :param unlimited: The centroids without limits, which are the first start. The others are random points.
    :param margin: The published centroids stay where they are unless moving them lowers the loss by this.
    """

    finalist_count = 2

    def __init__(
        self, sample: Sample, limits: SizeLimits, unlimited: OffsetCentroids, margin: float, random: np.random.Generator
    ) -> None:
        self._sample = sample
        self._limits = limits
        self._unlimited = unlimited
        self._margin = margin
        self._random = random
        search_size = max(_MIN_SEARCH_POINTS, _SEARCH_POINTS_PER_CLUSTER * limits.k)
        self._subsample = sample.subsample(search_size, random)
        self._validation_size = min(_VALIDATION_FACTOR * search_size, MAX_COST_COUNT // limits.k)
        self._validation_subsample = sample.subsample(self._validation_size, random)

    def find_finalists(self, start_count: int, swap_count: int) -> list[OffsetCentroids]:
        """Return the best starts, or only the unlimited centroids if they meet the limits."""
        if self._run_descent(self._validation_subsample, self._unlimited, max_steps=0).parameters.offsets.any():
            return super().find_finalists(start_count, swap_count)
        return [self._unlimited]

    def generate_trials(self, start_count: int) -> Iterator[Trial[OffsetCentroids]]:
        subsample = self._subsample
        yield self._run_search_descent(self._unlimited)
        for _ in range(start_count - 1):
            indexes = draw_distinct_indexes(subsample.weights, self._limits.k, self._random)
            yield self._run_search_descent(self._build_start(subsample.points[indexes]))

    def propose_swap(self, best: Trial[OffsetCentroids], failure_count: int) -> Trial[OffsetCentroids]:
        """Move a random centroid to a point that is drawn by its score, which is high in a cluster that is full."""
        subsample, clusters = self._subsample, best.parameters
        scores = (clusters.compute_costs(subsample.points) + clusters.offsets[:, None]).min(axis=0)
        (point_index,) = draw_indexes(subsample.weights * (scores - scores.min()), 1, self._random)
        centroids = clusters.centroids.copy()
        centroids[self._random.integers(self._limits.k)] = subsample.points[point_index]
        return self._run_search_descent(self._build_start(centroids))

    def validate_parameters(self, parameters: OffsetCentroids) -> Trial[OffsetCentroids]:
        return self._run_descent(self._validation_subsample, parameters, _MAX_SEARCH_STEPS, _VALIDATION_TOLERANCE)

    def validate_published(self, centroids: Floats) -> Trial[OffsetCentroids]:
        unmoved = self._run_descent(self._validation_subsample, self._build_start(centroids), max_steps=0)
        moved = self.validate_parameters(unmoved.parameters)
        return moved if moved.is_better(unmoved, self._margin) else unmoved

    def finish_descent(self, clusters: OffsetCentroids, max_steps: int) -> OffsetCentroids:
        """Return `clusters` after up to `max_steps` steps on as much of the sample as fits in memory."""
        sample = self._sample.subsample(MAX_COST_COUNT // self._limits.k, self._random)
        exact = len(self._sample) <= self._validation_size
        tolerance = _EXACT_TOLERANCE if exact else _LARGE_SAMPLE_TOLERANCE
        return self._run_descent(sample, clusters, max_steps, tolerance, exact=exact).parameters

    def _build_start(self, centroids: Floats) -> OffsetCentroids:
        return self._unlimited.replace(centroids=centroids)

    def _run_descent(
        self, sample: Sample, clusters: OffsetCentroids, max_steps: int, tolerance: float = 0, *, exact: bool = False
    ) -> Trial[OffsetCentroids]:
        """Step from `clusters` until a step would gain less than `tolerance` of the cost of `sample`."""
        center = np.median(sample.points[:101], axis=0)
        points = sample.points - center
        squares = np.einsum("ij,ij->i", points, points)
        weights = sample.weights * (self._limits.total / sample.weights.sum())
        step_costs = []
        for step in range(max_steps + 1):
            centroids = clusters.centroids - center
            costs = -2 * centroids @ points.T
            costs += squares
            costs += np.einsum("ij,ij->i", centroids, centroids)[:, None]
            problem = TransportProblem(costs, weights, self._limits.minimum, self._limits.maximum)
            flow = solve_transport(problem, clusters.offsets, exact=exact)
            clusters = clusters.replace(offsets=flow.offsets)
            step_costs.append(_compute_cost(problem, flow))
            totals, sizes = _sum_points(sample.points, weights, flow)
            means = clusters.distance.compute_centers(totals, sizes)
            gain = sizes @ ((means - clusters.centroids) ** 2).sum(axis=1)
            is_stalled = step - np.argmin(step_costs) >= _MAX_STALLED_STEPS
            if step == max_steps or is_stalled or gain <= tolerance * abs(step_costs[-1]):
                break
            clusters = clusters.replace(centroids=means)
        return Trial(clusters, convert_to_loss(step_costs[-1]))

    def _run_search_descent(self, clusters: OffsetCentroids) -> Trial[OffsetCentroids]:
        return self._run_descent(self._subsample, clusters, _MAX_SEARCH_STEPS, _SEARCH_TOLERANCE)


def _get_remaining_weights(weights: Floats, flow: Flow) -> Floats:
    """Return the weight that each point keeps under its label. It is negative for a sampled point."""
    remaining = weights.copy()
    remaining[flow.moved] -= flow.moved_weights
    return remaining


def _compute_cost(problem: TransportProblem, flow: Flow) -> float:
    """Return the total cost of `flow`, without the offsets."""
    own_costs = problem.costs[flow.labels, np.arange(len(flow.labels))]
    moved_costs = (problem.costs[:, flow.moved] * flow.shares).sum(axis=0)
    return float(_get_remaining_weights(problem.weights, flow) @ own_costs + flow.moved_weights @ moved_costs)


def _sum_points(points: Floats, weights: Floats, flow: Flow) -> tuple[Floats, Floats]:
    """Return the weighted sum of each cluster's `points` under `flow`, and its size."""
    k = len(flow.offsets)
    remaining = _get_remaining_weights(weights, flow)
    shares = flow.shares**_SHARPENING_POWER
    moved_weights = shares / shares.sum(axis=0) * flow.moved_weights
    totals = sum_by_cluster(points, flow.labels, remaining, k) + moved_weights @ points[flow.moved]
    return totals, np.bincount(flow.labels, remaining, k) + moved_weights.sum(axis=1)
