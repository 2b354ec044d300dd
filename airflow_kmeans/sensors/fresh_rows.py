"""The sensor that waits for new rows before a recurring run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import (
    AirflowFailException,
    AirflowSensorTimeout,
    AirflowSkipException,
    BaseSensorOperator,
    PokeReturnValue,
)

from airflow_kmeans.errors import UnavailableError
from airflow_kmeans.operators.base import KMeansOperator, check_positive, record_failure_cause
from airflow_kmeans.operators.window import resolve_run_period

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_kmeans.operators.base import SpecArgument


class KMeansFreshRowsSensor(BaseSensorOperator, KMeansOperator):
    """
    Wait for enough rows that the model was not fitted on.

    On timeout the task is skipped, or fails if there are no rows at all.

    :param spec: The `spec` of the task group.
    :param min_rows: The minimum number of fresh rows.
    :param poke_interval: The seconds between two checks.
    :param timeout: The maximum wait in seconds. With 0, the sensor checks once.
    :param mode: The sensor mode, `reschedule` or `poke`.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: The counts `rows` and `fresh_rows`.
    :raises KMeansError: If `min_rows` is below 1.
    """

    def __init__(
        self,
        *,
        spec: SpecArgument,
        min_rows: int = 1,
        poke_interval: float = 300,
        timeout: float = 3600,
        mode: str = "reschedule",
        **kwargs: Any,
    ) -> None:
        super().__init__(poke_interval=poke_interval, timeout=timeout, mode=mode, **kwargs)
        check_positive(min_rows=min_rows)
        self.spec = spec
        self.min_rows = min_rows
        self._timeout_error: Exception | None = None

    def poke(self, context: Context) -> PokeReturnValue:
        from airflow_kmeans.pipeline.freshness import measure_freshness

        spec = self.resolve_spec(self.spec, context)
        try:
            with self.open_store(context, spec.database) as store:
                period = resolve_run_period(spec.window, context)
                freshness = measure_freshness(store, spec, period)
        except UnavailableError as error:
            return self._keep_waiting(error)
        selection = f"{spec.source} with {period}" if period else str(spec.source)
        if freshness.fresh_rows >= self.min_rows:
            return PokeReturnValue(
                is_done=True, xcom_value={"rows": freshness.rows, "fresh_rows": freshness.fresh_rows}
            )
        if not freshness.rows:
            return self._keep_waiting(
                AirflowFailException(f"There are no rows in {selection}, so there is nothing to cluster.")
            )
        since = f" since version {freshness.last.version}" if freshness.last else ""
        skip_error = AirflowSkipException(
            f"{freshness.fresh_rows:,} of {self.min_rows:,} fresh rows{since} in {selection}."
        )
        if freshness.repeat:
            with record_failure_cause(context):
                raise skip_error
        return self._keep_waiting(skip_error)

    def execute(self, context: Context) -> Any:
        try:
            return super().execute(context)
        except AirflowSensorTimeout as timeout:
            with record_failure_cause(context):
                raise self._timeout_error or timeout from None

    def _keep_waiting(self, reason: Exception) -> PokeReturnValue:
        self.log.info("Waiting. %s", reason)
        self._timeout_error = reason
        return PokeReturnValue(is_done=False)
