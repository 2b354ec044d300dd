"""The values that a rule can test: for each encoding, their SQL over the source and their values in the worker."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, tzinfo
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.features.encodings import (
    Array,
    Category,
    Code,
    Coordinates,
    Cycle,
    Encoding,
    Map,
    Number,
    Tags,
    Time,
    Tuple,
    unwrap_type,
)
from airflow_kmeans.features.encodings.coordinates import MAX_LATITUDE, MAX_LONGITUDE
from airflow_kmeans.features.encodings.times import parse_time_zone
from airflow_kmeans.model.explanation.portable_sql import format_decimal, format_identifier, format_string
from airflow_kmeans.record import Floats

# A threshold on one element of a longer array, such as an embedding, means nothing to a reader.
_MAX_ARRAY_LENGTH = 16
# The fields of a datetime from the most significant, with their lowest values, and the length of the preceding unit.
_TIME_FIELDS = {"month": 1, "day": 1, "hour": 0, "minute": 0, "second": 0, "microsecond": 0}
_TIME_UNIT_SECONDS = (365 * 86400, 30 * 86400, 86400, 3600, 60, 1)
# Python's datetime covers the years 1 to 9999.
_MIN_TIMESTAMP, _MAX_TIMESTAMP = -62_100_000_000, 253_402_000_000
# Per named cycle: the SQL of a unit, its first value, and the units in the period.
_CYCLE_UNITS = {
    "day": ("EXTRACT(HOUR FROM {})", 0, 24),
    "week": ("toDayOfWeek({})", 1, 7),
    "year": ("dayOfYear({})", 1, 365.25),
}


@dataclass(frozen=True, kw_only=True)
class Variable:
    """
    A number in each row. A rule restricts it to an interval.

    :param operand: Its SQL.
    :param compute_values: Returns it for each row of a matrix of its feature's dimensions, in the source's units.
    :param missing_tests: The SQL conditions under which the model fills in the feature's value.
    :param present_tests: The conditions that exclude those rows, where a comparison with `operand` does not.
    """

    operand: str
    compute_values: Callable[[Floats], Floats]
    missing_tests: tuple[str, ...] = ()
    present_tests: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """Its identifier in a stored rule."""
        return self.operand

    def round_threshold(self, low: float, high: float) -> float:
        """Return the roundest number in the middle half of (`low`, `high`]. It is an integer if both are."""
        is_integer = _are_integers(low, high)
        middle = low / 2 + high / 2
        first_digits = -math.ceil(math.log10(max(abs(low), abs(high))))
        for digits in range(first_digits, 1 if is_integer else first_digits + 16):
            if abs(round(middle, digits) - middle) <= high / 4 - low / 4:
                return round(middle, digits)
        return float(math.ceil(middle)) if is_integer else high

    def format_threshold(self, threshold: float) -> str:
        """Return `threshold` as a literal that can be compared with `operand`."""
        return format_decimal(threshold)

    def build_conditions(self, intervals: Sequence[tuple["Variable", float, float]]) -> list[str]:
        """Return the SQL conditions for `intervals`, which are those of all variables with this `operand`."""
        ((_, low, high),) = intervals
        bounds = ((">=", low), ("<", high))
        return [
            f"{self.operand} {sign} {self.format_threshold(bound)}" for sign, bound in bounds if math.isfinite(bound)
        ]


@dataclass(frozen=True, kw_only=True)
class _TimeVariable(Variable):
    """Seconds since 1970, which a rule shows as a date or a time in `zone`."""

    zone: tzinfo
    is_date: bool

    def round_threshold(self, low: float, high: float) -> float:
        """Return the start of the longest calendar unit in the middle half of (`low`, `high`]."""
        middle = (low + high) / 2
        for index, unit_seconds in enumerate(_TIME_UNIT_SECONDS):
            fields: dict[str, Any] = dict(list(_TIME_FIELDS.items())[index:])
            seconds = min(max(middle + unit_seconds / 2, _MIN_TIMESTAMP), _MAX_TIMESTAMP)
            start = datetime.fromtimestamp(seconds, self.zone).replace(**fields).timestamp()
            is_smallest_unit = unit_seconds == 86400 if self.is_date else unit_seconds == 1 and _are_integers(low, high)
            if abs(start - middle) <= (high - low) / 4 or is_smallest_unit:
                return start
        return round(middle, 6)

    def format_threshold(self, threshold: float) -> str:
        time = datetime.fromtimestamp(threshold, self.zone).replace(tzinfo=None)
        return format_string(str(time.date() if self.is_date else time))


@dataclass(frozen=True, kw_only=True)
class _FlagVariable(Variable):
    """A condition, as 0 or 1."""

    def build_conditions(self, intervals: Sequence[tuple[Variable, float, float]]) -> list[str]:
        ((_, low, _),) = intervals
        return [self.operand if low > 0 else f"NOT {self.operand}"]


@dataclass(frozen=True, kw_only=True)
class _CategoryVariable(Variable):
    """1 where `operand` is `literal`. With None, where it is none of `vocabulary`."""

    literal: str | None
    vocabulary: tuple[str, ...]

    @property
    def key(self) -> str:
        return f"{self.operand} = {self.literal or 'other'}"

    def build_conditions(self, intervals: Sequence[tuple[Variable, float, float]]) -> list[str]:
        allowed = [*self.vocabulary, None]
        for variable, low, _ in intervals:
            assert isinstance(variable, _CategoryVariable)
            allowed = [literal for literal in allowed if (literal == variable.literal) == (low > 0)]
        is_negated = None in allowed
        literals = [literal for literal in self.vocabulary if (literal in allowed) != is_negated]
        if len(literals) == 1:
            return [f"{self.operand} {'<>' if is_negated else '='} {literals[0]}"]
        return [f"{self.operand} {'NOT IN' if is_negated else 'IN'} ({', '.join(literals)})"]


class UnusableValues(NamedTuple):
    """
    The kinds of unusable values in one feature of a run's rows. A rule tests only for those that occur.

    :param has_missing: Some rows lack a usable value, which in a Float may be NaN.
    """

    has_missing: bool
    has_infinite: bool


def build_variables(
    encoding: Encoding, column_types: Mapping[str, str], time_zone: str, unusable: UnusableValues
) -> list[Variable]:
    """
    Return the variables of one feature.

    :param column_types: The types of the source's columns. That of an expression is unknown.
    :param time_zone: The zone of a time whose type has none.
    """
    if isinstance(encoding, Coordinates):
        return _build_coordinate_variables(encoding, column_types, unusable)
    feature = encoding.feature
    operand = format_identifier(feature.column) if feature.column else sql.parenthesize(str(feature.expression))
    column_type = column_types.get(feature.column or "", "Nullable(Float64)")
    if isinstance(encoding, Tags | Map | Array | Tuple):
        return list(_iterate_element_variables(encoding, operand, column_type, unusable))
    if isinstance(encoding, Category | Code):
        null_tests = (f"{operand} IS NULL",) if "Nullable" in column_type else ()
        variables = _iterate_category_variables(encoding, operand, unwrap_type(column_type))
        return [replace(variable, missing_tests=null_tests) for variable in variables]
    try:
        variable = _build_scalar_variable(encoding, operand, unwrap_type(column_type), time_zone)
    except ZoneInfoNotFoundError:  # a threshold cannot be written as a local time
        return []
    return [_add_missing_tests(variable, operand, column_type, unusable)]


def _add_missing_tests(variable: Variable, operand: str, column_type: str, unusable: UnusableValues) -> Variable:
    """Return `variable` with the tests for NULL, NaN and infinity in `operand`, which is read from a `column_type`."""
    missing_tests, present_tests = list(variable.missing_tests), list(variable.present_tests)
    if "Nullable" in column_type:
        missing_tests.append(f"{operand} IS NULL")
    if unusable.has_infinite:  # standard SQL has no isFinite, and the product is NaN unless `operand` is finite
        missing_tests.append(f"{operand} * 0 <> 0")
        present_tests.append(f"{operand} * 0 = 0")
    elif unusable.has_missing and "Float" in column_type:
        missing_tests.append(f"{operand} <> {operand}")
    return replace(variable, missing_tests=tuple(missing_tests), present_tests=tuple(present_tests))


def _are_integers(low: float, high: float) -> bool:
    """Return True for two different integers, which the conversion from scaled units has rounded up slightly."""
    return high - low > 0.5 and max(low % 1, high % 1) < 1e-3


def _select_column(index: int) -> Callable[[Floats], Floats]:
    return itemgetter((slice(None), index))


def _build_scalar_variable(encoding: Number | Time | Cycle, operand: str, type_name: str, time_zone: str) -> Variable:
    if isinstance(encoding, Time | Cycle) and encoding.type.startswith("Time"):
        operand = f"toFloat64({operand})"  # a time of day, in seconds
    elif isinstance(encoding, Time):
        is_date = not encoding.type.startswith("DateTime")
        zone = UTC if is_date else ZoneInfo(parse_time_zone(encoding.type) or time_zone)
        return _TimeVariable(operand=operand, compute_values=_select_column(0), zone=zone, is_date=is_date)
    if not isinstance(encoding, Cycle):
        return Variable(operand=operand, compute_values=_select_column(0))
    cycle = encoding.feature.cycle
    if isinstance(cycle, str) and encoding.type.startswith("Date"):
        template, first_unit, unit_count = _CYCLE_UNITS[cycle]
        return Variable(
            operand=template.format(operand),
            compute_values=lambda values: first_unit + np.floor(_compute_phases(values, unit_count)),
        )
    period = cycle if isinstance(cycle, int | float) else 86400.0
    literal = format_decimal(period)
    if type_name.startswith("UInt") and period == round(period):
        remainder = f"{operand} % {literal}"
    else:
        remainder = f"{operand} - {literal} * FLOOR({operand} / {float(period)!r})"
    return Variable(operand=remainder, compute_values=partial(_compute_phases, period=period))


def _compute_phases(values: Floats, period: float) -> Floats:
    """Return the phase in [0, `period`) of each (cosine, sine), rounded up so that it reaches a round threshold."""
    phases: Floats = (np.arctan2(values[:, 1], values[:, 0]) / (2 * math.pi) + 1e-7) % 1 * period
    return phases


def _build_coordinate_variables(
    encoding: Coordinates, column_types: Mapping[str, str], unusable: UnusableValues
) -> list[Variable]:
    """
    Return the longitude and the latitude. A position is missing if either is NULL or out of range.

    A point does not tell whether its column has -80 or 280, so the SQL wraps a longitude to [-180, 180) too.
    """

    def compute_degrees(values: Floats, index: int) -> Floats:
        # Rounding makes equal degrees equal again, and the offset makes them reach a round threshold.
        return (encoding.to_public_values(values)[:, index].round(9) + 180 + 1e-10) % 360 - 180

    columns = encoding.feature.columns
    longitude, latitude = map(format_identifier, columns)
    missing_tests = tuple(
        f"{format_identifier(column)} IS NULL" for column in columns if "Nullable" in column_types.get(column, "")
    )
    present_tests: tuple[str, ...] = ()
    if missing_tests or unusable.has_missing:
        present_tests = f"ABS({longitude}) <= {MAX_LONGITUDE:g}", f"ABS({latitude}) <= {MAX_LATITUDE:g}"
        missing_tests += (f"NOT ({' AND '.join(present_tests)})",)
    return [
        Variable(
            operand=operand,
            compute_values=partial(compute_degrees, index=index),
            missing_tests=missing_tests,
            present_tests=present_tests,
        )
        for index, operand in enumerate([f"{longitude} - 360 * FLOOR({longitude} / 360.0 + 0.5)", latitude])
    ]


def _iterate_category_variables(encoding: Category | Code, operand: str, type_name: str) -> Iterator[Variable]:
    if encoding.boolean:
        literals = tuple(map(str.upper, encoding.values))
    elif re.fullmatch(r"U?Int\d+", type_name):
        literals = encoding.values
    else:
        literals = tuple(map(format_string, encoding.values))

    def compare_with_value(values: Floats, index: int) -> Floats:
        if isinstance(encoding, Category):
            return values[:, index]
        codes = values[:, 0].round()
        flags: Floats = (np.where(codes < 0, len(literals), codes) == index).astype(float)
        return flags

    for index, literal in enumerate([*literals, None]):
        compute_values = partial(compare_with_value, index=index)
        yield _CategoryVariable(operand=operand, compute_values=compute_values, literal=literal, vocabulary=literals)


def _iterate_element_variables(
    encoding: Tags | Map | Array | Tuple, operand: str, column_type: str, unusable: UnusableValues
) -> Iterator[Variable]:
    """These types have no standard SQL, so the operands are ClickHouse's."""
    if isinstance(encoding, Tags):
        for index, tag in enumerate(encoding.values):
            yield _FlagVariable(operand=f"has({operand}, {format_string(tag)})", compute_values=_select_column(index))
        return
    tests = {}
    if isinstance(encoding, Tuple):
        elements = [f"tupleElement({operand}, {index + 1})" for index in range(encoding.width)]
    elif isinstance(encoding, Map):
        template = "ifNull({}[{}], 0)" if "Nullable" in column_type else "{}[{}]"
        keys = encoding.values if encoding.text_keys else ()
        elements = [template.format(operand, format_string(key)) for key in keys]
        column_type = column_type.replace("Nullable", "")
    else:
        is_readable = encoding.length <= _MAX_ARRAY_LENGTH and not encoding.element_type.startswith("QBit")
        elements = [f"{operand}[{index + 1}]" for index in range(encoding.length)] if is_readable else []
        tests = {"missing_tests": (f"empty({operand})",), "present_tests": (f"notEmpty({operand})",)}
    for index, element in enumerate(elements):
        variable = Variable(operand=element, compute_values=_select_column(index), **tests)
        yield _add_missing_tests(variable, element, column_type, unusable)
