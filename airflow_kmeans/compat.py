"""
The differences between Airflow 2.11, 3.0 to 3.3, and 3.4.

Names that only moved come from Airflow's own `common.compat` provider. What reads Airflow's database is imported on
use, since the tasks of Airflow 3 have no access to it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

import airflow
from airflow.providers.common.compat.sdk import conf

if TYPE_CHECKING:
    from airflow.sdk import Asset, Context
    from sqlalchemy.orm import Session

RELEASE = tuple(map(int, airflow.__version__.split(".")[:2]))
_AIRFLOW_2 = RELEASE < (3, 0)
HAS_LOOP = RELEASE >= (3, 4)
_ARCHIVES_TRIES = RELEASE >= (3, 4)

if TYPE_CHECKING or not _AIRFLOW_2:
    from airflow.providers.standard.operators.branch import BranchMixIn as BranchMixIn
    from airflow.providers.standard.operators.empty import EmptyOperator as EmptyOperator
else:
    from airflow.operators.branch import BranchMixIn as BranchMixIn
    from airflow.operators.empty import EmptyOperator as EmptyOperator

#: Airflow can limit a tab to the DAGs with a tag, but not to those with a given operator.
DAG_TAG = "kmeans"
_TAB_ROUTE = "kmeans-report"
TERMINAL_STATES = ["success", "failed", "skipped", "upstream_failed", "removed"]
_MAX_TRIGGER_DURATION = timedelta(seconds=10)


def tag_dag(dag: Any) -> None:
    """Give a DAG the tag that shows the report's tab."""
    dag.tags = type(dag.tags)([*(tag for tag in dag.tags if tag != DAG_TAG), DAG_TAG])


def get_base_url() -> str:
    """Return this Airflow's address, if its configuration has one."""
    return conf.get("webserver" if _AIRFLOW_2 else "api", "base_url", fallback="") or ""


def count_tasks(
    context: Context, task_ids: Sequence[str], states: Sequence[str] | None = None, map_index: int | None = None
) -> int:
    """Count the run's instances of these tasks. `states` and `map_index` restrict the count if they are given."""
    if not task_ids:
        return 0
    ti: Any = context["ti"]
    if _AIRFLOW_2:
        instances = ti.get_dagrun().get_task_instances(state=states)
        return sum(instance.task_id in task_ids and map_index in (None, instance.map_index) for instance in instances)
    return int(
        ti.get_ti_count(ti.dag_id, map_index=map_index, task_ids=list(task_ids), run_ids=[ti.run_id], states=states)
    )


def is_skipped_before_start(context: Context, task_id: str) -> bool:
    """Return True if a skipped task has a duration of 0. Return False if the release's task API has no durations."""
    ti: Any = context["ti"]
    if _AIRFLOW_2:
        return bool(ti.get_dagrun().get_task_instance(task_id).duration == 0)
    if not hasattr(ti, "get_task_breadcrumbs"):
        return False
    instances = ti.get_task_breadcrumbs(ti.dag_id, ti.run_id)
    return {instance["duration"] for instance in instances if instance["task_id"] == task_id} == {0}


def register_alias(name: str) -> None:
    """Store an Asset alias in Airflow 2, whose `dags test` does not, and then fails on an event through that alias."""
    if not _AIRFLOW_2:
        return
    from airflow.utils.session import create_session

    alias_model = import_module("airflow.models.dataset").DatasetAliasModel
    with create_session() as session:
        if not session.query(alias_model).filter_by(name=name).first():
            session.add(alias_model(name=name))


def get_reschedule_count(context: Context) -> int:
    """Return how often this try of a sensor has been rescheduled."""
    if not _AIRFLOW_2:
        return context["task_reschedule_count"]
    from airflow.models.taskreschedule import TaskReschedule
    from airflow.utils.session import create_session

    with create_session() as session:
        return len(session.scalars(TaskReschedule.stmt_for_task_instance(context["ti"])).all())  # type: ignore[arg-type]


class AssetEvent(NamedTuple):
    """An event on an Asset."""

    timestamp: datetime
    extra: dict[str, Any]


def list_asset_events(asset: Asset, limit: int | None = None) -> list[AssetEvent]:
    """Return the events of `asset`, newest first, and at most `limit`."""
    events: Any
    if _AIRFLOW_2:
        from airflow.utils.session import create_session

        event_model = import_module("airflow.models.dataset").DatasetEvent
        with create_session() as session:
            query = session.query(event_model.timestamp, event_model.extra)
            query = query.filter(event_model.dataset.has(uri=asset.uri)).order_by(event_model.id.desc())
            events = query.limit(limit).all()
    else:
        from airflow.sdk.execution_time.context import InletEventsAccessors

        events = InletEventsAccessors([asset])[asset]
        events = events.ascending(False).limit(limit) if RELEASE >= (3, 2) else list(events)[::-1][:limit]
    return [AssetEvent(event.timestamp, dict(event.extra or {})) for event in events]


