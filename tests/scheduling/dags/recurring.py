"""A recurring model with a DAG that reads it, and a DAG whose tasks a test can pause."""

import os
import time
from datetime import timedelta
from pathlib import Path

import pendulum
from airflow.providers.common.compat.sdk import DAG

from airflow_kmeans import KMeansFreshRowsSensor, KMeansSpec, KMeansTaskGroup, Window, model_asset
from airflow_kmeans.compat import RELEASE, EmptyOperator

spec = KMeansSpec(name="daily", source="events", features=["x"], k=2, window=Window(column="time", lookback="1 day"))

# The scheduler makes this one run whenever the test runs. Its window is the day on which daylight saving began.
# Airflow 2 dates a run by the start of its day, and Airflow 3 by the end.
run_date = pendulum.datetime(2024, 3, 11 if RELEASE >= (3, 0) else 10, tz="America/New_York")

with DAG("scheduled", schedule="@daily", start_date=run_date, end_date=run_date, catchup=True):
    # The scheduler counts a failed try if a poke is queued before it has seen the previous poke's process exit.
    retry_args = {"poke_interval": 15, "retries": 3, "retry_delay": timedelta(seconds=1)}
    KMeansFreshRowsSensor(task_id="fresh", spec=spec, min_rows=10, **retry_args) >> KMeansTaskGroup(spec=spec)

with DAG("reader", schedule=[model_asset("daily")], start_date=run_date):
    EmptyOperator(task_id="read")


def build_breakpoint(hook):
    """Return a callback that writes the task's pid, and waits while `<hook>-<task>.pause` exists."""

    def pause_at_breakpoint(context, result=None):
        path = Path(context["dag_run"].conf["directory"], f"{hook}-{context['ti'].task_id.split('.')[-1]}")
        path.with_suffix(".new").write_text(str(os.getpid()))
        path.with_suffix(".new").replace(path.with_suffix(".pid"))
        parent_pid = os.getppid()  # the task has its own process group, so it can outlive the scheduler
        while path.with_suffix(".pause").exists() and os.getppid() == parent_pid:
            time.sleep(0.2)

    return pause_at_breakpoint


breakpoint_args = {
    "pre_execute": build_breakpoint("before"),
    "post_execute": build_breakpoint("after"),
    "retry_delay": timedelta(seconds=1),
}

for dag_id in ("breakpoints", "paused"):
    with DAG(dag_id, schedule=None, default_args=breakpoint_args, is_paused_upon_creation=dag_id == "paused"):
        KMeansTaskGroup(spec=lambda context: KMeansSpec(**context["dag_run"].conf["spec"]), steps_per_pass=2)
