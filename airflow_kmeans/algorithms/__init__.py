"""The clustering algorithms, one package each, and the choice of K. This package does no I/O."""

from importlib import import_module

from airflow_kmeans.algorithms.base import Algorithm
from airflow_kmeans.spec import KMeansSpec

_CLASSES = {
    "kmeans": "KMeans",
    "balanced": "BalancedKMeans",
    "gaussian": "GaussianMixture",
    "prototypes": "KPrototypes",
    "ward": "Ward",
}


def get_algorithm_class(spec: KMeansSpec) -> type[Algorithm]:
    """Return the class for `spec` from `<package>/algorithm.py`, which is imported on first use."""
    package = "balanced" if spec.has_size_limits else spec.algorithm
    algorithm: type[Algorithm] = getattr(import_module(f"{__name__}.{package}.algorithm"), _CLASSES[package])
    return algorithm
