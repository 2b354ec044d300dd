"""Stores a fit's file options in its spec, and applies them to the files that the model labels."""

import codecs
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from airflow_kmeans.files.formats import get_compression, get_format, list_files, strip_compression_suffix
from airflow_kmeans.files.options import ReadOptions
from airflow_kmeans.spec import KMeansSpec

_LAYOUT_OPTIONS = {"skip_lines", "header", "separator", "escape", "sheet"}
_ENCODING_SAMPLE_BYTES = 2**24


def store_options(spec: KMeansSpec, options: ReadOptions, path: Path) -> KMeansSpec:
    """Return `spec` with the `options` that were given for reading `path`."""
    given = _get_given_options(options)
    missing_text = given.pop("missing_text", ())
    return spec.replace(missing_text=missing_text, file_options=(*given.items(), ("file_type", _get_file_type(path))))


def inherit_options(options: ReadOptions, spec: KMeansSpec, path: Path) -> ReadOptions:
    """Fill the unset `options` from the fit's. Layout options apply only to a file of the same type."""
    stored: dict[str, Any] = {**dict(spec.file_options), "missing_text": list(spec.missing_text)}
    if stored.pop("file_type", None) != _get_file_type(path):
        stored = {name: value for name, value in stored.items() if name not in _LAYOUT_OPTIONS}
    # A single-byte encoding would decode UTF-8 without an error, and corrupt its categories.
    if "encoding" in stored and any(map(_has_multibyte_utf8, list_files(path)[:1])):
        del stored["encoding"]
    return replace(options, **stored | _get_given_options(options))


def _get_given_options(options: ReadOptions) -> dict[str, Any]:
    return {name: value for name, value in asdict(options).items() if value not in (None, [])}


def _get_file_type(path: Path) -> str:
    """Return the format of the first file of `path`, or for delimited text its extension."""
    file = next(iter(list_files(path)), path)
    return strip_compression_suffix(file).suffix.lower() if get_format(file) == "csv" else get_format(file)


def _has_multibyte_utf8(path: Path) -> bool:
    """Return True if the start of the file is valid UTF-8 and not plain ASCII."""
    try:
        with pa.input_stream(path, get_compression(path)) as stream:
            return not codecs.getincrementaldecoder("utf-8")().decode(stream.read(_ENCODING_SAMPLE_BYTES)).isascii()
    except (OSError, UnicodeDecodeError):  # the reader reports an unreadable file
        return False
