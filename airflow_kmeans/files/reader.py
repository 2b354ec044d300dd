"""Opens a file of any format, or a directory of files, as one DuckDB table."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.files import duck
from airflow_kmeans.files.formats import get_format, list_files
from airflow_kmeans.files.options import ReadOptions
from airflow_kmeans.files.text import CsvLayout, HeaderScorer, blank_header_lines, convert_to_utf8, find_layout

_QUOTE = '"'
_MAX_REJECTS = 10_000
_QUOTING_ADVICE = "Correct it, with quotation marks around any value that holds the separator."
_REJECT_MESSAGES = {
    "TOO MANY COLUMNS": f"has more fields than the header. {_QUOTING_ADVICE} If the rows start with a name that "
    "the header lacks, name all columns with --header, and leave out the old header with --skip-lines.",
    "MISSING COLUMNS": f"has fewer fields than the header. {_QUOTING_ADVICE}",
    "UNQUOTED VALUE": 'has a quotation mark that is not closed. If the file writes \\" inside a value, as Spark does, '
    "give --escape '\\'.",
    "INVALID ENCODING": "is in another encoding. Name it, as in --encoding cp1252 (Windows) or --encoding utf-16.",
}


@contextmanager
def open_file(path: Path, options: ReadOptions, score: HeaderScorer = lambda _: 0) -> Iterator["DataFile"]:
    """
    Open a file, or the files of a directory or a glob pattern, as one table.

    :param score: Rates a CSV row as the header, so that title rows above it are skipped.
    :raises KMeansError: If `path` is missing, empty or unreadable.
    """
    with TemporaryDirectory(prefix="airflow-kmeans-") as directory, duck.open_session() as session:
        yield DataFile(session, path, options, score, Path(directory))


class DataFile:
    """
    The header and the rows of a file. A query that raises no error has skipped no line.

    `rows` is the SQL of the relation. Its columns are `c0`, `c1` and so on, because the names in `header` may be
    duplicated or empty. `output_columns` has the SQL that writes each column back.
    """

    def __init__(
        self, session: duck.Session, path: Path, options: ReadOptions, score: HeaderScorer, directory: Path
    ) -> None:
        self.session = session
        self.path = path
        self.options = options
        self._parts = list_files(path)
        self.format = self._detect_format()
        self._file_stats = self._read_file_stats()
        self.layout = CsvLayout(",", (), 0)
        with self._translate_errors():
            parts = (
                self._parts
                if self.format == "parquet"
                else [convert_to_utf8(part, options, directory) for part in self._parts]
            )
            if self.format == "csv":
                self.layout = self._find_common_layout(parts, score)
                parts = [blank_header_lines(part, self.layout.skipped_lines, directory) for part in parts]
            partitions = "hive_partitioning = false" if path.is_file() else "hive_types_autocast = false"
            files = f"{duck.format_paths(parts)}, {partitions}"
            if self.format == "parquet":
                table = f"read_parquet({files}, union_by_name = true)"
            elif self.format == "json":
                table = self._read_json(files)
            else:
                table = self._build_csv_sql(files)
            relation = session.sql(f"FROM {table}")
        self.header = [*self.layout.header, *relation.columns[len(self.layout.header) :]]
        self.types = relation.types
        columns = [f"c{index}" for index in range(len(self.header))]
        self.output_columns = [
            f"nullif(coalesce({column}, 'NA'), '')" if self.layout.quotes_text else column for column in columns
        ]
        self.rows = self._lines = f"{table} AS file({', '.join(columns)})"
        header_columns = self.output_columns[: len(self.layout.header)]
        if len(header_columns) > 1:  # spreadsheets export rows whose cells are all empty
            self.rows = f"(FROM {self._lines} WHERE coalesce({', '.join(header_columns)}) IS NOT NULL)"

    def query_rows(self, query: str) -> list[tuple[Any, ...]]:
        """Return the rows of `query`. Raise `KMeansError` if a line of the file is malformed."""
        with self._translate_errors():
            return self.session.execute(query).fetchall()

    def query_batches(self, query: str, batch_size: int) -> Iterator[pa.RecordBatch]:
        """Yield the result of `query` in batches of `batch_size` rows. Errors are as for `query_rows`."""
        with self._translate_errors():
            yield from self.session.sql(query).arrow(batch_size)

    def find_row_number(self, condition: str) -> int:
        """Return the spreadsheet row number of the first row that meets `condition`."""
        numbered = f"SELECT *, row_number() OVER () + {self.layout.skipped_lines} AS row_index FROM {self._lines}"
        return int(self.query_rows(f"SELECT row_index FROM ({numbered}) WHERE {condition} LIMIT 1")[0][0])

    def check_unchanged(self) -> None:
        """Raise `KMeansError` if the size or the modification time of a file changed since it was opened."""
        if self._read_file_stats() != self._file_stats:
            raise KMeansError(f"{self.path} changed while it was in use. Run the command again.")

    def _read_file_stats(self) -> list[tuple[int, int]]:
        return [(part.stat().st_size, part.stat().st_mtime_ns) for part in self._parts]

    def _detect_format(self) -> str:
        """Return csv, json or parquet. A workbook is read as CSV."""
        if not self._parts:
            if self.path.exists():
                raise KMeansError(f"{self.path} holds no file with data.")
            raise KMeansError(f"There is no such file: {self.path}")
        file_format, *other_formats = {get_format(part) for part in self._parts}
        if other_formats:
            raise KMeansError(f"{self.path} has files of several formats. Use a pattern, such as 'data/*.csv'.")
        if file_format == "archive":
            raise KMeansError(f"{self.path} is an archive. Unpack it, or compress it with gzip or zstd.")
        if not self._parts[0].stat().st_size:
            raise KMeansError(f"{self.path} is empty.")
        return "csv" if file_format == "workbook" else file_format

    def _find_common_layout(self, parts: list[Path], score: HeaderScorer) -> CsvLayout:
        layouts = [find_layout(part, self.options, score) for part in parts]
        first = layouts[0]
        if not first:
            raise KMeansError(f"{self._parts[0]} has no header and no rows.")
        for part, layout in zip(self._parts, layouts, strict=True):
            if layout != first:
                raise KMeansError(
                    f"{part} has another header than {self._parts[0]}. If the files have none, name the columns "
                    "with --header."
                )
        return first

    def _build_csv_sql(self, files: str) -> str:
        """Return the call that reads CSV as text. Lines that it cannot read go to the table `reject_errors`."""
        layout = self.layout
        columns = ", ".join(f"c{index}: 'VARCHAR'" for index in range(len(layout.header)))
        missing = ", nullstr = 'NA', allow_quoted_nulls = false" if layout.quotes_text else ""
        return (
            f"read_csv({files}, compression = 'uncompressed', auto_detect = false, columns = {{{columns}}}{missing}, "
            f"skip = {layout.skipped_lines}, header = false, delim = '{layout.separator}', quote = '\"', "
            f"escape = '{self.options.escape or _QUOTE}', store_rejects = true, rejects_limit = {_MAX_REJECTS})"
        )

    def _read_json(self, files: str) -> str:
        """Read JSON into a table, and return its name. With formats that match nothing, no date is guessed."""
        self.session.execute(
            f"CREATE TABLE objects AS FROM read_json({files}, compression = 'uncompressed', union_by_name = true, "
            "dateformat = 'never', timestampformat = 'never', sample_size = -1, field_appearance_threshold = 0, "
            "map_inference_threshold = -1)"
        )
        return "objects"

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert a read error, or a line that DuckDB rejected, to a `KMeansError` that names the cause."""
        try:
            yield
        except UnicodeError:
            raise KMeansError(f"{self.path} {_REJECT_MESSAGES['INVALID ENCODING']}") from None
        except (duck.Error, OSError) as error:
            raise KMeansError(f"{self.path} cannot be read: {duck.describe_error(error)}") from None
        if self.session.execute("FROM duckdb_tables() WHERE table_name = 'reject_errors'").fetchall():
            rejects = self.session.execute(
                "SELECT parse_filename(file_path), line, error_type, csv_line "
                "FROM reject_errors JOIN reject_scans USING (scan_id, file_id) ORDER BY ALL"
            ).fetchall()
            self.session.execute("DROP TABLE reject_errors; DROP TABLE reject_scans")
            for name, line, error_type, content in rejects:
                if content.strip() or len(rejects) >= _MAX_REJECTS:
                    reason = _REJECT_MESSAGES.get(error_type, f"cannot be read ({error_type.lower()}).")
                    raise KMeansError(f"Line {line:,} of {name} {reason} It reads {content.strip()!r:.200}")
