"""Chooses column types that hold both a table's stored rows and new ones."""

import re
from collections.abc import Mapping

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.column_types import make_nullable
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.failures import PermanentQueryError

_ENUM = r"Enum(?:8|16)\((?:'(?:[^'\\]|\\.)*'|[^')])*\)"


def widen_columns(db: Connection, stored_types: Mapping[str, str], new_types: Mapping[str, str]) -> dict[str, str]:
    """Return the columns of both mappings with their common types. One that either side lacks becomes Nullable."""
    return {
        column: _query_common_type(db, stored_types[column], new_types[column])
        if column in stored_types and column in new_types
        else make_nullable(column_type)
        for column, column_type in {**stored_types, **new_types}.items()
    }


def _query_common_type(db: Connection, stored_type: str, new_type: str) -> str:
    """Return a type that holds every value of both types. It is String where ClickHouse has no other."""
    if stored_type in (new_type, make_nullable(new_type)):
        return stored_type
    # ClickHouse would convert two Enums to their numbers.
    type_names = [re.sub(_ENUM, "String", column_type) for column_type in (stored_type, new_type)]
    values = sql.format_array(f"defaultValueOfTypeName({sql.quote_string(name)})" for name in type_names)
    try:
        row = db.query_row(f"SELECT toTypeName({values}) AS type", {"use_variant_as_common_type": 0})
    except PermanentQueryError as error:
        if error.reason != "NO_COMMON_TYPE":
            raise
        return "Nullable(String)" if "Nullable" in stored_type + new_type else "String"
    return str(row["type"]).removeprefix("Array(").removesuffix(")")
