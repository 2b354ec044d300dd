"""
Chooses the initial centroids of k-means.

With few centroids, that is a multi-start search on a subsample, and then Hartigan's method on the whole sample. With
many, mini-batches take their place.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from airflow_kmeans.algorithms.base import Start
from airflow_kmeans.algorithms.kmeans.distances import Distance
from airflow_kmeans.algorithms.kmeans.seeding.annealing import anneal_centroids
from airflow_kmeans.algorithms.kmeans.seeding.hartigan import Partition, run_hartigan
from airflow_kmeans.algorithms.kmeans.seeding.plus_plus import draw_greedy_centroids, draw_random_centroids
from airflow_kmeans.algorithms.kmeans.seeding.stacked import run_stacked_starts
from airflow_kmeans.algorithms.kmeans.seeding.swaps import swap_centroids
from airflow_kmeans.algorithms.multi_start import MultiStartSearch, Trial, convert_to_loss
from airflow_kmeans.algorithms.points import Points
from airflow_kmeans.record import Floats
from airflow_kmeans.threads import limit_blas_threads

_DEFAULT_START_COUNTS = {"kmeans++": 3, "random": 10}
# Starts overfit the search subsample, so they are compared on one that is this many times as large.
_VALIDATION_SIZE_FACTOR = 6
_SEARCH_TOLERANCE = 2e-4
_MAX_SWAPS = 40
_INITIAL_SWAP_SIZE = 6
_MIN_STAGE_SIZE = 10_000
# The last stage only corrects the sampling error of the one before, as the steps over all rows then do.
_LAST_STAGE_TOLERANCE = 1e-4
# A smaller gain over the published centroids is overfitting to the sample.
_MIN_DRIFT_GAIN = 0.001

# Operations are counted in multiplications. Comparing one distance with the others costs this many.
_COMPARISON_OPERATIONS = 40
# The operations of one sweep over the search subsample, times the swaps.
_SWAP_BUDGET = 1e9
# A second start is made if a sweep over the search subsample takes at most this many operations.
_MAX_RESTART_OPERATIONS = 1.1e6
# Up to these sizes, stacked starts find as good an optimum as swaps do.
_MAX_STACKED_K, _MAX_STACKED_OPERATIONS = 5, 1e6
_STACKED_STARTS_PER_CLUSTER = 3
# Mini-batches are used if a sweep over the whole sample takes this many.
_MIN_ANNEALING_OPERATIONS = 1e9
_ANNEALING_SEED_POINTS_PER_CLUSTER = 6
# The share of the SSE that a sweep must gain for each operation of a sweep over the whole sample.
_MIN_GAIN_PER_OPERATION = 1.4e-13


@dataclass
class _CentroidSearch(MultiStartSearch[Floats]):
    """The search for `k` centroids of `points`, by the method `init`."""

    points: Points
    k: int
    init: str
    random: np.random.Generator

    swapped_count = None
    min_gain = 1e-5

    @cached_property
    def subsample(self) -> Points:
        """Enough points for each cluster, and more if that is cheap relative to the whole sample."""
        points, k = self.points, self.k
        affordable = min(len(points) // 10, max(5000, min(400 * k, 15_000)), int(1e9 // (k * points.width)) // 2)
        return self._draw_subsample(max(2000, affordable, min(40 * k, 8 * k + 4000)))

    @cached_property
    def validation_subsample(self) -> Points:
        return self._draw_subsample(_VALIDATION_SIZE_FACTOR * len(self.subsample))

    @property
    def sweep_operations(self) -> int:
        return _count_operations(self.subsample, self.k)

    @property
    def swap_count(self) -> int:
        return min(_MAX_SWAPS, int(_SWAP_BUDGET // self.sweep_operations)) if self.init == "auto" else 0

    def draw_seeds(self) -> Floats:
        if self.init == "random":
            return draw_random_centroids(self.subsample, self.k, self.random)
        return draw_greedy_centroids(self.subsample, self.k, self.random, int(3 + np.log(self.k)))

    def generate_trials(self, start_count: int) -> Iterator[Trial[Floats]]:
        for _ in range(start_count):
            seeds = self.draw_seeds()
            # Without swaps nothing reads this loss: every start is validated.
            yield _optimize_centroids(self.subsample, seeds) if self.swap_count else Trial(seeds, loss=0)

    def propose_swap(self, best: Trial[Floats], failure_count: int) -> Trial[Floats] | None:
        size = min(max(_INITIAL_SWAP_SIZE, self.k // 20), self.k, len(self.subsample) - self.k) - failure_count
        if size <= 0:
            return None
        return _optimize_centroids(self.subsample, swap_centroids(self.subsample, best.parameters, size, self.random))

    def validate_parameters(self, parameters: Floats) -> Trial[Floats]:
        tolerance = max(1e-4, compute_min_gain(self.validation_subsample, self.k))
        return _optimize_centroids(self.validation_subsample, parameters, tolerance)

    def validate_published(self, centroids: Floats) -> Trial[Floats]:
        return self.validate_parameters(centroids)

    def finish_centroids(self, centroids: Floats) -> Floats:
        """Return the winning `centroids`, optimized on all points."""
        return _optimize_in_stages(self.points, centroids)

    def _draw_subsample(self, size: int) -> Points:
        subsample = self.points.sample.subsample(size, self.random)
        return Points(subsample) if self.k < len(subsample) < len(self.points) else self.points


class _StackedSearch(_CentroidSearch):
    """A search for a few centroids of a small sample, in which each trial is the best of several starts."""

    swap_count = 0

    def generate_trials(self, start_count: int) -> Iterator[Trial[Floats]]:
        stacked_count = _STACKED_STARTS_PER_CLUSTER * self.k
        for _ in range(start_count):
            yield Trial(run_stacked_starts(self.points, self.k, stacked_count, self.random), loss=0)


class _AnnealingSearch(_CentroidSearch):
    """A search whose starts are optimized on all points, by mini-batches that also relocate centroids."""

    swap_count = 0

    def generate_trials(self, start_count: int) -> Iterator[Trial[Floats]]:
        for _ in range(start_count):
            subsample = self._draw_subsample(_ANNEALING_SEED_POINTS_PER_CLUSTER * self.k)
            seeds = draw_greedy_centroids(subsample, self.k, self.random, candidate_count=2)
            yield Trial(anneal_centroids(self.points, seeds, self.random), loss=0)

    def validate_parameters(self, parameters: Floats) -> Trial[Floats]:
        return _optimize_centroids(self.points, parameters, tolerance=1)

    def finish_centroids(self, centroids: Floats) -> Floats:
        """Hartigan's method gains about K / points more, but on a part of the rows that is overfitting."""
        if not self.points.sample.is_complete:
            return centroids
        return run_hartigan(self.points, centroids, compute_min_gain(self.points, self.k))


