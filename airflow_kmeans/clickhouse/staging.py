"""Fills a table under a temporary name, so that no reader sees it before it is complete."""

import re
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress

from airflow_kmeans.clickhouse.deployments import Layout
from airflow_kmeans.clickhouse.failures import STAGING_PREFIX, PermanentQueryError
from airflow_kmeans.clickhouse.keep_alive import retry_on_header_overflow
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.errors import UnavailableError

_ABANDONED_AFTER_SECONDS = 24 * 3600

#: Inserts rows into the table whose quoted, qualified name it receives.
RowWriter = Callable[[str], None]


def generate_staging_name(writer: str) -> str:
    """Return a unique name for a staging table of `writer`, which consists of lowercase letters and digits."""
    return f"{STAGING_PREFIX}{writer}_{int(time.time())}_{uuid.uuid4().hex[:12]}"


def drop_abandoned_tables(tables: Tables, writer: str) -> None:
    """Drop the staging tables that are a day old, or that an earlier attempt of `writer` left."""

    def is_abandoned(table: str) -> bool:
        match = re.match(rf"{STAGING_PREFIX}([a-z0-9]+)_(\d{{10}})_", table)
        return bool(match and (match[1] == writer or int(match[2]) < time.time() - _ABANDONED_AFTER_SECONDS))

    tables.drop_known(*filter(is_abandoned, tables.list_by_prefix(STAGING_PREFIX)))


def discard_staging_table(tables: Tables, staging_name: str) -> None:
    """Drop the table `staging_name`. If the server is unavailable, it is left for a later cleanup."""
    with suppress(UnavailableError):
        tables.drop_known(staging_name)


def fill_staging_table(
    tables: Tables, staging_name: str, create_table: Callable[[str], None], write_rows: RowWriter
) -> None:
    """
    Call `create_table` with `staging_name`, and then `write_rows`. The table is dropped if the write fails.

    An insert that is still running keeps writing to the dropped table, so a retry cannot receive its rows. If the
    DROP failed too, the retry's CREATE fails.
    """

    def attempt_fill() -> None:
        create_table(staging_name)
        try:
            write_rows(tables.qualify_name(staging_name))
        except BaseException:
            discard_staging_table(tables, staging_name)
            raise

    retry_on_header_overflow(attempt_fill)


def create_atomically(
    tables: Tables,
    table: str,
    columns: Mapping[str, str],
    layout: Layout,
    write_rows: RowWriter,
    *,
    staging_name: str,
) -> bool:
    """
    Create `table` with the rows of `write_rows`. It has the name `staging_name` until it is complete.

    :return: False if `table` exists already, as when a concurrent task was faster. That table is unchanged.
    """
    fill_staging_table(tables, staging_name, lambda name: tables.create(name, columns, layout), write_rows)
    try:
        tables.rename(staging_name, table)
    except PermanentQueryError as error:
        discard_staging_table(tables, staging_name)
        if error.reason != "TABLE_ALREADY_EXISTS":
            raise
        return False
    return True
