"""The chart of each cluster's share by version."""

from airflow_kmeans.report.cards import MAX_DETAILED_CLUSTERS, Cards
from airflow_kmeans.report.charts.base import Chart, build_chart, wrap_text
from airflow_kmeans.report.colors import get_cluster_color

_HEIGHT = 300


def build_sizes_chart(cards: Cards, versions: dict[int, dict[int, int]]) -> Chart | None:
    """Return the chart of the largest clusters' shares in `versions`, or None for fewer than two versions."""
    if len(versions) < 2:
        return None
    titles = {card.id: card.title for card in cards.by_size[:MAX_DETAILED_CLUSTERS]}
    ended = {id_ for sizes in versions.values() for id_ in sizes} - set(cards.model.cluster_ids)
    titles |= {id_: f"{cards.format_title(id_)} (ended)" for id_ in sorted(ended)[-MAX_DETAILED_CLUSTERS:]}
    traces = [
        {
            "x": [f"v{version}" for version in versions],
            "y": [sizes[id_] / sum(sizes.values()) if id_ in sizes else None for sizes in versions.values()],
            "customdata": [sizes.get(id_) for sizes in versions.values()],
            "name": wrap_text(title),
            "mode": "lines+markers",
            "line": {"color": get_cluster_color(id_), "dash": "dot" if id_ in ended else "solid"},
            "hovertemplate": "%{x}: %{y:.1%}, %{customdata:,} rows",
        }
        for id_, title in sorted(titles.items())
    ]
    chart = build_chart(
        traces,
        _HEIGHT,
        xaxis={"type": "category", "showgrid": False},
        yaxis={"tickformat": ".1~%", "rangemode": "tozero"},
    )
    # The page renders the legend: Plotly's scrolls when it is long, which a printed page cannot.
    return chart | {"legend": [(title, get_cluster_color(id_)) for id_, title in sorted(titles.items())]}
