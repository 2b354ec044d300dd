"""The tasks that initialize, iterate and score each K."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import BaseOperator

from airflow_kmeans.operators.base import KMeansOperator, Output, Reference, check_positive

if TYPE_CHECKING:
    from airflow.sdk import Context, LoopDecision

    from airflow_kmeans.pipeline.state import Fit
    from airflow_kmeans.registry.steps import Position

#: A `map_index_template` that labels a task like `k=5` or `k=4, 5`. The map index of a K changes between passes.
K_LABEL = (
    "k={{ task.position['k'] if task.position is mapping "
    "else task.position | rejectattr('finished') | join(', ', 'k') | truncate(200) }}"
)
_MAX_KS_IN_REASON = 40
# Set in the XCom of a position whose scores are stored.
_IS_SCORED_KEY = "is_scored"

#: The input of one iterate task: one K's position, or the positions of Ks that share the task.
WorkItem = Reference | Sequence[Reference]


def flatten_positions(*items: WorkItem) -> list[Reference]:
    """Return the positions in `items`, whose lists may be nested."""
    return [
        position for item in items for position in ([item] if isinstance(item, Mapping) else flatten_positions(*item))
    ]


def is_finished(item: WorkItem) -> bool:
    """Return True if every K of `item` has finished."""
    return all(position["finished"] for position in flatten_positions(item))


def finish_positions(item: WorkItem) -> WorkItem:
    """Return `item` with every K marked as finished, whether or not it has converged."""
    positions = [{**position, "finished": True} for position in flatten_positions(item)]
    return positions[0] if isinstance(item, Mapping) else positions


class PositionOperator(KMeansOperator):
    """
    The base class of the tasks that take positions and return new ones.

    :param position: One K's position from the upstream task, or a list of positions. Templated.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    """

    template_fields: Sequence[str] = ("position",)

    def __init__(self, *, position: Output, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.position = position

    def transform_positions(self, context: Context, transform: Callable[[Fit, list[Position]], list[Position]]) -> Any:
        """Apply `transform` to the position or the list of positions, and return the result in the same form."""
        from airflow_kmeans.registry.steps import Position

        is_single = isinstance(self.position, Mapping)
        references = flatten_positions(self.position)
        with self.resume_fit(context, references[0], k=references[0]["k"] if is_single else None) as fit:
            advanced = [position.model_dump() for position in transform(fit, [Position(**item) for item in references])]
        return advanced[0] if is_single else advanced


class KMeansInitOperator(PositionOperator):
    """
    Choose the initial centroids. Given the list of all positions, also rule out the Ks that clearly lose on the sample.

    :param position: One K's position from the upstream task, or a list of positions. Templated.
    :param combine_ks: If the Ks share their scans or need none, return their positions as one element of the list,
        so that one mapped task iterates them all.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: The new position, or the list of them.
    """

    def __init__(self, *, combine_ks: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.combine_ks = combine_ks

    def execute(self, context: Context) -> Any:
        from airflow_kmeans.pipeline.batch import run_stage
        from airflow_kmeans.pipeline.checkpoints import restore_training, save_results
        from airflow_kmeans.pipeline.initialize import initialize

        can_combine = False

        def initialize_ks(fit: Fit, positions: list[Position]) -> list[Position]:
            nonlocal can_combine
            ks = [positions[0].k] if isinstance(self.position, Mapping) else None
            training = run_stage(lambda batch: initialize(batch, ks), restore_training(fit))
            save_results(training)
            can_combine = training.algorithm.stop_criteria.keeps_input or training.algorithm.sample.is_complete
            return training.positions

        result = self.transform_positions(context, initialize_ks)
        return [result] if self.combine_ks and can_combine else result


class KMeansIterateOperator(PositionOperator):
    """
    Take Lloyd steps for one K or several. Given a list of positions, score them too once all have finished.

    :param position: One K's position from the upstream task, or a list of positions. Templated.
    :param max_steps: The maximum number of steps in this task.
    :param seconds: The time after which the task starts no further scan of the source.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: The new position, or the list of them.
    """

    def __init__(self, *, max_steps: int | None = None, seconds: float = 300, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_positive(max_steps=max_steps)
        self.max_steps = max_steps
        self.seconds = seconds

    def execute(self, context: Context) -> Any:
        return self.take_steps(context, self.max_steps)

    def take_steps(self, context: Context, max_steps: int | None) -> Any:
        """Resume after this task's stored steps, and stop at most `max_steps` after `position`. Return the result."""
        from airflow_kmeans.pipeline.batch import run_stage
        from airflow_kmeans.pipeline.checkpoints import restore_training, resume_position, save_results
        from airflow_kmeans.pipeline.iterate import iterate
        from airflow_kmeans.pipeline.score import score
        from airflow_kmeans.scans.skipping import drop_condensed_tables

        trajectory_number = context["loop"].trajectory if "loop" in context else 0
        is_list = not isinstance(self.position, Mapping)

        def iterate_ks(fit: Fit, positions: list[Position]) -> list[Position]:
            unfinished = [position for position in positions if not position.finished]
            if not (unfinished or is_list):
                return positions
            for position in unfinished if context["ti"].try_number > 1 else ():
                drop_condensed_tables(fit.scratch, position.k)
            last_step = max((position.step for position in unfinished), default=0) + (max_steps or math.inf)
            resumed = [
                position if position.finished else resume_position(fit.store, position, trajectory_number)
                for position in positions
            ]
            # A resumed attempt has no steps on a first try, and other attempts can have the same step number.
            stored = [new if new.step > old.step else old for new, old in zip(resumed, positions, strict=True)]
            training = restore_training(fit, stored)
            pairs = zip(training.trajectories, resumed, strict=True)
            training = training.with_trajectories([replace(trajectory, position=new) for trajectory, new in pairs])
            training = run_stage(lambda batch: iterate(batch, last_step, self.seconds), training)
            if is_list and all(position.finished for position in training.positions):
                return run_stage(score, training).positions
            save_results(training)
            return training.positions

        result = self.transform_positions(context, iterate_ks)
        if is_list and is_finished(result):
            return [reference | {_IS_SCORED_KEY: True} for reference in result]
        return result


class KMeansConvergenceOperator(BaseOperator):
    """
    End one pass of the loop.

    :param positions: The position of every K at the start of the pass. Templated.
    :param advanced: The output of the pass's iterate tasks. Templated.
    :param kwargs: The arguments of `BaseOperator`.
    :return: The position of every K, finished or not.
    """

    template_fields: Sequence[str] = ("positions", "advanced")
    ui_color = KMeansOperator.ui_color

    def __init__(self, *, positions: Output, advanced: Output, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.positions = positions
        self.advanced = advanced

    def execute(self, context: Context) -> Sequence[WorkItem]:
        items = {flatten_positions(item)[0]["k"]: item for item in (*self.positions, *(self.advanced or ()))}
        for position in flatten_positions(*items.values()):
            self.log.info("%s", _describe_position(position))
        if "loop" in context and context["loop"].index >= context["loop"].max_iterations:
            # Airflow fails a loop whose `until` is not met in its last iteration.
            return [finish_positions(item) for item in items.values()]
        return list(items.values())


def _describe_position(position: Reference) -> str:
    if position["estimated"]:
        return f"k={position['k']}: ruled out on the sample"
    state = "still moving"
    if position["finished"]:
        state = "converged" if position["converged"] else "stopped"
    moved = "" if position["moved"] is None else f"{position['moved']} points moved, "
    return f"k={position['k']}: {state} at step {position['step']}; {moved}SSE {position['sse']}"


def all_converged(*, loop: Any) -> LoopDecision:
    """
    Decide whether the loop stops. Pass this function as the loop's `until`.

    :param loop: Airflow's loop context, whose `result` is the output of `KMeansConvergenceOperator`.
    :return: The decision to stop if every K has converged or has reached a limit.
    """
    from airflow.sdk import LoopDecision

    unconverged_ks = [str(position["k"]) for position in flatten_positions(loop.result) if not position["converged"]]
    if not unconverged_ks:
        return LoopDecision(stop=True, reason="every K converged")
    ks = ", ".join(unconverged_ks[:_MAX_KS_IN_REASON])
    if len(unconverged_ks) > _MAX_KS_IN_REASON:
        ks += ", ..."
    if is_finished(loop.result):
        return LoopDecision(stop=True, reason=f"k={ks} stopped at a limit")
    return LoopDecision(stop=False, reason=f"k={ks} still moving")


class KMeansCollectOperator(BaseOperator):
    """
    Expose the result of the loop's last pass. A task outside a loop cannot be mapped over a task inside it.

    :param passes: The output of the loop's `KMeansConvergenceOperator`, with an entry for each pass. Templated.
    :param kwargs: The arguments of `BaseOperator`.
    :return: The position of every K.
    """

    template_fields: Sequence[str] = ("passes",)
    ui_color = KMeansOperator.ui_color

    def __init__(self, *, passes: Output, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.passes = passes

    def execute(self, context: Context) -> Sequence[Reference]:
        return flatten_positions(self.passes[-1])


class KMeansSSEOperator(PositionOperator):
    """
    Compute and store the exact SSE over all rows, and the other scores.

    :param position: One K's position from the upstream task, or a list of positions. Templated.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: The position with that SSE, or the list of them.
    """

    def execute(self, context: Context) -> Any:
        references = flatten_positions(self.position)
        if all(reference.get(_IS_SCORED_KEY) for reference in references):
            return self.position if isinstance(self.position, Mapping) else references

        from airflow_kmeans.pipeline.batch import run_stage
        from airflow_kmeans.pipeline.checkpoints import restore_training
        from airflow_kmeans.pipeline.score import score

        return self.transform_positions(
            context, lambda fit, positions: run_stage(score, restore_training(fit, positions)).positions
        )
