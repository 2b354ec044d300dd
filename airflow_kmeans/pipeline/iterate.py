"""The third stage: take steps over all rows until a rule ends them."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Sequence

from airflow_kmeans.algorithms.convergence import CONVERGED, Step, StopCriteria
from airflow_kmeans.algorithms.statistics import ClusterSummary
from airflow_kmeans.pipeline.batch import FitBatch
from airflow_kmeans.pipeline.evaluation import choose_relation, take_steps
from airflow_kmeans.pipeline.state import Training, Trajectory
from airflow_kmeans.registry import steps
from airflow_kmeans.scans.skipping import Skipping

log = logging.getLogger(__name__)

# Each insert makes a part on disk, so fast steps are stored several at a time.
_SAVE_INTERVAL_SECONDS = 1.0


def iterate(batch: FitBatch[Training], last_step: float = math.inf, seconds: float = math.inf) -> FitBatch[Training]:
    """
    Advance each unfinished K, and store its steps.

    :param last_step: Stop at this step number, finished or not.
    :param seconds: After this long, begin no further scan of the source. Each K takes at least one step.
    """

    def iterate_fit(training: Training) -> Training:
        deadline = time.monotonic() + seconds
        criteria = training.algorithm.stop_criteria
        # A task can resume at a step that ended the descent.
        unfinished = [trajectory for trajectory in training.trajectories if not trajectory.position.finished]
        training = training.with_trajectories(
            [_advance_trajectory(resumed, resumed.step, None, criteria) for resumed in unfinished]
        )
        unfinished = [trajectory for trajectory in training.trajectories if not trajectory.position.finished]
        # Ks that need only a step or two share their scans. In a long descent each skips its own settled rows.
        for group in [unfinished] if criteria.keeps_input else [[trajectory] for trajectory in unfinished]:
            training = training.with_trajectories(_iterate_group(training, group, last_step, deadline))
        return training

    return batch.map(iterate_fit)


def _iterate_group(
    training: Training, group: Sequence[Trajectory], last_step: float, deadline: float
) -> list[Trajectory]:
    fit = training.fit
    criteria = training.algorithm.stop_criteria
    source_relation = choose_relation(training)
    can_skip = source_relation and training.algorithm.is_squared_euclidean and not criteria.keeps_input
    skipping = (
        Skipping(fit.scratch, source_relation, training.algorithm.sample, criteria)
        if source_relation and can_skip
        else None
    )
    trajectories = {trajectory.position.k: trajectory for trajectory in group}
    recorder = _StepRecorder(training)
    is_first_step = True
    while active := [
        trajectory
        for trajectory in trajectories.values()
        if not trajectory.position.finished and trajectory.step.number < last_step
    ]:
        relation = skipping.find_relation(active[0].step) if skipping else source_relation
        # Steps on a condensed table are fast, so they go on past the deadline.
        if relation is source_relation and not is_first_step and time.monotonic() >= deadline:
            break
        if skipping:
            relation = skipping.condense_if_faster(active[0].step, int(min(last_step, criteria.max_iterations)))
        results = take_steps(training, [trajectory.step for trajectory in active], relation, criteria)
        for trajectory, (step, summary) in zip(active, results, strict=True):
            log.info("%s", step)
            trajectories[trajectory.position.k] = _advance_trajectory(trajectory, step, summary, criteria)
            recorder.add(trajectories[trajectory.position.k])
        is_first_step = False
    recorder.flush()
    if skipping:
        skipping.drop_tables()
    return list(trajectories.values())


def _advance_trajectory(
    trajectory: Trajectory, step: Step, summary: ClusterSummary | None, criteria: StopCriteria
) -> Trajectory:
    rule = criteria.get_stop_rule(step, None if step is trajectory.step else trajectory.step)
    position = trajectory.position.replace(
        step=step.number,
        moved=step.moved,
        sse=step.sse,
        stopped_by=rule,
        converged=rule in CONVERGED,
        finished=bool(rule),
    )
    return Trajectory(position, step, summary)


class _StepRecorder:
    """Stores steps at intervals, so that a task which is killed loses little work."""

    def __init__(self, training: Training) -> None:
        self._fit = training.fit
        self._pending: defaultdict[int, list[Trajectory]] = defaultdict(list)
        self._flushed_at = time.monotonic()

    def add(self, trajectory: Trajectory) -> None:
        self._pending[trajectory.position.k].append(trajectory)
        if time.monotonic() - self._flushed_at >= _SAVE_INTERVAL_SECONDS:
            self.flush()

    def flush(self) -> None:
        for pending in self._pending.values():
            new_steps = [trajectory.step for trajectory in pending]
            steps.save_steps(self._fit.store, self._fit.spec.name, pending[-1].position, new_steps)
        self._pending.clear()
        self._flushed_at = time.monotonic()
