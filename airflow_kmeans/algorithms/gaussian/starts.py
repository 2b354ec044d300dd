"""Chooses the initial mixture: a multi-start search, then EM on the whole sample."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from airflow_kmeans.algorithms.gaussian.constraints import Constraints
from airflow_kmeans.algorithms.gaussian.em import compute_responsibilities, maximize_likelihood
from airflow_kmeans.algorithms.gaussian.empty_components import find_empty_components
from airflow_kmeans.algorithms.gaussian.mixture import Mixture
from airflow_kmeans.algorithms.kmeans.quick import run_quick_kmeans
from airflow_kmeans.algorithms.multi_start import MultiStartSearch, Trial, rank_trials
from airflow_kmeans.algorithms.seeds import draw_distinct_indexes
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.record import Floats
from airflow_kmeans.threads import limit_blas_threads

_MIN_SEARCH_POINTS, _POINTS_PER_MEAN_VALUE = 3000, 20
_MAX_STARTS, _MAX_SWAPS, _SWAPS_PER_COMPONENT = 32, 60, 10
_SEMIFINALIST_COUNT = 8
_SEARCH_TOLERANCE = 1e-4
# The multiplications of one step on the search subsample, times the starts.
_SEARCH_BUDGET = 150_000_000
# The multiplications of one run of EM.
_CONVERGENCE_BUDGET = 5_000_000_000
_INDICATOR_UNIT = 4


def build_initial_mixture(
    sample: Sample, centroids: Floats, constraints: Constraints, units: Floats | None = None
) -> Mixture:
    """
    Return the mixture at `centroids`, with the weights and the variances of the points of `sample` nearest to each.

    :param units: The length that counts as 1 in each dimension when the nearest centroid is determined.
    """
    k, width = centroids.shape
    is_diagonal = constraints.covariance in ("diagonal", "spherical") or not constraints.numeric_mask.any()
    variances = np.ones(width) if units is None else units**2
    variances = variances if is_diagonal else np.diag(variances)
    nearest = Mixture(centroids=centroids, weights=np.ones(k), variances=np.stack([variances] * k))
    fitted = maximize_likelihood(centroids, compute_responsibilities(sample, nearest, hard=True)[0], constraints)
    means = _smooth_probabilities(centroids, sample, constraints)
    return Mixture(centroids=means, weights=fitted.weights, variances=fitted.variances, variables=fitted.variables)


def _smooth_probabilities(means: Floats, sample: Sample, constraints: Constraints) -> Floats:
    """Average the categorical dimensions of `means` with the sample's, because EM cannot leave a probability of 0."""
    return np.where(constraints.numeric_mask, means, (means + sample.mean) / 2)


