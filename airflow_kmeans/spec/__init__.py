"""The settings of a model. The DAG's form and the command's options are derived from these classes."""

from airflow_kmeans.spec.base import MAX_CENTROID_NUMBERS, MAX_DIMENSIONS, MAX_K, Settings
from airflow_kmeans.spec.kmeans_spec import KMeansSpec
from airflow_kmeans.spec.parts import (
    CustomDistance,
    Execution,
    Feature,
    GeoPoint,
    Outliers,
    Profile,
    Query,
    Refresh,
    StartFrame,
    StartRows,
    Window,
)

__all__ = [
    "MAX_CENTROID_NUMBERS",
    "MAX_DIMENSIONS",
    "MAX_K",
    "CustomDistance",
    "Execution",
    "Feature",
    "GeoPoint",
    "KMeansSpec",
    "Outliers",
    "Profile",
    "Query",
    "Refresh",
    "Settings",
    "StartFrame",
    "StartRows",
    "Window",
]
