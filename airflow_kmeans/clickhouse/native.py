"""Encodes rows in the Native format. `client.insert` would import pandas first, which doubles a short task's time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from clickhouse_connect.driver.common import write_leb128
from clickhouse_connect.driver.insert import InsertContext
from numpy.typing import NDArray


def encode_native_block(context: InsertContext, rows: Sequence[Mapping[str, Any]]) -> bytes:
    """Return `rows` as one Native block, with the columns of `context`."""
    block = bytearray()
    write_leb128(len(context.column_names), block)
    write_leb128(len(rows), block)
    for column, column_type in zip(context.column_names, context.column_types, strict=True):
        for header in (column.encode(), column_type.insert_name.encode()):
            write_leb128(len(header), block)
            block += header
        column_type.write_column([row[column] for row in rows], block, context)
    return bytes(block)


def encode_row_binary(columns: Sequence[NDArray[Any]]) -> bytes:
    """Return numeric `columns` in the RowBinary format. A two-dimensional one is a column of arrays."""
    fields = []
    for column in columns:
        if column.ndim == 2:
            length = bytearray()
            write_leb128(column.shape[1], length)
            fields.append(np.broadcast_to(np.frombuffer(length, np.uint8), (len(column), len(length))))
        fields.append(np.ascontiguousarray(column).view(np.uint8).reshape(len(column), -1))
    return np.hstack(fields).tobytes()
