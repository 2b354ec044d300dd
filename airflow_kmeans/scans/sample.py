"""Assigns the points of a sample: in the worker under the squared Euclidean cost, and otherwise in a scratch table."""

from dataclasses import dataclass, replace

import numpy as np

from airflow_kmeans.algorithms.balanced.clusters import OffsetCentroids
from airflow_kmeans.algorithms.base import POINT_SUMS
from airflow_kmeans.algorithms.clusters import Clusters, SampleAssignment, build_argmin_aliases
from airflow_kmeans.algorithms.kmeans.centroids import Centroids
from airflow_kmeans.algorithms.points import Points
from airflow_kmeans.algorithms.statistics import ClusterStatistics, CrossTable
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.location import Location
from airflow_kmeans.clickhouse.native import encode_row_binary
from airflow_kmeans.clickhouse.replies import flatten, to_floats
from airflow_kmeans.clickhouse.scratch import Scratch
from airflow_kmeans.features.relation import POINT, PointRelation
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.record import Floats
from airflow_kmeans.scans.assignment import EarlierVersion

_PURPOSE = "points"


def save_sample(scratch: Scratch, sample: Sample) -> Location:
    """Store `sample` in a scratch table, for queries and for other tasks."""
    element_type = "Float32" if sample.points.dtype == np.float32 else "Float64"
    columns = {"index": "UInt64", "point": f"Array({element_type})", "weight": "Float64", "rows": "UInt64"}
    arrays = [np.arange(len(sample), dtype="<u8"), sample.points, sample.weights, sample.copies.astype("<u8")]
    return scratch.upload(_PURPOSE, columns, encode_row_binary(arrays))


def load_sample(scratch: Scratch, point_count: int, *, is_complete: bool) -> tuple[Sample, Location] | None:
    """Return the stored sample and its table, or None unless that exists and has `point_count` points."""
    if not (location := scratch.find(_PURPOSE)):
        return None
    reply = scratch.db.query_columns(f"SELECT point, weight, rows FROM {location.table} ORDER BY `index`")
    if len(reply["weight"]) != point_count:  # as after a server's loss of power
        scratch.drop(_PURPOSE)
        return None
    points = flatten(reply["point"]).reshape(point_count, -1)
    return Sample(points, to_floats(reply["weight"]), to_floats(reply["rows"]), is_complete), location


def can_assign_in_worker(clusters: Clusters) -> bool:
    """Return True if the worker can assign points to `clusters` exactly as ClickHouse does."""
    return isinstance(clusters, Centroids) and clusters.distance.squared_euclidean


