"""Describes the user's table or query: its location, column types, filter and size."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Unpack

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.failures import PermanentQueryError
from airflow_kmeans.clickhouse.location import Location
from airflow_kmeans.clickhouse.scratch import count_stored_rows
from airflow_kmeans.errors import KMeansError, SourceNotFoundError
from airflow_kmeans.features.encodings import is_number
from airflow_kmeans.features.inputs import Input, build_input_sql, build_table_sql, wrap_user_sql
from airflow_kmeans.features.relation import PointRelation, build_weight_condition
from airflow_kmeans.features.space import Space
from airflow_kmeans.period import Period
from airflow_kmeans.record import Record
from airflow_kmeans.spec import Feature, KMeansSpec, Query, StartRows

_QUERY = "Query"
# Up to this size, an estimate of the filtered rows would change no decision and is not worth a statement.
_MAX_ROWS_WITHOUT_ESTIMATE = 20_000
_MAX_ROWS_TO_COUNT = 100_000
_MAX_LISTED_NAMES = 30
_STRING = r"'((?:[^'\\]|\\.)*)'"


class Source(Record):
    """
    Rows to read: the user's table or query, or a snapshot of it.

    :param name: The name in messages.
    :param condition: The spec's filter and the window, as SQL.
    :param types: The type of each input, which is a column or an expression of the user's table, by its SQL.
    :param copies: In a snapshot, the column that holds each input.
    :param size: An estimate of the rows that one scan reads.
    :param stored_rows: The row count of the whole table, or 0 if its metadata has none.
    :param columns: The type of each column that a feature's SQL mentions.
    :param time_zone: The session's, which applies to times without a zone of their own.
    :param release: The server's major and minor version.
    """

    name: str
    location: Location
    engine: str
    condition: str
    types: dict[str, str]
    copies: dict[str, str] = {}
    size: int
    stored_rows: int = 0
    columns: dict[str, str] = {}
    time_zone: str = "UTC"
    release: tuple[int, int] = (0, 0)

    @property
    def is_query(self) -> bool:
        """Whether each read evaluates the user's query."""
        return self.engine == _QUERY and not self.copies

    def read(self, column: Input) -> str:
        """Return the SQL for `column`, which is a feature, a column name or a condition."""
        return self.copies.get(build_input_sql(column), build_input_sql(column))

    def read_weight(self, column: str | None) -> str | None:
        """Return SQL for a row's weight in `column`, which is NaN for NULL, or None without a column."""
        return column and f"ifNull(toFloat64({self.read(column)}), nan)"

    def build_relation(self, space: Space, weight_column: str | None) -> PointRelation:
        """Return the usable rows as points in `space`."""
        weight = self.read_weight(weight_column)
        condition = sql.join_conditions(
            self.condition, space.build_valid_sql(self.read), build_weight_condition(weight)
        )
        return PointRelation(
            self.location, condition, space.build_point(self.read), self.size, weight, release=self.release
        )

    def get_type(self, column: Input) -> str:
        """Return the ClickHouse type of the input `column`."""
        return self.types[build_input_sql(column)]

    def check_reachable(self, db: Connection) -> None:
        """Raise an `UnavailableError` unless every shard answers."""
        if self.location.cluster:
            count_stored_rows(db, self.location)

    def build_select(
        self,
        columns: Mapping[str, str],
        *,
        definitions: Mapping[str, str] = {},
        where: str = "1",
        **clauses: Unpack[sql.Clauses],
    ) -> str:
        """Return a query for `columns` over the rows that meet the source's `condition` and `where`."""
        where = sql.join_conditions(self.condition, where)
        return sql.build_select(columns, self.location.table, definitions=definitions, where=where, **clauses)


def list_spec_inputs(spec: KMeansSpec) -> list[Input]:
    """Return the inputs that a run of `spec` reads from its source."""
    profile = spec.profile
    start = spec.init if isinstance(spec.init, StartRows) else None
    others = [spec.id_column, spec.weight, profile.longitude, profile.latitude, *profile.columns, start]
    others.append(spec.window.column if spec.window else None)
    return [*spec.features, *filter(None, others)]


def open_training_source(db: Connection, spec: KMeansSpec, period: Period | None, by: Sequence[str] = ()) -> Source:
    """Return `open_source` for the inputs of `spec` and the columns `by`. A weight that is no number is an error."""
    source = open_source(db, spec.source, [*list_spec_inputs(spec), *by], where=spec.where, period=period)
    if spec.weight and not is_number(source.get_type(spec.weight)):
        weight_type = source.get_type(spec.weight)
        raise KMeansError(f"The weight column {spec.weight!r} has the type {weight_type}. Use a number column.")
    return source.replace(name=spec.file or source.name)


def build_no_rows_error(spec: KMeansSpec, period: Period | None) -> KMeansError:
    """Return the error for a source that has no rows within the filter of `spec` and within `period`."""
    filters = " and ".join(filter(None, [spec.where and f"where {spec.where}", f"with {period}" if period else None]))
    problem = f"has no rows {filters}" if filters else "has no rows"
    return KMeansError(f"{_format_subject(spec.file or spec.source)} {problem}, so there is nothing to cluster.")


