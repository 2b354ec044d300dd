"""k-medians."""

import numpy as np

from airflow_kmeans.algorithms.kmeans.distances.base import Distance
from airflow_kmeans.features.sample import Sample, compute_quantiles
from airflow_kmeans.record import Floats


class Manhattan(Distance):
    """The sum of absolute differences. A cluster's center is its median in each dimension."""

    uses_medians = True

    def build_cost_sql(self, point: str, centroid: str) -> str:
        return f"L1Distance({point}, {centroid})"

    def compute_overall_center(self, mean: Floats, sample: Sample) -> Floats:
        weights = sample.weights
        return np.concatenate([compute_quantiles(column, weights, [0.5], weights.min()) for column in sample.points.T])
