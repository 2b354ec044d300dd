"""Prints models, tables and progress."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from shlex import quote

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from airflow_kmeans.cli.explanation import format_explanation
from airflow_kmeans.features.encodings import format_number
from airflow_kmeans.model.matching import Event
from airflow_kmeans.model.model import Model
from airflow_kmeans.report.coordinates import suggest_map_columns
from airflow_kmeans.report.wording import format_row_count, get_cost_name

# A pipe has no width, and its reader expects each row on one line.
_PIPE_WIDTH = 100_000
_COLUMN_GAP = 3
_BAR_WIDTH = 30
_MAX_EVENTS = 8
_MAX_FEATURES = 30
_MAX_WORDS = 6
_MAX_FEATURE_COLUMNS = 6
_SCORE_TITLES = {"calinski_harabasz": "Calinski-Harabasz", "silhouette": "silhouette", "bic": "BIC"}


def create_console(*, stderr: bool = False) -> Console:
    """Return a console for standard output or `stderr` that does not interpret markup in user text."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def create_table(*headers: str, text_columns: int = 0) -> Table:
    """Return an empty table whose first `text_columns` columns are left-aligned, and the others right-aligned."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for index, header in enumerate(headers):
        table.add_column(
            escape_control_characters(header), justify="left" if index < text_columns else "right", overflow="fold"
        )
    return table


def escape_control_characters(text: str) -> str:
    """Return `text` with terminal control characters escaped."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


@contextmanager
def show_progress() -> Iterator[None]:
    """Show the pipeline's log on standard error: as one changing line on a terminal, and else line by line."""
    console = create_console(stderr=True)
    logger = logging.getLogger("airflow_kmeans")
    with console.status("Starting") as status:

        class Handler(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                message = Text(escape_control_characters(record.getMessage()))
                if console.is_terminal and record.levelno < logging.WARNING:
                    status.update(message)
                else:
                    console.print(message, soft_wrap=True)

        handler = Handler()
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            yield
        finally:
            logger.removeHandler(handler)


def print_json(value: object) -> None:
    """Print `value` as indented JSON."""
    print(json.dumps(value, indent=2, allow_nan=False, default=str))


def print_model(model: Model, as_json: bool = False, *, warnings_logged: bool = False) -> None:
    """
    Print `model` as tables or as JSON.

    :param warnings_logged: The warnings were just written to standard error, so a terminal does not repeat them.
    """
    if as_json:
        print_json(model.to_dict())
        return
    console = create_console()
    state = "published" if model.published else "not published"
    skipped = f" ({model.skipped_rows:,} skipped)" if model.skipped_rows else ""
    console.print(escape_control_characters(f"{model.name}, version {model.version} ({state})"), style="bold")
    cost_name = get_cost_name(model)
    counts = f"{model.k} cluster{'' if model.k == 1 else 's'} in {format_row_count(model.rows)}{skipped}"
    console.print(f"{counts}, {cost_name.title} {format_number(model.sse)}\n")
    if model.kept_back and not model.published:
        console.print(escape_control_characters(model.kept_back) + "\n", style="yellow", soft_wrap=True)
    if len(model.candidates) > 1:
        console.print(_build_scores_table(model))
        console.print(f"\n{model.choice.reason}\n", soft_wrap=True)
    _print_wide_table(console, _list_cluster_rows(model))
    for line in format_explanation(model):
        console.print(escape_control_characters(line), soft_wrap=True)
    notes = [] if warnings_logged and console.is_terminal else list(model.warnings)
    hidden_count = len(model.spec.features) - _MAX_FEATURES
    if hidden_count > 0:
        notes.append(f"{hidden_count:,} more features are not shown. --json has them all.")
    if model.space.is_code.any():
        notes.append(f"A category shows its cluster's mode. {cost_name.title}: {cost_name.definition}.")
    if map_columns := suggest_map_columns(model):
        notes.append("For a map in the report, add --longitude {} --latitude {}.".format(*map(quote, map_columns)))
    if model.drift and model.drift.events:
        print_events(model.drift.events, model.names, f"Since version {model.drift.against_version}: ")
    for note in notes:
        console.print(escape_control_characters(f"Note: {note}"), soft_wrap=True)


def print_events(events: Sequence[Event], names: Mapping[int, str], prefix: str = "") -> None:
    """Print the first drift `events` after `prefix`, with the clusters' `names`."""
    text = " ".join(event.describe(names) for event in events[:_MAX_EVENTS])
    if len(events) > _MAX_EVENTS:
        text += f" And {len(events) - _MAX_EVENTS:,} more such changes."
    print("\n" + escape_control_characters(prefix + text))


def _build_scores_table(model: Model) -> Table:
    """Return the scores of each K, with a bar for its SSE."""
    scores = {
        key: title
        for key, title in _SCORE_TITLES.items()
        if any(getattr(candidate, key) for candidate in model.candidates)
    }
    table = create_table("K", get_cost_name(model).title, "", *scores.values(), "steps")
    table.columns[2].justify = "left"
    max_sse = max(candidate.sse for candidate in model.candidates) or 1
    for candidate in model.candidates:
        is_chosen = candidate.k == model.k
        bar = "█" * round(_BAR_WIDTH * candidate.sse / max_sse)
        if is_chosen:
            bar += " ◀ chosen"
        if candidate.estimated:
            bar += " (estimate)"
        score_cells = (
            "" if getattr(candidate, key) is None else format_number(getattr(candidate, key)) for key in scores
        )
        table.add_row(
            str(candidate.k),
            format_number(candidate.sse),
            bar,
            *score_cells,
            str(candidate.iterations),
            style="bold" if is_chosen else None,
        )
    return table


def _list_cluster_rows(model: Model) -> list[list[str]]:
    """Return a header and a row for each cluster, or a row for each feature if that is narrower."""
    descriptions = model.describe_clusters()
    if model.topics:
        for cluster_id, values in zip(model.cluster_ids, descriptions, strict=True):
            values["(words)"] = (
                ", ".join(model.topics[cluster_id].words[:_MAX_WORDS]) if cluster_id in model.topics else ""
            )
    features = list(descriptions[0])[:_MAX_FEATURES]
    rows = [["cluster", "rows", "share", *features]]
    for cluster_id, size, values in zip(model.cluster_ids, model.sizes, descriptions, strict=True):
        cluster = f"{cluster_id} {model.names[cluster_id]}" if cluster_id in model.names else str(cluster_id)
        rows.append([cluster, f"{size:,}", f"{size / model.rows:.1%}", *(values[feature] for feature in features)])
    if len(features) > max(_MAX_FEATURE_COLUMNS, model.k):
        return [list(column) for column in zip(*rows, strict=True)]
    return rows


def _print_wide_table(console: Console, rows: list[list[str]]) -> None:
    """Print `rows`, of which the first is the header, in blocks of columns that fit. Each repeats the first column."""
    rows = [list(map(escape_control_characters, row)) for row in rows]
    max_width = console.width // 2 - _COLUMN_GAP
    widths = [min(max(map(cell_len, column)), max_width) for column in zip(*rows, strict=True)]
    blocks = [[0]]
    for index in range(1, len(widths)):
        if sum(widths[shown] + _COLUMN_GAP for shown in (*blocks[-1], index)) > console.width:
            blocks.append([0])
        blocks[-1].append(index)
    for block in blocks:
        header, *body = ([row[index] for index in block] for row in rows)
        table = create_table(*header, text_columns=1)
        for column, index in zip(table.columns, block, strict=True):
            column.width = widths[index]
        for row in body:
            table.add_row(*row)
        if block is not blocks[0]:
            console.print()
        console.print(table)
