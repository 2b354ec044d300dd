"""Checks that the id column is unique and never NULL."""

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.scans.source import Source
from airflow_kmeans.spec import KMeansSpec

# Beyond this, or beyond a fifth of the spec's limit, ClickHouse keeps the ids that it has seen on disk.
_MAX_MEMORY_BYTES = 512 * 2**20
_BYTES_PER_ID = 32


def can_count_ids_in_memory(source: Source, spec: KMeansSpec) -> bool:
    """Return True if the profile scan can check the ids, for which it holds them all in the server's memory."""
    return 0 < source.size * _BYTES_PER_ID <= _get_memory_limit(spec)


def check_ids(db: Connection, source: Source, spec: KMeansSpec) -> None:
    """Raise a `KMeansError` if an id is NULL or repeated, since a join with the labels would lose or double rows."""
    if not spec.id_column:
        return
    key = sql.get_output_alias("id")
    query = source.build_select(
        {"id": source.read(spec.id_column), "rows": "count()"},
        group_by=["id"],
        having=f"count() > 1 OR {key} IS NULL",
        limit=1,
    )
    text_query = f"SELECT toValidUTF8(toString({key})) AS id, {sql.get_output_alias('rows')} FROM ({query})"
    for row in db.query_rows(text_query, {"max_bytes_before_external_group_by": _get_memory_limit(spec)}):
        value = "NULL" if row["id"] is None else f"{row['id']!r:.200}"
        rows = "1 row" if row["rows"] == 1 else f"{row['rows']:,} rows"
        raise KMeansError(
            f"The id column {spec.id_column!r} is {value} in {rows} of "
            f"{source.name}, but each row needs an id of its own. Use another column, filter those rows out with "
            "where, or make one row for each id with a query."
        )


def _get_memory_limit(spec: KMeansSpec) -> int:
    return min(_MAX_MEMORY_BYTES, (spec.execution.max_memory_usage or 5 * _MAX_MEMORY_BYTES) // 5)
