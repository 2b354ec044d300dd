"""Part of `prepare`: measures the published clusters on the new sample, and tries whether a refit earns its cost."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from airflow_kmeans.algorithms.pinned import PinnedSolution
from airflow_kmeans.algorithms.scoring import Solution
from airflow_kmeans.algorithms.selector import KSelector
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.model.assessment import Assessment, find_far_points
from airflow_kmeans.model.calibration import Calibration, calibrate_weights
from airflow_kmeans.model.model import Model
from airflow_kmeans.pipeline.checkpoints import build_training
from airflow_kmeans.pipeline.evaluation import compute_candidate, compute_sample_statistics, descend_on_sample
from airflow_kmeans.pipeline.partition_statistics import SplitStatistics
from airflow_kmeans.pipeline.state import Fit, Training

# A row exactly at its cluster's outlier distance is no outlier, whichever way that distance was rounded.
_ROUNDING_FACTOR = 1 + 1e-9


class Verdict(NamedTuple):
    """An assessment, and the clusters that the run is to store in the published space. None asks for a full refit."""

    assessment: Assessment
    pinned: PinnedSolution | None


def assess_published(fit: Fit, sample: Sample, published: Model) -> Verdict:
    """
    Decide between the `published` clusters and a refit.

    :param fit: A run with the settings and the space of `published`.
    :param sample: The new rows in that space.
    """
    counts = fit.plan.preparation.row_counts
    training = _build_trial(fit, sample, "all")
    assignment = training.scanner.assign(published.clusters)
    is_far = find_far_points(assignment, counts.rows)
    weights = sample.weights[~is_far]
    if is_far.any():
        training = _build_trial(fit, Sample(sample.points[~is_far], weights, sample.copies[~is_far]), "near")
    mean_cost = float(np.average(assignment.costs[~is_far], weights=weights))
    is_outlier = assignment.distances > published.outlier_distances[assignment.clusters] * _ROUNDING_FACTOR
    assessment = Assessment(
        version=published.version,
        clusters_kept=False,
        improvement=None,
        mean_cost=mean_cost,
        cost_ratio=mean_cost / published.typical_cost if published.typical_cost else None,
        outlier_share=float(np.average(is_outlier, weights=sample.weights)),
        far_row_count=int(sample.copies[is_far].sum()),
    )
    if fit.spec.has_size_limits:  # new rows need new offsets, which only a refit gives
        return Verdict(assessment, None)
    min_improvement = fit.spec.refresh.min_improvement
    # A dimension that was constant has no scale, so the published space cannot show what it would gain.
    has_new_variation = bool(fit.plan.preparation.moments.variance[fit.space.factor == 0].any())
    ks = tuple(k for k in fit.plan.ks if k <= len(training.algorithm.sample))
    if has_new_variation or published.k not in ks or not (min_improvement or is_far.any()):
        return Verdict(assessment, None)

    solutions, warm_ks = _refit_sample(training, ks, published)
    choice = KSelector.build(training.algorithm, list(solutions.values()), published.k).choose()
    statistics = compute_sample_statistics(training, training.algorithm.adapt_clusters(published.clusters))
    improvement = None
    if published.k in solutions:
        summary = statistics.summarize(fit.spec.outlier_share)
        improvement = training.algorithm.compute_improvement(summary, solutions[published.k].summary)
    is_sound = choice.k == published.k and bool(statistics.weights.all())
    is_kept = is_sound and improvement is not None and max(improvement, 0) < min_improvement
    assessment = assessment.replace(clusters_kept=is_kept, improvement=improvement)
    if not (is_kept or is_far.any()):
        return Verdict(assessment, None)
    # A full refit would scale by the far rows and step towards them, so with any the sample's refit is final.
    clusters = published.clusters if is_kept else solutions[choice.k].clusters
    pinned = PinnedSolution(
        cluster_fields=clusters.model_dump(mode="json"),
        is_warm=is_kept or choice.k in warm_ks,
        candidates=[
            solution.candidate.replace(estimated=True) for solution in solutions.values() if solution.candidate
        ],
        choice=choice,
    )
    return Verdict(assessment, pinned)


def calibrate_sample(fit: Fit, sample: Sample, statistics: SplitStatistics) -> Calibration:
    """Return the weights with which `sample` matches the `statistics` of all rows under the published clusters."""
    request = statistics.request
    assert statistics.histogram
    assert request.reference_distances is not None
    assignment = _build_trial(fit, sample, "drawn").scanner.assign(request.clusters)
    row_count = fit.plan.preparation.row_counts.rows
    return calibrate_weights(assignment, statistics.histogram, request.reference_distances, row_count)


def _build_trial(fit: Fit, sample: Sample, name: str) -> Training:
    """Return a training state whose scratch table, if it needs one, is not the run's own sample."""
    return build_training(replace(fit, plan=fit.plan.replace(run_id=f"{fit.plan.run_id}_{name}")), sample)


def _refit_sample(training: Training, ks: tuple[int, ...], published: Model) -> tuple[dict[int, Solution], set[int]]:
    """Return the scored solution of each of `ks` on the sample, and the Ks that started from the published model."""
    algorithm, spec = training.algorithm, training.fit.spec
    trained, warm_ks = [], set()
    for k in algorithm.get_trained_ks(ks):
        warm_start = published.scaled_centroids if spec.refresh.warm_start and k == published.k else None
        start = algorithm.initialize(k, warm_start, training.fit.plan.given)
        is_converged = spec.init == "auto" and spec.distance in ("euclidean", "cosine")
        parameters = start.parameters if is_converged else descend_on_sample(training, start.parameters)
        clusters = algorithm.build_clusters(parameters)
        trained.append(
            Solution(clusters, algorithm.summarize(parameters, compute_sample_statistics(training, clusters)))
        )
        if start.is_warm:
            warm_ks.add(k)
    solutions = algorithm.build_solutions(trained, ks)
    return {
        solution.k: replace(solution, candidate=compute_candidate(training, solution)) for solution in solutions
    }, warm_ks
