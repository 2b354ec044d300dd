"""One model for each store. The first try of the second chunk is killed after its fit."""

import os
import signal
from datetime import timedelta

from airflow.providers.common.compat.sdk import DAG

from airflow_kmeans import KMeansPerGroupTaskGroup, KMeansSpec


def kill_second_chunk(context, result=None):
    if (context["ti"].map_index, context["ti"].try_number) == (1, 1):
        os.kill(os.getpid(), signal.SIGKILL)


with DAG("stores", schedule=None, default_args={"retry_delay": timedelta(0), "post_execute": kill_second_chunk}):
    KMeansPerGroupTaskGroup(spec=lambda context: KMeansSpec(**context["dag_run"].conf), by="store", report_count=1)
