"""
Updates the run dates in a stored spec's query and filter.

A model stores both rendered, with the dates of its fit, and their template in `spec.template`. Matching the two
locates each date. All other rendered values, such as parameters and a group's condition, stay as they were.
"""

import re
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from typing import NamedTuple

from airflow_kmeans.spec import KMeansSpec, Query

#: Renders a template in the context of the current DAG run.
Renderer = Callable[[str], str]

# Adjacent expressions form one unit, and so does everything from the first statement on.
_JINJA = re.compile(r"(\{%.*|\{#.*?#\}|\{\{.*?\}\}(?:[^'\s(),]*?\{\{.*?\}\})*)", re.DOTALL)
_RUN_DATE = re.compile(
    r"(?<!params\.)\b((prev_|next_|yesterday_|tomorrow_)?(ds|ts)(_nodash\w*)?|\w*(logical|execution)_date\w*"
    r"|\w*data_interval_\w+|run_after|now|utcnow|today)\b"
)
_SQL_TOKEN = re.compile(r"""(?:--|//|#).*|/\*[\s\S]*?\*/|(['"`])(?:\\.|(?!\1)[^\\])*\1|\w+|\S""")


class RunDate(NamedTuple):
    """The range of a rendered text that came from a date-dependent `template`."""

    start: int
    end: int
    template: str


class Selection(NamedTuple):
    """A source and a filter. `stale_templates` are the templates that still have the value of the fit."""

    source: str | Query
    where: str | None
    stale_templates: list[str]


def resolve_selection(
    spec: KMeansSpec, columns: Collection[str], overridden_columns: Collection[str], render: Renderer | None
) -> Selection:
    """
    Return the spec's source and filter for a prediction.

    :param columns: The source's column names.
    :param overridden_columns: The columns of the call's `where` and window. A date condition on one is removed.
    :param render: Renders the other dates. With None they keep the value of the fit.
    """
    source_dates, where_dates = _find_run_dates(spec)
    where = spec.where or "1"
    edits = []
    for start, end in _split_conjuncts(_tokenize(where)) if where_dates else ():
        dates = [date for date in where_dates if start <= date.start and date.end <= end]
        identifiers = find_identifiers(where[start:end])
        used_columns = identifiers & set(columns)
        is_simple = len(used_columns) == 1 and "select" not in map(str.lower, identifiers)
        if dates and is_simple and used_columns <= set(overridden_columns):
            edits.append((start, end, "1"))
            where_dates = [date for date in where_dates if date not in dates]
    if not render:
        stale_templates = [date.template for date in (*source_dates, *where_dates)]
        return Selection(spec.source, _apply_edits(where, edits) if spec.where else None, stale_templates)

    def render_dates(dates: list[RunDate]) -> list[tuple[int, int, str]]:
        return [(date.start, date.end, render(date.template)) for date in dates]

    source = spec.source
    if isinstance(source, Query):
        source = Query(sql=_apply_edits(source.sql, render_dates(source_dates)))
    where = _apply_edits(where, edits + render_dates(where_dates)).strip()
    return Selection(source, None if where in ("", "1") else where, [])


def find_identifiers(expression: str) -> set[str]:
    """Return the unquoted tokens of a SQL expression, without its string literals."""
    return {token[0].strip('`"') for token in _tokenize(expression) if token[1] != "'"}


def _tokenize(expression: str) -> list[re.Match[str]]:
    """Return the tokens of a SQL expression, without its comments."""
    return [token for token in _SQL_TOKEN.finditer(expression) if not token[0].startswith(("--", "//", "#", "/*"))]


def _find_run_dates(spec: KMeansSpec) -> tuple[list[RunDate], list[RunDate]]:
    """Return the run dates in the spec's query and in its filter."""
    template = spec.template or ""
    source = spec.source.sql if isinstance(spec.source, Query) else spec.source
    for separator in reversed(list(re.finditer(" WHERE ", template))):
        source_template, where_template = template[: separator.start()], template[separator.end() :]
        where_dates = _match_template(where_template, spec.where or "1")
        source_dates = None if where_dates is None else _match_template(source_template, source)
        if where_dates is not None and source_dates is not None:
            return source_dates, where_dates
    return [], []


def _match_template(template: str, rendered: str) -> list[RunDate] | None:
    """Return the run dates in `rendered`, or None if it does not match `template`."""
    parts = _JINJA.split(template)
    body = "(.*?)".join(rf"\s*{re.escape(literal.strip())}\s*" for literal in parts[::2])
    group_condition = r"(?:toString\()?`.*"  # appended to the filter by fit_groups
    for pattern in (rf"\({body}\) AND {group_condition}", body, *([group_condition] if template == "1" else [])):
        if match := re.fullmatch(pattern, rendered, re.DOTALL):
            expressions = enumerate(parts[1::2], 1)
            return [RunDate(*match.span(index), jinja) for index, jinja in expressions if _RUN_DATE.search(jinja)]
    return None


def _split_conjuncts(tokens: list[re.Match[str]]) -> Iterator[tuple[int, int]]:
    """Yield the range of each operand of the top-level ANDs in `tokens`, descending into parentheses."""
    depth = 0
    top_level = []
    for index, token in enumerate(tokens):
        word = token[0].upper()
        if word in (")", "]"):
            depth -= 1
        if depth == 0:
            top_level.append((index, word))
        if word in ("(", "["):
            depth += 1
    words = [word for _, word in top_level]
    if words == ["(", ")"]:
        yield from _split_conjuncts(tokens[1:-1])
        return
    separators = []
    in_between = False
    for index, word in top_level:
        if word == "AND" and not in_between:
            separators.append(index)
        if word in ("AND", "BETWEEN"):
            in_between = word == "BETWEEN"
    if separators and not {"OR", "CASE", "?", "SELECT"} & set(words):
        for before, after in pairwise([-1, *separators, len(tokens)]):
            yield from _split_conjuncts(tokens[before + 1 : after])
    elif tokens:
        yield tokens[0].start(), tokens[-1].end()


def _apply_edits(text: str, edits: list[tuple[int, int, str]]) -> str:
    for start, end, replacement in sorted(edits, reverse=True):
        text = text[:start] + replacement + text[end:]
    return text
