"""The scores by which K is chosen, and the outlier distances of a sample."""

from dataclasses import dataclass

import numpy as np

from airflow_kmeans.algorithms.clusters import Clusters, SampleAssignment
from airflow_kmeans.algorithms.selection.scores import Candidate
from airflow_kmeans.algorithms.statistics import ClusterSummary
from airflow_kmeans.features.sample import compute_quantiles, group_indexes
from airflow_kmeans.record import Floats


@dataclass(frozen=True)
class Solution:
    """The clusters of one K and their summary. `candidate` holds their scores, once those are computed."""

    clusters: Clusters
    summary: ClusterSummary
    candidate: Candidate | None = None

    @property
    def k(self) -> int:
        """The number of clusters."""
        return len(self.clusters.centroids)


def compute_calinski_harabasz(summary: ClusterSummary, unit_weight: float) -> float | None:
    """Return the ratio of the variance between clusters to that within them, or None where it is undefined."""
    k, row_count = len(summary.sizes), summary.weights.sum() / unit_weight
    if k == 1 or row_count <= k or not 0 < summary.baseline * 1e-24 < summary.sse:
        return None
    return float((summary.baseline - summary.sse) / (k - 1) / (summary.sse / (row_count - k)))


def compute_silhouette(
    assignment: SampleAssignment, second_distances: Floats, cluster_weights: Floats, unit_weight: float
) -> float:
    """
    Return the simplified silhouette: the mean of 1 - a/b, with a and b the distances to the two nearest centroids.

    :param cluster_weights: Over all rows. A point in a cluster of one row scores 0.
    """
    with np.errstate(all="ignore"):
        scores = 1 - assignment.distances / second_distances
    is_scored = np.isfinite(scores) & (cluster_weights > 1.5 * unit_weight)[assignment.clusters]
    return float(np.average(np.where(is_scored, scores, 0), weights=assignment.weights))


def compute_outlier_distances(assignment: SampleAssignment, k: int, share: float, unit_weight: float) -> Floats:
    """Return, for each of `k` clusters, the distance that `share` of its weight exceeds, or 0 if it is empty."""
    quantiles = [
        compute_quantiles(assignment.distances[members], assignment.weights[members], [1 - share], unit_weight)
        for members in group_indexes(assignment.clusters, k)
    ]
    return np.nan_to_num(np.concatenate(quantiles))
