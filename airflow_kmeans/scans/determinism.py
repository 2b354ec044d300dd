"""Checks that SQL over a table gives the same values for the same stored rows, in every run."""

import re
from collections.abc import Collection, Mapping, Sequence

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.features.inputs import wrap_user_sql

#: The functions that depend on more than their arguments, for the releases whose `system.functions` does not say.
NONDETERMINISTIC_NAMES = re.compile(
    r"(?i)_*(rand|now|today|yesterday|utc_?time|localtime|cur|generate|fuzz|obfuscate|dict|joinGet|region|file|get"
    r"|ai[a-z]|naiveBayes|catboost|assignCentroid|timeSeries|running|neighbor|rowNumber|block|lowCardinality|isConstant"
    r"|array(Join|Random|Shuffle|Partial)|unnest|window|transaction|server|shard|(full)?host|fqdn|tcpPort|uptime|chdb"
    r"|version|revision|buildId|displayName|timezone$|zookeeper|connection|(initial_?)?query|auth|session|user|enabled"
    r"|default(Roles|Profiles)|database|schema|hasColumn|toColumnTypeName|dumpColumn|address|applyFilter|financial"
    r"|dateTimeToUUID|timeAttribute|pgGet|showCertificate)"
)


class VolatileSqlError(Exception):
    """SQL depends on more than the stored rows. The message names the cause."""


def resolve_deterministic_sql(
    db: Connection, table: str, expressions: Sequence[str], columns: Collection[str], defaults: Mapping[str, str]
) -> str:
    """
    Return the query tree of `expressions`, in which ALIAS columns and SQL functions are replaced by their definitions.

    :param columns: The names of the table's columns.
    :param defaults: The expression of each column that a part need not store. A read then evaluates it.
    :raises VolatileSqlError: If they use a subquery, another table, a virtual column or a nondeterministic function.
    """
    used_defaults: set[str] = set()
    while True:
        selected = [*expressions, *(wrap_user_sql(defaults[column]) for column in sorted(used_defaults))]
        rows = db.query_rows(f"EXPLAIN QUERY TREE SELECT {', '.join(selected)} FROM {table}")
        tree = "\n".join(row["explain"] for row in rows).split("\n  SETTINGS ")[0]
        used_columns = set(re.findall(r"\bcolumn_name: (.*?), result_type: ", tree))
        # A subcolumn's name starts with that of its column.
        found = {name for name in defaults if any(f"{used}.".startswith(f"{name}.") for used in used_columns)}
        if found <= used_defaults:
            break
        used_defaults |= found
    if len(re.findall(r"^\s*(?:QUERY|UNION|TABLE|TABLE_FUNCTION) id: ", tree, re.MULTILINE)) > 2:
        raise VolatileSqlError("a subquery or another table")
    if virtual_columns := sorted(name for name in used_columns - set(columns) if name.startswith("_")):
        raise VolatileSqlError(f"the virtual column {virtual_columns[0]}")
    functions = set(re.findall(r"\bfunction_name: (.*?), function_type: ", tree))
    if volatile_functions := sorted(functions - _filter_deterministic(db, functions)):
        raise VolatileSqlError(f"the function {volatile_functions[0]}, which is not deterministic")
    return tree


def _filter_deterministic(db: Connection, functions: Collection[str]) -> set[str]:
    if not functions:
        return set()
    rows = db.query_rows(
        "SELECT name, COLUMNS('^deterministic$') FROM system.functions "
        f"WHERE toString(origin) = 'System' AND has({sql.format_strings(sorted(functions))}, name)"
    )
    return {row["name"] for row in rows if row.get("deterministic", not NONDETERMINISTIC_NAMES.match(row["name"]))}
