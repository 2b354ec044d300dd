"""Computes the statistics and the scores of parameters, in the worker or in ClickHouse. Several stages share this."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from airflow_kmeans.algorithms.base import UpdateAggregates
from airflow_kmeans.algorithms.clusters import Clusters
from airflow_kmeans.algorithms.convergence import Step, StopCriteria
from airflow_kmeans.algorithms.empty_clusters import find_farthest_points
from airflow_kmeans.algorithms.scoring import Solution, compute_outlier_distances, compute_silhouette
from airflow_kmeans.algorithms.selection.scores import Candidate
from airflow_kmeans.algorithms.statistics import ClusterStatistics, ClusterSummary
from airflow_kmeans.features.relation import PointRelation
from airflow_kmeans.model.model import Model
from airflow_kmeans.pipeline.partition_statistics import assign_source_rows, save_statistics
from airflow_kmeans.pipeline.state import Fit, Training
from airflow_kmeans.record import Floats
from airflow_kmeans.scans.assignment import ClusterRequest, EarlierVersion, ScanOptions, assign_rows
from airflow_kmeans.scans.medians import scan_medians
from airflow_kmeans.scans.sample import can_assign_in_worker

# These bound the part of the sample that gives the silhouette, and the reference of a histogram.
_SILHOUETTE_VALUES = 2**20
_REFERENCE_POINTS = 50_000
_REFERENCE_VALUES = 2**22
# In weight and not in rows read, so that it does not matter whether copies of a point were merged.
_MAX_WEIGHT_FOR_EXACT_MEDIANS = 1_000_000
_REFINEMENT = StopCriteria(tolerance=3e-5, max_iterations=100)
_REFINEMENT_MOVED_SHARE = 0.001


def choose_relation(training: Training) -> PointRelation | None:
    """Return what the steps read: the source or a complete sample's table. None means that they run in the worker."""
    if not training.algorithm.sample.is_complete or training.fit.spec.execution.read == "in_place":
        return training.fit.relation
    return None if training.algorithm.is_squared_euclidean else training.scanner.relation


def take_steps(
    training: Training, steps: Sequence[Step], relation: PointRelation | None, criteria: StopCriteria
) -> list[tuple[Step, ClusterSummary | None]]:
    """
    Take the step after each of `steps`, from one scan of `relation` or in the worker.

    :return: Each new step. One that ends the descent under `criteria.keeps_input` has its summary too.
    """
    algorithm = training.algorithm
    if known := training.fit.plan.summary:
        return [(Step(step.number + 1, step.parameters, sse=known.sse, improvement=0), known) for step in steps]
    results: list[tuple[Step, ClusterSummary | None]] = []
    previous = [step.previous if criteria.moved_threshold else None for step in steps]
    parameter_sets = [step.parameters for step in steps]
    all_statistics = _compute_statistics(training, parameter_sets, relation, previous, is_final=criteria.keeps_input)
    for step, statistics in zip(steps, all_statistics, strict=True):
        clusters = algorithm.build_clusters(step.parameters)
        farthest = None
        if relation and algorithm.build_aggregates(clusters, relation).needs_medians:
            # An exact median takes more scans, which on a large table are wasted on a centroid that will move again.
            is_last = statistics.moved is not None and statistics.moved < (criteria.moved_threshold or 0)
            exact = is_last or statistics.weights.sum() <= _MAX_WEIGHT_FOR_EXACT_MEDIANS
            statistics = replace(
                statistics, sums={"medians": scan_medians(training.fit.db, relation, clusters, exact=exact)}
            )
        if empty_count := int((statistics.weights == 0).sum()):
            farthest = find_farthest_points(algorithm.sample, training.scanner.assign(clusters), empty_count)
        update = algorithm.update(step.parameters, statistics, farthest)
        next_step = Step(
            number=step.number + 1,
            parameters=update.parameters,
            previous=step.parameters,
            moved=statistics.moved,
            sse=statistics.sse,
            refilled=update.refilled,
            improvement=update.improvement,
        )
        if criteria.keeps_input and criteria.get_stop_rule(next_step) == "no_improvement":
            save_statistics(training.fit, [statistics])
            summary = algorithm.summarize(step.parameters, statistics)
            results.append((replace(next_step, parameters=step.parameters), summary))
        else:
            results.append((next_step, None))
    return results


def descend_on_sample(training: Training, parameters: Floats) -> Floats:
    """Return `parameters` after steps on the sample, where those are far cheaper than on the source."""
    criteria = _REFINEMENT
    step = Step(0, parameters)
    if not training.fit.spec.moved_threshold and training.algorithm.stop_criteria.moved_threshold:
        criteria = replace(criteria, moved_threshold=_REFINEMENT_MOVED_SHARE * len(training.algorithm.sample))
    relation = None if training.algorithm.is_squared_euclidean else training.scanner.relation
    step_before = None
    while not criteria.get_stop_rule(step, step_before):
        step_before = step
        ((step, _),) = take_steps(training, [step], relation, criteria)
    return step.parameters


