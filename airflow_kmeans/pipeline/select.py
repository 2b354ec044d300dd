"""The fifth stage: choose K, and describe that solution as a model that has no version or stable ids yet."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from airflow_kmeans.algorithms.scoring import Solution, compute_outlier_distances
from airflow_kmeans.algorithms.selection.scores import Candidate
from airflow_kmeans.algorithms.selection.search import Choice
from airflow_kmeans.algorithms.selector import KSelector
from airflow_kmeans.algorithms.statistics import ClusterSummary, CrossTable
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.model.comparison import get_incumbent_k, has_same_features
from airflow_kmeans.model.explain import explain_model
from airflow_kmeans.model.model import Model
from airflow_kmeans.model.ordering import compute_initial_ids, renumber_clusters
from airflow_kmeans.pipeline.batch import FitBatch
from airflow_kmeans.pipeline.checkpoints import save_results
from airflow_kmeans.pipeline.cross_tables import can_convert_centroids, scan_cross_table
from airflow_kmeans.pipeline.evaluation import (
    build_scan_options,
    choose_relation,
    compute_candidate,
    estimate_reference_distances,
    summarize_exactly,
)
from airflow_kmeans.pipeline.state import Selection, Training, Trajectory
from airflow_kmeans.registry.lineage import find_predecessor
from airflow_kmeans.registry.name_state import load_states
from airflow_kmeans.scans.assignment import ClusterRequest, assign_rows
from airflow_kmeans.scans.sample import can_assign_in_worker
from airflow_kmeans.scans.topics import find_topics

log = logging.getLogger(__name__)

# The sample gives an outlier distance accurately enough if this many of its points lie beyond it.
_MIN_POINTS_BEYOND = 25


def select(batch: FitBatch[Training]) -> FitBatch[Selection]:
    """Choose each fit's K among its scored trajectories. A fit fails if one of its Ks has no scores."""
    return batch.map(_select_model)


def _select_model(training: Training) -> Selection:
    fit = training.fit
    scored_ks = {trajectory.position.k for trajectory in training.trajectories if trajectory.candidate}
    if unscored_ks := [position.k for position in training.initial_positions if position.k not in scored_ks]:
        raise KMeansError(
            f"k={unscored_ks[0]} has no SSE, so no K can be chosen. Run its init, iterate and SSE steps first."
        )
    name_state = fit.name_state or load_states(fit.store, [fit.spec.name])[fit.spec.name]
    predecessor = find_predecessor(fit.store, name_state)
    has_features = predecessor and has_same_features(predecessor, fit.spec, fit.space)
    incumbent_k = get_incumbent_k(predecessor if has_features else None, fit.spec)
    if _has_inconsistent_rows(training.trajectories):
        log.info("The rows changed between the Ks, so one more scan scores them all")
        training = _rescore(
            training, [trajectory for trajectory in training.trajectories if not trajectory.position.estimated]
        )
    while True:
        solutions = _build_solutions(training)
        choice = KSelector.build(training.algorithm, solutions, incumbent_k).choose()
        by_k = {trajectory.position.k: trajectory for trajectory in training.trajectories}
        trajectory = by_k.get(choice.k, training.trajectories[0])
        if not trajectory.position.estimated:
            break
        training = _rescore(training, [trajectory])  # it was ruled out on the sample, and has won after all
    candidates = [solution.candidate for solution in solutions if solution.candidate]
    if pinned := fit.plan.pinned:
        choice = pinned.choice
        candidates = [candidates[0] if estimate.k == choice.k else estimate for estimate in pinned.candidates]
    if assessment := fit.plan.assessment:
        outcome = assessment.describe_outcome(fit.spec.refresh.min_improvement)
        choice = choice.replace(reason=f"{choice.reason} {outcome}")
    log.info("%s", choice.reason)
    (solution,) = (solution for solution in solutions if solution.k == choice.k)
    is_convertible = predecessor and can_convert_centroids(fit, predecessor)
    summary = _complete_summary(training, solution, predecessor if is_convertible else None)
    model = _build_model(training, trajectory, replace(solution, summary=summary), candidates, choice)
    kept_model = fit.published if fit.plan.keeps_clusters else None
    model = explain_model(
        model, training.algorithm.sample, lambda: training.scanner.assign(solution.clusters).clusters, kept_model
    )
    ids = compute_initial_ids(model.scaled_centroids, fit.spec, fit.space, keeps_order=fit.plan.given is not None)
    cross_table = summary.cross_table.regroup(ids, summary.cross_table.cost) if summary.cross_table else None
    model = renumber_clusters(model, ids.tolist())
    if predecessor and not is_convertible:
        cross_table = scan_cross_table(fit, model, predecessor)
    return Selection(fit, model, training.algorithm.sample, predecessor, cross_table, name_state)


