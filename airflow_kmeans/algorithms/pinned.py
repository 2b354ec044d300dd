"""The algorithm of a run whose clusters are fixed before its steps, so that its one scan only measures them."""

from collections.abc import Mapping
from typing import Any

from airflow_kmeans.algorithms import get_algorithm_class
from airflow_kmeans.algorithms.base import Algorithm, Start, Update, UpdateAggregates
from airflow_kmeans.algorithms.clusters import Clusters
from airflow_kmeans.algorithms.convergence import StopCriteria
from airflow_kmeans.algorithms.empty_clusters import FarthestPoints
from airflow_kmeans.algorithms.scoring import Solution
from airflow_kmeans.algorithms.selection.scores import Candidate
from airflow_kmeans.algorithms.selection.search import Choice
from airflow_kmeans.algorithms.statistics import ClusterStatistics
from airflow_kmeans.features.relation import PointRelation
from airflow_kmeans.record import Floats, Record
from airflow_kmeans.spec import KMeansSpec


class PinnedSolution(Record):
    """
    Clusters that were chosen on the sample.

    :param cluster_fields: The fields of their `Clusters`.
    :param candidates: The sample's scores of each K of the search that led to `choice`.
    """

    cluster_fields: dict[str, Any]
    is_warm: bool
    candidates: tuple[Candidate, ...]
    choice: Choice


class PinnedAlgorithm(Algorithm):
    """Stands in for `algorithm`, and never changes the clusters of `solution`."""

    def __init__(self, algorithm: Algorithm, solution: PinnedSolution) -> None:
        super().__init__(algorithm.spec, algorithm.preparation, algorithm.sample)
        self.center = algorithm.center
        self._algorithm = algorithm
        self._clusters = self.load_clusters(algorithm.spec, solution.cluster_fields)
        self._is_warm = solution.is_warm

    @classmethod
    def load_clusters(cls, spec: KMeansSpec, fields: Mapping[str, Any]) -> Clusters:
        return get_algorithm_class(spec).load_clusters(spec, fields)

    @property
    def is_squared_euclidean(self) -> bool:
        return self._algorithm.is_squared_euclidean

    @property
    def stop_criteria(self) -> StopCriteria:
        return StopCriteria(self.tolerance, max_iterations=1, keeps_input=True)

    def build_clusters(self, parameters: Floats) -> Clusters:
        return self._clusters

    def initialize(self, k: int, published: Floats | None, given: Floats | None) -> Start:
        return Start(self._clusters.centroids, self._is_warm)

    def build_aggregates(self, clusters: Clusters, relation: PointRelation) -> UpdateAggregates:
        return UpdateAggregates()

    def update(self, parameters: Floats, statistics: ClusterStatistics, farthest: FarthestPoints | None) -> Update:
        return Update(parameters, improvement=0)

    def compute_scores(self, solution: Solution) -> Candidate:
        return self._algorithm.compute_scores(solution)
