"""Profiles many small groups in one scan, which returns all their distinct rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.features.encodings import Array, Encoding
from airflow_kmeans.features.preparation import convert_rows, find_usable_points
from airflow_kmeans.features.profile import TableProfile, WeightedMoments
from airflow_kmeans.features.sampling import RawSample, Sampler, SamplingPlan, thin_rows
from airflow_kmeans.features.space import Space
from airflow_kmeans.period import Days
from airflow_kmeans.scans.groups import Group, build_group_index_sql, build_groups_condition
from airflow_kmeans.scans.preparation import SourceProfiler
from airflow_kmeans.scans.profile import ProfileRequest, scan_profile
from airflow_kmeans.scans.row_reader import RowReader
from airflow_kmeans.scans.source import Source


@dataclass(frozen=True)
class SharedScan:
    """
    The result of one profile scan of several `groups`.

    :param reader: Its source has the rows of those groups and no others.
    :param encodings: Those from which the reader's columns were built.
    :param profiles: By index in `groups`. A group without rows has none.
    """

    reader: RowReader
    groups: Sequence[Group]
    encodings: list[Encoding]
    sampler: Sampler
    profiles: Mapping[int, TableProfile]

    def find_complete_profile(self, index: int) -> TableProfile | None:
        """Return the profile of the group at `index`, unless it lacks rows or the group's arrays have other lengths."""
        profile = self.profiles.get(index)
        if not profile or profile.rows_are_truncated:
            return None
        lengths = {array.label: (array.length, array.length) for array in self.encodings if isinstance(array, Array)}
        return profile if profile.array_lengths == lengths else None

    def has_columns_of(self, encodings: Sequence[Encoding]) -> bool:
        """Return True if the scanned rows are the raw rows for `encodings`, which have the same features."""
        return [encoding.kind for encoding in encodings] == [encoding.kind for encoding in self.encodings]


class SharedProfiler(SourceProfiler):
    """Profiles a source that has the rows of several groups."""

    def scan_groups(self, groups: Sequence[Group], encodings: list[Encoding], days: Days | None) -> SharedScan:
        """Return the profile of each of `groups`, with the totals of `days`."""
        spec = self.spec
        source = self.source
        reader = RowReader(self.db, source, self._build_raw_columns(encodings), spec.seed)
        sampler = Sampler.for_spec(spec, encodings, max(spec.k))
        request = ProfileRequest(
            SamplingPlan(),
            sampler.max_fetched_rows,
            needs_extremes=spec.scaling == "minmax",
            id_sql=source.read(spec.id_column) if spec.id_column else None,
            days=self._build_daily_request(encodings, days),
        )
        profiles = scan_profile(reader, request, [build_group_index_sql(source, groups)])
        by_index = {index: profiles[index,] for index in range(len(groups)) if (index,) in profiles}
        return SharedScan(reader, groups, encodings, sampler, by_index)


@dataclass(frozen=True)
class GroupProfiler(SourceProfiler):
    """Profiles one group from its `profile` in the `shared` scan, and scans its `source` only for what that lacks."""

    shared: SharedScan
    profile: TableProfile

    def _profile(
        self, encodings: Sequence[Encoding], id_sql: str | None = None, days: Days | None = None
    ) -> tuple[TableProfile, RawSample]:
        if not self.shared.has_columns_of(encodings):
            return super()._profile(encodings, id_sql, days)  # the group's last version read a Bool as a number
        plan = self.shared.sampler.build_exact_plan(self.profile)
        sample = thin_rows(self.profile.rows, plan, self.profile.counts.rows)
        return replace(self.profile, rows=sample.rows), sample

    def _profile_encoded_values(self, space: Space) -> TableProfile:
        profile = self.profile
        rows = profile.rows
        if not (self.shared.has_columns_of(space.encodings) and profile.counts.rows == profile.counts.all_rows):
            return super()._profile_encoded_values(space)
        unscaled = space.replace(
            centre=np.zeros_like(space.centre), factor=np.ones_like(space.factor), unit_length=False
        )
        values = convert_rows(unscaled, rows)
        if not find_usable_points(space, space.scale_values(values)).all():
            return super()._profile_encoded_values(space)  # the scan names the cause for each unusable row
        moments = WeightedMoments.from_values(values, rows.weights * rows.counts)
        return replace(profile, moments=moments, extremes=np.array([values.min(axis=0), values.max(axis=0)]))


def filter_source(source: Source, groups: Sequence[Group]) -> Source:
    """Return the rows of `source` that belong to `groups`, whose columns are among its inputs."""
    condition = sql.join_conditions(source.condition, build_groups_condition(groups, source.read))
    return source.replace(condition=condition, size=sum(group.row_count for group in groups))
