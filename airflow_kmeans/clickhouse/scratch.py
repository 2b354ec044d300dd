"""Tables that live as long as one run."""

import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.deployments import Layout
from airflow_kmeans.clickhouse.failures import SCRATCH_PREFIX
from airflow_kmeans.clickhouse.location import Location
from airflow_kmeans.clickhouse.settings import Settings
from airflow_kmeans.clickhouse.staging import create_atomically
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.errors import UnavailableError

PREFIX = SCRATCH_PREFIX
_MAX_BYTES_PER_NODE = 32 * 2**30
_LAYOUT = Layout(merged=False)


def count_stored_rows(db: Connection, location: Location) -> int:
    """Return the number of rows at `location`, from metadata. It raises `UnavailableError` if a shard is down."""
    return int(db.query_row(f"SELECT count() AS rows FROM {location.table}", {"final": 0})["rows"])


@dataclass(frozen=True)
class Scratch:
    """The scratch tables in `database` whose names start with `run_id`, on the initiator and on the shards."""

    db: Connection
    database: str
    run_id: str

    def can_colocate(self, location: Location) -> bool:
        """Return True if `location` is not Distributed, or if shard connections are configured."""
        return location.cluster is None or bool(self.db.shards)

    def has_disk_space(self, location: Location, required_bytes: float) -> bool:
        """Return True if `required_bytes`, spread over the nodes of `location`, take under a quarter of each disk."""
        nodes = self.db.shards if location.cluster else [self.db]
        free_bytes = min(node.query_row("SELECT filesystemAvailable() AS free")["free"] for node in nodes)
        return bool(required_bytes / len(nodes) < min(free_bytes / 4, _MAX_BYTES_PER_NODE))

    def find(self, purpose: str, cluster: str | None = None) -> Location | None:
        """Return the location of the complete table for `purpose`, or None if there is none."""
        table = self._build_name(purpose)
        return self._build_location(table, cluster) if self._open_tables().filter_existing(table) else None

    def fill(
        self,
        purpose: str,
        columns: Mapping[str, str],
        query: str,
        *,
        cluster: str | None = None,
        settings: Settings = {},
    ) -> Location:
        """Store the result of `query`, and return its location. With `cluster`, each shard stores its own result."""

        def insert_result(node: Connection, path: str) -> None:
            node.insert_select(path, query, {"max_insert_threads": 4, **settings})

        return self._create_table(purpose, columns, insert_result, cluster)

    def upload(self, purpose: str, columns: Mapping[str, str], row_binary: bytes) -> Location:
        """Store the rows `row_binary`, which are in the RowBinary format, and return their location."""
        return self._create_table(purpose, columns, lambda node, path: node.insert_row_binary(path, row_binary), None)

    def create_marker(self, purpose: str) -> None:
        """Create an empty table, so that `find(purpose)` succeeds."""
        self._open_tables().create_marker(self._build_name(purpose))

    def drop(self, purpose: str = "") -> None:
        """Drop the tables whose purpose starts with `purpose`. Those on an unavailable shard are left."""
        prefix = self._build_name(purpose) if purpose else PREFIX + self.run_id
        self._open_tables().drop_by_prefix(prefix)
        for shard in self.db.shards:
            with suppress(UnavailableError):
                Tables(shard, self.database).drop_by_prefix(prefix)

    def _create_table(
        self,
        purpose: str,
        columns: Mapping[str, str],
        write_rows: Callable[[Connection, str], None],
        cluster: str | None,
    ) -> Location:
        table = self._build_name(purpose)
        local_table = f"{table}_local" if cluster else table
        definitions = {column: f"{column_type} CODEC(NONE)" for column, column_type in columns.items()}

        def create_on_node(node: Connection) -> None:
            tables = Tables(node, self.database)
            staging_name = f"{table}_draft_{uuid.uuid4().hex[:8]}"
            create_atomically(
                tables, local_table, definitions, _LAYOUT, partial(write_rows, node), staging_name=staging_name
            )

        if cluster:
            self.db.run_on_shards(create_on_node)
            self._open_tables().create_distributed(table, columns, cluster, local_table)
        else:
            create_on_node(self.db)
        return self._build_location(table, cluster)

    def _open_tables(self) -> Tables:
        return Tables(self.db, self.database)

    def _build_name(self, purpose: str) -> str:
        return f"{PREFIX}{self.run_id}_{purpose}"

    def _build_location(self, table: str, cluster: str | None) -> Location:
        tables = self._open_tables()
        local = tables.qualify_name(f"{table}_local") if cluster else None
        return Location(table=tables.qualify_name(table), local=local, cluster=cluster)
