"""Chooses the initial prototypes: a multi-start search, then steps on the whole sample."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from airflow_kmeans.algorithms.base import Start
from airflow_kmeans.algorithms.clusters import SampleAssignment
from airflow_kmeans.algorithms.empty_clusters import find_farthest_points, refill_empty_clusters
from airflow_kmeans.algorithms.multi_start import MultiStartSearch, Trial, convert_to_loss
from airflow_kmeans.algorithms.points import Indexes
from airflow_kmeans.algorithms.prototypes.prototypes import compute_costs, find_modes
from airflow_kmeans.algorithms.seeds import draw_distinct_indexes, draw_greedy_seeds, draw_indexes
from airflow_kmeans.algorithms.sums import sum_by_cluster
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.record import Floats
from airflow_kmeans.threads import limit_blas_threads

_SEARCH_POINTS, _VALIDATION_POINTS = 10_000, 60_000
# Points times prototypes times dimensions, summed over the starts, and over the swaps.
_START_BUDGET, _SWAP_BUDGET = 8_000_000, 40_000_000
_MAX_STARTS, _MAX_SWAPS = 24, 200


class _FittedPrototypes(NamedTuple):
    prototypes: Floats
    weighted_costs: Floats


class _Optimizer:
    """k-prototypes on `sample`, in the worker. `mismatch` is as in `Prototypes`."""

    def __init__(self, sample: Sample, mismatch: Floats) -> None:
        self.sample = sample
        self.points = np.asfortranarray(sample.points, float)
        self.mismatch = mismatch
        self._numbers = np.ascontiguousarray(self.points[:, mismatch == 0])
        self._codes = {
            index: np.unique(self.points[:, index], return_inverse=True) for index in np.flatnonzero(mismatch)
        }

    def compute_costs(self, prototypes: Floats) -> Floats:
        return compute_costs(self.points, prototypes, self.mismatch)

    def run_steps(self, prototypes: Floats, max_steps: int, tolerance: float = 1e-4) -> Trial[_FittedPrototypes]:
        """Step from `prototypes` until the cost falls by at most the share `tolerance`."""
        weights = self.sample.weights
        best = None
        for _ in range(max_steps):
            costs = self.compute_costs(prototypes)
            weighted_costs = weights * costs.min(axis=0)
            trial = Trial(_FittedPrototypes(prototypes, weighted_costs), convert_to_loss(weighted_costs.sum()))
            if best and not trial.is_better(best, tolerance):
                return trial
            best = trial
            clusters = costs.argmin(axis=0)
            prototypes = self._compute_centers(clusters, len(prototypes))
            is_empty = np.bincount(clusters, minlength=len(prototypes)) == 0
            if is_empty.any():
                assignment = SampleAssignment(clusters, weights, weighted_costs, weighted_costs)
                farthest = find_farthest_points(self.sample, assignment, int(is_empty.sum()))
                prototypes = refill_empty_clusters(prototypes, is_empty, farthest)
        assert best
        return best

    def _compute_centers(self, clusters: Indexes, k: int) -> Floats:
        weights = self.sample.weights
        centers = np.empty((k, len(self.mismatch)))
        if self._numbers.size:
            totals = np.bincount(clusters, weights, k)[:, None]
            sums = sum_by_cluster(self._numbers, clusters, weights, k)
            centers[:, self.mismatch == 0] = sums / np.where(totals > 0, totals, 1)
        for index, (codes, inverse) in self._codes.items():
            code_weights = np.bincount(clusters * len(codes) + inverse, weights, k * len(codes))
            centers[:, index] = codes[find_modes(code_weights.reshape(k, -1))]
        return centers


class _PrototypeSearch(MultiStartSearch[_FittedPrototypes]):
    """The search for `k` prototypes of `sample`. A swap moves one prototype to a point with a high cost."""

    finalist_count = 2
    min_gain = 1e-9

    def __init__(self, sample: Sample, mismatch: Floats, k: int, init: str, random: np.random.Generator) -> None:
        self._sample = sample
        self._k = k
        self._init = init
        self._random = random
        self.optimizer = _Optimizer(sample.subsample(max(_SEARCH_POINTS, 10 * k), random), mismatch)

    @cached_property
    def validator(self) -> _Optimizer:
        subsample = self._sample.subsample(max(_VALIDATION_POINTS, 10 * self._k), self._random)
        return _Optimizer(subsample, self.optimizer.mismatch)

    def generate_trials(self, start_count: int) -> Iterator[Trial[_FittedPrototypes]]:
        for _ in range(start_count):
            yield self.optimizer.run_steps(self._draw_seeds(), 30)

    def propose_swap(self, best: Trial[_FittedPrototypes], failure_count: int) -> Trial[_FittedPrototypes]:
        (index,) = draw_indexes(best.parameters.weighted_costs, 1, self._random)
        prototypes = best.parameters.prototypes.copy()
        prototypes[self._random.integers(self._k)] = self.optimizer.points[index]
        return self.optimizer.run_steps(prototypes, 8, 1e-3)

    def validate_parameters(self, parameters: _FittedPrototypes) -> Trial[_FittedPrototypes]:
        return self.validator.run_steps(parameters.prototypes, 30)

    def validate_published(self, centroids: Floats) -> Trial[_FittedPrototypes]:
        return self.validator.run_steps(centroids, 30)

    def _draw_seeds(self) -> Floats:
        points, weights = self.optimizer.points, self.optimizer.sample.weights
        if self._init == "random":
            return points[draw_distinct_indexes(weights, self._k, self._random)]
        seeds = draw_greedy_seeds(
            lambda indexes: self.optimizer.compute_costs(points[indexes]),
            weights,
            self._k,
            self._random,
            candidate_count=3,
        )
        return points[seeds]


@limit_blas_threads()
def choose_start(
    sample: Sample,
    mismatch: Floats,
    k: int,
    init: str,
    n_init: int | None,
    seed: int,
    published: Floats | None,
    margin: float = 0,
) -> Start:
    """
    Return the best `k` prototypes that the search finds for `sample`. `init`, `n_init` and `seed` are the spec's.

    :param mismatch: As in `Prototypes`.
    :param published: The prototypes in use, which are kept unless a fresh start lowers the loss by `margin`.
    """
    search = _PrototypeSearch(sample, mismatch, k, init, np.random.default_rng([seed, k]))
    step_operations = search.optimizer.points.size * k
    start_count = n_init or int(np.clip(_START_BUDGET // step_operations, 3, _MAX_STARTS))
    swap_count = min(_MAX_SWAPS, _SWAP_BUDGET // step_operations) if init == "auto" else 0
    best, is_warm = search.choose_finalist(search.find_finalists(start_count, swap_count), published, margin)
    max_steps, tolerance = (300, 0.0) if len(search.validator.points) == len(sample) else (20, 1e-5)
    final = _Optimizer(sample, mismatch).run_steps(best.prototypes, max_steps, tolerance)
    return Start(final.parameters.prototypes, is_warm)
