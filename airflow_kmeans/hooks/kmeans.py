"""Opens the connections of the official ClickHouse provider."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from airflow.providers.clickhousedb.hooks.clickhouse import ClickHouseHook
from airflow.providers.common.compat.sdk import AirflowNotFoundException
from airflow.providers.common.compat.sdk import Connection as AirflowConnection
from clickhouse_connect.driver.client import Client

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.embedded import create_directory_lock
from airflow_kmeans.clickhouse.failures import translate_errors
from airflow_kmeans.clickhouse.server import CLIENT_DEFAULTS
from airflow_kmeans.errors import KMeansError, UnavailableError

_SERVER_ARGUMENTS = ("host", "port", "username", "password", "secure", "verify", "client_name")


@contextmanager
def connect(
    conn_id: str, shard_conn_ids: Sequence[str] = (), *, owner: str = "", tags: Mapping[str, object] = {}
) -> Iterator[Connection]:
    """
    Yield one `Connection` to a server and its shards, and close its clients on exit.

    :param conn_id: The id of the server's Airflow connection.
    :param shard_conn_ids: The id of a connection to each shard.
    :param owner: The key by which a later try cancels this connection's queries.
    :param tags: Values for the `log_comment` of each query.
    :raises UnavailableError: If a connection is not defined, or its server is unreachable.
    :raises KMeansError: If a connection's `client_kwargs` are invalid.
    """
    with ExitStack() as stack:
        client, *shards = (
            stack.enter_context(_open_client(connection_id)) for connection_id in (conn_id, *shard_conn_ids)
        )
        yield Connection(client, shards=shards, owner=owner, tags=tags)


class _CachedConnectionHook(ClickHouseHook):
    """The provider's hook with a cached connection, since each lookup is a request to a remote service."""

    def __init__(self, conn_id: str) -> None:
        super().__init__(conn_id)
        try:
            self.airflow_connection: AirflowConnection = ClickHouseHook.get_connection(conn_id)
        except AirflowNotFoundException:
            raise UnavailableError(f"Airflow has no connection {conn_id!r} here.") from None

    def get_connection(self, conn_id: str) -> AirflowConnection:
        return self.airflow_connection

    def _get_client_kwargs(self) -> dict[str, Any]:
        arguments = super()._get_client_kwargs()
        if arguments.get("interface") == "chdb":  # the embedded client warns about each server argument
            return {name: value for name, value in arguments.items() if name not in _SERVER_ARGUMENTS}
        return arguments


@contextmanager
def _open_client(conn_id: str) -> Iterator[Client]:
    hook = _CachedConnectionHook(conn_id)
    client_kwargs = _parse_client_kwargs(hook.airflow_connection)
    with ExitStack() as stack:
        if client_kwargs.get("interface") == "chdb":
            stack.enter_context(create_directory_lock(client_kwargs["path"]))
        else:
            hook.client_kwargs = CLIENT_DEFAULTS | client_kwargs
        with translate_errors():
            client = hook.get_client()
        yield stack.enter_context(closing(client))


def _parse_client_kwargs(connection: AirflowConnection) -> dict[str, Any]:
    conn_id = connection.conn_id
    client_kwargs = connection.extra_dejson.get("client_kwargs") or {}
    with suppress(ValueError):  # the connection form stores the value as JSON text
        client_kwargs = json.loads(client_kwargs) if isinstance(client_kwargs, str) else client_kwargs
    if not isinstance(client_kwargs, dict):
        raise KMeansError(f"The client_kwargs of the connection {conn_id!r} are not a JSON object. Correct its extra.")
    if client_kwargs.get("interface") == "chdb" and not client_kwargs.get("path"):
        raise KMeansError(f"Give the embedded connection {conn_id!r} a path, or each task would have its own database.")
    return client_kwargs
