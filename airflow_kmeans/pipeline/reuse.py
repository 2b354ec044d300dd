"""Part of `prepare`: finds the partitions whose stored aggregates still hold, and reads only the others."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from airflow_kmeans.features.profile import TableProfile
from airflow_kmeans.features.scalings import Moments
from airflow_kmeans.model.model import Model
from airflow_kmeans.model.partition_aggregates import (
    PartitionProfiles,
    PartitionTotals,
    merge_daily_totals,
)
from airflow_kmeans.model.partition_reuse import PartitionReuse
from airflow_kmeans.period import Days, Period
from airflow_kmeans.pipeline.evaluation import choose_reference_distances
from airflow_kmeans.pipeline.partition_statistics import (
    MAX_GROUP_COUNT,
    SplitStatistics,
    build_partition_key,
    list_source_partitions,
    name_partitions,
    query_confirmed_state,
)
from airflow_kmeans.pipeline.state import PartitionPlan
from airflow_kmeans.registry.partitions import find_profiles, find_statistics
from airflow_kmeans.registry.store import Store
from airflow_kmeans.scans.assignment import ClusterRequest, ScanOptions, scan_assignment
from airflow_kmeans.scans.partitions import NotReusableError, PartitionListing
from airflow_kmeans.scans.preparation import ProfiledSource
from airflow_kmeans.scans.slots import Slots
from airflow_kmeans.scans.source import Source
from airflow_kmeans.spec import KMeansSpec

_MAX_SLOT_COUNT = 20_000


@dataclass(frozen=True)
class PartitionedSource:
    """A source whose partitions are in `listing`. `days` are those of the day checks."""

    store: Store
    source: Source
    spec: KMeansSpec
    period: Period | None
    days: Days | None
    listing: PartitionListing

    @classmethod
    def open(
        cls, store: Store, source: Source, spec: KMeansSpec, period: Period | None, days: Days | None = None
    ) -> "PartitionedSource":
        """
        List the partitions of `source`.

        :raises NotReusableError: If their aggregates can be neither reused nor stored.
        """
        listing = list_source_partitions(store, source, spec, period)
        partitioned = cls(store, source, spec, period, days, listing)
        count = len(listing.partitions)
        if not count:
            raise NotReusableError("The table had no rows in the window when its partitions were listed.")
        if count * max(spec.k) > MAX_GROUP_COUNT or len(partitioned.build_slots()) > _MAX_SLOT_COUNT:
            raise NotReusableError(f"{count:,} partitions are too many to store aggregates for at K={max(spec.k)}.")
        return partitioned

    @property
    def plan(self) -> PartitionPlan:
        """What the later stages need to store their statistics."""
        listing = self.listing
        return PartitionPlan(digest=listing.digest, state=listing.state, ids=tuple(listing.partitions))

    def build_slots(self, excluded_ids: Collection[str] = ()) -> Slots:
        """Return the slots of the partitions other than `excluded_ids`."""
        partitions = {key: value for key, value in self.listing.partitions.items() if key not in excluded_ids}
        return Slots.build(partitions, self.period, self.days)

    def find_unchanged_profiles(self, model: Model) -> tuple[PartitionProfiles, set[str]]:
        """
        Return the totals that the run of `model` stored, and the ids of the partitions for which they hold.

        :raises NotReusableError: If it stored none, or under other definitions.
        """
        profiles = find_profiles(self.store, model)
        if not profiles or (self.days and not profiles.has_days):
            raise NotReusableError(f"Version {model.version} stored no aggregates.")
        if profiles.digest != self.listing.digest:
            raise NotReusableError(
                f"The spec, the table's definition or the user's settings have changed since version {model.version}."
            )
        return profiles, self.listing.state.find_unchanged_partitions(profiles.state)

    def merge_statistics(self, published: Model) -> tuple[SplitStatistics, set[str]]:
        """
        Return the statistics of all rows under the `published` clusters, and the ids of the reused partitions.

        :raises NotReusableError: If no row is usable.
        """
        stored = find_statistics(self.store, published)
        if stored and stored.digest != self.listing.digest:
            stored = None
        reused_ids = self.listing.state.find_unchanged_partitions(stored.state) if stored else set()
        by_partition = stored.split_by_partition(reused_ids) if stored else {}
        references = stored.reference_distances if stored else choose_reference_distances(published.outlier_distances)
        request = ClusterRequest(published.clusters, reference_distances=references)
        if scanned_ids := [key for key in self.listing.partitions if key not in reused_ids]:
            scanned = self.listing.select_remaining_rows(self.source, reused_ids)
            relation = scanned.build_relation(published.space, self.spec.weight)
            options = ScanOptions(source_values=published.space.build_log_inputs(scanned.read))
            results = scan_assignment(self.store.db, relation, [request], options, [build_partition_key(scanned_ids)])
            by_partition |= name_partitions({key: result[0] for key, result in results.items()}, scanned_ids)
        if not by_partition or not all(np.isfinite(statistics.costs).all() for statistics in by_partition.values()):
            raise NotReusableError(f"The clusters of version {published.version} cannot be applied to the rows.")
        return SplitStatistics.merge_partitions(request, by_partition), reused_ids

    def split_profile(
        self, profiled: ProfiledSource, slots: Slots, reused: Mapping[str, PartitionTotals] = {}
    ) -> tuple[ProfiledSource, dict[str, PartitionTotals]]:
        """Return `profiled` with its totals by day instead of by `slots`, and each partition's, `reused` included."""
        slot_totals = profiled.profile.days
        totals = {**reused, **(slots.split_totals(slot_totals) if slot_totals else {})}
        daily_totals = merge_daily_totals(totals.values(), self.days) if self.days else None
        return profiled._replace(profile=replace(profiled.profile, days=daily_totals)), totals

    def confirm_profiles(self, profile: TableProfile, totals: Mapping[str, PartitionTotals]) -> PartitionProfiles:
        """Query which partitions are still as listed, and return their `totals` to store. `profile` is of all rows."""
        state = query_confirmed_state(self.store, self.source, self.spec, self.period, self.plan)
        counts = profile.counts
        return PartitionProfiles(
            digest=self.listing.digest,
            state=state,
            totals={key: totals[key] for key in state.parts},
            has_days=bool(self.days),
            moments=Moments(mean=profile.moments.mean, variance=profile.moments.variance),
            mean_weight=counts.weight / counts.rows,
            unit_weight=counts.unit_weight,
        )

    def explain_reuse(
        self, stored: PartitionProfiles, unchanged_ids: Collection[str], reused_ids: Collection[str]
    ) -> PartitionReuse:
        """Return the counts of the partitions by cause. `unchanged_ids` have totals in `stored` that still hold."""
        causes: Counter[str] = Counter()
        for key, partition in self.listing.partitions.items():
            if key in reused_ids:
                continue
            if partition.is_cut:
                causes["Cut by the window's edges"] += 1
            elif partition.has_hidden_rows:
                causes["With rows that are deleted, hidden by a row policy or outside the window"] += 1
            elif key in unchanged_ids:
                causes["Not yet measured under the published clusters"] += 1
            else:
                causes["Changed, or not proven unchanged" if key in stored.totals else "New"] += 1
        reasons = [f"{cause}: {count:,}." for cause, count in causes.most_common()]
        return PartitionReuse(reused_count=len(reused_ids), scanned_count=causes.total(), reasons=reasons)
