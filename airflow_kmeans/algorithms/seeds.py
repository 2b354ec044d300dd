"""Draws the points that serve as initial centroids, under any cost."""

from collections.abc import Callable

import numpy as np

from airflow_kmeans.algorithms.points import Indexes
from airflow_kmeans.record import Floats

# The candidates for several seeds are measured together, because one seed at a time is bound by memory bandwidth.
_MAX_BATCH_SIZE = 16


def draw_distinct_indexes(weights: Floats, count: int, random: np.random.Generator) -> Indexes:
    """Return `count` indexes without replacement, with probabilities proportional to `weights`."""
    return random.choice(len(weights), count, replace=False, p=weights / weights.sum())


def draw_indexes(weights: Floats, count: int, random: np.random.Generator) -> Indexes:
    """Return `count` indexes with replacement, with probabilities proportional to `weights`, which may all be 0."""
    cumulative_weights = np.cumsum(weights)
    indexes: Indexes = np.searchsorted(cumulative_weights, random.random(count) * cumulative_weights[-1])
    return indexes


def draw_greedy_seeds(
    compute_costs: Callable[[Indexes], Floats],
    weights: Floats,
    count: int,
    random: np.random.Generator,
    *,
    candidate_count: int,
    costs: Floats | None = None,
) -> list[int]:
    """
    Return the indexes of `count` points by greedy k-means++.

    :param compute_costs: Returns a new array of every point's cost at each given point, of shape (indexes, points).
    :param weights: The weight of each point.
    :param candidate_count: Each seed is the best of this many points, drawn by their weighted cost.
    :param costs: Each point's cost at the existing centroids, if there are any.
    """
    seeds: list[int] = []
    while remaining_count := count - len(seeds):
        batch_size = max(1, min(_MAX_BATCH_SIZE, len(seeds) // 8, remaining_count // 4))
        drawn = draw_indexes(weights if costs is None else weights * costs, batch_size * candidate_count, random)
        batch_costs = compute_costs(drawn).reshape(batch_size, candidate_count, -1)
        for candidates, candidate_costs in zip(drawn.reshape(batch_size, -1), batch_costs, strict=True):
            if costs is not None:
                np.minimum(costs, candidate_costs, out=candidate_costs)
            totals = candidate_costs @ weights
            best = (totals <= totals.min() * (1 + 1e-12)).argmax()  # rounding must not decide a tie
            seeds.append(int(candidates[best]))
            costs = candidate_costs[best]
    return seeds
