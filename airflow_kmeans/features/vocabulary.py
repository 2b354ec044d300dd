"""Chooses the values of a category, the tags, or the keys of a Map that get a dimension."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings import OTHER, Category, Code, Encoding, Map
from airflow_kmeans.features.raw_rows import RawRows, TextColumn
from airflow_kmeans.record import Floats

#: The encodings whose dimensions depend on the strings in the data.
VocabularyEncoding = Category | Code | Map

#: The limit on the distinct values of a feature, by the kind of its encoding.
MAX_DISTINCT_VALUES = {"category": 10_000, "code": 50_000, "tags": 1_000_000, "map": 1_000_000}
# A column with more distinct values than this share of its rows is an id.
_ID_SHARE = {"category": 0.5, "code": 0.9}
_RARE_SHARE = 0.001


@dataclass(frozen=True)
class ValueCounts:
    """
    The frequencies of a feature's values.

    :param weights: The weight of each value that can name a dimension, or at least of the most common ones.
    :param distinct_count: The number of all distinct values.
    :param entry_count: The number of their occurrences, whose weight is `total_weight`.
    """

    weights: Mapping[str, float]
    distinct_count: int
    entry_count: int
    total_weight: float


def has_vocabulary(encoding: Encoding) -> TypeGuard[VocabularyEncoding]:
    """Return True if the dimensions of `encoding` depend on the strings in the data."""
    return isinstance(encoding, Map) or (isinstance(encoding, Category | Code) and not encoding.boolean)


def get_max_dimension_count(encoding: Encoding) -> int:
    """Return the most dimensions that `encoding` can have once its vocabulary is chosen."""
    if has_vocabulary(encoding) and not isinstance(encoding, Code):
        return encoding.feature.max_categories + 1
    return len(encoding.dimensions)


def get_max_value_count(encoding: VocabularyEncoding) -> int:
    """Return the size limit of the vocabulary of `encoding`."""
    return MAX_DISTINCT_VALUES["code"] if isinstance(encoding, Code) else encoding.feature.max_categories


def count_values(column: TextColumn, weights: Floats, counts: Floats) -> ValueCounts:
    """Return the frequencies in `column`, given the total weight and the number of copies of each of its rows."""
    row_indexes = column.row_indexes
    totals: Counter[bytes] = Counter()
    for text, weight in zip(column.texts.tolist(), weights[row_indexes].tolist(), strict=True):
        totals[text] += weight
    # Only valid UTF-8 survives the round trip, and only that can be stored as a dimension's name.
    decoded = {text.decode(errors="ignore"): text for text in totals if text.decode(errors="ignore").encode() == text}
    named = {value: float(totals[text]) for value, text in decoded.items() if value != OTHER}
    return ValueCounts(named, len(totals), int(counts[row_indexes].sum()), float(sum(totals.values())))


def fit_vocabulary(encoding: VocabularyEncoding, counts: ValueCounts, source_name: str) -> VocabularyEncoding:
    """
    Return `encoding` with the most common values of `counts`, in alphabetical order.

    :raises KMeansError: If the feature has so many values that it is an id, or is a Map without a common key.
    """
    _check_not_an_id(encoding, counts)
    min_weight = 0 if isinstance(encoding, Code) else _RARE_SHARE * counts.total_weight
    by_weight = sorted(counts.weights, key=lambda value: (-float(f"{counts.weights[value]:.10g}"), value))
    most_common = by_weight[: get_max_value_count(encoding)]
    values = tuple(sorted(value for value in most_common if counts.weights[value] >= min_weight))
    if not isinstance(encoding, Map):
        return encoding.replace(values=values)
    if not values:
        raise KMeansError(f"The map {encoding.label!r} has no common key in {source_name}. Check the filter.")
    return encoding.replace(values=values, all_keys=counts.distinct_count)


def check_distinct_value_limits(encodings: Sequence[Encoding], rows: RawRows) -> None:
    """Raise a `KMeansError` if `rows` alone already exceed `MAX_DISTINCT_VALUES` for one of `encodings`."""
    for encoding in filter(has_vocabulary, encodings):
        limit = MAX_DISTINCT_VALUES[encoding.kind]
        if len(set(rows.texts[encoding.label].texts)) > limit:
            raise _build_id_error(encoding, f"over {limit:,} different values")


def _check_not_an_id(encoding: VocabularyEncoding, counts: ValueCounts) -> None:
    limit = MAX_DISTINCT_VALUES[encoding.kind]
    if counts.distinct_count > limit:
        raise _build_id_error(encoding, f"over {limit:,} different values")
    id_threshold = max(_ID_SHARE.get(encoding.kind, 1) * counts.entry_count, encoding.feature.max_categories)
    if counts.distinct_count > id_threshold:
        raise _build_id_error(encoding, f"{counts.distinct_count:,} different values in {counts.entry_count:,} rows")


def _build_id_error(encoding: VocabularyEncoding, problem: str) -> KMeansError:
    limit = MAX_DISTINCT_VALUES[encoding.kind]
    return KMeansError(
        f"The feature {encoding.label!r} has {problem}, so it looks like an id and not a category (the limit is "
        f"{limit:,} values). Pass it as id_column, or group or convert its values with Feature(expression=...)."
    )
