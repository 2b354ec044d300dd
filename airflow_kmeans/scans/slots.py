"""Makes the profile scan total each partition of the source, and each day within a partition."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.features.encodings import Encoding
from airflow_kmeans.features.profile import DailyTotals
from airflow_kmeans.features.profile_columns import ProfileColumns
from airflow_kmeans.model.partition_aggregates import DayTotals, PartitionTotals
from airflow_kmeans.period import SECONDS_PER_DAY, Days, Period
from airflow_kmeans.scans.partitions import SourcePartition, build_partition_index_sql
from airflow_kmeans.scans.preparation import SourceProfiler
from airflow_kmeans.scans.profile import VALID, DailyRequest
from airflow_kmeans.scans.row_reader import HASH

# The day numbers count from this many days before the first, so that none is negative.
_ORIGIN_DAYS = 200_000


@dataclass(frozen=True)
class Slots:
    """
    Numbers the pairs of a partition and a day, for which the profile scan keeps its totals in dense arrays.

    :param day_ranges: The numbers of each partition's days. Without `days`, each has one slot.
    """

    day_ranges: Mapping[str, range]
    days: Days | None

    @classmethod
    def build(cls, partitions: Mapping[str, SourcePartition], period: Period | None, days: Days | None) -> "Slots":
        """Return the slots for the days that each of `partitions` has within `period`."""
        if not (period and days):
            return cls(dict.fromkeys(partitions, range(1)), None)
        margins = period.start.timestamp() - SECONDS_PER_DAY, period.end.timestamp() + SECONDS_PER_DAY
        day_ranges = {}
        for partition_id, partition in partitions.items():
            seconds = np.clip([partition.first_seconds, partition.last_seconds], *margins)
            first, last = ((seconds - days.start_seconds) // SECONDS_PER_DAY).astype(int) + _ORIGIN_DAYS
            day_ranges[partition_id] = range(first, max(first, last) + 1)
        return cls(day_ranges, days)

    def __len__(self) -> int:
        return sum(map(len, self.day_ranges.values()))

    @cached_property
    def spans(self) -> dict[str, range]:
        """The slots of each partition."""
        ends = np.cumsum([len(day_range) for day_range in self.day_ranges.values()]).tolist()
        return {key: range(start, end) for key, start, end in zip(self.day_ranges, [0, *ends], ends, strict=False)}

    def build_request(self, columns: ProfileColumns, values: Mapping[str, str]) -> DailyRequest:
        """Return the request for each slot's totals. `values` is the SQL of the features that the day checks use."""
        sums = {"all_rows": ("1", "1"), "fingerprint": (HASH, VALID)}
        if columns.weight:
            sums["weightless"] = "1", f"{columns.weight} = 0"
        for cause, condition in columns.skip_causes.items():  # AND would filter the columns for each cause
            sums[f"cause {cause}"] = "1", f"bitAnd(NOT {VALID}, toUInt8({condition}))"
        return DailyRequest(self._build_index_sql(), len(self), values, sums)

    def split_totals(self, totals: DailyTotals) -> dict[str, PartitionTotals]:
        """Return the totals of each partition, from the scan's `totals` for the request of `build_request`."""
        by_partition = {}
        for partition_id, span in self.spans.items():
            sums = {key: sum(values[span.start : span.stop]) for key, values in totals.sums.items()}
            by_partition[partition_id] = PartitionTotals(
                all_rows=sums.pop("all_rows"),
                rows=int(totals.row_counts[span].sum()),
                weightless=sums.pop("weightless", 0),
                fingerprint=sums.pop("fingerprint") % 2**64,
                skip_causes={key.removeprefix("cause "): count for key, count in sums.items() if count},
                days=self._list_day_totals(partition_id, totals),
            )
        return by_partition

    def _list_day_totals(self, partition_id: str, totals: DailyTotals) -> list[DayTotals]:
        if not self.days:
            return []
        return [
            DayTotals(
                center_seconds=self.days.start_seconds + int((day - _ORIGIN_DAYS + 0.5) * SECONDS_PER_DAY),
                row_count=totals.row_counts[slot],
                log_sums={label: sums[:, slot].tolist() for label, sums in totals.log_sums.items()},
            )
            for day, slot in zip(self.day_ranges[partition_id], self.spans[partition_id], strict=True)
        ]

    def _build_index_sql(self) -> str:
        """A row of an unlisted partition gets the slot after the last, which is not counted."""

        def look_up(values: Sequence[int]) -> str:
            return build_partition_index_sql(self.spans, values, default=len(self))

        first_slot = look_up([span.start for span in self.spans.values()])
        if not self.days or len(self) == len(self.spans):
            return f"toUInt32({first_slot})"
        origin = self.days.start_seconds - _ORIGIN_DAYS * SECONDS_PER_DAY
        day = f"intDiv({self.days.seconds_sql} - ({origin}), {SECONDS_PER_DAY})"
        shift = look_up([span.start - self.day_ranges[key].start for key, span in self.spans.items()])
        last_slot = look_up([span[-1] for span in self.spans.values()])
        return f"toUInt32(least(greatest({sql.build_sum([day, shift])}, {first_slot}), {last_slot}))"


@dataclass(frozen=True, kw_only=True)
class SlotProfiler(SourceProfiler):
    """A profiler whose `TableProfile.days` has an entry for each of `slots`, for `Slots.split_totals`."""

    slots: Slots

    def _build_daily_request(self, encodings: Sequence[Encoding], days: Days | None) -> DailyRequest:
        request = super()._build_daily_request(encodings, days)
        return self.slots.build_request(self._build_raw_columns(encodings), request.values if request else {})
