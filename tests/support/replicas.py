"""
A simulator of replicas behind a balancer, because the test nodes cannot replicate.

DDL goes to every node, in one order. An insert reaches another node at once if that is part of its quorum (Replicated),
when a read there asks for sequential consistency (Shared), or else seconds later. It models Keeper paths with macros,
the last quorum part, deduplication, and replicas that stop, return or are removed. KILL QUERY stays on one node, and
one clock is behind. What would lose rows or hang on real replicas is refused here.
"""

import itertools
import random
import re
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import urllib3

from airflow_kmeans.clickhouse.server import create_server_client
from airflow_kmeans.clickhouse.sql import quote_identifier, quote_string
from tests.support.balancer import Balancer, Request
from tests.support.nodes import PASSWORD
from tests.support.tables import Workspace

_LAG_SECONDS = 5
_SLOW_CLOCK = "(now64(6, 'UTC') - INTERVAL 5 SECOND)"
_TABLE = r"(?:`?\w+`?\.)?`?(\w+)`?"
_DDL = ("CREATE", "DROP", "RENAME", "ALTER", "DELETE", "TRUNCATE", "EXCHANGE", "OPTIMIZE", "SYSTEM SYNC")
_DATA_CHANGE = rf"(?:ALTER TABLE(?= \S+ \w+ PARTITION)|DELETE FROM|TRUNCATE TABLE|OPTIMIZE TABLE) {_TABLE}"
_ENGINE = r"ENGINE = Replicated(\w+)(?:\('([^']*)', '([^']*)'(?:, )?)?"
_DEFAULT_KEEPER_PATH = "/clickhouse/tables/{uuid}/{shard}"
_SEQUENTIAL = "select_sequential_consistency"
# Subqueries with their own value of the setting. The first one reads no row that reaches the result.
_LAG_CHECK = rf"\(SELECT count\(\) FROM {_TABLE} SETTINGS {_SEQUENTIAL} = 1\)"
_PLAIN_SUBQUERY = rf"\(SELECT \* FROM {_TABLE} [^()]* SETTINGS {_SEQUENTIAL} = 0\)"


@dataclass(eq=False)
class _Block:
    """Inserted rows that the node at `port` lacks."""

    port: int
    table: "_ReplicatedTable"
    rows: bytes
    due: float


@dataclass(eq=False)
class _ReplicatedTable:
    """What Keeper stores about a table. Nodes replicate each other if they have the same entry in `keeper_paths`."""

    name: str
    keeper_paths: dict
    deduplicates: bool = True
    seen_blocks: set = field(default_factory=set)
    last_quorum_block: bytes | None = None
    has_parts_after_quorum: bool = False
    stale_ports: set = field(default_factory=set)  # they were inactive during a partition command or a mutation


