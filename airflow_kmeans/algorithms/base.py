"""The interface between the pipeline and an algorithm: initialize, build the aggregates of a step, and update."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from airflow_kmeans.algorithms.clusters import Assignment, Clusters
from airflow_kmeans.algorithms.convergence import StopCriteria
from airflow_kmeans.algorithms.empty_clusters import FarthestPoints
from airflow_kmeans.algorithms.points import Points
from airflow_kmeans.algorithms.scoring import Solution, compute_calinski_harabasz
from airflow_kmeans.algorithms.selection.scores import Candidate
from airflow_kmeans.algorithms.statistics import ClusterStatistics, ClusterSummary
from airflow_kmeans.features.preparation import Preparation
from airflow_kmeans.features.relation import PointRelation
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.features.space import Space
from airflow_kmeans.record import Floats
from airflow_kmeans.spec import KMeansSpec

#: The key in `ClusterStatistics.sums` of the weighted sum of each cluster's points.
POINT_SUMS = "points"


@dataclass(frozen=True)
class Start:
    """
    The initial parameters of one K.

    :param is_warm: They derive from the published model.
    :param needs_refinement: They were fitted under another distance, so steps on the sample should follow.
    """

    parameters: Floats
    is_warm: bool = False
    needs_refinement: bool = False


@dataclass(frozen=True)
class SoftAssignment:
    """
    A relation that repeats each row for every cluster that it contributes to.

    :param assignment: The row's most probable cluster.
    :param cluster: SQL for the cluster that this copy of the row contributes to.
    """

    relation: PointRelation
    assignment: Assignment
    cluster: str


@dataclass(frozen=True)
class UpdateAggregates:
    """
    What an update needs from the assignment scan, for each cluster.

    :param columns: The SQL of each sum, by its key in `ClusterStatistics.sums`.
    :param definitions: Aliases that the sums use.
    :param soft: Set if a row contributes to several clusters.
    :param needs_medians: The update also needs each cluster's medians, which take scans of their own.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    definitions: Mapping[str, str] = field(default_factory=dict)
    soft: SoftAssignment | None = None
    needs_medians: bool = False


@dataclass(frozen=True)
class Update:
    """New parameters, with the `improvement` and the `refilled` count of a `Step`."""

    parameters: Floats
    improvement: float | None
    refilled: int = 0


class Algorithm(ABC):
    """
    A clustering algorithm, as functions of a sample and of sums. It keeps no state between steps.

    :param preparation: The space and the statistics of the rows.
    :param sample: Weighted points in that space.
    """

    #: By default the steps end once one improves less than this.
    tolerance = 1e-3

    def __init__(self, spec: KMeansSpec, preparation: Preparation, sample: Sample) -> None:
        self.spec = spec
        self.preparation = preparation
        self.sample = sample

    @classmethod
    @abstractmethod
    def load_clusters(cls, spec: KMeansSpec, fields: Mapping[str, Any]) -> Clusters:
        """Return the clusters of a stored model, from their `fields`."""

    @classmethod  # noqa: B027
    def check_size(cls, spec: KMeansSpec, space: Space) -> None:
        """Raise a `KMeansError` if the model would exceed a limit of this algorithm."""

    @abstractmethod
    def build_clusters(self, parameters: Floats) -> Clusters:
        """Return the clusters that the `parameters` of a step describe."""

    @abstractmethod
    def initialize(self, k: int, published: Floats | None, given: Floats | None) -> Start:
        """
        Return the initial parameters for `k` clusters.

        :param published: The centroids in use, to start from unless a fresh start is better.
        :param given: The user's initial centroids, which take precedence.
        """

    @abstractmethod
    def build_aggregates(self, clusters: Clusters, relation: PointRelation) -> UpdateAggregates:
        """Return the sums over `relation` that `update` needs."""

    @abstractmethod
    def update(self, parameters: Floats, statistics: ClusterStatistics, farthest: FarthestPoints | None) -> Update:
        """
        Return the parameters that follow from the `statistics` of `parameters`.

        :param farthest: If a cluster is empty, the sample's points that are farthest from their clusters.
        """

    @cached_property
    def points(self) -> Points:
        """The sample, prepared for the nearest-centroid kernel."""
        return Points(self.sample)

    @cached_property
    def center(self) -> Floats:
        """The centroid of all rows as one cluster."""
        return self.preparation.mean

    @property
    def is_squared_euclidean(self) -> bool:
        """Whether the steps assign rows by the squared Euclidean distance, which the worker can compute exactly."""
        return False

    @property
    def stop_criteria(self) -> StopCriteria:
        """When the steps end under the spec's settings."""
        spec, threshold = self.spec, self.spec.moved_threshold
        if threshold and threshold < 1:
            threshold *= self.preparation.row_counts.rows
        keeps_input = spec.init == "auto" and not threshold and not self.sample.is_complete
        return StopCriteria(self.tolerance, spec.max_iterations, threshold, keeps_input)

    @property
    def warm_start_margin(self) -> float:
        """By how much a fresh start's loss must be lower than that of the published centroids."""
        return -math.log1p(-self.spec.refresh.min_improvement)

    def adapt_clusters(self, clusters: Clusters) -> Clusters:
        """Return the `clusters` of an earlier run, with the cost that this run gives its own."""
        return clusters

    def compute_improvement(self, old: ClusterSummary, new: ClusterSummary) -> float:
        """Return the share of the cost of `old` that `new` saves on the same rows."""
        return (old.sse - new.sse) / abs(old.sse) if old.sse else 0.0

    def get_trained_ks(self, ks: tuple[int, ...]) -> tuple[int, ...]:
        """Return the cluster counts that are initialized and iterated, so that one of `ks` can be chosen."""
        return ks

    def build_solutions(self, trained: list[Solution], ks: tuple[int, ...]) -> list[Solution]:
        """Return a solution for each of `ks`, from those of `get_trained_ks`."""
        return trained

    def summarize(self, parameters: Floats, statistics: ClusterStatistics) -> ClusterSummary:
        """Return what the later stages need of the `statistics` of `parameters`."""
        return statistics.summarize(self.spec.outlier_share)

    def compute_scores(self, solution: Solution) -> Candidate:
        """Return the scores of `solution` by which K is chosen, apart from the silhouette."""
        summary, unit_weight = solution.summary, self.preparation.row_counts.unit_weight
        return Candidate(
            k=solution.k,
            sse=summary.sse,
            calinski_harabasz=compute_calinski_harabasz(summary, unit_weight),
            largest_share=float(summary.weights.max() / summary.weights.sum()),
        )
