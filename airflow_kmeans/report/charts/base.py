"""Colors and helpers that all charts share."""

import html
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from airflow_kmeans.record import Floats

Chart = dict[str, Any]
ACCENT, MUTED = "#3b7dd8", "#8f9bab"
_AXIS_TITLE_WIDTH = 24
_LINE_HEIGHT = 16


def build_chart(traces: list[dict[str, Any]], height: int, **layout: Any) -> Chart:
    """Return a Plotly figure of `traces` as plain data, with `height` in pixels."""
    return {"data": traces, "layout": {"height": height, **layout}}


def wrap_text(text: str, width: int = 40) -> str:
    """Return `text` in lines of at most `width` characters, escaped since Plotly interprets tags and %{fields}."""
    lines = (html.escape(line, quote=False).replace("%{", "&#37;{") for line in textwrap.wrap(text, width))
    return "<br>".join(lines)


def build_title_axis(positions: Sequence[float], titles: Sequence[str]) -> tuple[dict[str, Any], int]:
    """Return a vertical axis with the whole `titles` at `positions`, and the height in pixels that they need."""
    texts = [wrap_text(title, _AXIS_TITLE_WIDTH) for title in titles]
    line_count = 1 + max(text.count("<br>") for text in texts)
    return {"tickvals": list(positions), "ticktext": texts}, len(texts) * (6 + _LINE_HEIGHT * line_count)


def round_for_display(values: Floats) -> list[Any]:
    """Return `values` rounded to five significant digits of their range."""
    digits = 4 - int(np.floor(np.log10(np.ptp(values) or 1))) if values.size else 0
    numbers: list[Any] = np.round(values, digits).tolist()
    return numbers
