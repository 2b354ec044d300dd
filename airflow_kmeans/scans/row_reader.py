"""Fetches sampled rows from a source: as a pilot, inside the profile scan, or in a scan of their own."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.failures import PermanentQueryError
from airflow_kmeans.clickhouse.replies import flatten
from airflow_kmeans.clickhouse.scratch import count_stored_rows
from airflow_kmeans.clickhouse.settings import Settings
from airflow_kmeans.features.profile_columns import ProfileColumns
from airflow_kmeans.features.raw_rows import RawRows, TextColumn
from airflow_kmeans.features.relation import build_scan_settings
from airflow_kmeans.features.sampling import SamplingPlan
from airflow_kmeans.scans.source import Source

#: The aliases of a row's hash, and of its seeded hash.
HASH, KEY = "_km_hash", "_km_key"

_PILOT_ROWS, _PILOT_VALUES = 20_480, 2**21
# Each range of the pilot reads a granule, which is at most 6% of these rows.
_ROWS_PER_RANGE = 2**17
_MIN_RANGES, _MAX_RANGES, _MAX_RANGES_BEFORE_FILTER = 8, 64, 1024
# Bounds the tags and the Map entries that the profile scan returns, as an average for each row.
_MAX_ENTRIES_PER_ROW = 16


class _Field(NamedTuple):
    """SQL for one part of a raw row. An array has `width` elements, or that many at most on average."""

    sql: str
    is_array: bool = False
    width: int = 1


@dataclass(frozen=True)
class RowReader:
    """Writes and parses the queries that return the `columns` of `source` as `RawRows`, with keys from `seed`."""

    db: Connection
    source: Source
    columns: ProfileColumns
    seed: int = 0

    @property
    def definitions(self) -> dict[str, str]:
        """The aliases `HASH` and `KEY`."""
        return {HASH: self.columns.hash, KEY: f"intHash64(bitXor({HASH}, intHash64({self.seed})))"}

    @property
    def settings(self) -> Settings:
        """The query settings. Strings arrive as bytes, since they need not be valid UTF-8."""
        scan_settings = build_scan_settings(self.source.size, 4 * max(1, self.columns.values.width))
        return {**scan_settings, "output_format_arrow_string_as_string": 0}

    def build_sampling_condition(self, plan: SamplingPlan) -> str:
        """Return SQL that is true for the rows that `plan` samples."""
        if plan.uniform >= 1:
            return "1"
        per_weight = sql.format_float(plan.per_weight)
        if plan.center is not None and plan.coefficients is not None:
            values = self.columns.values
            if self.columns.allows_missing:
                values = values.map("ifNotFinite(toFloat64({x}), {center})", center=plan.center)
            per_weight = (
                f"({per_weight} + {values.build_squared_distance_sql(plan.center, np.sqrt(plan.coefficients))})"
            )
        weighted = f"{self.columns.weight} * {per_weight}" if self.columns.weight else per_weight
        return f"{KEY} / {2.0**64!r} < {sql.format_float(plan.uniform)} + {weighted}"

    def build_row_aggregates(self, condition: str, max_rows: int) -> dict[str, str]:
        """Return the aggregates that collect up to `max_rows` of the rows that meet `condition`, for `parse_rows`."""
        return {
            name: f"groupArray{'Array' if field.is_array else ''}If({max_rows * field.width})({field.sql}, {condition})"
            for name, field in self._build_fields().items()
        }

    def read_pilot(self, min_row_count: float = 0) -> tuple[RawRows, float]:
        """
        Return a few usable rows from all parts of the source, and an estimate of the number of usable rows.

        :param min_row_count: If the estimate is at most this, the rows need not be representative.
        """
        source = self.source
        pilot_size = max(256, min(_PILOT_ROWS, _PILOT_VALUES // max(1, self.columns.values.width)))
        stored_count = count_stored_rows(self.db, source.location) if source.location.cluster else source.stored_rows
        range_count = int(np.clip(source.size // _ROWS_PER_RANGE, _MIN_RANGES, _MAX_RANGES))
        period = max(1, source.size // range_count, stored_count // _MAX_RANGES_BEFORE_FILTER)
        length = min(period, pilot_size // range_count)
        offset = f"intDiv(number, {length}) * {period} + {(period - length) // 2} + number % {length}"
        offsets = f"SELECT {offset} FROM numbers({length * (stored_count // period)})"
        row_count: float = source.size
        # It fails if the source is no MergeTree, or if the user is granted only some of its columns.
        with suppress(PermanentQueryError):
            pilot = self._read_rows(f"_part_starting_offset + _part_offset IN ({offsets})", 4 * pilot_size)
            estimate = len(pilot) * period / length
            if len(pilot) >= pilot_size // 64:
                return pilot, estimate
            if source.condition != "1":  # `size` ignores a filter without an index
                if estimate <= min_row_count:
                    return pilot, estimate
                row_count = estimate
        pilot = self._read_rows("1", pilot_size)
        return pilot, row_count if len(pilot) == pilot_size else len(pilot)

    def read_distinct_rows(self, plan: SamplingPlan, frequent_keys: Sequence[int], max_rows: int) -> RawRows:
        """Return up to `max_rows` distinct rows with their counts: those that `plan` samples, and `frequent_keys`."""
        condition = self.build_sampling_condition(plan)
        if frequent_keys:
            condition = f"({condition} OR {KEY} IN {sql.format_array(frequent_keys)})"
        fields = {name: f"any({field.sql})" for name, field in self._build_fields().items()}
        query = self.source.build_select(
            fields | {"row_key": KEY, "row_count": "count()"},
            definitions=self.definitions,
            where=sql.join_conditions(self.columns.valid, condition),
            group_by=[KEY],
            limit=max_rows,
        )
        return self._fetch_rows(query).deduplicate()

    def parse_rows(self, result: Mapping[str, NDArray[Any]]) -> tuple[RawRows, bool]:
        """Return the rows in the flattened `result` of a query, and whether a size limit cut off some entries."""
        keys = result.get("row_key", np.empty(0, np.uint64))
        row_count = len(keys)
        parts = [
            result.get(f"row_values_{index}", np.empty(0)).reshape(row_count, part.width)
            for index, part in enumerate(self.columns.values.parts)
        ]
        texts, is_truncated = {}, False
        for index, label in enumerate(self.columns.texts):
            entries = result.get(f"row_texts_{index}", np.empty(0, object))
            ends = np.cumsum(result.get(f"row_lengths_{index}", np.empty(0)), dtype=np.intp)
            is_truncated = is_truncated or bool((ends > len(entries)).any())
            lengths = np.diff(np.minimum(ends, len(entries)), prepend=0)
            texts[label] = TextColumn(lengths, entries, result.get(f"row_amounts_{index}", np.ones(len(entries))))
        rows = RawRows(
            keys=keys,
            values=parts[0] if len(parts) == 1 else np.hstack([np.empty((row_count, 0), np.float32), *parts]),
            texts=texts,
            weights=result.get("row_weight", np.ones(row_count)),
            counts=result.get("row_count", np.ones(row_count)).astype(float),
        )
        return rows, is_truncated

    def _read_rows(self, condition: str, limit: int) -> RawRows:
        fields = {name: field.sql for name, field in self._build_fields().items()}
        where = sql.join_conditions(condition, self.columns.valid)
        return self._fetch_rows(
            self.source.build_select(fields, definitions=self.definitions, where=where, limit=limit)
        )

    def _fetch_rows(self, query: str) -> RawRows:
        reply = self.db.query_columns(query, self.settings)
        return self.parse_rows({name: flatten(column) for name, column in reply.items()})[0]

    def _build_fields(self) -> dict[str, _Field]:
        columns = self.columns
        fields = {"row_key": _Field(KEY)}
        if columns.weight:
            fields["row_weight"] = _Field(columns.weight)
        for index, part in enumerate(columns.values.parts):
            fields[f"row_values_{index}"] = _Field(
                part.even if columns.allows_missing else part.sql, part.is_array, part.width
            )
        for index, column in enumerate(columns.texts.values()):
            width = _MAX_ENTRIES_PER_ROW if column.is_array else 1
            fields[f"row_lengths_{index}"] = _Field(column.length)
            fields[f"row_texts_{index}"] = _Field(column.texts, column.is_array, width)
            if column.amounts:
                fields[f"row_amounts_{index}"] = _Field(column.amounts, True, width)
        return fields
