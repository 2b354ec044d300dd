"""The distances. Each has a module, and an entry in `DISTANCES`."""

from airflow_kmeans.algorithms.kmeans.distances.base import Distance
from airflow_kmeans.algorithms.kmeans.distances.cosine import Cosine
from airflow_kmeans.algorithms.kmeans.distances.custom import Custom
from airflow_kmeans.algorithms.kmeans.distances.euclidean import Euclidean
from airflow_kmeans.algorithms.kmeans.distances.great_circle import GreatCircle
from airflow_kmeans.algorithms.kmeans.distances.manhattan import Manhattan
from airflow_kmeans.features.encodings.coordinates import has_only_geo_point
from airflow_kmeans.spec import CustomDistance, KMeansSpec

__all__ = ["DISTANCES", "Distance", "Euclidean", "choose_distance", "get_distance"]

DISTANCES: dict[str, type[Distance]] = {"euclidean": Euclidean, "cosine": Cosine, "manhattan": Manhattan}


def get_distance(setting: str | CustomDistance) -> Distance:
    """Return the distance for the spec's `setting`."""
    return Custom(setting.sql) if isinstance(setting, CustomDistance) else DISTANCES[setting]()


def choose_distance(spec: KMeansSpec) -> Distance:
    """Return the distance that k-means uses for `spec`."""
    return GreatCircle() if has_only_geo_point(spec) else get_distance(spec.distance)
