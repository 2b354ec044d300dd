"""The loop of one K, for releases of Airflow that have no loop of their own."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import BaseSensorOperator, PokeReturnValue
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from airflow_kmeans.compat import get_reschedule_count
from airflow_kmeans.errors import UnavailableError
from airflow_kmeans.operators.base import check_positive
from airflow_kmeans.operators.lloyd import KMeansIterateOperator, finish_positions, flatten_positions, is_finished

if TYPE_CHECKING:
    from airflow.sdk import Context

# The scheduler counts a failed try if a poke is queued before it has seen the previous poke's process exit.
_POKE_INTERVAL_SECONDS = 10


class KMeansIterateSensor(BaseSensorOperator, KMeansIterateOperator):
    """
    Take Lloyd steps until one K has converged, and release the worker slot between passes.

    Each poke is one pass. A rescheduled sensor loses its XComs, so each pass resumes from the stored steps.

    :param position: One K's position from the upstream task, or a list of positions. Templated.
    :param max_steps: The maximum number of steps in one pass.
    :param seconds: The time after which a pass starts no further scan of the source.
    :param max_passes: The maximum number of passes. A K that is unfinished after them is reported as not converged.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: The last position, or the list of them.
    """

    def __init__(self, *, max_passes: int = 1000, **kwargs: Any) -> None:
        super().__init__(
            **{**kwargs, "mode": "reschedule", "poke_interval": _POKE_INTERVAL_SECONDS, "timeout": timedelta(days=365)}
        )
        check_positive(max_passes=max_passes)
        self.max_passes = max_passes

    def poke(self, context: Context) -> PokeReturnValue:
        pass_count = get_reschedule_count(context) + 1
        with_retries = Retrying(  # within one poke, so that an outage does not count toward `max_passes`
            retry=retry_if_exception_type(UnavailableError),
            wait=wait_fixed(10),
            stop=stop_after_delay(3600),
            before_sleep=lambda state: self.log.warning("Waiting. %s", state.outcome and state.outcome.exception()),
            reraise=True,
        )
        with_retries(self.check_reachable, context, flatten_positions(self.position)[0])
        position = self.take_steps(context, self.max_steps and self.max_steps * pass_count)
        finished = is_finished(position) or pass_count >= self.max_passes
        return PokeReturnValue(is_done=finished, xcom_value=finish_positions(position) if finished else position)
