"""k-means on the Earth's surface."""

import numpy as np

from airflow_kmeans.algorithms.kmeans.distances.euclidean import Euclidean
from airflow_kmeans.features.encodings.coordinates import EARTH_RADIUS_KM, project_to_surface
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.record import Floats

EARTH_DIAMETER_KM = 2 * EARTH_RADIUS_KM


class GreatCircle(Euclidean):
    """The great-circle distance in kilometres, for a `GeoPoint` alone. Its cost is the squared chord."""

    def build_distance_sql(self, cost: str) -> str:
        return f"({EARTH_DIAMETER_KM!r} * asin(least(sqrt({cost}) / {EARTH_DIAMETER_KM!r}, 1.)))"

    def convert_to_distances(self, costs: Floats) -> Floats:
        distances: Floats = EARTH_DIAMETER_KM * np.arcsin(np.minimum(np.sqrt(costs) / EARTH_DIAMETER_KM, 1))
        return distances

    def constrain_centers(self, centers: Floats) -> Floats:
        return project_to_surface(centers)

    def compute_centers(self, totals: Floats, weights: Floats) -> Floats:
        return project_to_surface(totals)

    def compute_overall_center(self, mean: Floats, sample: Sample) -> Floats:
        return project_to_surface(mean)
