"""
Distinguishes a broken batch from growth, seasons and new segments, by comparing it with recent published versions.

A fault in a pipeline changes most rows in one way, or gives many rows one value. A real change adds or removes some.
"""

from collections.abc import Iterator, Sequence
from datetime import timedelta

import numpy as np
from numpy.typing import ArrayLike

from airflow_kmeans.features.encodings import format_number
from airflow_kmeans.model.day_checks import explain_broken_days
from airflow_kmeans.model.model import Model
from airflow_kmeans.model.summaries import BatchSummary, FeatureSummary

#: The number of published versions that a batch is compared with. For daily runs that includes two weekends.
HISTORY_LENGTH = 14
# A statistic may differ from its median by this many median absolute deviations, or by the tolerances below.
_MAX_DEVIATION_COUNT = 6
# Until the history spans a week, a low row count can be its first weekend.
_MAX_ROW_DROP_FACTOR, _MAX_ROW_DROP_FACTOR_IN_FIRST_WEEK = 3, 10
_MAX_MISSING_INCREASE = 0.2
_MAX_MAGNITUDE_FACTOR = 5
# In units of the range from the 5% to the 95% quantile.
_MAX_SHIFT, _MIN_SENTINEL_DISTANCE = 0.75, 3
# Zeros are a default value above this share of the rows, and this multiple of the share of any earlier value.
_MIN_ZERO_SHARE = 0.1
_MIN_ZERO_FACTOR = 10
_MAX_COST_RATIO = 4
# A cost below this share of the centroids' variance is drift, however tight the clusters were.
_MIN_COST_SHARE = 0.2
_MAJORITY_SHARE = 0.5
_MAX_RETIRED_SHARE = 0.25
# In a young table, a feature such as the days since the last order doubles its range between the first versions.
_MAX_EARLY_OUTLIER_SHARE = 0.8
# A cluster with less than this part of its published share counts as empty.
_MIN_REMAINING_SHARE = 0.05
# Statistics of fewer rows, or of fewer versions, jump by chance.
_MIN_ROWS, _MIN_VERSIONS = 20, 3


def get_history(model: Model) -> list[BatchSummary]:
    """Return the summaries of `model` and of the versions that were published before it, oldest first."""
    return [*model.recent_batches, model.get_batch()][-HISTORY_LENGTH:]


def explain_broken_batch(model: Model, reference: Model) -> str | None:
    """Return why the rows of `model` look broken beside the history that ends with `reference`, or None."""
    fault = next(_find_faults(model, reference), None)
    return fault and f"Its rows look broken beside those of version {reference.version} and earlier: {fault}."


def _find_faults(model: Model, reference: Model) -> Iterator[str]:
    batch, history = model.get_batch(), get_history(reference)
    if batch.days:
        yield from explain_broken_days(batch.days, [earlier.days for earlier in history if earlier.days])
    yield from _check_row_count(batch, history)
    history = [earlier for earlier in history if earlier.row_count >= _MIN_ROWS]
    if batch.row_count < _MIN_ROWS or not history:
        return
    yield from _check_missing_shares(batch, history)
    # The published clusters cannot fit a feature that follows the calendar, or a flag that has been switched.
    can_compare_clusters = len(batch.features) == len(model.space.encodings)
    for label, summary in batch.features.items():
        summaries = [earlier.features[label] for earlier in history if label in earlier.features]
        summaries = [earlier for earlier in summaries if earlier.expression == summary.expression]
        if not summaries:
            continue
        if np.median([earlier.varied_share for earlier in summaries]) > 0:
            yield from (f"{label!r} {fault}" for fault in _check_feature(summary, summaries, batch.row_count))
        elif summary != summaries[-1]:
            can_compare_clusters = False
    if can_compare_clusters and model.assessment and model.assessment.version == reference.version:
        yield from _check_published_clusters(model, reference, history)


