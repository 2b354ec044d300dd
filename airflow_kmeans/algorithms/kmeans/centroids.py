"""k-means clusters, and the SQL for the nearest centroid."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field

from airflow_kmeans.algorithms.clusters import Assignment, Clusters, SampleAssignment, VectorsSql, build_argmin_aliases
from airflow_kmeans.algorithms.kmeans.distances import Distance
from airflow_kmeans.algorithms.kmeans.products import MIN_RELEASE, Float32Frame, find_float32_frame
from airflow_kmeans.algorithms.points import Points
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.features.relation import POINT, PointRelation
from airflow_kmeans.record import Floats

# Centroids times dimensions. Compiling takes about a millisecond for each.
_MAX_COMPILED_TERMS = 400


class Centroids(Clusters):
    """
    Clusters in which a row joins the nearest centroid under `distance`.

    :param float32_frame: If set, scans compare costs in Float32. It is stored, so that labels agree with the sizes.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True)
    distance: Distance = Field(exclude=True)
    float32_frame: Float32Frame | None = None

    def build_scores_sql(self, point: str, span: slice, vectors: VectorsSql) -> Sequence[str]:
        return [self.distance.build_cost_sql(point, centroid) for centroid in vectors(span)]

    def build_assignment(self, definitions: dict[str, str], point: str, index: str, score: str) -> Assignment:
        return Assignment(
            definitions,
            self.build_cluster_sql(index),
            self._apply_cost_factor(score),
            self.distance.build_distance_sql(score),
        )

    def build_cost_sql(self, point: str, centroid: str) -> str:
        return self._apply_cost_factor(self.distance.build_cost_sql(point, centroid))

    def build_distance_sql(self, point: str, centroid: str) -> str:
        return self.distance.build_distance_sql(self.distance.build_cost_sql(point, centroid))

    def compute_radii(self, mean_costs: Floats) -> Floats:
        return self.distance.compute_radii(mean_costs, self.centroids.shape[1])

    def build_weighted_cost_sql(self, relation: PointRelation, cost: str) -> str:
        return relation.apply_weight(cost) + (
            f" + {self._apply_cost_factor(relation.scatter)}" if relation.scatter else ""
        )

    def assign(self, relation: PointRelation, name: str = "cluster", point: str = POINT) -> Assignment:
        """Return the assignment by the fastest kernel. With `relation.candidates`, only those are measured."""
        if relation.candidates:
            centroid = f"{sql.format_array(self.format_vectors(slice(None)))}[_km_index + 1]"
            scores = f"arrayMap(_km_index -> {self.distance.build_cost_sql(point, centroid)}, {relation.candidates})"
        elif self.float32_frame and self.uses_float32(relation):
            prefix = sql.ALIAS_PREFIX + name
            definitions = self.float32_frame.build_aliases(point, self.vectors, prefix)
            return self.build_assignment(definitions, point, prefix, f"{prefix}_score")
        else:
            scores = sql.format_array(self.build_fast_scores_sql(relation, point))
        definitions, index, score = build_argmin_aliases(scores, name, relation.candidates)
        return self.build_assignment(definitions, point, index, score)

    def allow_float32(self) -> Self:
        """Return these clusters with a `float32_frame`, if that is faster and precise enough."""
        return self.replace(float32_frame=find_float32_frame(self.vectors)) if self.distance.squared_euclidean else self

    def uses_float32(self, relation: PointRelation) -> bool:
        """Return True if a scan of `relation` compares costs in Float32."""
        return bool(self.float32_frame) and relation.release >= MIN_RELEASE

    def assign_points(self, points: Points, limit: int | None = None) -> SampleAssignment:
        """Return what `assign` gives for the first `limit` of `points`. The distance must be squared Euclidean."""
        nearest = (
            points.assign_exactly(self.vectors)
            if limit is None
            else points.find_nearest(self.vectors, slice(limit), exact=True)
        )
        return self._convert_nearest(points, np.array(self.owners)[nearest.cluster], nearest.cost)

    def find_two_nearest(self, points: Points, limit: int) -> tuple[SampleAssignment, Floats]:
        """Return the assignment of the first `limit` of `points`, and their distances to the second nearest."""
        nearest = points.find_nearest(self.centroids, slice(limit), exact=True)
        second_costs = points.compute_costs(self.centroids, nearest.second, slice(limit))
        second_distances = self.distance.convert_to_distances(second_costs)
        return self._convert_nearest(points, nearest.cluster, nearest.cost), second_distances

    def build_fast_scores_sql(self, relation: PointRelation, point: str = POINT) -> Sequence[str]:
        """Return SQL for the score of `point` at each centroid, by the fastest kernel for `relation`."""
        is_compiled = relation.compiled and self.vectors.size <= _MAX_COMPILED_TERMS
        if is_compiled and self.distance.squared_euclidean and relation.vector.scalars:
            return [relation.vector.build_squared_distance_sql(centroid) for centroid in self.vectors]
        return self.build_scores_sql(point, slice(None), self.format_vectors)

    def _convert_nearest(self, points: Points, clusters: NDArray[np.intp], scores: Floats) -> SampleAssignment:
        weights, distance = points.weights[: len(clusters)], self.distance
        return SampleAssignment(clusters, weights, scores * distance.cost_factor, distance.convert_to_distances(scores))

    def _apply_cost_factor(self, score: str) -> str:
        return score if self.distance.cost_factor == 1 else f"({score} * {self.distance.cost_factor!r})"