def compute_sample_statistics(training: Training, clusters: Clusters) -> ClusterStatistics:
    """Return the statistics of `clusters` on the sample."""
    center = training.algorithm.center
    if can_assign_in_worker(clusters):
        return training.scanner.compute_statistics(clusters, None, center)
    return assign_rows(training.fit.db, training.scanner.relation, [ClusterRequest(clusters)], ScanOptions(center))[0]


def summarize_exactly(training: Training, parameter_sets: Sequence[Floats]) -> list[ClusterSummary]:
    """Return the exact summary of each of `parameter_sets`, from one scan where possible."""
    if known := training.fit.plan.summary:
        return [known] * len(parameter_sets)
    previous = [None] * len(parameter_sets)
    all_statistics = _compute_statistics(training, parameter_sets, choose_relation(training), previous, is_final=True)
    save_statistics(training.fit, all_statistics)
    return list(map(training.algorithm.summarize, parameter_sets, all_statistics))


def estimate_summary(training: Training, parameters: Floats) -> ClusterSummary:
    """Return the summary of `parameters` on the sample, scaled to the weight of all rows."""
    algorithm = training.algorithm
    counts = training.fit.plan.preparation.row_counts
    statistics = training.scanner.estimate_statistics(algorithm.build_clusters(parameters), algorithm.center)
    factor = counts.weight / statistics.weights.sum()
    return ClusterSummary(
        sizes=(statistics.weights * factor * counts.rows / counts.weight).round().astype(int).tolist(),
        weights=statistics.weights * factor,
        costs=statistics.costs * factor,
        baseline=statistics.baseline * factor,
    )


def compute_candidate(training: Training, solution: Solution) -> Candidate:
    """Return all scores of `solution`."""
    algorithm = training.algorithm
    candidate = algorithm.compute_scores(solution)
    if solution.k == 1:
        return candidate
    nearest, second = training.scanner.find_two_nearest(solution.clusters, _SILHOUETTE_VALUES // algorithm.points.width)
    unit_weight = algorithm.preparation.row_counts.unit_weight
    return candidate.replace(silhouette=compute_silhouette(nearest, second, solution.summary.weights, unit_weight))


def build_scan_options(fit: Fit, earlier: Model | None, center: Floats | None = None) -> ScanOptions:
    """Return the options for a scan of the source that also compares with `earlier`, a version with its features."""
    read = fit.source.read
    earlier_version = None
    if earlier:
        centroids = fit.space.convert_from_space(earlier.scaled_centroids, earlier.space)
        point = earlier.space.build_point(read)
        valid = earlier.space.build_valid_sql(read)
        earlier_version = EarlierVersion(earlier.version, earlier.clusters, point, valid, centroids)
    return ScanOptions(center, earlier_version, fit.space.build_log_inputs(read))


def estimate_reference_distances(training: Training, clusters: Clusters) -> Floats:
    """Return a positive estimate of each cluster's outlier distance, from a part of the sample."""
    algorithm = training.algorithm
    assignment = training.scanner.assign(clusters, min(_REFERENCE_POINTS, _REFERENCE_VALUES // algorithm.points.width))
    share = algorithm.spec.outlier_share
    unit_weight = algorithm.preparation.row_counts.unit_weight
    distances = compute_outlier_distances(assignment, len(clusters.centroids), share, unit_weight)
    return choose_reference_distances(distances)


def choose_reference_distances(distances: Floats) -> Floats:
    """Return the clusters' outlier `distances`, with a typical one in place of each that is 0."""
    is_known = distances > 1e-150
    return np.where(is_known, distances, np.median(distances[is_known]) if is_known.any() else 1)


def _compute_statistics(
    training: Training,
    parameter_sets: Sequence[Floats],
    relation: PointRelation | None,
    previous_sets: Sequence[Floats | None],
    *,
    is_final: bool,
) -> list[ClusterStatistics]:
    """Return the statistics of each set. With `is_final`, they have all that `relation` can give a stored model."""
    fit = training.fit
    algorithm = training.algorithm
    pairs = [
        (algorithm.build_clusters(parameters), None if previous is None else algorithm.build_clusters(previous))
        for parameters, previous in zip(parameter_sets, previous_sets, strict=True)
    ]
    if relation is None:
        return [
            training.scanner.compute_statistics(clusters, previous, algorithm.center) for clusters, previous in pairs
        ]

    requests = []
    for clusters, previous in pairs:
        aggregates = algorithm.build_aggregates(clusters, relation)
        if is_final and aggregates.soft and not algorithm.stop_criteria.keeps_input:
            aggregates = UpdateAggregates()  # no update follows, and these sums would cost most of the scan
        needs_histogram = is_final and not algorithm.sample.is_complete  # a complete sample gives exact quantiles
        references = estimate_reference_distances(training, clusters) if needs_histogram else None
        requests.append(ClusterRequest(clusters, aggregates, previous, references))
    options = ScanOptions(algorithm.center) if is_final else ScanOptions()
    if is_final and relation.location == fit.source.location:
        options = build_scan_options(fit, None if fit.plan.keeps_clusters else fit.published, algorithm.center)
        return assign_source_rows(fit, relation, requests, options)
    return assign_rows(fit.db, relation, requests, options)
