"""The types of a text cell, each with the DuckDB SQL that parses it. Unparsable text gives NULL."""

from collections.abc import Callable
from dataclasses import dataclass

from airflow_kmeans.files import duck

_SPACE = r"[ '\x{A0}\x{202F}\x{2019}]"
_ISO_DATE = r"\d{4}[-/]\d\d?[-/]\d\d?"


@dataclass(frozen=True)
class ValueType:
    """
    A type that text cells can be parsed as.

    :param plural: The noun for its values in an error message.
    :param duck_type: The DuckDB type of the parsed value.
    :param build_sql: Maps the SQL of a cell to the SQL of the parsed value.
    """

    plural: str
    duck_type: str
    build_sql: Callable[[str], str]


def _build_if_matches_sql(cell: str, pattern: str, value: str) -> str:
    return f"if(regexp_full_match(trim({cell}), {duck.quote_string(f'(?i){pattern}')}), {value}, NULL)"


def _build_number_sql(cell: str, plain: str, decimal: str, thousands: str) -> str:
    """Return SQL that casts `plain`, and only if that fails removes thousands separators from `cell`."""
    integer_part = rf"(\d+|[1-9]\d{{0,2}}(([{thousands}]|{_SPACE})\d{{3}})+)"
    pattern = rf"[-+\x{{2212}}]?({integer_part}([{decimal}]\d*)?|[{decimal}]\d+)(e[-+\x{{2212}}]?\d+)?"
    digits = f"regexp_replace({cell}, {duck.quote_string(f'[{thousands}]|{_SPACE}')}, '', 'g')"
    cleaned = f"TRY_CAST(translate({digits}, ',\N{MINUS SIGN}', '.-') AS DOUBLE)"
    return f"coalesce(TRY_CAST({plain} AS DOUBLE), {_build_if_matches_sql(cell, pattern, cleaned)})"


def _build_decimal_comma_sql(cell: str) -> str:
    return _build_number_sql(cell, f"if(contains({cell}, '.'), NULL, replace({cell}, ',', '.'))", ",", ".")


def _build_integer_sql(cell: str) -> str:
    number = f"TRY_CAST({cell} AS BIGINT)"  # which rounds 1.5
    return f"if({number}::VARCHAR = replace({cell}, ' ', ''), {number}, NULL)"


def _build_list_sql(cell: str) -> str:
    """Return SQL that parses a list of numbers, also without commas as NumPy prints it."""
    with_commas = rf"regexp_replace(regexp_replace({cell}, '\s+(\]|$)', '\1', 'g'), '([^\s[])\s+', '\1,', 'g')"
    list_text = f"if(contains({cell}, ','), {cell}, {with_commas})"
    return f"if(starts_with(ltrim({cell}), '['), TRY(CAST({list_text} AS DOUBLE[])), NULL)"


def build_timestamp_type(date_format: str | None) -> ValueType:
    """Return the type of timestamps in ISO 8601 or in `date_format`."""

    def build_sql(cell: str) -> str:
        seconds = rf"regexp_replace(trim({cell}), '([T ]\d\d:\d\d)([-+Z])', '\1:00\2')"  # DuckDB 1.4 needs them
        iso = _build_if_matches_sql(cell, rf"{_ISO_DATE}([T ] *\d.*)?", f"TRY_CAST({seconds} AS TIMESTAMPTZ)")
        if not date_format:
            return iso
        parsed = f"try_strptime(trim({cell}), {duck.quote_string(date_format)})"  # whose %Y reads 10 as the year 10
        return f"coalesce(if(year({parsed}) >= 100, {parsed}::TIMESTAMPTZ, NULL), {iso})"

    return ValueType("dates", "TIMESTAMPTZ", build_sql)


INTEGER = ValueType("numbers", "BIGINT", _build_integer_sql)
PLAIN_FLOAT = ValueType("numbers", "DOUBLE", "TRY_CAST({} AS DOUBLE)".format)
DECIMAL_POINT = ValueType("numbers", "DOUBLE", lambda cell: _build_number_sql(cell, cell, ".", ","))
DECIMAL_COMMA = ValueType("numbers", "DOUBLE", _build_decimal_comma_sql)
#: Numbers without a decimal mark, such as 007, 1e5 and 1 234.
UNMARKED = ValueType(
    "numbers", "DOUBLE", lambda cell: _build_if_matches_sql(cell, "[^.,]*", DECIMAL_POINT.build_sql(cell))
)
DATE = ValueType(
    "dates", "DATE", lambda cell: _build_if_matches_sql(cell, _ISO_DATE, f"TRY_CAST(trim({cell}) AS DATE)")
)
BOOL = ValueType(
    "words", "BOOLEAN", lambda cell: _build_if_matches_sql(cell, "true|false", f"lower(trim({cell})) = 'true'")
)
LIST = ValueType("lists of numbers", "DOUBLE[]", _build_list_sql)
TEXT = ValueType("words", "VARCHAR", "nullif(nfc_normalize(trim({})), '')".format)

NUMBER_TYPES = frozenset({INTEGER, PLAIN_FLOAT, DECIMAL_POINT, DECIMAL_COMMA, UNMARKED})
