"""Greedy k-means++ under the squared Euclidean cost."""

import numpy as np

from airflow_kmeans.algorithms.points import Points
from airflow_kmeans.algorithms.seeds import draw_distinct_indexes, draw_greedy_seeds
from airflow_kmeans.record import Floats


def draw_random_centroids(points: Points, k: int, random: np.random.Generator) -> Floats:
    """Return `k` distinct `points`, drawn by weight."""
    return points.values[draw_distinct_indexes(points.weights, k, random)].astype(float)


def draw_greedy_centroids(points: Points, k: int, random: np.random.Generator, candidate_count: int) -> Floats:
    """Return `k` of `points`. Each after the first is the best of `candidate_count`."""
    return add_greedy_centroids(points, draw_random_centroids(points, 1, random), k - 1, random, candidate_count)


def add_greedy_centroids(
    points: Points, centroids: Floats, count: int, random: np.random.Generator, candidate_count: int
) -> Floats:
    """Return `centroids` followed by `count` of `points`, each the best of `candidate_count`."""
    seeds = draw_greedy_seeds(
        lambda indexes: points.estimate_squared_distances(points.values[indexes].astype(float)),
        points.weights,
        count,
        random,
        candidate_count=candidate_count,
        costs=points.find_nearest(centroids).cost,
    )
    return np.vstack([centroids, points.values[seeds]])
