"""Formats names and values as SQL text."""

import base64
import hashlib
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import TypedDict, Unpack

import numpy as np

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.record import Floats

# Every alias starts with this, so that none can hide a column of the user's.
ALIAS_PREFIX = "_km_"

# Beyond this many numbers ClickHouse spends longer parsing a query than a person would spend reading it.
_MAX_LITERAL_COUNT = 2000
_NAME_PART = r"`(?:[^`]|``)+`|[^.`]+"


def quote_identifier(*parts: str) -> str:
    """Return the quoted identifier of `parts`, such as a column, or a database and a table."""
    return ".".join(_quote_text(part, "`") for part in parts)


def quote_string(value: str) -> str:
    """Return `value` as a string literal."""
    return _quote_text(value, "'")


def _quote_text(value: str, quote: str) -> str:
    return quote + value.replace("\\", "\\\\").replace(quote, "\\" + quote).replace("\0", "\\0") + quote


def format_strings(values: Iterable[str]) -> str:
    """Return `values` as an array of string literals."""
    return format_array(map(quote_string, values))


def format_array(expressions: Iterable[object]) -> str:
    """Return an array of SQL `expressions`."""
    return f"[{', '.join(map(str, expressions))}]"


def format_float(value: float) -> str:
    """Return `value` as a Float64 literal that ClickHouse reads back to the same bits."""
    if 0 < abs(value) < sys.float_info.min:  # ClickHouse 25.8 cannot parse a subnormal number
        return f"reinterpretAsFloat64(toUInt64({np.float64(value).view(np.uint64)}))"
    return repr(float(value))


def format_floats(values: Floats, *, among: int = 0) -> str:
    """Return `values` as an Array(Float64) literal. `among` is the count of numbers in the whole query."""
    if max(among, len(values)) <= _MAX_LITERAL_COUNT:
        return format_array(map(format_float, values))
    packed = base64.b64encode(np.asarray(values, dtype="<f8").tobytes()).decode()
    return f"reinterpret(base64Decode('{packed}'), 'Array(Float64)')"


def format_rows(values: Floats) -> list[str]:
    """Return an array literal for each row of the matrix `values`."""
    return [format_floats(row, among=values.size) for row in values]


def format_datetime(value: datetime) -> str:
    """Return `value` as a DateTime64 in UTC, to the microsecond."""
    return f"toDateTime64('{value.astimezone(UTC):%Y-%m-%d %H:%M:%S.%f}', 6, 'UTC')"


def parenthesize(user_sql: str) -> str:
    """Return `user_sql` as one operand. A line break ends any trailing comment."""
    return f"({user_sql}\n)" if re.search(r"--|#|//", user_sql) else f"({user_sql})"


def bind_value(alias: str, value: str, body: str) -> str:
    """Return `body`, in which `alias` stands for `value`. The name is local, and the value is computed once."""
    return f"arrayMap({alias} -> {body}, [{value}])[1]"


def build_sum(terms: list[str]) -> str:
    """Return SQL for the sum of any number of `terms`."""
    while len(terms) > 16:  # a long chain of additions would exceed the limit on a query's depth
        terms = [build_sum(terms[start : start + 16]) for start in range(0, len(terms), 16)]
    return f"({' + '.join(terms)})"


def join_conditions(*conditions: str | None) -> str:
    """Return `conditions` joined by AND, without those that are missing or always true."""
    return " AND ".join(condition for condition in conditions if condition and condition != "1") or "1"


class Materialized(str):
    """
    A definition that `build_select` turns into a column with ARRAY JOIN.

    ClickHouse analyzes an alias in WITH again at each use, which takes seconds for a large expression.
    """

    __slots__ = ()


class Clauses(TypedDict, total=False):
    """The rest of a SELECT. An entry of `group_by` or `order_by` is a key of its columns, or else any expression."""

    distinct: bool
    group_by: Sequence[str]
    having: str
    order_by: Sequence[str]
    limit: int | str


def build_select(
    columns: Mapping[str, str],
    table: str,
    *,
    definitions: Mapping[str, str] = {},
    where: str = "1",
    **clauses: Unpack[Clauses],
) -> str:
    """
    Return one flat SELECT. Its columns come back from `Connection` under the keys of `columns`.

    `definitions` go in WITH and never in a subquery: around a Distributed table, a subquery would bring
    every row to the initiator.
    """

    def format_entries(entries: Sequence[str]) -> str:
        # Never by position: ClickHouse garbles that for the shards if the column has named steps.
        return ", ".join(get_output_alias(entry) if entry in columns else entry for entry in entries)

    joins = {alias: sql for alias, sql in definitions.items() if isinstance(sql, Materialized)}
    parts = {
        "WITH": ",".join(f"\n    {sql} AS {alias}" for alias, sql in definitions.items() if alias not in joins),
        "SELECT DISTINCT" if clauses.get("distinct") else "SELECT": ",".join(
            f"\n    {sql} AS {get_output_alias(key)}" for key, sql in columns.items()
        ),
        "FROM ": table + "".join(f"\nARRAY JOIN [{sql}] AS {alias}" for alias, sql in joins.items()),
        "WHERE ": "" if where == "1" else where,
        "GROUP BY ": format_entries(clauses.get("group_by", ())),
        "HAVING ": clauses.get("having", ""),
        "ORDER BY ": format_entries(clauses.get("order_by", ())),
        "LIMIT ": str(clauses.get("limit", "")),
    }
    return "\n".join(keyword + part for keyword, part in parts.items() if part)


def get_output_alias(key: str) -> str:
    """Return the alias of the column `key` of `build_select`, for GROUP BY and ORDER BY."""
    return f"{ALIAS_PREFIX}out_{key}"


def order_descending(key: str) -> str:
    """Return an entry of `order_by` that sorts by the column `key` of `build_select`, descending."""
    return f"{get_output_alias(key)} DESC"


def split_table(source: str) -> tuple[str | None, str]:
    """
    Return the database and the table of `source`, which is `table` or `database.table`, with optional backticks.

    :raises KMeansError: If `source` has another form.
    """
    if "://" in source:  # not repeated, since it may hold a password
        raise KMeansError("A URL was given where a table's name belongs. Write table or database.table.")
    match = re.fullmatch(rf"(?:({_NAME_PART})\.)?({_NAME_PART})", source)
    if not match:
        raise KMeansError(f"{source!r} is not a table's name. Write table or database.table, with backticks if needed.")
    database, table = (part[1:-1].replace("``", "`") if part and part[0] == "`" else part for part in match.groups())
    return database, table


def compute_digest(*parts: object) -> str:
    """Return a short hash of `parts` that is safe in a table's name and in a query's id."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def slugify(label: str) -> str:
    """Return `label` in a form that is valid in a table's name. Two labels never share a slug."""
    if re.fullmatch(r"\w{1,64}", label, re.ASCII):
        return label
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', label)[:64]}_{compute_digest(label)}"
