"""Reads a query's result from Arrow. nanoarrow does it, since pyarrow would be a third of the whole install."""

import itertools
from collections.abc import Sequence
from typing import Any

import nanoarrow as na
import numpy as np
from numpy.typing import DTypeLike, NDArray

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.record import Floats


class Reply(dict[str, na.Array]):
    """A result's columns by name."""

    @classmethod
    def read_arrow(cls, arrow_stream: bytes) -> "Reply":
        """Parse a result in the ArrowStream format."""
        table = na.ArrayStream.from_readable(arrow_stream).read_all()
        names = (field.name.removeprefix(sql.get_output_alias("")) for field in table.schema.fields)
        return cls(zip(names, table.iter_children(), strict=True))

    def to_pylist(self) -> list[dict[str, Any]]:
        """Return a dictionary for each row."""
        rows = zip(*(column.iter_py() for column in self.values()), strict=True)
        return [dict(zip(self, row, strict=True)) for row in rows]


def to_floats(column: na.Array) -> Floats:
    """Return a numeric `column` as a float array."""
    return np.array(column.to_pysequence(), dtype=float)


def to_matrix(column: na.Array, width: int, dtype: DTypeLike = float) -> Floats:
    """Return a `column` of arrays of length `width` as a matrix of `dtype`."""
    chunks = [np.asarray(chunk.child(0).to_pysequence()) for chunk in column.iter_chunks()]
    return np.concatenate([np.empty(0, dtype), *chunks], dtype=dtype).reshape(-1, width)


def to_rows(column: na.Array) -> Floats:
    """Return a column of numbers or of equally long arrays, with a row for each of its rows."""
    if column.schema.type != na.Type.LIST:
        return to_floats(column)
    return flatten(column).astype(float).reshape(len(column), -1) if len(column) else np.empty((0, 1))


def to_dense(column: na.Array, present: Floats, count: int) -> Floats:
    """Return a row for each of `count` groups: the column's for the groups `present`, and zeros for the others."""
    values = to_rows(column)
    dense = np.zeros((count, *values.shape[1:]))
    dense[present.astype(int)] = values
    return dense


def flatten(column: na.Array) -> NDArray[Any]:
    """Return the values of `column` in one array, in their own type. Arrays are concatenated, and NULLs are omitted."""
    parts = []
    for values, offsets in map(_read_chunk, column.iter_chunks()):
        parts.append(_omit_null_texts(values[offsets[0] : offsets[-1]]))
    return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.empty(0)])


def flatten_rows(column: na.Array) -> list[NDArray[Any]]:
    """Return what `flatten` gives for each row of `column` alone."""
    return [
        _omit_null_texts(values[start:stop])
        for values, offsets in map(_read_chunk, column.iter_chunks())
        for start, stop in itertools.pairwise(offsets)
    ]


def _read_chunk(chunk: na.Array) -> tuple[NDArray[Any], Sequence[int]]:
    """Return the values of one `chunk`, and the offset at which each row starts and the last one ends."""
    offsets: Sequence[int] = range(len(chunk) + 1)
    if chunk.schema.type == na.Type.LIST:
        offsets = np.frombuffer(chunk.buffer(1), np.int32)[: len(chunk) + 1].tolist() or [0]
        chunk = chunk.child(0)
    if chunk.schema.type in (na.Type.BINARY, na.Type.STRING):
        return np.array(list(chunk.iter_py()), object), offsets
    return _view_numbers(chunk), offsets


def _omit_null_texts(values: NDArray[Any]) -> NDArray[Any]:
    return np.array([text for text in values if text is not None], object) if values.dtype == object else values


def _view_numbers(chunk: na.Array) -> NDArray[Any]:
    """Return the values of one `chunk`. Floats, which can be a whole sample, are not copied."""
    dtype = {na.Type.FLOAT: np.float32, na.Type.DOUBLE: np.float64}.get(chunk.schema.type)
    if dtype and len(chunk) and not chunk.buffer(0).size_bytes:  # without a bitmap of NULLs
        return np.frombuffer(chunk.buffer(1), dtype, len(chunk))
    return np.asarray(chunk.to_pysequence())