def open_source(
    db: Connection,
    name: str | Query,
    inputs: Iterable[Input],
    *,
    where: str | None = None,
    period: Period | None = None,
) -> Source:
    """
    Validate the table or query `name` and its `inputs` without reading its rows.

    :param where: The user's filter.
    :param period: Restricts the rows to this window.
    :raises SourceNotFoundError: If there is no such table.
    :raises KMeansError: If a column is missing or has a reserved name, or the SQL is invalid.
    """
    inputs = list(inputs)
    source, columns = _describe_query(db, name) if isinstance(name, Query) else _describe_table(db, name)
    column_names = [name for item in inputs for name in (item.columns if isinstance(item, Feature) else [item])]
    for column in [*column_names, period.column if period else None]:
        if not isinstance(column, str) or column in columns:
            continue
        if not _is_subcolumn(column, columns):
            message = f"{_format_subject(name)} has no column {column!r}. {suggest_name(column, columns)}"
            if not (db.embedded or source.is_query):
                message += " A column without a SELECT grant is hidden too."
            raise KMeansError(message)
        columns[column] = _describe_subcolumn(db, source, column)
    if reserved := [column for column in columns if column.startswith(sql.ALIAS_PREFIX)]:
        raise KMeansError(f"The column {reserved[0]!r} starts with {sql.ALIAS_PREFIX}, which is reserved. Rename it.")

    condition = sql.join_conditions(
        where and wrap_user_sql(where), period.build_condition(columns[period.column]) if period else None
    )
    source = source.replace(condition=condition)
    expressions = list(dict.fromkeys(map(build_input_sql, inputs)))
    query = source.build_select({str(index): expression for index, expression in enumerate(expressions)})
    types = dict(zip(expressions, (row["type"] for row in db.query_rows(f"DESCRIBE ({query})")), strict=True))
    features = [item for item in inputs if isinstance(item, Feature)]
    if source.location.cluster:
        size = _estimate_sharded_size(db, source, period, columns[period.column] if period else "")
    else:
        size = _estimate_size(db, source, query)
    return source.replace(types=types, size=size, columns=_filter_referenced_columns(columns, features))


def query_readable_columns(db: Connection, source: str | Query) -> dict[str, str]:
    """Return the type of each column of `source` that the user may read."""
    if isinstance(source, Query):
        query = f"DESCRIBE (SELECT * FROM {build_table_sql(source)})"
    else:
        query = _build_columns_query(source)
    return {row["name"]: row["type"] for row in db.query_rows(query)}


@contextmanager
def use_database(db: Connection, database: str | None) -> Iterator[None]:
    """Resolve unqualified table names in `database` inside the block. None leaves the connection as it is."""
    if not database or database == db.get_database(None).name:
        yield
        return
    # An embedded client stays in its last database when the attribute is None.
    previous = db.get_database(None).name if db.embedded else db.client.database
    db.client.database = database
    try:
        yield
    finally:
        db.client.database = previous


def _is_subcolumn(name: str, columns: Mapping[str, str]) -> bool:
    """Return True if `name` is a path into one of the JSON or Tuple `columns`."""
    return any(
        name.startswith(f"{column}.") and re.match(r"(Nullable\()?(JSON|Tuple)", column_type)
        for column, column_type in columns.items()
    )


def _describe_subcolumn(db: Connection, source: Source, name: str) -> str:
    """Return the type of a subcolumn. A JSON path without a declared type is an error."""
    query = f"DESCRIBE (SELECT {sql.quote_identifier(name)} FROM {source.location.table})"
    column_type: str = db.query_row(query)["type"]
    if column_type.startswith("Dynamic"):
        cast = f"CAST({sql.quote_identifier(name)}, 'Nullable(Float64)')"
        raise KMeansError(
            f'The JSON path {name!r} has no declared type. Cast it, as in Feature(expression="{cast}") or in a '
            "Query, or declare the path's type in the JSON column."
        )
    return column_type


