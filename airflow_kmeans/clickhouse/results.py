"""Result tables, such as labels, which are on the initiator or on the shards and are written through staging tables."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.deployments import Layout
from airflow_kmeans.clickhouse.failures import SCRATCH_PREFIX
from airflow_kmeans.clickhouse.leases import Lease, acquire_lease
from airflow_kmeans.clickhouse.settings import Settings
from airflow_kmeans.clickhouse.staging import (
    create_atomically,
    discard_staging_table,
    drop_abandoned_tables,
    fill_staging_table,
)
from airflow_kmeans.clickhouse.staging import generate_staging_name as generate_staging_name
from airflow_kmeans.clickhouse.tables import TableInfo, Tables
from airflow_kmeans.clickhouse.widening import widen_columns
from airflow_kmeans.errors import KMeansError, UnavailableError

_BULK_INSERT: Settings = {"max_partitions_per_insert_block": 0, "max_insert_threads": 4}


@dataclass(frozen=True)
class ResultTable:
    """
    A table that readers query as `name`.

    :param columns: The columns that this caller writes. The stored table may have more, and wider ones.
    :param local: The name of its table on each shard.
    :param cluster: The source's cluster. With it and shard connections, the rows are stored on the shards.
    """

    tables: Tables
    name: str
    columns: Mapping[str, str] = field(default_factory=dict)
    layout: Layout = field(default_factory=Layout)
    local: str = ""
    cluster: str | None = None

    @property
    def path(self) -> str:
        """The quoted, qualified name."""
        return self.tables.qualify_name(self.name)

    @property
    def on_shards(self) -> bool:
        """True if the rows are stored on the shards. A query for `stage_rows` must then read a local table."""
        return bool(self.cluster and self.tables.db.shards)

    @property
    def parts(self) -> list["ResultTable"]:
        """The tables that hold the rows: one on each shard, or else this one."""
        return list(map(self._get_part, self.tables.on_shards)) if self.on_shards else [self]

    @contextmanager
    def acquire_lease(self) -> Iterator[Lease]:
        """Hold the lease under which this table's rows and columns are replaced. Reads under it see all its rows."""
        with self.acquire_write_lease() as lease, ExitStack() as stack:
            for part in self.parts:
                stack.enter_context(part.tables.use_synchronized_replica(part.name))
            yield lease

    def ensure_columns(self) -> None:
        """
        Create the table, or add and widen columns so that it holds both its rows and those of `columns`.

        :raises KMeansError: If the stored table has another partition key, or is sharded differently.
        """
        if not self.on_shards:
            self._ensure_part_columns(self)
            return
        info = self.tables.describe(self.name).get(self.name)
        if info and not info.distributed:
            raise self._build_mismatch_error("is kept on one server", "Leave out the shard connections")
        columns, *_ = [part._ensure_part_columns(self) for part in self.parts]
        if not info or self.tables.query_column_types(self.name) != columns:
            self.tables.create_distributed(self.name, columns, str(self.cluster), self.local, replace=bool(info))

    @contextmanager
    def stage_rows(self, query: str, settings: Settings = {}, *, run_id: str = "") -> Iterator["StagingTable"]:
        """
        Store the result of `query`, in the order of `columns`, in a staging table. Call `ensure_columns` first.

        Each call has its own staging table, so an earlier attempt that is still writing cannot add to it.

        :param run_id: Makes it a scratch table of that run, which is dropped with the run if this process dies.
        """
        writer = sql.compute_digest(self.name, self.tables.db.owner)
        name = f"{SCRATCH_PREFIX}{run_id}_draft_{uuid.uuid4().hex}" if run_id else generate_staging_name(writer)

        def fill_part(part: ResultTable) -> None:
            tables = part.tables
            if not run_id:
                drop_abandoned_tables(tables, writer)
            fill_staging_table(
                tables,
                name,
                lambda staging_name: tables.create_like(staging_name, part.name),
                lambda path: part._insert_columns(path, self.columns, query, settings),
            )

        try:
            self.run_on_parts(fill_part)
            yield StagingTable(self, name)
        finally:
            for part in self.parts:
                discard_staging_table(part.tables, name)

    def run_on_parts(self, operation: Callable[["ResultTable"], object]) -> None:
        """Call `operation` with all `parts` concurrently."""
        if self.on_shards:
            self.tables.db.run_on_shards(lambda shard: operation(self._get_part(Tables(shard, self.tables.database))))
        else:
            operation(self)

    def drop_partition(self, value: int) -> None:
        """Drop the partition `value`, wherever the stored table has its rows. A missing table is no error."""
        with self.acquire_write_lease():  # or a concurrent widening could restore the rows
            for part in self.list_stored_parts():
                part.tables.alter_partitions(part.name, [f"DROP PARTITION {value}"])

    def drop(self) -> None:
        """Drop the table, and its tables on the shards."""
        for part in self.list_stored_parts():
            part.tables.drop_known(part._widened_name, part.name)
        self.tables.drop(self.name)

    def acquire_write_lease(self) -> AbstractContextManager[Lease]:
        """Hold the lease of `acquire_lease`, without synchronizing a replica."""
        return acquire_lease(self.tables, f"the table {self.name}")

    @property
    def _widened_name(self) -> str:
        return f"kmeans_widened_{sql.compute_digest(self.name)}"

    def _insert_columns(self, path: str, columns: Mapping[str, str], query: str, settings: Settings) -> None:
        target = f"{path} ({', '.join(map(sql.quote_identifier, columns))})" if columns else path
        self.tables.db.insert_select(target, query, {**_BULK_INSERT, **settings})

    def _recover_table(self) -> TableInfo | None:
        """Describe the table. If a widening stopped after its DROP, rename the copy to the table's name first."""
        infos = self.tables.describe(self.name, self._widened_name)
        if infos.keys() == {self._widened_name}:
            self.tables.rename(self._widened_name, self.name)
        return infos.get(self.name) or infos.get(self._widened_name)

    def _get_part(self, tables: Tables) -> "ResultTable":
        return replace(self, tables=tables, name=self.local, cluster=None)

    def list_stored_parts(self) -> list["ResultTable"]:
        """Return the existing tables that hold the rows. Raise `KMeansError` if shard connections are missing."""
        info = self._recover_table()
        if not info:
            return []
        if not info.distributed:
            return [self]
        if not self.tables.db.shards:
            raise KMeansError(f"{self.path} is kept on the shards. Give a connection for each shard.")
        return [part for part in map(self._get_part, self.tables.on_shards) if part._recover_table()]

    def _ensure_part_columns(self, parent: "ResultTable") -> dict[str, str]:
        """Create or widen this table, which is one of the `parts` of `parent`, and return its columns."""
        infos = self.tables.describe(self.name, self._widened_name)
        if not infos:
            self.tables.create(self.name, self.columns, self.layout, if_missing=True)
        elif self.name in infos:
            self._check_layout(infos[self.name])
        if self._widened_name not in infos:
            stored_types = self.tables.query_column_types(self.name)
            if widen_columns(self.tables.db, stored_types, self.columns) == stored_types:
                return stored_types
        with parent.acquire_lease() as lease:
            return self._widen_table(lease)

    def _check_layout(self, info: TableInfo) -> None:
        if info.distributed:
            raise self._build_mismatch_error("is kept on the shards", "Give a connection for each shard")
        stored_key = info.partition_key or "nothing"
        new_key = self.layout.partition_by or "nothing"
        if stored_key.replace("`", "") != new_key.replace("`", ""):
            problem = f"is partitioned by {stored_key}, and these rows by {new_key}"
            raise self._build_mismatch_error(problem, "Write them as before")

    def _widen_table(self, lease: Lease) -> dict[str, str]:
        """Replace the table by a copy with wider columns. ALTER cannot widen a key, and would need more grants."""
        tables = self.tables
        self._recover_table()
        tables.drop(self._widened_name)
        stored_types = tables.query_column_types(self.name)
        columns = widen_columns(tables.db, stored_types, self.columns)
        if columns == stored_types:
            return columns

        def copy_rows(path: str) -> None:
            self._insert_columns(path, stored_types, f"SELECT * FROM {self.path}", {"final": 0})
            lease.check()

        writer = sql.compute_digest(self._widened_name)
        drop_abandoned_tables(tables, writer)
        staging_name = generate_staging_name(writer)
        if not create_atomically(
            tables, self._widened_name, columns, self.layout, copy_rows, staging_name=staging_name
        ):
            raise UnavailableError(f"Another process was widening the columns of {self.path}. Retry the task.")
        lease.check()
        tables.rename_over(self._widened_name, self.name)
        return columns

    def _build_mismatch_error(self, problem: str, advice: str) -> KMeansError:
        return KMeansError(
            f"{self.tables.database}.{self.name} {problem}. {advice}, use another name, "
            "or drop that table if its rows are no longer needed."
        )


