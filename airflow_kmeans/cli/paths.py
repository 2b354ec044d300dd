"""Distinguishes files from tables in a command's arguments, and validates output paths."""

import os
from pathlib import Path

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.files.formats import get_format, is_file_path, list_files
from airflow_kmeans.spec import Query


def resolve_source(source: str | None, query: str | None, url: str | None) -> Path | str | Query | None:
    """
    Return the path, the table name or the `Query` that `source` or `query` gives, or None for neither.

    :param url: The server's URL. Without one, a `source` that exists on disk is a path.
    :raises KMeansError: If both are given, or `source` is a URL.
    """
    if source and query:
        raise KMeansError("Give a SOURCE or --query, not both. A query reads tables, and not files.")
    if not source:
        return Query(sql=query) if query else None
    if "://" in source:
        raise KMeansError("The source is a URL. Give a table or a local file, and a server with --url.")
    return Path(source).expanduser() if is_file_path(source) or (not url and Path(source).exists()) else source


def check_outputs(source: Path | None, outputs: dict[str, Path | None]) -> None:
    """Raise `KMeansError` if a path in `outputs`, keyed by option, is not writable or would overwrite an input."""
    reserved_paths = dict.fromkeys(list_files(source) if source else (), "the source")
    for option, path in outputs.items():
        if path is None:
            continue
        for other, description in reserved_paths.items():
            if _is_same_file(path, other):
                raise KMeansError(f"{option} {path} would overwrite {description}. Give another file.")
        if get_format(path) in ("workbook", "archive"):
            raise KMeansError(
                f"{option} {path} cannot be written. Rows are written as CSV, TSV, JSON Lines or Parquet."
            )
        if path.exists() and not path.is_file():
            raise KMeansError(f"{option} {path} is a directory or a device. Give a file's name.")
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise KMeansError(f"{option} {path} cannot be written: its directory is missing or read-only.")
        reserved_paths[path] = f"the file of {option}"


def _is_same_file(path: Path, other: Path) -> bool:
    return path.samefile(other) if path.exists() and other.exists() else path.resolve() == other.resolve()
