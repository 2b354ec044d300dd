"""Incremental group means: a materialized view adds each insert to a table of sums, which a recount corrects."""

import logging
import re
import time

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.deployments import Layout
from airflow_kmeans.clickhouse.leases import Lease
from airflow_kmeans.clickhouse.results import ResultTable
from airflow_kmeans.clickhouse.shards import check_shard_connections
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.errors import KMeansError, UnavailableError
from airflow_kmeans.group_means.deduplication import read_deduplication
from airflow_kmeans.group_means.definition import Definition

log = logging.getLogger(__name__)

_MAX_COMPARISONS = 40
_INSERT_TIMEOUT_SECONDS = 3600
_AGGREGATE_COLUMNS = {
    "sums": "AggregateFunction(sumForEach, Array(Float64))",
    "rows": "SimpleAggregateFunction(sum, Int64)",
    "checksum": "SimpleAggregateFunction(sumWithOverflow, UInt64)",
    "unreadable_rows": "SimpleAggregateFunction(sum, Int64)",
}


class GroupSums:
    """The sum of each group's vectors, kept on the servers that hold the source's rows."""

    def __init__(self, tables: Tables, definition: Definition) -> None:
        location = definition.location
        slug = sql.slugify(definition.name)
        if location.cluster and not tables.db.shards:
            raise KMeansError(
                f"The source {location.table} is Distributed, so its sums are stored on the shards. "
                "Pass a connection for each shard in shards."
            )
        check_shard_connections(tables.db, tables.database, location)
        self.definition = definition
        self.source = location.local or location.table
        self.view_name = f"kmeans_feed_{slug}"
        self.keys = dict(zip(definition.build_keys_sql(sql.quote_identifier), definition.keys.values(), strict=True))
        name = f"kmeans_sums_{slug}"
        layout = Layout(order_by=", ".join(self.keys), aggregating=True, settings=definition.deduplication)
        table_name = f"kmeans_all_sums_{slug}" if location.cluster else name
        self.table = ResultTable(tables, table_name, self.keys | _AGGREGATE_COLUMNS, layout, name, location.cluster)

    def check_source(self) -> dict[str, int]:
        """Return the source's deduplication settings. Raise `KMeansError` if the sums cannot follow its changes."""
        shard_settings = []
        for part in self.table.parts:
            query = (
                "SELECT database, name, engine, engine_full, database = currentDatabase() AS current FROM system.tables"
            )
            matches = [
                row
                for row in part.tables.db.query_rows(query)
                if self.source
                in (
                    sql.quote_identifier(row["database"], row["name"]),
                    row["current"] and sql.quote_identifier(row["name"]),
                )
            ]
            engine = matches[0]["engine"] if matches else "missing table"
            engine_pattern = "(Replicated|Shared)?MergeTree" if part.tables.deployment.has_replicas else "MergeTree"
            if not re.fullmatch(engine_pattern, engine):
                raise KMeansError(
                    f"Incremental means follow the inserts into a plain MergeTree table, and {self.source} is a "
                    f"{engine}. Its rows can change without an insert on this server. Leave out incremental."
                )
            shard_settings.append(read_deduplication(part.tables.db, self.source, matches[0]["engine_full"]))
        if any(settings != shard_settings[0] for settings in shard_settings):
            raise KMeansError(f"The deduplication settings of {self.source} differ between shards. Make them equal.")
        return shard_settings[0]

    def synchronize_sums(self, lease: Lease) -> None:
        """Start the materialized view if it is missing, and make the sums equal to the source's."""
        self.table.ensure_columns()
        for part in self.table.parts:
            if part.tables.filter_existing(self.view_name):
                if not self._detect_difference(part):
                    continue
            else:
                lease.check()
                part.tables.create_materialized_view(self.view_name, part.name, self._build_sums_sql())
            # A full recount, because subtracting a deleted 1e20 would not restore the precision lost in adding it.
            log.info("Counting the rows of %s", self.source)
            with part.stage_rows(self._build_sums_sql()) as staging:
                lease.check()
                staging.replace()
            self._detect_difference(part, correction_lease=lease)

    def drop_tables(self) -> None:
        """Drop the materialized view, then the sums: an insert fails if it finds a view whose target is gone."""
        for part in self.table.parts:
            part.tables.drop(self.view_name)
            _wait_for_inserts(part.tables.db)
            part.tables.drop(part.name)
        self.table.tables.drop(self.table.name)

    def build_means_sql(self) -> str:
        """Return the view's query on the sums table."""
        columns = {key: key for key in self.keys} | {"mean": "sumForEachMerge(sums) / sum(rows)", "rows": "sum(rows)"}
        unreadable = f"(SELECT sum(unreadable_rows) FROM {self.table.path}) != 0"
        return self.definition.build_means_sql(self.table.path, columns, "1", unreadable)

    def _detect_difference(self, part: ResultTable, correction_lease: Lease | None = None) -> bool:
        """
        Return True if the sums differ from the source's. With `correction_lease`, add the difference to them.

        ClickHouse cannot read two tables at one instant, so an insert may have reached one and not yet the other.
        Such a difference is transient, so a difference counts only when two comparisons return it.
        """
        previous_totals = []
        for _ in range(_MAX_COMPARISONS):
            _wait_for_inserts(part.tables.db)
            with part.stage_rows(
                self._build_difference_sql(part), {**part.tables.deployment.read, "final": 0}
            ) as staging:
                totals = staging.query_totals(
                    {"groups": "count()", "rows": "sum(rows)", "hash": "sumWithOverflow(checksum)"}
                )
                if not totals["groups"]:
                    return False
                if totals in previous_totals:
                    if correction_lease:
                        correction_lease.check()
                        staging.append()
                    return True
            previous_totals.append(totals)
        raise UnavailableError(f"{self.source} changed during each of {_MAX_COMPARISONS} comparisons. Retry later.")

    def _build_sums_sql(self) -> str:
        """
        Return the query for the source's sums. It runs inside the user's inserts, so it must never throw.

        COLUMNS matches nothing for a column that was renamed, and ClickHouse ignores the unused branch of a constant
        `if`. Rows that cannot be read are only counted.
        """
        definition = self.definition
        aliases = {column: f"_km_in_{index}" for index, column in enumerate([*definition.keys, *definition.lengths])}
        inputs = {
            alias: f"tuple(COLUMNS({sql.quote_string(f'^{re.escape(column)}$')}), NULL).1"
            for column, alias in aliases.items()
        }
        read = aliases.__getitem__

        def build_guarded_sql(value: str, column_type: str) -> str:
            return f"if(_km_readable, {value}, defaultValueOfTypeName({sql.quote_string(column_type)}))"

        steps = {
            "_km_readable": definition.build_readable_sql(read),
            "_km_vector": build_guarded_sql(definition.build_vector_sql(read), "Array(Float64)"),
        }
        columns = {
            key: build_guarded_sql(value, self.keys[key]) for key, value in definition.build_keys_sql(read).items()
        } | {
            "sums": "sumForEachState(_km_vector)",
            "rows": "toInt64(count())",
            "checksum": f"sumWithOverflow(cityHash64(toString(tuple({', '.join(self.keys)})), _km_vector))",
            "unreadable_rows": "toInt64(countIf(NOT _km_readable))",
        }
        return (
            f"WITH {_format_select_list(steps)}\nSELECT {_format_select_list(columns)}\n"
            f"FROM (SELECT {_format_select_list(inputs)} FROM {self.source})\n"
            f"WHERE if(_km_readable, {definition.build_valid_sql(read)}, 1) GROUP BY {', '.join(self.keys)}"
        )

    def _build_difference_sql(self, part: ResultTable) -> str:
        keys = ", ".join(self.keys)
        sides = " UNION ALL ".join(
            f"SELECT {keys}, finalizeAggregation(sums) * {sign} AS vector, rows * {sign} AS count, "
            f"toUInt64(toInt64(checksum) * {sign}) AS hash FROM {side}"
            for side, sign in [(f"({self._build_sums_sql()})", 1), (part.path, -1)]
        )
        return (
            f"SELECT {keys}, sumForEachState(vector), sum(count), sumWithOverflow(hash), 0 FROM ({sides})\n"
            f"GROUP BY {keys} HAVING sum(count) != 0 OR sumWithOverflow(hash) != 0"
        )


def _format_select_list(expressions: dict[str, str]) -> str:
    return ", ".join(f"{value} AS {alias}" for alias, value in expressions.items())


def _wait_for_inserts(db: Connection) -> None:
    """
    Wait for the inserts that are running now: one that began before the view existed does not feed it.

    Any insert counts, because one into another table can reach the source through a view of the user's.
    """

    def query_running_inserts() -> set[str]:
        is_user_insert = "query_kind IN ('Insert', 'AsyncInsertFlush') AND NOT startsWith(query_id, 'kmeans-')"
        return {
            row["query_id"] for row in db.query_rows(f"SELECT query_id FROM system.processes WHERE {is_user_insert}")
        }

    pending_ids = query_running_inserts()
    deadline = time.monotonic() + _INSERT_TIMEOUT_SECONDS
    while pending_ids:
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"The insert {min(pending_ids)} has run for over {_INSERT_TIMEOUT_SECONDS} s. Retry later."
            )
        time.sleep(0.1)
        pending_ids &= query_running_inserts()
