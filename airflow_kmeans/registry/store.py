"""Creates, migrates, reads and writes the stored tables of one database."""

import copy
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.failures import PermanentQueryError
from airflow_kmeans.clickhouse.leases import Lease, acquire_lease
from airflow_kmeans.clickhouse.tables import FORMAT_VERSION, Tables
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.registry.schema import (
    CANDIDATES,
    CLUSTERS,
    FLOWS,
    MODELS,
    PUBLISHED,
    RUNS,
    STEPS,
    TABLES,
    TIME,
    Table,
)

log = logging.getLogger(__name__)

Row = dict[str, Any]

# Other processes do not need these rows immediately, and each INSERT creates a part on disk.
_BUFFERED_TABLES = (RUNS, STEPS, CANDIDATES)
# In the order of their inserts: a version exists only once it is whole, and is published only once it exists.
_COLLECTED_TABLES = (CLUSTERS, FLOWS, MODELS, PUBLISHED)

#: Follows the family's name in the name of a group's model.
FAMILY_SEPARATOR = ":"
# A group's name is cut after this many characters, which may be before its separator.
_MAX_LEASE_NAME_LENGTH = 180


class Subquery(NamedTuple):
    """
    One of the queries of `Store.read_together`.

    :param columns: The SQL of each result column, by its key. None may be Nullable.
    :param build_sql: Returns the query, given its SELECT list.
    """

    columns: Mapping[str, str]
    build_sql: Callable[[str], str]


