"""Charts of the search for K: each candidate's scores and convergence."""

import math

import numpy as np

from airflow_kmeans.model.model import Model
from airflow_kmeans.report.charts.base import ACCENT, MUTED, Chart, build_chart

_HEIGHT = 230
# A K whose SSE changes by less than this share is omitted from the convergence chart.
_MIN_RELATIVE_CHANGE = 1e-4


def build_score_chart(model: Model, score: str) -> Chart | None:
    """Return the chart of `score` by K, or None for fewer than two candidates. An estimate has an open marker."""
    values = {
        candidate.k: getattr(candidate, score)
        for candidate in model.candidates
        if getattr(candidate, score) is not None
    }
    if len(values) < 2:
        return None
    estimated = {candidate.k for candidate in model.candidates if candidate.estimated}
    curve = {
        "x": list(values),
        "y": list(values.values()),
        "mode": "lines+markers",
        "line": {"color": MUTED, "width": 2},
        "marker": {
            "color": [ACCENT if k == model.k else MUTED for k in values],
            "size": [13 if k == model.k else 6 for k in values],
            "symbol": ["circle-open" if k in estimated else "circle" for k in values],
            "opacity": 1,
            "line": {"width": [2 if k in estimated else 0 for k in values]},
        },
        "hovertemplate": "K=%{x}: %{y:,.5~r}<extra></extra>",
    }
    chosen = {"type": "line", "x0": model.k, "x1": model.k, "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    return build_chart(
        [curve],
        _HEIGHT,
        xaxis={"title": {"text": "K"}, "tickvals": list(values)[:: math.ceil(len(values) / 12)], "showgrid": False},
        yaxis={"rangemode": "tozero" if score == "sse" else "normal"},
        shapes=[chosen | {"line": {"color": ACCENT, "width": 1, "dash": "dot"}}],
    )


def build_convergence_chart(model: Model, sse_by_step: dict[int, dict[int, float]]) -> Chart | None:
    """Return the chart of each step's SSE relative to the last, or None if the chosen K's SSE did not change."""
    lines = {
        k: steps
        for k, steps in sse_by_step.items()
        if np.ptp(list(steps.values())) > _MIN_RELATIVE_CHANGE * steps[max(steps)]
    }
    if model.k not in lines:
        return None
    traces = [
        {
            "x": list(steps),
            "y": [round(sse / steps[max(steps)] - 1, 9) for sse in steps.values()],
            "mode": "lines+markers",
            "line": {"color": ACCENT if k == model.k else MUTED, "width": 3 if k == model.k else 1},
            "marker": {"size": 7 if k == model.k else 4},
            "hovertemplate": f"K={k}, step %{{x}}: %{{y:+.3~p}}<extra></extra>",
        }
        for k, steps in sorted(lines.items(), key=lambda item: item[0] == model.k)
    ]
    xaxis = {"title": {"text": "step"}, "dtick": math.ceil(max(map(max, lines.values())) / 8), "showgrid": False}
    return build_chart(traces, _HEIGHT, xaxis=xaxis, yaxis={"tickformat": ".2~p", "rangemode": "tozero"})
