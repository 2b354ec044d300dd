"""A point's cost at a prototype, in NumPy and in SQL."""

from collections.abc import Sequence

import numpy as np

from airflow_kmeans.algorithms.clusters import Assignment, Clusters, VectorsSql, build_argmin_aliases
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.features.relation import POINT, PointRelation
from airflow_kmeans.record import Floats, StoredFloats

_MAX_LISTED_NUMBERS = 32


class Prototypes(Clusters):
    """
    Clusters in which a row costs the squared distance of its numbers, plus an amount for each category that differs.

    :param mismatch: That amount for each dimension which holds a category's code, and 0 for the numbers.
    """

    mismatch: StoredFloats

    @property
    def vectors(self) -> Floats:
        """The numbers of each prototype."""
        return super().vectors[:, self.mismatch == 0]

    def build_scores_sql(self, point: str, span: slice, vectors: VectorsSql) -> Sequence[str]:
        return self._build_scalar_scores_sql(
            point, [f"{point}[{index + 1}]" for index in range(len(self.mismatch))], span, vectors
        )

    def assign(self, relation: PointRelation, name: str = "cluster", point: str = POINT) -> Assignment:
        """Return the assignment. If `relation` has scalar values, it reads those and builds no array."""
        if not relation.vector.scalars:
            return super().assign(relation, name, point)
        values = {
            f"{sql.ALIAS_PREFIX}{name}_value_{index}": scalar for index, scalar in enumerate(relation.vector.scalars)
        }
        definitions, index, score = build_argmin_aliases(
            sql.format_array(self._build_scalar_scores_sql(point, [*values], slice(None), self.format_vectors)), name
        )
        return self.build_assignment(values | definitions, point, index, score)

    def build_assignment(self, definitions: dict[str, str], point: str, index: str, score: str) -> Assignment:
        """The distance is the cost itself, which for categories alone is the number of mismatches."""
        return Assignment(definitions, self.build_cluster_sql(index), score, score)

    def build_cost_sql(self, point: str, centroid: str) -> str:
        cost = "if(_km_amount > 0, _km_amount * (_km_x != _km_y), (_km_x - _km_y) * (_km_x - _km_y))"
        return (
            f"arraySum((_km_x, _km_y, _km_amount) -> {cost}, {point}, {centroid}, {sql.format_floats(self.mismatch)})"
        )

    def build_distance_sql(self, point: str, centroid: str) -> str:
        return self.build_cost_sql(point, centroid)

    def compute_distances(self, points: Floats, others: Floats) -> Floats:
        distances: Floats = np.sqrt(compute_costs(others, points, self.mismatch))
        return distances

    def _build_scalar_scores_sql(self, point: str, values: list[str], span: slice, vectors: VectorsSql) -> list[str]:
        """Return `build_cost_sql` for each prototype, with a term for each category, which is many times faster."""
        is_number = self.mismatch == 0
        if is_number.sum() > _MAX_LISTED_NUMBERS:
            mask = sql.format_array(is_number.astype(int))
            numbers = f"arrayFilter((_km_value, _km_is_number) -> _km_is_number, {point}, {mask})"
        else:
            numbers = sql.format_array(values[index] for index in np.flatnonzero(is_number))
        scores = []
        for vector, prototype in zip(vectors(span), self.centroids[self.owners[span]], strict=True):
            terms = []
            for amount in np.unique(self.mismatch[~is_number]):  # mismatches of equal cost are summed as integers
                indexes = np.flatnonzero(self.mismatch == amount)
                mismatches = [f"({values[index]} != {sql.format_float(prototype[index])})" for index in indexes]
                terms.append(f"{sql.format_float(amount)} * {sql.build_sum(mismatches)}")
            if is_number.any():
                terms.append(f"L2SquaredDistance({numbers}, {vector})")
            scores.append(sql.build_sum(terms))
        return scores


def compute_costs(points: Floats, prototypes: Floats, mismatch: Floats) -> Floats:
    """Return the costs of shape (`prototypes`, `points`). `mismatch` is as in `Prototypes`."""
    from scipy.spatial.distance import cdist

    numbers = mismatch == 0
    total: Floats = cdist(prototypes[:, numbers], points[:, numbers], "sqeuclidean")
    for index in np.flatnonzero(mismatch):
        total += mismatch[index] * (prototypes[:, index, None] != points[:, index])
    return total


def find_modes(weights: np.ndarray) -> np.ndarray:
    """Return the index of the maximum in each row of `weights`. A tie within rounding error goes to the first."""
    modes: np.ndarray = (weights >= weights.max(axis=-1, keepdims=True) * (1 - 1e-10)).argmax(axis=-1)
    return modes
