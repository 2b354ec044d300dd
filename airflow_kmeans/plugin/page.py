"""A DAG run's report, from the data stored in ClickHouse. It never reads a source, and writes nothing."""

from dataclasses import replace

from airflow_kmeans.clickhouse.sql import compute_digest
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.hooks.kmeans import connect
from airflow_kmeans.plugin.dag_run import Outcome, read_outcome
from airflow_kmeans.plugin.family_page import render_family_list, render_group_page
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import list_run_versions, load_model
from airflow_kmeans.report.page import render_stored_page
from airflow_kmeans.report.templating import Link, Problem, Progress, render_notice

_MAX_CAUSES = 5
#: The model index that requests only a digest of the run's state, which costs no ClickHouse query.
_DIGEST_INDEX = -1


def render_response(
    dag_id: str, run_id: str, model_index: int, may_read_logs: bool = True, group: str = ""
) -> tuple[str, int]:
    """
    Return the report page of the run `run_id` of `dag_id`, and its HTTP status.

    :param model_index: The zero-based index of one of the run's models.
    :param may_read_logs: The user may read task logs. Otherwise the causes of task errors are omitted, since they can
        quote a source row, as the error for a duplicate id does.
    :param group: If that model is a family, the model name of one of its groups. Without it, the groups are listed.
    """
    run = read_outcome(dag_id, run_id)
    if not may_read_logs:
        run = replace(run, failures={task: [] for task in run.failures}, retries={task: [] for task in run.retries})
    state_digest = compute_digest(repr(run))
    if model_index == _DIGEST_INDEX:
        return state_digest, 200
    problems = _list_problems(run)
    if not run.models and run.failures:
        return render_notice("The run failed before it made a model", problems=problems, waiting=run.running), 200
    if not run.models and run.running:
        text = "It will appear once K has been chosen."
        return render_notice("The report is not ready yet", text, problems=problems, waiting=True), 202
    if not 0 <= model_index < len(run.models):
        text = " ".join(["This run has made no such k-means model.", *run.skips])
        return render_notice("There is no report", text, waiting=run.running), 404
    selected = run.models[model_index]
    links = [Link(stored.name, f"?model={index}", index == model_index) for index, stored in enumerate(run.models)]
    progress = Progress(f"?model={_DIGEST_INDEX}", state_digest) if run.running else None
    page = None
    try:
        with connect(selected.conn_id) as connection:
            store = Store(connection, selected.database)
            if selected.is_family and group:
                page = render_group_page(store, selected, group, links)
            elif selected.is_family:
                page = render_family_list(
                    store, selected, may_read_logs=may_read_logs, links=links, problems=problems, progress=progress
                )
            elif versions := list_run_versions(store, selected.name, selected.run_id):
                model = load_model(store, selected.name, max(versions))
                page = render_stored_page(store, model, links=links, problems=problems, progress=progress)
    except KMeansError as error:
        advice = (
            f"Airflow's web server reads the report itself, so it needs the connection {selected.conn_id!r} and a "
            "route to ClickHouse, as the workers do. The command 'airflow-kmeans report' writes it to a file."
        )
        read_problem = Problem(f"The model {selected.name} cannot be read", str(error), advice)
        return render_notice("The report cannot be read", problems=[read_problem, *problems], waiting=run.running), 503
    if page:
        return page, 200
    text = f"This run's version of {selected.name} has been pruned."
    if selected.is_family:
        text = f"The family {selected.name} has no such model, or it has been pruned or deleted."
    return render_notice("There is no report", text, problems=problems, waiting=run.running), 404


def _list_problems(run: Outcome) -> list[Problem]:
    failures = [
        Problem(
            f"The task {task_id} failed",
            _join_causes(causes) or "It was stopped, or its log has the cause.",
            "Fix the cause, and then clear the task or trigger the DAG again.",
        )
        for task_id, causes in run.failures.items()
    ]
    retries = [
        Problem(f"The task {task_id} failed and will be retried", _join_causes(causes) or "Its log has the cause.")
        for task_id, causes in run.retries.items()
    ]
    return [*failures, *retries]


def _join_causes(causes: list[str]) -> str:
    return " ".join(list(dict.fromkeys(causes))[:_MAX_CAUSES])
