"""Scatter plots of the sample along the principal components, and on a map."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from airflow_kmeans.record import Floats
from airflow_kmeans.report.cards import MAX_DETAILED_CLUSTERS, Card, Cards
from airflow_kmeans.report.charts.base import Chart, build_chart, build_title_axis, round_for_display, wrap_text
from airflow_kmeans.report.coordinates import compute_map_bounds, get_map_columns
from airflow_kmeans.report.data import Projection, ReportData
from airflow_kmeans.report.wording import format_percent, format_row_count, join_with_and

_HEIGHT = 480
_MAX_LABELS = 40
_MAX_NAMED_CLUSTERS = 5
# The frame grows by up to this factor to include a far cluster.
_MAX_FRAME_GROWTH = 2
_OFFSET_LABEL_STYLE = {"showarrow": True, "arrowhead": 0, "arrowwidth": 1.5, "ax": -34, "ay": -26, "standoff": 4}


def build_components_chart(cards: Cards, report_data: ReportData, dimensions: int) -> Chart | None:
    """Return the scatter plot along the first 2 or 3 `dimensions` components, or None if there are fewer."""
    projection = report_data.projection
    if len(projection.components) < dimensions:
        return None
    points = report_data.dots.components[:, :dimensions]
    cluster_indices = np.array(report_data.dots.clusters)
    axes: dict[str, Any] = {
        f"{axis}axis": {"title": {"text": f"PC{index + 1} ({format_percent(projection.explained[index])})"}}
        for index, axis in enumerate("xyz"[:dimensions])
    }
    traces = _build_point_traces(cards, cluster_indices, points)
    if dimensions == 3:
        return build_chart(
            traces, _HEIGHT, scene=axes | {"aspectmode": "cube"}, margin={"l": 0, "r": 0, "t": 0, "b": 0}
        )
    low, high = _compute_frame(cluster_indices, points)
    for index, axis in enumerate(axes.values()):
        axis["range"] = [low[index], high[index]]
    is_inside = ((low <= points) & (points <= high)).all(axis=1)
    labels = _build_labels(cards, cluster_indices, points, lambda cluster_points: np.median(cluster_points, axis=0))
    chart = build_chart([*traces, *_build_ellipse_traces(cards, projection)], _HEIGHT, annotations=labels, **axes)
    outside_count = np.count_nonzero(~is_inside)
    note = f"{outside_count:,} dot{' lies' if outside_count == 1 else 's lie'} outside the frame. "
    return chart | {
        "note": note + _describe_hidden_clusters(cards, cluster_indices, is_inside) if outside_count else ""
    }


def _compute_frame(cluster_indices: Any, points: Floats) -> tuple[Floats, Floats]:
    """Return the corners of a frame around the bulk of `points`, and around each cluster that is near enough."""
    low, high = np.quantile(points, [0.001, 0.999], axis=0, method="nearest")
    medians = np.array([np.median(points[cluster_indices == index], axis=0) for index in np.unique(cluster_indices)])
    reach = (_MAX_FRAME_GROWTH - 1) * (high - low)
    corners = np.vstack([low, high, medians[((low - reach <= medians) & (medians <= high + reach)).all(axis=1)]])
    extent = np.ptp(corners, axis=0)
    margin = np.where(extent > 0, 0.08 * extent, 1)
    return corners.min(axis=0) - margin, corners.max(axis=0) + margin


def _describe_hidden_clusters(cards: Cards, cluster_indices: Any, is_inside: Any) -> str:
    """Return a sentence that names the clusters with most of their points outside the frame, if there are any."""
    hidden_counts, counts = (np.bincount(cluster_indices, mask, cards.model.k) for mask in (~is_inside, None))
    hidden = [card for card in cards.by_size if 2 * hidden_counts[card.index] > counts[card.index]]
    names = [f"{cards.format_mention(card.id)} ({format_row_count(card.size)})" for card in hidden]
    if len(names) > _MAX_NAMED_CLUSTERS:
        names[_MAX_NAMED_CLUSTERS:] = [f"{len(names) - _MAX_NAMED_CLUSTERS:,} more"]
    return f"Mostly or wholly outside the frame: {join_with_and(names)}." if names else ""


def _build_ellipse_traces(cards: Cards, projection: Projection) -> list[dict[str, Any]]:
    """Return each cluster's 95% ellipse in the first two components, if the clusters have covariances."""
    covariances = cards.model.clusters.get_covariances()
    plane = projection.components[:2]
    if covariances is None:
        return []
    centers = projection.project_points(cards.model.scaled_centroids)[:, :2]
    angles = np.linspace(0, 2 * np.pi, 65)
    circle = np.sqrt(-2 * np.log(0.05)) * np.array([np.cos(angles), np.sin(angles)])
    traces = []
    for card in cards.by_size[:_MAX_LABELS]:
        variances, axes = np.linalg.eigh(plane @ covariances[card.index] @ plane.T)
        x, y = map(round_for_display, centers[card.index, :, None] + axes * np.sqrt(np.abs(variances)) @ circle)
        line = {"color": card.color, "width": 2}
        traces.append(
            {"x": x, "y": y, "mode": "lines", "line": line, "hoverinfo": "skip", "meta": {"cluster": card.id}}
        )
    return traces


