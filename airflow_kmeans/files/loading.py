"""Copies the required columns of a file to a scratch table."""

import logging
import re
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow as pa

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.deployments import Layout
from airflow_kmeans.clickhouse.scratch import PREFIX, Scratch
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.files.columns import Column, RequiredColumns
from airflow_kmeans.files.inference import TextColumns
from airflow_kmeans.files.options import ReadOptions
from airflow_kmeans.files.reader import DataFile, open_file
from airflow_kmeans.files.value_types import NUMBER_TYPES, TEXT
from airflow_kmeans.model.source_names import qualify_table
from airflow_kmeans.registry.runs import delete_run, keep_alive, save_run
from airflow_kmeans.registry.store import Store

log = logging.getLogger(__name__)

#: The scratch table's column for the zero-based index of a row in the file.
ROW_INDEX = "kmeans_file_row"

_VALUES_PER_BATCH = 2**22
_VALUES_PER_ARRAY = 512
_MAX_SPREADSHEET_ROWS = 2**20
_TOP_VALUES_CLAUSES: sql.Clauses = {"group_by": ["word"], "order_by": ["count() DESC", "word"], "limit": 10_000}
_NUMBER = r"(U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|DOUBLE|DECIMAL\(\d+,\d+\))"
_LIST = "coalesce(list_transform({}, lambda x: coalesce(x::%s, 'nan')), [])"
#: For a DuckDB type: the SQL for its values as they are sent, and their type in ClickHouse.
_CONVERSIONS = {
    "U?(TINYINT|SMALLINT|INTEGER)|BIGINT": ("{}::BIGINT", "Nullable(Int64)"),
    "UBIGINT": ("{}", "Nullable(UInt64)"),
    r"U?HUGEINT|DECIMAL\(\d+,0\)": ("{}::DECIMAL(38,0)", "Nullable(Decimal(38, 0))"),
    "FLOAT": ("{}", "Nullable(Float32)"),
    _NUMBER: ("{}::DOUBLE", "Nullable(Float64)"),
    "BOOLEAN": ("{}", "Nullable(Bool)"),
    "DATE": ("{}", "Nullable(Date32)"),
    r"TIMESTAMP[\w ]*": ("{}::TIMESTAMPTZ", "Nullable(DateTime64(6, 'UTC'))"),
    "TIME( WITH TIME ZONE)?": ("(DATE '1970-01-01' + {}::TIME)::TIMESTAMPTZ", "Nullable(DateTime64(6, 'UTC'))"),
    r"FLOAT\[\d*\]": (_LIST % "FLOAT", "Array(Float32)"),
    rf"{_NUMBER}\[\d*\]": (_LIST % "DOUBLE", "Array(Float64)"),
    r"VARCHAR\[\]": ("coalesce(list_filter({}, lambda x: x IS NOT NULL), [])", "Array(String)"),
    rf"MAP\(VARCHAR, (FLOAT|{_NUMBER})\)": (
        "coalesce({}::MAP(VARCHAR, DOUBLE), map())",
        "Map(String, Nullable(Float64))",
    ),
}


@dataclass(frozen=True)
class LoadedFile:
    """A file whose rows are in a scratch table. `table` names that as a spec's source does."""

    file: DataFile
    table: str
    row_count: int
    warnings: list[str]


@contextmanager
def load_file(
    store: Store, path: Path, options: ReadOptions, required_columns: RequiredColumns
) -> Iterator[LoadedFile]:
    """
    Load the required columns of `path` into a scratch table, which is dropped when the context exits.

    :raises KMeansError: If the file is unreadable, lacks a column or has an ambiguous value.
    """
    with (
        open_file(path, options, required_columns.count_matches) as file,
        _reserve_scratch_table(store, required_columns.spec.name) as table,
    ):
        columns = required_columns.resolve_columns(file)
        text_columns = TextColumns(file, [column for column in columns if _is_text_column(file, column)])
        while (row_count := _copy_rows(store, table, columns, text_columns)) is None:
            store.tables.drop(table)
            text_columns.revise_types()
        file.check_unchanged()
        _check_text_values(store, store.tables.qualify_name(table), text_columns)
        _check_totals_row(store, store.tables.qualify_name(table), text_columns, row_count)
        yield LoadedFile(file, qualify_table(store.database, table), row_count, list(text_columns.warnings.values()))


@contextmanager
def _reserve_scratch_table(store: Store, model_name: str) -> Iterator[str]:
    """Yield a table name. The table is dropped on exit, or by a later run if this process is killed."""
    run_id = uuid.uuid4().hex[:18]
    store.create()
    try:
        save_run(store, run_id, model_name, datetime.now(UTC))
        with keep_alive(store, run_id):
            yield f"{PREFIX}{run_id}_file"
    finally:
        with suppress(KMeansError):
            Scratch(store.db, store.database, run_id).drop()
            delete_run(store, run_id)


