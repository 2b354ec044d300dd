"""The Airflow DAGs of the example in which a person approves a version."""

from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "dags" / "kmeans_approval.py"

exec(compile(EXAMPLE.read_text(), __file__, "exec"))  # as this file, since a DAG's file must be in the DAGs directory
