"""k-means: a start that converges on the sample, then Lloyd steps over all rows."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from airflow_kmeans.algorithms.base import POINT_SUMS, Algorithm, Start, Update, UpdateAggregates
from airflow_kmeans.algorithms.clusters import Clusters
from airflow_kmeans.algorithms.convergence import StopCriteria
from airflow_kmeans.algorithms.empty_clusters import FarthestPoints, refill_empty_clusters
from airflow_kmeans.algorithms.kmeans.centroids import Centroids
from airflow_kmeans.algorithms.kmeans.distances import Distance, choose_distance
from airflow_kmeans.algorithms.kmeans.seeding.starts import choose_start, compute_min_gain
from airflow_kmeans.algorithms.statistics import ClusterStatistics
from airflow_kmeans.features.relation import PointRelation
from airflow_kmeans.record import Floats
from airflow_kmeans.spec import KMeansSpec

# The tolerance if the steps do more than correct the sampling error.
_DESCENT_TOLERANCE = 1e-6
# While the steps correct the sampling error, the centroids move this many times as far as the means.
_OVERRELAXATION_FACTOR = 1.5
# Where a step can raise the cost, the steps end by default once less than this share of the rows moves.
_MOVED_SHARE = 0.001


class KMeans(Algorithm):
    """k-means under the spec's distance. The parameters are the centroids."""

    tolerance = 2e-3

    @classmethod
    def load_clusters(cls, spec: KMeansSpec, fields: Mapping[str, Any]) -> Clusters:
        return Centroids(distance=choose_distance(spec), **fields)

    @cached_property
    def distance(self) -> Distance:
        """The spec's distance."""
        return choose_distance(self.spec)

    @cached_property
    def center(self) -> Floats:
        return self.distance.compute_overall_center(self.preparation.mean, self.sample)

    @property
    def is_squared_euclidean(self) -> bool:
        return self.distance.squared_euclidean

    @property
    def stop_criteria(self) -> StopCriteria:
        criteria = super().stop_criteria
        if not (criteria.moved_threshold or self.distance.lowers_cost):
            return replace(criteria, moved_threshold=_MOVED_SHARE * self.preparation.row_counts.rows, keeps_input=False)
        if criteria.keeps_input:
            return criteria
        # The default start has converged on all rows, so the steps go on only while the start's sweeps would have.
        has_converged = self.spec.init == "auto" and self.is_squared_euclidean and self.sample.is_complete
        tolerance_per_cluster = compute_min_gain(self.points, k=1) if has_converged else 0
        return replace(criteria, tolerance=_DESCENT_TOLERANCE, tolerance_per_cluster=tolerance_per_cluster)

    def build_clusters(self, parameters: Floats) -> Centroids:
        clusters = Centroids(centroids=parameters, distance=self.distance)
        # The worker scores a complete sample in Float64, and the labels must agree with that.
        return clusters if self.sample.is_complete else clusters.allow_float32()

    def initialize(self, k: int, published: Floats | None, given: Floats | None) -> Start:
        if given is not None:
            return Start(given)
        spec, distance = self.spec, self.distance
        start = choose_start(
            self.points, k, str(spec.init), spec.n_init, spec.seed, published, distance, self.warm_start_margin
        )
        return replace(
            start,
            parameters=distance.constrain_centers(start.parameters),
            needs_refinement=not (distance.squared_euclidean or start.is_warm),
        )

    def build_aggregates(self, clusters: Clusters, relation: PointRelation) -> UpdateAggregates:
        if self.distance.uses_medians:
            return UpdateAggregates(needs_medians=True)
        return UpdateAggregates({POINT_SUMS: relation.point_sums})

    def update(self, parameters: Floats, statistics: ClusterStatistics, farthest: FarthestPoints | None) -> Update:
        distance, criteria = self.distance, self.stop_criteria
        update = update_centroids(parameters, statistics, farthest, distance)
        is_correcting = criteria.keeps_input and distance.squared_euclidean and not update.refilled
        if not is_correcting:
            return update
        centroids = parameters + _OVERRELAXATION_FACTOR * (update.parameters - parameters)
        return replace(update, parameters=distance.constrain_centers(centroids))


def update_centroids(
    centroids: Floats, statistics: ClusterStatistics, farthest: FarthestPoints | None, distance: Distance
) -> Update:
    """
    Take one Lloyd step: move each of `centroids` to the center, under `distance`, of its rows in `statistics`.

    :param farthest: The points to which the empty clusters move.
    :raises KMeansError: If a cluster is empty and every point lies at a centroid.
    """
    is_empty = statistics.weights == 0
    weights = statistics.weights.copy()
    if distance.uses_medians:
        centers = statistics.sums["medians"]
    else:
        totals = statistics.sums[POINT_SUMS].copy()
        if farthest:  # these points leave their clusters
            for point, donor, weight in zip(farthest.points, farthest.clusters, farthest.weights, strict=True):
                if weights[donor] > weight * (1 + 1e-9):
                    totals[donor] -= weight * point
                    weights[donor] -= weight
        centers = distance.compute_centers(totals, np.where(is_empty, 1, weights))
    updated = refill_empty_clusters(np.where(is_empty[:, None], centroids, centers), is_empty, farthest)

    improvement = None
    if distance.lowers_cost:
        # A cluster's cost falls by the square of its centroid's shift, measured in the cluster's radius.
        radii = distance.compute_radii(statistics.costs / np.where(is_empty, 1, statistics.weights), centroids.shape[1])
        shifts = np.linalg.norm(updated - centroids, axis=1) / np.where(radii > 0, radii, np.inf)
        improvement = float(statistics.costs @ shifts**2 / statistics.sse) if statistics.sse else 0.0
    return Update(updated, improvement, int(is_empty.sum()))