class _MixtureSearch(MultiStartSearch[Mixture]):
    """The search for a mixture of `k` components. It avoids collapsed components, whose likelihood is spurious."""

    finalist_count = 3

    def __init__(
        self, sample: Sample, k: int, constraints: Constraints, init: str, random: np.random.Generator
    ) -> None:
        width = sample.points.shape[1]
        self._sample = sample
        self._k = k
        self._constraints = constraints
        self._init = init
        self._random = random
        self.subsample = sample.subsample(max(_MIN_SEARCH_POINTS, _POINTS_PER_MEAN_VALUE * k * width), random)
        self.point_operations = k * width * (width if constraints.covariance in ("full", "tied") else 4)
        # A gain below the sampling error of a subsample carries no information.
        self.is_subsampled = len(self.subsample) < len(sample)
        self._validation_tolerance = _SEARCH_TOLERANCE if self.is_subsampled else 1e-7

    @cached_property
    def validation_subsample(self) -> Sample:
        return self._sample.subsample(8 * len(self.subsample), self._random)

    def run_em(self, sample: Sample, mixture: Mixture, max_steps: int, tolerance: float) -> Trial[Mixture]:
        """Step from `mixture` until the mean log-likelihood of `sample` gains less than `tolerance`."""
        log_likelihood = -np.inf
        for _ in range(int(np.clip(_CONVERGENCE_BUDGET // (self.point_operations * len(sample)), 2, max_steps))):
            previous = log_likelihood
            sums, log_likelihood = compute_responsibilities(sample, mixture)
            mixture = maximize_likelihood(mixture.means, sums, self._constraints)
            if log_likelihood - previous < tolerance:
                break
        return Trial(mixture, -log_likelihood)

    def generate_trials(self, start_count: int) -> list[Trial[Mixture]]:
        trials = rank_trials(self.run_em(self.subsample, seed, 20, 1e-3) for seed in self._draw_mixtures(start_count))
        collapse_counts = [self._count_collapses(trial.parameters) for trial in trials]
        # A collapse that many starts reach is a property of the data, such as a far row or a constant column.
        limit = np.quantile(collapse_counts, 0.75, method="higher")
        mixtures = [trial.parameters for trial, count in zip(trials, collapse_counts, strict=True) if count <= limit]
        return [
            self.run_em(self.subsample, mixture, 50, _SEARCH_TOLERANCE) for mixture in mixtures[:_SEMIFINALIST_COUNT]
        ]

    def propose_swap(self, best: Trial[Mixture], failure_count: int) -> Trial[Mixture]:
        trial = self.run_em(self.subsample, self._move_component(best.parameters), 50, _SEARCH_TOLERANCE)
        if not trial.is_better(best, _SEARCH_TOLERANCE):
            return best
        return trial if self._count_collapses(trial.parameters) <= self._count_collapses(best.parameters) else best

    def validate_parameters(self, parameters: Mixture) -> Trial[Mixture]:
        return self.run_em(self.validation_subsample, parameters, 200, self._validation_tolerance)

    def validate_published(self, centroids: Floats) -> Trial[Mixture] | None:
        subsample = self.validation_subsample
        mixture = build_initial_mixture(subsample, centroids, self._constraints)
        trial = self.run_em(subsample, mixture, 270, self._validation_tolerance)
        return None if len(find_empty_components(trial.parameters, subsample.points)) else trial

    def _count_collapses(self, mixture: Mixture) -> int:
        """Count the directions at a variance floor, the undersized components and the empty components."""
        sample, constraints = self.subsample, self._constraints
        # The squared singular values of the whitening, in units of the floors, are the ratios of floor to variance.
        scaled = mixture.whitening * np.sqrt(constraints.floors)
        ratios = scaled**2 if mixture.is_diagonal else np.linalg.svd(scaled, compute_uv=False) ** 2
        point_counts = mixture.weights * sample.weights.sum() / sample.weights.min()
        undersized_count = (point_counts < 3 * (constraints.numeric_mask.sum() + 1)).sum()
        return int((ratios > 0.99).sum() + undersized_count + len(find_empty_components(mixture, sample.points)))

    def _move_component(self, mixture: Mixture) -> Mixture:
        """Move a random component to a random point, with the covariance of the component nearest to that point."""
        sample, random = self.subsample, self._random
        index = random.integers(self._k)
        point = sample.points[random.choice(len(sample), p=sample.weights / sample.weights.sum())]
        means, variances = mixture.means, mixture.variances.copy()
        nearest = (mixture.compute_scores((point - means)[:, None])[:, 0] - mixture.min_scores).argmin()
        means[index] = _smooth_probabilities(point, sample, self._constraints)
        variances[index] = variances[nearest] * random.choice([0.1, 1])
        return Mixture(centroids=means, weights=mixture.weights, variances=variances, variables=mixture.variables)

    def _draw_mixtures(self, count: int) -> Iterator[Mixture]:
        """Yield mixtures from k-means. It splits elongated clusters, so most runs rescale each dimension randomly."""
        sample, random = self.subsample, self._random
        deviations = np.sqrt(np.average((sample.points - sample.mean) ** 2, axis=0, weights=sample.weights))
        # k-means would split on any indicator dimension, so the rescaled runs give those little influence.
        for variable in self._constraints.variables:
            deviations[variable.start : variable.stop] = _INDICATOR_UNIT * variable.scale
        probabilities = sample.weights / sample.weights.sum()
        for start_index in range(count):
            random_units = np.where(deviations > 0, deviations, 1) * np.exp(random.standard_normal(len(deviations)))
            units = random_units if self._init == "auto" and start_index % 3 else np.ones(len(deviations))
            centroids = sample.points[draw_distinct_indexes(sample.weights, self._k, random)].astype(float)
            if self._init != "random":
                resample = sample.points[random.choice(len(sample), 2 * len(sample), p=probabilities)]
                means = run_quick_kmeans(resample / units, self._k, int(random.integers(2**32))) * units
                centroids[: len(means)] = means
            yield build_initial_mixture(sample, centroids, self._constraints, units)


@limit_blas_threads()
def choose_mixture(
    sample: Sample,
    k: int,
    constraints: Constraints,
    init: str,
    n_init: int | None,
    seed: int,
    published: Floats | None,
    margin: float = 0,
) -> tuple[Mixture, bool]:
    """
    Search for `k` components of `sample` under `constraints`. `init`, `n_init` and `seed` are the spec's.

    :param published: The centroids in use, which are kept unless a fresh start lowers the loss by `margin`.
    :return: The most likely mixture, and True if it derives from `published`.
    """
    search = _MixtureSearch(sample, k, constraints, init, np.random.default_rng([seed, k]))
    affordable_count = _SEARCH_BUDGET // (search.point_operations * len(search.subsample))
    start_count = n_init or int(np.clip(affordable_count, 4, _MAX_STARTS))
    swap_count = min(affordable_count // 4, _SWAPS_PER_COMPONENT * (k - 1), _MAX_SWAPS) if init == "auto" else 0
    mixture, is_warm = search.choose_finalist(search.find_finalists(start_count, swap_count), published, margin)
    tolerance = _SEARCH_TOLERANCE if search.is_subsampled else 1e-11
    return search.run_em(sample, mixture, 1000, tolerance).parameters, is_warm
