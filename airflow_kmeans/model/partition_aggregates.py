"""The aggregates that a run stores for each partition of its source, and how they merge."""

import base64
import io
import zlib
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Annotated

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from airflow_kmeans.algorithms.histograms import DistanceHistogram
from airflow_kmeans.algorithms.statistics import ClusterStatistics
from airflow_kmeans.features.profile import DailyTotals, RowCounts
from airflow_kmeans.features.scalings import Moments
from airflow_kmeans.model.table_state import TableState
from airflow_kmeans.period import SECONDS_PER_DAY, Days
from airflow_kmeans.record import Floats, Record, StoredFloats


def _compress(values: Floats) -> str:
    buffer = io.BytesIO()
    np.save(buffer, values)
    return base64.b64encode(zlib.compress(buffer.getvalue(), level=1)).decode()


def _decompress(stored: str | Floats) -> Floats:
    if not isinstance(stored, str):
        return stored
    values: Floats = np.load(io.BytesIO(zlib.decompress(base64.b64decode(stored))))
    return values


_CompressedFloats = Annotated[Floats, PlainValidator(_decompress), PlainSerializer(_compress)]


class DayTotals(Record):
    """
    The `DailyTotals` of one partition's rows within 24 hours.

    :param center_seconds: The middle of those hours, as a Unix time.
    """

    center_seconds: int
    row_count: float
    log_sums: dict[str, tuple[float, float]]


class PartitionTotals(Record):
    """What the profile scan counts in one partition. `fingerprint` is the sum of the usable rows' hashes."""

    all_rows: int
    rows: int
    weightless: int
    fingerprint: int
    skip_causes: dict[str, int]
    days: tuple[DayTotals, ...]


class PartitionProfiles(Record):
    """
    The totals of the partitions in `state`. They do not depend on any clusters.

    :param digest: That of the `PartitionListing` under which they were computed.
    :param has_days: The totals have their `days`.
    :param moments: Of the raw numeric dimensions of all the run's rows. Only the next run's sampling uses them.
    :param mean_weight: The mean weight of those rows, for the same use.
    :param unit_weight: That of the run's `RowCounts`.
    """

    digest: str
    state: TableState
    totals: dict[str, PartitionTotals]
    has_days: bool
    moments: Moments
    mean_weight: float
    unit_weight: float

    def merge_counts(self, partition_ids: Collection[str]) -> RowCounts:
        """Return the counts of the partitions with `partition_ids`. Their weight is an estimate."""
        totals = [self.totals[partition_id] for partition_id in partition_ids]
        row_count = sum(total.rows for total in totals)
        return RowCounts(
            all_rows=sum(total.all_rows for total in totals),
            rows=row_count,
            weightless=sum(total.weightless for total in totals),
            weight=row_count * self.mean_weight,
            unit_weight=self.unit_weight,
            distinct=row_count,
            fingerprint=f"{sum(total.fingerprint for total in totals) % 2**64:X}",
        )

    def merge_skip_causes(self, partition_ids: Collection[str]) -> Counter[str]:
        """Return the number of unusable rows for each cause, in the partitions with `partition_ids`."""
        return sum((Counter(self.totals[partition_id].skip_causes) for partition_id in partition_ids), Counter())


def merge_daily_totals(totals: Collection[PartitionTotals], days: Days) -> DailyTotals:
    """
    Return the totals of each of `days`.

    Hours that were stored by a run at another time of day count for the day that contains their middle.
    """
    row_counts = np.zeros(days.day_count)
    log_sums: dict[str, Floats] = {}
    for day in (day for total in totals for day in total.days):
        index = (day.center_seconds - days.start_seconds) // SECONDS_PER_DAY
        if 0 <= index < days.day_count:
            row_counts[index] += day.row_count
            for label, sums in day.log_sums.items():
                log_sums.setdefault(label, np.zeros((2, days.day_count)))[:, index] += sums
    return DailyTotals(row_counts, log_sums)


class PartitionStatistics(Record):
    """
    The statistics of the partitions in `state` under one set of clusters.

    :param partition_ids: The order of the first axis of `arrays`. A partition without usable rows is left out.
    :param centroids: The order of the second axis.
    :param reference_distances: Those of the histograms, which every later scan must use too.
    :param bin_bounds: The lowest and the highest distance of each cluster's bins, over all partitions.
    :param arrays: The fields of `ClusterStatistics` that are set, and the histograms' `bin_weights`.
    """

    digest: str
    state: TableState
    partition_ids: tuple[str, ...]
    centroids: _CompressedFloats
    reference_distances: StoredFloats
    bin_bounds: _CompressedFloats
    arrays: dict[str, _CompressedFloats]

    @classmethod
    def build(
        cls,
        digest: str,
        state: TableState,
        by_partition: Mapping[str, ClusterStatistics],
        merged_histogram: DistanceHistogram,
        centroids: Floats,
        reference_distances: Floats,
    ) -> "PartitionStatistics":
        """Return the record of those statistics of `by_partition` whose partition is in `state`."""
        selected = {key: statistics for key, statistics in by_partition.items() if key in state.parts}
        arrays = {
            name: np.array([getattr(statistics, name) for statistics in selected.values()])
            for name in ("sizes", "weights", "costs", "log_likelihood", "source_sums")
            if all(getattr(statistics, name) is not None for statistics in selected.values())
        }
        histograms = (statistics.histogram for statistics in selected.values())
        arrays["bin_weights"] = np.array([histogram.weights for histogram in histograms if histogram])
        return cls(
            digest=digest,
            state=state,
            partition_ids=tuple(selected),
            centroids=centroids,
            reference_distances=reference_distances,
            bin_bounds=np.array([merged_histogram.lows, merged_histogram.highs]),
            arrays=arrays,
        )

    def reorder_clusters(self, centroids: Floats) -> "PartitionStatistics | None":
        """Return the statistics in the order of `centroids`, or None unless these are its own, and distinct."""
        indexes = {centroid.tobytes(): index for index, centroid in enumerate(self.centroids + 0.0)}  # -0 becomes 0
        order = [indexes.get(centroid.tobytes(), -1) for centroid in centroids + 0.0]
        if sorted(order) != list(range(len(self.centroids))):
            return None
        return self.replace(
            centroids=centroids,
            reference_distances=self.reference_distances[order],
            bin_bounds=self.bin_bounds[:, order],
            arrays={name: values[:, order] if values.ndim > 1 else values for name, values in self.arrays.items()},
        )

    def split_by_partition(self, partition_ids: Collection[str]) -> dict[str, ClusterStatistics]:
        """Return the statistics of each of `partition_ids` that has usable rows."""
        by_partition = {}
        for index, partition_id in enumerate(self.partition_ids):
            if partition_id in partition_ids:
                fields = {name: values[index] for name, values in self.arrays.items()}
                histogram = DistanceHistogram(fields.pop("bin_weights"), *self.bin_bounds)
                by_partition[partition_id] = ClusterStatistics(**fields, histogram=histogram)
        return by_partition
