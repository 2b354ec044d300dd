"""A DAG whose progress a test controls through files in the conf's `directory`."""

import time
from datetime import timedelta
from pathlib import Path

from airflow.providers.common.compat.sdk import DAG

from airflow_kmeans import KMeansFreshRowsSensor, KMeansSpec, KMeansTaskGroup
from airflow_kmeans.errors import UnavailableError
from airflow_kmeans.spec import Query

SOURCE = "SELECT concat('customer-', toString(700 + number)) AS id, number % 2 AS x FROM numbers(20)"


def build_spec(context):
    directory = Path(context["dag_run"].conf["directory"])
    if (directory / "outage").exists():
        raise UnavailableError("ClickHouse is restarting.")
    source = Query(sql=f"{SOURCE} UNION ALL {SOURCE}" if (directory / "duplicates").exists() else SOURCE)
    return KMeansSpec(name=directory.name, source=source, features=["x"], k=2, id_column="id")


def wait_until_unblocked(context):
    while Path(context["dag_run"].conf["directory"], context["ti"].task_id).exists():
        time.sleep(0.2)


default_args = {"pre_execute": wait_until_unblocked, "retries": 1, "retry_delay": timedelta(hours=1)}

with DAG("open_tab", schedule=None, default_args=default_args):
    KMeansFreshRowsSensor(task_id="fresh_rows", spec=build_spec, timeout=0) >> KMeansTaskGroup(spec=build_spec)