class Replicas(Balancer):
    """
    :param engine: What the nodes' database `database` claims to be: Shared or Replicated.
    :param macros: The macros of each node. By default all nodes are replicas of one shard.
    :param shard_name: The second argument of the database's engine.
    """

    def __init__(self, nodes, database, engine, macros=None, shard_name="{shard}"):
        super().__init__(nodes.http_ports)
        self.database, self.engine, self.shard_name = database, engine, shard_name
        self.member_ports, self._node_ports = list(self.ports), list(self.ports)
        macros = macros or [{"shard": "1", "replica": str(port)} for port in self.ports]
        self._macros = dict(zip(self.ports, macros, strict=True))
        self._lock, self._numbers = threading.RLock(), itertools.count()
        self._pending_blocks, self._tables, self._views, self._inserting = [], {}, {}, set()

    def stop_replica(self, port):
        self.ports = [active_port for active_port in self.ports if active_port != port]

    def start_replica(self, port):
        """Make the replica active. It fetches what it missed only when a statement sync_mode for that."""
        self.ports = [*self.ports, port]
        self.member_ports = list({*self.member_ports, port})

    def synchronize_replica(self, port):
        """Give the replica every part, as an operator does before a new replica joins the balancer."""
        with self._lock:
            for table in self._tables.values():
                self._synchronize_table(port, table)

    def remove_replica(self, port):
        self.stop_replica(port)
        self.member_ports.remove(port)

    def handle_request(self, port, request):
        text = request.text
        settings = request.parameters | dict(re.findall(r"(\w+) = '?(\w+)", text.rpartition("\nSETTINGS ")[2][:5000]))
        request = replace(request, body=self._rewrite_system_tables(request.body))
        if "session_check" in request.parameters:  # the node checks the session before the statement has any effect
            session_reply = super().handle_request(
                port, replace(request, parameters=_get_session_parameters(request), body=b"SELECT 1")
            )
            if session_reply.status != 200:
                return session_reply
        if text.startswith(_DDL):
            with self._lock:
                return self._execute_ddl(port, request, text, settings)
        if port == self._node_ports[-1]:
            request = replace(request, body=re.sub(rb"now64\(6(, 'UTC')?\)", _SLOW_CLOCK.encode(), request.body))
        insert = re.match(rf"INSERT INTO {_TABLE}", text)
        with self._lock:
            if refusal := self._prepare_read(port, text[insert.end() :] if insert else text, settings):
                return refusal
        if insert:
            return self._execute_insert(port, request, insert, settings)
        return super().handle_request(port, request)

    def _rewrite_system_tables(self, body):
        """Return the query `body` with system tables that report the engines of replicas."""
        family = "Shared" if self.engine == "Shared" else "Replicated"
        condition = f"{{}} = '{self.database}'"
        definition = quote_string(f"{self.engine}('/clickhouse/databases/test', '{self.shard_name}', '{{replica}}')")
        databases = f"if({condition.format('name')}, '{self.engine}', engine) AS engine, {definition} AS engine_full"
        tables = f"if({condition.format('database')} AND engine LIKE '%MergeTree', '{family}', '') || engine AS engine"
        for table, engine in [("databases", databases), ("tables", tables)]:
            replacement = f"FROM (SELECT * REPLACE ({engine}) FROM system.{table})"
            body = body.replace(f"FROM system.{table}".encode(), replacement.encode())
        members = ", ".join(
            f"('{self.database}', '{self._expand_macros(self.shard_name, port)}', {int(port in self.ports)})"
            for port in self.member_ports
        )
        clusters = f"FROM values('cluster String, shard_num String, is_active Nullable(UInt8)', {members})"
        return body.replace(b"FROM system.clusters", clusters.encode())

    def _expand_macros(self, template, port):
        return template.format(uuid="uuid", **self._macros[port])

    def _prepare_read(self, port, text, settings):
        """Deliver the blocks that are due, and return the refusal of a read with sequential consistency, if any."""
        view_queries = [query for view, query in self._views.items() if view in text]
        is_sequential = settings.get(_SEQUENTIAL) == "1"
        # Fetching for a view stands for its reader's retry, and keeps the tests' own queries simple.
        waits_for_view = any(f"{_SEQUENTIAL} = 1" in query for query in view_queries)
        self._deliver_blocks(port, immediately=waits_for_view or (is_sequential and self.engine == "Shared"))
        if self.engine == "Shared":
            return None
        scopes = [
            (text, is_sequential),
            *((query, f"{_SEQUENTIAL} = 1" in query.rpartition("SETTINGS")[2]) for query in view_queries),
        ]
        for query, is_sequential in scopes:
            outer_query = re.sub(_PLAIN_SUBQUERY, "", re.sub(_LAG_CHECK, "", query))
            sequential_tables = set(re.findall(rf"(?:FROM|JOIN) {_TABLE}", outer_query)) if is_sequential else set()
            for name in self._tables.keys() & {*sequential_tables, *re.findall(_LAG_CHECK, query)}:
                table = self._tables[name]
                if any(block.port == port and block.rows is table.last_quorum_block for block in self._pending_blocks):
                    self._deliver_blocks(port, immediately=True, table=table)
                    return _build_refusal("Replica doesn't have part", 289, "REPLICA_IS_NOT_IN_QUORUM")
                if name in sequential_tables and table.has_parts_after_quorum:
                    return _build_refusal(
                        f"a sequential read would hide the parts of {name} after its last quorum part"
                    )
        return None

    def _get_peer_ports(self, table, port):
        """Return the nodes that replicate `table` with `port`, including it."""
        return [peer for peer in self._node_ports if table.keeper_paths[peer] == table.keeper_paths[port]]

    def _execute_insert(self, port, request, match, settings):
        """Collect the rows first, so that all nodes get the same, with the same defaults."""
        name, staging = match[1], f"default.staging_{self.database}_{next(self._numbers)}"
        with self._lock:
            table = self._tables.get(name)
            peers = set(self._get_peer_ports(table, port)) & set(self.member_ports) if table else {port}
            quorum = settings.get("insert_quorum", "0") if self.engine == "Replicated" else "0"
            quorum = len(peers) // 2 + 1 if quorum == "auto" else int(quorum)
            if quorum > len(peers & set(self.ports)):
                return _build_refusal(
                    "Number of alive replicas is less than requested quorum", 285, "TOO_FEW_LIVE_REPLICAS"
                )
            if quorum > 1 and name in self._inserting:
                return _build_refusal("Quorum for previous write", 286, "UNSATISFIED_QUORUM_FOR_PREVIOUS_WRITE")
            self._inserting.add(name)
        try:
            reply = self._execute_on_node(port, f"CREATE TABLE {staging} AS {name} ENGINE = Memory")
            if port == self._node_ports[-1]:
                self._execute_on_node(
                    port, f"ALTER TABLE {staging} MODIFY COLUMN IF EXISTS written_at DEFAULT {_SLOW_CLOCK}"
                )
            if reply.status == 200:
                reply = super().handle_request(port, _replace_text(request, match[0], f"INSERT INTO {staging}"))
            if reply.status != 200 or "X-ClickHouse-Exception-Code" in reply.headers:
                return reply
            rows = self._execute_on_node(port, f"SELECT * FROM {staging} FORMAT Native").data
            with self._lock:
                if (
                    table
                    and table.deduplicates
                    and settings.get("insert_deduplicate") != "0"
                    and rows in table.seen_blocks
                ):
                    return reply
                if (stored := self._store_rows(port, name, rows)).status != 200:
                    return stored
                if table and rows:
                    self._replicate_block(port, table, rows, quorum)
            return reply
        finally:
            self._inserting.discard(name)
            self._execute_on_node(port, f"DROP TABLE IF EXISTS {staging}")

    def _replicate_block(self, port, table, rows, quorum):
        table.seen_blocks.add(rows)
        if quorum > 1:
            table.last_quorum_block = rows
        table.has_parts_after_quorum = quorum <= 1 and table.last_quorum_block is not None
        peers = [peer for peer in self._get_peer_ports(table, port) if peer != port]
        quorum_peers = random.sample([peer for peer in peers if peer in self.ports], max(quorum - 1, 0))
        for peer in peers:
            due = time.monotonic() + _LAG_SECONDS if peer in self.ports else float("inf")
            self._pending_blocks.append(_Block(peer, table, rows, due))
            if peer in quorum_peers:
                self._deliver_blocks(peer, immediately=True, table=table)

    def _execute_ddl(self, port, request, text, settings):
        if match := re.match(rf"SYSTEM SYNC REPLICA {_TABLE}", text):
            if table := self._tables.get(match[1]):
                self._synchronize_table(port, table)
            return super().handle_request(port, replace(request, body=f"SELECT 1 FROM {match[1]} LIMIT 0".encode()))
        if problem := self._find_hazard(port, text, settings):
            return _build_refusal(problem)
        if (match := re.match(_DATA_CHANGE, text)) and match[1] in self._tables:
            return self._change_data(port, request, self._tables[match[1]])
        if len(self.ports) < len(self.member_ports) and settings.get("distributed_ddl_output_mode") == "throw":
            return _build_refusal("Distributed DDL task is not finished on all hosts", 159, "TIMEOUT_EXCEEDED")
        if text.startswith(("ALTER", "CREATE MATERIALIZED")):
            for node_port in self._node_ports:
                self._deliver_blocks(node_port, immediately=True)
        if engine := re.search(_ENGINE, text):
            request = _replace_text(request, engine[0], f"ENGINE = {engine[1]}{'(' if engine[2] else ''}")
        reply = self._run_everywhere(port, request, self._node_ports)
        if reply.status == 200:
            self._record_ddl(text)
        return reply

    def _change_data(self, port, request, table):
        """Run a statement that goes through the table's log, and not through the database's."""
        peers = self._get_peer_ports(table, port)
        active_peers = [peer for peer in peers if peer in self.ports]
        sources = [self._tables[name] for name in re.findall(rf"PARTITION .*? FROM {_TABLE}", request.text)]
        for peer, involved_table in itertools.product(active_peers, [table, *sources]):
            self._synchronize_table(peer, involved_table)
        has_inactive_member = self.engine == "Replicated" and (set(peers) & set(self.member_ports)) - set(active_peers)
        if has_inactive_member and len(re.findall(r"\w+ PARTITION ", request.text)) > 1:
            return _build_refusal("UNFINISHED after the first command would skip the others")
        reply = self._run_everywhere(port, request, active_peers)
        table.seen_blocks.clear()
        table.stale_ports |= set(peers) - set(active_peers)
        if reply.status == 200 and has_inactive_member:
            return _build_refusal("Some replicas are inactive", 341, "UNFINISHED")
        return reply

    def _run_everywhere(self, port, request, ports):
        reply = super().handle_request(port, request)
        if reply.status == 200:
            for other in set(ports) - {port}:
                copy = Request({"database": self.database}, request.headers, request.body)
                assert (peer_reply := super().handle_request(other, copy)).status == 200, peer_reply.data
        return reply

    def _find_hazard(self, port, text, settings):
        """Return why a statement would fail on real replicas, if it would."""
        sync_mode = "3" if self.engine == "Shared" else "2"
        if text.startswith("EXCHANGE") or re.match(r"DROP .* SYNC\b", text):
            return "EXCHANGE and DROP SYNC are not safe on replicas"
        if text.startswith("ALTER") and settings.get("alter_sync") != sync_mode:
            return f"ALTER needs alter_sync = {sync_mode}"
        if text.startswith("DELETE") and settings.get("lightweight_deletes_sync") != sync_mode:
            return f"DELETE needs lightweight_deletes_sync = {sync_mode}"
        if (engine := re.search(_ENGINE, text)) and engine[2]:
            if settings.get("database_replicated_allow_replicated_engine_arguments") not in ("1", "3"):
                return "a Replicated database does not allow an explicit zookeeper_path"
            if not all("{" in argument.replace("{uuid}", "") for argument in engine.group(2, 3)):
                return "zookeeper_path and replica_name must both contain a macro"
            replica_paths = {self._expand_macros(f"{engine[2]}/{engine[3]}", member) for member in self.member_ports}
            if len(replica_paths) < len(self.member_ports):
                return "two replicas have the same name"
        self._deliver_blocks(port, immediately=self.engine == "Shared" and settings.get(_SEQUENTIAL) == "1")
        for name in self._tables.keys() & re.findall(rf"PARTITION .*? FROM {_TABLE}", text):
            source = self._tables[name]
            if port in source.stale_ports or any(
                block.port == port and block.table is source for block in self._pending_blocks
            ):
                return "this replica would copy a partition of which it lacks rows"
        return None

    def _record_ddl(self, text):
        """Keep track of the tables and views that a statement has made, renamed or dropped."""
        if match := re.match(rf"RENAME TABLE {_TABLE} TO {_TABLE}", text):
            if table := self._tables.pop(match[1], None):
                table.name, self._tables[match[2]] = match[2], table
        elif text.startswith("DROP"):
            dropped = [self._tables.pop(name, None) for name in re.findall(r"\w+", text)]
            self._pending_blocks = [block for block in self._pending_blocks if block.table not in dropped]
        elif match := re.match(rf"CREATE OR REPLACE VIEW {_TABLE}", text):
            self._views[match[1]] = text.rpartition(" COMMENT ")[0]
        elif match := re.match(rf"CREATE TABLE {_TABLE} AS {_TABLE}", text):
            if template := self._tables.get(match[2]):
                self._tables[match[1]] = _ReplicatedTable(match[1], template.keeper_paths, template.deduplicates)
        elif match := re.match(rf"CREATE TABLE (?:IF NOT EXISTS )?{_TABLE}", text):
            engine = re.search(_ENGINE, text)
            if engine or (self.engine == "Shared" and "MergeTree" in text):
                path = (engine and engine[2]) or _DEFAULT_KEEPER_PATH
                keeper_paths = {port: self._expand_macros(path, port) for port in self._node_ports}
                deduplicates = "replicated_deduplication_window = 0" not in text
                self._tables.setdefault(match[1], _ReplicatedTable(match[1], keeper_paths, deduplicates))

    def _synchronize_table(self, port, table):
        """Give the node every part of `table`."""
        self._deliver_blocks(port, immediately=True, table=table)
        if port in table.stale_ports:
            donor = next(peer for peer in self._get_peer_ports(table, port) if peer not in table.stale_ports)
            self._deliver_blocks(donor, immediately=True, table=table)
            self._execute_on_node(port, f"TRUNCATE TABLE {table.name}")
            rows = self._execute_on_node(donor, f"SELECT * FROM {table.name} FORMAT Native").data
            assert (stored := self._store_rows(port, table.name, rows)).status == 200, stored.data
            table.stale_ports.remove(port)

    def _deliver_blocks(self, port, immediately, table=None):
        for block in list(self._pending_blocks):
            if block.port == port and table in (None, block.table) and (immediately or block.due < time.monotonic()):
                self._pending_blocks.remove(block)
                assert (stored := self._store_rows(port, block.table.name, block.rows)).status == 200, stored.data

    def _store_rows(self, port, table, rows):
        settings = "async_insert = 0, max_partitions_per_insert_block = 0"
        return self._execute_on_node(port, f"INSERT INTO {table} SETTINGS {settings} FORMAT Native\n", rows)

    def _execute_on_node(self, port, statement, rows=b""):
        user = {"X-ClickHouse-User": "kmeans", "X-ClickHouse-Key": PASSWORD}
        return super().handle_request(port, Request({"database": self.database}, user, statement.encode() + rows))


