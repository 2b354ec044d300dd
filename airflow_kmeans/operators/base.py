"""The base operator: connections, template rendering, and the classification of errors as permanent or transient."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import AirflowFailException, AirflowSkipException, BaseOperator
from jinja2 import StrictUndefined, TemplateError
from jinja2.sandbox import SandboxedEnvironment

from airflow_kmeans import compat
from airflow_kmeans.errors import KMeansError, UnavailableError
from airflow_kmeans.operators.stops import check_not_stopped

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_kmeans.clickhouse.connection import Connection
    from airflow_kmeans.operators.lineage import Lineage
    from airflow_kmeans.pipeline.state import Fit
    from airflow_kmeans.registry.store import Store
    from airflow_kmeans.spec import KMeansSpec

    SpecArgument = KMeansSpec | Callable[[Context], KMeansSpec]

#: The XCom value that tasks exchange: strict JSON with a `database` and a `run_id`.
Reference = Mapping[str, Any]
#: A task's output, which Airflow replaces with its references before the next task runs.
Output = Any

#: The XCom key of the reason why a task failed or skipped itself.
CAUSE_KEY = "cause"
#: The XCom key that a task sets when it skips itself. `CAUSE_KEY` is also set before a retry.
SELF_SKIPPED_KEY = "skipped_itself"
# Jinja propagates errors from an expression's operators and functions. Other errors may be transient, and are retried.
_TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, ArithmeticError, LookupError, AttributeError)
_UNTRUSTED_CONTEXT_KEYS = (
    *("ds", "ds_nodash", "ts", "ts_nodash", "ts_nodash_with_tz"),
    *("logical_date", "data_interval_start", "data_interval_end", "run_id"),
)


class KMeansOperator(BaseOperator):
    """
    The base class of the tasks that query ClickHouse.

    :param clickhouse_conn_id: The id of a connection of the official ClickHouse provider.
    :param shard_conn_ids: For a Distributed source, the id of a connection to each shard.
    :param kwargs: The arguments of `BaseOperator`.
    """

    ui_color = "#fdf3c4"
    #: The task ends a task group, and fails for a rejection although no upstream task has failed.
    is_result_task = False

    def __init__(
        self, *, clickhouse_conn_id: str = "clickhouse_default", shard_conn_ids: Sequence[str] = (), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.clickhouse_conn_id = clickhouse_conn_id
        self.shard_conn_ids = shard_conn_ids
        self._connection: Connection | None = None
        self._lineage: Lineage | None = None

    @contextmanager
    def open_connection(self, context: Context, **tags: object) -> Iterator[Connection]:
        """Yield a connection that adds `tags` to its queries, after canceling the queries of earlier tries."""
        from airflow_kmeans.hooks.kmeans import connect

        tags = {"dag": self.dag_id, "run": context["run_id"], "task": self.task_id, **tags}
        with (
            record_failure_cause(context),
            connect(
                self.clickhouse_conn_id, self.shard_conn_ids, owner=self.get_owner_key(context), tags=tags
            ) as connection,
        ):
            self._connection = connection
            try:
                check_not_stopped(context)  # `on_kill` had nothing to interrupt while the connection was opening
                connection.cancel()
                yield connection
            finally:
                self._connection = None

    @contextmanager
    def open_store(self, context: Context, database: str | None, **tags: object) -> Iterator[Store]:
        """Yield the store in `database`, or in the connection's database if that is None."""
        from airflow_kmeans.registry.store import Store

        with self.open_connection(context, **tags) as connection:
            yield Store(connection, database)

    @contextmanager
    def resume_fit(self, context: Context, reference: Reference, k: int | None = None) -> Iterator[Fit]:
        """Yield the run that `reference` names, and send its heartbeats. The queries are tagged with `k`."""
        from airflow_kmeans.pipeline.checkpoints import load_plan, restore_fit
        from airflow_kmeans.registry.runs import keep_alive

        run_id = reference["run_id"]
        with self.open_store(context, reference["database"], kmeans_run=run_id, k=k) as store:
            plan = load_plan(store, run_id)
            with keep_alive(store, run_id):
                yield restore_fit(store, plan)

    def check_reachable(self, context: Context, reference: Reference) -> None:
        """Raise `UnavailableError` unless every shard of the source of the run in `reference` responds."""
        from airflow_kmeans.pipeline.checkpoints import load_plan

        with self.open_store(context, reference["database"], kmeans_run=reference["run_id"]) as store:
            load_plan(store, reference["run_id"]).origin.check_reachable(store.db)

    def get_owner_key(self, context: Context) -> str:
        """Return a key that is equal for all tries of this task instance and differs between Airflow deployments."""
        from airflow_kmeans.clickhouse.sql import compute_digest

        ti = context["ti"]
        loop = context.get("loop")
        return compute_digest(
            compat.get_base_url(), ti.dag_id, ti.run_id, ti.task_id, ti.map_index, loop and loop.index
        )

    def resolve_spec(self, spec: SpecArgument, context: Context) -> KMeansSpec:
        """Return `spec`, or its result if it is a function, with its templates rendered in `context`."""

        def render_in_sandbox(template: str) -> str:
            with _translate_template_errors(template, context):
                return render_untrusted_template(template, context)

        with record_failure_cause(context):
            if callable(spec):
                return spec(context).render_templates(render_in_sandbox)
            return spec.render_templates(lambda text: self.render_template(text, context))

    def render_template(self, content: Any, context: Context, *args: Any, **kwargs: Any) -> Any:
        """Render `content`. A string stays a string even if `render_template_as_native_obj` would parse it."""
        if not isinstance(content, str):
            return super().render_template(content, context, *args, **kwargs)
        with _translate_template_errors(content, context):
            rendered = super().render_template(content, context, *args, **kwargs)
            if "{{" in content and isinstance(rendered, dict | list | None):
                return rendered
            return super().render_template(f"={content}", context, *args, **kwargs)[1:]  # `=` starts no Python literal

    def get_openlineage_facets_on_complete(self, _: object) -> Any:
        """Return the tables that the task read and wrote. Airflow's OpenLineage provider calls it."""
        from airflow.providers.openlineage.extractors import OperatorLineage

        return OperatorLineage(**self._lineage.build_datasets() if self._lineage else {})

    def on_kill(self) -> None:
        """Interrupt the task's running query."""
        if self._connection:
            self._connection.interrupt()