def _measure_excess(values: ArrayLike, history: ArrayLike, tolerance: float) -> np.ndarray:
    """
    Return the signed difference of `values` from their medians in `history`, or 0 where it is ordinary.

    It is ordinary within the history's spread, or within `tolerance` of any one version, such as the last weekend.
    """
    values, history = np.asarray(values, float), np.asarray(history, float)
    median = np.median(history, axis=0)
    spread = np.median(np.abs(history - median), axis=0) if len(history) >= _MIN_VERSIONS else 0
    is_unusual = np.abs(values - median) > np.maximum(tolerance, _MAX_DEVIATION_COUNT * spread)
    return np.where(is_unusual & (np.abs(values - history).min(axis=0) > tolerance), values - median, 0)


def _check_row_count(batch: BatchSummary, history: Sequence[BatchSummary]) -> Iterator[str]:
    expected_counts = []
    for earlier in history:
        if not batch.window_seconds:
            expected_counts.append(float(earlier.row_count))
        elif earlier.window_seconds:  # a shorter window holds fewer rows, but a longer one need not hold more
            expected_counts.append(earlier.row_count * min(1, batch.window_seconds / earlier.window_seconds))
    if not expected_counts:
        return
    dates = [earlier.data_date for earlier in history if earlier.data_date]
    spans_week = len(dates) >= _MIN_VERSIONS and max(dates) - min(dates) >= timedelta(days=6)
    factor = _MAX_ROW_DROP_FACTOR if spans_week else _MAX_ROW_DROP_FACTOR_IN_FIRST_WEEK
    # Against the lowest count, so that a busy day never raises the limit.
    if batch.row_count * factor <= min(expected_counts):
        yield f"there are {batch.row_count:,} where about {np.median(expected_counts):,.0f} were expected"


def _check_missing_shares(batch: BatchSummary, history: Sequence[BatchSummary]) -> Iterator[str]:
    # A new feature or a new expression brings its own missing values.
    expressions = {label: summary.expression for label, summary in batch.features.items()}
    comparable = [
        earlier.missing_shares
        for earlier in history
        if earlier.missing_shares is not None
        and expressions.items() <= {label: summary.expression for label, summary in earlier.features.items()}.items()
    ]
    for cause, share in (batch.missing_shares or {}).items():
        shares = [earlier.get(cause, 0) for earlier in comparable]
        if shares and _measure_excess(share, shares, _MAX_MISSING_INCREASE) > 0:
            yield f"{share:.0%} of them {cause}, against {np.median(shares):.0%}"