def _has_inconsistent_rows(trajectories: Sequence[Trajectory]) -> bool:
    summaries = [
        trajectory.summary for trajectory in trajectories if trajectory.summary and not trajectory.position.estimated
    ]
    if len(summaries) < 2:
        return False
    totals = np.array([(sum(summary.sizes), summary.baseline) for summary in summaries])
    return bool(np.ptp(totals[:, 0]) or not np.allclose(totals, totals[0], 1e-9, 0))


def _rescore(training: Training, trajectories: Sequence[Trajectory]) -> Training:
    summaries = summarize_exactly(training, [trajectory.step.parameters for trajectory in trajectories])
    rescored = []
    for trajectory, summary in zip(trajectories, summaries, strict=True):
        position = trajectory.position.replace(estimated=False)
        solution = Solution(training.algorithm.build_clusters(trajectory.step.parameters), summary)
        candidate = compute_candidate(training, solution).replace(
            iterations=position.step, converged=position.converged
        )
        rescored.append(Trajectory(position, trajectory.step, summary, candidate))
    save_results(replace(training, trajectories=tuple(rescored)))
    return training.with_trajectories(rescored)


def _build_solutions(training: Training) -> list[Solution]:
    algorithm = training.algorithm
    trained = [
        Solution(algorithm.build_clusters(trajectory.step.parameters), trajectory.summary, trajectory.candidate)
        for trajectory in sorted(training.trajectories, key=lambda trajectory: trajectory.position.k)
        if trajectory.summary
    ]
    solutions = algorithm.build_solutions(trained, training.fit.plan.ks)
    return [
        replace(solution, candidate=solution.candidate or compute_candidate(training, solution))
        for solution in solutions
    ]


def _complete_summary(training: Training, solution: Solution, predecessor: Model | None) -> ClusterSummary:
    """Add what the summary lacks, as when the steps ran on the sample. That takes one scan at most."""
    fit = training.fit
    sample = training.algorithm.sample
    summary = solution.summary
    if summary.outlier_distances is None:
        assignment = training.scanner.assign(solution.clusters)
        share = fit.spec.outlier_share
        points_beyond = np.bincount(assignment.clusters, minlength=solution.k).min() * share
        if sample.is_complete or points_beyond >= _MIN_POINTS_BEYOND:
            unit_weight = fit.plan.preparation.row_counts.unit_weight
            summary = summary.replace(
                outlier_distances=compute_outlier_distances(assignment, solution.k, share, unit_weight)
            )
    if not (predecessor and summary.cross_table and summary.cross_table.version == predecessor.version):
        summary = summary.replace(cross_table=None)
    if predecessor and fit.plan.keeps_clusters and predecessor.version == fit.plan.continues:
        cells = [(index, index, size) for index, size in enumerate(summary.sizes) if size]
        identity = CrossTable(version=predecessor.version, cells=cells, earlier_cost=summary.sse, cost=summary.sse)
        summary = summary.replace(cross_table=identity)

    if choose_relation(training) is None and fit.space.is_invertible:
        earlier = None if summary.cross_table else predecessor
        summary = _complete_in_worker(training, replace(solution, summary=summary), earlier)

    options = build_scan_options(fit, None if summary.cross_table else predecessor)
    needs_histogram = summary.outlier_distances is None
    if not (needs_histogram or options.earlier or (options.source_values and summary.source_sums is None)):
        return summary
    references = estimate_reference_distances(training, solution.clusters) if needs_histogram else None
    request = ClusterRequest(solution.clusters, reference_distances=references)
    scanned = assign_rows(fit.db, fit.relation, [request], options)[0].summarize(fit.spec.outlier_share)
    return summary.replace(
        outlier_distances=scanned.outlier_distances if needs_histogram else summary.outlier_distances,
        cross_table=summary.cross_table or scanned.cross_table,
        source_sums=scanned.source_sums,
    )


