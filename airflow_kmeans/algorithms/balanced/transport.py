"""
The cheapest assignment of weighted points to clusters of limited size, which is a transportation problem.

Its dual variables are the offsets: at the optimum, each point is in a cluster with the lowest cost plus offset. A
linear program over all points would be slow, so each step bounds the change of each offset by a radius. Only the
points near a boundary can then change cluster, and only those enter the program. A point's gap at a cluster is what
its score would rise by if it moved there.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy  # its submodules load on first use, which most tasks never reach

from airflow_kmeans.algorithms.points import Indexes
from airflow_kmeans.record import Floats

# The moves that one linear program should have. With many more, a sample of them is used.
_BASE_MOVE_COUNT, _MOVES_PER_CLUSTER = 150, 20
# That count grows by this factor in each step, so the steps end with an exact one.
_MOVE_COUNT_GROWTH = 1.4
# A cluster's radius covers this many times the weight that must change cluster, and grows where it was too small.
_COVERAGE_FACTOR, _RADIUS_GROWTH = 2, 3
# The tolerance of the solver, relative to a radius and to a point's weight.
_SOLVER_TOLERANCE = 1e-7
# The relative rounding error of a sum of weights.
_SUM_ERROR = 1e-11


@dataclass(frozen=True)
class TransportProblem:
    """
    Points to assign, and the limits on each cluster's size.

    :param costs: Shape (clusters, points).
    :param fixed_sizes: The weight that each cluster has apart from these points.
    """

    costs: Floats
    weights: Floats
    minimums: Floats | float
    maximums: Floats | float
    fixed_sizes: Floats | float = 0

    def compute_sizes(self, labels: Indexes) -> Floats:
        """Return the size of each cluster if the points have these `labels`."""
        sizes: Floats = np.bincount(labels, self.weights, len(self.costs)).astype(float) + self.fixed_sizes
        return sizes


@dataclass(frozen=True)
class Flow:
    """
    An assignment in which the points at `moved` are distributed over the clusters, and the others keep their `labels`.

    :param shares: Shape (clusters, moved points). Each column adds up to 1.
    :param moved_weights: The weight that each moved point represents. Beyond its own if the points were sampled.
    :param is_optimal: False if the flow breaks the limits, because the fixed sizes leave no other.
    """

    offsets: Floats
    labels: Indexes
    moved: Indexes
    shares: Floats
    moved_weights: Floats
    is_optimal: bool

    def round_labels(self) -> Indexes:
        """Return the cluster with the largest share of each point."""
        labels = self.labels.copy()
        labels[self.moved] = self.shares.argmax(axis=0)
        return labels


class _Band(NamedTuple):
    """The points at `indexes`, which are near a boundary, with the weight that each represents."""

    indexes: Indexes
    weights: Floats


def solve_transport(problem: TransportProblem, offsets: Floats, *, exact: bool = True) -> Flow:
    """
    Return the cheapest flow for `problem`, starting from `offsets`.

    :param exact: If False, the last step may use a sample of the points near the boundaries.
    """
    k, point_count = problem.costs.shape
    move_count: float = _BASE_MOVE_COUNT + _MOVES_PER_CLUSTER * k
    min_radii = np.zeros(k)
    max_radius = np.ptp(offsets) + k * np.ptp(problem.costs) if point_count else 0  # optimal offsets are closer
    while True:
        gaps, labels = compute_gaps(problem.costs + offsets[:, None])
        sizes = problem.compute_sizes(labels)
        # At the optimum, a cluster with a positive offset is at its maximum, and one with a negative at its minimum.
        lows = np.where(offsets > 0, problem.maximums, problem.minimums)
        highs = np.where(offsets < 0, problem.minimums, problem.maximums)
        imbalances = np.abs(sizes - sizes.clip(lows, highs))
        if not (imbalances.any() and point_count and k > 1):
            return Flow(offsets, labels, labels[:0], np.empty((k, 0)), np.empty(0), k == 1 or not imbalances.any())

        covered_weights = _COVERAGE_FACTOR * np.maximum(imbalances, imbalances.mean())
        ranks = np.maximum(move_count / (2 * k), covered_weights / np.median(problem.weights[:1001]))
        radii = np.maximum(_find_gaps(gaps, ranks), min_radii)
        is_move = gaps <= radii[:, None] + radii[labels]
        indexes = np.flatnonzero(is_move.any(axis=0))
        band = _Band(indexes, problem.weights[indexes])
        rate = move_count / np.count_nonzero(is_move)
        is_sampled = rate < 0.4
        if is_sampled:
            band = _sample_band(band, gaps[:, indexes], labels[indexes], rate)
        allowed_gaps = np.where(is_move[:, band.indexes], gaps[:, band.indexes], np.inf)
        flow = _solve_in_region(problem, offsets, labels, band, allowed_gaps, radii)
        if flow.is_optimal and not (is_sampled and exact):
            return flow
        if flow.is_optimal:
            min_radii = np.zeros(k)
        else:
            if min_radii.max() >= max_radius and not is_sampled:
                return flow
            min_radii = np.minimum(_RADIUS_GROWTH * np.abs(flow.offsets - offsets), 2 * max_radius)
        offsets = flow.offsets
        move_count *= _MOVE_COUNT_GROWTH


def compute_gaps(scores: Floats) -> tuple[Floats, Indexes]:
    """Return the gaps for `scores` of shape (clusters, points), infinite at a point's own cluster, and that cluster."""
    labels = scores.argmin(axis=0)
    gaps = scores - scores.min(axis=0)
    gaps[labels, np.arange(len(labels))] = np.inf
    return gaps, labels


