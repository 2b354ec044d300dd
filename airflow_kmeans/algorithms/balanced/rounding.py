"""Turns the cheapest flow, which may split points and has ties, into offsets that assign each point to one cluster."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from airflow_kmeans.algorithms.balanced.limits import SizeLimits
from airflow_kmeans.algorithms.balanced.transport import Flow, TransportProblem, solve_transport
from airflow_kmeans.algorithms.points import Indexes
from airflow_kmeans.features.sample import group_indexes
from airflow_kmeans.record import Floats

_MAX_TIGHTENINGS = 8
# Exceeds the relative difference between the scores that NumPy and ClickHouse's kernels compute.
_ROUNDING_ERROR = 1e-13
# The margins by which every point should win its cluster, relative to the median cost. The first possible one is used.
_MARGINS = (1e-3, 1e-4, 1e-5, 1e-6, 1e-8, 0)


class Rounding(NamedTuple):
    """
    The result of `find_offsets`.

    :param offsets: None if none were found.
    :param split_weight: The weight of the heaviest point that the cheapest flow splits, or else the lightest.
    """

    offsets: Floats | None
    split_weight: float


def find_offsets(problem: TransportProblem, limits: SizeLimits, flow: Flow, max_margin: float = math.inf) -> Rounding:
    """
    Return offsets under which the points of `problem` meet `limits`, given its cheapest `flow`.

    Where a split point takes a cluster beyond a limit, that cluster's limits are tightened.

    :param max_margin: Bounds the change of the offsets that removes the ties.
    """
    equal_size = limits.total / limits.k
    margins = np.zeros(limits.k)
    is_split = flow.shares.max(axis=0, initial=0) < 1 - 1e-9
    split_weight = float(flow.moved_weights.max(where=is_split, initial=problem.weights.min()))
    tightened = problem
    for _ in range(_MAX_TIGHTENINGS):
        labels = flow.round_labels()
        violations = limits.compute_violations(problem.compute_sizes(labels))
        if not violations.any():
            return Rounding(_separate_clusters(problem.costs, labels, flow.offsets, max_margin), split_weight)
        margins = np.where(violations, 2 * margins + violations, margins)
        minimums = np.minimum(limits.minimum + margins, equal_size)
        maximums = np.maximum(limits.maximum - margins, equal_size)
        if np.all((minimums == tightened.minimums) & (maximums == tightened.maximums)):
            break
        tightened = replace(problem, minimums=minimums, maximums=maximums)
        flow = solve_transport(tightened, flow.offsets)
    return Rounding(None, split_weight)


def _separate_clusters(costs: Floats, labels: Indexes, offsets: Floats, max_shift: float) -> Floats | None:
    """Return offsets within `max_shift` of `offsets` under which `labels` has no ties, or None if there are none."""
    k = len(offsets)
    errors = _ROUNDING_ERROR * (costs + np.abs(offsets)[:, None])
    # slacks[i, j] is how far the offset of cluster i can rise against that of j before it loses a point to it.
    slacks = np.full((k, k), np.inf)
    for index, members in enumerate(group_indexes(labels, k)):
        highest_scores = costs[index, members] + offsets[index] + errors[index, members]
        lowest_scores = costs[:, members] + offsets[:, None] - errors[:, members]
        slacks[index] = (lowest_scores - highest_scores).min(axis=1, initial=np.inf)
    np.fill_diagonal(slacks, np.inf)
    if not offsets.any() and (slacks > 0).all():
        return offsets

    for margin in np.median(costs[labels, np.arange(len(labels))]) * np.array(_MARGINS):
        shifts = np.zeros(k)
        for _ in range(k):  # Bellman-Ford
            shifts, previous = np.minimum(shifts, (shifts + slacks - margin).min(axis=1)), shifts
            if np.array_equal(shifts, previous):
                if np.ptp(shifts) <= max_shift:
                    separated: Floats = offsets + shifts
                    return separated
                break
    return None
