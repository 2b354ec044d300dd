"""k-prototypes behind the `Algorithm` interface."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from airflow_kmeans.algorithms.base import POINT_SUMS, Algorithm, Start, Update, UpdateAggregates
from airflow_kmeans.algorithms.clusters import Clusters
from airflow_kmeans.algorithms.empty_clusters import FarthestPoints, refill_empty_clusters
from airflow_kmeans.algorithms.prototypes.prototypes import Prototypes, find_modes
from airflow_kmeans.algorithms.prototypes.starts import choose_start
from airflow_kmeans.algorithms.statistics import ClusterStatistics
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings import Code
from airflow_kmeans.features.relation import POINT, PointRelation
from airflow_kmeans.features.space import Space
from airflow_kmeans.record import Floats
from airflow_kmeans.spec import KMeansSpec

# A query has a term for each category of each prototype, and a sum for each of its values.
_MAX_TERMS, _MAX_SUMS = 20_000, 2**24


class KPrototypes(Algorithm):
    """Means for the numbers and modes for the categories. The parameters are the prototypes."""

    @classmethod
    def load_clusters(cls, spec: KMeansSpec, fields: Mapping[str, Any]) -> Clusters:
        return Prototypes(**fields)

    @classmethod
    def check_size(cls, spec: KMeansSpec, space: Space) -> None:
        k = max(spec.k)
        code_counts = _count_codes(space).values()
        if k * len(code_counts) > _MAX_TERMS or k * sum(code_counts) > _MAX_SUMS:
            raise KMeansError(
                f"k={k} is too large for {len(code_counts):,} categories with {sum(code_counts):,} values. K times "
                f"the categories may be {_MAX_TERMS:,}, and K times their values {_MAX_SUMS:,}. "
                "Use a smaller K or fewer categories."
            )

    @cached_property
    def mismatch(self) -> Floats:
        """The cost of a category that differs: that of a number which is one standard deviation off, on average."""
        space = self.preparation.space
        squared_weights = space.map_dimensions(lambda encoding: encoding.feature.weight) ** 2
        variances = self.preparation.moments.variance * space.factor**2 / squared_weights
        variances = variances[space.map_dimensions(lambda encoding: encoding.measured) & (variances > 0)]
        # Rounded, because the last bits of a sum depend on the order of the rows.
        mean_variance = float(f"{variances.mean():.6g}") if len(variances) else 1.0
        return np.where(space.is_code, squared_weights * mean_variance, 0.0)

    @cached_property
    def center(self) -> Floats:
        sample = self.sample
        center = self.preparation.mean.copy()
        for index in np.flatnonzero(self.mismatch):
            center[index] = find_modes(np.bincount(sample.points[:, index].astype(int) + 1, sample.weights)) - 1
        return center

    def build_clusters(self, parameters: Floats) -> Clusters:
        return Prototypes(centroids=parameters, mismatch=self.mismatch)

    def adapt_clusters(self, clusters: Clusters) -> Clusters:
        return self.build_clusters(clusters.centroids)

    def initialize(self, k: int, published: Floats | None, given: Floats | None) -> Start:
        if given is not None:
            return Start(given)
        spec = self.spec
        return choose_start(
            self.sample, self.mismatch, k, str(spec.init), spec.n_init, spec.seed, published, self.warm_start_margin
        )

    def build_aggregates(self, clusters: Clusters, relation: PointRelation) -> UpdateAggregates:
        values = relation.vector.scalars or [f"{POINT}[{index + 1}]" for index in range(relation.vector.width)]
        code_weights = {
            f"code_{index}": f"sumResample(0, {count}, 1)({relation.weight or '1.'}, toInt32({values[index]}))"
            for index, count in _count_codes(self.preparation.space).items()
        }
        return UpdateAggregates({POINT_SUMS: relation.point_sums, **code_weights})

    def update(self, parameters: Floats, statistics: ClusterStatistics, farthest: FarthestPoints | None) -> Update:
        is_empty = statistics.weights == 0
        weights = statistics.weights[:, None]
        prototypes = np.divide(statistics.sums[POINT_SUMS], weights, out=parameters.copy(), where=weights > 0)
        gain = statistics.weights @ ((prototypes - parameters)[:, self.mismatch == 0] ** 2).sum(axis=1)
        for index in _count_codes(self.preparation.space):
            code_weights = statistics.sums[f"code_{index}"]
            old_codes = parameters[:, index].astype(int)
            prototypes[~is_empty, index] = find_modes(code_weights[~is_empty])
            old_matches = (old_codes >= 0) * code_weights[range(len(parameters)), old_codes]
            gain += self.mismatch[index] * (code_weights.max(axis=1) - old_matches).sum()
        improvement = float(gain / statistics.sse) if statistics.sse else 0.0
        return Update(refill_empty_clusters(prototypes, is_empty, farthest), improvement, int(is_empty.sum()))


def _count_codes(space: Space) -> dict[int, int]:
    """Return the number of codes of each dimension that holds a category."""
    return {
        span.start: len(encoding.values) + 1 for encoding, span in space.iterate_spans() if isinstance(encoding, Code)
    }
