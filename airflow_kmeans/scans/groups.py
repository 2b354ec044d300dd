"""Finds the groups of a source, and builds the SQL that selects their rows."""

import re
from collections.abc import Callable, Sequence

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.column_types import get_storable_type, unwrap_type
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.settings import Settings
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.record import Record
from airflow_kmeans.scans.source import Source
from airflow_kmeans.spec import KMeansSpec

MAX_GROUPS = 100_000

#: A group's value as text, or None for NULL. With several columns it is a tuple of those.
GroupKey = str | tuple[str | None, ...] | None

_MAX_NAME_LENGTH = 200
_NULL_MARKER = "N"  # not a hexadecimal digit
# These types compare exactly with their own text, which lets ClickHouse use the table's key.
_TEXT_COMPARABLE_TYPES = re.compile(r"String|U?Int\d+|Date|Date32|UUID|Enum.*")


class Group(Record):
    """
    The rows that have one value in each of the columns `by`.

    :param by: The columns.
    :param types: The type of each column.
    :param hex_values: The bytes of each value's text as hexadecimal digits, or None for NULL.
    :param row_count: The number of rows, usable or not.
    """

    by: tuple[str, ...]
    types: tuple[str, ...]
    hex_values: tuple[str | None, ...]
    row_count: int = 0

    @property
    def values(self) -> tuple[str | None, ...]:
        """Each column's value as ClickHouse writes it, or None for NULL."""
        return tuple(None if digits is None else _decode_value(digits) for digits in self.hex_values)

    @property
    def key(self) -> GroupKey:
        """The only one of `values`, or all of them if there are several."""
        return self.values[0] if len(self.by) == 1 else self.values

    @property
    def label(self) -> str:
        """The columns and their values, as in `region=north,year=2024`."""
        pairs = zip(self.by, self.values, strict=True)
        return ",".join(f"{column} is NULL" if value is None else f"{column}={value}" for column, value in pairs)

    @property
    def scan_key(self) -> str:
        """A text that identifies the group among those with the same columns."""
        return ",".join(_NULL_MARKER if digits is None else digits for digits in self.hex_values)

    @property
    def digest(self) -> str:
        """A short hash of `scan_key`."""
        return sql.compute_digest(self.scan_key)

    @property
    def condition(self) -> str:
        """SQL that selects the group's rows from the source."""
        return build_groups_condition([self], sql.quote_identifier)

    def build_model_name(self, family_name: str) -> str:
        """
        Build the name of the group's model.

        :param family_name: The name in the family's spec.
        :return: A name like `trips:region=north`. A long, unprintable or ambiguous one ends in a hash.
        """
        name = f"{family_name}:{self.label}"
        is_ambiguous = len(self.by) > 1 and any("," in (value or "") for value in self.values)
        if len(name) <= _MAX_NAME_LENGTH and name.isprintable() and name == name.strip() and not is_ambiguous:
            return name
        printable = "".join(char if char.isprintable() else " " for char in name)
        digest = sql.compute_digest(name, self.hex_values) if is_ambiguous else sql.compute_digest(name)
        return f"{printable[: _MAX_NAME_LENGTH - 13]}~{digest}"

    def spec(self, base_spec: KMeansSpec) -> KMeansSpec:
        """
        Build the spec of the group's model.

        :param base_spec: The family's spec.
        :return: That spec with the group's name and filter.
        """
        where = sql.join_conditions(base_spec.where and sql.parenthesize(base_spec.where), self.condition)
        return base_spec.model_copy(update={"name": self.build_model_name(base_spec.name), "where": where})


def parse_group_columns(by: str | Sequence[str]) -> tuple[str, ...]:
    """Return the column names in `by`. Raise a `KMeansError` unless it is one name or a sequence of distinct names."""
    columns = (by,) if isinstance(by, str) else tuple(by) if isinstance(by, Sequence) else ()
    if not columns or not all(isinstance(column, str) for column in columns) or len(set(columns)) < len(columns):
        raise KMeansError(f"by must be a column name or a list of distinct column names, not {by!r:.200}.")
    return columns


