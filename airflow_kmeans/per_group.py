"""The task group that fits a model family."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import XComArg

from airflow_kmeans.operators.base import check_positive
from airflow_kmeans.operators.events import ANY_MODEL
from airflow_kmeans.operators.groups import (
    CHUNK_LABEL,
    STATE_COUNTS_KEY,
    KMeansFinishGroupsOperator,
    KMeansFitChunkOperator,
    KMeansListGroupsOperator,
)
from airflow_kmeans.task_group import BaseKMeansTaskGroup

if TYPE_CHECKING:
    from airflow_kmeans.operators.base import SpecArgument


class KMeansPerGroupTaskGroup(BaseKMeansTaskGroup):
    """
    Fit a model family: one model for each group. A mapped task fits each chunk of groups, and a retry repeats only it.

    The attribute `models` is the XCom of each stored version's group `value`, reference and scores. It is None above
    1,000 groups. The attribute `state_counts` is the XCom of the number of groups in each state.

    :param group_id: The task group's id.
    :param spec: A `KMeansSpec`, or a function from a task's context to one. Its query and filter are templated.
    :param by: The column whose values are the groups, or a list of columns. Templated.
    :param clickhouse_conn_id: The id of a connection of the official ClickHouse provider.
    :param shard_conn_ids: For a Distributed source, the id of a connection to each shard.
    :param max_active_groups: The maximum number of concurrent fit tasks in one run.
    :param report_count: The number of largest groups whose reports are measured. The others' show the model alone.
    :param kwargs: The arguments of `TaskGroup`.
    :raises KMeansError: If `max_active_groups` is below 1.
    """

    def __init__(
        self,
        group_id: str = "kmeans",
        *,
        spec: SpecArgument,
        by: str | Sequence[str],
        clickhouse_conn_id: str = "clickhouse_default",
        shard_conn_ids: Sequence[str] = (),
        max_active_groups: int = 4,
        report_count: int = 20,
        **kwargs: Any,
    ) -> None:
        super().__init__(group_id, clickhouse_conn_id, shard_conn_ids, **kwargs)
        check_positive(max_active_groups=max_active_groups)

        with self:
            task_args = {"spec": spec, **self._connection_args}
            chunks = KMeansListGroupsOperator(task_id="list_groups", by=by, report_count=report_count, **task_args)
            fit = KMeansFitChunkOperator.partial(
                task_id="fit", map_index_template=CHUNK_LABEL, max_active_tis_per_dagrun=max_active_groups, **task_args
            ).expand(chunk=chunks.output)
            done = KMeansFinishGroupsOperator(
                task_id="done", chunks=chunks.output, results=fit.output, outlets=[ANY_MODEL], **task_args
            )
            self.models = done.output
            self.state_counts = XComArg(done, STATE_COUNTS_KEY)
            self._add_teardowns(chunks, done)