def suggest_name(requested: str, names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `names` to `requested`, or else lists them."""
    by_lower_case = {name.lower(): name for name in names}
    if matches := difflib.get_close_matches(requested.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[matches[0]]!r}?"
    listed = list(by_lower_case.values())
    if len(listed) > _MAX_LISTED_NAMES:
        listed[_MAX_LISTED_NAMES:] = ["..."]
    return f"It has {', '.join(listed)}."


def _format_subject(source: str | Query) -> str:
    return "The query" if isinstance(source, Query) else source


def _build_database_condition(database: str | None) -> str:
    return f"database = {sql.quote_string(database) if database else 'currentDatabase()'}"


def build_table_condition(name: str) -> str:
    """Return the condition that selects the table `name` in a system table with `database` and `table`."""
    database, table = sql.split_table(name)
    return f"{_build_database_condition(database)} AND table = {sql.quote_string(table)}"


def _build_columns_query(name: str) -> str:
    """Return the query for the columns of the table `name`. DESCRIBE TABLE would need a grant on all of them."""
    return (
        f"SELECT name, type FROM system.columns WHERE {build_table_condition(name)} "
        "AND default_kind != 'EPHEMERAL' ORDER BY position"
    )


def _build_unfiltered_source(
    db: Connection, name: str | Query, location: Location, engine: str, row_count: int, time_zone: str
) -> Source:
    major, minor = map(int, str(db.client.server_version).split(".")[:2])
    return Source(
        name=str(name),
        location=location,
        engine=engine,
        condition="1",
        types={},
        size=row_count,
        stored_rows=row_count,
        time_zone=time_zone,
        release=(major, minor),
    )


def _describe_query(db: Connection, query: Query) -> tuple[Source, dict[str, str]]:
    time_zone = db.query_row("SELECT timezone() AS zone")["zone"]
    source = _build_unfiltered_source(db, query, Location(table=build_table_sql(query)), _QUERY, 0, time_zone)
    return source, query_readable_columns(db, query)


def _describe_table(db: Connection, name: str) -> tuple[Source, dict[str, str]]:
    """Return the table `name` without inputs, and the types of its readable columns, from one statement."""
    database, table = sql.split_table(name)
    tables = f"FROM system.tables WHERE {_build_database_condition(database)}"
    rows = db.query_rows(
        "SELECT database, engine, engine_full, total_rows, timezone() AS zone, "
        f"(SELECT groupArray([name, type]) FROM ({_build_columns_query(name)})) AS readable_columns "
        f"{tables} AND name = {sql.quote_string(table)}"
    )
    if not rows:
        others = [row["name"] for row in db.query_rows(f"SELECT name {tables} AND NOT startsWith(name, 'kmeans_')")]
        advice = suggest_name(table, others) if others else "Check the database's name."
        raise SourceNotFoundError(
            f"There is no table or view {name!r}, or this user has no SELECT grant on it. {advice}"
        )
    (row,) = rows
    if not row["readable_columns"] and row["engine"] == "View":
        raise KMeansError(
            f"{name} is a parameterised view, so it needs its arguments. "
            f'Give them in a query: Query(sql="SELECT * FROM {name}(parameter = value)").'
        )
    location = Location(table=sql.quote_identifier(row["database"], table))
    if match := re.match(rf"Distributed\({_STRING}, {_STRING}, {_STRING}", row["engine_full"]):
        cluster, *local = (re.sub(r"\\(.)", r"\1", part) for part in match.groups())
        location = location.replace(cluster=cluster, local=sql.quote_identifier(*filter(None, local)))
    source = _build_unfiltered_source(db, name, location, row["engine"], row["total_rows"] or 0, row["zone"])
    return source, dict(row["readable_columns"])


def _estimate_size(db: Connection, source: Source, query: str) -> int:
    """Return an estimate of the rows that `query` reads from `source`, or 0 if that is unknown."""
    if source.is_query or (source.size and (source.condition == "1" or source.size <= _MAX_ROWS_WITHOUT_ESTIMATE)):
        return source.size
    return sum(row["rows"] for row in db.query_rows(f"EXPLAIN ESTIMATE {query}")) or source.size


def _estimate_sharded_size(db: Connection, source: Source, period: Period | None, window_type: str) -> int:
    """
    Return the row count of a Distributed source, which has no EXPLAIN ESTIMATE.

    A count would read the filter's columns, so a large, partitioned table gets that of the window's partitions instead.
    """
    if source.condition != "1" and _is_partitioned(db, source.location, period):
        partitions = sql.build_select(
            {"rows": "count()"},
            source.location.table,
            group_by=["_partition_id"],
            having=period.build_overlap_sql(window_type) if period else "",
        )
        with suppress(PermanentQueryError):  # a grant on some columns need not cover `_partition_id`
            size = sum(int(row["rows"]) for row in db.query_rows(partitions))
            if size > _MAX_ROWS_TO_COUNT:
                return size
    return int(db.query_row(source.build_select({"size": "count()"}))["size"])


def _is_partitioned(db: Connection, location: Location, period: Period | None) -> bool:
    """Return True if the local table of `location` is partitioned on this server: with a `period`, by its column."""
    assert location.local
    condition = sql.join_conditions(
        build_table_condition(location.local), f"name = {sql.quote_string(period.column)}" if period else None
    )
    return bool(db.query_rows(f"SELECT 1 FROM system.columns WHERE {condition} AND is_in_partition_key"))


def _filter_referenced_columns(columns: Mapping[str, str], features: Sequence[Feature]) -> dict[str, str]:
    names = {column for feature in features for column in feature.columns}
    expressions = "\n".join(feature.expression or "" for feature in features)
    return {
        name: column_type
        for name, column_type in columns.items()
        if name in names
        or sql.quote_identifier(name) in expressions
        or re.search(rf"(?<!\w){re.escape(name)}(?!\w)", expressions)
    }
