"""Converts the user's column names, expressions and sources to SQL."""

import re

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.spec import Feature, GeoPoint, Query, StartRows

#: What a run reads from each row: a feature, a column by its name, or whether the row is an initial centroid.
Input = Feature | StartRows | str

_TEMPLATE = r"""(?s)\{\{[-+]?\s*[A-Za-z_('"].*?\}\}|\{%[-+]?\s*(if|for|set|with|raw|filter|macro|include)\b.*?%\}"""


def build_input_sql(column: Input) -> str:
    """Return the SQL for `column`, over the source's own columns."""
    if isinstance(column, StartRows):
        return wrap_user_sql(column.where)
    if isinstance(column, str):
        return sql.quote_identifier(column)
    if isinstance(column, GeoPoint):
        return f"tuple({', '.join(map(sql.quote_identifier, column.columns))})"
    return sql.quote_identifier(column.column) if column.column else wrap_user_sql(str(column.expression))


def wrap_user_sql(text: str) -> str:
    """
    Return the user's SQL `text` as one operand.

    :raises KMeansError: If it contains an unrendered template, which inside quotes would be compared as a string.
    """
    if template := re.search(_TEMPLATE, text):
        raise KMeansError(
            f"The template {template[0]!r:.200} has not been rendered. Only an Airflow task renders templates, in "
            "where and in a query. Write the value in its place, or write \\x7B for a brace that is part of a string."
        )
    return sql.parenthesize(text)


def build_table_sql(source: str | Query) -> str:
    """Return `source` as SQL for a FROM clause."""
    return (
        wrap_user_sql(source.sql)
        if isinstance(source, Query)
        else sql.quote_identifier(*filter(None, sql.split_table(source)))
    )
