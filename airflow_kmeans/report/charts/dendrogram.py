"""The dendrogram of a hierarchical model."""

from airflow_kmeans.report.cards import MAX_CARDS, Cards
from airflow_kmeans.report.charts.base import MUTED, Chart, build_chart, build_title_axis


def build_dendrogram_chart(cards: Cards) -> Chart | None:
    """Return the horizontal dendrogram of `cards`, truncated to `MAX_CARDS` leaves, or None without a hierarchy."""
    linkage = cards.model.clusters.build_linkage()
    if linkage is None or not len(linkage):
        return None
    from scipy.cluster.hierarchy import dendrogram

    tree = dendrogram(linkage, MAX_CARDS, truncate_mode="lastp", no_plot=True)
    k = cards.model.k
    positions = [10 * index + 5 for index in range(len(tree["leaves"]))]
    titles = [
        cards.by_index[leaf].title if leaf < k else f"{linkage[leaf - k, 3]:.0f} clusters" for leaf in tree["leaves"]
    ]
    colors = [cards.by_index[leaf].color if leaf < k else MUTED for leaf in tree["leaves"]]
    x, y = ([value for link in tree[key] for value in (*map(float, link), None)] for key in ("dcoord", "icoord"))
    traces: list[Chart] = [
        {"x": x, "y": y, "mode": "lines", "line": {"color": MUTED, "width": 1.5}, "hoverinfo": "x"},
        {
            "x": [0] * len(positions),
            "y": positions,
            "mode": "markers",
            "marker": {"color": colors, "size": 10},
            "hoverinfo": "skip",
        },
    ]
    yaxis, height = build_title_axis(positions, titles)
    return build_chart(
        traces, 90 + height, xaxis={"title": {"text": "distance at the merge"}}, yaxis=yaxis | {"showgrid": False}
    )
