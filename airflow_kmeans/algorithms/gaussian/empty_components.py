"""Keeps every component the most probable one for at least one point of the sample, and thus for one row."""

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.algorithms.gaussian.em import compute_responsibilities
from airflow_kmeans.algorithms.gaussian.mixture import Mixture
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.record import Floats

# A component wins a point by this score difference, which exceeds the rounding difference between NumPy and SQL.
_SCORE_MARGIN = 1e-3
_MAX_ANCHOR_CANDIDATES = 10_000


def find_empty_components(mixture: Mixture, points: Floats) -> NDArray[np.intp]:
    """Return the indexes of the components that are the most probable one for none of `points`."""
    is_empty = np.ones(len(mixture.weights), bool)
    for scores in mixture.iterate_scores(points):
        is_best = scores < scores.min(axis=0) + _SCORE_MARGIN / 2
        is_empty &= ~(is_best & (is_best.sum(axis=0) == 1)).any(axis=1)
        if not is_empty.any():
            break
    return np.flatnonzero(is_empty)


def refill_empty_components(mixture: Mixture, sample: Sample) -> Mixture:
    """Return `mixture` itself if no component is empty, and otherwise one in which each wins a point of `sample`."""
    if not len(find_empty_components(mixture, sample.points)):
        return mixture
    anchored = _anchor_components(mixture, sample.points)
    # One classification step, so that each mean describes the points that its component wins.
    sums, _ = compute_responsibilities(sample, anchored, hard=True)
    weights = np.maximum(sums.weights, sample.weights.min())
    centered = Mixture(
        centroids=anchored.means + sums.offsets / weights[:, None],
        weights=weights / weights.sum(),
        variances=anchored.variances,
        variables=anchored.variables,
    )
    return _anchor_components(centered, sample.points)


def _anchor_components(mixture: Mixture, points: Floats) -> Mixture:
    """
    Give each component a distinct anchor among `points`, and raise the weights until each wins its anchor.

    The anchors are an optimal assignment, for which such weights exist unless two components are equal.
    """
    from scipy.optimize import linear_sum_assignment

    k = len(mixture.weights)
    candidates = points[:_MAX_ANCHOR_CANDIDATES].astype(float)
    scores = np.hstack(list(mixture.iterate_scores(candidates)))
    anchors = candidates[linear_sum_assignment(scores - scores.min(axis=0))[1]]
    # Moving the means towards the anchors separates equal components.
    for fraction in (0, 0.1, 0.5, 1):
        means = mixture.means + fraction * (anchors - mixture.means)
        variances = mixture.variances
        if fraction == 1:  # with equal covariances, each component has the highest density at its own mean
            variances = np.stack([np.average(variances, axis=0, weights=mixture.weights)] * k)
        moved = Mixture(centroids=means, weights=mixture.weights, variances=variances, variables=mixture.variables)
        refilled = _raise_weights(moved, anchors)
        if not len(find_empty_components(refilled, anchors)):
            break
    return refilled


def _raise_weights(mixture: Mixture, anchors: Floats) -> Mixture:
    """Raise the weights by the least factors with which component `i` wins `anchors[i]`, by Bellman-Ford."""
    scores = mixture.compute_scores(anchors - mixture.means[:, None])
    deficits = np.diagonal(scores) - scores + _SCORE_MARGIN * (1 - np.eye(len(anchors)))
    bonuses = np.zeros(len(anchors))
    for _ in anchors:
        bonuses = (deficits + bonuses[:, None]).max(axis=0)
    weights = mixture.weights * np.exp(np.maximum((bonuses - bonuses.max()) / 2, -600))
    return Mixture(
        centroids=mixture.means,
        weights=weights / weights.sum(),
        variances=mixture.variances,
        variables=mixture.variables,
    )
