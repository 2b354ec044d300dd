"""
The query of the rows view: the source's rows, each with its prediction.

A view keeps the columns and types that it was created with, while its source may change. So this query gives each
column the widest type of its family, reads a dropped column as NULL, and fails with the cause where neither will do.
"""

from typing import NamedTuple

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.settings import ARITHMETIC, append_settings
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.clickhouse.view_types import build_type_check_sql, build_type_match_sql, get_widest_type
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.inputs import build_input_sql, build_table_sql, wrap_user_sql
from airflow_kmeans.model.model import Model


class RowsQuery(NamedTuple):
    """A query with its columns' types. To infer them, ClickHouse would require a grant on the whole source."""

    sql: str
    columns: dict[str, str]


def build_rows_query(tables: Tables, model: Model, source_columns: dict[str, str], names: str) -> RowsQuery:
    """
    Return the query for every row of the source that meets the spec's filter.

    :param source_columns: The type of each column of the source that this user may read.
    :param names: SQL for the clusters' ids and names, as a pair of arrays.
    """
    spec = model.spec
    labeller = model.labeller
    stored = {column: column_type for column, column_type in source_columns.items() if column not in labeller.types}
    if not stored:
        raise KMeansError(f"There is no table or view {model.source!r}, or this user has no SELECT grant on it.")
    copies = {column: f"{sql.ALIAS_PREFIX}column_{index}" for index, column in enumerate(stored)}
    keys = (spec.id_column, spec.window and spec.window.column)  # readers sort tables by these, which NULL forbids
    types = {column: _get_declared_type(column_type, column in keys) for column, column_type in stored.items()}

    definitions, results = labeller.build_prediction_sql(names="_km_names")
    table = build_table_sql(model.source)
    where = spec.where and wrap_user_sql(spec.where)
    rows = sql.build_select(
        {copy: sql.quote_identifier(column) for column, copy in copies.items()} | results,
        table,
        definitions={"_km_names": names} | definitions,
        where=sql.join_conditions(where, *_build_time_unit_checks(model)),
    )
    # A name means the source's column while that exists, and else this alias. What the model reads has none.
    input_sql = " ".join([*map(build_input_sql, spec.features), where or "", table])
    fallback_aliases = [
        f"NULL AS {sql.quote_identifier(column)}"
        for column in stored
        if column not in input_sql and sql.quote_identifier(column) not in input_sql
    ]
    if fallback_aliases:
        rows = f"WITH {', '.join(fallback_aliases)}\nSELECT * FROM ({rows})"

    columns = {
        column: _build_checked_cast(column, sql.get_output_alias(copies[column]), stored[column], types[column])
        for column in stored
    }
    columns |= {column: sql.get_output_alias(column) for column in results}
    select_list = ",\n    ".join(f"{value} AS {sql.quote_identifier(column)}" for column, value in columns.items())
    settings = {
        "final": int(spec.execution.final),
        **tables.db.filter_supported_settings(ARITHMETIC),
        **tables.deployment.read,
    }
    query = append_settings(f"SELECT\n    {select_list}\nFROM ({rows})", settings)
    return RowsQuery(query, types | labeller.types)


def _get_declared_type(stored: str, is_key: bool) -> str:
    widest_type = get_widest_type(stored)
    if is_key and "Nullable" not in stored and widest_type.startswith("Nullable("):
        return widest_type.removeprefix("Nullable(").removesuffix(")")
    return widest_type


def _build_checked_cast(column: str, value: str, stored: str, declared: str) -> str:
    is_compatible = build_type_check_sql(value, stored)
    if declared.startswith("Nullable("):
        is_compatible = f"{is_compatible} OR {build_type_match_sql(value, 'Nothing')}"
    failure = f"[defaultValueOfTypeName({sql.quote_string(declared)})][{_build_failure_sql(column)}]"
    return f"if({is_compatible}, CAST({value}, {sql.quote_string(declared)}), {failure})"


def _build_time_unit_checks(model: Model) -> list[str]:
    """Return conditions that fail if a Date feature has become a DateTime, or the reverse."""
    conditions = []
    for encoding in model.space.encodings:
        column_type = getattr(encoding, "type", "")
        if column_type.startswith("Date"):
            is_compatible = build_type_match_sql(
                build_input_sql(encoding.feature), "DateTime.*" if "Time" in column_type else "Date|Date32"
            )
            conditions.append(f"if({is_compatible}, 1, {_build_failure_sql(encoding.label)})")
    return conditions


def _build_failure_sql(column: str) -> str:
    """Return SQL that fails only in a query that needs it."""
    message = f"The source's column {column!r} has changed or is gone. Fit or publish the model to renew this view."
    return f"throwIf(materialize(1), {sql.quote_string(message)})"