@dataclass
class _WriteBuffer:
    """
    The rows that have not been inserted yet, by table name and key.

    :param lease: That of `Store.collect_inserts`, while it is active.
    """

    rows: dict[str, dict[tuple[Any, ...], Mapping[str, Any]]] = field(default_factory=dict)
    lease: Lease | None = None
    depth: int = 0
    flushed_at: float = 0.0

    def add_rows(self, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
        key_columns = table.key.split(", ")
        self.rows.setdefault(table.name, {}).update((tuple(map(row.get, key_columns)), row) for row in rows)


class Store:
    """
    The stored tables of one database. Reading changes nothing, and the first write creates or migrates them.

    :param database: By default the connection's.
    :param flush_interval_seconds: Under `buffer_writes`, a write flushes the buffer after this time.
    :raises KMeansError: If one of the tables belongs to the user or has a later format.
    """

    def __init__(self, db: Connection, database: str | None = None, *, flush_interval_seconds: float = 2.0) -> None:
        self.db = db
        self.tables = Tables(db, database)
        self._flush_interval_seconds = flush_interval_seconds
        self.database = self.tables.database
        existing_tables = self.tables.describe(*(table.name for table in TABLES))
        self._formats = {table: info.format or 0 for table, info in existing_tables.items()}
        self._buffer = _WriteBuffer()

    def with_connection(self, db: Connection) -> "Store":
        """Return the same store through `db`, a copy of its connection with other limits or tags."""
        other = copy.copy(self)
        other.db = db
        other.tables = Tables(db, self.database)
        return other

    def create(self) -> None:
        """Create the tables that are missing, and migrate those of an earlier format. Each step is safe to repeat."""
        self.tables.create_database()
        for table in TABLES:
            if table.name not in self._formats:
                self.tables.create(table.name, table.definitions, table.layout, if_missing=True)
                self._formats[table.name] = FORMAT_VERSION
        if outdated := [table for table in TABLES if self._formats[table.name] < FORMAT_VERSION]:
            # Replicas refuse two ALTERs of a table at once.
            with acquire_lease(self.tables, "the migration of the stored tables"):
                for table in outdated:
                    if columns := table.build_added_definitions(self._formats[table.name]):
                        self.tables.add_columns(table.name, columns)
                    self.tables.mark_as_migrated(table.name)
                    self._formats[table.name] = FORMAT_VERSION

    def write(self, table: Table, *rows: Mapping[str, Any]) -> None:
        """Insert `rows`, which all have the same columns, into `table`. Readers see all of them or none."""
        if not rows:
            return
        self.create()
        if self._buffer.lease and table in _COLLECTED_TABLES:
            self._buffer.add_rows(table, rows)
            return
        if not (self._buffer.depth and table in _BUFFERED_TABLES):
            self._insert(table, rows)
            return
        self._buffer.add_rows(table, rows)
        if time.monotonic() - self._buffer.flushed_at > self._flush_interval_seconds:
            self.flush(*_BUFFERED_TABLES)
            self._buffer.flushed_at = time.monotonic()

    @contextmanager
    def buffer_writes(self) -> Iterator[None]:
        """Buffer the writes of runs, steps and scores until the flush interval ends or their table is read."""
        if not self._buffer.depth:
            self._buffer.flushed_at = time.monotonic()
        self._buffer.depth += 1
        try:
            yield
        finally:
            self._buffer.depth -= 1
            if not self._buffer.depth:
                try:
                    self.flush(*_BUFFERED_TABLES)
                except KMeansError as error:  # this must hide neither a published model nor the run's own error
                    log.warning("The last steps and the status of the run were not stored. %s", error)

    @contextmanager
    def collect_inserts(self, lease: Lease) -> Iterator[None]:
        """
        Collect the writes of versions and pointers, and insert them under `lease` with one statement for each table.

        That happens when the block ends without an error, or before one of those tables is read or changed.
        """
        self._buffer.lease = lease
        try:
            yield
            self._flush_collected()
        finally:
            self._buffer.lease = None
            for table in _COLLECTED_TABLES:
                self._buffer.rows.pop(table.name, None)

    def write_now(self, table: Table, *rows: Mapping[str, Any]) -> None:
        """Insert `rows` before returning, even under `collect_inserts`."""
        self.flush(table)
        self._insert(table, rows)

    def flush(self, *tables: Table) -> None:
        """Insert the buffered or collected rows of `tables`."""
        for table in tables:
            if table in _COLLECTED_TABLES:
                self._flush_collected()
            elif rows := self._buffer.rows.pop(table.name, None):
                self._insert(table, list(rows.values()))

    def _flush_collected(self) -> None:
        for table in _COLLECTED_TABLES:
            if self._buffer.lease and table.name in self._buffer.rows:
                self._buffer.lease.check()
                self._insert(table, list(self._buffer.rows[table.name].values()))
                del self._buffer.rows[table.name]  # only now, so that no later table is written without these rows

    def _insert(self, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
        path = self.tables.qualify_name(table.name)
        if self.tables.deployment.has_replicas:
            latest_rows = self.tables.deployment.build_latest_rows_sql(path)
            written_at = f"toUnixTimestamp64Micro({_build_later_time_sql('max(written_at)')})"
            timestamp = self.db.query_row(f"SELECT {written_at} AS written_at FROM {latest_rows}", {"final": 0})
            rows = [{**row, **timestamp} for row in rows]
        self.db.insert(path, table.fields | {"written_at": TIME}, rows)

    def read(self, table: Table, columns: str, *, where: str = "1", tail: str = "", **equal: str | int) -> list[Row]:
        """
        Return `columns` of the current rows of `table` that meet `where` and have the values `equal`.

        :param tail: The clauses after WHERE.
        :return: No rows if the table has not been created yet.
        """
        if not self._formats:
            return []
        self.flush(table)
        if columns == "*":  # pyarrow would import pandas to read `written_at`
            columns = ", ".join(table.fields)
        try:
            return self.db.query_rows(f"{self.build_select(table, columns, where=where, **equal)} {tail}")
        except PermanentQueryError as error:
            # system.tables omits a table without a grant too. Only the query tells that from a missing table.
            if table.name in self._formats or error.reason != "UNKNOWN_TABLE":
                raise
            return []

    def read_together(self, subqueries: Mapping[str, Subquery]) -> dict[str, list[Row]]:
        """Return the unordered rows of each of `subqueries` from one statement. Buffered rows are not included."""
        relations = []
        arrays = {}
        for key, subquery in subqueries.items():
            # One aggregate for all columns, because `groupArray` of a sparse column does not keep the row order.
            rows = f"groupArray(tuple({', '.join(subquery.columns.values())})) AS {key}_tuples"
            relations.append(f"({subquery.build_sql(rows)}) AS {key}")
            for index, column in enumerate(subquery.columns, start=1):
                arrays[f"{key}_{column}"] = f"tupleElement({key}.{key}_tuples, {index})"
        select_list = ", ".join(f"{array} AS {alias}" for alias, array in arrays.items())
        result = self.db.query_row(f"SELECT {select_list}\nFROM " + "\nCROSS JOIN ".join(relations))
        return {
            key: [
                dict(zip(subquery.columns, values, strict=True))
                for values in zip(*(result[f"{key}_{column}"] for column in subquery.columns), strict=True)
            ]
            for key, subquery in subqueries.items()
        }

    def build_subquery(self, table: Table, *columns: str, where: str, **expressions: str) -> Subquery:
        """Return the `Subquery` for `columns` and `expressions` of the current rows of `table` that meet `where`."""
        selected = {column: column for column in columns} | expressions
        return Subquery(selected, lambda select_list: self.build_select(table, select_list, where=where))

    def build_select(self, table: Table, columns: str, *, where: str = "1", **equal: str | int) -> str:
        """Return the query for a table's current rows. Columns that await a migration read as their defaults."""
        missing_columns = table.get_added_columns(self._formats.get(table.name, FORMAT_VERSION))
        defaults = ", ".join(
            f"CAST({column.default}, '{column.type}') AS {name}" for name, column in missing_columns.items()
        )
        latest_rows = self.tables.deployment.build_latest_rows_sql(self.tables.qualify_name(table.name))
        rows = f"FROM {latest_rows} WHERE {sql.join_conditions(_build_equality_sql(equal), where)}"
        return f"WITH {defaults} SELECT {columns} {rows}" if missing_columns else f"SELECT {columns} {rows}"

    def update(self, table: Table, changes: Mapping[str, str], *, where: str = "1", **equal: str | int) -> None:
        """Write the rows that have the values `equal` again, with some columns replaced by SQL expressions."""
        self.create()
        self.flush(table)
        columns = {column: column for column in table.fields} | {
            "written_at": _build_later_time_sql("written_at"),
            **changes,
        }
        target = f"{self.tables.qualify_name(table.name)} ({', '.join(columns)})"
        query = self.build_select(table, ", ".join(columns.values()), where=where, **equal)
        self.db.insert_select(target, query, is_bulk=False)

    def delete(self, table: Table, *, where: str = "1", **equal: str | int) -> None:
        """Delete the rows of `table` that meet `where` and have the values `equal`."""
        self.flush(table)
        self.tables.delete(table.name, sql.join_conditions(_build_equality_sql(equal), where))

    def acquire_lease(self, name: str) -> AbstractContextManager[Lease]:
        """Hold the lease on the model `name`, which is required to add, publish or prune a version."""
        return acquire_lease(self.tables, get_lease_name(name))


def get_lease_name(name: str) -> str:
    """Return the name of the lease on the model `name`. A family and all its groups have the same."""
    return name.partition(FAMILY_SEPARATOR)[0][:_MAX_LEASE_NAME_LENGTH]


def _build_later_time_sql(time_sql: str) -> str:
    """Return SQL for the present, or for just after `time_sql`. Replicas' clocks differ, and a later write must win."""
    return f"greatest(now64(6, 'UTC'), {time_sql} + toIntervalMicrosecond(1))"


def _build_equality_sql(equal: Mapping[str, str | int]) -> str:
    return sql.join_conditions(
        *(f"{key} = {sql.quote_string(value) if isinstance(value, str) else value}" for key, value in equal.items())
    )
