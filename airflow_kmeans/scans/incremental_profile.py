"""
The profile of a source of which most partitions have stored totals.

The other partitions are scanned. The reused ones enter the sample through a few of their granules.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from airflow_kmeans.algorithms.statistics import ClusterStatistics
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.features.encodings import Encoding
from airflow_kmeans.features.preparation import Preparation, compute_statistics, needs_encoded_profile
from airflow_kmeans.features.profile import RowCounts, TableProfile, WeightedMoments
from airflow_kmeans.features.profile_columns import ProfileColumns
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.features.sampling import RawSample, Sampler, SamplingPlan, thin_rows
from airflow_kmeans.features.scalings import Moments
from airflow_kmeans.features.space import Space
from airflow_kmeans.model.partition_aggregates import PartitionProfiles
from airflow_kmeans.period import Days
from airflow_kmeans.scans.partitions import PARTITION_ID, Extent, NotReusableError, PartitionListing
from airflow_kmeans.scans.preparation import ProfiledSource
from airflow_kmeans.scans.profile import ProfileRequest, scan_profile
from airflow_kmeans.scans.row_reader import HASH, KEY, RowReader
from airflow_kmeans.scans.slots import SlotProfiler
from airflow_kmeans.scans.source import Source

# The share of the reused rows that is read for the sample, within these bounds on the rows and the granules.
_READ_SHARE = 0.005
_MIN_READ_ROWS, _MAX_READ_ROWS = 200_000, 400_000
_MAX_GRANULE_COUNT = 1024
# The reused and the scanned partitions each get at least this part of a full sample's size.
_MIN_SAMPLE_SHARE = 1 / 20
_MIN_ROWS_PER_CLUSTER = 50
_ROW_OFFSET = "_part_starting_offset + _part_offset"
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class _PositionReader(RowReader):
    """Samples each copy of a row on its own, so that frequent rows need no pilot."""

    @property
    def definitions(self) -> dict[str, str]:
        position = f"cityHash64({HASH}, _part_offset, {self.seed})"
        return {**super().definitions, KEY: f"intHash64({position})"}


@dataclass(frozen=True, kw_only=True)
class IncrementalProfiler(SlotProfiler):
    """
    Profiles `source` from the `stored` totals of the partitions with `reused_ids`, and a scan of its other `slots`.

    Its counts are exact. Its moments and its sample are estimates, on which no new model may be fitted.
    """

    listing: PartitionListing
    stored: PartitionProfiles
    reused_ids: Collection[str]

    def convert_to_space(
        self, profiled: ProfiledSource, space: Space, statistics: ClusterStatistics
    ) -> tuple[Preparation, Sample]:
        """Return what `reuse_space` does, without a scan. `statistics` are those of all rows that `space` can use."""
        profile = profiled.profile
        profile = replace(profile, counts=profile.counts.replace(weight=float(statistics.weights.sum())))
        moments = compute_statistics(space, profile, profiled.sample, None).moments
        if needs_encoded_profile(space) or space.unit_length:
            dropped_count = max(profile.counts.rows - round(statistics.sizes.sum()), 0)
            profile = replace(
                profile,
                counts=profile.counts.replace(rows=profile.counts.rows - dropped_count),
                skip_causes=profile.skip_causes + Counter({"have an extreme value or no direction": dropped_count}),
            )
            unscaled = space.replace(centre=0 * space.centre, factor=np.ones_like(space.factor), unit_length=False)
            _, values = self._build_preparation(profiled, unscaled, moments, profile)
            encoded = WeightedMoments.from_values(values.points, values.weights)
            moments = Moments(mean=encoded.mean, variance=encoded.variance)
        return self._build_preparation(profiled, space, moments, profile)

    def _profile(
        self, encodings: Sequence[Encoding], id_sql: str | None = None, days: Days | None = None
    ) -> tuple[TableProfile, RawSample]:
        profile, sample = self._profile_reused_partitions(encodings)
        rows, weights = sample.rows, sample.weights
        if self.slots:
            scanned = self.listing.select_remaining_rows(self.source, self.reused_ids)
            request = ProfileRequest(shift=self.stored.moments.mean, days=self._build_daily_request(encodings, days))
            size_share = scanned.size / (scanned.size + self._reused_row_count)
            columns = self._build_raw_columns(encodings)
            scanned_profile, scanned_sample = self._scan(encodings, scanned, columns, request, size_share)
            profile = replace(profile.merge(scanned_profile), days=scanned_profile.days)
            rows = rows.concatenate(scanned_sample.rows)
            weights = np.r_[weights, scanned_sample.weights]
        order = np.random.default_rng(0).permutation(len(rows))
        sample = RawSample(rows.take(order), weights[order], is_complete=False)
        return replace(profile, rows=sample.rows), sample

    def _profile_reused_partitions(self, encodings: Sequence[Encoding]) -> tuple[TableProfile, RawSample]:
        """Return their stored counts, with the sample and the moments of a few granules."""
        granules = _select_granules(self.source, self.listing.extents, self.reused_ids)
        columns = replace(self._build_raw_columns(encodings), skip_causes={})
        profile, sample = self._scan(encodings, granules, columns, ProfileRequest())
        if not len(sample.rows):
            raise NotReusableError("The granules that were sampled have no usable row.")
        counts = self._reused_counts
        sample = replace(sample, weights=sample.weights * counts.rows / profile.counts.rows)
        moments = WeightedMoments.from_values(sample.rows.values, sample.weights)
        skip_causes = self.stored.merge_skip_causes(self.reused_ids)
        return replace(profile, counts=counts, moments=moments, skip_causes=skip_causes), sample

    def _scan(
        self,
        encodings: Sequence[Encoding],
        source: Source,
        columns: ProfileColumns,
        request: ProfileRequest,
        size_share: float = 0,
    ) -> tuple[TableProfile, RawSample]:
        """Return the profile of `source` without its rows, and about `size_share` of a full sample."""
        k = max(self.spec.k)
        sampler = Sampler.for_spec(self.spec, encodings, k)
        size = max(sampler.size * max(size_share, _MIN_SAMPLE_SHARE), min(sampler.size, _MIN_ROWS_PER_CLUSTER * k))
        row_count = source.size * self._reused_counts.rows / self._reused_row_count  # after the filter
        plan = SamplingPlan()
        if row_count > size:
            moments = self.stored.moments
            weight = row_count * self.stored.mean_weight
            plan = sampler.build_plan(size, row_count, weight, moments.mean, moments.variance, constant_coefficient=0)
        request = replace(request, plan=plan, max_rows=sampler.max_fetched_rows, needs_key_counts=False)
        profile = scan_profile(_PositionReader(self.db, source, columns, self.spec.seed), request)[()]
        if profile.rows_are_truncated:
            raise NotReusableError("Many rows lie far from the mean of the last run's rows.")
        sample = thin_rows(profile.rows, plan, self.source.size)
        return replace(profile, rows=profile.rows.take(np.arange(0))), sample

    @cached_property
    def _reused_counts(self) -> RowCounts:
        return self.stored.merge_counts(self.reused_ids)

    @property
    def _reused_row_count(self) -> int:
        """The rows of the reused partitions, before the filter."""
        return sum(self.listing.partitions[partition_id].row_count for partition_id in self.reused_ids)


def _select_granules(source: Source, extents: Sequence[Extent], partition_ids: Collection[str]) -> Source:
    """Return `source` restricted to granules that are spread over `partition_ids`, and over each one's sort order."""
    extents = [extent for extent in extents if extent.partition_id in partition_ids]
    ends = np.cumsum([extent.row_count for extent in extents])
    row_count = int(ends[-1])
    granule_rows = row_count / sum(extent.granule_count for extent in extents)
    read_count = np.clip(_READ_SHARE * row_count, _MIN_READ_ROWS, _MAX_READ_ROWS)
    granule_count = int(np.clip(read_count / granule_rows, 1, _MAX_GRANULE_COUNT))
    condition = sql.join_conditions(source.condition, f"{PARTITION_ID} IN {sql.format_strings(sorted(partition_ids))}")
    if row_count <= read_count:
        return source.replace(condition=condition, size=row_count)

    offsets_by_shard = defaultdict(list)
    for index in range(granule_count):
        extent = extents[np.searchsorted(ends, (index + 0.5) / granule_count * row_count)]
        position = (0.5 + index * _GOLDEN_RATIO) % 1
        offsets_by_shard[extent.shard_number].append(extent.offset + int(position * extent.row_count))
    hints = []
    for shard_number, offsets in offsets_by_shard.items():
        hint = f"indexHint({_ROW_OFFSET} IN {sql.format_array(offsets)})"
        if source.location.cluster:
            # On the initiator's own shard, `shardNum()` is no constant, so it reads the granules of every hint.
            is_near = f"_km_offset -> abs(toInt64({_ROW_OFFSET}) - _km_offset) < {2 * granule_rows:.0f}"
            hint += f" AND shardNum() = {shard_number} AND arrayExists({is_near}, {sql.format_array(offsets)})"
        hints.append(hint)
    condition = sql.join_conditions(condition, f"({' OR '.join(hints)})")
    return source.replace(condition=condition, size=round(granule_count * granule_rows))
