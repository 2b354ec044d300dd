"""Creates, changes and drops tables and views, and only ever those of this product."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

from airflow_kmeans.clickhouse import settings, sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.deployments import Layout
from airflow_kmeans.clickhouse.failures import PermanentQueryError, UnfinishedError, ignore_refusals
from airflow_kmeans.errors import KMeansError

FORMAT_VERSION = 3
_COMMENT_PREFIX = "airflow-kmeans format "
COMMENT = f"COMMENT '{_COMMENT_PREFIX}{FORMAT_VERSION}'"
_DEFAULT_LAYOUT = Layout()

#: Whose grants and row policies apply when a view reads its tables: the reader's, or its creator's.
Rights = Literal["invoker", "definer"]
_SECURITY_CLAUSES = {"invoker": "SQL SECURITY INVOKER", "definer": "DEFINER = CURRENT_USER SQL SECURITY DEFINER"}


class TableInfo(NamedTuple):
    """A table's row in `system.tables`. `format` is None unless this product created it."""

    format: int | None
    distributed: bool
    partition_key: str


class Tables:
    """
    The product's tables in one database, which it identifies by their comment.

    It configures `db` for that database: see `Connection.configure_for_database`.

    :param database: By default the connection's.
    """

    def __init__(self, db: Connection, database: str | None = None) -> None:
        self.db = db
        database_info = db.get_database(database)
        self.database = database_info.name
        self.deployment = db.configure_for_database(database_info)

    @property
    def on_shards(self) -> list["Tables"]:
        """The same database through each shard connection."""
        return [Tables(shard, self.database) for shard in self.db.shards]

    def qualify_name(self, table: str) -> str:
        """Return the quoted name of `table`, with its database."""
        return sql.quote_identifier(self.database, table)

    def create_database(self) -> None:
        """Create the database if it is missing. Raise `KMeansError` if it would lose or split the results."""
        self.db.check_one_server()
        # Looked up first, because IF NOT EXISTS needs the grant even where there is nothing to create.
        engine = self.db.get_database(self.database).engine
        if not engine:
            self._execute_ddl(f"CREATE DATABASE IF NOT EXISTS {sql.quote_identifier(self.database)}")
        elif engine == "Memory" and not self.db.embedded:  # without a path, an embedded engine has only those
            raise KMeansError(
                f"The database {self.database!r} has the engine Memory, and would lose its tables at a restart. "
                "Store the results elsewhere with the database setting."
            )

    def list_by_prefix(self, prefix: str) -> list[str]:
        """Return the names of the product's tables that start with `prefix`."""
        infos = self._query_infos(f"startsWith(name, {sql.quote_string(prefix)})")
        return [table for table, info in infos.items() if info.format]

    def describe(self, *tables: str) -> dict[str, TableInfo]:
        """Describe those `tables` that exist. Raise `KMeansError` for a user's table, or one of a later format."""
        infos = self._query_infos(f"name IN {sql.format_strings(tables)}")
        for table, info in infos.items():
            if not info.format:
                raise KMeansError(
                    f"{self.database}.{table} was not made by airflow-kmeans, which will not touch it. "
                    "Rename it, or store the results elsewhere with the database setting."
                )
            if info.format > FORMAT_VERSION:
                raise KMeansError(
                    f"{self.database}.{table} is in {_COMMENT_PREFIX}{info.format}, and this release reads format "
                    f"{FORMAT_VERSION}. Upgrade airflow-kmeans."
                )
        return infos

    def filter_existing(self, *tables: str) -> set[str]:
        """Return those `tables` that exist. It raises as `describe` does."""
        return set(self.describe(*tables))

    def query_column_types(self, table: str) -> dict[str, str]:
        """Return the type of each column of `table`."""
        return {row["name"]: row["type"] for row in self.db.query_rows(f"DESCRIBE TABLE {self.qualify_name(table)}")}

    def create(
        self,
        table: str,
        columns: Mapping[str, str],
        layout: Layout | str = _DEFAULT_LAYOUT,
        *,
        if_missing: bool = False,
    ) -> None:
        """Create `table` with the deployment's engine for `layout`, or with the engine that a string names."""
        engine = layout if isinstance(layout, str) else self.deployment.build_engine_sql(layout)
        self._create_table("CREATE TABLE IF NOT EXISTS" if if_missing else "CREATE TABLE", table, columns, engine)

    def create_like(self, table: str, template: str) -> None:
        """Create `table` with the stored definition of `template`. ClickHouse compares two tables' keys as text."""
        self._execute_ddl(
            f"CREATE TABLE {self.qualify_name(table)} AS {self.qualify_name(template)} {COMMENT}", settings.CREATE
        )

    def create_marker(self, table: str) -> None:
        """Create the empty `table` if it is missing. Its existence records a fact."""
        self._create_table("CREATE TABLE IF NOT EXISTS", table, {"unused": "UInt8"}, "Null")

    def create_distributed(
        self, table: str, columns: Mapping[str, str], cluster: str, local: str, *, replace: bool = False
    ) -> None:
        """Create the table that reads `local` on each shard of `cluster`. One that exists stays, unless `replace`."""
        engine = f"Distributed({', '.join(map(sql.quote_string, (cluster, self.database, local)))})"
        self._create_table(
            "CREATE OR REPLACE TABLE" if replace else "CREATE TABLE IF NOT EXISTS", table, columns, engine
        )

    def replace_view(self, view: str, query: str, rights: Rights = "invoker") -> None:
        """Create or replace `view`. Raise `KMeansError` if a user's table has that name."""
        self.describe(view)
        self.replace_known_view(view, query, rights)

    def replace_known_view(
        self, view: str, query: str, rights: Rights = "invoker", columns: Mapping[str, str] = {}
    ) -> None:
        """As `replace_view`, for a name that `describe` has checked. With `columns`, the query is not analysed."""
        head = self.qualify_name(view)
        if columns:
            head += f" ({_format_columns(columns)})"
        self._execute_ddl(f"CREATE OR REPLACE VIEW {head} {_SECURITY_CLAUSES[rights]} AS ({query}) {COMMENT}")

    def create_materialized_view(self, view: str, target: str, query: str) -> None:
        """Create `view`, which adds the result of `query` to `target` at each insert, with the definer's rights."""
        create = f"CREATE MATERIALIZED VIEW IF NOT EXISTS {self.qualify_name(view)} TO {self.qualify_name(target)}"
        self._execute_ddl(f"{create} {_SECURITY_CLAUSES['definer']} AS ({query}) {COMMENT}")

    def add_columns(self, table: str, columns: Mapping[str, str]) -> None:
        """Append those `columns` that `table` lacks."""
        additions = (
            f"ADD COLUMN IF NOT EXISTS {sql.quote_identifier(column)} {column_type}"
            for column, column_type in columns.items()
        )
        try:
            self.alter(table, ", ".join(additions))
        except UnfinishedError:
            if not columns.keys() <= self.query_column_types(table).keys():
                raise

    def mark_as_migrated(self, table: str) -> None:
        """Record that the table is in this release's format, after which earlier releases refuse it."""
        self.alter(table, f"MODIFY {COMMENT}")

    def alter(self, table: str, changes: str) -> None:
        """Apply `changes` to a `table` that `describe` has checked, and wait for the active replicas."""
        self._execute_ddl(f"ALTER TABLE {self.qualify_name(table)} {changes}")

    def alter_partitions(self, table: str, commands: Iterable[str], source: str = "") -> None:
        """
        Run REPLACE, ATTACH and DROP PARTITION commands, and wait for the active replicas.

        :param source: The table that the commands copy from. ClickHouse copies only the answering replica's parts.
        """
        commands = list(commands)
        if not self.deployment.replicates_parts:
            if commands:
                self.alter(table, ", ".join(commands))
            return
        with self.use_synchronized_replica(*filter(None, [source])):
            for command in commands:  # one in each statement, because UNFINISHED would skip the later commands
                with suppress(UnfinishedError):
                    self.alter(table, command)

    @contextmanager
    def use_synchronized_replica(self, *tables: str) -> Iterator[None]:
        """Send all requests to one replica, after it has fetched every part of those `tables` that exist."""
        if not self.deployment.replicates_parts:
            yield
            return
        with self.db.pin_replica():
            for table in tables:
                with ignore_refusals("UNKNOWN_TABLE"):
                    self.db.execute_statement(f"SYSTEM SYNC REPLICA {self.qualify_name(table)} LIGHTWEIGHT")
            yield

    def delete(self, table: str, condition: str) -> None:
        """Delete the rows of `table` that match the SQL `condition`."""
        try:
            self._execute_ddl(f"DELETE FROM {self.qualify_name(table)} WHERE {condition}")
        except UnfinishedError:  # an inactive replica and a failed mutation have the same error code
            remaining_query = f"SELECT 1 FROM {self.qualify_name(table)} WHERE {condition} LIMIT 1"
            if self.db.query_rows(remaining_query, {**self.deployment.read, "final": 0}):
                raise

    def rename(self, table: str, new_name: str) -> None:
        """Rename `table` to `new_name`, which must not exist."""
        self._execute_ddl(f"RENAME TABLE {self.qualify_name(table)} TO {self.qualify_name(new_name)}")

    def rename_over(self, table: str, target: str) -> None:
        """Replace `target` with `table`. Unless the database is Atomic, the name is briefly missing."""
        if self.db.get_database(self.database).engine == "Atomic":
            self._execute_ddl(f"EXCHANGE TABLES {self.qualify_name(table)} AND {self.qualify_name(target)}")
            self.drop_known(table)
        else:
            self.drop_known(target)
            self.rename(table, target)

    def merge(self, table: str) -> None:
        """Merge each partition of `table` into one part."""
        with suppress(UnfinishedError):
            self._execute_ddl(f"OPTIMIZE TABLE {self.qualify_name(table)} FINAL")

    def drop(self, *tables: str) -> None:
        """Drop those of the tables that exist."""
        if tables:
            self.drop_known(*self.describe(*tables))

    def drop_by_prefix(self, prefix: str) -> None:
        """Drop the product's tables whose names start with `prefix`."""
        self.drop_known(*self.list_by_prefix(prefix))

    def drop_known(self, *tables: str) -> None:
        """Drop tables that are known to be the product's, without a query to check that."""
        if tables:
            self._drop_tables("DROP TABLE IF EXISTS", sorted(tables))

    def drop_in_order(self, *tables: str) -> None:
        """As `drop_known`, but stop with UNKNOWN_TABLE at the first table that does not exist."""
        self._drop_tables("DROP TABLE", tables)

    def _drop_tables(self, verb: str, tables: Sequence[str]) -> None:
        # An older embedded engine never releases a table whose insert failed, so SYNC would wait for ever.
        # Nor may it wait on replicas, where a query that could not be cancelled may be using the table.
        is_synchronous = self.db.client.min_version("26.12") if self.db.embedded else not self.deployment.has_replicas
        statement = f"{verb} {', '.join(map(self.qualify_name, tables))}"
        self._execute_ddl(f"{statement} SYNC" if is_synchronous else statement)

    def _execute_ddl(self, statement: str, extra_settings: settings.Settings = {}) -> None:
        """Run DDL or a DELETE. The limits on a drop are lifted only when hit, since a profile may forbid that."""
        # With the settings of a read, because REPLACE PARTITION copies only the parts that its replica knows.
        ddl_settings = {**self.deployment.read, **self.deployment.change, **extra_settings}
        try:
            self.db.execute_statement(statement, ddl_settings)
        except PermanentQueryError as error:
            if error.reason != "TABLE_SIZE_EXCEEDS_MAX_DROP_SIZE_LIMIT":
                raise
            self.db.execute_statement(statement, {**ddl_settings, **settings.ANY_SIZE})

    def _create_table(self, verb: str, table: str, columns: Mapping[str, str], engine: str) -> None:
        definitions = _format_columns(columns)
        self._execute_ddl(
            f"{verb} {self.qualify_name(table)} ({definitions}) ENGINE = {engine} {COMMENT}", settings.CREATE
        )

    def _query_infos(self, condition: str) -> dict[str, TableInfo]:
        rows = self.db.query_rows(
            f"SELECT name, toUInt32OrNull(extract(comment, '^{_COMMENT_PREFIX}([0-9]+)$')) AS format, "
            "toBool(engine = 'Distributed') AS distributed, partition_key "
            f"FROM system.tables WHERE database = {sql.quote_string(self.database)} AND {condition}"
        )
        return {row.pop("name"): TableInfo(**row) for row in rows}


def _format_columns(columns: Mapping[str, str]) -> str:
    return ", ".join(f"{sql.quote_identifier(column)} {column_type}" for column, column_type in columns.items())