def _is_text_column(file: DataFile, column: Column) -> bool:
    if _find_conversion(column.type):
        return False
    if column.role == "measure" and re.search(r"^(STRUCT|MAP|INTERVAL|BLOB)|\]$", column.type):
        raise KMeansError(
            f"The column {column.name!r} of {file.path} has the type {column.type}, which cannot be clustered. "
            f"Use numbers, times, categories or lists. The field a of an object is the column {column.name}.a."
        )
    return True


def _copy_rows(store: Store, table: str, columns: Sequence[Column], text_columns: TextColumns) -> int | None:
    """Create and fill `table`. Return the row count, or None if a cell does not parse as its column's type."""
    values = []
    converted_values = []
    types = {}
    invalid_conditions = ["false"]
    for index, column in enumerate(columns):
        value, column_type = column.sql, column.type
        if column in text_columns.types:
            value, column_type = text_columns.build_value_sql(column), text_columns.types[column].duck_type
            invalid_conditions.append(text_columns.build_is_invalid_sql(column, f"v{index}"))
        template, types[column.name] = _find_conversion(column_type) or ("{}", "Nullable(String)")
        values.append(f"{value} AS v{index}")
        converted_values.append(f"{template.format(f'v{index}')} AS sent{index}")
    types[ROW_INDEX] = "UInt64"
    store.tables.create(
        table, {name: f"{column_type} CODEC(NONE)" for name, column_type in types.items()}, Layout(merged=False)
    )
    parsed_rows = f"SELECT *, {', '.join(values)} FROM {text_columns.file.rows}"
    is_invalid_sql = f"if({' OR '.join(invalid_conditions)}, true, false)"
    query = f"SELECT {', '.join(converted_values)}, {is_invalid_sql} AS is_invalid FROM ({parsed_rows})"
    width = sum(_VALUES_PER_ARRAY if column_type.startswith("Array") else 1 for column_type in types.values())
    row_count = 0
    for batch in text_columns.file.query_batches(query, max(2048, _VALUES_PER_BATCH // width)):
        *arrays, is_invalid = batch.columns
        if is_invalid.true_count:
            return None
        row_indexes = np.arange(row_count, row_count + len(batch), dtype=np.uint64)
        row_count += len(batch)
        store.db.upload(store.tables.qualify_name(table), pa.table([*arrays, row_indexes], names=list(types)))
        log.info("Loaded %s rows of %s", f"{row_count:,}", text_columns.file.path)
    return row_count


def _find_conversion(duck_type: str) -> tuple[str, str] | None:
    return next((conversion for pattern, conversion in _CONVERSIONS.items() if re.fullmatch(pattern, duck_type)), None)


def _check_text_values(store: Store, table: str, text_columns: TextColumns) -> None:
    """Validate the most frequent values of each column that was loaded as text."""
    for column, column_type in text_columns.types.items():
        name = sql.quote_identifier(column.name)
        if column_type is TEXT and column.role != "code":
            words = sql.build_select(
                {"word": name, "rows": "count()"}, table, where=f"{name} IS NOT NULL", **_TOP_VALUES_CLAUSES
            )
            text_columns.check_text_values(
                column, Counter({row["word"]: row["rows"] for row in store.db.query_rows(words)})
            )


def _check_totals_row(store: Store, table: str, text_columns: TextColumns, row_count: int) -> None:
    """Raise `KMeansError` if the last row of a CSV file holds the totals of the other rows."""
    file = text_columns.file
    sums = {}
    for column, column_type in text_columns.types.items():
        if column_type in NUMBER_TYPES and column.role == "measure":
            name = sql.quote_identifier(column.name)
            last = f"toFloat64(anyIf({name}, {ROW_INDEX} = {row_count - 1}))"
            sums[column.name] = f"abs(sum(toFloat64({name})) / {last} - 2) < 2e-4"
    if file.format != "csv" or not sums or not 4 <= row_count <= _MAX_SPREADSHEET_ROWS:
        return
    is_total = store.db.query_row(f"SELECT [{', '.join(sums.values())}] AS is_total FROM {table}")["is_total"]
    if total_columns := list(compress(sums, is_total)):
        cells = zip(*file.query_rows(f"FROM {file.rows} OFFSET {row_count - 2}"), strict=True)
        # A matching sum may be a coincidence, as in 1, 2, 3, 6. A totals row also has a label or empty cells.
        if any(re.search(r"(?i)total|\bsum", last) if last else previous for previous, last in cells):
            raise KMeansError(f"The last row of {file.path} holds the total of {total_columns[0]!r}. Delete that row.")
