"""Resolves the table names of a stored spec in the database of its fit."""

import re

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.spec import KMeansSpec, Query


def qualify_table(database: str, table: str) -> str:
    """Return `database.table` in the syntax of a spec's `source`."""
    return f"{database}.{table}" if database.isidentifier() else f"`{database.replace('`', '``')}`.{table}"


def qualify_source(source: str | Query, database: str) -> str | Query:
    """Return `source` qualified with `database` if it is an unqualified table name, and unchanged otherwise."""
    if isinstance(source, Query) or sql.split_table(source)[0] or not database:
        return source
    return qualify_table(database, source)


def can_reference_tables(spec: KMeansSpec) -> bool:
    """Return True if the query or the filter of `spec` can name a table or a dictionary."""
    return isinstance(spec.source, Query) or bool(re.search(r"(?i)\b(from\b|in\b|dict[a-z]|joinGet)", spec.where or ""))