@dataclass(frozen=True)
class StagingTable:
    """New rows for `table`, in a table called `name` on the server of each of its parts."""

    table: ResultTable
    name: str

    def query_totals(self, aggregates: Mapping[str, str]) -> dict[str, int]:
        """Return `aggregates` of the staged rows, such as `count()`, summed over the shards."""
        rows = [
            part.tables.db.query_row(sql.build_select(aggregates, part.tables.qualify_name(self.name)), {"final": 0})
            for part in self.table.parts
        ]
        return {key: sum(row[key] for row in rows) for key in aggregates}

    def replace(self) -> None:
        """Replace all rows of `table` with the staged rows, under its lease. Each partition changes atomically."""
        with self.table.acquire_lease() as lease:
            for part in self.table.parts:
                path = part.tables.qualify_name(self.name)
                new_ids = _query_partition_ids(part.tables, self.name)
                obsolete_ids = _query_partition_ids(part.tables, part.name) - new_ids
                commands = [f"REPLACE PARTITION ID {sql.quote_string(id_)} FROM {path}" for id_ in sorted(new_ids)]
                commands += [f"DROP PARTITION ID {sql.quote_string(id_)}" for id_ in sorted(obsolete_ids)]
                if commands:
                    lease.check()
                    part.tables.alter_partitions(part.name, commands, self.name)

    def replace_partition(self, value: int) -> None:
        """Replace the partition `value` of `table` with the staged rows, which must all belong to it."""
        with self.table.acquire_lease() as lease:
            for part in self.table.parts:
                path = part.tables.qualify_name(self.name)
                has_rows = part.tables.db.query_rows(f"SELECT 1 FROM {path} LIMIT 1")
                lease.check()
                command = f"REPLACE PARTITION {value} FROM {path}" if has_rows else f"DROP PARTITION {value}"
                part.tables.alter_partitions(part.name, [command], self.name)

    def append(self) -> None:
        """Add the staged rows to an unpartitioned `table` atomically. The caller holds and checks its lease."""
        for part in self.table.parts:
            command = f"ATTACH PARTITION tuple() FROM {part.tables.qualify_name(self.name)}"
            part.tables.alter_partitions(part.name, [command], self.name)


def _query_partition_ids(tables: Tables, table: str) -> set[str]:
    query = sql.build_select({"id": "_partition_id"}, tables.qualify_name(table), distinct=True)
    return {row["id"] for row in tables.db.query_rows(query, {"final": 0})}