def get_triggering_user(context: Context) -> str | None:
    """Return the name of the user who triggered the DAG run, or None if there is none or the release does not tell."""
    run: Any = context.get("dag_run")
    if not (_AIRFLOW_2 and run and run.external_trigger and run.queued_at):
        return getattr(run, "triggering_user_name", None)
    from airflow.models.log import Log
    from airflow.utils.session import create_session

    # Airflow 2 has the user only in the audit log, whose entry precedes the run and lacks a generated run id.
    with create_session() as session:
        entries = session.query(Log.owner).filter(
            Log.dag_id == run.dag_id,
            Log.event.in_(["trigger", "ui.post_dag_run", "api.post_dag_run"]),
            Log.dttm.between(run.queued_at - _MAX_TRIGGER_DURATION, run.queued_at),
        )
        users = {entry.owner for entry in entries}
    return users.pop() if len(users) == 1 else None


def has_unfinished_tasks(context: Context, dag_id: str, run_id: str) -> bool:
    """Return True if the run `run_id` of `dag_id` exists and has a task instance that has not ended."""
    if _AIRFLOW_2:
        from airflow.models.dagrun import DagRun

        runs = DagRun.find(dag_id=dag_id, run_id=run_id)
        return any(instance.state not in TERMINAL_STATES for run in runs for instance in run.get_task_instances())
    count_instances = partial(context["ti"].get_ti_count, dag_id, run_ids=[run_id])
    return count_instances(states=TERMINAL_STATES) < count_instances()


def get_run_dag(run: Any, session: Session) -> Any:
    """Return the serialized DAG of a run, in the web server."""
    if RELEASE >= (3, 1):
        from airflow.models.dagbag import DBDagBag

        return DBDagBag().get_dag_for_run(run, session=session)
    from airflow.models.serialized_dag import SerializedDagModel

    return SerializedDagModel.get_dag(run.dag_id, session=session)


def read_xcom_values(run: Any, task_id: str, key: str, session: Session) -> Iterator[Any]:
    """Yield the XComs of a task's instances through the configured backend, in the web server."""
    from airflow.models import xcom
    from airflow.providers.common.compat.sdk import XCom

    table: Any = xcom.BaseXCom if _AIRFLOW_2 else xcom.XComModel
    filters = {"run_id": run.run_id, "dag_ids": run.dag_id, "task_ids": task_id, "key": key}
    if _AIRFLOW_2:
        rows = table.get_many(**filters, session=session).with_entities(table.value)
    else:
        xcoms = (
            table.get_many(**filters, session=session)
            if RELEASE < (3, 1)
            else session.scalars(table.get_many(**filters))
        )
        rows = (SimpleNamespace(value=table.deserialize_value(row)) for row in xcoms)
    return map(XCom.deserialize_value, rows)


def read_xcom_values_of_all_tries(run: Any, task_id: str, key: str, session: Session) -> Iterator[Any]:
    """Yield the XComs of `task_id` under `key`, including those of cleared tries, which Airflow 3.4 archives."""
    if not _ARCHIVES_TRIES:
        return read_xcom_values(run, task_id, key, session)
    return _read_archived_xcom_values(run, session, task_ids=task_id, key=key)


def read_xcom_values_of_failed_try(run: Any, instance: Any, key: str, session: Session) -> Iterator[Any]:
    """Yield the XComs under `key` of an `instance` that is up for retry. In Airflow 3.4 it is already the next try."""
    if not _ARCHIVES_TRIES:
        return read_xcom_values(run, instance.task_id, key, session)
    return _read_archived_xcom_values(
        run,
        session,
        task_ids=instance.task_id,
        key=key,
        region_id=instance.region_id,
        map_indexes=instance.region_index,
        try_number=instance.try_number - 1,
    )


def _read_archived_xcom_values(run: Any, session: Session, **filters: Any) -> Iterator[Any]:
    from airflow.models.xcom import XComModel
    from airflow.providers.common.compat.sdk import XCom

    query = XComModel.get_many(run_id=run.run_id, dag_ids=run.dag_id, **filters)
    for row in session.scalars(query.execution_options(include_all_attempts=True)).all():
        yield XCom.deserialize_value(SimpleNamespace(value=XComModel.deserialize_value(row)))


