"""Identifiers and literals that ClickHouse and standard SQL read alike."""

import re

import numpy as np

# Words that ClickHouse, DuckDB, PostgreSQL or SQLite do not read as a column name unless they are quoted.
_RESERVED_TEXT = """
add all alter analyse analyze and anti any array as asc asof asymmetric at authorization autoincrement between binary
both by case cast check collate collation column commit concurrently constraint create cross current_catalog
current_date current_role current_schema current_time current_timestamp current_user default deferrable delete desc
describe distinct do drop else end escape except exists false fetch for foreign freeze from full glob grant group having
ilike in index inf infinity initially inner insert intersect interval into is isnull join lambda lateral leading left
like limit localtime localtimestamp nan natural not nothing notnull null offset on only or order outer overlaps pivot
placing positional primary qualify raise references returning right select semi session_user set show similar some
summarize symmetric system_user table tablesample then to top trailing transaction true union unique unpack unpivot
update user using values variadic verbose when where window with
"""
_RESERVED_WORDS = frozenset(_RESERVED_TEXT.split())


def format_identifier(name: str) -> str:
    """Return the column `name`, in double quotes if a database may need them."""
    is_plain = re.fullmatch(r"[a-z_][a-z0-9_]*", name) and name not in _RESERVED_WORDS
    return name if is_plain else _quote_text(name, '"')


def format_string(value: str) -> str:
    """Return `value` as a string literal."""
    return _quote_text(value, "'")


def _quote_text(text: str, quote: str) -> str:
    """Only ClickHouse reads a doubled backslash as one, but the quoted text ends at the same quote in each dialect."""
    return quote + text.replace("\\", "\\\\").replace(quote, 2 * quote) + quote


def format_decimal(value: float) -> str:
    """Return the shortest literal for `value`, without an exponent at ordinary magnitudes."""
    return np.format_float_positional(value + 0.0, trim="-") if not value or 1e-9 < abs(value) < 1e15 else repr(value)
