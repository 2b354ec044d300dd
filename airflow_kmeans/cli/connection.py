"""The connection options that all commands share."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from airflow_kmeans.cli.options import build_option

if TYPE_CHECKING:
    from clickhouse_connect.driver.client import Client

    from airflow_kmeans.registry.registry import Registry
    from airflow_kmeans.registry.store import Store

_URL_HELP = "A server, as clickhouse://user:password@host:8123/database or https://..."
Home = Annotated[
    Path, build_option("DIRECTORY", "Where embedded ClickHouse keeps its data.", envvar="AIRFLOW_KMEANS_HOME")
]
DEFAULT_HOME = Path("~/.airflow-kmeans")


def get_embedded_directory(home: Path) -> Path:
    """Return the data directory of embedded ClickHouse under `home`."""
    return home.expanduser().resolve() / "clickhouse"


@dataclass(frozen=True)
class ConnectionOptions:
    """The options that select the ClickHouse server and the database."""

    url: Annotated[str | None, build_option("URL", _URL_HELP, "--url", envvar="CLICKHOUSE_URL")] = None
    shard_url: Annotated[list[str] | None, build_option("URL", "For a Distributed table: once for each shard.")] = None
    home: Home = DEFAULT_HOME
    database: Annotated[
        str | None, build_option("NAME", "The database of the models. By default the connection's.")
    ] = None

    @contextmanager
    def open_store(self) -> Iterator["Store"]:
        """Yield the model store, and close its clients on exit."""
        from airflow_kmeans.clickhouse.connection import Connection
        from airflow_kmeans.registry.store import Store

        with self._open_clients() as (client, *shards):
            yield Store(Connection(client, shards=shards), self.database)

    @contextmanager
    def open_registry(self) -> Iterator["Registry"]:
        """Yield a `Registry`, and close its clients on exit."""
        from airflow_kmeans.registry.registry import Registry

        with self._open_clients() as (client, *shards):
            yield Registry(client, self.database, shards=shards)

    @contextmanager
    def _open_clients(self) -> Iterator[list["Client"]]:
        from airflow_kmeans.clickhouse.server import create_server_client

        with ExitStack() as stack:
            client = stack.enter_context(
                closing(create_server_client(self.url)) if self.url else self._open_embedded_client()
            )
            shards = [stack.enter_context(closing(create_server_client(url))) for url in self.shard_url or ()]
            yield [client, *shards]

    @contextmanager
    def _open_embedded_client(self) -> Iterator["Client"]:
        from filelock import Timeout

        from airflow_kmeans.clickhouse.embedded import create_directory_lock, open_embedded_client

        directory = get_embedded_directory(self.home)
        try:
            with create_directory_lock(directory).acquire(blocking=False):
                pass
        except Timeout:
            print(
                f"Waiting for another process, which has the embedded ClickHouse in {directory} open.", file=sys.stderr
            )
        with open_embedded_client(directory) as client:
            yield client
