"""Corrects a sample that was drawn from a few granules by the exact histogram of all rows' distances."""

from typing import NamedTuple

import numpy as np

from airflow_kmeans.algorithms.clusters import SampleAssignment
from airflow_kmeans.algorithms.histograms import DistanceHistogram
from airflow_kmeans.model.assessment import find_far_points
from airflow_kmeans.record import Floats

# The strata of a cluster, as multiples of its reference distance.
_STRATUM_EDGES = np.array([0.5, 0.75, 1, 1.5, 2, 3, 5, 9, 17, 33])
# The worker and ClickHouse can round the same distance differently.
_ROUNDING_FACTOR = 1 + 1e-6


class Calibration(NamedTuple):
    """
    The result of `calibrate_weights`.

    :param weights: The sample's new weights.
    :param unsampled_cost_share: The share of the squared distances in the strata that have no sampled point.
    :param far_share: The share of the weight in the few far rows that an assessment sets aside.
    """

    weights: Floats
    unsampled_cost_share: float
    far_share: float


def calibrate_weights(
    assignment: SampleAssignment, histogram: DistanceHistogram, reference_distances: Floats, row_count: int
) -> Calibration:
    """
    Post-stratify a sample by cluster and distance, so that each stratum has the weight that it has in `histogram`.

    :param assignment: Of the sample, to the clusters of `histogram`.
    :param reference_distances: Those with which `histogram` was built.
    :param row_count: The number of rows in `histogram`.
    """
    bin_clusters, bin_indexes = np.nonzero(histogram.weights)
    bin_weights, lows, highs = (
        values[bin_clusters, bin_indexes] for values in (histogram.weights, histogram.lows, histogram.highs)
    )
    distances = (lows + highs) / 2
    bands = np.searchsorted(_STRATUM_EDGES, distances / reference_distances[bin_clusters])
    _, bin_strata = np.unique(bin_clusters * (len(_STRATUM_EDGES) + 1) + bands, return_inverse=True)
    exact_weights = np.bincount(bin_strata, bin_weights)

    weights = assignment.weights.copy()
    is_sampled = np.zeros(len(exact_weights), bool)
    for cluster in np.unique(bin_clusters):
        bins = np.flatnonzero(bin_clusters == cluster)
        bins = bins[np.argsort(lows[bins])]
        members = np.flatnonzero(assignment.clusters == cluster)
        strata = bin_strata[bins[np.searchsorted(lows[bins][1:], assignment.distances[members] * _ROUNDING_FACTOR)]]
        weights[members] *= exact_weights[strata] / np.bincount(strata, weights[members])[strata]
        is_sampled[strata] = True

    is_far = find_far_points(SampleAssignment(bin_clusters, bin_weights, distances**2, distances), row_count)
    costs = np.where(is_far, 0, bin_weights * distances**2)
    unsampled_share = costs[~is_sampled[bin_strata]].sum() / costs.sum() if costs.any() else 0.0
    return Calibration(weights, float(unsampled_share), float(bin_weights[is_far].sum() / bin_weights.sum()))