def find_groups(db: Connection, source: Source, by: Sequence[str]) -> list[Group]:
    """
    Return the groups of `source`, in the order of the columns `by`, which are among its inputs.

    :raises KMeansError: If there are more than `MAX_GROUPS`.
    """
    types = tuple(get_storable_type(source.get_type(column)) for column in by)
    keys = {f"value_{index}": _build_comparable_sql(source.read(by[index]), types[index]) for index in range(len(by))}
    counts = source.build_select(keys | {"rows": "count()"}, group_by=list(keys), limit=MAX_GROUPS + 1)
    aliases = list(map(sql.get_output_alias, keys))
    order = [
        f"toFloat64OrNull({alias}), {alias}" if re.match("B?Float|Decimal", unwrap_type(column_type)) else alias
        for alias, column_type in zip(aliases, types, strict=True)
    ]
    columns = {"key": _build_key_sql(aliases), "row_count": sql.get_output_alias("rows")}
    stop_at_limit: Settings = {"max_rows_to_group_by": MAX_GROUPS, "group_by_overflow_mode": "break"}
    rows = db.query_rows(sql.build_select(columns, f"({counts})", order_by=order), stop_at_limit)
    if len(rows) > MAX_GROUPS:
        raise KMeansError(
            f"by={', '.join(map(repr, by))} has more than {MAX_GROUPS:,} values, which is the limit on groups. "
            "Group by a coarser column, or divide the values among several names with where."
        )
    return [
        Group(by=tuple(by), types=types, hex_values=parse_scan_key(row["key"]), row_count=row["row_count"])
        for row in rows
    ]


def find_present_keys(db: Connection, source: Source, groups: Sequence[Group]) -> set[str]:
    """Return the `scan_key` of each of `groups` that has a row in `source`."""
    key = build_group_key_sql(source, groups[0].by)
    where = f"{key} IN {sql.format_strings(group.scan_key for group in groups)}"
    return {row["key"] for row in db.query_rows(source.build_select({"key": key}, where=where, distinct=True))}


def parse_scan_key(scan_key: str) -> tuple[str | None, ...]:
    """Return the `hex_values` of the group with `scan_key`."""
    return tuple(None if digits == _NULL_MARKER else digits for digits in scan_key.split(","))


def build_group_key_sql(source: Source, by: Sequence[str]) -> str:
    """Return SQL for the `scan_key` of a row's group. The columns `by` are among the inputs of `source`."""
    return _build_key_sql([source.read(column) for column in by])


def build_group_index_sql(source: Source, groups: Sequence[Group]) -> str:
    """Return SQL for the index in `groups` of a row's group. It is `len(groups)` for any other row."""
    keys = sql.format_strings(group.scan_key for group in groups)
    count = len(groups)
    return f"toUInt32(transform({build_group_key_sql(source, groups[0].by)}, {keys}, range({count}), {count}))"


def build_groups_condition(groups: Sequence[Group], read: Callable[[str], str]) -> str:
    """Return SQL that selects the rows of `groups`, which have the same columns. `read` gives a column's SQL."""
    columns = list(map(read, groups[0].by))
    conditions = []
    for index, column in enumerate(columns):
        hex_values = dict.fromkeys(group.hex_values[index] for group in groups)
        literals = [format_value(digits) for digits in hex_values if digits is not None]
        compared = _build_comparable_sql(column, groups[0].types[index])
        alternatives = [f"{column} IS NULL"] if None in hex_values else []
        if len(literals) == 1:
            alternatives.append(f"{compared} = {literals[0]}")
        elif literals:
            alternatives.append(f"{compared} IN ({', '.join(literals)})")
        conditions.append(alternatives[0] if len(alternatives) == 1 else f"({' OR '.join(alternatives)})")
    if len(columns) > 1 and len(groups) > 1:  # the conditions so far admit every combination of the values
        conditions.append(f"{_build_key_sql(columns)} IN {sql.format_strings(group.scan_key for group in groups)}")
    return sql.join_conditions(*conditions)


def build_typed_value_sql(scan_key_sql: str, index: int, column_type: str) -> str:
    """Return SQL for the value at `index` in a `scan_key`, as `column_type`."""
    digits = f"splitByChar(',', {scan_key_sql})[{index + 1}]"
    if "Nullable" in column_type:
        digits = f"nullIf({digits}, '{_NULL_MARKER}')"
    return f"CAST(unhex({digits}), {sql.quote_string(column_type)})"


def format_value(hex_digits: str | None) -> str:
    """Return one of a group's `hex_values` as a string literal, or NULL."""
    if hex_digits is None:
        return "NULL"
    try:
        text = bytes.fromhex(hex_digits).decode()
    except UnicodeDecodeError:
        return f"unhex('{hex_digits}')"
    return sql.quote_string(text).replace("{", r"\x7B")  # so that a value is never taken for a template


def _decode_value(hex_digits: str) -> str:
    raw = bytes.fromhex(hex_digits)
    text = raw.decode(errors="backslashreplace")
    return text if text.encode() == raw else f"{text} (0x{hex_digits})"  # bytes, as of a hash or another encoding


def _build_comparable_sql(column: str, column_type: str) -> str:
    return column if _TEXT_COMPARABLE_TYPES.fullmatch(unwrap_type(column_type)) else f"toString({column})"


def _build_key_sql(columns: Sequence[str]) -> str:
    parts = [f"ifNull(hex(toString({column})), '{_NULL_MARKER}')" for column in columns]
    joined = ", ',', ".join(parts)
    return f"CAST({parts[0] if len(parts) == 1 else f'concat({joined})'}, 'String')"
