"""Compares any two versions of a name."""

from collections.abc import Sequence

import numpy as np

from airflow_kmeans.features.encodings import Array
from airflow_kmeans.features.space import Space
from airflow_kmeans.model.drift import Flow, Move, Shift
from airflow_kmeans.model.matching import Event
from airflow_kmeans.model.model import Model
from airflow_kmeans.record import Record
from airflow_kmeans.spec import KMeansSpec


class ClusterChange(Record):
    """One cluster in two versions. A share is None where it is absent, and `shift` is in the new scaled units."""

    cluster_id: int
    name: str | None
    share_before: float | None
    share: float | None
    shift: float | None


class Comparison(Record):
    """
    The changes from one version to another.

    :param flows: The model's own drift: the new version's rows under both models. Like `events`, it is known only
        if the new version continued the old one.
    :param moves: The number of ids by their stored label in each version, if both have the same `id_column`.
    :param changed_share: The share of the ids in both versions whose cluster differs, if there are any.
    """

    name: str
    old_version: int
    new_version: int
    clusters: tuple[ClusterChange, ...]
    flows: tuple[Flow, ...]
    events: tuple[Event, ...]
    moves: tuple[Move, ...] = ()
    changed_share: float | None = None

    @property
    def names(self) -> dict[int, str]:
        """The names of both versions' clusters, as `Event.describe` takes them."""
        return {cluster.cluster_id: cluster.name for cluster in reversed(self.clusters) if cluster.name}


def compute_changed_share(moves: Sequence[Move]) -> float | None:
    """Return the share of the ids in both versions whose cluster differs, or None if there are no such ids."""
    common_moves = [move for move in moves if move.from_cluster is not None and move.to_cluster is not None]
    changed = sum(move.rows for move in common_moves if move.from_cluster != move.to_cluster)
    return changed / sum(move.rows for move in common_moves) if common_moves else None


def compare_models(old: Model, new: Model, moves: tuple[Move, ...] = ()) -> Comparison:
    """Return the changes from `old` to `new`. `moves` are the counts of ids by their stored label in both."""
    old_shares = dict(zip(old.cluster_ids, np.divide(old.sizes, old.rows), strict=True))
    new_shares = dict(zip(new.cluster_ids, np.divide(new.sizes, new.rows), strict=True))
    shared = set(old_shares) & set(new_shares) if old.numbering == new.numbering else set()
    shifts = {shift.cluster_id: shift.shift for shift in compute_shifts(old, new)}
    present = [
        ClusterChange(
            cluster_id=cluster_id,
            name=new.names.get(cluster_id),
            share_before=old_shares[cluster_id] if cluster_id in shared else None,
            share=share,
            shift=shifts.get(cluster_id),
        )
        for cluster_id, share in new_shares.items()
    ]
    retired = [
        ClusterChange(cluster_id=cluster_id, name=old.names.get(cluster_id), share_before=share, share=None, shift=None)
        for cluster_id, share in old_shares.items()
        if cluster_id not in shared
    ]
    drift = new.drift if new.drift and new.drift.against_version == old.version else None
    return Comparison(
        name=new.name,
        old_version=old.version,
        new_version=new.version,
        clusters=(*present, *retired),
        flows=drift.flows if drift else (),
        events=drift.events if drift else (),
        moves=moves,
        changed_share=compute_changed_share(moves),
    )


def has_same_features(published: Model, spec: KMeansSpec, space: Space) -> bool:
    """Return True if the centroids of `published` can be converted to the `space` of a run with `spec`."""

    def get_signature(space: Space) -> set[object]:
        return {
            (encoding.feature, encoding.kind, encoding.length if isinstance(encoding, Array) else 0)
            for encoding in space.encodings
        }

    return published.spec.distance == spec.distance and get_signature(published.space) == get_signature(space)


def compute_shifts(old: Model, new: Model) -> tuple[Shift, ...]:
    """Return the shift of each cluster that both versions have, if their features are the same."""
    if old.numbering != new.numbering or not has_same_features(old, new.spec, new.space):
        return ()
    old_centroids = new.space.convert_from_space(old.scaled_centroids, old.space)
    compute_distances = new.clusters.compute_distances
    new_indexes = {cluster_id: index for index, cluster_id in enumerate(new.cluster_ids)}
    return tuple(
        Shift(
            cluster_id=cluster_id,
            shift=float(
                compute_distances(new.scaled_centroids[[new_indexes[cluster_id]]], old_centroids[[old_index]])[0, 0]
            ),
            share_before=old.sizes[old_index] / old.rows,
            share=new.sizes[new_indexes[cluster_id]] / new.rows,
        )
        for old_index, cluster_id in enumerate(old.cluster_ids)
        if cluster_id in new_indexes
    )


def get_incumbent_k(model: Model | None, spec: KMeansSpec) -> int | None:
    """Return the K of `model` if it came from the search that `spec` describes, which then prefers it. Else None."""
    return model.k if model and (model.spec.k, model.spec.choose_k) == (spec.k, spec.choose_k) else None
