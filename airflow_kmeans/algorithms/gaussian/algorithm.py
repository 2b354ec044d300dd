"""Gaussian mixtures behind the `Algorithm` interface."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from airflow_kmeans.algorithms.base import Algorithm, Start, Update, UpdateAggregates
from airflow_kmeans.algorithms.clusters import Clusters
from airflow_kmeans.algorithms.empty_clusters import FarthestPoints
from airflow_kmeans.algorithms.gaussian import em
from airflow_kmeans.algorithms.gaussian.categorical import count_probabilities, find_categorical_variables
from airflow_kmeans.algorithms.gaussian.constraints import Constraints, estimate_variance_floors
from airflow_kmeans.algorithms.gaussian.empty_components import refill_empty_components
from airflow_kmeans.algorithms.gaussian.mixture import Mixture
from airflow_kmeans.algorithms.gaussian.separation import measure_separation
from airflow_kmeans.algorithms.gaussian.starts import build_initial_mixture, choose_mixture
from airflow_kmeans.algorithms.scoring import Solution
from airflow_kmeans.algorithms.selection.scores import Candidate
from airflow_kmeans.algorithms.statistics import ClusterStatistics, ClusterSummary
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.relation import PointRelation
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.features.space import Space
from airflow_kmeans.record import Floats
from airflow_kmeans.spec import KMeansSpec

# A query has a dot product for each row of each covariance matrix.
_MAX_MATRIX_DIMENSIONS, _MAX_MATRIX_ROWS = 256, 8192
_MAX_COMPONENTS = 256


class GaussianMixture(Algorithm):
    """EM to convergence on the sample, then EM steps over all rows if the sampling error makes them worthwhile."""

    @property
    def covariance(self) -> str:
        """The spec's covariance type, or its default."""
        return self.spec.covariance or "full"

    @cached_property
    def constraints(self) -> Constraints:
        """The constraints that the spec and the sample put on the parameters."""
        floors = estimate_variance_floors(self.sample)
        return Constraints(self.covariance, floors, find_categorical_variables(self.preparation.space))

    @classmethod
    def load_clusters(cls, spec: KMeansSpec, fields: Mapping[str, Any]) -> Clusters:
        return Mixture(**fields)

    @classmethod
    def check_size(cls, spec: KMeansSpec, space: Space) -> None:
        k, width = max(spec.k), len(space.dimensions)
        if k > _MAX_COMPONENTS:
            raise KMeansError(f"k={k} exceeds the limit of {_MAX_COMPONENTS} components of a mixture. Reduce k.")
        has_matrices = spec.covariance in (None, "full", "tied")
        if has_matrices and (width > _MAX_MATRIX_DIMENSIONS or k * width > _MAX_MATRIX_ROWS):
            raise KMeansError(
                f"k={k} in {width:,} dimensions is too large for covariance={spec.covariance or 'full'!r}. "
                "The limits are "
                f"{_MAX_MATRIX_DIMENSIONS} dimensions, and {_MAX_MATRIX_ROWS:,} for K times the dimensions. "
                "Set covariance to 'diagonal'."
            )

    def build_clusters(self, parameters: Floats) -> Mixture:
        space = self.preparation.space
        return Mixture.from_parameters(parameters, len(space.dimensions), find_categorical_variables(space))

    @property
    def warm_start_margin(self) -> float:
        return super().warm_start_margin * self._loss_per_log_variance

    @property
    def _loss_per_log_variance(self) -> float:
        """By how much the mean log-likelihood falls if every variance grows by a factor of e."""
        return (int(self.constraints.numeric_mask.sum()) + len(self.constraints.variables)) / 2

    def adapt_clusters(self, clusters: Clusters) -> Clusters:
        assert isinstance(clusters, Mixture)
        variances = self.constraints.constrain_variances(clusters.variances, clusters.weights)
        return Mixture(
            centroids=clusters.means,
            weights=clusters.weights,
            variances=variances,
            variables=self.constraints.variables,
        )

    def compute_improvement(self, old: ClusterSummary, new: ClusterSummary) -> float:
        """Return the share by which every variance would have to fall for the same gain in likelihood."""
        assert old.log_likelihood is not None
        assert new.log_likelihood is not None
        gain = (new.log_likelihood - old.log_likelihood) / new.weights.sum()
        return -math.expm1(min(-gain / self._loss_per_log_variance, 1))

    def initialize(self, k: int, published: Floats | None, given: Floats | None) -> Start:
        sample, spec = self.sample, self.spec
        if given is not None:
            mixture, is_warm = build_initial_mixture(sample, given, self.constraints), False
        else:
            mixture, is_warm = choose_mixture(
                sample, k, self.constraints, str(spec.init), spec.n_init, spec.seed, published, self.warm_start_margin
            )
        return Start(refill_empty_components(mixture, sample).parameters, is_warm)

    def build_aggregates(self, clusters: Clusters, relation: PointRelation) -> UpdateAggregates:
        assert isinstance(clusters, Mixture)
        if self.stop_criteria.keeps_input and self._estimate_improvement(clusters) < self.tolerance:
            return UpdateAggregates()  # the sums would take most of the scan's time
        return em.build_responsibility_aggregates(relation, clusters)

    def _estimate_improvement(self, mixture: Mixture) -> float:
        """
        Return the expected `compute_improvement` of an EM step over all rows, from the `mixture` of the sample.

        The estimates of half of the sample differ from those of the whole as much as those differ from the table's.
        """
        half = Sample(self.sample.points[::2], self.sample.weights[::2])
        sums, _ = em.compute_responsibilities(half, mixture)
        gain = em.compute_gain(mixture, em.maximize_likelihood(mixture.means, sums, self.constraints))
        return gain / self._loss_per_log_variance

    def update(self, parameters: Floats, statistics: ClusterStatistics, farthest: FarthestPoints | None) -> Update:
        """Take the M step. Its improvement is the gain in mean log-likelihood, with scikit-learn's tolerance."""
        if not statistics.sums:
            return Update(parameters, improvement=0)
        mixture = self.build_clusters(parameters)
        maximized = em.maximize_likelihood(
            mixture.means, em.parse_responsibilities(statistics.sums, mixture), self.constraints
        )
        updated = self._prevent_empty_components(maximized, mixture)
        return Update(updated.parameters, em.compute_gain(mixture, updated))

    def _prevent_empty_components(self, updated: Mixture, previous: Mixture) -> Mixture:
        """Return `updated`, refilled if necessary. If the refill is no better than `previous`, EM stops at that."""
        sample = self.sample
        refilled = refill_empty_components(updated, sample)
        if refilled is updated:
            return updated
        gain = em.compute_responsibilities(sample, refilled)[1] - em.compute_responsibilities(sample, previous)[1]
        return refilled if gain >= self.tolerance else previous

    def compute_scores(self, solution: Solution) -> Candidate:
        """Return the common scores of `solution`, its information criteria and its gap depth."""
        clusters, summary = solution.clusters, solution.summary
        assert summary.log_likelihood is not None
        assert isinstance(clusters, Mixture)
        k = len(clusters.centroids)
        unit_weight = self.preparation.row_counts.unit_weight
        width = int(self.constraints.numeric_mask.sum())
        matrix_size = width * (width + 1) // 2
        variances = {
            "full": k * matrix_size,
            "tied": matrix_size,
            "diagonal": k * width,
            "spherical": k * min(width, 1),
        }
        probability_count = count_probabilities(self.constraints.variables, self.preparation.mean)
        parameter_count = k * (width + probability_count) + k - 1 + variances[self.covariance]
        row_count = summary.weights.sum() / unit_weight
        separation = measure_separation(clusters, self.sample, self.constraints, row_count)
        bic = parameter_count * math.log(row_count) - 2 * summary.log_likelihood / unit_weight
        return (
            super()
            .compute_scores(solution)
            .replace(
                log_likelihood=summary.log_likelihood,
                bic=bic,
                icl=bic + 2 * row_count * separation.entropy,
                gap_depth=separation.gap_depth,
            )
        )
