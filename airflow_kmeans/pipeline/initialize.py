"""The second stage: choose the initial parameters of each K on the sample, and rule out the Ks that cannot win."""

import logging
import uuid
from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from airflow_kmeans.algorithms.balanced.algorithm import BalancedKMeans
from airflow_kmeans.algorithms.convergence import Step
from airflow_kmeans.algorithms.scoring import Solution
from airflow_kmeans.algorithms.selector import KSelector
from airflow_kmeans.model.comparison import get_incumbent_k
from airflow_kmeans.pipeline.batch import FitBatch
from airflow_kmeans.pipeline.evaluation import compute_candidate, descend_on_sample, estimate_summary
from airflow_kmeans.pipeline.state import Fit, Training, Trajectory
from airflow_kmeans.record import Floats
from airflow_kmeans.registry import steps
from airflow_kmeans.registry.steps import Position
from airflow_kmeans.scans.boundary import scan_boundary

log = logging.getLogger(__name__)


def initialize(batch: FitBatch[Training], ks: Collection[int] | None = None) -> FitBatch[Training]:
    """
    Choose the start of each K, and store it as step 0.

    :param ks: Only these. By default all, and those that have clearly lost on the sample are then finished.
    """

    def initialize_fit(training: Training) -> Training:
        positions = [position for position in training.initial_positions if ks is None or position.k in ks]
        training = training.with_trajectories([_start_trajectory(training, position) for position in positions])
        algorithm = training.algorithm
        can_estimate = algorithm.is_squared_euclidean and algorithm.stop_criteria.keeps_input
        return rule_out_ks(training) if ks is None and len(positions) > 1 and can_estimate else training

    return batch.map(initialize_fit)


def _start_trajectory(training: Training, position: Position) -> Trajectory:
    fit = training.fit
    start = training.algorithm.initialize(position.k, _find_warm_start(fit, position.k), fit.plan.given)
    parameters = start.parameters
    if start.needs_refinement and not training.algorithm.sample.is_complete:
        parameters = descend_on_sample(training, parameters)
    if isinstance(training.algorithm, BalancedKMeans):
        parameters = training.algorithm.calibrate(parameters, partial(scan_boundary, fit.db, fit.relation))
    origin = "the published centroids" if start.is_warm else "the sample"
    log.info("k=%d: starting from %s", position.k, origin if fit.plan.given is None else "given centroids")
    trajectory = Trajectory(position.replace(start_id=uuid.uuid4().hex[:8], warm=start.is_warm), Step(0, parameters))
    steps.save_steps(fit.store, fit.spec.name, trajectory.position, [trajectory.step])
    return trajectory


def _find_warm_start(fit: Fit, k: int) -> Floats | None:
    """Return the published centroids to start from. On unchanged rows a run starts as that one did, and repeats it."""
    published = fit.published
    if not (published and published.k == k and fit.spec.refresh.warm_start) or fit.plan.pinned:
        return None
    if published.fingerprint != fit.plan.preparation.row_counts.fingerprint:
        return fit.space.convert_from_space(published.scaled_centroids, published.space)
    initial = steps.find_initial_parameters(fit.store, published.run_id, k) if published.warm_started else None
    if initial is None:
        return None
    return fit.space.convert_from_space(np.array(initial)[:, : len(published.space.dimensions)], published.space)


def rule_out_ks(training: Training, possible_ks: Collection[int] | None = None) -> Training:
    """Finish each K outside `possible_ks` with estimated scores. By default those are the Ks that can still win."""
    estimates = []
    for trajectory in training.trajectories:
        parameters = trajectory.step.parameters
        solution = Solution(training.algorithm.build_clusters(parameters), estimate_summary(training, parameters))
        estimates.append(replace(solution, candidate=compute_candidate(training, solution).replace(estimated=True)))
    if possible_ks is None:
        incumbent_k = get_incumbent_k(training.fit.published, training.fit.spec)
        possible_ks = KSelector.build(training.algorithm, estimates, incumbent_k).find_possible_winners()
    losers = [
        Trajectory(
            trajectory.position.replace(estimated=True, finished=True, converged=True, stopped_by="no_improvement"),
            trajectory.step,
            estimate.summary,
            estimate.candidate,
        )
        for trajectory, estimate in zip(training.trajectories, estimates, strict=True)
        if trajectory.position.k not in possible_ks
    ]
    return training.with_trajectories(losers)
