"""Loads the demo's tables."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from airflow_kmeans.clickhouse.deployments import Layout
from airflow_kmeans.clickhouse.staging import create_atomically, drop_abandoned_tables, generate_staging_name
from airflow_kmeans.clickhouse.tables import Tables

if TYPE_CHECKING:
    import pyarrow as pa


def create_table_if_missing(
    tables: Tables, table: str, columns: Mapping[str, str], order_by: str, read_rows: Callable[[], pa.Table]
) -> None:
    """Create `table` from the result of `read_rows`, through a staging table so that it appears atomically."""
    if tables.filter_existing(table):
        return
    rows = read_rows()
    tables.create_database()
    drop_abandoned_tables(tables, "demo")
    create_atomically(
        tables,
        table,
        columns,
        Layout(order_by=order_by),
        lambda path: tables.db.upload(path, rows),
        staging_name=generate_staging_name("demo"),
    )
