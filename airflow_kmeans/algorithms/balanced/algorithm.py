"""k-means with size limits behind the `Algorithm` interface."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from airflow_kmeans.algorithms.balanced.calibration import BoundaryScan, calibrate_in_worker, calibrate_with_scans
from airflow_kmeans.algorithms.balanced.clusters import OffsetCentroids
from airflow_kmeans.algorithms.balanced.limits import SizeLimits
from airflow_kmeans.algorithms.balanced.search import MAX_COST_COUNT, BalancedSearch
from airflow_kmeans.algorithms.base import Start, Update, UpdateAggregates
from airflow_kmeans.algorithms.clusters import Clusters
from airflow_kmeans.algorithms.convergence import StopCriteria
from airflow_kmeans.algorithms.empty_clusters import FarthestPoints
from airflow_kmeans.algorithms.kmeans.algorithm import KMeans
from airflow_kmeans.algorithms.kmeans.distances import choose_distance
from airflow_kmeans.algorithms.scoring import Solution
from airflow_kmeans.algorithms.statistics import ClusterStatistics
from airflow_kmeans.features.relation import PointRelation
from airflow_kmeans.record import Floats
from airflow_kmeans.spec import KMeansSpec
from airflow_kmeans.threads import limit_blas_threads

# The default number of starts, with as many swaps. The time of each grows with K, which divides a budget. A source
# that exceeds its sample has the smaller budget, because its scans take time too.
_MIN_STARTS, _MAX_STARTS = 2, 8
_START_BUDGET, _LARGE_SOURCE_START_BUDGET = 200, 40


class BalancedKMeans(KMeans):
    """
    Centroids from the sample, offsets from all rows, and one scan that measures the result.

    The parameters are the centroids, with the offsets as one more column.
    """

    @classmethod
    def load_clusters(cls, spec: KMeansSpec, fields: Mapping[str, Any]) -> Clusters:
        return OffsetCentroids(distance=choose_distance(spec), **fields)

    @property
    def stop_criteria(self) -> StopCriteria:
        """A step would break the limits, so the first only measures its input."""
        return StopCriteria(self.tolerance, max_iterations=1, keeps_input=True)

    def get_trained_ks(self, ks: tuple[int, ...]) -> tuple[int, ...]:
        """Return those of `ks` whose sizes can add up to the total. Raise `KMeansError` if there are none."""
        feasible_ks = tuple(k for k in ks if self._build_limits(k).is_feasible)
        if not feasible_ks:
            largest = self._build_limits(ks[-1])
            (largest if largest.maximum * largest.k < largest.total else self._build_limits(ks[0])).check_feasible()
        return feasible_ks

    def build_clusters(self, parameters: Floats) -> OffsetCentroids:
        return OffsetCentroids.from_parameters(parameters, self.distance)

    def initialize(self, k: int, published: Floats | None, given: Floats | None) -> Start:
        sample, spec = self.sample, self.spec
        limits = self._build_limits(k)
        limits.check_feasible()
        if sample.is_complete and sample.weights.max() > limits.maximum * (1 + 1e-12):
            raise limits.build_indivisible_error(sample.weights.max())
        centroids = super().initialize(k, None, given).parameters
        clusters, is_warm = OffsetCentroids(centroids=centroids, offsets=np.zeros(k), distance=self.distance), False
        search = BalancedSearch(sample, limits, clusters, self.warm_start_margin, np.random.default_rng([spec.seed, k]))
        with limit_blas_threads():
            if given is None:
                budget = _START_BUDGET if sample.is_complete else _LARGE_SOURCE_START_BUDGET
                start_count = spec.n_init or int(np.clip(budget // k, _MIN_STARTS, _MAX_STARTS))
                finalists = search.find_finalists(start_count, start_count if spec.init == "auto" else 0)
                clusters, is_warm = search.choose_finalist(finalists, published, self.warm_start_margin)
            keeps_centroids = published is not None and np.array_equal(clusters.centroids, published)
            clusters = search.finish_descent(clusters, 0 if keeps_centroids else spec.max_iterations)
        return Start(clusters.parameters, is_warm)

    def calibrate(self, parameters: Floats, scan_boundary: BoundaryScan) -> Floats:
        """
        Return `parameters` adjusted so that the limits hold on all rows.

        :param scan_boundary: Reads the rows, unless the sample holds them all.
        :raises KMeansError: If no offsets were found that meet the limits.
        """
        sample, clusters, k = self.sample, self.build_clusters(parameters), len(parameters)
        if k == 1:
            return parameters
        limits, random = self._build_limits(k), np.random.default_rng([self.spec.seed, k])
        if sample.is_complete and len(sample) * k <= MAX_COST_COUNT:
            return calibrate_in_worker(clusters, limits, sample, random).parameters
        distinct_count = self.preparation.row_counts.distinct
        return calibrate_with_scans(clusters, limits, sample, distinct_count, scan_boundary, random).parameters

    def build_aggregates(self, clusters: Clusters, relation: PointRelation) -> UpdateAggregates:
        return UpdateAggregates()

    def update(self, parameters: Floats, statistics: ClusterStatistics, farthest: FarthestPoints | None) -> Update:
        return Update(parameters, improvement=0)

    def build_solutions(self, trained: list[Solution], ks: tuple[int, ...]) -> list[Solution]:
        """Return `trained`. Raise `KMeansError` if the exact sizes of one of them break the limits."""
        for solution in trained:
            sizes, limits = solution.summary.weights, self._build_limits(solution.k)
            is_estimated = solution.candidate and solution.candidate.estimated
            if not is_estimated and limits.compute_violations(sizes).any():
                raise limits.build_changed_rows_error()
        return trained

    def _build_limits(self, k: int) -> SizeLimits:
        counts = self.preparation.row_counts
        return SizeLimits.from_spec(self.spec, k, counts.weight, counts.unit_weight)