def build_strip_chart(cards: Cards, report_data: ReportData) -> Chart:
    """Return a strip plot of each cluster in source units, for a model with one dimension."""
    model = cards.model
    projection = report_data.projection
    cluster_indices = np.array(report_data.dots.clusters)
    values = model.space.to_source_units(report_data.dots.components @ projection.components + projection.mean)
    heights = cluster_indices + np.random.default_rng(0).uniform(-0.3, 0.3, len(cluster_indices))
    labeled_cards = cards.by_index[:: 1 + model.k // 20]
    yaxis, height = build_title_axis([card.index for card in labeled_cards], [card.title for card in labeled_cards])
    return build_chart(
        _build_point_traces(cards, cluster_indices, np.column_stack([values, heights])),
        max(min(_HEIGHT, 120 + 50 * model.k), 90 + height),
        xaxis={"title": {"text": wrap_text(model.dimensions[0])}},
        yaxis=yaxis,
    )


def build_map_chart(cards: Cards, report_data: ReportData) -> Chart | None:
    """Return the scatter plot by longitude and latitude, or None if no point lies within the map bounds."""
    if report_data.dots.places is None:
        return None
    low, high = compute_map_bounds(report_data.dots.places)
    inside = ((low <= report_data.dots.places) & (report_data.dots.places <= high)).all(axis=1)
    coordinates, cluster_indices = report_data.dots.places[inside], np.array(report_data.dots.clusters)[inside]
    if not len(coordinates):
        return None
    labels = _build_labels(
        cards,
        cluster_indices,
        coordinates,
        lambda cluster_points: _find_densest_point(cluster_points, (high - low).max() / 100),
    )
    axes = [
        {"title": {"text": wrap_text(name)}, "range": [low[i], high[i]], "ticksuffix": "°"}
        for i, name in enumerate(get_map_columns(cards.model))
    ]
    aspect_ratio = 1 / max(np.cos(np.radians((low[1] + high[1]) / 2)), 0.1)
    chart = build_chart(
        _build_point_traces(cards, cluster_indices, coordinates),
        560,
        xaxis=axes[0],
        yaxis=axes[1] | {"scaleanchor": "x", "scaleratio": aspect_ratio},
        annotations=[label | _OFFSET_LABEL_STYLE | {"arrowcolor": label["bgcolor"]} for label in labels],
    )
    return chart | {"note": _describe_hidden_clusters(cards, np.array(report_data.dots.clusters), inside)}


def _find_densest_point(coordinates: Floats, radius: float) -> Floats:
    """Return the point with the most neighbors within `radius`. A mean could lie between two dense areas."""
    subsample = coordinates[:: 1 + len(coordinates) // 300]
    densest: Floats = subsample[(np.linalg.norm(subsample[:, None] - subsample, axis=2) <= radius).sum(axis=1).argmax()]
    return densest


def _build_point_traces(cards: Cards, cluster_indices: Any, points: Floats) -> list[dict[str, Any]]:
    """Return a trace for each cluster, or for each color if there are many. The largest clusters are at the back."""
    traces = []
    is_3d = points.shape[1] == 3
    is_detailed = cards.model.k <= MAX_DETAILED_CLUSTERS
    groups: dict[int | str, list[Card]] = defaultdict(list)
    for card in cards.by_size:
        groups[card.id if is_detailed else card.color].append(card)
    for group in groups.values():
        titles = {card.index: wrap_text(card.title) for card in group}
        mask = np.isin(cluster_indices, list(titles))
        card = group[0]
        traces.append(
            {
                "type": "scatter3d" if is_3d else "scatter",
                "mode": "markers",
                **{axis: round_for_display(values) for axis, values in zip("xyz", points[mask].T, strict=False)},
                "marker": {
                    "color": card.color,
                    "size": 2.5 if is_3d else 4.5 if len(points) > 500 else 8,
                    "opacity": 0.65,
                },
                "hovertext": f"{titles[card.index]}<br>{wrap_text(card.description)}"
                if is_detailed
                else [titles[index] for index in cluster_indices[mask]],
                "hoverinfo": "text",
                "meta": {"cluster": card.id},
            }
        )
    return traces


def _build_labels(
    cards: Cards, cluster_indices: Any, points: Floats, find_anchor: Callable[[Floats], Floats]
) -> list[dict[str, Any]]:
    """Return an annotation with each cluster's id at `find_anchor` of its points, for up to `_MAX_LABELS` clusters."""
    if cards.model.k > _MAX_LABELS:
        return []
    style = {"showarrow": False, "font": {"color": "#fff", "size": 12}, "bordercolor": "#1b2430", "borderpad": 3}
    coordinates = {
        cards.by_index[index]: find_anchor(points[cluster_indices == index]) for index in np.unique(cluster_indices)
    }
    return [
        style | {"x": float(x), "y": float(y), "text": f"<b>{card.id}</b>", "bgcolor": card.color}
        for card, (x, y) in coordinates.items()
    ]
