"""Centroids with an offset to each cost, in SQL and in NumPy."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from airflow_kmeans.algorithms.clusters import Assignment, SampleAssignment, VectorsSql, build_argmin_aliases
from airflow_kmeans.algorithms.kmeans.centroids import Centroids
from airflow_kmeans.algorithms.kmeans.distances import Distance
from airflow_kmeans.algorithms.points import Points
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.features.relation import POINT, PointRelation
from airflow_kmeans.record import Floats, StoredFloats
from airflow_kmeans.threads import map_blocks

_VALUES_PER_BLOCK = 2**17
# Centroids times dimensions. Compiling takes about a millisecond for each.
_MAX_COMPILED_TERMS = 400


class OffsetCentroids(Centroids):
    """
    Clusters in which a row joins the centroid with the lowest squared distance plus offset.

    :param offsets: In the order of the scores. A higher one shrinks its cluster. Costs and distances exclude it.
    """

    offsets: StoredFloats

    @classmethod
    def from_parameters(cls, parameters: Floats, distance: Distance) -> Self:
        """Return the clusters that have these `parameters` under `distance`."""
        return cls(centroids=parameters[:, :-1], offsets=parameters[:, -1], distance=distance)

    @property
    def parameters(self) -> Floats:
        """A row for each cluster: its centroid and its offset."""
        return np.column_stack([self.vectors, self.offsets])

    def build_scores_sql(self, point: str, span: slice, vectors: VectorsSql) -> Sequence[str]:
        return _add_offsets(super().build_scores_sql(point, span, vectors), self.offsets[span])

    def build_assignment(self, definitions: dict[str, str], point: str, index: str, score: str) -> Assignment:
        cost = f"greatest({score} - {sql.format_floats(self.offsets)}[{index} + 1], 0)"
        return super().build_assignment(definitions, point, index, cost)

    def assign(self, relation: PointRelation, name: str = "cluster", point: str = POINT) -> Assignment:
        definitions, index, score = build_argmin_aliases(self.build_score_array_sql(relation, point), name)
        return self.build_assignment(definitions, point, index, score)

    def build_score_array_sql(self, relation: PointRelation, point: str = POINT) -> str:
        """Return a definition for the array of all scores of `point`, by the fastest kernel for `relation`."""
        if relation.compiled and relation.vector.scalars and self.vectors.size <= _MAX_COMPILED_TERMS:
            costs = [relation.vector.build_squared_distance_sql(centroid) for centroid in self.vectors]
            return sql.Materialized(sql.format_array(_add_offsets(costs, self.offsets)))
        return sql.format_array(self.build_scores_sql(point, slice(None), self.format_vectors))

    def assign_points(self, points: Points, limit: int | None = None) -> SampleAssignment:
        values = points.values[:limit]

        def assign_block(block: slice) -> tuple[Floats, Floats]:
            costs = self.compute_costs(values[block])
            indexes = (costs + self.offsets[:, None]).argmin(axis=0)
            return indexes, costs[indexes, np.arange(len(indexes))]

        blocks = map_blocks(assign_block, len(values), max(256, _VALUES_PER_BLOCK // len(self.offsets)))
        indexes, costs = map(np.concatenate, zip(*blocks, strict=True))
        clusters, distances = np.array(self.owners)[indexes], self.distance.convert_to_distances(costs)
        return SampleAssignment(clusters, points.weights[:limit], costs * self.distance.cost_factor, distances)

    def compute_costs(self, points: Floats) -> Floats:
        """Return the squared distances without the offsets, of shape (scores, `points`)."""
        from scipy.spatial.distance import cdist

        costs: Floats = cdist(self.vectors, points, "sqeuclidean")
        return costs

    def reduce_to_centroids(self) -> Centroids:
        return Centroids(centroids=self.centroids, distance=self.distance)


def _add_offsets(costs: Sequence[str], offsets: Floats) -> list[str]:
    return [f"({cost} + {sql.format_float(offset)})" for cost, offset in zip(costs, offsets, strict=True)]
