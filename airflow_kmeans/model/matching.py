"""Gives new clusters the ids of the earlier ones whose members they have."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.record import Floats, Record

# The share of two clusters' members that must be in both. Half of a cluster passes, and a third does not.
_MIN_OVERLAP = 0.4
# Subtracted from an overlap with a version before the predecessor, which therefore wins only by a clear margin.
_AGE_PENALTY = 0.2
# Ranks a pair whose mean has left the old cluster's radius below a retired cluster that returns to its position.
_JUMP_PENALTY = 2 * _AGE_PENALTY
# A cluster that has lost its id has merged if it still has this fraction of its earlier share of the rows.
_MIN_MERGED_FRACTION = 0.25


class Event(Record):
    """Cluster `cluster_id` split from `other`, merged into `other`, is new, has vanished, or has returned."""

    kind: Literal["split", "merged", "new", "vanished", "returned"]
    cluster_id: int
    other: int | None = None

    def describe(self, names: Mapping[int, str] = {}) -> str:
        """Return the event in words, with the name of each cluster that has one in `names`."""

        def format_cluster(cluster_id: int) -> str:
            return f"{cluster_id} ({names[cluster_id]})" if cluster_id in names else str(cluster_id)

        actions = {"split": "split from", "merged": "merged into", "new": "is new"}
        action = actions.get(self.kind, f"has {self.kind}")
        other = "" if self.other is None else f" cluster {format_cluster(self.other)}"
        return f"Cluster {format_cluster(self.cluster_id)} {action}{other}."

    __str__ = describe


@dataclass(frozen=True)
class SharedRows:
    """
    How the new rows divide between an earlier version's clusters and the new ones. Arrays have shape (old, new).

    :param is_nearby: Whether a pair's rows are members of the old cluster, and not merely nearest to it.
    :param has_jumped: Whether the new cluster's mean lies beyond the old cluster's radius.
    """

    old_ids: Sequence[int]
    counts: Floats
    is_nearby: NDArray[np.bool_]
    has_jumped: NDArray[np.bool_] | bool = False

    def compute_overlaps(self) -> Floats:
        """Return the Jaccard index of each pair's members."""
        members = self.counts * self.is_nearby
        unions = members.sum(axis=1, keepdims=True) + self.counts.sum(axis=0) - members
        overlaps: Floats = np.divide(members, unions, out=np.zeros(members.shape), where=members > 0)
        return overlaps


def match_clusters(
    previous: SharedRows | None, earlier: Sequence[SharedRows], k: int, allocate_id: Callable[[int], int]
) -> list[int]:
    """
    Return the id of each of the `k` new clusters. Pairs are matched in descending order of their overlap.

    :param previous: The comparison with the predecessor, and `earlier` those with versions before it.
    :param allocate_id: Returns the id for the new cluster at an index, if it has no match.
    """
    pairs = []
    for shared in filter(None, [previous, *earlier]):
        scores = shared.compute_overlaps() - (0 if shared is previous else _AGE_PENALTY)
        ranks = _JUMP_PENALTY * shared.has_jumped - scores
        pairs += [(ranks[old, new], shared.old_ids[old], new) for old, new in np.argwhere(scores >= _MIN_OVERLAP)]
    matches: dict[int, int] = {}
    for _, cluster_id, index in sorted(pairs):
        if index not in matches and cluster_id not in matches.values():
            matches[index] = cluster_id
    return [matches[index] if index in matches else allocate_id(index) for index in range(k)]


def list_events(previous: SharedRows, old_shares: Floats, ids: Sequence[int], retired_ids: set[int]) -> list[Event]:
    """
    Return an event for each id that only the predecessor or only the new version has.

    :param old_shares: Each old cluster's share of the predecessor's own rows.
    :param retired_ids: The ids of versions before the predecessor.
    """
    old_ids, counts = previous.old_ids, previous.counts
    events = []
    for index, cluster_id in enumerate(ids):
        if cluster_id in old_ids:
            continue
        parent = int(counts[:, index].argmax())
        if cluster_id in retired_ids:
            events.append(Event(kind="returned", cluster_id=cluster_id))
        elif previous.is_nearby[parent, index] and 2 * counts[parent, index] > counts[:, index].sum():
            events.append(Event(kind="split", cluster_id=cluster_id, other=old_ids[parent]))
        else:
            events.append(Event(kind="new", cluster_id=cluster_id))
    # The rows of a cluster that is far from all old ones say nothing about the one that they are nearest to.
    own_rows = counts * (counts * previous.is_nearby).any(axis=0)
    for index, cluster_id in enumerate(old_ids):
        if cluster_id in ids:
            continue
        if own_rows[index].sum() > _MIN_MERGED_FRACTION * old_shares[index] * counts.sum():
            events.append(Event(kind="merged", cluster_id=cluster_id, other=ids[int(own_rows[index].argmax())]))
        else:
            events.append(Event(kind="vanished", cluster_id=cluster_id))
    return events