def _complete_in_worker(training: Training, solution: Solution, predecessor: Model | None) -> ClusterSummary:
    """Add the source sums and the cross table from a complete sample, whose points restore the source's values."""
    fit = training.fit
    sample = training.algorithm.sample
    summary = solution.summary
    options = build_scan_options(fit, predecessor)
    if options.source_values:
        values = fit.space.to_source_units(sample.points.astype(float))[:, fit.space.is_logarithmic]
        terms = np.stack([values, np.ones_like(values)], axis=1) * sample.weights[:, None, None]
        source_sums = np.zeros((solution.k, *terms.shape[1:]))
        np.add.at(source_sums, training.scanner.assign(solution.clusters).clusters, terms)
        summary = summary.replace(source_sums=source_sums)
    if predecessor and options.earlier and can_assign_in_worker(predecessor.clusters):
        earlier_space = predecessor.space
        if earlier_space.is_invertible and earlier_space.dimensions == fit.space.dimensions and fit.space.factor.all():
            points = earlier_space.from_source_units(fit.space.to_source_units(sample.points.astype(float)))
            summary = summary.replace(
                cross_table=training.scanner.cross_tabulate(solution.clusters, options.earlier, points)
            )
    return summary


def _build_model(
    training: Training, trajectory: Trajectory, solution: Solution, candidates: list[Candidate], choice: Choice
) -> Model:
    fit = training.fit
    position = trajectory.position
    plan = fit.plan
    clusters = solution.clusters
    summary = solution.summary
    counts = plan.preparation.row_counts
    row_count = sum(summary.sizes)
    topics = {}
    log_feature_means = None
    if columns := fit.spec.profile.columns:
        topics = find_topics(fit.db, fit.source, fit.relation, clusters.assign(fit.relation), columns)
    if summary.source_sums is not None:
        with np.errstate(invalid="ignore"):  # NaN for a cluster without a finite value
            log_feature_means = summary.source_sums[:, 0] / summary.source_sums[:, 1]
    return Model(
        name=fit.spec.name,
        version=0,
        database=fit.store.database,
        current_database=fit.db.get_database(None).name,
        run_id=plan.run_id,
        created_at=datetime.now(UTC),
        spec=fit.spec,
        period=plan.period,
        space=fit.space,
        cluster_ids=list(range(solution.k)),
        scaled_centroids=clusters.centroids,
        parameters=clusters.model_dump(exclude={"centroids"}),
        sizes=list(summary.sizes),
        weights=summary.weights,
        costs=summary.costs,
        outlier_distances=summary.outlier_distances,
        sse=summary.sse,
        log_likelihood=summary.log_likelihood,
        iterations=position.step,
        converged=position.converged,
        stopped_by=position.stopped_by or "max_passes",
        warm_started=position.warm,
        rows=row_count,
        skipped_rows=counts.all_rows - counts.rows,
        rows_changed=row_count != counts.rows or not np.isclose(summary.weights.sum(), counts.weight, 1e-9, 0),
        fingerprint=counts.fingerprint,
        candidates=candidates,
        assessment=plan.assessment,
        partition_reuse=plan.partition_reuse,
        column_types=plan.origin.columns,
        time_zone=plan.origin.time_zone,
        choice=choice,
        drift=None,
        topics=topics,
        log_feature_means=log_feature_means,
        moments=plan.preparation.moments,
        data_date=plan.data_date,
        batch=plan.batch,
        recent_batches=plan.recent_batches,
        warnings=list(plan.warnings),
    )
