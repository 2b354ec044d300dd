"""
Column types for views whose source may change.

A view casts its result to the types that it was created with, so 257 would read as 1 after a UInt8 was widened. It
must therefore declare the widest type of a column's family, and check that the column is still in that family.
"""

import re

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.column_types import WRAPPER_PATTERN, get_storable_type, make_nullable, unwrap_type

_FAMILY_PATTERNS = {
    "UInt64": r"UInt(?:8|16|32|64)",
    "Int64": r"Int(?:8|16|32|64)",
    "Float64": r"B?Float\d+",
    "String": r"String|Enum\d+\(.*\)",
    "Date32": r"Date|Date32",
}


def get_widest_type(column_type: str) -> str:
    """Return the type that holds every value of the family of `column_type`, and NULL if it can."""
    inner_type = unwrap_type(column_type)
    families = (widest for widest, pattern in _FAMILY_PATTERNS.items() if re.fullmatch(pattern, inner_type))
    return make_nullable(get_storable_type(next(families, inner_type)))


def build_type_check_sql(column: str, column_type: str) -> str:
    """Return a constant condition: whether `get_widest_type(column_type)` holds the SQL expression `column`."""
    family_pattern = _FAMILY_PATTERNS.get(unwrap_type(get_widest_type(column_type)))
    exact_pattern = re.escape(" ".join(unwrap_type(column_type).split())).replace(r"\ ", " ")
    return build_type_match_sql(column, family_pattern or exact_pattern)


def build_type_match_sql(column: str, pattern: str) -> str:
    """Return a constant condition: whether the unwrapped type of `column` matches the regular expression `pattern`."""
    full_pattern = rf"^{WRAPPER_PATTERN}*(?:{pattern})\)*$"
    return f"match(toTypeName({column}), {sql.quote_string(full_pattern)})"
