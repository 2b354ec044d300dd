"""Writes query results to a file, alone or joined to the rows of the source file."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings import unwrap_type
from airflow_kmeans.files import duck
from airflow_kmeans.files.formats import get_compression, get_format, strip_compression_suffix
from airflow_kmeans.files.loading import LoadedFile

# Parquet has no such types, so they would arrive as bytes or as other numbers.
_UNSUPPORTED_TYPES = r"IPv[46]|U?Int(128|256)|Decimal\((39|[4-7]\d), \d+\)"
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_NUMBER = r"(?i)\s*[+-]?([\d.,\x{A0}\x{202F} ]*(e[+-]?\d+)?%?|inf|infinity)\s*"


def write_rows(
    db: Connection,
    queries: Sequence[str],
    path: Path,
    *,
    header: Sequence[str],
    added: Sequence[str],
    source_file: LoadedFile | None,
    counts: Mapping[str, str] = {},
) -> dict[str, int]:
    """
    Write the rows of `queries` to `path` atomically.

    :param header: The names of the queries' first columns.
    :param added: The names of their last columns. A duplicate name gets a numeric suffix.
    :param source_file: Write every row of this file, in order. The queries' first column is the row index.
    :param counts: Aggregate expressions over the added columns.
    :return: The value of each of `counts`.
    :raises KMeansError: If `path` cannot be written, or `source_file` has changed.
    """
    with (
        TemporaryDirectory(prefix=".airflow-kmeans-", dir=path.parent) as directory,
        duck.open_session() as own_session,
    ):
        parts = [Path(directory, f"{index}.parquet") for index in range(len(queries))]
        for query, part in zip(queries, parts, strict=True):
            db.download(_cast_unsupported_types(db, query), part)
        names = ", ".join([*(f"c{index}" for index in range(len(header))), *added])
        results = f"read_parquet({duck.format_paths(parts)}, hive_partitioning = false) AS results({names})"
        session = own_session
        rows = results
        separator = ","
        if source_file:
            file = source_file.file
            file.check_unchanged()
            in_order = (
                f"SELECT {', '.join(added)} FROM range({source_file.row_count}) LEFT JOIN {results} ON range = c0"
            )
            file_rows = f"SELECT {', '.join(file.output_columns)} FROM {file.rows}"
            rows = f"({file_rows}) POSITIONAL JOIN ({in_order} ORDER BY range)"
            session = file.session
            header = file.header
            separator = file.layout.separator
        query, options = _build_export_sql(
            rows, [*header, *(_make_unique_name(name, header) for name in added)], path, separator
        )
        staging_path = Path(directory, "output").absolute()
        try:
            session.execute(f"COPY ({query}) TO {duck.quote_string(str(staging_path))} ({options})")
        except duck.Error as error:
            raise KMeansError(f"{path} cannot be written: {duck.describe_error(error)}") from None
        staging_path.replace(path)
        return {
            key: session.sql(f"SELECT {aggregate} FROM {results}").fetchall()[0][0] or 0
            for key, aggregate in counts.items()
        }


def _cast_unsupported_types(db: Connection, query: str) -> str:
    names = [
        sql.quote_identifier(row["name"])
        for row in db.query_rows(f"DESCRIBE ({query})")
        if re.fullmatch(_UNSUPPORTED_TYPES, unwrap_type(row["type"]))
    ]
    texts = ", ".join(f"toString({name}) AS {name}" for name in names)
    return f"SELECT * REPLACE ({texts}) FROM ({query})" if names else query


def _build_export_sql(rows: str, header: Sequence[str], path: Path, separator: str) -> tuple[str, str]:
    """Return the query and the options with which DuckDB's COPY writes the format of `path`."""
    columns = [f"c{index}" for index in range(len(header))]
    table = f"(FROM {rows}) AS labeled({', '.join(columns)})"
    options = f"FORMAT {get_format(path)}"
    if compression := get_compression(path):
        options += f", COMPRESSION {compression}"
    if get_format(path) != "csv":
        names: list[str] = []
        for column_name in header:
            names.append(_make_unique_name(column_name or "column", names))
        return f"FROM (FROM {table}) AS named({', '.join(map(duck.quote_identifier, names))})", options
    # The header is a row like any other, so that it stays as it was.
    header_row = ", ".join(
        _build_escaped_text_sql(f"nullif({duck.quote_string(column_name)}, '')") for column_name in header
    )
    if strip_compression_suffix(path).suffix.lower() in (".tsv", ".tab"):
        separator = "\t"
    elif separator != ";":
        separator = ","
    return (
        f"SELECT {header_row} UNION ALL SELECT {', '.join(map(_build_escaped_text_sql, columns))} FROM {table}",
        f"{options}, HEADER false, DELIMITER {duck.quote_string(separator)}",
    )


def _build_escaped_text_sql(cell: str) -> str:
    """Return SQL for a cell's text, behind an apostrophe if a spreadsheet would run it as a formula."""
    text = f"{cell}::VARCHAR"
    is_number = f"regexp_full_match({text}, {duck.quote_string(_NUMBER)})"
    formula = f"regexp_matches({text}, {duck.quote_string(_FORMULA)}) AND NOT {is_number}"
    return f"if({formula}, '''' || {text}, {text})"


def _make_unique_name(name: str, existing_names: Iterable[str]) -> str:
    normalized_names = {existing.strip().lower() for existing in existing_names}
    candidates = chain([name], (f"{name}_{number}" for number in count(2)))
    return next(candidate for candidate in candidates if candidate.strip().lower() not in normalized_names)
