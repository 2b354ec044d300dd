"""Ward's method behind the `Algorithm` interface."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.algorithms.base import POINT_SUMS, Algorithm, Start, Update, UpdateAggregates
from airflow_kmeans.algorithms.clusters import Clusters
from airflow_kmeans.algorithms.convergence import StopCriteria
from airflow_kmeans.algorithms.empty_clusters import FarthestPoints
from airflow_kmeans.algorithms.kmeans.centroids import Centroids
from airflow_kmeans.algorithms.kmeans.distances import Euclidean
from airflow_kmeans.algorithms.kmeans.quick import run_quick_kmeans
from airflow_kmeans.algorithms.scoring import Solution
from airflow_kmeans.algorithms.statistics import ClusterStatistics, ClusterSummary
from airflow_kmeans.algorithms.sums import sum_by_cluster
from airflow_kmeans.algorithms.ward.hierarchy import Hierarchy
from airflow_kmeans.algorithms.ward.merging import compute_ward_merges, cut_tree
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.relation import PointRelation
from airflow_kmeans.features.space import Space
from airflow_kmeans.record import Floats
from airflow_kmeans.spec import KMeansSpec

#: Up to this many distinct points, each is a cell of its own, and the result is exact.
MAX_EXACT_POINTS = 2048
#: The cells of a larger table. Labelling measures each row against all of them.
CELL_COUNT = 1024
_POINTS_PER_CELL = 32


class Ward(Algorithm):
    """Cells from the sample, one scan that weighs them over all rows, and Ward's merges of the cells for every K."""

    @classmethod
    def load_clusters(cls, spec: KMeansSpec, fields: Mapping[str, Any]) -> Clusters:
        return Hierarchy(**fields)

    @classmethod
    def check_size(cls, spec: KMeansSpec, space: Space) -> None:
        if max(spec.k) > CELL_COUNT:
            raise KMeansError(f"Ward's method gives at most {CELL_COUNT:,} clusters, not k={max(spec.k):,}. Reduce k.")

    @property
    def is_squared_euclidean(self) -> bool:
        return True

    @property
    def stop_criteria(self) -> StopCriteria:
        """The cells only partition the rows, so the first step is the last."""
        return StopCriteria(self.tolerance, max_iterations=1, keeps_input=True)

    def get_trained_ks(self, ks: tuple[int, ...]) -> tuple[int, ...]:
        """Return the number of cells."""
        return (len(self.sample) if len(self.sample) <= MAX_EXACT_POINTS else CELL_COUNT,)

    def build_clusters(self, parameters: Floats) -> Clusters:
        """Return the cells."""
        cells = Centroids(centroids=parameters, distance=Euclidean())
        return cells if self.sample.is_complete else cells.allow_float32()

    def initialize(self, k: int, published: Floats | None, given: Floats | None) -> Start:
        if len(self.sample) <= MAX_EXACT_POINTS:
            return Start(self.sample.points.astype(float))
        # The subsample favours far points, which therefore get cells of their own.
        subsample = self.sample.subsample(_POINTS_PER_CELL * k, np.random.default_rng(self.spec.seed))
        return Start(run_quick_kmeans(subsample.points, k, self.spec.seed))

    def build_aggregates(self, clusters: Clusters, relation: PointRelation) -> UpdateAggregates:
        return UpdateAggregates({POINT_SUMS: relation.point_sums})

    def update(self, parameters: Floats, statistics: ClusterStatistics, farthest: FarthestPoints | None) -> Update:
        return Update(parameters, improvement=0)

    def summarize(self, parameters: Floats, statistics: ClusterStatistics) -> ClusterSummary:
        """Return the size and the mean of each cell's rows, and their cost around that mean."""
        weights = statistics.weights
        has_spread = statistics.costs[:, None] > 0  # otherwise rounding would give a single point a spread
        means = np.divide(statistics.sums[POINT_SUMS], weights[:, None], out=parameters.copy(), where=has_spread)
        costs = np.maximum(statistics.costs - weights * ((means - parameters) ** 2).sum(axis=1), 0)
        cells = super().summarize(parameters, statistics).replace(costs=costs, means=means, outlier_distances=None)
        return cells.replace(baseline=_merge_cells(cells, np.zeros(len(means), int)).sse)

    def build_solutions(self, trained: list[Solution], ks: tuple[int, ...]) -> list[Solution]:
        """Return the levels of one hierarchy."""
        (cells,) = trained
        summary = cells.summary
        is_used = summary.weights > 0
        assert summary.means is not None
        assert isinstance(cells.clusters, Centroids)
        if is_used.sum() < ks[0]:
            raise KMeansError(f"k={ks[0]} exceeds the {is_used.sum():,} distinct cells of the rows. Reduce k.")
        merges = compute_ward_merges(summary.means[is_used], summary.weights[is_used])
        merges[:, 2] = np.sqrt(2 * merges[:, 2] / self.preparation.row_counts.unit_weight)
        solutions = []
        for k in (k for k in ks if k <= is_used.sum()):
            owners = np.zeros(len(is_used), int)
            owners[is_used] = cut_tree(merges, k)
            merged = _merge_cells(summary, owners)
            level = Hierarchy(
                centroids=merged.means,
                cluster_of=owners[is_used].tolist(),
                cells=cells.clusters.centroids[is_used],
                merges=merges,
                float32_frame=cells.clusters.float32_frame,
            )
            solutions.append(Solution(level, merged))
        return solutions


def _merge_cells(cells: ClusterSummary, owners: NDArray[np.intp]) -> ClusterSummary:
    """Return the exact summary of the clusters in which cell `i` is part of cluster `owners[i]`."""
    assert cells.means is not None

    def sum_by_owner(values: Floats) -> Floats:
        return sum_by_cluster(values, owners, np.ones(len(owners)), owners.max() + 1)

    weights = sum_by_owner(cells.weights)
    means = sum_by_owner(cells.weights[:, None] * cells.means) / weights[:, None]
    costs = sum_by_owner(cells.costs + cells.weights * ((cells.means - means[owners]) ** 2).sum(axis=1))
    return cells.replace(
        sizes=tuple(sum_by_owner(np.array(cells.sizes, float)).astype(int).tolist()),
        weights=weights,
        costs=costs,
        means=means,
        cross_table=cells.cross_table and cells.cross_table.regroup(owners, float(costs.sum())),
        source_sums=None if cells.source_sums is None else sum_by_owner(cells.source_sums),
    )
