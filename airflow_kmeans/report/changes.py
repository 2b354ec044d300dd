"""Describes moves between clusters, and new and ended clusters, from the counts that the charts show."""

from collections import Counter, defaultdict

from airflow_kmeans.model.comparison import compute_changed_share
from airflow_kmeans.model.drift import Drift
from airflow_kmeans.report.cards import Cards
from airflow_kmeans.report.data import Moves
from airflow_kmeans.report.wording import format_percent, join_with_and

_MAX_LISTED_CLUSTERS = 3


def describe_events(cards: Cards, drift: Drift, moves: Moves | None) -> list[str]:
    """Return the sentences on each cluster that is new, has returned or has ended in `drift`."""
    targets: dict[int | None, Counter[int | None]] = defaultdict(Counter)
    sources: dict[int | None, Counter[int | None]] = defaultdict(Counter)
    for flow in drift.flows:
        targets[flow.source][flow.target] = sources[flow.target][flow.source] = flow.rows
    moved_ids: dict[int | None, Counter[int | None]] = defaultdict(Counter)
    for move in moves.counts if moves else ():
        if move.to_cluster is not None:
            moved_ids[move.from_cluster][move.to_cluster] = move.rows

    sentences = []
    for event in drift.events:
        outflow, inflow = targets[event.cluster_id], sources[event.cluster_id]
        if event.kind == "merged" and len(outflow) == 1:
            predicate = f"merged into {_format_cluster(cards, *outflow)}"
        elif event.kind == "merged" and outflow:
            predicate = f"was divided: {_list_flows(cards, outflow, 'row', 'to', verb='went')}"
        elif event.kind in ("merged", "vanished"):
            predicate = _describe_end(cards, outflow, moved_ids[event.cluster_id])
        elif event.kind == "returned":
            predicate = "has returned"
        elif not inflow:
            predicate = "is new"
        elif event.kind == "split" and len(inflow) == 1:
            predicate = f"split from {_format_cluster(cards, *inflow)}"
        else:
            flows = _list_flows(cards, inflow, "row", "in")
            predicate = f"is new. Version {drift.against_version} would put {flows} instead"
        mention = cards.format_mention(event.cluster_id)
        sentences.append(f"{mention[0].upper()}{mention[1:]} {predicate}.")
    return sentences


def _describe_end(cards: Cards, outflow: Counter[int | None], moved_ids: Counter[int | None]) -> str:
    """Return the predicate for a cluster that ended without a merge. It explains each flow that a chart shows."""
    if moved_ids:
        return f"has ended: {_list_flows(cards, moved_ids, 'id', 'to', verb='moved')}"
    if outflow:
        return f"has ended. Of the rows that it would have now, {_list_flows(cards, outflow, 'row', 'to', verb='went')}"
    return "has vanished: no row belongs to it now"


def _format_cluster(cards: Cards, cluster_id: int | None) -> str:
    return "the skipped rows" if cluster_id is None else cards.format_mention(cluster_id)


def _list_flows(cards: Cards, counts: Counter[int | None], unit: str, preposition: str, verb: str = "") -> str:
    """Return the largest `counts` by cluster id, as in "730 rows went to cluster 1 and 270 to cluster 2"."""
    flows = [(count, _format_cluster(cards, id_)) for id_, count in counts.most_common(_MAX_LISTED_CLUSTERS)]
    if remainder := counts.total() - sum(count for count, _ in flows):
        flows.append((remainder, "other clusters"))
    (first_count, first_name), *others = flows
    first = [f"{first_count:,}", unit if first_count == 1 else f"{unit}s", verb, preposition, first_name]
    return join_with_and(
        [" ".join(filter(None, first)), *(f"{count:,} {preposition} {name}" for count, name in others)]
    )


def describe_moves(cards: Cards, moves: Moves) -> list[str]:
    """Return sentences on the ids in `moves` that changed cluster, were added or were removed."""
    added_count = sum(move.rows for move in moves.counts if move.from_cluster is None)
    removed_count = sum(move.rows for move in moves.counts if move.to_cluster is None)
    sentences = [f"{added_count:,} came and {removed_count:,} left."]
    if (share := compute_changed_share(moves.counts)) is not None:
        sentences.insert(0, f"{format_percent(share)} of the ids in both versions changed cluster.")
    changes = [
        (move.rows, cards.format_mention(move.from_cluster), cards.format_mention(move.to_cluster))
        for move in moves.counts
        if move.from_cluster is not None and move.to_cluster is not None and move.from_cluster != move.to_cluster
    ]
    if changes:
        sentences.append("The largest move is {:,} from {} to {}.".format(*max(changes)))
    return sentences
