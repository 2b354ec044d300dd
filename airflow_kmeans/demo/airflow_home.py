"""An isolated Airflow home for the demo."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from airflow_kmeans.errors import KMeansError


def get_example_dags_directory() -> Path:
    """Return the directory of the example DAGs: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "example_dags" if (package / "example_dags").is_dir() else package.parent / "dags"


class AirflowHome:
    """
    The home directory and the environment variables of a local Airflow.

    :param directory: The value of `AIRFLOW_HOME`.
    :param clickhouse: The data directory of the embedded database behind the connection `clickhouse_default`.
    :param dags: The DAGs directory. By default that of the example DAGs.
    """

    def __init__(self, directory: Path, clickhouse: Path, dags: Path | None = None) -> None:
        self.directory = directory
        self.log = directory / "output.log"
        connection = {
            "conn_type": "clickhouse",
            "extra": {"client_kwargs": {"interface": "chdb", "path": str(clickhouse)}},
        }
        self.environment = {
            **{key: value for key, value in os.environ.items() if not key.startswith("AIRFLOW")},
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
            "AIRFLOW_HOME": str(directory),
            "AIRFLOW__CORE__DAGS_FOLDER": str(dags or get_example_dags_directory()),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
            # On a busy machine SQLite's default timeout of 5 s causes "database is locked" errors.
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{directory.resolve() / 'airflow.db'}?timeout=60",
            # Otherwise each task warns that the word "chdb" in the connection is too short to be masked.
            "AIRFLOW__LOGGING__MIN_LENGTH_MASKED_SECRET": "4",
            "AIRFLOW_CONN_CLICKHOUSE_DEFAULT": json.dumps(connection),
        }

    def initialize_database(self) -> None:
        """Create or upgrade Airflow's database, and store the DAGs in it with their Assets."""
        self.directory.mkdir(parents=True, exist_ok=True)
        list(self.run_command("db", "migrate"))
        list(self.run_command("dags", "reserialize"))

    def run_command(self, *arguments: str) -> Iterator[str]:
        """
        Run `airflow` with `arguments`, and yield its output lines, which are also appended to `log`.

        :raises KMeansError: If the exit code is not 0.
        """
        command = [sys.executable, "-m", "airflow", *arguments]
        with (
            self.log.open("a") as log,
            subprocess.Popen(
                command, env=self.environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            ) as process,
        ):
            for line in process.stdout or ():
                log.write(line)
                yield line
        if process.returncode:
            raise KMeansError(f"'airflow {' '.join(arguments[:2])}' failed. Its output is in {self.log}.")
