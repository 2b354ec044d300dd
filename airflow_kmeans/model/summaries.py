"""A few robust statistics of a run's rows, by which they are compared with those of recent versions."""

import zlib
from collections import Counter
from collections.abc import Sequence
from datetime import datetime

import numpy as np

from airflow_kmeans.features.encodings import Cycle, Encoding, Time
from airflow_kmeans.features.profile import TableProfile
from airflow_kmeans.features.profile_columns import describe_missing_value
from airflow_kmeans.features.raw_rows import RawRows, TextColumn
from airflow_kmeans.features.sampling import RawSample
from airflow_kmeans.features.vocabulary import has_vocabulary
from airflow_kmeans.model.day_checks import DailySummary
from airflow_kmeans.record import Floats, Record

_MAX_POINTS = 10_000
_MAX_VALUES = 2**20
_QUANTILE_LEVELS = (0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95)
_HASH_BUCKET_COUNT = 32


class FeatureSummary(Record):
    """
    The distribution of one feature, in the source's units. A vector counts by its length.

    :param varied_share: The share of the rows that do not have its most common value.
    :param quartiles: Those rows' quartiles of the absolute value. Format 2 stored only these two fields.
    :param expression: The feature's SQL, unless it is a column.
    :param mode: For a scalar, the most common value.
    :param quantiles: For a scalar, from 5% to 95%.
    :param hash_shares: For a feature with a vocabulary, the share of its texts in each hash bucket.
    """

    varied_share: float
    quartiles: tuple[float, ...] = ()
    expression: str | None = None
    mode: float | None = None
    quantiles: tuple[float, ...] = ()
    hash_shares: tuple[float, ...] = ()


class BatchSummary(Record):
    """
    The rows that one run read.

    :param window_seconds: The part of the run's window that had passed, if it had one.
    :param features: By label. A feature that follows the calendar has none.
    :param missing_shares: The share of the rows with a missing or unusable value, by cause. Format 2 has None.
    :param infinite_features: The labels of the features that are infinite in some sampled rows.
    :param days: The days of a long window.
    :param cost_ratio: That of the run's `Assessment`.
    """

    row_count: int
    data_date: datetime | None = None
    window_seconds: float | None = None
    features: dict[str, FeatureSummary] = {}
    missing_shares: dict[str, float] | None = None
    infinite_features: tuple[str, ...] = ()
    days: DailySummary | None = None
    cost_ratio: float | None = None


def summarize_batch(encodings: Sequence[Encoding], profile: TableProfile, sample: RawSample) -> BatchSummary:
    """Return the summary of the profiled rows. It reads raw values, so it does not depend on the run's space."""
    counts = profile.counts
    rows = _draw_equal_weight_rows(sample)
    missing_shares = {cause: count / counts.all_rows for cause, count in profile.skip_causes.items()}
    features, infinite_features = {}, []
    start = 0
    for encoding in encodings:
        if has_vocabulary(encoding):
            column = rows.texts[encoding.label]
            is_missing = column.lengths == 0
            values = column.amounts
            summary = _summarize_texts(column)
        else:
            values = rows.values[:, start : start + encoding.width].astype(float)
            start += encoding.width
            is_missing = ~np.isfinite(values).all(axis=1)
            summary = None if _follows_calendar(encoding) else summarize_numbers(values[~is_missing])
        if summary:
            features[encoding.label] = summary.replace(expression=encoding.feature.expression)
        if is_missing.any():
            missing_shares[describe_missing_value(encoding.label)] = float(is_missing.mean())
        if np.isinf(values).any():
            infinite_features.append(encoding.label)
    return BatchSummary(
        row_count=counts.rows,
        features=features,
        missing_shares=missing_shares,
        infinite_features=tuple(infinite_features),
    )


def summarize_numbers(values: Floats) -> FeatureSummary | None:
    """Return the summary of finite `values` of shape (rows, dimensions), or None if there are no rows."""
    if not len(values):
        return None
    is_scalar = values.shape[1] == 1
    if is_scalar:
        numbers = keys = np.sort(values[:, 0])
    else:
        with np.errstate(over="ignore", invalid="ignore"):  # the scaling reports values that overflow
            keys = (values * np.sqrt(np.arange(1, values.shape[1] + 1))).sum(axis=1)
            order = keys.argsort()
            numbers, keys = np.linalg.norm(values, axis=1)[order], keys[order]
    mode_index = (keys.searchsorted(keys, "right") - np.arange(len(keys))).argmax()  # the start of the longest run
    magnitudes = np.sort(np.abs(numbers[keys != keys[mode_index]]))
    return FeatureSummary(
        varied_share=len(magnitudes) / len(values),
        quartiles=_get_lower_quantiles(magnitudes, (0.25, 0.5, 0.75)),
        mode=float(numbers[mode_index]) if is_scalar else None,
        quantiles=_get_lower_quantiles(numbers, _QUANTILE_LEVELS) if is_scalar else (),
    )


def _get_lower_quantiles(sorted_values: Floats, levels: Sequence[float]) -> tuple[float, ...]:
    """Return `numpy.quantile` with the method "lower", whose overhead would dominate the summary of a small group."""
    indexes = [int((len(sorted_values) - 1) * level) for level in levels] if len(sorted_values) else []
    return tuple(sorted_values[indexes].tolist())


def _summarize_texts(column: TextColumn) -> FeatureSummary | None:
    counts = Counter(column.texts.tolist())
    if not counts:
        return None
    buckets = [zlib.crc32(text) % _HASH_BUCKET_COUNT for text in counts]
    shares = np.bincount(buckets, list(counts.values()), _HASH_BUCKET_COUNT) / counts.total()
    return FeatureSummary(varied_share=1 - max(counts.values()) / counts.total(), hash_shares=tuple(shares.round(3)))


def _follows_calendar(encoding: Encoding) -> bool:
    """Return True if a moving window changes the feature's distribution in every run."""
    return isinstance(encoding, Time) or (isinstance(encoding, Cycle) and encoding.feature.cycle in ("week", "year"))


def _draw_equal_weight_rows(sample: RawSample) -> RawRows:
    """Return rows of `sample` that each represent the same number of the source's rows."""
    row_counts = sample.weights / sample.rows.weights
    total = row_counts.sum()
    count = min(_MAX_POINTS, _MAX_VALUES // max(1, sample.rows.values.shape[1]), round(total))
    return sample.rows.take(np.searchsorted(np.cumsum(row_counts), (np.arange(count) + 0.5) / count * total))
