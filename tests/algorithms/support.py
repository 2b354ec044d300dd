"""Runs an algorithm on arrays, with NumPy in place of the scans."""

from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from airflow_kmeans import Feature, KMeansSpec
from airflow_kmeans.algorithms import get_algorithm_class
from airflow_kmeans.algorithms.base import POINT_SUMS
from airflow_kmeans.algorithms.clusters import SampleAssignment
from airflow_kmeans.algorithms.convergence import Step
from airflow_kmeans.algorithms.empty_clusters import find_farthest_points
from airflow_kmeans.algorithms.scoring import Solution
from airflow_kmeans.algorithms.selector import KSelector
from airflow_kmeans.algorithms.statistics import ClusterStatistics
from airflow_kmeans.features.encodings import Code, Number
from airflow_kmeans.features.preparation import Preparation
from airflow_kmeans.features.profile import RowCounts
from airflow_kmeans.features.sample import Sample, build_sample
from airflow_kmeans.features.scalings import Moments
from airflow_kmeans.features.space import Space


def build_algorithm(points, weights=None, *, sample_size=None, code_counts=(), **settings):
    """Return the algorithm for unscaled `points`, whose first columns are categories with `code_counts` values."""
    points = np.asarray(points, float).reshape(len(points), -1)
    row_count, width = points.shape
    weights = np.ones(row_count) if weights is None else np.asarray(weights, float)
    features = [Feature(column=f"x{index}", log=False) for index in range(width)]
    encodings = [Number(feature=feature) for feature in features]
    for index, count in enumerate(code_counts):
        encodings[index] = Code(feature=features[index], values=tuple(map(str, range(count))))
    sample = build_sample(points, weights, np.ones(row_count), is_complete=True)
    counts = RowCounts(
        all_rows=row_count,
        rows=row_count,
        weightless=0,
        weight=weights.sum(),
        unit_weight=min(1, weights.min()),
        distinct=len(sample),
        fingerprint="0",
    )
    mean = np.average(points, 0, weights)
    moments = Moments(mean=mean, variance=np.average((points - mean) ** 2, 0, weights))
    preparation = Preparation(space=Space.from_encodings(encodings), census=counts, moments=moments, warnings=())
    if sample_size:
        sample = Sample(sample.points[:sample_size], sample.weights[:sample_size])
    spec = KMeansSpec(name="model", source="data", features=[feature.column for feature in features], **settings)
    return get_algorithm_class(spec)(spec, preparation, sample)


def compute_statistics(points, weights, costs, previous_labels=None):
    """Return the statistics of `points`, which have `costs` of shape (points, clusters)."""
    labels = costs.argmin(axis=1)
    membership = labels == np.arange(costs.shape[1])[:, None]
    return ClusterStatistics(
        sizes=membership.sum(axis=1).astype(float),
        weights=membership @ weights,
        costs=membership @ (weights * costs.min(axis=1)),
        sums={POINT_SUMS: (membership * weights) @ points},
        moved=None if previous_labels is None else int((labels != previous_labels).sum()),
        baseline=weights @ ((points - np.average(points, 0, weights)) ** 2).sum(axis=1),
    )


def run_steps(algorithm, points, centroids, weights=None):
    """Return the steps of k-means from `centroids` over all `points`, and the rule that ended them."""
    weights = np.ones(len(points)) if weights is None else weights
    metric = {"euclidean": "sqeuclidean", "cosine": "cosine", "manhattan": "cityblock"}[algorithm.spec.distance]
    steps = []
    labels = None
    while not (steps and algorithm.stop_criteria.get_stop_rule(steps[-1])):
        costs = cdist(points, centroids, metric)
        statistics = compute_statistics(points, weights, costs, labels)
        labels = costs.argmin(axis=1)
        if algorithm.distance.uses_medians:
            medians = [np.median(points[labels == index], axis=0) for index in range(len(centroids))]
            statistics.sums["medians"] = np.array(medians)
        farthest = None
        if empty_count := (statistics.weights == 0).sum():
            assignment = SampleAssignment(labels, weights, costs.min(axis=1), costs.min(axis=1))
            farthest = find_farthest_points(Sample(points, weights, is_complete=True), assignment, empty_count)
        update = algorithm.update(centroids, statistics, farthest)
        steps.append(
            Step(
                len(steps) + 1,
                update.parameters,
                centroids,
                statistics.moved,
                statistics.sse,
                update.refilled,
                update.improvement,
            )
        )
        centroids = update.parameters
    return steps, algorithm.stop_criteria.get_stop_rule(steps[-1])


def fit_mixture_in_worker(points, **settings):
    """Return the choice of K for a mixture of `points`, with that K's scores and the label of each point."""
    algorithm = build_algorithm(points, algorithm="gaussian", **settings)
    solutions = {}
    labels = {}
    for k in algorithm.spec.k:
        mixture = algorithm.build_clusters(algorithm.initialize(k, None, None).parameters)
        components = zip(mixture.means, mixture.get_covariances(), strict=True)
        log_densities = np.log(mixture.weights) + np.column_stack(
            [multivariate_normal(*component).logpdf(points) for component in components]
        )
        labels[k] = log_densities.argmax(axis=1)
        costs = np.where(labels[k][:, None] == np.arange(k), cdist(points, mixture.means, "sqeuclidean"), np.inf)
        summary = compute_statistics(points, np.ones(len(points)), costs).summarize(algorithm.spec.outlier_share)
        solution = Solution(mixture, summary.replace(log_likelihood=logsumexp(log_densities, axis=1).sum()))
        solutions[k] = replace(solution, candidate=algorithm.compute_scores(solution))
    choice = KSelector.build(algorithm, list(solutions.values()), None).choose()
    return choice, solutions[choice.k].candidate, labels[choice.k]
