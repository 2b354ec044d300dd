"""Predicts the centroids' paths, and whether a condensed table would be faster. An error only costs time."""

import math
from typing import NamedTuple

import numpy as np
import scipy  # its submodules load on first use, which most tasks never reach

from airflow_kmeans.algorithms.convergence import Step
from airflow_kmeans.algorithms.kmeans.region import CANDIDATES_FROM_K, Region
from airflow_kmeans.features.relation import PointRelation
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.record import Floats

_PROBE_POINTS, _PROBE_BUDGET = 2000, 20_000_000
_HORIZONS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48)
_MOVED_DECAY = 0.9
_MAX_COST_RATIO = 0.85
_MIN_QUANTIZED_K = 10

# The time for one row, in units of one distance to a centroid.
_READ_COST, _DISTANCE_COST, _CONDENSE_COST, _LOOKUP_COST = 18, 1.2, 220, 8


class Forecast(NamedTuple):
    """A table that is condensed for `region` would keep about `share` of the source's rows."""

    region: Region
    share: float


def forecast_region(
    sample: Sample,
    step: Step,
    moved_threshold: float | None,
    steps_left: int,
    current: PointRelation,
    source: PointRelation,
) -> Forecast | None:
    """
    Return the region that minimizes the cost of the steps after `step`, or None if `current` is about as cheap.

    :param sample: Estimates the share of the rows of `source` that can still change cluster.
    :param moved_threshold: As in `StopCriteria`.
    :param steps_left: The maximum number of further steps.
    :param current: The relation that the steps read now: `source`, or a condensed table.
    """
    k = len(step.parameters)
    assignment_count = 2 if moved_threshold else 1
    probe = sample.subsample(
        int(np.clip(_PROBE_BUDGET // step.parameters.size, 200, _PROBE_POINTS)), np.random.default_rng(0)
    )
    share = current.size / source.size
    full_row_cost = _READ_COST + assignment_count * _DISTANCE_COST * k
    best = None
    min_cost = (
        _MAX_COST_RATIO
        * share
        * (_READ_COST + assignment_count * _LOOKUP_COST if current.candidates else full_row_cost)
    )
    for step_count, region in _build_regions(step, moved_threshold, steps_left).items():
        distances = scipy.spatial.distance.cdist(probe.points, region.anchors)
        candidate_counts = (distances - region.radii <= (distances + region.radii).min(axis=1, keepdims=True)).sum(
            axis=1
        )
        row_costs = (
            _READ_COST + assignment_count * _LOOKUP_COST * candidate_counts if k >= CANDIDATES_FROM_K else full_row_cost
        )
        movable_share, cost = np.average([candidate_counts > 1, (candidate_counts > 1) * row_costs], 1, probe.weights)
        cost += (share * (_READ_COST + _DISTANCE_COST * k) + _CONDENSE_COST * movable_share) / step_count
        if cost < min_cost:
            best = Forecast(region, movable_share)
            min_cost = cost
    return best


def _build_regions(step: Step, moved_threshold: float | None, steps_left: int) -> dict[int, Region]:
    """Return a region for each number of steps that it should cover. Centroids keep their direction and slow down."""
    assert step.previous is not None
    expected_steps = 8
    if moved_threshold and step.moved:
        expected_steps = 2 + math.ceil(math.log(moved_threshold / step.moved, _MOVED_DECAY))
    # The decay of the moved rows slows down as a descent gets longer.
    steps_left = min(steps_left, max(expected_steps, step.number))
    velocities = step.parameters - step.previous
    # The more centroids there are, the likelier it is that one of them speeds up.
    speeds = _smooth_speeds(np.linalg.norm(velocities, axis=1)) * max(1.15, 0.55 * math.log(len(velocities)))
    # A ball also holds the previous centroid, which the next step counts its moves against.
    half_lengths = {step_count: (step_count**0.9 + 1) / 2 for step_count in _HORIZONS if step_count <= steps_left + 1}
    return {
        step_count: Region(step.previous + half_length * velocities, half_length * speeds)
        for step_count, half_length in half_lengths.items()
    }


def _smooth_speeds(speeds: Floats) -> Floats:
    """Raise the lowest speeds, since neighbors soon move a static centroid. Few distinct values make a faster scan."""
    smoothed: Floats = np.hypot(speeds, 0.6 * np.sqrt(np.median(speeds) * np.quantile(speeds, 0.95)))
    if len(speeds) >= _MIN_QUANTIZED_K:
        levels = np.quantile(smoothed, np.linspace(0, 1, 2 + math.isqrt(len(speeds)))[1:] ** 0.5, method="higher")
        smoothed = levels[np.searchsorted(levels, smoothed)]
    return smoothed
