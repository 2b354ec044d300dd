"""
Checks that a response is complete.

ClickHouse sends status 200 with its first progress header, and Python's HTTP client accepts the end of the stream as
the end of the headers. A connection that is closed during a query therefore looks like a success with an empty body.
"""

import os
from pathlib import Path

from clickhouse_connect.driver.summary import QuerySummary

from airflow_kmeans.clickhouse.failures import ConnectionLostError

ARROW_END_MARKER = b"\xff\xff\xff\xff\x00\x00\x00\x00"
_PARQUET_MAGIC = b"PAR1"


def check_summary(summary: QuerySummary) -> None:
    """Require the header X-ClickHouse-Query-Id, which follows the last progress header."""
    if not summary.query_id():
        raise _build_error("the header X-ClickHouse-Query-Id")


def check_body(body: bytes, end_marker: bytes) -> bytes:
    """Return `body` if it ends with `end_marker`."""
    if not body.endswith(end_marker):
        raise _build_error("the end marker of its format")
    return body


def check_parquet_file(path: Path) -> None:
    """Require the footer of a Parquet file."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(len(_PARQUET_MAGIC), size - len(_PARQUET_MAGIC)))  # the file also starts with these bytes
        check_body(file.read(), _PARQUET_MAGIC)


def _build_error(missing_part: str) -> ConnectionLostError:
    return ConnectionLostError(
        f"The response of ClickHouse is incomplete: it lacks {missing_part}. "
        "A proxy may have closed the connection during the query. Retry the task."
    )
