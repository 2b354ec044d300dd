"""DAGs whose tasks a test can pause and fail, through files in the directory that the run's conf names."""

import os
import time
from datetime import timedelta
from pathlib import Path

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException

from airflow_kmeans import KMeansSpec, KMeansTaskGroup
from airflow_kmeans.operators.prepare import KMeansCleanupOperator, KMeansPrepareOperator


def build_spec(context):
    return KMeansSpec(**context["dag_run"].conf["spec"])


def pause_at_breakpoint(context):
    """
    Write `<task>.pid`, wait while `<task>.pause` exists, and fail if `<task>.fail` exists.

    `<task>` is a name such as `prepare`, `still_moving-2` or `iterate-2-k3`, where 2 is the pass.
    """
    parts = [context["task"].task_id.split(".")[-1]]
    if "loop" in context:
        parts.append(str(context["loop"].index))
    if parts[0] == "iterate":
        parts.append(f"k{context['task'].position['k']}")
    path = Path(context["dag_run"].conf["directory"], "-".join(parts))
    path.with_suffix(".new").write_text(str(os.getpid()))
    path.with_suffix(".new").replace(path.with_suffix(".pid"))
    parent_pid = os.getppid()  # the task has its own process group, so it can outlive the scheduler
    while path.with_suffix(".pause").exists() and os.getppid() == parent_pid:
        time.sleep(0.2)
    if path.with_suffix(".fail").exists():
        raise AirflowFailException("Injected failure.")


shards = {"shard_conn_ids": ["clickhouse_default", "shard_1", "shard_2"]}
retry_args = {
    "retries": 20,
    "retry_delay": timedelta(seconds=2),
    "poke_interval": 0.5,
    "pre_execute": pause_at_breakpoint,
}

for dag_id, options in {"sharded": {}, "one_k_at_a_time": {"max_active_ks": 1}}.items():
    with DAG(dag_id, default_args=retry_args):
        KMeansTaskGroup(spec=build_spec, steps_per_pass=2, **shards, **options) >> EmptyOperator(task_id="downstream")

with DAG("prepare_alone", default_args={"pre_execute": pause_at_breakpoint}):
    KMeansPrepareOperator(task_id="prepare", spec=build_spec, execution_timeout=timedelta(hours=1))

with DAG("prepare_and_clean_up", default_args={"pre_execute": pause_at_breakpoint, **shards}):
    prepare = KMeansPrepareOperator(task_id="prepare", spec=build_spec)
    prepare >> KMeansCleanupOperator(task_id="clean_up", prepare_task_id="prepare").as_teardown()