@dataclass(frozen=True)
class SampleScanner:
    """
    Assigns the sample's `points`.

    :param location: The sample's scratch table. Clusters need it unless `can_assign_in_worker` is true.
    """

    db: Connection
    points: Points
    location: Location | None

    @property
    def relation(self) -> PointRelation:
        """The scratch table. Each point counts for its copies if the sample is complete."""
        assert self.location
        sample = self.points.sample
        count = "rows" if sample.is_complete else None
        return PointRelation.from_scratch_table(self.location, self.points.width, len(sample), count=count)

    def assign(self, clusters: Clusters, limit: int | None = None) -> SampleAssignment:
        """Return the cluster, the cost and the distance of each point, or of the first `limit` points."""
        weights = self.points.weights[:limit]
        if isinstance(clusters, Centroids) and can_assign_in_worker(clusters):
            return clusters.assign_points(self.points, limit)
        assignment = clusters.assign(self.relation)
        columns = {"cluster": assignment.cluster, "cost": assignment.cost, "distance": assignment.distance}
        columns["min_cost"] = clusters.build_cost_sql(POINT, POINT)
        indexes, costs, distances, min_costs = self._fetch_columns(
            columns, assignment.definitions, len(clusters.vectors), limit
        )
        return SampleAssignment(indexes.astype(np.intp), weights, costs, distances, min_costs)

    def find_two_nearest(self, clusters: Clusters, limit: int) -> tuple[SampleAssignment, Floats]:
        """Return the nearest centroid of the first `limit` points, and their distances to the second nearest."""
        clusters = clusters.reduce_to_centroids()
        if isinstance(clusters, Centroids) and can_assign_in_worker(clusters):
            return clusters.find_two_nearest(self.points, limit)
        distances = sql.format_array(
            clusters.build_distance_sql(POINT, centroid) for centroid in sql.format_rows(clusters.centroids)
        )
        definitions, index, distance = build_argmin_aliases(distances, "nearest")
        columns = {"cluster": index, "distance": distance, "second": f"arrayPartialSort(2, {index}_scores)[2]"}
        indexes, first, second = self._fetch_columns(columns, definitions, 2 * len(clusters.centroids), limit)
        return SampleAssignment(indexes.astype(np.intp), self.points.weights[:limit], first, first), second

    def compute_statistics(self, clusters: Clusters, previous: Clusters | None, center: Floats) -> ClusterStatistics:
        """
        Return what an assignment scan of the sample would, for clusters that the worker can assign.

        :param previous: Count the rows that these clusters assign differently.
        :param center: The point at which the baseline cost is taken.
        """
        assert isinstance(clusters, Centroids)
        points, sample, k = self.points, self.points.sample, len(clusters.centroids)
        previous_indexes = self.assign(previous).clusters if previous else None  # first, because it is still cached
        assignment = self.assign(clusters)
        indexes = assignment.clusters
        statistics = ClusterStatistics(
            sizes=np.bincount(indexes, sample.copies, k).astype(float),
            weights=np.bincount(indexes, sample.weights, k).astype(float),
            costs=np.bincount(indexes, sample.weights * assignment.costs, k).astype(float),
            sums={POINT_SUMS: points.sum_by_cluster(k, np.arange(len(points)), indexes)},
            baseline=sample.compute_cost_at(center) * clusters.distance.cost_factor,
        )
        if previous_indexes is None:
            return statistics
        return replace(statistics, moved=int(sample.copies @ (indexes != previous_indexes)))

    def estimate_statistics(self, clusters: Clusters, center: Floats) -> ClusterStatistics:
        """Return the weights and the costs of `compute_statistics` in Float32, which is several times faster."""
        assert isinstance(clusters, Centroids)
        if isinstance(clusters, OffsetCentroids):  # a point does not join its nearest centroid
            return self.compute_statistics(clusters, None, center)
        sample, k, factor = self.points.sample, len(clusters.centroids), clusters.distance.cost_factor
        nearest = self.points.find_nearest(clusters.vectors)
        return ClusterStatistics(
            sizes=np.bincount(nearest.cluster, sample.copies, k).astype(float),
            weights=np.bincount(nearest.cluster, sample.weights, k).astype(float),
            costs=np.bincount(nearest.cluster, factor * sample.weights * nearest.cost, k).astype(float),
            baseline=sample.compute_cost_at(center) * factor,
        )

    def cross_tabulate(self, clusters: Clusters, earlier: EarlierVersion, earlier_points: Floats) -> CrossTable:
        """
        Return what an assignment scan of a complete sample would, if the worker can assign both sets.

        :param earlier_points: The sample's points in the space of `earlier`.
        """
        assert isinstance(earlier.clusters, Centroids)
        assert earlier.centroids is not None
        sample, assignment = self.points.sample, self.assign(clusters)
        earlier_indexes = earlier.clusters.assign_points(Points(Sample(earlier_points, sample.weights))).clusters
        pairs, inverse = np.unique(earlier_indexes * len(clusters.centroids) + assignment.clusters, return_inverse=True)
        counts = np.bincount(inverse, sample.copies).astype(int)
        return CrossTable(
            version=earlier.version,
            cells=np.column_stack([*np.divmod(pairs, len(clusters.centroids)), counts]).tolist(),
            earlier_cost=sample.weights @ self.points.compute_costs(earlier.centroids, earlier_indexes),
            cost=sample.weights @ assignment.costs,
        )

    def _fetch_columns(
        self, columns: dict[str, str], definitions: dict[str, str], score_count: int, limit: int | None
    ) -> list[Floats]:
        where = "1" if limit is None else f"`index` < {limit}"
        query = self.relation.build_select(columns | {"index": "`index`"}, definitions=definitions, where=where)
        reply = self.db.query_columns(query, self.relation.build_settings(score_count))
        order = np.argsort(to_floats(reply["index"]))
        return [to_floats(reply[name])[order] for name in columns]
