"""
Runs several starts of k-means in the same arrays.

On a small sample the number of NumPy calls determines the time, so all starts together cost little more than one.
"""

import numpy as np
import scipy  # its submodules load on first use, which most tasks never reach

from airflow_kmeans.algorithms.points import Points
from airflow_kmeans.record import Floats

_CANDIDATE_COUNT = 2
# After each of these numbers of steps, only the better half of the starts goes on.
_ROUND_LENGTHS = (2, 2, 3)


def run_stacked_starts(points: Points, k: int, start_count: int, random: np.random.Generator) -> Floats:
    """Return the best `k` centroids of `start_count` starts by greedy k-means++, after a few Lloyd steps."""
    values = points.values.astype(float) - points.center
    weights = points.weights
    terms = np.column_stack([values, np.ones(len(values))]) * weights[:, None]
    centroids = _draw_seeds(values, weights, k, start_count, random)
    costs = _compute_costs(centroids, values)
    for step_count in _ROUND_LENGTHS:
        for _ in range(step_count):
            # A point that ties joins both clusters, so rounding decides nothing. An empty cluster keeps its centroid.
            sums = (costs <= costs.min(axis=1, keepdims=True) * (1 + 1e-9)).astype(float) @ terms
            np.divide(sums[..., :-1], sums[..., -1:], out=centroids, where=sums[..., -1:] > 0)
            costs = _compute_costs(centroids, values)
        survivors = _rank_totals(costs.min(axis=1) @ weights)[: -(-len(centroids) // 2)]
        centroids, costs = centroids[survivors], costs[survivors]
    best: Floats = centroids[0] + points.center
    return best


def _draw_seeds(values: Floats, weights: Floats, k: int, start_count: int, random: np.random.Generator) -> Floats:
    """Return `k` of `values` for each start, with shape (starts, k, dimensions)."""
    starts = np.arange(start_count)
    seeds = np.empty((start_count, k, values.shape[1]))
    costs = np.ones((start_count, len(values)))
    for index in range(k):
        cumulative = (costs * weights).cumsum(axis=1)
        targets = random.random((start_count, _CANDIDATE_COUNT if index else 1)) * cumulative[:, -1:]
        candidates = values[(cumulative[:, None] >= targets[..., None]).argmax(axis=2)]
        candidate_costs = _compute_costs(candidates, values)
        if index:
            np.minimum(candidate_costs, costs[:, None], out=candidate_costs)
        best = _rank_totals(candidate_costs @ weights)[:, 0]
        seeds[:, index], costs = candidates[starts, best], candidate_costs[starts, best]
    return seeds


def _compute_costs(centroids: Floats, values: Floats) -> Floats:
    """Return the squared distances from `centroids` of shape (starts, k, dimensions), as (starts, k, points)."""
    costs: Floats = scipy.spatial.distance.cdist(centroids.reshape(-1, values.shape[1]), values, "sqeuclidean")
    return costs.reshape(*centroids.shape[:2], -1)


def _rank_totals(totals: Floats) -> np.ndarray:
    """Return the ascending order along the last axis. Totals that differ only by rounding keep their order."""
    return (totals / (totals.max() or 1)).astype(np.float32).argsort(kind="stable")
