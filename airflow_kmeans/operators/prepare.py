"""The first task of a run, and the teardowns that end it."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import (
    AirflowFailException,
    AirflowSkipException,
    BaseSensorOperator,
)

from airflow_kmeans.compat import TERMINAL_STATES, count_tasks
from airflow_kmeans.operators.base import SELF_SKIPPED_KEY, KMeansOperator, Reference, record_failure_cause
from airflow_kmeans.operators.events import ANY_MODEL, emit_task_events
from airflow_kmeans.operators.family_events import FAMILY_KEY, emit_family_events
from airflow_kmeans.operators.link import ReportedOperator
from airflow_kmeans.operators.stops import has_externally_skipped_task
from airflow_kmeans.operators.window import resolve_data_date, resolve_run_period

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_kmeans.operators.base import SpecArgument
    from airflow_kmeans.spec import KMeansSpec

_RUN_GROUP_KEY = "run_group"
# A task that is marked as failed is signaled at its next heartbeat, every 5 s by default, and killed 5 s later.
_TERMINATION_DELAY_SECONDS = 12


class SpecOperator(ReportedOperator):
    """The base class of a run's first task, whose id is the `prepare_task_id` of `KMeansCleanupOperator`."""

    def __init__(self, *, spec: SpecArgument, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.spec = spec

    def begin_run(self, context: Context) -> tuple[KMeansSpec, str]:
        """Return the resolved spec and the run group, and push both for the cleanup task. Call it before any query."""
        spec = self.resolve_spec(self.spec, context)
        run_group = self.get_owner_key(context)
        context["ti"].xcom_push(_RUN_GROUP_KEY, {"database": spec.database, "run_group": run_group})
        return spec, run_group


class KMeansPrepareOperator(SpecOperator):
    """
    Check the source, learn the scaling, and draw the sample.

    :param spec: A `KMeansSpec`, or a function from the task's context to one. Its query and filter are templated.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: A position for each K.
    """

    def execute(self, context: Context) -> list[Reference]:
        from airflow_kmeans.pipeline.batch import run_stage
        from airflow_kmeans.pipeline.prepare import prepare
        from airflow_kmeans.pipeline.state import FitRequest
        from airflow_kmeans.registry.runs import end_runs, keep_alive

        spec, run_group = self.begin_run(context)
        with self.open_store(context, spec.database) as store:
            end_runs(store, run_group)
            with keep_alive(store, run_group):
                period = resolve_run_period(spec.window, context)
                data_date = resolve_data_date(context)
                request = FitRequest(store, spec, period, run_group, spans_tasks=True, data_date=data_date)
                training = run_stage(prepare, request)
            return [position.model_dump() for position in training.initial_positions]


class KMeansCleanupOperator(BaseSensorOperator, KMeansOperator):
    """
    Cancel a run's queries and drop its scratch tables, in any final state. Mark it with `as_teardown()`.

    When one K fails, Airflow fails all downstream tasks at once, and no dependency can wait for a task inside a loop.
    This sensor therefore reschedules itself until every upstream task has ended.

    If a task published a version and then failed, the missing event is emitted through an `AssetAlias` in `outlets`.

    :param prepare_task_id: The full id of the run's `KMeansPrepareOperator`.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    """

    def __init__(self, *, prepare_task_id: str, **kwargs: Any) -> None:
        super().__init__(**{"poke_interval": 10, **kwargs, "mode": "reschedule", "timeout": timedelta(days=7)})
        self.prepare_task_id = prepare_task_id

    def poke(self, context: Context) -> bool:
        """Return True if every upstream task has ended."""
        return self._count_upstream_tasks(context, TERMINAL_STATES) == self._count_upstream_tasks(context)

    def execute(self, context: Context) -> None:
        from airflow_kmeans.registry.runs import end_runs
        from airflow_kmeans.registry.versions import list_run_group_names

        run_reference = context["ti"].xcom_pull(task_ids=self.prepare_task_id, key=_RUN_GROUP_KEY)
        if not run_reference:
            raise AirflowSkipException("The run did not start, so there is nothing to clean up.")
        super().execute(context)
        upstream_tasks = self.get_flat_relatives(upstream=True)
        writer_ids = [task.task_id for task in upstream_tasks if not getattr(task, "is_result_task", False)]
        failed_count = count_tasks(context, writer_ids, ["failed"])
        if failed_count and not self._count_upstream_tasks(context, ["upstream_failed"]):
            # The task was marked as failed, so its process may still be running.
            time.sleep(_TERMINATION_DELAY_SECONDS)
        with self.open_store(context, run_reference["database"]) as store:
            end_runs(store, run_reference["run_group"])
            if family := context["ti"].xcom_pull(task_ids=self.prepare_task_id, key=FAMILY_KEY):
                if ANY_MODEL in self.outlets and self._count_upstream_tasks(context, ["failed"]):
                    with store.acquire_lease(family["name"]):  # waits for a concurrent write
                        emit_family_events(context, store, family["name"], writer_ids)
            elif failed_count:
                for name in list_run_group_names(store, run_reference["run_group"]):
                    with store.acquire_lease(name):
                        emit_task_events(self, context, store, name, writer_ids)

    def _count_upstream_tasks(self, context: Context, states: list[str] | None = None) -> int:
        return count_tasks(context, list(self.get_flat_relative_ids(upstream=True)), states)


class KMeansFailIfStoppedOperator(BaseSensorOperator):
    """
    Fail a DAG run that was stopped before its end. Put it after the clean-up. It makes itself a teardown.

    When someone marks a run with a teardown as failed, Airflow skips the tasks that are left, and then calls the run a
    success because its last task was skipped. Once no teardown is pending, Airflow fails a marked run itself. So this
    waits for the DAG's other tasks only if the DAG has teardowns of its own.

    :param prepare_task_id: The full id of the run's `KMeansPrepareOperator`.
    :param last_task_id: The full id of a task that is skipped only if the whole run is.
    :param kwargs: The arguments of `BaseOperator`.
    """

    ui_color = KMeansOperator.ui_color

    def __init__(self, *, prepare_task_id: str, last_task_id: str, **kwargs: Any) -> None:
        super().__init__(**{"poke_interval": 30, **kwargs, "mode": "reschedule", "timeout": timedelta(days=365)})
        self.prepare_task_id = prepare_task_id
        self.last_task_id = last_task_id
        self.as_teardown(on_failure_fail_dagrun=True)

    def poke(self, context: Context) -> bool:
        """Return True unless the DAG has other teardowns and unfinished tasks."""
        own_teardowns = (KMeansCleanupOperator, KMeansFailIfStoppedOperator)
        if all(isinstance(task, own_teardowns) for task in self.dag.tasks if task.is_teardown):
            return True
        task_ids = self._get_other_task_ids()
        return count_tasks(context, task_ids, TERMINAL_STATES) == count_tasks(context, task_ids)

    def execute(self, context: Context) -> None:
        super().execute(context)
        if not has_externally_skipped_task(context, self._get_other_task_ids()):
            if not count_tasks(context, [self.last_task_id], ["skipped"]):
                return
            prepare_id = self.prepare_task_id
            if count_tasks(context, [prepare_id], ["skipped"]) and _is_skipped_by_dag(context, prepare_id):
                raise AirflowSkipException("The run was skipped.")
        with record_failure_cause(context):
            raise AirflowFailException(
                "The run was stopped before its end, as when someone marks it as failed. "
                f"To resume it, clear {self.task_id!r} together with the stopped tasks."
            )

    def _get_other_task_ids(self) -> list[str]:
        """Return the ids of all tasks but teardowns, this group's steps, and the tasks downstream of this class."""
        after_prepare = self.dag.get_task(self.prepare_task_id).get_flat_relative_ids(upstream=False)
        excluded = after_prepare & self.get_flat_relative_ids(upstream=True)
        for task in self.dag.tasks:
            if isinstance(task, KMeansFailIfStoppedOperator):
                excluded |= task.get_flat_relative_ids(upstream=False)
        return [task.task_id for task in self.dag.tasks if not task.is_teardown and task.task_id not in excluded]


def _is_skipped_by_dag(context: Context, task_id: str) -> bool:
    """Return True if the DAG skipped `task_id`, as a sensor or a branch does, and False if a user stopped the run."""
    task = context["dag"].get_task(task_id)
    upstream_ids = list(task.upstream_task_ids)
    if count_tasks(context, upstream_ids, ["failed"]):
        return False
    skipped_ids = [upstream_id for upstream_id in upstream_ids if count_tasks(context, [upstream_id], ["skipped"])]
    if skipped_ids:
        return all(_is_skipped_by_dag(context, skipped_id) for skipped_id in skipped_ids)
    records_skips = all(isinstance(operator, KMeansOperator) for operator in (task, *task.upstream_list))
    return not records_skips or bool(context["ti"].xcom_pull(task_ids=task_id, key=SELF_SKIPPED_KEY))
