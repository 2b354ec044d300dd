"""Spherical k-means."""

import numpy as np

from airflow_kmeans.algorithms.kmeans.distances.euclidean import Euclidean
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.features.space import normalize_vectors
from airflow_kmeans.record import Floats


class Cosine(Euclidean):
    """The cosine distance. Between unit vectors, 1 - cos is half the squared Euclidean distance."""

    cost_factor = 0.5

    def build_distance_sql(self, cost: str) -> str:
        return f"{cost} / 2"

    def convert_to_distances(self, costs: Floats) -> Floats:
        return costs / 2

    def constrain_centers(self, centers: Floats) -> Floats:
        return normalize_vectors(centers)

    def compute_centers(self, totals: Floats, weights: Floats) -> Floats:
        # Where the points cancel out, every direction costs the same.
        first_axis = np.eye(1, totals.shape[1])
        return np.where(totals.any(axis=1, keepdims=True), normalize_vectors(totals), first_axis)

    def compute_overall_center(self, mean: Floats, sample: Sample) -> Floats:
        return normalize_vectors(sample.mean)
