"""The result of the profile scan. The profiles of disjoint rows merge into that of their union."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from airflow_kmeans.features.raw_rows import RawRows
from airflow_kmeans.record import Floats, Record
from airflow_kmeans.threads import map_blocks

_VALUES_PER_BLOCK = 2**16


class RowCounts(Record):
    """
    The size of a source.

    :param rows: The usable rows, out of `all_rows`. `weightless` of the others have a weight of 0.
    :param weight: The total weight of the usable rows.
    :param unit_weight: The weight that counts as one row: 1, or the smallest weight if that is less.
    :param distinct: The distinct usable rows. An estimate above 65,536, and an upper bound after a merge.
    :param fingerprint: A hexadecimal checksum of the usable rows' features and weights.
    """

    all_rows: int
    rows: int
    weightless: int
    weight: float
    unit_weight: float
    distinct: int
    fingerprint: str

    def merge(self, other: "RowCounts") -> "RowCounts":
        """Return the counts of these rows and those of `other` together."""
        return RowCounts(
            all_rows=self.all_rows + other.all_rows,
            rows=self.rows + other.rows,
            weightless=self.weightless + other.weightless,
            weight=self.weight + other.weight,
            unit_weight=min(self.unit_weight, other.unit_weight),
            distinct=self.distinct + other.distinct,
            fingerprint=f"{(int(self.fingerprint, 16) + int(other.fingerprint, 16)) % 2**64:X}",
        )


@dataclass(frozen=True)
class WeightedMoments:
    """
    For each dimension, the weight of the rows that have a value, their mean, and their population variance.

    In a scan with a key, each array has a row for each key.
    """

    weights: Floats
    mean: Floats
    variance: Floats

    @classmethod
    def from_sums(cls, shift: Floats, weights: Floats, sums: Floats, squares: Floats) -> "WeightedMoments":
        """Return the moments, given the weighted `sums` and `squares` of the offsets from `shift`."""
        divisor = np.where(weights > 0, weights, 1)
        with np.errstate(all="ignore"):  # values that overflow give NaN, which the scaling reports
            offset = sums / divisor
            return cls(weights + np.zeros_like(sums), shift + offset, np.maximum(squares / divisor - offset**2, 0))

    @classmethod
    def from_values(cls, values: Floats, weights: Floats) -> "WeightedMoments":
        """Return the moments of the finite `values`, of shape (rows, dimensions), under the rows' `weights`."""
        shift = choose_shift(values)

        def sum_block(block: slice) -> Floats:
            is_finite = np.isfinite(values[block])
            with np.errstate(all="ignore"):
                offsets = values[block] - shift
                offsets[~is_finite] = 0
                return np.array([weights[block] @ term for term in (is_finite, offsets, offsets**2)])

        blocks = map_blocks(sum_block, len(values), max(1, _VALUES_PER_BLOCK // max(1, values.shape[1])))
        return cls.from_sums(shift, *sum(blocks, np.zeros((3, values.shape[1]))))

    def merge(self, other: "WeightedMoments") -> "WeightedMoments":
        """Return the moments of these rows and those of `other` together."""
        shift = np.where(self.weights > 0, self.mean, other.mean)
        offset = other.mean - shift
        squares = self.weights * self.variance + other.weights * (other.variance + offset**2)
        return self.from_sums(shift, self.weights + other.weights, other.weights * offset, squares)


def choose_shift(values: Floats) -> Floats:
    """
    Return a typical value of each column of `values`, around which sums do not cancel, or 0 if it has none.

    It is a value of the data, so that a constant column gets a variance of exactly 0.
    """
    head = np.sort(np.where(np.isfinite(values[:101]), values[:101], np.inf).astype(float), axis=0)
    finite_counts = np.isfinite(head).sum(axis=0)
    shift = np.zeros(values.shape[1])
    columns = np.flatnonzero(finite_counts)
    shift[columns] = head[(finite_counts[columns] - 1) // 2, columns]
    return shift


@dataclass(frozen=True)
class DailyTotals:
    """
    Sums for each day of a window.

    :param row_counts: The usable rows.
    :param log_sums: By feature, the number of non-zero values and the sum of the logarithms of their magnitudes, with
        shape (2, days). One extreme value hardly changes that sum, and other units do.
    :param sums: The integer sums that the scan was asked for, by key. A merge drops them.
    """

    row_counts: Floats
    log_sums: Mapping[str, Floats]
    sums: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def merge(self, other: "DailyTotals") -> "DailyTotals":
        """Return the totals of these rows and those of `other` together."""
        log_sums = {label: sums + other.log_sums[label] for label, sums in self.log_sums.items()}
        return DailyTotals(self.row_counts + other.row_counts, log_sums)


@dataclass(frozen=True)
class TableProfile:
    """
    What one scan reveals about a source.

    :param moments: Of the usable rows' numeric dimensions.
    :param extremes: Their minimums and maximums, of shape (2, dimensions), if they were requested.
    :param skip_causes: The number of unusable rows for each cause. A row can have several.
    :param array_lengths: The shortest and longest non-empty array of each Array feature, by label.
    :param ids_are_unique: The scan proved that no id is NULL or repeated.
    :param rows: The sampled rows, if any were requested. A row can occur several times.
    :param rows_are_truncated: More rows were sampled than the scan may return.
    :param key_counts: How often each key occurs in a uniform random draw of the usable rows.
    :param days: The totals of each day, if they were requested.
    """

    counts: RowCounts
    moments: WeightedMoments
    extremes: Floats | None
    skip_causes: Counter[str]
    negative_weight_count: int
    array_lengths: Mapping[str, tuple[int, int]]
    ids_are_unique: bool
    rows: RawRows
    rows_are_truncated: bool
    key_counts: Counter[int]
    days: DailyTotals | None = None

    def merge(self, other: "TableProfile") -> "TableProfile":
        """Return the profile of these rows and those of `other` together. Both must have one sampling plan."""
        extremes = None
        if self.extremes is not None and other.extremes is not None:
            extremes = np.array([np.fmin(self.extremes, other.extremes)[0], np.fmax(self.extremes, other.extremes)[1]])
        array_lengths = dict(other.array_lengths)
        for label, (shortest, longest) in self.array_lengths.items():
            other_shortest, other_longest = array_lengths.get(label, (shortest, longest))
            array_lengths[label] = min(shortest, other_shortest), max(longest, other_longest)
        return TableProfile(
            counts=self.counts.merge(other.counts),
            moments=self.moments.merge(other.moments),
            extremes=extremes,
            skip_causes=self.skip_causes + other.skip_causes,
            negative_weight_count=self.negative_weight_count + other.negative_weight_count,
            array_lengths=array_lengths,
            ids_are_unique=False,
            rows=self.rows.concatenate(other.rows).deduplicate(),
            rows_are_truncated=self.rows_are_truncated or other.rows_are_truncated,
            key_counts=self.key_counts + other.key_counts,
            days=self.days.merge(other.days) if self.days and other.days else None,
        )
