"""The tasks that select K, and store, label and publish that version."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import AirflowFailException, AirflowSkipException

from airflow_kmeans.compat import BranchMixIn
from airflow_kmeans.operators.base import KMeansOperator, Output, Reference, record_failure_cause
from airflow_kmeans.operators.events import emit_task_events, send_metrics, summarize_model, summarize_outcome
from airflow_kmeans.operators.lineage import Lineage
from airflow_kmeans.operators.link import ReportedOperator
from airflow_kmeans.operators.stops import check_not_stopped

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_kmeans.model.model import Model
    from airflow_kmeans.pipeline.state import StoredFit
    from airflow_kmeans.registry.store import Store


class KMeansChooseOperator(ReportedOperator):
    """
    Choose K, and store that model as a new version.

    :param positions: The position of every K, with its SSE. Templated.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: The version's reference and scores.
    """

    template_fields: Sequence[str] = ("positions", *ReportedOperator.template_fields)

    def __init__(self, *, positions: Output, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.positions = positions

    def execute(self, context: Context) -> Reference:
        from airflow_kmeans.pipeline.batch import run_stage
        from airflow_kmeans.pipeline.checkpoints import finish_run, restore_training
        from airflow_kmeans.pipeline.identify import identify
        from airflow_kmeans.pipeline.select import select
        from airflow_kmeans.registry.steps import Position

        positions = [Position(**reference) for reference in self.positions]
        with self.resume_fit(context, positions[0].model_dump()) as fit:
            model = run_stage(identify, run_stage(select, restore_training(fit, positions))).model
            if model.run_id != fit.plan.run_id:  # an earlier attempt's version: the later tasks resume that attempt
                finish_run(fit)
            return summarize_model(model) | {"has_labels": bool(model.spec.id_column)}


class KMeansModelOperator(KMeansOperator):
    """
    The base class of the tasks that process a stored version.

    :param model: The version's reference, from `KMeansChooseOperator`. Templated.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    """

    template_fields: Sequence[str] = ("model",)

    def __init__(self, *, model: Output, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.model = model

    @contextmanager
    def resume_version(self, context: Context) -> Iterator[StoredFit]:
        """Yield the run and its latest version."""
        from airflow_kmeans.pipeline.state import StoredFit

        with self.resume_fit(context, self.model, k=self.model.get("k")) as fit:
            yield StoredFit(fit, self.load_version(fit.store))

    def load_version(self, store: Store) -> Model:
        """Return the run's latest version, which is newer than `model` if a concurrent run changed its ids."""
        from airflow_kmeans.registry.versions import list_run_versions, load_model

        name = self.model["name"]
        version = max([self.model["version"], *list_run_versions(store, name, self.model["run_id"])])
        return load_model(store, name, version)

    def report_kept_back(self, context: Context, model: Model) -> None:
        """Send the metrics of `model`, and fail for a rejection unless a downstream `KMeansResultOperator` will."""
        send_metrics(model)
        if not any(isinstance(task, KMeansResultOperator) for task in self.get_flat_relatives(upstream=False)):
            check_not_rejected(context, model)


class KMeansLabelOperator(KMeansModelOperator):
    """
    Write each row's cluster and distance, if the spec has an `id_column`.

    :param model: The version's reference, from `KMeansChooseOperator`. Templated.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    """

    def execute(self, context: Context) -> None:
        if not self.model.get("has_labels", True):  # before the imports, which take longer than Airflow's own overhead
            return

        from airflow_kmeans.pipeline.batch import run_stage
        from airflow_kmeans.pipeline.label import label

        with self.resume_version(context) as stored:
            run_stage(label, stored)


class KMeansDecideOperator(KMeansModelOperator, BranchMixIn):
    """
    Branch on whether the version should be published. This task publishes nothing.

    Without a downstream `KMeansResultOperator`, it fails for a rejection.

    :param model: The version's reference, from `KMeansChooseOperator`. Templated.
    :param publish_task_id: The full id of the task to follow if the version should be published.
    :param keep_task_id: The full id of the task to follow otherwise.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    """

    inherits_from_skipmixin = True

    def __init__(self, *, publish_task_id: str, keep_task_id: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.publish_task_id = publish_task_id
        self.keep_task_id = keep_task_id

    def execute(self, context: Context) -> Any:
        from airflow_kmeans.pipeline.batch import run_stage
        from airflow_kmeans.pipeline.fit import retry_if_overtaken
        from airflow_kmeans.pipeline.publish import decide

        with self.resume_version(context) as stored:
            model = run_stage(partial(retry_if_overtaken, decide), stored).model
        if model.kept_back:
            self.report_kept_back(context, model)
        return self.do_branch(context, self.keep_task_id if model.kept_back else self.publish_task_id)


class KMeansPublishOperator(KMeansModelOperator):
    """
    Write any missing labels, publish the version, and emit an event on each of the task's `outlets`.

    The task is skipped if the version is kept back, for example because a concurrent run has published a newer one. A
    version that was published and then replaced is not published again. Without a downstream `KMeansResultOperator`,
    this task fails for a rejection.

    :param model: The version's reference, from `KMeansChooseOperator`. Templated.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: The version's reference and scores.
    """

    def execute(self, context: Context) -> Reference:
        from airflow_kmeans.pipeline.batch import run_stage
        from airflow_kmeans.pipeline.fit import retry_if_overtaken
        from airflow_kmeans.pipeline.label import label
        from airflow_kmeans.pipeline.publish import publish

        with self.resume_version(context) as stored:
            run_stage(label, stored)
            fit = stored.fit
            publish_unless_stopped = partial(publish, check_not_stopped=lambda: check_not_stopped(context))
            model = run_stage(partial(retry_if_overtaken, publish_unless_stopped), stored).model
            if model.version != self.model["version"]:  # a report may have been measured with the earlier ids
                from airflow_kmeans.report.stored import measure_and_store_report

                measure_and_store_report(fit.store, model, fit.source)
            self._lineage = Lineage.from_fit(fit.store, model)
            emit_task_events(self, context, fit.store, model.name)
        if model.kept_back:
            self.report_kept_back(context, model)
            raise AirflowSkipException(f"Version {model.version} is kept back. {model.kept_back}")
        send_metrics(model)
        return summarize_model(model)


class KMeansResultOperator(KMeansModelOperator, ReportedOperator):
    """
    Return what became of the version, and fail if it was rejected. Put it after the report and the publish task.

    :param model: The version's reference, from `KMeansChooseOperator`. Templated.
    :param kwargs: `clickhouse_conn_id`, `shard_conn_ids` and the arguments of `BaseOperator`.
    :return: The version's reference and scores, `published`, `kept_back`, `is_rejected` and `clusters_kept`. The XCom
        is also pushed if the task fails for a rejection.
    """

    template_fields: Sequence[str] = (*KMeansModelOperator.template_fields, *ReportedOperator.template_fields)
    is_result_task = True

    def execute(self, context: Context) -> Reference:
        with self.open_store(context, self.model["database"]) as store:
            model = self.load_version(store)
        outcome = summarize_outcome(model)
        check_not_rejected(context, model, outcome)
        return outcome


def check_not_rejected(context: Context, model: Model, return_value: Reference | None = None) -> None:
    """If `model` is rejected under `on_rejection="fail"`, push `return_value` and fail the task without a retry."""
    if not model.is_rejected or model.spec.refresh.on_rejection == "warn":
        return
    if return_value:
        context["ti"].xcom_push("return_value", return_value)
    with record_failure_cause(context):
        raise AirflowFailException(f"Version {model.version} of {model.name!r} was rejected. {model.kept_back}")
