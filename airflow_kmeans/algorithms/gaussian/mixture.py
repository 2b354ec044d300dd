"""A Gaussian mixture's parameters, and a point's score at each component, in NumPy and in SQL."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.algorithms.clusters import Assignment, Clusters, VectorsSql, build_argmin_aliases
from airflow_kmeans.algorithms.gaussian.categorical import CategoricalVariable, compute_linear_scores, get_numeric_mask
from airflow_kmeans.algorithms.kmeans.centroids import Centroids
from airflow_kmeans.algorithms.kmeans.distances import Euclidean
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.features.relation import POINT, PointRelation
from airflow_kmeans.record import Floats, StoredFloats

_VALUES_PER_BLOCK = 2**17
# The entries of all whitening matrices. Compiling takes about half a millisecond for each.
_MAX_COMPILED_TERMS = 4000
# A compiled term saves about a nanosecond in each row.
_MIN_COMPILED_ROWS = 1_000_000


class Mixture(Clusters):
    """
    Clusters in which a row joins the most probable component. A score is -2 log(weight times density).

    :param variances: A covariance matrix for each component, or only its diagonal.
    :param variables: The dimensions that have a categorical likelihood. All others are normal.
    """

    has_density = True
    weights: StoredFloats
    variances: StoredFloats
    variables: tuple[CategoricalVariable, ...] = ()

    @classmethod
    def from_parameters(cls, parameters: Floats, width: int, variables: tuple[CategoricalVariable, ...]) -> Self:
        """Return the mixture that has these `parameters` in `width` dimensions, with the categorical `variables`."""
        means, weights, variances = np.split(parameters, [width, width + 1], axis=1)
        matrices = variances if variances.shape[1] == width else variances.reshape(-1, width, width)
        return cls(centroids=means, weights=weights[:, 0], variances=matrices, variables=variables)

    @property
    def parameters(self) -> Floats:
        """A row for each component: its mean, its weight and its variances."""
        return np.column_stack([self.means, self.weights, self.variances.reshape(len(self.weights), -1)])

    @property
    def means(self) -> Floats:
        """The centroids in the order of the scores."""
        return self.centroids[self.owners]

    @property
    def is_diagonal(self) -> bool:
        """Whether `variances` holds only the diagonals."""
        return self.variances.ndim == 2

    @cached_property
    def numeric_mask(self) -> NDArray[np.bool_]:
        """True for each dimension that has a normal likelihood."""
        return get_numeric_mask(self.variables, self.centroids.shape[1])

    @cached_property
    def whitening(self) -> Floats:
        """
        For each component, the matrix or the factors that turn an offset from its mean into standard deviations.

        The entries of categorical dimensions are 0.
        """
        indexes = np.flatnonzero(self.numeric_mask)
        whitening = np.zeros(self.variances.shape)
        if self.is_diagonal:
            whitening[:, indexes] = self.variances[:, indexes] ** -0.5
        else:
            block = (slice(None), indexes[:, None], indexes)
            whitening[block] = np.linalg.inv(np.linalg.cholesky(self.variances[block]))
        return whitening

    @cached_property
    def _linear_scores(self) -> tuple[Floats, Floats, Floats]:
        return compute_linear_scores(self.variables, self.means)

    @property
    def coefficients(self) -> Floats:
        """For each component, the coefficients of the categorical score, which is linear in the point."""
        return self._linear_scores[0]

    @cached_property
    def _normal_intercepts(self) -> Floats:
        factors = self.whitening if self.is_diagonal else np.diagonal(self.whitening, axis1=1, axis2=2)
        log_factors = np.log(factors[:, self.numeric_mask])
        scores: Floats = (math.log(2 * math.pi) - 2 * log_factors).sum(axis=1) - 2 * np.log(self.weights)
        return scores

    @property
    def intercepts(self) -> Floats:
        """For each component, the part of the score that does not depend on the point."""
        return self._normal_intercepts + self._linear_scores[1]

    @property
    def min_scores(self) -> Floats:
        """For each component, the score of a point with its mean and its most probable categories."""
        return self._normal_intercepts + self._linear_scores[2]

    def compute_offsets(self, points: Floats) -> Floats:
        """
        Return the offsets of `points` from each mean, of shape (K, points, dimensions).

        In memory the points are the innermost axis, because NumPy's loops are slow over a short one.
        """
        columns = np.ascontiguousarray(points.T, dtype=float)
        offsets: Floats = columns - self.means[:, :, None]
        return offsets.swapaxes(1, 2)

    def compute_scores(self, offsets: Floats) -> Floats:
        """Return the scores, of shape (K, points), for offsets from each mean, of shape (K, points, dimensions)."""
        whitened = self.whiten_offsets(offsets)
        scores: Floats = np.einsum("kij,kij->ki", whitened, whitened) + self.intercepts[:, None]
        if self.variables:
            scores += (offsets @ self.coefficients[:, :, None])[:, :, 0]
            scores += (self.means * self.coefficients).sum(axis=1, keepdims=True)
        return scores

    def iterate_scores(self, points: Floats) -> Iterator[Floats]:
        """Yield `compute_scores` for one block of `points` at a time, which bounds the memory."""
        block_size = max(256, _VALUES_PER_BLOCK // self.centroids.size)
        for start in range(0, len(points), block_size):
            yield self.compute_scores(self.compute_offsets(points[start : start + block_size]))

    def whiten_offsets(self, offsets: Floats) -> Floats:
        """Return `offsets` from each component's mean, of shape (K, points, dimensions), in standard deviations."""
        if self.is_diagonal:
            return offsets * self.whitening[:, None]
        return (self.whitening @ offsets.swapaxes(1, 2)).swapaxes(1, 2)  # keeps the layout of `compute_offsets`

    @cached_property
    def vectors(self) -> Floats:
        """For each component: the numeric rows of its whitening, its whitened mean, and any `coefficients`."""
        factors = self.whitening[:, None] if self.is_diagonal else self.whitening[:, self.numeric_mask]
        means = self.whiten_offsets(self.means[:, None])
        if not self.variables:
            return np.hstack([factors, means]).reshape(-1, self.centroids.shape[1])
        if not self.is_diagonal:  # the numeric entries first, in the order of `factors`
            means = means[:, :, np.argsort(~self.numeric_mask, kind="stable")]
        return np.hstack([factors, means, self.coefficients[:, None]]).reshape(-1, self.centroids.shape[1])

    def reduce_to_centroids(self) -> Centroids:
        return Centroids(centroids=self.centroids, distance=Euclidean())

    def get_covariances(self) -> Floats:
        matrices = self.variances[:, None] * np.eye(self.variances.shape[1]) if self.is_diagonal else self.variances
        return matrices[np.argsort(self.owners)]

    def build_scores_sql(self, point: str, span: slice, vectors: VectorsSql) -> Sequence[str]:
        vector_count = len(self.vectors) // len(self.weights)
        arrays = vectors(slice(span.start * vector_count, span.stop * vector_count))
        scores = []
        for index, intercept in enumerate(self.intercepts[span]):
            component_arrays = list(arrays[index * vector_count : (index + 1) * vector_count])
            linear_term = f" + dotProduct({point}, {component_arrays.pop()})" if self.variables else ""
            *whitening, mean = component_arrays
            if self.is_diagonal:
                whitened = f"arrayMap((_km_value, _km_factor) -> _km_value * _km_factor, {point}, {whitening[0]})"
            else:
                whitened = sql.format_array(f"dotProduct({point}, {row})" for row in whitening)
                if self.variables:
                    mean = f"arraySlice({mean}, 1, {len(whitening)})"
            scores.append(f"(L2SquaredDistance({whitened}, {mean}){linear_term} + {sql.format_float(intercept)})")
        return scores

    def build_assignment(self, definitions: dict[str, str], point: str, index: str, score: str) -> Assignment:
        """The distance is the Mahalanobis distance plus the categories' deviance. The cost is the squared Euclidean."""
        cost = self.build_cost_sql(point, f"{sql.format_array(sql.format_rows(self.means))}[{index} + 1]")
        distance = f"sqrt(greatest({score} - {sql.format_floats(self.min_scores)}[{index} + 1], 0))"
        return Assignment(definitions, self.build_cluster_sql(index), cost, distance)

    def needs_compilation(self, relation: PointRelation) -> bool:
        term_count = np.count_nonzero(self.whitening) + np.count_nonzero(self.coefficients)
        is_large = relation.size >= _MIN_COMPILED_ROWS
        return bool(is_large and relation.vector.scalars and term_count <= _MAX_COMPILED_TERMS)

    def assign(self, relation: PointRelation, name: str = "cluster", point: str = POINT) -> Assignment:
        """Return the assignment. Its alias `get_odds_alias(name)` holds each probability divided by the largest."""
        scalars = relation.vector.scalars if self.needs_compilation(relation) else None
        if scalars:
            terms, scores = self._build_scalar_scores_sql(scalars, sql.ALIAS_PREFIX + name)
        else:
            terms = {}
            scores = sql.format_array(self.build_scores_sql(point, slice(0, len(self.weights)), self.format_vectors))
        definitions, index, score = build_argmin_aliases(scores, name)
        definitions[get_odds_alias(name)] = _build_odds_sql(f"{index}_scores", score)
        log_density = f"(log2(arraySum({get_odds_alias(name)})) * {math.log(2)!r} - {score} / 2)"
        assignment = replace(self.build_assignment(terms | definitions, point, index, score), log_density=log_density)
        if not scalars:
            return assignment
        # Computing every cost is faster than building the point and the mean as arrays.
        costs = sql.format_array(map(relation.vector.build_squared_distance_sql, self.means))
        return replace(assignment, cost=f"{costs}[{index} + 1]")

    def _build_scalar_scores_sql(self, scalars: Sequence[str], prefix: str) -> tuple[dict[str, str], str]:
        """Return aliases that start with `prefix`, and the array of all scores as arithmetic that can be compiled."""
        definitions = {f"{prefix}_x{index}": scalar for index, scalar in enumerate(scalars)}
        values = list(definitions)

        def build_linear_sql(factors: Floats, intercept: float) -> str:
            products = [f"{values[index]} * {sql.format_float(factors[index])}" for index in np.flatnonzero(factors)]
            return sql.build_sum([*products, sql.format_float(intercept)])

        scores = []
        for component, (whitening, mean) in enumerate(zip(self.whitening, self.means, strict=True)):
            rows = (np.diag(whitening) if self.is_diagonal else whitening)[self.numeric_mask]
            whitened = {
                f"{prefix}_z{component}_{index}": build_linear_sql(row, -row @ mean) for index, row in enumerate(rows)
            }
            definitions |= whitened
            linear_term = build_linear_sql(self.coefficients[component], self.intercepts[component])
            scores.append(sql.build_sum([*(f"{alias} * {alias}" for alias in whitened), linear_term]))
        return definitions, sql.Materialized(sql.format_array(scores))

    def build_probabilities_sql(self, point: str, vectors: VectorsSql) -> str:
        scores = self.build_scores_sql("_km_row", slice(0, len(self.weights)), vectors)
        ordered_odds = sql.format_array(f"_km_odds[{index + 1}]" for index in np.argsort(self.owners))
        odds = sql.bind_value(
            "_km_min_score", "arrayMin(_km_component_scores)", _build_odds_sql("_km_component_scores", "_km_min_score")
        )
        probabilities = sql.bind_value("_km_odds", odds, f"{ordered_odds} / arraySum(_km_odds)")
        return sql.bind_value(
            "_km_row", point, sql.bind_value("_km_component_scores", sql.format_array(scores), probabilities)
        )


def get_odds_alias(name: str = "cluster") -> str:
    """Return the alias of the components' odds in the assignment called `name`."""
    return f"{sql.ALIAS_PREFIX}{name}_odds"


def _build_odds_sql(scores: str, min_score: str) -> str:
    """Return SQL for the odds relative to `min_score`, which prevents underflow. ClickHouse's `exp` is inexact."""
    return f"arrayMap(_km_score -> exp2(({min_score} - _km_score) * {0.5 / math.log(2)!r}), {scores})"
