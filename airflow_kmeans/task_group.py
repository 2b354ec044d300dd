"""The task group that runs all stages of a fit."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import TaskGroup, XComArg, task_group

from airflow_kmeans import compat
from airflow_kmeans.compat import EmptyOperator
from airflow_kmeans.operators.base import Output, check_positive
from airflow_kmeans.operators.events import ANY_MODEL, model_asset
from airflow_kmeans.operators.lloyd import (
    K_LABEL,
    KMeansCollectOperator,
    KMeansConvergenceOperator,
    KMeansInitOperator,
    KMeansIterateOperator,
    KMeansSSEOperator,
    all_converged,
)
from airflow_kmeans.operators.model import (
    KMeansChooseOperator,
    KMeansDecideOperator,
    KMeansLabelOperator,
    KMeansPublishOperator,
    KMeansResultOperator,
)
from airflow_kmeans.operators.prepare import KMeansCleanupOperator, KMeansFailIfStoppedOperator, KMeansPrepareOperator
from airflow_kmeans.operators.report import KMeansReportOperator
from airflow_kmeans.sensors.branch import ALL_POSITIONS, KMeansBranchSensor
from airflow_kmeans.sensors.iterate import KMeansIterateSensor

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator

    from airflow_kmeans.operators.base import SpecArgument

_DEFAULT_RETRY_ARGS = {"retries": 3, "retry_delay": timedelta(seconds=30)}
# The tasks need XCom. A sensor that skips instead of failing would make a run without a model succeed.
_REQUIRED_ARGS = {"do_xcom_push": True, "soft_fail": False, "never_fail": False, "silent_fail": False}
_JOIN_TRIGGER_RULE = "none_failed_min_one_success"


class BaseKMeansTaskGroup(TaskGroup):
    """The base class of the task groups. Tasks retry 3 times, unless `default_args` at any level override that."""

    def __init__(self, group_id: str, clickhouse_conn_id: str, shard_conn_ids: Sequence[str], **kwargs: Any) -> None:
        super().__init__(group_id=group_id, **kwargs)
        inherited = {**self.dag.default_args, **(self.parent_group.default_args if self.parent_group else {})}
        self.default_args = {**_DEFAULT_RETRY_ARGS, **inherited, **self.default_args, **_REQUIRED_ARGS}
        self._connection_args: dict[str, Any] = {
            "clickhouse_conn_id": clickhouse_conn_id,
            "shard_conn_ids": list(shard_conn_ids),
        }
        compat.tag_dag(self.dag)

    def _add_teardowns(self, first_task: BaseOperator, last_task: BaseOperator) -> None:
        """Add the teardowns after the group's last task."""
        clean_up = KMeansCleanupOperator(
            task_id="clean_up", prepare_task_id=first_task.task_id, outlets=[ANY_MODEL], **self._connection_args
        )
        fail_if_stopped = KMeansFailIfStoppedOperator(
            task_id="fail_if_stopped", prepare_task_id=first_task.task_id, last_task_id=last_task.task_id
        )
        last_task >> clean_up.as_teardown() >> fail_if_stopped