@limit_blas_threads()
def choose_start(
    points: Points,
    k: int,
    init: str,
    n_init: int | None,
    seed: int,
    published: Floats | None,
    distance: Distance,
    margin: float = 0,
) -> Start:
    """
    Return the best `k` initial centroids that the search finds for `points`.

    `init`, `n_init`, `seed` and `distance` are the spec's. A single start of "kmeans++" or "random" is not optimized.

    :param published: The centroids in use, which are kept unless a fresh start lowers the loss by `margin`.
    """
    if len(points) == k:
        return Start(points.values.astype(float))
    random = np.random.default_rng([seed, k])
    start_count = n_init or _DEFAULT_START_COUNTS.get(init)
    if start_count == 1 and init != "auto" and published is None:
        return Start(_CentroidSearch(points, k, init, random).draw_seeds())

    search = _choose_search_class(points, k, init)(points, k, init, random)
    if not start_count:
        is_cheap = type(search) is _CentroidSearch and search.sweep_operations <= _MAX_RESTART_OPERATIONS
        start_count = 2 if is_cheap and len(points) >= 1000 else 1
    finalists = search.find_finalists(start_count, search.swap_count)
    centroids = finalists[0]
    if start_count > 1 or published is not None:
        centroids, is_warm = search.choose_finalist(finalists, published, margin)
        if is_warm and published is not None:
            return Start(_adapt_published(points, published) if distance.squared_euclidean else published, is_warm=True)
    return Start(search.finish_centroids(centroids))


def compute_min_gain(points: Points, k: int) -> float:
    """Return the share of the SSE that a sweep over `points` with `k` centroids must gain to be worth its time."""
    return _MIN_GAIN_PER_OPERATION * _count_operations(points, k)


def _choose_search_class(points: Points, k: int, init: str) -> type[_CentroidSearch]:
    operations = _count_operations(points, k)
    if init == "auto" and operations >= _MIN_ANNEALING_OPERATIONS:
        return _AnnealingSearch
    if init == "auto" and k <= _MAX_STACKED_K and operations <= _MAX_STACKED_OPERATIONS:
        return _StackedSearch
    return _CentroidSearch


def _evaluate_centroids(points: Points, centroids: Floats) -> Trial[Floats]:
    return Trial(centroids, convert_to_loss(float(points.weights @ points.find_nearest(centroids).cost)))


def _optimize_centroids(points: Points, centroids: Floats, tolerance: float = _SEARCH_TOLERANCE) -> Trial[Floats]:
    return _evaluate_centroids(points, run_hartigan(points, centroids, tolerance))


def _adapt_published(points: Points, published: Floats) -> Floats:
    """Return the `published` centroids, optimized on `points` only if those have drifted."""
    optimized = _optimize_in_stages(points, published)
    has_drifted = _evaluate_centroids(points, optimized).is_better(
        _evaluate_centroids(points, published), _MIN_DRIFT_GAIN
    )
    return optimized if has_drifted else published


def _optimize_in_stages(points: Points, centroids: Floats) -> Floats:
    """Return `centroids` optimized on growing prefixes of `points`, so that most sweeps are cheap."""
    k = len(centroids)
    sizes = [len(points)]
    while sizes[0] // 4 >= max(50 * k, _MIN_STAGE_SIZE):
        sizes.insert(0, sizes[0] // 4)
    partition = Partition(points, centroids)
    for size in sizes:
        noise = 0.1 * k / size if size > _MIN_STAGE_SIZE else 0  # a sample's optimum is about k / size too low
        if size == len(points) > sizes[0] and not points.sample.is_complete:
            noise = _LAST_STAGE_TOLERANCE
        partition.run_sweeps(size, max(noise, compute_min_gain(points, k)))
    return partition.means


def _count_operations(points: Points, k: int) -> int:
    return len(points) * k * (points.width + _COMPARISON_OPERATIONS)
