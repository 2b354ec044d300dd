"""Sends queries, so that each one is exact, traceable and can be cancelled."""

import copy
import io
import logging
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from clickhouse_connect.driver.client import Client

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.balancers import SERVER_ID_SQL, ReplicaSession, ServerPin
from airflow_kmeans.clickhouse.completion import ARROW_END_MARKER, check_body, check_parquet_file, check_summary
from airflow_kmeans.clickhouse.deployments import (
    CLOUD,
    ONE_SERVER,
    Deployment,
    ReplicaCounts,
    build_replicated_deployment,
)
from airflow_kmeans.clickhouse.keep_alive import retry_on_header_overflow
from airflow_kmeans.clickhouse.native import encode_native_block
from airflow_kmeans.clickhouse.replies import Reply
from airflow_kmeans.clickhouse.requests import RequestSender
from airflow_kmeans.clickhouse.settings import (
    ARROW,
    DESCRIBE,
    INSERT_SELECT,
    PARQUET,
    READ,
    WRITE,
    Settings,
    append_settings,
)
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.spec import Execution

if TYPE_CHECKING:
    import pyarrow as pa

log = logging.getLogger(__name__)

MIN_SERVER_VERSION = "25.8"
_REPLICA_COUNT_TTL_SECONDS = 5.0


class Database(NamedTuple):
    """A database on the server. `engine` is empty if it does not exist, and `definition` is its `engine_full`."""

    name: str
    engine: str
    definition: str
    is_on_cloud: bool


@dataclass
class _Topology:
    """
    What a connection has learned about its server. All copies with other limits or tags share it.

    :param databases: The existing databases by name. The key None is the client's current database.
    :param lookup_session: The server's id and the HTTP session that the last lookup opened there.
    :param deployments: The deployment of each database that `configure_for_database` has seen.
    :param deployment: The one whose settings go with every query.
    """

    databases: dict[str | None, Database] = field(default_factory=dict)
    lookup_session: tuple[str, str] = ("", "")
    deployments: dict[Database, Deployment] = field(default_factory=dict)
    deployment: Deployment = ONE_SERVER
    replicated_database: Database | None = None
    replicas_counted_at: float = 0.0


