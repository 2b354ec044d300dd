"""The tasks that fit a model family: one model for each group of the source's rows."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import AirflowFailException

from airflow_kmeans.errors import KMeansError, UnavailableError
from airflow_kmeans.operators.base import Output, Reference, record_failure_cause
from airflow_kmeans.operators.events import send_gauges, send_metrics, summarize_outcome
from airflow_kmeans.operators.family_events import FAMILY_KEY, MAX_ITEMIZED_GROUPS, emit_family_events
from airflow_kmeans.operators.lineage import Lineage
from airflow_kmeans.operators.link import ReportedOperator
from airflow_kmeans.operators.prepare import SpecOperator
from airflow_kmeans.operators.stops import check_not_stopped
from airflow_kmeans.operators.window import resolve_data_date, resolve_run_period

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_kmeans.model.model import Model
    from airflow_kmeans.operators.base import SpecArgument
    from airflow_kmeans.registry.families import GroupStatus
    from airflow_kmeans.registry.store import Store

#: A `map_index_template` that labels a mapped task like `region=north and 12 more`.
CHUNK_LABEL = "{{ task.chunk.label }}"
#: The XCom key of the number of groups in each state.
STATE_COUNTS_KEY = "state_counts"
_MAX_LISTED_FAILURES = 10


class KMeansListGroupsOperator(SpecOperator):
    """
    Find the groups and divide them into chunks. Pass this task's id to `KMeansCleanupOperator` as `prepare_task_id`.

    :param spec: A `KMeansSpec`, or a function from the task's context to one. Its query and filter are templated.
    :param by: The column whose values are the groups, or a list of columns. Templated.
    :param report_count: The number of largest groups whose reports are measured after their fit.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: A reference to each chunk.
    """

    template_fields: Sequence[str] = ("by", *SpecOperator.template_fields)

    def __init__(self, *, spec: SpecArgument, by: str | Sequence[str], report_count: int = 20, **kwargs: Any) -> None:
        super().__init__(spec=spec, **kwargs)
        self.by = by
        self.report_count = report_count

    def execute(self, context: Context) -> list[Reference]:
        from airflow_kmeans.pipeline.families import plan_family

        spec, run_group = self.begin_run(context)
        with self.open_store(context, spec.database) as store:
            period = resolve_run_period(spec.window, context)
            chunks = plan_family(store, spec, self.by, period, run_group, resolve_data_date(context))
            context["ti"].xcom_push(FAMILY_KEY, {"name": spec.name, "database": store.database, "run_group": run_group})
        sizes = {(chunk.index, index): size for chunk in chunks for index, size in enumerate(chunk.row_counts)}
        largest = heapq.nlargest(self.report_count, sizes, key=sizes.__getitem__)
        return [
            {
                **chunk.model_dump(mode="json"),
                "label": chunk.label,
                "is_itemized": len(sizes) <= MAX_ITEMIZED_GROUPS,
                "reported_indexes": [index for chunk_index, index in largest if chunk_index == chunk.index],
            }
            for chunk in chunks
        ]


class KMeansFitChunkOperator(ReportedOperator):
    """
    Run all stages for each group of one chunk. A retry keeps the versions that an earlier try stored.

    A group that fails or is rejected does not fail this task, but `KMeansFinishGroupsOperator`.

    :param spec: The `spec` of `KMeansListGroupsOperator`.
    :param chunk: One element of that task's output.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: The input of `KMeansFinishGroupsOperator` for this chunk.
    """

    def __init__(self, *, spec: SpecArgument, chunk: Output, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.spec = spec
        self.chunk = chunk

    def execute(self, context: Context) -> Reference:
        from airflow_kmeans.pipeline.group_chunks import Chunk, fit_chunk

        spec = self.resolve_spec(self.spec, context)
        outcomes = []

        def record_model(status: GroupStatus, model: Model) -> None:
            send_metrics(model)
            outcomes.append(
                summarize_outcome(model) | {"value": status.key if len(status.by) == 1 else [*status.values]}
            )

        with self.open_store(context, spec.database) as store:
            statuses = fit_chunk(
                store,
                spec,
                Chunk(**self.chunk),
                resolve_run_period(spec.window, context),
                data_date=resolve_data_date(context),
                check_not_stopped=lambda: check_not_stopped(context),
                on_model=record_model if self.chunk["is_itemized"] else None,
            )
            for index in self.chunk["reported_indexes"]:
                self._measure_report(store, statuses[index])
            self._lineage = Lineage.from_family(store, spec)
        rejection_fails = spec.refresh.on_rejection == "fail"
        failures = [
            f"{status.label}: {status.reason}"
            for status in statuses
            if status.state == "failed" or (status.is_rejected and rejection_fails)
        ]
        return {
            "state_counts": dict(Counter(status.state for status in statuses)),
            "failure_count": len(failures),
            "failures": failures[:_MAX_LISTED_FAILURES],
            "models": outcomes,
        }

    def _measure_report(self, store: Store, status: GroupStatus) -> None:
        from airflow_kmeans.registry.versions import load_model
        from airflow_kmeans.report.stored import measure_and_store_report

        try:
            if status.version:
                measure_and_store_report(store, load_model(store, status.name, status.version))
        except UnavailableError:
            raise
        except KMeansError as error:
            self.log.warning("The report of %s shows the model alone. %s", status.name, error)


class KMeansFinishGroupsOperator(ReportedOperator):
    """
    Retire the groups that have vanished and emit the family's events. Then fail if a group failed or was rejected.

    :param spec: The `spec` of `KMeansListGroupsOperator`.
    :param chunks: That task's output. Templated.
    :param results: The output of the mapped `KMeansFitChunkOperator`. Templated.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: For each stored version, the result of `KMeansResultOperator` and the group's `value`. None above 1,000
        groups. The number of groups in each state is under the XCom key `state_counts`.
    """

    template_fields: Sequence[str] = ("chunks", "results", *ReportedOperator.template_fields)
    is_result_task = True

    def __init__(self, *, spec: SpecArgument, chunks: Output, results: Output, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.spec = spec
        self.chunks = chunks
        self.results = results

    def execute(self, context: Context) -> list[Reference] | None:
        from airflow_kmeans.pipeline.families import finish_family
        from airflow_kmeans.pipeline.group_chunks import Chunk

        spec = self.resolve_spec(self.spec, context)
        results = list(self.results)
        with self.open_store(context, spec.database) as store:
            chunks = [Chunk(**chunk) for chunk in self.chunks]
            period = resolve_run_period(spec.window, context)
            retired = finish_family(store, spec, chunks, period)
            emit_family_events(context, store, spec.name, self.upstream_task_ids)

        state_counts = Counter({"published": 0, "too_small": 0, "kept_back": 0, "failed": 0, "retired": len(retired)})
        for result in results:
            state_counts.update(result["state_counts"])
        self.log.info("Groups by state: %s", dict(state_counts))
        context["ti"].xcom_push(STATE_COUNTS_KEY, dict(state_counts))
        send_gauges(spec.name, {f"groups_{state}": count for state, count in state_counts.items()})
        models = [model for result in results for model in result["models"]] if self.chunks[0]["is_itemized"] else None
        _check_no_failures(context, results, models)
        return models


def _check_no_failures(context: Context, results: Sequence[Reference], return_value: object) -> None:
    """If a chunk has failures, push `return_value` and fail the task without a retry."""
    failure_count = sum(result["failure_count"] for result in results)
    if not failure_count:
        return
    failures = [
        f"\n  {failure} (chunk {index})" for index, result in enumerate(results) for failure in result["failures"]
    ]
    context["ti"].xcom_push("return_value", return_value)
    with record_failure_cause(context):
        raise AirflowFailException(
            f"Groups that failed or were rejected: {failure_count:,}. They keep their published versions. To fit a "
            f"chunk again, clear the mapped task with its index.{''.join(failures[:_MAX_LISTED_FAILURES])}"
        )
