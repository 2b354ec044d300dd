"""Saves and restores the state between stages, so that each Airflow task can continue where another stopped."""

import logging
from collections.abc import Sequence

from airflow_kmeans.algorithms import get_algorithm_class
from airflow_kmeans.algorithms.pinned import PinnedAlgorithm
from airflow_kmeans.clickhouse.location import Location
from airflow_kmeans.clickhouse.scratch import Scratch
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.pipeline.state import Fit, Plan, Training, Trajectory
from airflow_kmeans.registry import runs, steps
from airflow_kmeans.registry.steps import Position
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import load_model
from airflow_kmeans.scans.preparation import SourceProfiler
from airflow_kmeans.scans.sample import SampleScanner, load_sample, save_sample
from airflow_kmeans.scans.snapshot import approve_snapshot, drop_snapshot, find_snapshot, take_snapshot
from airflow_kmeans.scans.source import Source
from airflow_kmeans.spec import KMeansSpec

log = logging.getLogger(__name__)


def scope_store(store: Store, spec: KMeansSpec, run_id: str) -> Store:
    """Return `store` with the limits of `spec` and the tags of the run on every query."""
    return store.with_connection(store.db.with_limits(spec.execution).with_tags(model=spec.name, kmeans_run=run_id))


def save_plan(fit: Fit, status: runs.Status = "running") -> None:
    """Store the plan of `fit` with the run's `status`."""
    plan = fit.plan
    runs.save_run(fit.store, plan.run_id, plan.spec.name, plan.started_at, plan.model_dump_json(), status)


def finish_run(fit: Fit) -> None:
    """Record that the run has succeeded, and drop its scratch tables."""
    save_plan(fit, "succeeded")
    if fit.uses_scratch:
        fit.scratch.drop()


def load_plan(store: Store, run_id: str) -> Plan:
    """
    Return the plan of a run, and record that the run is alive.

    :raises KMeansError: If the run is not stored.
    """
    runs.set_status(store, run_id, "running")
    return Plan.model_validate_json(runs.load_plan(store, run_id))


def restore_fit(store: Store, plan: Plan) -> Fit:
    """
    Return the run that `plan` describes. A snapshot that is gone is taken again.

    :raises KMeansError: If the snapshot is gone and the rows have changed since.
    """
    store = scope_store(store, plan.spec, plan.run_id)
    source = _restore_snapshot(Scratch(store.db, store.database, plan.run_id), plan) if plan.snapshot else plan.origin
    return Fit(store, plan, source, load_model(store, plan.spec.name, plan.continues) if plan.continues else None)


def restore_training(fit: Fit, positions: Sequence[Position] = ()) -> Training:
    """Return `fit` with its sample, which is drawn again if it is gone, and with the trajectories at `positions`."""
    plan = fit.plan
    if stored := load_sample(fit.scratch, plan.sample_size, is_complete=plan.sample_is_complete):
        training = build_training(fit, stored[0], location=stored[1])
    else:
        sample = SourceProfiler(fit.db, fit.source, fit.spec).redraw_sample(plan.preparation)
        training = build_training(fit, sample, stores_sample=True)
    trajectories = [
        Trajectory(position, steps.load_step(fit.store, position), *steps.load_scores(fit.store, position))
        for position in positions
    ]
    return training.with_trajectories(trajectories)


def build_training(
    fit: Fit, sample: Sample, *, location: Location | None = None, stores_sample: bool = False
) -> Training:
    """
    Return the state in which the algorithm of `fit` has its `sample`.

    :param location: The sample's scratch table, if it has one.
    :param stores_sample: Create that table even if the algorithm runs no query on it.
    """
    algorithm_class = get_algorithm_class(fit.spec)
    algorithm = algorithm_class(fit.spec, fit.plan.preparation, sample)
    if fit.plan.pinned:
        algorithm = PinnedAlgorithm(algorithm, fit.plan.pinned)
    if not location and (stores_sample or not algorithm.is_squared_euclidean):
        runs.flush_runs(fit.store)
        location = save_sample(fit.scratch, sample)
    return Training(fit, algorithm, SampleScanner(fit.db, algorithm.points, location))


def resume_position(store: Store, position: Position, trajectory_number: int) -> Position:
    """
    Return the position from which a task that was handed `position` takes its next step.

    That is the last step which an earlier try of the task stored. Another `trajectory_number` starts over.
    """
    resumed = steps.find_resume_position(store, position, trajectory_number)
    if resumed.step > position.step:
        log.info("k=%d: resuming after step %d", position.k, resumed.step)
    return resumed


def save_results(training: Training) -> None:
    """Store the summary and the scores of each trajectory that has a summary."""
    fit = training.fit
    results = [
        (trajectory.position, trajectory.summary, trajectory.candidate)
        for trajectory in training.trajectories
        if trajectory.summary
    ]
    steps.save_scores(fit.store, fit.spec.name, results)


def _restore_snapshot(scratch: Scratch, plan: Plan) -> Source:
    expected = plan.preparation.row_counts
    if source := find_snapshot(scratch, plan.origin, expected.all_rows):
        return source
    source = take_snapshot(scratch, plan.origin)
    actual = SourceProfiler(scratch.db, source, plan.spec).count_rows(plan.preparation.space)
    if actual.fingerprint != expected.fingerprint:
        drop_snapshot(scratch)
        raise KMeansError(
            f"The snapshot of this run is gone, and the rows of {source.name} have changed since "
            f"({expected.all_rows:,} then, {actual.all_rows:,} now). Start the run again from its first task."
        )
    approve_snapshot(scratch)
    return source
