"""Derives the list of files, the format and the compression from a path."""

import glob
from pathlib import Path

from airflow_kmeans.errors import KMeansError

_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "workbook"),
    **dict.fromkeys((".zip", ".bz2", ".xz", ".7z"), "archive"),
}
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}


def is_file_path(source: str) -> bool:
    """Return True if `source` can only be a path. A table with such a name must be in backticks."""
    if source.startswith("`") or source.endswith("`"):
        return False
    return "/" in source or source.count(".") > 1 or Path(source).suffix.lower() in _FORMATS | _COMPRESSIONS


def list_files(path: Path) -> list[Path]:
    """
    Return `path` if it is a file, or else the data files of that directory or glob pattern.

    Empty files and metadata such as `_SUCCESS` are excluded.

    :raises KMeansError: If `path` is a Delta table.
    """
    if path.is_file():
        return [path]
    if (path / "_delta_log").exists():
        raise KMeansError(f"{path} is a Delta table, whose files may hold deleted rows. Export it as Parquet.")
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    files = []
    for match in map(Path, sorted(glob.glob(pattern, recursive=True))):  # noqa: PTH207
        is_metadata = any(part.startswith("_") for part in set(match.parts) - set(path.parts))
        if match.is_file() and match.stat().st_size and not is_metadata:
            files.append(match)
    return files


def get_compression(path: Path) -> str | None:
    """Return "gzip", "zstd" or None, by the suffix of `path`."""
    return _COMPRESSIONS.get(path.suffix.lower())


def strip_compression_suffix(path: Path) -> Path:
    """Return `path` without its compression suffix."""
    return path.with_suffix("") if get_compression(path) else path


def get_format(path: Path) -> str:
    """Return "csv", "json", "parquet", "workbook" or "archive", by the suffix of `path`."""
    return _FORMATS.get(strip_compression_suffix(path).suffix.lower(), "csv")
