"""The publish policy: whether a new version replaces the published one."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from statistics import median
from typing import NamedTuple

from airflow_kmeans.features.encodings import format_number
from airflow_kmeans.model.batch_checks import explain_broken_batch
from airflow_kmeans.model.comparison import compute_changed_share, has_same_features
from airflow_kmeans.model.drift import Move
from airflow_kmeans.model.model import HoldCause, Model

# Two converged runs can differ by this share of the SSE without either being the better model.
_SSE_TOLERANCE = 1e-4
# The settings whose change is meant to move rows to other clusters.
_DELIBERATE_SETTINGS = {
    *("k", "choose_k", "tiers", "algorithm", "covariance", "distance"),
    *("features", "weight", "scaling", "missing", "outliers"),
}
# The share of the ids that their own values move may exceed that of recent publishes by this much.
_MAX_CHANGED_SHARE_INCREASE = 0.25
# Without recent publishes, it may reach this part of the share that shuffled ids would give.
_MAX_PART_OF_CHANCE = 0.9
_MIN_COMMON_IDS = 50


class Hold(NamedTuple):
    """Why a version is kept back, as a sentence and as a kind."""

    reason: str
    cause: HoldCause = None


def find_hold(
    model: Model, published: Model | None, *, repeats_rollback: bool = False, label_moves: Iterable[Sequence[Move]] = ()
) -> Hold | None:
    """
    Return why `model` should not replace `published`, or None if it should.

    :param repeats_rollback: A version with the same rows and settings has been rolled back.
    :param label_moves: The moves of ids from `published` to `model`, and then those of recent publishes. It is consumed
        only as far as needed.
    """
    refresh = model.spec.refresh
    if refresh.publish == "never":
        return Hold("The spec says never to publish.")
    if published and (reason := _explain_if_outdated(model, published)):
        return Hold(reason)
    if repeats_rollback:
        return Hold("A version with the same rows and settings was rolled back.", "rollback")
    if refresh.publish == "always":
        return None
    reason = next(_find_rejection_reasons(model, published, iter(label_moves)), None)
    return Hold(reason, "rejection") if reason else None


def is_compared_with(model: Model, other: Model) -> bool:
    """Return True if the drift of `model` was measured against the version `other`."""
    return bool(model.drift and model.drift.against_version == other.version)


def _find_rejection_reasons(
    model: Model, published: Model | None, label_moves: Iterator[Sequence[Move]]
) -> Iterator[str]:
    refresh = model.spec.refresh
    if published and (reason := explain_broken_batch(model, published)):
        yield reason
    smallest_share = min(model.sizes) / model.rows
    if refresh.min_cluster_share and smallest_share < refresh.min_cluster_share:
        yield (
            f"Its smallest cluster has {smallest_share:.2%} of the rows, "
            f"below min_cluster_share={refresh.min_cluster_share}."
        )
    drift = model.drift
    if not (published and drift and is_compared_with(model, published)):
        return
    published_sse = drift.published_sse if _has_comparable_cost(model, published) else None
    if published_sse is not None and model.sse > published_sse * (1 + _SSE_TOLERANCE):
        yield (
            f"Its SSE is {format_number(model.sse)}, and version {published.version} has "
            f"{format_number(published_sse)} on the same rows."
        )
    if refresh.max_shift and drift.max_shift > refresh.max_shift:
        yield f"A centroid moved by {drift.max_shift:.3g}, more than max_shift={refresh.max_shift}."
    if model.spec.model_dump(include=_DELIBERATE_SETTINGS) == published.spec.model_dump(include=_DELIBERATE_SETTINGS):
        yield from _check_moves(drift.moved_share, label_moves, refresh.max_moved_share)


def _has_comparable_cost(model: Model, published: Model) -> bool:
    # An assessed run has been compared already, without the far rows that would dominate both sums.
    assessment = model.assessment
    if assessment and assessment.version == published.version and assessment.improvement is not None:
        return False
    # A mixture's SSE may rise while its likelihood improves, and two algorithms do not minimize the same cost.
    if model.clusters.has_density or (published.k, published.spec.algorithm) != (model.k, model.spec.algorithm):
        return False
    return has_same_features(published, model.spec, model.space)


def _check_moves(refit_share: float, label_moves: Iterator[Sequence[Move]], limit: float | None) -> Iterator[str]:
    """Check how many ids change cluster. `refit_share` of the rows do so because the clusters have changed."""
    if limit is not None and refit_share > limit:
        yield f"{refit_share:.1%} of the rows change cluster, more than max_moved_share={limit}."
    moves = [move for move in next(label_moves, ()) if None not in (move.from_cluster, move.to_cluster)]
    changed_share = compute_changed_share(moves) or 0
    if limit is not None:
        if changed_share > limit:
            yield f"{changed_share:.1%} of the ids change cluster, more than max_moved_share={limit}."
        return
    unexplained_share = changed_share - refit_share
    if unexplained_share <= _MAX_CHANGED_SHARE_INCREASE or sum(move.rows for move in moves) < _MIN_COMMON_IDS:
        return
    recent_shares = [share for share in map(compute_changed_share, label_moves) if share is not None]
    if not recent_shares:
        is_like_chance = changed_share > _MAX_PART_OF_CHANCE * _compute_shuffled_share(moves)
        if is_like_chance and refit_share <= _MAX_CHANGED_SHARE_INCREASE:  # mixed-up ids leave the clusters in place
            yield f"{changed_share:.1%} of the ids change cluster, about as many as if they were shuffled."
    elif unexplained_share > median(recent_shares) + _MAX_CHANGED_SHARE_INCREASE:
        yield f"{changed_share:.1%} of the ids change cluster, against {median(recent_shares):.1%} recently."


def _compute_shuffled_share(moves: Sequence[Move]) -> float:
    """Return the share of the ids that would change cluster if their old and new clusters were independent."""
    old_sizes: Counter[int | None] = Counter()
    new_sizes: Counter[int | None] = Counter()
    for move in moves:
        old_sizes[move.from_cluster] += move.rows
        new_sizes[move.to_cluster] += move.rows
    return 1 - sum(size * new_sizes[cluster] for cluster, size in old_sizes.items()) / old_sizes.total() ** 2


def _explain_if_outdated(model: Model, published: Model) -> str | None:
    data_date, published_date = _get_effective_date(model), _get_effective_date(published)
    if not published_date:  # a version without a date does not reopen the past
        dates = [batch.data_date for batch in published.recent_batches if batch.data_date]
        published_date = min(max(dates), published.created_at) if dates else None
    if data_date and published_date and data_date != published_date:
        if data_date > published_date:
            return None
        if model.period and published.period:
            return f"Its window ends before that of version {published.version}."
        return f"Its data date, {data_date:%Y-%m-%d %H:%M:%S%z}, is before that of version {published.version}."
    return f"Version {published.version} is newer." if model.version < published.version else None


def _get_effective_date(model: Model) -> datetime | None:
    """Return the end of the data that `model` saw: its data date, or its creation if that is earlier."""
    return model.data_date and min(model.data_date, model.created_at)