class Connection:
    """
    A ClickHouse server or embedded engine.

    A method that sends a statement raises `PermanentQueryError`, or `UnavailableError` where a retry may help.

    :param shards: A client for each shard of a Distributed source, for scratch tables on the same servers as the rows.
    :param owner: The prefix of every query's id. A later `Connection` with the same owner can cancel those queries.
    :param tags: Go into every query's `log_comment`.
    :raises KMeansError: If the server is older than `MIN_SERVER_VERSION`.
    """

    def __init__(
        self, client: Client, *, shards: Sequence[Client] = (), owner: str = "", tags: Mapping[str, object] = {}
    ) -> None:
        if not client.min_version(MIN_SERVER_VERSION):
            raise KMeansError(f"ClickHouse {client.server_version} is too old. Use {MIN_SERVER_VERSION} or later.")
        self.client = client
        self.owner = owner or uuid.uuid4().hex[:12]
        self._sender = RequestSender(client, self.owner, tags, on_failure=self.try_to_cancel)
        self.embedded = self._sender.embedded
        self.tags: Mapping[str, object] = dict(tags)
        self.limits: Settings = {"final": 1}
        self.shards = [Connection(shard, owner=self.owner, tags=tags) for shard in shards]
        self._topology = _Topology()

    def clone_for_thread(self) -> "Connection":
        """Return a connection to the same server, in a session of its own. `cancel` does not affect its queries."""
        clone = Connection(self.client, tags=self.tags)
        clone._topology = replace(self._topology, deployments=dict(self._topology.deployments))
        if self._sender.session_id:
            clone._sender.session_id = uuid.uuid4().hex
        if self._sender.server_pin:
            clone._sender.server_pin = self._sender.server_pin.clone_for_thread()
        return clone

    def with_limits(self, execution: Execution) -> "Connection":
        """Return this connection with the limits of `execution` on every query. This one is unchanged."""
        clone = copy.copy(self)
        clone.limits = execution.model_dump(exclude={"read"}, exclude_none=True) | {"final": int(execution.final)}
        clone.shards = [shard.with_limits(execution) for shard in self.shards]
        return clone

    def with_tags(self, **tags: object) -> "Connection":
        """Return this connection with `tags` added to the `log_comment` of every query. This one is unchanged."""
        clone = copy.copy(self)
        clone.tags = {**self.tags, **tags}
        clone.shards = [shard.with_tags(**tags) for shard in self.shards]
        return clone

    def get_database(self, name: str | None) -> Database:
        """Return the database `name`, or the client's current one for None. One query looks up and caches both."""
        if name in self._topology.databases:
            return self._topology.databases[name]
        requested_sql = sql.quote_string(name) if name else "currentDatabase()"
        query = (
            f"SELECT [currentDatabase(), {requested_sql}] AS names, "
            "groupArrayIf([name, engine, engine_full], has(names, name)) AS existing, "
            f"countIf(engine = 'Shared') AS shared_count, {SERVER_ID_SQL} AS server_id FROM system.databases"
        )
        # The lookup also opens the session that `configure_for_database` may pin the connection to.
        session_id = self._sender.session_id or uuid.uuid4().hex
        (row,) = self._fetch_reply(query, {}, {} if self.embedded else {"session_id": session_id}).to_pylist()
        self._topology.lookup_session = row["server_id"], session_id
        current_name, requested_name = row["names"]
        for database_name, engine, definition in row["existing"]:
            database = Database(database_name, engine, definition, engine == "Shared")
            self._topology.databases[database_name] = database
            if database_name == current_name:
                self._topology.databases.setdefault(None, database)
        return self._topology.databases.get(requested_name) or Database(requested_name, "", "", row["shared_count"] > 0)

    def configure_for_database(self, database: Database) -> Deployment:
        """
        Send all later queries as the results in `database` require, and return its deployment.

        With replicas, reads become sequentially consistent and writes wait for a quorum. Without them, all requests
        are pinned to one server. It affects every copy that `with_limits` and `with_tags` have returned.

        :raises KMeansError: If `database` is Replicated and has several shards.
        """
        deployment = self._topology.deployments.get(database)
        if deployment:
            return deployment
        if database.engine == "Replicated":
            self._sender.server_pin = None
            deployment = self._query_replicated_deployment(database)
            self._topology.replicated_database = database
        else:
            deployment = CLOUD if database.is_on_cloud else ONE_SERVER
        if deployment.has_replicas:
            self._topology.deployment = deployment
            self._sender.server_pin = None
        elif not (self.embedded or self._sender.server_pin):
            self._pin_server(database)
        self._topology.deployments[database] = deployment
        return deployment

    def check_one_server(self) -> None:
        """
        Raise `KMeansError` if the results are not replicated and a balancer spreads requests over several servers.

        A client's first 12 requests are probes, so this sends only as many statements as are missing from that number.
        """
        if self._sender.server_pin:
            self._sender.server_pin.complete_probes()

    @contextmanager
    def pin_replica(self) -> Iterator[None]:
        """Send all requests to the replica that receives the first, which must have no result. It is re-entrant."""
        outer_session = self._sender.replica_session
        self._sender.replica_session = outer_session or ReplicaSession()
        try:
            yield
        finally:
            self._sender.replica_session = outer_session

    def query_columns(self, query: str, settings: Settings = {}) -> Reply:
        """Return the result of `query` by column. `settings` override the connection's."""
        return self._fetch_reply(query, settings, {})

    def query_rows(self, query: str, settings: Settings = {}) -> list[dict[str, Any]]:
        """Return the result of `query` as a dictionary for each row."""
        return self.query_columns(query, settings).to_pylist()

    def query_row(self, query: str, settings: Settings = {}) -> dict[str, Any]:
        """Return the only row of the result of `query`."""
        (row,) = self.query_rows(query, settings)
        return row

    def execute_statement(self, statement: str, settings: Settings = {}) -> None:
        """Run a `statement` that has no result, at most once."""
        statement = append_settings(statement, self.filter_supported_settings(settings))

        def send_statement(request_settings: dict[str, Any], headers: dict[str, str]) -> None:
            if self.embedded:
                self.client.command(statement, settings=request_settings)
                return
            # As a file, because older clients send text again when the connection drops, though it may have run.
            body = statement.encode()
            summary = self.client.raw_insert(
                "",
                insert_block=io.BytesIO(body),
                settings=request_settings | {"wait_end_of_query": 1},
                transport_settings=headers | {"Content-Length": str(len(body))},
            )
            check_summary(summary)

        self._sender.send_request(statement, send_statement, self.tags)

    def insert_select(self, table: str, query: str, settings: Settings = {}, *, is_bulk: bool = True) -> None:
        """Insert the result of `query` into `table`. It waits for all active replicas if `is_bulk`, else a majority."""
        write_settings = {**settings, **self._resolve_write_settings(is_bulk=is_bulk), **INSERT_SELECT}
        self.execute_statement(self._append_read_settings(f"INSERT INTO {table}\n{query}", write_settings))

    def insert(self, table: str, types: Mapping[str, str], rows: Sequence[Mapping[str, Any]]) -> None:
        """Write `rows` in one atomic block, with the column `types`. If the connection drops, it may be sent twice."""
        columns = list(rows[0])
        column_types = [types[column] for column in columns]
        context = self.client.create_insert_context(table, columns, column_type_names=column_types)
        block = encode_native_block(context, rows)
        self._send_block(table, columns, lambda: block, "Native", is_bulk=False)

    def upload(self, table: str, block: "pa.Table") -> None:
        """Write `block` to `table` at most once. It is sent as a file, since the client would resend bytes."""
        import pyarrow as pa

        stream = io.BytesIO()
        with pa.ipc.new_stream(stream, block.schema) as writer:
            writer.write_table(block)
        self._send_block(table, None, lambda: io.BytesIO(stream.getvalue()), "ArrowStream", is_bulk=True)

    def insert_row_binary(self, table: str, data: bytes) -> None:
        """Write `data`, which is in the RowBinary format, to `table` at most once."""
        self._send_block(table, None, lambda: io.BytesIO(data), "RowBinary", is_bulk=True)

    def download(self, query: str, parquet_path: Path) -> None:
        """Write the result of `query` to the file `parquet_path`."""
        query = self._append_read_settings(query, PARQUET)

        def save_body(request_settings: dict[str, Any], headers: dict[str, str]) -> None:
            # Once a reply has begun, the server can report an error only by dropping the connection.
            body = self.client.raw_stream(
                query, settings=request_settings | {"wait_end_of_query": 1}, fmt="Parquet", transport_settings=headers
            )
            with body, parquet_path.open("wb") as file:
                shutil.copyfileobj(body, file)  # type: ignore[arg-type, type-var]
            if not self.embedded:
                check_parquet_file(parquet_path)

        retry_on_header_overflow(lambda: self._sender.send_request(query, save_body, self.tags))

    def filter_supported_settings(self, settings: Settings) -> Settings:
        """Return those `settings` that this release of ClickHouse has. A user with `readonly=1` can change none."""
        return self._sender.filter_supported_settings(settings)

    def run_on_shards(self, operation: Callable[["Connection"], object]) -> None:
        """Call `operation` with every shard connection concurrently. The first error cancels the other calls."""
        with ThreadPoolExecutor(len(self.shards)) as pool:
            futures = [pool.submit(operation, shard) for shard in self.shards]
            try:
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            finally:
                while wait(futures, timeout=0.1).not_done:  # a shard that was between two queries begins another
                    self.try_to_cancel()

    def cancel(self, run_prefix: str | None = None) -> None:
        """
        Kill the queries of the runs whose ids start with `run_prefix`, or else this owner's, on every node.

        This only saves resources: through a balancer it reaches one replica, so no result may depend on it.

        :raises KMeansError: The first node's error, after all nodes have been tried.
        """
        if self.embedded:  # its queries end with their call
            return
        errors = []
        for node in (self, *self.shards):
            try:
                node._sender.kill_queries(run_prefix)
            except KMeansError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def try_to_cancel(self, run_prefix: str | None = None) -> None:
        """Call `cancel`, and log its error as a warning."""
        try:
            self.cancel(run_prefix)
        except KMeansError as error:
            log.warning("A query may still be running. %s", error)

    def interrupt(self) -> None:
        """Fail the query that is running, or else the next one. It is safe in a signal handler."""
        self._sender.is_interrupted = True
        self.try_to_cancel()

    def _fetch_reply(self, query: str, settings: Settings, default_session: Mapping[str, str]) -> Reply:
        describe_settings = DESCRIBE if query.startswith("DESCRIBE") else {}
        query = self._append_read_settings(query, {**ARROW, **describe_settings, **settings})

        def fetch_body(request_settings: dict[str, Any], headers: dict[str, str]) -> bytes:
            # raw_query, because `query` would add the client's own row limit and bind parameters in users' text.
            body = self.client.raw_query(
                query, settings={**default_session, **request_settings}, fmt="ArrowStream", transport_settings=headers
            )
            return body if self.embedded else check_body(body, ARROW_END_MARKER)

        return Reply.read_arrow(
            retry_on_header_overflow(lambda: self._sender.send_request(query, fetch_body, self.tags))
        )

    def _pin_server(self, database: Database) -> None:
        query = self._append_read_settings(f"SELECT {SERVER_ID_SQL}", {})
        server_id, session_id = self._topology.lookup_session
        pin = ServerPin(self.client, database.name, server_id, query, self._sender.session_id)
        pin.set_session(session_id)
        self._sender.server_pin = pin

    def _resolve_write_settings(self, *, is_bulk: bool) -> Settings:
        topology = self._topology
        is_count_outdated = time.monotonic() - topology.replicas_counted_at > _REPLICA_COUNT_TTL_SECONDS
        if topology.replicated_database and is_count_outdated:
            topology.deployment = self._query_replicated_deployment(topology.replicated_database)
        return {**WRITE, **topology.deployment.write, **(topology.deployment.bulk_write if is_bulk else {})}

    def _append_read_settings(self, query: str, settings: Settings) -> str:
        deployment = self._topology.deployment
        defaults = {**READ, **deployment.read, **deployment.query, **self.limits}
        return append_settings(query, self.filter_supported_settings({**defaults, **settings}))

    def _send_block(
        self, table: str, columns: list[str] | None, open_block: Callable[[], Any], format_name: str, *, is_bulk: bool
    ) -> None:
        write_settings = self.filter_supported_settings(self._resolve_write_settings(is_bulk=is_bulk))

        def insert_block(request_settings: dict[str, Any], headers: dict[str, str]) -> None:
            settings = {**request_settings, **write_settings}
            summary = self.client.raw_insert(
                table, columns, open_block(), settings, format_name, transport_settings=headers
            )
            if not self.embedded:
                check_summary(summary)

        self._sender.send_request(f"INSERT INTO {table}", insert_block, self.tags)

    def _query_replicated_deployment(self, database: Database) -> Deployment:
        shard_count, total_count, active_count = self.query_row(
            "SELECT uniqExact(shard_num), count(), countIf(ifNull(is_active, 1)) "
            f"FROM system.clusters WHERE cluster = {sql.quote_string(database.name)}"
        ).values()
        if shard_count > 1:
            raise KMeansError(
                f"The Replicated database {database.name!r} has {shard_count} shards, and each would keep its own "
                "results. Store them in a database with one shard: ENGINE = Replicated('/clickhouse/databases/<name>', "
                "'{cluster}', '{shard}-{replica}'), where the macro {cluster} has one value on all servers."
            )
        self._topology.replicas_counted_at = time.monotonic()
        deployment = build_replicated_deployment(ReplicaCounts(total_count, active_count), database.definition)
        return replace(deployment, can_change_settings=bool(self.filter_supported_settings(deployment.query)))
