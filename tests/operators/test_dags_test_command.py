"""The command `airflow dags test`, in an Airflow whose database has never seen the DAG."""

import subprocess
import sys

import pytest

from airflow_kmeans.demo.airflow_home import AirflowHome

DAG_FILE = """
from airflow.providers.common.compat.sdk import DAG
from airflow_kmeans import KMeansPerGroupTaskGroup, KMeansSpec, Query

source = Query(sql="SELECT 'north' AS region, toFloat64(number) AS x FROM numbers(10)")
with DAG("unserialized", schedule=None, default_args={"retries": 0}):
    KMeansPerGroupTaskGroup(spec=KMeansSpec(name="sales", source=source, features=["x"], k=1), by="region")
"""


@pytest.mark.scheduler
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_dag_that_was_never_serialized_publishes_through_the_alias(tmp_path):
    dags_directory = tmp_path / "dags"
    dags_directory.mkdir()
    home = AirflowHome(tmp_path / "airflow", tmp_path / "clickhouse", dags_directory)
    home.initialize_database()
    (dags_directory / "unserialized.py").write_text(DAG_FILE)
    command = [sys.executable, "-m", "airflow", "dags", "test", "unserialized"]
    result = subprocess.run(command, env=home.environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
