"""
Decides which rows enter the sample.

A row is sampled if its hash is below its inclusion probability, so threads, shards and row order change nothing. That
probability depends on the mean and the variance, which the profile scan returns only at its end. The scan therefore
oversamples under a provisional plan from a small pilot, and the worker thins the result to the exact plan.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.features.encodings import Array, Encoding
from airflow_kmeans.features.fitting import is_scaled
from airflow_kmeans.features.profile import TableProfile, WeightedMoments
from airflow_kmeans.features.raw_rows import RawRows
from airflow_kmeans.features.vocabulary import get_max_dimension_count, has_vocabulary
from airflow_kmeans.record import Floats
from airflow_kmeans.spec import KMeansSpec
from airflow_kmeans.threads import map_blocks

#: The factor by which a provisional plan exceeds the expected exact one.
OVERSAMPLING_FACTOR = 4 / 3
#: A row whose copies are this share of all rows is always sampled, since its copies are drawn all or none.
FREQUENT_SHARE = 0.001
#: The size of the random draw that detects such rows. One of them is expected 40 times in it.
RANDOM_KEY_COUNT = 40_000

_MAX_SAMPLE_SIZE = 250_000
_MAX_SAMPLE_BYTES = 192 * 2**20
_MAX_FETCHED_ROWS, _MAX_FETCHED_VALUES = 1_000_000, 12_000_000
_MAX_KNOWN_ROWS = 8192
# The pilot clips this many values at each end, so that one extreme row cannot inflate its variance.
_CLIPPED_VALUE_COUNT = 3
# A frequent row occurs less often than this in the random draw with a probability of 2e-6.
_MIN_FREQUENT_OCCURRENCES = 15
# Stands for 1 / 0 where a dimension is constant in the pilot, so that every row which differs is sampled.
_MAX_COEFFICIENT = 1e100
_VALUES_PER_BLOCK = 2**16


@dataclass(frozen=True)
class SamplingPlan:
    """
    The inclusion probability `min(1, uniform + weight * (per_weight + sum(coefficients * (x - center)^2)))`.

    :param center: The mean of each numeric dimension. None in the plan that takes every row.
    :param known_rows: Rows with many copies, which the scan counts instead of returning each copy.
    """

    uniform: float = 1
    per_weight: float = 0
    center: Floats | None = None
    coefficients: Floats | None = None
    known_rows: RawRows | None = None

    def compute_probabilities(self, rows: RawRows) -> Floats:
        """Return the inclusion probability of each of `rows`. A missing value counts as the center."""
        spreads = np.zeros(len(rows))
        if self.uniform < 1 and self.center is not None and self.coefficients is not None:
            center, coefficients = self.center, self.coefficients

            def measure_block(block: slice) -> None:
                offsets = rows.values[block] - center
                offsets[~np.isfinite(offsets)] = 0
                spreads[block] = np.square(offsets, out=offsets) @ coefficients

            map_blocks(measure_block, len(rows), max(1, _VALUES_PER_BLOCK // len(coefficients)))
        probabilities: Floats = np.minimum(1, self.uniform + rows.weights * (self.per_weight + spreads))
        return probabilities

    def covers(self, other: "SamplingPlan") -> bool:
        """Return True if no possible row has a higher probability under `other`."""
        if self.uniform >= 1:
            return True
        required = other.per_weight
        if other.center is not None and other.coefficients is not None:
            if self.coefficients is None or self.center is None:
                return False
            used = other.coefficients > 0
            own, others = self.coefficients[used], other.coefficients[used]
            if (own <= others).any():
                return False
            # The maximum over x of others * (x - other.center)^2 - own * (x - self.center)^2.
            required += float((others / (1 - others / own)) @ (self.center - other.center)[used] ** 2)
        return self.uniform >= other.uniform and self.per_weight >= required


@dataclass(frozen=True)
class RawSample:
    """
    Sampled rows, with the total weight that each represents.

    :param is_complete: They are all distinct usable rows of the source.
    """

    rows: RawRows
    weights: Floats
    is_complete: bool


@dataclass(frozen=True)
class Sampler:
    """
    Builds the sampling plans for one spec.

    :param size: The expected number of distinct rows in the sample.
    :param max_fetched_rows: The most rows that a scan may return.
    :param emphasis: The squared feature weight of each numeric dimension, or 0 where the distance is ignored.
    :param is_standardized: Whether each numeric dimension is measured in its own standard deviations.
    """

    size: int
    max_fetched_rows: int
    emphasis: Floats
    is_standardized: NDArray[np.bool_]

    @classmethod
    def for_spec(cls, spec: KMeansSpec, encodings: Sequence[Encoding], k: int) -> "Sampler":
        """Return the sampler for up to `k` clusters over the features that have these `encodings`."""
        width = sum(map(get_max_dimension_count, encodings))
        is_float32 = all(isinstance(encoding, Array) and encoding.is_float32 for encoding in encodings)
        max_size = min(_MAX_SAMPLE_SIZE, _MAX_SAMPLE_BYTES // (width * (4 if is_float32 else 8)))
        size = max(4 * k, min(max(150_000, 25_000 * k), max_size))
        numeric = [encoding for encoding in encodings if not has_vocabulary(encoding)]
        widths = np.array([len(encoding.dimensions) for encoding in numeric], int)
        emphasis = [0.0 if spec.distance == "cosine" else encoding.feature.weight**2 for encoding in numeric]
        return cls(
            size=size,
            max_fetched_rows=max(2 * size, min(_MAX_FETCHED_ROWS, _MAX_FETCHED_VALUES // width)),
            emphasis=np.repeat(np.array(emphasis), widths),
            is_standardized=np.repeat(np.array([is_scaled(encoding, spec) for encoding in numeric], bool), widths),
        )

    @property
    def max_rows_without_plan(self) -> float:
        """The size up to which a scan returns every row, because a pilot would save too little."""
        return max(OVERSAMPLING_FACTOR * self.size, self.max_fetched_rows / 2)

    def build_exact_plan(self, profile: TableProfile) -> SamplingPlan:
        """Return the plan that defines the sample of the rows that `profile` describes."""
        counts, moments = profile.counts, profile.moments
        if counts.distinct <= self.size:
            return SamplingPlan()
        return self.build_plan(self.size, counts.distinct, counts.weight, moments.mean, moments.variance, 0)

    def build_provisional_plan(self, pilot: RawRows, row_count: float) -> SamplingPlan:
        """Return a plan that probably covers the exact one, from a `pilot` of a source with about `row_count` rows."""
        distinct_rows = pilot.deduplicate()
        moments = WeightedMoments.from_values(_clip_extremes(pilot.values), pilot.weights)
        total_weight = row_count * _clip_extremes(pilot.weights).mean()
        size = self.size * OVERSAMPLING_FACTOR
        plan = self.build_plan(size, row_count, total_weight, moments.mean, moments.variance, _MAX_COEFFICIENT)
        repeated = np.argsort(-distinct_rows.counts, kind="stable")[:_MAX_KNOWN_ROWS]
        repeated = repeated[distinct_rows.counts[repeated] > 1]
        if not len(repeated):
            return plan
        # Fewer distinct rows need a higher probability, as far as the copies that it returns stay within the limit.
        distinct_count = _estimate_distinct_count(distinct_rows.counts, row_count)
        required = 1 if distinct_count <= size else plan.uniform * row_count / distinct_count
        unknown_share = max(1 - distinct_rows.counts[repeated].sum() / pilot.counts.sum(), 0.01)
        max_uniform = self.max_fetched_rows / (3 * unknown_share * row_count)
        uniform = max(plan.uniform, min(required, max_uniform))
        return replace(plan, uniform=uniform, known_rows=distinct_rows.take(repeated))

    def build_plan(
        self,
        size: float,
        distinct_count: float,
        weight: float,
        mean: Floats,
        variance: Floats,
        constant_coefficient: float,
    ) -> SamplingPlan:
        """Draw half of `size` by the squared distance from `mean`, which catches small, far clusters."""
        variance = np.where(np.isfinite(variance), variance, 0)
        inverse_variance = np.divide(
            1, variance, out=np.full(len(variance), float(constant_coefficient)), where=variance > 1e-300
        )
        coefficients = self.emphasis * np.where(self.is_standardized, inverse_variance, 1)
        total_variance = float(coefficients @ variance)
        if total_variance:
            coefficients = coefficients * (size / 2 / weight / total_variance)
            return SamplingPlan(size / 3 / distinct_count, size / 6 / weight, mean, coefficients)
        return SamplingPlan(size / 1.5 / distinct_count, size / 3 / weight, mean)


def find_frequent_keys(profile: TableProfile) -> list[int]:
    """Return the keys of the rows that may have `FREQUENT_SHARE` of all rows."""
    min_count = min(_MIN_FREQUENT_OCCURRENCES, FREQUENT_SHARE * profile.counts.rows)  # a small table is drawn whole
    return sorted(key for key, count in profile.key_counts.items() if count >= min_count)


def contains_sample(profile: TableProfile, provisional: SamplingPlan, exact: SamplingPlan) -> bool:
    """Return True if the rows that a scan returned under the `provisional` plan include the sample of `exact`."""
    has_frequent_rows = all(np.uint64(key) in profile.rows.keys for key in find_frequent_keys(profile))
    return not profile.rows_are_truncated and provisional.covers(exact) and has_frequent_rows


def thin_rows(rows: RawRows, plan: SamplingPlan, row_count: int) -> RawSample:
    """
    Return the distinct `rows` that `plan` samples from `row_count` rows, with unbiased weights.

    They are shuffled, independently of the order of the scan.
    """
    indexes, counts = rows.count_copies()
    probabilities = np.where(counts >= FREQUENT_SHARE * row_count, 1, plan.compute_probabilities(rows)[indexes])
    is_complete = plan.uniform >= 1
    sampled = np.flatnonzero((rows.keys[indexes] / 2.0**64 < probabilities) | is_complete)
    sampled = np.random.default_rng(0).permutation(sampled)
    rows = replace(rows.take(indexes[sampled]), counts=counts[sampled])
    return RawSample(rows, rows.weights * rows.counts / probabilities[sampled], is_complete)


def _clip_extremes(values: Floats) -> Floats:
    rank = min(_CLIPPED_VALUE_COUNT, (len(values) - 1) // 2)
    low = np.partition(values, rank, axis=0)[rank]
    high = -np.partition(-values, rank, axis=0)[rank]  # NaN sorts last in both directions
    clipped: Floats = np.clip(values, low, high)
    return clipped


def _estimate_distinct_count(counts: Floats, row_count: float) -> float:
    """Return Chao and Lin's lower bound for a population of `row_count`, from the `counts` of a draw from it."""
    singletons, doubletons = (counts == 1).sum(), (counts == 2).sum()
    if not singletons or counts.sum() >= row_count:
        return len(counts)
    odds = counts.sum() / (row_count - counts.sum())
    return float(len(counts) + singletons**2 / (2 * doubletons + singletons * odds))
