"""Fitted clusters, and the SQL that assigns a point to one of them. Every algorithm's result has this form."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.features.relation import POINT, PointRelation
from airflow_kmeans.record import Floats, Record, StoredFloats

#: Returns a slice of a model's vectors as SQL arrays, which are literals or are read from the registry.
VectorsSql = Callable[[slice], Sequence[str]]

# Bounds the scores that a query holds in memory for each row of a block.
_MAX_SCORES_PER_ARRAY = 128


@dataclass(frozen=True)
class Assignment:
    """
    SQL for a row's cluster, for a query that has the aliases in `definitions`.

    :param cluster: The cluster's index, from 0.
    :param cost: The row's contribution to the SSE for each unit of its weight.
    :param distance: The distance that users see.
    :param log_density: The logarithm of the model's density at the row, if it has a density.
    """

    definitions: dict[str, str]
    cluster: str
    cost: str
    distance: str
    log_density: str | None = None


@dataclass(frozen=True)
class SampleAssignment:
    """
    The cluster, the weight, the cost and the distance of each point of a sample.

    :param min_costs: What each point would cost at a centroid equal to itself.
    """

    clusters: NDArray[np.intp]
    weights: Floats
    costs: Floats
    distances: Floats
    min_costs: Floats | float = 0


class Clusters(Record, ABC):
    """
    The clusters of one K. A point has several scores, and the first minimum determines its cluster.

    :param centroids: The center of each cluster, in scaled units. A subclass adds parameters, in the scores' order.
    :param cluster_of: The cluster of each score, or None for the identity. The scores keep their training order when
        the clusters get their ids, so ties resolve identically in the stored sizes and in every label.
    """

    #: Its assignments have a `log_density`, and `build_probabilities_sql` returns SQL.
    has_density: ClassVar[bool] = False

    centroids: StoredFloats
    cluster_of: list[int] | None = None

    @abstractmethod
    def build_scores_sql(self, point: str, span: slice, vectors: VectorsSql) -> Sequence[str]:
        """Return SQL for the scores of `point` within `span`, with the constant arrays from `vectors`."""

    @abstractmethod
    def build_assignment(self, definitions: dict[str, str], point: str, index: str, score: str) -> Assignment:
        """Return the assignment of `point` from its lowest `score` at `index`, which use the aliases `definitions`."""

    def build_cost_sql(self, point: str, centroid: str) -> str:
        """Return SQL for the contribution of `point` to the SSE of a cluster at `centroid`."""
        return f"L2SquaredDistance({point}, {centroid})"

    def build_distance_sql(self, point: str, centroid: str) -> str:
        """Return SQL for the distance between `point` and `centroid` that users see."""
        return f"sqrt({self.build_cost_sql(point, centroid)})"

    def compute_distances(self, points: Floats, others: Floats) -> Floats:
        """Return the distances of shape (`points`, `others`), in the units of `compute_radii`."""
        from scipy.spatial.distance import cdist

        distances: Floats = cdist(points, others)
        return distances

    def compute_radii(self, mean_costs: Floats) -> Floats:
        """Return the typical distance of each cluster's rows from its centroid, given their `mean_costs`."""
        radii: Floats = np.sqrt(mean_costs)
        return radii

    @property
    def vectors(self) -> Floats:
        """The constant arrays that the SQL needs, one in each row."""
        return self.centroids if self.cluster_of is None else self.centroids[self.cluster_of]

    @property
    def owners(self) -> list[int]:
        """The cluster of each score."""
        return self.cluster_of or list(range(len(self.centroids)))

    def build_cluster_sql(self, index: str) -> str:
        """Return SQL for the cluster of the score at `index`."""
        return index if self.cluster_of is None else f"toUInt16({sql.format_array(self.cluster_of)}[{index} + 1])"

    def build_probabilities_sql(self, point: str, vectors: VectorsSql) -> str | None:
        """Return SQL for an array of each cluster's probability at `point`, or None without a density."""
        return None

    def get_covariances(self) -> Floats | None:
        """Return each cluster's covariance matrix in scaled units, or None if the algorithm fits none."""
        return None

    def get_owners_at_level(self, k: int) -> list[int] | None:
        """Return `owners` at the hierarchy level with `k` clusters, or None without a hierarchy."""
        return None

    def build_linkage(self) -> Floats | None:
        """Return SciPy's linkage matrix over the clusters, or None without a hierarchy."""
        return None

    def reduce_to_centroids(self) -> "Clusters":
        """Return clusters in which a row joins the nearest of `centroids` by `build_distance_sql`."""
        return self

    def reorder(self, order: NDArray[np.intp]) -> Self:
        """Return the same clusters, with cluster `order[i]` at index `i`."""
        owners = np.argsort(order)[self.owners].tolist()
        return self.replace(
            centroids=self.centroids[order], cluster_of=None if owners == list(range(len(order))) else owners
        )

    def build_weighted_cost_sql(self, relation: PointRelation, cost: str) -> str:
        """Return SQL for the contribution to the SSE of a row of `relation` that has `cost`."""
        return relation.apply_weight(cost)

    def format_vectors(self, span: slice) -> list[str]:
        """Return the `vectors` within `span` as SQL literals."""
        return [sql.format_floats(vector, among=self.vectors.size) for vector in self.vectors[span]]

    def needs_compilation(self, relation: PointRelation) -> bool:
        """Return True if the SQL of `assign` is fast only when compiled, even in a scan that otherwise is not."""
        return False

    def assign(self, relation: PointRelation, name: str = "cluster", point: str = POINT) -> Assignment:
        """Return the assignment of `point` in a scan of `relation`. `name` makes its aliases unique in the query."""
        scores = sql.format_array(self.build_scores_sql(point, slice(0, len(self.owners)), self.format_vectors))
        definitions, index, score = build_argmin_aliases(scores, name)
        return self.build_assignment(definitions, point, index, score)

    def build_argmin_sql(self, point: str, result: Callable[[str, str], str], vectors: VectorsSql) -> str:
        """
        Return one expression over the lowest score of `point`. It has no aliases, which could collide.

        :param result: Returns the expression's value, given SQL for the index of the lowest score and for that score.
        :param vectors: Returns the constant arrays.
        """
        count = len(self.owners)

        def build_span_sql(start: int, point: str, result: Callable[[str, str], str]) -> str:
            span = slice(start, min(start + _MAX_SCORES_PER_ARRAY, count))
            scores = sql.format_array(self.build_scores_sql("_km_row", span, vectors))
            value = result(f"(indexOf(_km_scores, arrayMin(_km_scores)) - 1 + {start})", "arrayMin(_km_scores)")
            return sql.bind_value("_km_row", point, sql.bind_value("_km_scores", scores, value))

        if count <= _MAX_SCORES_PER_ARRAY:
            return build_span_sql(0, point, result)
        minimums = (
            build_span_sql(start, "_km_bound_point", "({1}, {0})".format)
            for start in range(0, count, _MAX_SCORES_PER_ARRAY)
        )
        best = sql.bind_value("_km_bound_point", point, f"least({', '.join(minimums)})")
        return sql.bind_value("_km_best", best, result("(_km_best.2)", "(_km_best.1)"))


def build_argmin_aliases(scores: str, name: str, indexes: str | None = None) -> tuple[dict[str, str], str, str]:
    """
    Return the definitions that find the minimum of the array `scores`, and the aliases of its index and its value.

    :param name: Makes the aliases unique in the query.
    :param indexes: SQL for an array with the index to report for each score. By default its position from 0.
    """
    index, score, scores_alias = (f"{sql.ALIAS_PREFIX}{name}{suffix}" for suffix in ("", "_score", "_scores"))
    position = f"indexOf({scores_alias}, {score})"
    cluster_index = f"{indexes}[{position}]" if indexes else f"{position} - 1"
    return {scores_alias: scores, score: f"arrayMin({scores_alias})", index: f"toUInt16({cluster_index})"}, index, score
