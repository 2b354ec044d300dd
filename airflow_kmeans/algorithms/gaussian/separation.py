"""Measures whether a mixture's components are separate groups, or only approximate the shape of a non-normal one."""

from dataclasses import dataclass

import numpy as np

from airflow_kmeans.algorithms.gaussian.constraints import Constraints
from airflow_kmeans.algorithms.gaussian.mixture import Mixture
from airflow_kmeans.algorithms.selection.gaps import measure_gap_depth
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.record import Floats

_MAX_POINTS, _NEIGHBOR_COUNT = 10_000, 3
# Two components are separate if the probability of one category differs by this much.
_MIN_PROBABILITY_DIFFERENCE = 1 / 3
# The depth of a pair that needs no density test. It is finite so that it is valid JSON.
_MAX_GAP_DEPTH = 100.0


@dataclass(frozen=True)
class Separation:
    """
    How distinct the components of a mixture are.

    :param entropy: The mean of -log(probability of the row's own component).
    :param gap_depth: The depth of the shallowest density gap between neighbouring components, in standard errors.
    """

    entropy: float
    gap_depth: float


def measure_separation(mixture: Mixture, sample: Sample, constraints: Constraints, row_count: float) -> Separation:
    """Measure `mixture` on an unweighted resample of `sample`, which represents `row_count` rows."""
    point_count = int(np.clip(round(row_count), 1, _MAX_POINTS))
    cumulative_weights = np.cumsum(sample.weights)
    quantiles = (np.arange(point_count) + 0.5) / point_count
    points = sample.points[np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])].astype(float)

    scores = np.hstack(list(mixture.iterate_scores(points)))
    entropy = np.log(np.exp((scores.min(axis=0) - scores) / 2).sum(axis=0)).mean()
    # Noise of one resolution step fills the gaps between the adjacent values of a discrete column.
    points += np.random.default_rng(0).uniform(-1, 1, points.shape) * np.sqrt(constraints.floors) * mixture.numeric_mask
    labels = np.hstack([block.argmin(axis=0) for block in mixture.iterate_scores(points)])
    distances = np.hstack(list(mixture.iterate_scores(mixture.means))) - mixture.min_scores[:, None]
    neighbors = np.argsort(distances, axis=1, kind="stable")[:, : 1 + _NEIGHBOR_COUNT]
    pairs = {(min(i, j), max(i, j)) for i, row in enumerate(neighbors.tolist()) for j in row if i != j}
    depths = [_measure_pair(mixture, i, j, points[np.isin(labels, (i, j))]) for i, j in pairs]
    return Separation(float(entropy), min([_MAX_GAP_DEPTH, *depths]))


def _measure_pair(mixture: Mixture, i: int, j: int, points: Floats) -> float:
    """Return the gap depth between components `i` and `j`, along their linear discriminant."""
    difference = mixture.means[j] - mixture.means[i]
    for variable in mixture.variables:
        if np.abs(difference[variable.start : variable.stop]).max() >= _MIN_PROBABILITY_DIFFERENCE * variable.scale:
            return _MAX_GAP_DEPTH
    mask = mixture.numeric_mask
    difference = difference[mask]
    if not difference.any():
        return 0.0
    pooled = mixture.variances[i] + mixture.variances[j]
    direction = difference / pooled[mask] if mixture.is_diagonal else np.linalg.solve(pooled[mask][:, mask], difference)
    positions = (points - mixture.means[i])[:, mask] @ direction / (difference @ direction)
    return measure_gap_depth(positions, np.ones(len(positions)))