@contextmanager
def record_failure_cause(context: Context) -> Iterator[None]:
    """Push an error's message to XCom for the report. Raise a permanent error as `AirflowFailException`."""
    try:
        yield
    except (KMeansError, AirflowFailException, AirflowSkipException) as error:
        context["ti"].xcom_push(CAUSE_KEY, str(error) or "The error has no message.")
        if isinstance(error, AirflowSkipException):
            context["ti"].xcom_push(SELF_SKIPPED_KEY, True)
        if isinstance(error, KMeansError) and not isinstance(error, UnavailableError):
            raise AirflowFailException(str(error)) from None
        raise


@contextmanager
def _translate_template_errors(template: str, context: Context) -> Iterator[None]:
    """Fail the task without a retry if `template` cannot be rendered, and record the template as the cause."""
    try:
        yield
    except _TEMPLATE_ERRORS as error:
        with record_failure_cause(context):
            raise KMeansError(f"The template {template!r} cannot be rendered: {error}.") from None


def render_untrusted_template(template: str, context: Any) -> str:
    """Render `template`, which may come from a trigger form, without access to connections or variables."""
    values = {name: context[name] for name in _UNTRUSTED_CONTEXT_KEYS if name in context}
    macros = {name: getattr(context["macros"], name) for name in ("ds_add", "ds_format")}
    return (
        SandboxedEnvironment(undefined=StrictUndefined)
        .from_string(template)
        .render(
            values,
            params=dict(context["params"]),
            dag_run={**values, "conf": context["dag_run"].conf},
            macros={**macros, "datetime": datetime, "timedelta": timedelta},
        )
    )


def parse_version(version: object) -> int:
    """Return the rendered argument `version` as a number. Raise `KMeansError` if it is none."""
    if not str(version).isdecimal():
        raise KMeansError(f"version={version!r} is not a version number.")
    return int(str(version))


def check_positive(**counts: int | None) -> None:
    """Raise `KMeansError` if one of `counts` is below 1. None is accepted."""
    for name, count in counts.items():
        if count is not None and count < 1:
            raise KMeansError(f"{name} must be 1 or more, not {count}.")
