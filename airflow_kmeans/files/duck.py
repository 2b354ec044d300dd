"""Opens DuckDB, and quotes text for its SQL."""

import glob
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

Session = duckdb.DuckDBPyConnection
Error = duckdb.Error

_SETTINGS: dict[str, str | bool] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "memory_limit": "1GB",
    "scheduler_process_partial": True,  # otherwise SIGINT waits until the other threads have read the whole file
}


@contextmanager
def open_session() -> Iterator[Session]:
    """Yield a DuckDB session with a memory limit and without extension downloads."""
    with (
        TemporaryDirectory(prefix="airflow-kmeans-") as spill_directory,
        duckdb.connect(config={**_SETTINGS, "temp_directory": spill_directory}) as session,
    ):
        session.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        session.execute("SET streaming_buffer_size = '100MB'")  # reading continues during an upload
        try:
            yield session
        except RuntimeError as error:
            # DuckDB discards the KeyboardInterrupt, and raises a plain RuntimeError without a cause or a code.
            if str(error) == "Query interrupted":
                session.interrupt()  # otherwise DuckDB 1.4 finishes the query before it closes
                raise KeyboardInterrupt from None
            raise


def quote_string(value: str) -> str:
    """Return `value` as a DuckDB string expression."""
    return "'" + value.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def quote_identifier(column: str) -> str:
    """Return `column` as a quoted DuckDB identifier."""
    return '"' + column.replace('"', '""') + '"'


def format_paths(paths: Iterable[Path]) -> str:
    """Return `paths` as a DuckDB list. They are glob-escaped, or `sales[1].csv` would match `sales1.csv`."""
    return f"[{', '.join(quote_string(glob.escape(str(path.absolute()))) for path in paths)}]"


def describe_error(error: Exception) -> str:
    """Return the cause of `error`, without DuckDB's advice on options that the command does not have."""
    return str(error).splitlines()[0].split("Error: ", 1)[-1].split(" Try ")[0].rstrip(". ") + "."
