"""DAGs that a test marks as failed or clears. Their tasks pause at the breakpoints that the run's conf enables."""

import os
import time
from datetime import timedelta
from pathlib import Path

from airflow.providers.common.compat.sdk import DAG

from airflow_kmeans import KMeansPerGroupTaskGroup, KMeansPredictOperator, KMeansSpec
from airflow_kmeans.compat import EmptyOperator


def pause_at_breakpoint(context):
    """Create `<task>.reached` in the conf's directory, and wait while `<task>.pause` exists there."""
    path = Path(context["dag_run"].conf["directory"], context["ti"].task_id.split(".")[-1])
    path.with_suffix(".reached").touch()
    parent_pid = os.getppid()  # the task has its own process group, so it can outlive the scheduler
    while path.with_suffix(".pause").exists() and os.getppid() == parent_pid:
        time.sleep(0.1)


def create_group():
    return KMeansPerGroupTaskGroup(spec=lambda context: KMeansSpec(**context["dag_run"].conf["spec"]), by="region")


def create_predict(**arguments):
    return KMeansPredictOperator(task_id="predict", name="{{ dag_run.conf.spec.name }}:region=north", **arguments)


default_args = {"pre_execute": pause_at_breakpoint, "retry_delay": timedelta(seconds=1)}

with DAG("groups", schedule=None, default_args=default_args):
    create_group()

with DAG("followed", schedule=None, default_args=default_args):
    create_group() >> create_predict(trigger_rule="none_failed") >> EmptyOperator(task_id="last")

with DAG("followed_by_queued_task", schedule=None, default_args=default_args):
    create_group() >> create_predict(pool="single_slot") >> EmptyOperator(task_id="last")

with DAG("followed_by_teardown", schedule=None, default_args=default_args):
    create_group() >> create_predict() >> EmptyOperator(task_id="last") >> EmptyOperator(task_id="end").as_teardown()
