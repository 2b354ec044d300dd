"""k-means."""

import numpy as np

from airflow_kmeans.algorithms.kmeans.distances.base import Distance
from airflow_kmeans.record import Floats


class Euclidean(Distance):
    """The straight-line distance, whose square is the cost."""

    squared_euclidean = True

    def build_cost_sql(self, point: str, centroid: str) -> str:
        return f"L2SquaredDistance({point}, {centroid})"

    def build_distance_sql(self, cost: str) -> str:
        return f"sqrt({cost})"

    def convert_to_distances(self, costs: Floats) -> Floats:
        return np.sqrt(costs)

    def compute_radii(self, mean_costs: Floats, width: int) -> Floats:
        return np.sqrt(mean_costs / self.cost_factor)
