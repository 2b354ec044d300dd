"""The profile scan: row counts, moments, the id check and the sample, from one read of the source."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.replies import flatten_rows
from airflow_kmeans.features.profile import DailyTotals, RowCounts, TableProfile, WeightedMoments
from airflow_kmeans.features.profile_columns import ProfileColumns
from airflow_kmeans.features.raw_rows import RawRows
from airflow_kmeans.features.sampling import (
    RANDOM_KEY_COUNT,
    RawSample,
    Sampler,
    SamplingPlan,
    contains_sample,
    find_frequent_keys,
    thin_rows,
)
from airflow_kmeans.record import Floats
from airflow_kmeans.scans.moments import build_moment_aggregates
from airflow_kmeans.scans.row_reader import HASH, KEY, RowReader
from airflow_kmeans.scans.source import Source

log = logging.getLogger(__name__)

#: The alias that is 1 for a usable row, and otherwise 0.
VALID = "_km_valid"
_SAMPLED, _KNOWN_INDEX = "_km_sampled", "_km_known_index"
_DAY = "_km_day"
# The leading bits of a Float64 are its binary logarithm within 0.09, which is precise enough for the day checks.
_MANTISSA_BITS, _EXPONENT_BIAS, _LOG_FRACTION_BITS = 52, 1023, 8
# One in this many rows of a truncated result serves as the pilot of the next scan.
_PILOT_STRIDE = 16


@dataclass(frozen=True)
class DailyRequest:
    """
    The totals to compute for each of `day_count` days.

    :param index_sql: A row's day, from 0. A row with another index is not counted.
    :param values: The SQL of each scalar feature, by label.
    :param sums: By key, the SQL of an integer to add up, and the condition for the rows that count, usable or not.
    """

    index_sql: str
    day_count: int
    values: Mapping[str, str]
    sums: Mapping[str, tuple[str, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class ProfileRequest:
    """
    What a profile scan computes beside the row counts.

    :param plan: Which rows to return. None returns none.
    :param shift: A typical value of each dimension. Without it, the moments are those of the returned rows.
    :param needs_extremes: Compute each dimension's minimum and maximum.
    :param id_sql: The id column, to check that it is unique.
    :param needs_key_counts: Draw the random keys that detect frequent rows.
    """

    plan: SamplingPlan | None = None
    max_rows: int = 0
    shift: Floats | None = None
    needs_extremes: bool = False
    id_sql: str | None = None
    days: DailyRequest | None = None
    needs_key_counts: bool = True


def profile_source(
    db: Connection,
    source: Source,
    columns: ProfileColumns,
    sampler: Sampler,
    seed: int,
    *,
    needs_extremes: bool = False,
    id_sql: str | None = None,
    days: DailyRequest | None = None,
    check_pilot: Callable[[RawRows], None] = lambda pilot: None,
) -> tuple[TableProfile, RawSample]:
    """
    Profile `source` and draw its sample. That takes a second scan only if the pilot was not representative.

    :param needs_extremes: Compute each dimension's minimum and maximum.
    :param id_sql: The id column, to check that it is unique.
    :param days: The totals to compute for each day.
    :param check_pilot: Can raise an error before the scan.
    """
    reader = RowReader(db, source, columns, seed)
    plan = SamplingPlan()
    if source.size > sampler.max_rows_without_plan or (columns.texts and not source.size):
        pilot, row_count = reader.read_pilot(sampler.max_rows_without_plan)
        check_pilot(pilot)
        if len(pilot) and row_count > sampler.max_rows_without_plan:
            plan = sampler.build_provisional_plan(pilot, row_count)
    request = ProfileRequest(plan, sampler.max_fetched_rows, plan.center, needs_extremes, id_sql, days)
    profile = scan_profile(reader, request)[()]
    if profile.rows_are_truncated and plan.center is None:  # the size was unknown or outdated
        pilot = profile.rows.take(np.arange(0, len(profile.rows), _PILOT_STRIDE))
        plan = sampler.build_provisional_plan(pilot, profile.counts.rows)
        del profile  # frees its rows before the next scan
        profile = scan_profile(reader, replace(request, plan=plan, shift=plan.center))[()]

    exact_plan = sampler.build_exact_plan(profile)
    if not contains_sample(profile, plan, exact_plan):
        log.info("The pilot was not representative of %s, so the sample takes a second scan", source.name)
        profile = replace(profile, rows=profile.rows.take(np.arange(0)))  # frees them before the next scan
        frequent_keys = find_frequent_keys(profile)
        profile = replace(profile, rows=reader.read_distinct_rows(exact_plan, frequent_keys, sampler.max_fetched_rows))
    sample = thin_rows(profile.rows, exact_plan, profile.counts.rows)
    return replace(profile, rows=sample.rows), sample


def scan_profile(
    reader: RowReader, request: ProfileRequest, keys: Sequence[str] = ()
) -> dict[tuple[Hashable, ...], TableProfile]:
    """
    Profile the reader's source in one scan.

    :param keys: SQL expressions to group by.
    :return: The profile for each combination of their values. Without keys, the only one is under `()`.
    """
    columns, plan = reader.columns, request.plan
    definitions = {VALID: f"toUInt8({columns.valid})", **reader.definitions}
    aggregates = _build_count_aggregates(columns) | _build_statistics_aggregates(columns, request)
    if request.days:
        definitions[_DAY] = request.days.index_sql
        aggregates |= _build_daily_aggregates(request.days)
    if plan:
        condition = sql.join_conditions(VALID, reader.build_sampling_condition(plan))
        if plan.known_rows:
            count = len(plan.known_rows)
            known_keys = f"CAST({sql.format_array(plan.known_rows.keys.tolist())}, 'Array(UInt64)')"
            definitions[_KNOWN_INDEX] = f"transform({KEY}, {known_keys}, range({count}), {count})"
            aggregates["known_counts"] = f"countResampleIf(0, {count}, 1)({_KNOWN_INDEX}, {VALID})"
            condition += f" AND {_KNOWN_INDEX} = {count}"
        if request.needs_key_counts and plan.center is not None:  # without a center, every row is returned
            aggregates["random_keys"] = f"groupArraySampleIf({RANDOM_KEY_COUNT})({KEY}, {VALID})"
        definitions[_SAMPLED] = f"toUInt8({condition})"
        aggregates["sampled_count"] = f"countIf({_SAMPLED})"
        aggregates |= reader.build_row_aggregates(_SAMPLED, request.max_rows)
    key_columns = {f"group_{index}": key for index, key in enumerate(keys)}
    query = reader.source.build_select(key_columns | aggregates, definitions=definitions, group_by=list(key_columns))
    reply = reader.db.query_columns(query, reader.settings)
    key_values = [list(reply.pop(name).iter_py()) for name in key_columns]
    results = (dict(zip(reply, row, strict=True)) for row in zip(*map(flatten_rows, reply.values()), strict=True))
    return {
        tuple(values[index] for values in key_values): _parse_profile(reader, request, result)
        for index, result in enumerate(results)
    }


def _build_count_aggregates(columns: ProfileColumns) -> dict[str, str]:
    aggregates = {
        "all_rows": "count()",
        "rows": f"countIf({VALID})",
        "distinct": f"uniqIf({HASH}, {VALID})",
        "fingerprint": f"sumIf({HASH}, {VALID})",
    }
    if weight := columns.weight:
        aggregates |= {
            "weightless": f"countIf({weight} = 0)",
            "negative_weights": f"countIf({weight} < 0)",
            "weight": f"sumIf({weight}, {VALID})",
            "min_weight": f"minIf({weight}, {VALID})",
        }
    if columns.skip_causes:
        flags = sql.format_array(f"toUInt8({condition})" for condition in columns.skip_causes.values())
        aggregates["skip_causes"] = f"sumForEachIf(if({VALID}, [], {flags}), NOT {VALID})"
    for index, length in enumerate(columns.array_lengths.values()):
        aggregates[f"lengths_{index}"] = f"[minIf({length}, {length} > 0), max({length})]"
    return aggregates


def _build_statistics_aggregates(columns: ProfileColumns, request: ProfileRequest) -> dict[str, str]:
    values = columns.values
    aggregates: dict[str, str] = {}
    if request.shift is not None and values.parts:
        moments = build_moment_aggregates(
            values, request.shift, columns.weight, where=VALID, allows_missing=columns.allows_missing
        )
        aggregates |= moments.columns
    if request.needs_extremes and values.parts:
        aggregates |= {function: values.aggregate(function, VALID) for function in ("min", "max")}
    if request.id_sql:
        aggregates["distinct_ids"] = f"uniqExact({request.id_sql})"
    return aggregates


def _build_daily_aggregates(days: DailyRequest) -> dict[str, str]:
    def build_call(function: str, *values: str, condition: str) -> str:
        if days.day_count == 1:  # Resample adds one row at a time, and a plain aggregate a whole block
            return f"[{function}If({', '.join([*values, f'bitAnd({condition}, {_DAY} = 0)'])})]"
        return f"{function}ResampleIf(0, {days.day_count}, 1)({', '.join([*values, _DAY, condition])})"

    aggregates = {"daily_rows": build_call("count", condition=VALID)}
    for index, value in enumerate(days.values.values()):
        condition = f"bitAnd({VALID}, bitAnd(isFinite({value}), {value} != 0))"
        leading_bits = f"bitShiftRight(reinterpretAsUInt64(abs({value})), {_MANTISSA_BITS - _LOG_FRACTION_BITS})"
        aggregates[f"daily_counts_{index}"] = build_call("count", condition=condition)
        aggregates[f"daily_logs_{index}"] = build_call("sum", leading_bits, condition=condition)
    for index, (value, condition) in enumerate(days.sums.values()):
        aggregates[f"daily_sums_{index}"] = build_call("sum", value, condition=condition)
    return aggregates


def _parse_daily_totals(days: DailyRequest, result: Mapping[str, Floats]) -> DailyTotals:
    log_sums = {}
    for index, label in enumerate(days.values):
        counts = result[f"daily_counts_{index}"].astype(float)
        exponent_sums = result[f"daily_logs_{index}"] / 2**_LOG_FRACTION_BITS - _EXPONENT_BIAS * counts
        log_sums[label] = np.array([counts, exponent_sums * np.log(2)])
    sums = {key: result[f"daily_sums_{index}"].tolist() for index, key in enumerate(days.sums)}
    return DailyTotals(result["daily_rows"].astype(float), log_sums, sums)


def _parse_profile(reader: RowReader, request: ProfileRequest, result: Mapping[str, NDArray[Any]]) -> TableProfile:
    columns, plan, width = reader.columns, request.plan, reader.columns.values.width
    totals = {name: values[0].item() for name, values in result.items() if len(values) == 1 and values.dtype != object}
    row_count = totals["rows"]
    counts = RowCounts(
        all_rows=totals["all_rows"],
        rows=row_count,
        weightless=totals.get("weightless", 0),
        weight=totals.get("weight", row_count),
        unit_weight=min(1, totals.get("min_weight") or 1),
        distinct=min(totals["distinct"], row_count),
        fingerprint=f"{totals['fingerprint']:X}",
    )
    rows, is_truncated = reader.parse_rows(result)
    is_truncated = is_truncated or len(rows) < totals.get("sampled_count", 0)
    if plan and plan.known_rows:
        known_rows = replace(plan.known_rows, counts=result["known_counts"].astype(float))
        rows = rows.concatenate(known_rows.take(np.flatnonzero(known_rows.counts)))
    if request.shift is not None and width and row_count:
        moments = WeightedMoments.from_sums(request.shift, result["weights"], result["sums"], result["squares"])
    else:
        rows = rows.deduplicate()
        moments = WeightedMoments.from_values(rows.values, rows.weights * rows.counts)
    extremes = None
    if "min" in result:
        extremes = np.array([result["min"], result["max"]], float) if row_count else np.full((2, width), np.nan)
    lengths = {label: result[f"lengths_{index}"].tolist() for index, label in enumerate(columns.array_lengths)}
    return TableProfile(
        counts=counts,
        moments=moments,
        extremes=extremes,
        skip_causes=+Counter(dict(zip(columns.skip_causes, map(int, result.get("skip_causes", ())), strict=False))),
        negative_weight_count=totals.get("negative_weights", 0),
        array_lengths={label: (shortest, longest) for label, (shortest, longest) in lengths.items() if longest},
        ids_are_unique=totals.get("distinct_ids") == counts.all_rows,
        rows=rows,
        rows_are_truncated=is_truncated,
        key_counts=Counter(result["random_keys"].tolist() if "random_keys" in result else ()),
        days=_parse_daily_totals(request.days, result) if request.days else None,
    )