def build_report_link(dag_id: str, run_id: str) -> str:
    """Return the link to a run's report. It has no host, so the browser resolves it against the current one."""
    if _AIRFLOW_2:
        return str(import_module("flask").url_for("kmeans.report", dag_id=dag_id, run_id=run_id))
    run = f"dags/{quote(dag_id)}/runs/{quote(run_id, safe='')}"
    return f"{run}/plugin/{_TAB_ROUTE}" if RELEASE >= (3, 1) else f"kmeans/open/{run}"


#: Takes a DAG id, a run id, a model index, whether the user may read task logs, and a group's model name or "".
#: Returns the page and its status.
RenderResponse = Callable[[str, str, int, bool, str], tuple[str, int]]
_NO_CACHE_HEADERS = {"Cache-Control": "no-store"}


def build_plugin_views(title: str, render_response: RenderResponse) -> dict[str, list[Any]]:
    """Return the attributes of a plugin that serves the report to those who may read the DAG's runs."""
    if _AIRFLOW_2:
        return {"flask_blueprints": [_create_flask_blueprint(render_response)]}
    get_app = cache(_create_fastapi_app)  # on first use, since every process loads plugins and FastAPI imports slowly

    async def handle_request(scope: Any, receive: Any, send: Any) -> None:
        await get_app(render_response)(scope, receive, send)

    tab = {
        "name": title,
        "href": "kmeans/dags/{DAG_ID}/runs/{RUN_ID}",
        "destination": "dag_run",
        "url_route": _TAB_ROUTE,
        "applies_to": {"dag.tags.name": [DAG_TAG]},
    }
    return {"fastapi_apps": [{"name": title, "app": handle_request, "url_prefix": "/kmeans"}], "external_views": [tab]}


def _create_flask_blueprint(render_response: RenderResponse) -> Any:
    flask = import_module("flask")

    def serve_report(**run: str) -> Any:
        auth = import_module("airflow.www.auth")

        def render_page(dag_id: str, run_id: str) -> Any:
            may_read_logs = auth.get_auth_manager().is_authorized_dag(
                method="GET", access_entity=auth.DagAccessEntity.TASK_LOGS, details=auth.DagDetails(id=dag_id)
            )
            query = flask.request.args
            page = render_response(dag_id, run_id, query.get("model", 0, int), may_read_logs, query.get("group", ""))
            return *page, _NO_CACHE_HEADERS

        return auth.has_access_dag("GET", auth.DagAccessEntity.RUN)(render_page)(**run)

    blueprint = flask.Blueprint("kmeans", __name__, url_prefix="/kmeans")
    blueprint.add_url_rule("/dags/<dag_id>/runs/<path:run_id>", "report", serve_report)
    return blueprint


# Airflow 3.0 keeps the sign-in token in the browser's storage and not in a cookie, so a plain link cannot send it.
_TOKEN_FORWARDING_PAGE = """<!doctype html><script>
fetch(location.href.replace("/kmeans/open/", "/kmeans/"), {headers: {Authorization: `Bearer ${localStorage.token}`}})
  .then(reply => reply.text().then(page => { if (!reply.headers.get("Content-Type").startsWith("text/html"))
    page = "Sign in to Airflow as a user who may read this DAG."; document.write(page); document.close(); }));
</script>"""


def _create_fastapi_app(render_response: RenderResponse) -> Any:
    from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
    from airflow.api_fastapi.core_api.security import get_user, requires_access_dag
    from anyio import CapacityLimiter, to_thread
    from fastapi import Depends, FastAPI, HTTPException, Request
    from fastapi.responses import HTMLResponse

    app = FastAPI(openapi_url=None)
    # A request can block on the lock of embedded ClickHouse, and must not exhaust the threads that serve tasks.
    thread_limiter = CapacityLimiter(2)
    may_read = Depends(requires_access_dag("GET", DagAccessEntity.RUN))

    def check_log_access(request: Request, user: Any = Depends(get_user)) -> bool:  # noqa: B008
        try:
            requires_access_dag("GET", DagAccessEntity.TASK_LOGS)(request, user)
        except HTTPException:
            return False
        return True

    check_log_access.__annotations__["request"] = Request  # FastAPI cannot resolve the name of a local import

    @app.get("/dags/{dag_id}/runs/{run_id:path}", dependencies=[may_read])
    async def serve_report(
        dag_id: str, run_id: str, model: int = 0, group: str = "", may_read_logs: bool = Depends(check_log_access)
    ) -> Any:
        page = await to_thread.run_sync(
            render_response, dag_id, run_id, model, may_read_logs, group, limiter=thread_limiter
        )
        return HTMLResponse(*page, _NO_CACHE_HEADERS)

    if RELEASE < (3, 1):
        app.add_route("/open/{run:path}", lambda _: HTMLResponse(_TOKEN_FORWARDING_PAGE))
    return app
