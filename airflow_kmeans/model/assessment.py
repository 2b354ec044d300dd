"""Decides whether a run keeps the published clusters. A refit moves members, so it must lower the cost enough."""

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.algorithms.clusters import SampleAssignment
from airflow_kmeans.features.sample import compute_quantiles
from airflow_kmeans.record import Record
from airflow_kmeans.spec import KMeansSpec

#: The settings that decide which clusters the same rows get.
MODELING_SETTINGS = {
    *("features", "weight", "scaling", "missing", "outliers", "algorithm", "covariance", "distance"),
    *("k", "choose_k", "tiers", "init", "n_init", "moved_threshold", "max_iterations", "seed"),
    *("size_min", "size_max"),
}
# At most this many rows plus this share are set aside as far, and never more than the maximum share.
_FAR_ROW_COUNT = 10
_FAR_ROW_SHARE = 1e-4
_MAX_FAR_ROW_SHARE = 0.01
# A row is far at this multiple of the distance that 99% of the other rows stay within.
_FAR_DISTANCE_FACTOR = 5
# Far rows with a smaller share of the cost cannot displace a cluster.
_MIN_FAR_COST_SHARE = 0.01


class Assessment(Record):
    """
    How the published clusters fit a run's rows, measured on the sample, a handful of far rows aside.

    :param version: The published version.
    :param clusters_kept: The run kept that version's clusters and preparation.
    :param improvement: The share of their cost that a refit at the same K saves. For a mixture, it is the share of the
        variance that gives the same gain in likelihood. None if no refit was tried.
    :param mean_cost: Their cost for each unit of weight.
    :param cost_ratio: `mean_cost` over that on the published version's own rows, or None if that was 0.
    :param outlier_share: The share of the rows beyond the published version's outlier distances.
    :param far_row_count: The rows that were set aside. They get a label, and have no influence on the clusters.
    """

    version: int
    clusters_kept: bool
    improvement: float | None
    mean_cost: float
    cost_ratio: float | None
    outlier_share: float
    far_row_count: int

    def describe_outcome(self, min_improvement: float) -> str:
        """Return a sentence for the log and the report that says whether the clusters were kept, and why."""
        if self.clusters_kept:
            return (
                f"The clusters of version {self.version} were kept: a refit would lower their cost by "
                f"{max(self.improvement or 0, 0):.1%}, less than min_improvement={min_improvement}."
            )
        if self.improvement is None or self.improvement < min_improvement:
            return f"The clusters of version {self.version} were refitted."
        return f"The clusters of version {self.version} were refitted, which lowers the cost by {self.improvement:.1%}."


def has_same_settings(published: KMeansSpec, spec: KMeansSpec) -> bool:
    """Return True if both specs would cluster the same rows in the same way."""
    return published.model_dump(include=MODELING_SETTINGS) == spec.model_dump(include=MODELING_SETTINGS)


def find_far_points(assignment: SampleAssignment, row_count: int) -> NDArray[np.bool_]:
    """Return which points are the few, out of `row_count` rows, that lie so far out that they could take a cluster."""
    weights, distances = assignment.weights, assignment.distances
    max_share = min(_FAR_ROW_COUNT / row_count + _FAR_ROW_SHARE, _MAX_FAR_ROW_SHARE)
    order = np.argsort(-distances, kind="stable")
    is_far = np.zeros(len(weights), bool)
    is_far[order] = np.cumsum(weights[order]) <= max_share * weights.sum() * (1 + 1e-9)
    (typical_distance,) = compute_quantiles(distances[~is_far], weights[~is_far], [0.99], weights.min())
    is_far &= distances > _FAR_DISTANCE_FACTOR * typical_distance
    costs = weights * assignment.costs
    return is_far if costs[is_far].sum() >= _MIN_FAR_COST_SHARE * costs.sum() else np.zeros_like(is_far)
