"""The first task in each pass of Airflow's loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import BaseSensorOperator, PokeReturnValue

from airflow_kmeans.compat import BranchMixIn
from airflow_kmeans.errors import UnavailableError
from airflow_kmeans.operators.base import KMeansOperator, Output
from airflow_kmeans.operators.lloyd import flatten_positions, is_finished

if TYPE_CHECKING:
    from airflow.sdk import Context

#: The XCom key of every K's position as the pass begins.
ALL_POSITIONS = "positions"


class KMeansBranchSensor(BaseSensorOperator, KMeansOperator, BranchMixIn):
    """
    Wait until every shard responds. If every K has finished, branch to the convergence check.

    :param positions: The position of every K for the first pass. Later passes use the previous pass's result.
        Templated.
    :param check_task_id: The full id of the `KMeansConvergenceOperator`.
    :param poke_interval: The seconds between two checks of the shards.
    :param timeout: The seconds after which an unreachable shard fails the task.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: The positions of the unfinished Ks. All positions are under the XCom key `positions`.
    """

    template_fields: Sequence[str] = ("positions",)
    inherits_from_skipmixin = True

    def __init__(
        self,
        *,
        positions: Output,
        check_task_id: str,
        poke_interval: float = 10,
        timeout: float = 3600,
        **kwargs: Any,
    ) -> None:
        super().__init__(poke_interval=poke_interval, timeout=timeout, **kwargs)
        self.positions = positions
        self.check_task_id = check_task_id

    def poke(self, context: Context) -> PokeReturnValue:
        previous_positions = context["loop"].previous if "loop" in context else None
        positions = list(previous_positions or self.positions)
        moving = [item for item in positions if not is_finished(item)]
        if moving:
            try:
                self.check_reachable(context, flatten_positions(*moving)[0])
            except UnavailableError as error:
                self.log.warning("Waiting. %s", error)
                return PokeReturnValue(is_done=False)
        context["ti"].xcom_push(ALL_POSITIONS, positions)
        return PokeReturnValue(is_done=True, xcom_value=moving)

    def execute(self, context: Context) -> Any:
        if moving := super().execute(context):
            labels = [f"k={position['k']}" for position in flatten_positions(moving) if not position["finished"]]
            self.log.info("Still moving: %s", ", ".join(labels))
            return moving
        context["ti"].xcom_push("return_value", [])  # skipping the iterate task ends this one before it can return
        self.do_branch(context, self.check_task_id)
        return []
