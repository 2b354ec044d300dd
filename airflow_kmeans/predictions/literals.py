"""
Merges queries that differ only in their numbers into one query, which reads those numbers from columns.

ClickHouse takes far longer to plan a model's query than to run it on a small group. The models of a family mostly
yield the same SQL with other constants, whatever their algorithm, so one plan can serve thousands of them.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from airflow_kmeans.clickhouse import sql

_QUOTED = r"""'(?:[^'\\]|\\.)*'|`(?:[^`\\]|\\.)*`|"(?:[^"\\]|\\.)*\""""
_FLOAT = r"-?(?:\d+\.\d+(?:e[+-]\d+)?|\d+e[+-]\d+|inf|nan)"
_NUMBER = rf"(?:{_FLOAT}|-?\d+)"
_VECTOR = rf"\[{_NUMBER}(?:, {_NUMBER})*\]"
_MATRIX = rf"\[{_VECTOR}(?:, {_VECTOR})*\]"
# Strings, single integers and subscripts stay in the text, because many functions require them to be constant.
_TOKEN = re.compile(rf"{_QUOTED}|(?<![\w.)\]`])(?P<literal>{_MATRIX}|{_VECTOR}|{_FLOAT}(?!\w))")


class SplitQuery(NamedTuple):
    """A query as its floats and numeric arrays (`literals`), and the `fragments` of text around them."""

    fragments: tuple[str, ...]
    literals: tuple[str, ...]


def split_literals(query: str) -> SplitQuery:
    """Return `query` split at its floats and numeric arrays."""
    fragments = []
    literals = []
    start = 0
    for token in _TOKEN.finditer(query):
        if token["literal"]:
            fragments.append(query[start : token.start()])
            literals.append(token[0])
            start = token.end()
    return SplitQuery((*fragments, query[start:]), tuple(literals))


def merge_queries(queries: Sequence[SplitQuery]) -> tuple[str, dict[str, Sequence[str]]]:
    """
    Return one query for `queries`, which have equal fragments. A literal that differs among them becomes a column.

    :return: The query, and for each of those columns its literal in each of `queries`.
    """
    columns: dict[tuple[str, ...], str] = {}
    first_fragment, *fragments = queries[0].fragments
    parts = [first_fragment]
    for values, fragment in zip(zip(*(query.literals for query in queries), strict=True), fragments, strict=True):
        is_constant = len(set(values)) == 1
        parts.append(values[0] if is_constant else columns.setdefault(values, f"{sql.ALIAS_PREFIX}p{len(columns)}"))
        parts.append(fragment)
    return "".join(parts), {column: values for values, column in columns.items()}
