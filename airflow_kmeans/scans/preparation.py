"""Runs the profile scan of a spec, and passes its result to the functions that learn the space."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.features import preparation as learning
from airflow_kmeans.features.defaults import choose_default_encoding
from airflow_kmeans.features.encodings import Encoding, Number
from airflow_kmeans.features.fitting import build_space_warnings
from airflow_kmeans.features.preparation import Preparation
from airflow_kmeans.features.profile import RowCounts, TableProfile
from airflow_kmeans.features.profile_columns import (
    ProfileColumns,
    build_encoded_columns,
    build_raw_columns,
    can_check_direction_early,
)
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.features.sampling import RawSample, Sampler
from airflow_kmeans.features.scalings import Moments
from airflow_kmeans.features.space import Space
from airflow_kmeans.features.vocabulary import check_distinct_value_limits
from airflow_kmeans.period import Days, Period
from airflow_kmeans.scans.discovery import detect_length, set_time_zone
from airflow_kmeans.scans.ids import can_count_ids_in_memory, check_ids
from airflow_kmeans.scans.moments import query_shift
from airflow_kmeans.scans.profile import DailyRequest, ProfileRequest, profile_source, scan_profile
from airflow_kmeans.scans.row_reader import RowReader
from airflow_kmeans.scans.source import Source, build_no_rows_error
from airflow_kmeans.spec import KMeansSpec

_ARRAYS_AS_BYTES_FROM_RELEASE = (26, 7)
# Each feature adds two aggregates to the profile scan of a long window.
_MAX_DAILY_FEATURES = 32


class ProfiledSource(NamedTuple):
    """
    The result of the profile scan.

    :param encodings: With the choices of `previous`, the last version's space, if that has the same features.
    """

    encodings: list[Encoding]
    previous: Space | None
    profile: TableProfile
    sample: RawSample


@dataclass(frozen=True)
class SourceProfiler:
    """Profiles the features of `spec` in `source`."""

    db: Connection
    source: Source
    spec: KMeansSpec

    def detect_encodings(self, period: Period | None) -> list[Encoding]:
        """
        Return each feature's encoding, without its vocabulary. This reads single rows at most.

        :param period: The run's window, for the error message.
        :raises KMeansError: If a feature has an unsupported type, or there are too many dimensions.
        """
        uses_codes = self.spec.algorithm == "prototypes"
        encodings = []
        for feature in self.spec.features:
            encoding = choose_default_encoding(feature, self.source.get_type(feature), codes=uses_codes)
            encoding = detect_length(self.db, self.source, encoding, build_no_rows_error(self.spec, period))
            encodings.append(set_time_zone(self.source, encoding))
        learning.check_dimension_count(encodings, self.spec)
        return encodings

    def profile_features(
        self, encodings: Sequence[Encoding], previous: Space | None, period: Period | None, days: Days | None = None
    ) -> ProfiledSource:
        """
        Run the profile scan, and check its result.

        :param previous: The space of the last version, whose choices are kept if it has the same features.
        :param period: The run's window, for the error message.
        :param days: The days for which to compute totals.
        :raises KMeansError: If there are no rows, too many are unusable, or an id is NULL or repeated.
        """
        spec, source = self.spec, self.source
        encodings, previous = learning.continue_encodings(encodings, spec, previous)
        id_sql = source.read(spec.id_column) if spec.id_column and can_count_ids_in_memory(source, spec) else None
        profile, raw_sample = self._profile(encodings, id_sql, days)
        if not profile.counts.all_rows:
            raise build_no_rows_error(spec, period)
        if not profile.ids_are_unique:
            check_ids(self.db, source, spec)
        learning.check_skipped_rows(profile, spec, source.name)
        return ProfiledSource(encodings, previous, profile, raw_sample)

    def learn_space(self, profiled: ProfiledSource) -> tuple[Preparation, Sample]:
        """
        Return a new space for the `profiled` rows, and their sample in it. By default that takes no scan.

        :raises KMeansError: If a category looks like an id, or the space leaves too many rows unusable.
        """
        spec, source = self.spec, self.source
        encodings, previous, profile, raw_sample = profiled
        space = learning.fit_unscaled_space(encodings, spec, profile, raw_sample, previous, source.name)
        space = space.replace(arrays_as_bytes=self._hashes_arrays_as_bytes)
        encoded_profile = self._profile_encoded_values(space) if learning.needs_encoded_profile(space) else None
        if encoded_profile:
            learning.check_skipped_rows(encoded_profile, spec, source.name)
        space, moments = learning.fit_scaling(space, spec, profile, raw_sample, encoded_profile)
        if space.unit_length and (encoded_profile or not can_check_direction_early(encodings, spec)):
            encoded_profile = self._profile_encoded_values(space)
        return self._build_preparation(profiled, space, moments, encoded_profile)

    def reuse_space(
        self, profiled: ProfiledSource, space: Space, min_usable_share: float
    ) -> tuple[Preparation, Sample] | None:
        """Return the `profiled` rows in an existing `space`, or None if it uses under `min_usable_share` of them."""
        checks_direction = space.unit_length and not can_check_direction_early(profiled.encodings, self.spec)
        encoded_profile = None
        if checks_direction or learning.needs_encoded_profile(space):
            encoded_profile = self._profile_encoded_values(space)
            if encoded_profile.counts.rows < max(min_usable_share, 0.5) * profiled.profile.counts.rows:
                return None
        statistics = learning.compute_statistics(space, profiled.profile, profiled.sample, encoded_profile)
        return self._build_preparation(profiled, space, statistics.moments, encoded_profile)

    def redraw_sample(self, preparation: Preparation) -> Sample:
        """Return the sample of the current rows, as points in the space of `preparation`."""
        return learning.convert_to_points(self._profile(preparation.space.encodings)[1], preparation)

    def count_rows(self, space: Space) -> RowCounts:
        """Return the row counts and the fingerprint of the current rows, for the features of `space`."""
        reader = RowReader(self.db, self.source, self._build_raw_columns(space.encodings))
        return scan_profile(reader, ProfileRequest())[()].counts

    def _build_preparation(
        self, profiled: ProfiledSource, space: Space, moments: Moments, encoded_profile: TableProfile | None
    ) -> tuple[Preparation, Sample]:
        profile = encoded_profile or profiled.profile
        warnings = (*learning.check_skipped_rows(profile, self.spec, self.source.name), *build_space_warnings(space))
        counts = profile.counts.replace(fingerprint=profiled.profile.counts.fingerprint)
        preparation = Preparation(space=space, census=counts, moments=moments, warnings=warnings)
        return preparation, learning.convert_to_points(profiled.sample, preparation)

    def _profile(
        self, encodings: Sequence[Encoding], id_sql: str | None = None, days: Days | None = None
    ) -> tuple[TableProfile, RawSample]:
        return profile_source(
            self.db,
            self.source,
            self._build_raw_columns(encodings),
            Sampler.for_spec(self.spec, encodings, max(self.spec.k)),
            self.spec.seed,
            needs_extremes=self.spec.scaling == "minmax",
            id_sql=id_sql,
            days=self._build_daily_request(encodings, days),
            check_pilot=partial(check_distinct_value_limits, encodings),
        )

    def _build_daily_request(self, encodings: Sequence[Encoding], days: Days | None) -> DailyRequest | None:
        numbers = [encoding for encoding in encodings if isinstance(encoding, Number)][:_MAX_DAILY_FEATURES]
        values = {number.label: number.build_parts(self.source.read(number.feature))[0].sql for number in numbers}
        return DailyRequest(days.index_sql, days.day_count, values) if days else None

    def _profile_encoded_values(self, space: Space) -> TableProfile:
        columns = build_encoded_columns(space, self.spec, self.source.read, self.source.read_weight(self.spec.weight))
        shift = query_shift(self.db, self.source, columns.values, columns.valid)
        request = ProfileRequest(shift=shift, needs_extremes=self.spec.scaling == "minmax")
        return scan_profile(RowReader(self.db, self.source, columns), request)[()]

    def _build_raw_columns(self, encodings: Sequence[Encoding]) -> ProfileColumns:
        weight = self.source.read_weight(self.spec.weight)
        return build_raw_columns(
            encodings, self.spec, self.source.read, weight, arrays_as_bytes=self._hashes_arrays_as_bytes
        )

    @property
    def _hashes_arrays_as_bytes(self) -> bool:
        return self.source.release >= _ARRAYS_AS_BYTES_FROM_RELEASE
