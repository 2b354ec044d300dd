"""
Lays out the Sankey charts of the flows between clusters, which `flows.html` renders as static SVG.

Plotly's own Sankey chart animates each redraw, so it is empty on a printed page.
"""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from airflow_kmeans.model.drift import Drift, Move
from airflow_kmeans.report.cards import MAX_DETAILED_CLUSTERS, Cards
from airflow_kmeans.report.charts.base import MUTED
from airflow_kmeans.report.colors import get_cluster_color
from airflow_kmeans.report.data import Moves

MAX_FLOWS = 20
# In pixels.
_TOTAL_NODE_HEIGHT, _LINE_HEIGHT, _NODE_GAP = 280, 15, 8
# The characters in a line of a label on a phone.
_LABEL_WIDTH = 20


@dataclass(frozen=True)
class FlowNode:
    """A cluster on one side of the chart. `top` and `height` are in pixels."""

    title: str
    color: str
    row_count: int
    top: float
    height: float


@dataclass(frozen=True)
class FlowLink:
    """The rows that go from `source` to `target`, as a band of `height` pixels."""

    source: FlowNode
    target: FlowNode
    row_count: int
    source_top: float
    target_top: float
    height: float
    is_change: bool


@dataclass(frozen=True)
class FlowChart:
    """A Sankey chart of `height` pixels."""

    sources: list[FlowNode]
    targets: list[FlowNode]
    links: list[FlowLink]
    height: float


def build_moves_chart(cards: Cards, moves: Moves) -> FlowChart | None:
    """Return the chart of the ids in `moves`, or None if it would be empty."""
    return _build_chart(cards, moves.counts, "Came", "Left")


def build_drift_chart(cards: Cards, drift: Drift) -> FlowChart | None:
    """Return the chart of the same rows under both models of `drift`, or None if it would be empty."""
    flows = [Move(from_cluster=flow.source, to_cluster=flow.target, rows=flow.rows) for flow in drift.flows]
    return _build_chart(cards, flows, "Skipped", "")


def _build_chart(cards: Cards, flows: Sequence[Move], null_source: str, null_target: str) -> FlowChart | None:
    """
    Return the chart of `flows`. With many clusters, it has only the largest flows between different clusters.

    :param null_source: The title of a source that is not a cluster. `null_target` is that of a target.
    """
    if max(len({flow.from_cluster for flow in flows} - {None}), cards.model.k) > MAX_DETAILED_CLUSTERS:
        changes = [flow for flow in flows if flow.from_cluster != flow.to_cluster]
        flows = sorted(changes, key=lambda flow: -flow.rows)[:MAX_FLOWS]
    if not flows:
        return None
    flows = sorted(flows, key=lambda flow: (_get_sort_key(flow.from_cluster), _get_sort_key(flow.to_cluster)))
    scale = _TOTAL_NODE_HEIGHT / sum(flow.rows for flow in flows)
    source_counts: Counter[int | None] = Counter()
    target_counts: Counter[int | None] = Counter()
    offsets = []
    for flow in flows:
        offsets.append((scale * source_counts[flow.from_cluster], scale * target_counts[flow.to_cluster]))
        source_counts[flow.from_cluster] += flow.rows
        target_counts[flow.to_cluster] += flow.rows
    sources, source_height = _stack_nodes(cards, source_counts, scale, null_source)
    targets, target_height = _stack_nodes(cards, target_counts, scale, null_target)
    links = []
    for flow, (source_offset, target_offset) in zip(flows, offsets, strict=True):
        source, target = sources[flow.from_cluster], targets[flow.to_cluster]
        tops = source.top + source_offset, target.top + target_offset
        is_change = flow.from_cluster != flow.to_cluster
        links.append(FlowLink(source, target, flow.rows, *tops, max(scale * flow.rows, 1), is_change))
    return FlowChart(list(sources.values()), list(targets.values()), links, max(source_height, target_height))


def _get_sort_key(cluster_id: int | None) -> float:
    return float("inf") if cluster_id is None else cluster_id


def _stack_nodes(
    cards: Cards, row_counts: Counter[int | None], scale: float, null_title: str
) -> tuple[dict[int | None, FlowNode], float]:
    """Return the nodes of one side by cluster id, each with room for its whole label, and their total height."""
    nodes = {}
    top = 0.0
    for cluster_id in sorted(row_counts, key=_get_sort_key):
        title = null_title if cluster_id is None else cards.format_title(cluster_id)
        color = MUTED if cluster_id is None else get_cluster_color(cluster_id)
        row_count = row_counts[cluster_id]
        height = max(scale * row_count, 1)
        slot_height = max(height, _LINE_HEIGHT * len(textwrap.wrap(f"{title} ({row_count:,})", _LABEL_WIDTH)))
        nodes[cluster_id] = FlowNode(title, color, row_count, top + (slot_height - height) / 2, height)
        top += slot_height + _NODE_GAP
    return nodes, top