class KMeansTaskGroup(BaseKMeansTaskGroup):
    """
    Prepare, initialize, iterate each K until it converges, choose K, label, report, publish and clean up.

    The attribute `model` is the XCom of the stored version's reference and scores, with `published` and the reason
    `kept_back`.

    :param group_id: The task group's id.
    :param spec: A `KMeansSpec`, or a function from a task's context to one. Its query and filter are templated.
    :param clickhouse_conn_id: The id of a connection of the official ClickHouse provider.
    :param shard_conn_ids: For a Distributed source, the id of a connection to each shard.
    :param max_active_ks: The maximum number of concurrent iterate tasks in one run.
    :param steps_per_pass: The maximum number of Lloyd steps in one iterate task. With it, each K has its own tasks.
        Without it, Ks that share their scans or need none are iterated by one task.
    :param seconds_per_pass: The time after which an iterate task starts no further scan of the source.
    :param max_passes: The maximum number of passes. A K that is unfinished after them is reported as not converged.
    :param kwargs: The arguments of `TaskGroup`.
    :raises KMeansError: If `max_active_ks`, `steps_per_pass` or `max_passes` is below 1.
    """

    def __init__(
        self,
        group_id: str = "kmeans",
        *,
        spec: SpecArgument,
        clickhouse_conn_id: str = "clickhouse_default",
        shard_conn_ids: Sequence[str] = (),
        max_active_ks: int = 4,
        steps_per_pass: int | None = None,
        seconds_per_pass: float = 300,
        max_passes: int = 1000,
        **kwargs: Any,
    ) -> None:
        super().__init__(group_id, clickhouse_conn_id, shard_conn_ids, **kwargs)
        check_positive(max_active_ks=max_active_ks, steps_per_pass=steps_per_pass, max_passes=max_passes)
        iterate_args = {
            "task_id": "iterate",
            "max_steps": steps_per_pass,
            "seconds": seconds_per_pass,
            "map_index_template": K_LABEL,
            "max_active_tis_per_dagrun": max_active_ks,
            **self._connection_args,
        }
        add_loop = self._add_native_loop if compat.HAS_LOOP else self._add_sensor_loop

        with self:
            prepare = KMeansPrepareOperator(task_id="prepare", spec=spec, **self._connection_args)
            init = KMeansInitOperator(
                task_id="init", position=prepare.output, combine_ks=steps_per_pass is None, **self._connection_args
            )
            sse = KMeansSSEOperator(
                task_id="sse", position=add_loop(init.output, iterate_args, max_passes), **self._connection_args
            )
            model = KMeansChooseOperator(task_id="choose", positions=sse.output, **self._connection_args).output

            model_args = {"model": model, **self._connection_args}
            label = KMeansLabelOperator(task_id="label", **model_args)
            report = KMeansReportOperator(task_id="report", **model_args)
            outlet = ANY_MODEL if callable(spec) else model_asset(spec.name)
            publish = KMeansPublishOperator(task_id="publish", outlets=[outlet], **model_args)
            keep = EmptyOperator(task_id="keep")
            decide = KMeansDecideOperator(
                task_id="publish_or_keep", publish_task_id=publish.task_id, keep_task_id=keep.task_id, **model_args
            )
            done = KMeansResultOperator(task_id="done", trigger_rule=_JOIN_TRIGGER_RULE, **model_args)
            self.model = done.output
            label >> decide >> [publish, keep] >> done
            label >> report >> done
            self._add_teardowns(prepare, done)

    def _add_native_loop(self, positions: Output, iterate_args: dict[str, Any], max_passes: int) -> Output:
        """Add Airflow's own loop, in which the Ks that still move share each pass. Returns the last positions."""

        @task_group(group_id="lloyd")
        def add_pass() -> None:
            sensor = KMeansBranchSensor(
                task_id="still_moving",
                positions=positions,
                check_task_id=self.child_id("lloyd.check"),  # type: ignore[no-untyped-call]
                **self._connection_args,
            )
            KMeansConvergenceOperator(
                task_id="check",
                positions=XComArg(sensor, ALL_POSITIONS),
                advanced=KMeansIterateOperator.partial(**iterate_args).expand(position=sensor.output).output,
                trigger_rule=_JOIN_TRIGGER_RULE,
            )

        check: Any = add_pass.loop(max_iterations=max_passes, until=all_converged).get_child_by_label("check")
        return KMeansCollectOperator(task_id="collect", passes=check.output).output

    def _add_sensor_loop(self, positions: Output, iterate_args: dict[str, Any], max_passes: int) -> Output:
        """Add a sensor for each K, which takes its own passes. Returns the last positions."""
        with TaskGroup("lloyd"):
            return KMeansIterateSensor.partial(max_passes=max_passes, **iterate_args).expand(position=positions).output