def _get_session_parameters(request):
    return {key: value for key, value in request.parameters.items() if key.startswith("session_")}


def _replace_text(request, old, new):
    parameters = {key: value.replace(old, new, 1) for key, value in request.parameters.items()}
    body = request.body if "query" in parameters else request.body.replace(old.encode(), new.encode(), 1)
    return Request(parameters, request.headers, body)


def _build_refusal(message, code=36, name="BAD_ARGUMENTS"):
    body = f"Code: {code}. DB::Exception: The replica simulator reports: {message}. ({name})"
    return urllib3.HTTPResponse(body.encode(), {"X-ClickHouse-Exception-Code": str(code)}, 500)


class ReplicatedWorkspace(Workspace):
    """The Shared or Replicated database that `url` names, through a balancer."""

    def __init__(self, url):
        client = create_server_client(url)
        super().__init__(client, client.database)
        (self.engine,) = self.query_column("SELECT engine FROM system.databases WHERE name = currentDatabase()")
        self.url = url

    def create_replicated_table(self, name, columns, engine="MergeTree ORDER BY tuple()"):
        prefix = "Replicated" if self.engine == "Replicated" else ""
        self.execute_statements(f"CREATE TABLE {name} ({columns}) ENGINE = {prefix}{engine}")

    def insert_rows(self, table, query):
        quorum = {"insert_quorum": "auto", "insert_quorum_parallel": 0} if self.engine == "Replicated" else {}
        self.client.command(f"INSERT INTO {table} {query}", settings={"async_insert": 0, **quorum})

    def query_latest_rows(self, query):
        """Return the rows of `query` with every write so far. `query_rows` reads with default settings."""
        return self.client.query(query, settings={"select_sequential_consistency": 1}).result_rows


@contextmanager
def simulate_replicas(nodes, database, engine):
    """Yield the URL of a new database on two nodes that act as replicas."""
    for node in range(2):
        nodes.create_client(node).command(f"CREATE DATABASE {database}")
    with Replicas(nodes, database, engine).serve_requests(nodes.get_url()) as url:
        yield f"{url}/{database}"


@contextmanager
def open_replicated_workspace(url):
    """Yield the workspace of a database that must be empty, since all its tables are dropped at the end."""
    workspace = ReplicatedWorkspace(url)
    assert not workspace.query_column("SHOW TABLES"), f"the database {workspace.database} must be empty"
    try:
        yield workspace
    finally:
        for table in workspace.query_column("SHOW TABLES"):
            workspace.execute_statements(f"DROP TABLE {quote_identifier(table)}")
