"""The result of the assignment scan. The statistics of disjoint rows merge into those of their union."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.algorithms.histograms import DistanceHistogram
from airflow_kmeans.record import Floats, Record, StoredFloats


class CrossTable(Record):
    """
    How the rows divide between the clusters of an earlier version and those of this model.

    :param cells: Triples of an earlier cluster's index, a new cluster's index and their rows, in rising order. The
        first is -1 for the rows that the earlier version skips.
    :param earlier_cost: The cost of the rows at their earlier centroids, in the new units.
    :param cost: The cost of the same rows in this model.
    :param earlier_means: The mean of each new cluster's rows in the earlier version's space, with NaN for an unknown
        dimension. It is set only if centroids do not convert between the two spaces, and the costs are then void.
    """

    version: int
    cells: tuple[tuple[int, int, int], ...]
    earlier_cost: float
    cost: float
    earlier_means: StoredFloats | None = None

    def merge(self, other: "CrossTable") -> "CrossTable":
        """Return the table of these rows and those of `other` together."""
        return self.replace(
            cells=_sum_cells([*self.cells, *other.cells]),
            earlier_cost=self.earlier_cost + other.earlier_cost,
            cost=self.cost + other.cost,
        )

    def regroup(self, owners: NDArray[np.intp], cost: float) -> "CrossTable":
        """Return the table in which each new cluster `i` is part of cluster `owners[i]`, at a total `cost`."""
        cells = [(earlier, int(owners[current]), count) for earlier, current, count in self.cells]
        return self.replace(cells=_sum_cells(cells), cost=cost)


def _sum_cells(cells: list[tuple[int, int, int]]) -> tuple[tuple[int, int, int], ...]:
    totals: Counter[tuple[int, int]] = Counter()
    for earlier, current, count in cells:
        totals[earlier, current] += count
    return tuple((*pair, count) for pair, count in sorted(totals.items()))


class ClusterSummary(Record):
    """
    The row count, the weight and the cost of each cluster, as the stages after the steps use and store them.

    :param baseline: The cost of all rows as one cluster.
    :param means: The mean of each cluster's rows, if the algorithm needs it.
    :param outlier_distances: The distance from each centroid beyond which `outlier_share` of its weight lies.
    :param source_sums: As in `ClusterStatistics`.
    """

    sizes: tuple[int, ...]
    weights: StoredFloats
    costs: StoredFloats
    baseline: float
    means: StoredFloats | None = None
    outlier_distances: StoredFloats | None = None
    log_likelihood: float | None = None
    cross_table: CrossTable | None = None
    source_sums: StoredFloats | None = None

    @property
    def sse(self) -> float:
        """The total cost."""
        return float(self.costs.sum())


@dataclass(frozen=True)
class ClusterStatistics:
    """
    Sums over the rows of each cluster. Each array has a row for each cluster. What was not requested is None.

    :param sums: Those of the algorithm's `UpdateAggregates`, by key.
    :param moved: The number of rows that the previous step's clusters assign differently.
    :param baseline: The cost of all rows as one cluster.
    :param source_sums: For the logarithmic dimensions, the weighted sums of the finite source values, and their
        weights, of shape (clusters, 2, dimensions).
    """

    sizes: Floats
    weights: Floats
    costs: Floats
    sums: Mapping[str, Floats] = field(default_factory=dict)
    moved: int | None = None
    baseline: float = 0
    log_likelihood: float | None = None
    histogram: DistanceHistogram | None = None
    cross_table: CrossTable | None = None
    source_sums: Floats | None = None

    @property
    def sse(self) -> float:
        """The total cost."""
        return float(self.costs.sum())

    def merge(self, other: "ClusterStatistics") -> "ClusterStatistics":
        """Return the statistics of these rows and those of `other`, which must come from the same request."""
        totals = {
            name: None if getattr(self, name) is None else getattr(self, name) + getattr(other, name)
            for name in ("sizes", "weights", "costs", "moved", "baseline", "log_likelihood", "source_sums")
        }
        return ClusterStatistics(
            **totals,  # type: ignore[arg-type]
            sums={key: values + other.sums[key] for key, values in self.sums.items()},
            histogram=self.histogram and other.histogram and self.histogram.merge(other.histogram),
            cross_table=self.cross_table and other.cross_table and self.cross_table.merge(other.cross_table),
        )

    def summarize(self, outlier_share: float) -> ClusterSummary:
        """Return the summary, with the histogram's distance that `outlier_share` of each cluster exceeds."""
        return ClusterSummary(
            sizes=self.sizes.round().astype(int).tolist(),
            weights=self.weights,
            costs=self.costs,
            baseline=self.baseline,
            outlier_distances=self.histogram.compute_quantiles(1 - outlier_share) if self.histogram else None,
            log_likelihood=self.log_likelihood,
            cross_table=self.cross_table,
            source_sums=self.source_sums,
        )
