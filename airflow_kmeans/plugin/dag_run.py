"""Reads the models and errors of a DAG run. Connection ids come from the DAG's tasks, never from a request."""

from dataclasses import dataclass, field
from typing import Any

from airflow.models.dagrun import DagRun
from airflow.utils.session import create_session
from airflow.utils.state import State
from sqlalchemy import select

from airflow_kmeans import compat
from airflow_kmeans.operators.base import CAUSE_KEY
from airflow_kmeans.operators.family_events import FAMILY_KEY


@dataclass(frozen=True, order=True)
class StoredModel:
    """A model that a run stored, and the id of its ClickHouse connection. A family's `run_id` is its run group."""

    name: str
    run_id: str
    database: str
    conn_id: str
    is_family: bool = False


@dataclass
class Outcome:
    """
    The state of a DAG run, for its report.

    :param failures: For each task that failed, the causes that its instances gave.
    :param retries: For each task that waits for a retry, the causes that its last tries gave.
    :param skips: Why tasks skipped themselves.
    :param finished_count: The number of task instances that have finished.
    :param running: The run has not finished, so it may store more models.
    """

    models: list[StoredModel] = field(default_factory=list)
    failures: dict[str, list[str]] = field(default_factory=dict)
    retries: dict[str, list[str]] = field(default_factory=dict)
    skips: list[str] = field(default_factory=list)
    finished_count: int = 0
    running: bool = False


def read_outcome(dag_id: str, run_id: str) -> Outcome:
    """Read a DAG run's outcome from its task instances and their XComs."""
    with create_session() as session:
        run = session.scalar(select(DagRun).where(DagRun.dag_id == dag_id, DagRun.run_id == run_id))
        dag = run and compat.get_run_dag(run, session)
        if not run or not dag:
            return Outcome()
        connection_ids = _get_connection_ids(dag)
        if not connection_ids:
            return Outcome()
        versions = []
        for task_id, conn_id in connection_ids.items():
            for value in compat.read_xcom_values_of_all_tries(run, task_id, "return_value", session):
                match value:
                    case {
                        "name": str(name),
                        "version": int(version),
                        "run_id": str(model_run_id),
                        "database": str(database),
                    }:
                        versions.append((version, StoredModel(name, model_run_id, database, conn_id)))
            for value in compat.read_xcom_values_of_all_tries(run, task_id, FAMILY_KEY, session):
                match value:
                    case {"name": str(name), "run_group": str(run_group), "database": str(database)}:
                        versions.append((0, StoredModel(name, run_group, database, conn_id, is_family=True)))
        # A run that was cleared and fitted again has several versions of a name. The latest one replaces the others.
        models = {(model.name, model.database, model.conn_id, model.is_family): model for _, model in sorted(versions)}
        instances = run.get_task_instances(session=session)

        def read_causes(state: str) -> dict[str, list[str]]:
            task_ids = sorted({instance.task_id for instance in instances if instance.state == state})
            return {
                task_id: list(map(str, compat.read_xcom_values(run, task_id, CAUSE_KEY, session)))
                for task_id in task_ids
            }

        retries: dict[str, list[str]] = {}
        for instance in sorted(instances, key=lambda instance: instance.task_id):
            if instance.state == "up_for_retry":
                causes = compat.read_xcom_values_of_failed_try(run, instance, CAUSE_KEY, session)
                retries.setdefault(instance.task_id, []).extend(map(str, causes))
        return Outcome(
            models=sorted(models.values()),
            failures=read_causes("failed"),
            retries=retries,
            skips=[cause for causes in read_causes("skipped").values() for cause in causes],
            finished_count=sum(instance.state in State.finished for instance in instances),
            running=run.state not in State.finished_dr_states,
        )


def _get_connection_ids(dag: Any) -> dict[str, str]:
    """Return the `clickhouse_conn_id` of each task in the serialized `dag` that has one, by task id."""
    connection_ids = {}
    for task in dag.tasks:
        partial_kwargs = getattr(task, "partial_kwargs", {})
        conn_id = partial_kwargs.get("clickhouse_conn_id") or getattr(task, "clickhouse_conn_id", None)
        if conn_id and isinstance(conn_id, str):
            connection_ids[task.task_id] = conn_id
    return connection_ids