def _find_gaps(gaps: Floats, ranks: Floats) -> Floats:
    """Return each cluster's finite gap at its rank in ascending order, or else its largest. All are positive."""
    ranks = np.minimum(ranks, (gaps < np.inf).sum(axis=1) - 1).astype(int)
    selected = np.array([np.partition(row, rank)[rank] for row, rank in zip(gaps, ranks, strict=True)])
    is_usable = (selected > 0) & (selected < np.inf)
    if is_usable.all():
        return selected
    smallest = np.min(gaps, where=gaps > 0, initial=np.inf)
    return np.where(is_usable, selected, smallest if smallest < np.inf else 1)


def _sample_band(band: _Band, gaps: Floats, labels: Indexes, rate: float) -> _Band:
    """Return a systematic sample of `band` at `rate`, by weight, and stratified by boundary and by gap."""
    smallest_gaps = gaps.min(axis=0)
    order = np.argsort(labels * len(gaps) + gaps.argmin(axis=0) + smallest_gaps / (2 * smallest_gaps.max() or 1))
    stride = band.weights.mean() / rate
    counts = np.diff(np.floor(np.cumsum(band.weights[order]) / stride + 0.5), prepend=0)
    return _Band(band.indexes[order[counts > 0]], counts[counts > 0] * stride)


def _solve_in_region(
    problem: TransportProblem, offsets: Floats, labels: Indexes, band: _Band, gaps: Floats, radii: Floats
) -> Flow:
    """
    Return the best flow among the points of `band`, whose offsets are within `radii` of `offsets`.

    :param gaps: Those of the points of `band`, and infinity where a move is not allowed.
    """
    k = len(offsets)
    sizes = problem.compute_sizes(labels)
    targets, columns = np.nonzero(gaps < np.inf)
    move_count = len(targets)
    moves = np.arange(move_count)
    sources = labels[band.indexes][columns]
    unit = float(np.median(band.weights))
    price_unit = max(radii.min(), _SOLVER_TOLERANCE * radii.max())

    # The variables are the weight of each move, and each cluster's growth, excess and deficit. The price of the last
    # two is the radius, which bounds the dual variables.
    variable_count = move_count + 3 * k
    prices = np.concatenate([gaps[targets, columns], -offsets, radii, radii]) / price_unit
    bounds = np.zeros((variable_count, 2))
    bounds[:move_count, 1] = band.weights[columns]
    bounds[move_count : move_count + k] = np.column_stack([problem.minimums - sizes, problem.maximums - sizes])
    bounds[move_count + k :, 1] = np.inf
    balances = scipy.sparse.coo_array(
        (
            np.repeat([1.0, -1.0, -1.0, 1.0], [move_count, move_count, 2 * k, k]),
            (np.r_[targets, sources, np.tile(np.arange(k), 3)], np.r_[moves, np.arange(variable_count)]),
        ),
        (k, variable_count),
    )
    # Only a point with several moves needs a constraint beyond their bounds.
    is_shared = np.bincount(columns)[columns] > 1
    shared, rows = np.unique(columns[is_shared], return_inverse=True)
    supplies = scipy.sparse.coo_array((np.ones(len(rows)), (rows, moves[is_shared])), (len(shared), variable_count))
    result = scipy.optimize.linprog(
        prices,
        A_ub=supplies,
        b_ub=band.weights[shared] / unit,
        A_eq=balances,
        b_eq=np.zeros(k),
        bounds=bounds / unit,
        method="highs-ds",
        options={"presolve": False},
    )

    shares = np.zeros(gaps.shape)
    shares[targets, columns] = result.x[:move_count] * unit / band.weights[columns]
    shares[labels[band.indexes], np.arange(len(band.indexes))] = 1 - shares.sum(axis=0)
    offsets = offsets - price_unit * result.eqlin.marginals
    offsets[np.abs(offsets) < _SOLVER_TOLERANCE * price_unit] = 0
    is_optimal = result.x[move_count + k :].max() <= _SOLVER_TOLERANCE + _SUM_ERROR * sizes.sum() / unit
    return Flow(offsets, labels, band.indexes, shares.clip(0, 1), band.weights, is_optimal)
