"""k-means of points in memory, for callers that need many approximate results."""

import numpy as np

from airflow_kmeans.algorithms.kmeans.seeding.hartigan import run_hartigan
from airflow_kmeans.algorithms.kmeans.seeding.plus_plus import draw_greedy_centroids
from airflow_kmeans.algorithms.points import Points
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.record import Floats
from airflow_kmeans.threads import limit_blas_threads

_SEEDING_POINTS_PER_CLUSTER = 16
_TOLERANCE = 5e-3


@limit_blas_threads()
def run_quick_kmeans(values: Floats, k: int, seed: int = 0) -> Floats:
    """Return up to `k` centroids of `values`, from one start under `seed`. TFew distinct points give fewer."""
    random = np.random.default_rng(seed)
    values = random.permutation(values)
    prefix = values[: _SEEDING_POINTS_PER_CLUSTER * k]
    seeding_points = Points(Sample(prefix, np.ones(len(prefix))))
    seeds = np.unique(draw_greedy_centroids(seeding_points, min(k, len(prefix)), random, candidate_count=2), axis=0)
    points = Points(Sample(values, np.ones(len(values))))
    return run_hartigan(points, seeds, _TOLERANCE)
