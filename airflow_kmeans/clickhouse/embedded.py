"""ClickHouse inside this process."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

import clickhouse_connect
from clickhouse_connect.driver.client import Client
from filelock import FileLock

from airflow_kmeans.clickhouse.failures import translate_errors
from airflow_kmeans.errors import KMeansError


def create_directory_lock(directory: str | Path) -> FileLock:
    """Return the lock for the embedded database in `directory`. Raise `KMeansError` if chDB is not installed."""
    if not find_spec("chdb"):
        raise KMeansError("Embedded ClickHouse is not installed. Run: pip install 'airflow-kmeans[local]'")
    path = Path(directory).resolve()
    return FileLock(path.with_name(f"{path.name}.lock"), is_singleton=True)


@contextmanager
def open_embedded_client(directory: str | Path) -> Iterator[Client]:
    """Yield a client for the database in `directory`, once no other process has it open."""
    with create_directory_lock(directory):
        with translate_errors():
            client = clickhouse_connect.get_client(interface="chdb", path=str(directory))
        with closing(client):
            yield client
