"""The interface of a distance: what a row costs at a centroid, and where a cluster's center is."""

from abc import ABC, abstractmethod

import numpy as np

from airflow_kmeans.features.sample import Sample
from airflow_kmeans.record import Floats


class Distance(ABC):
    """A way to measure a row against a centroid. By default a cluster's center is its weighted mean."""

    #: The cost is the squared Euclidean distance, so the fast kernels and row skipping apply.
    squared_euclidean = False
    #: The reported SSE is this times the weighted sum of `build_cost_sql`.
    cost_factor = 1.0
    #: The center minimizes the cost, so no step raises the SSE.
    lowers_cost = True
    #: The center is the median of each dimension.
    uses_medians = False

    @abstractmethod
    def build_cost_sql(self, point: str, centroid: str) -> str:
        """Return SQL for a Float64 from the arrays `point` and `centroid`. A row joins the cheapest centroid."""

    def build_distance_sql(self, cost: str) -> str:
        """Return SQL for the distance that users see for `cost`."""
        return cost

    def convert_to_distances(self, costs: Floats) -> Floats:
        """Return the distances that users see for `costs`."""
        return costs

    def compute_radii(self, mean_costs: Floats, width: int) -> Floats:
        """Return the typical Euclidean distance of each cluster's rows from its centroid, in `width` dimensions."""
        radii: Floats = mean_costs / np.sqrt(width)
        return radii

    def constrain_centers(self, centers: Floats) -> Floats:
        """Return the nearest valid center to each of `centers`, if the distance restricts them, as to a sphere."""
        return centers

    def compute_centers(self, totals: Floats, weights: Floats) -> Floats:
        """Return each cluster's center, from the weighted `totals` of its points and its positive `weights`."""
        return totals / weights[:, None]

    def compute_overall_center(self, mean: Floats, sample: Sample) -> Floats:
        """Return the center of all rows, whose scaled values have this `mean` before any normalization."""
        return mean