def _check_feature(summary: FeatureSummary, history: Sequence[FeatureSummary], row_count: int) -> Iterator[str]:
    varied_shares = [earlier.varied_share for earlier in history]
    has_always_varied = len(history) >= _MIN_VERSIONS and min(varied_shares) * row_count >= _MIN_ROWS
    has_lost_variation = _measure_excess(summary.varied_share, varied_shares, _MAJORITY_SHARE) < 0
    if not summary.varied_share and (has_always_varied or has_lost_variation):
        yield "varied, and now has one value"
    if has_lost_variation:
        yield f"has one value in {1 - summary.varied_share:.0%} of them, against {1 - np.median(varied_shares):.0%}"

    hash_shares = np.array([earlier.hash_shares for earlier in history if earlier.hash_shares])
    if summary.hash_shares and len(hash_shares):
        distance = np.abs(hash_shares - summary.hash_shares).sum(axis=1).min() / 2
        if distance > _MAJORITY_SHARE + row_count**-0.5:
            yield f"has other values in {distance:.0%} of them"

    magnitudes = np.array([earlier.quartiles for earlier in history if earlier.quartiles and earlier.quartiles[0]])
    if len(magnitudes) and summary.quartiles and summary.quartiles[0] and summary.varied_share * row_count >= _MIN_ROWS:
        excess = _measure_excess(np.log(summary.quartiles), np.log(magnitudes), np.log(_MAX_MAGNITUDE_FACTOR))
        if (excess > 0).all() or (excess < 0).all():  # outliers or a new segment move only some quartiles
            typical, expected = format_number(summary.quartiles[1]), format_number(np.median(magnitudes[:, 1]))
            yield f"is typically {typical}, against {expected}, as in other units"

    quantiles = np.array([earlier.quantiles for earlier in history if earlier.quantiles])
    if summary.mode is None or not len(quantiles):
        return
    low, *_, high = expected_quantiles = np.median(quantiles, axis=0)
    if np.median(varied_shares) <= _MAJORITY_SHARE or low == high:  # as for a flag, the quantiles give no scale
        return
    shifts = _measure_excess(summary.quantiles, quantiles, _MAX_SHIFT * (high - low))
    if np.count_nonzero(shifts) >= len(shifts) - 1:  # a new segment leaves the quantiles on one side in place
        middle = len(expected_quantiles) // 2
        median, expected = format_number(summary.quantiles[middle]), format_number(expected_quantiles[middle])
        yield f"has shifted: its median is {median}, against {expected}"
    mode_share = 1 - summary.varied_share
    is_far = max(low - summary.mode, summary.mode - high) > _MIN_SENTINEL_DISTANCE * (high - low)
    is_frequent = mode_share * row_count >= _MIN_ROWS / 2 and mode_share > max(0.01, 2 * (1 - np.median(varied_shares)))
    if not is_frequent or any(earlier.mode == summary.mode for earlier in history):
        return
    if is_far:
        yield f"is {format_number(summary.mode)} in {mode_share:.0%} of them, far from its other values"
    # An outer join in ClickHouse gives 0 for a missing row. An earlier batch's mode bounds its share of zeros.
    if summary.mode == 0 and mode_share > max(_MIN_ZERO_SHARE, _MIN_ZERO_FACTOR * (1 - min(varied_shares))):
        yield f"is 0 in {mode_share:.0%} of them, and seldom was before"


def _check_published_clusters(model: Model, published: Model, history: Sequence[BatchSummary]) -> Iterator[str]:
    assessment = model.assessment
    assert assessment
    shares = np.divide(published.sizes, published.rows)
    offsets = published.scaled_centroids - shares @ published.scaled_centroids
    is_costly = assessment.mean_cost > _MIN_COST_SHARE * shares @ (offsets**2).sum(axis=1)
    retired_shares = shares[~np.isin(published.cluster_ids, model.cluster_ids)]
    # A real segment comes or goes alone.
    has_displaced_clusters = len(retired_shares) > 1 and retired_shares.sum() > _MAX_RETIRED_SHARE
    if len(history) >= _MIN_VERSIONS:
        is_widespread = assessment.outlier_share > _MAJORITY_SHARE or has_displaced_clusters
    else:
        is_widespread = assessment.outlier_share > _MAX_EARLY_OUTLIER_SHARE
    if assessment.cost_ratio and is_costly and is_widespread:
        ratios = sorted(earlier.cost_ratio or 1 for earlier in history)
        if len(ratios) >= _MIN_VERSIONS:
            ratios.pop()  # the run in which a segment appeared sets no precedent
        if _measure_excess(np.log(assessment.cost_ratio), np.log(ratios), np.log(_MAX_COST_RATIO)) > 0:
            yield (
                f"they cost {assessment.cost_ratio:,.1f} times as much under the published clusters, "
                f"and {assessment.outlier_share:.0%} of them are outliers"
            )
    if model.drift and model.drift.against_version == published.version:
        row_counts = [
            sum(flow.rows for flow in model.drift.flows if flow.source == id_) for id_ in published.cluster_ids
        ]
        is_empty = np.divide(row_counts, model.rows) < _MIN_REMAINING_SHARE * shares
        if min(is_empty.mean(), shares[is_empty].sum()) > _MAJORITY_SHARE:
            yield f"{is_empty.sum()} of the {published.k} published clusters get almost none of them"
