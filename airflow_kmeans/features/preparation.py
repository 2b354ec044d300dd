"""Learns a model's space from a profile and its sample, and converts that sample to points."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from pydantic import Field

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.defaults import find_logarithm_candidates, inherit_encodings
from airflow_kmeans.features.encodings import Encoding, Map
from airflow_kmeans.features.fitting import with_fill_and_limits, with_scaling
from airflow_kmeans.features.logarithms import add_automatic_logs, fit_log_scales
from airflow_kmeans.features.profile import RowCounts, TableProfile, WeightedMoments
from airflow_kmeans.features.raw_rows import RawRows
from airflow_kmeans.features.sample import Sample, build_sample, compute_quantiles
from airflow_kmeans.features.sampling import RawSample
from airflow_kmeans.features.scalings import Moments, Quantiles
from airflow_kmeans.features.space import Space
from airflow_kmeans.features.vocabulary import count_values, fit_vocabulary, has_vocabulary
from airflow_kmeans.record import Floats, Record
from airflow_kmeans.spec import MAX_CENTROID_NUMBERS, MAX_DIMENSIONS, KMeansSpec
from airflow_kmeans.threads import map_blocks

# A larger sample is rounded to Float32, unless that would blur its clusters.
_MAX_FLOAT64_VALUES = 8 * 2**20
_VALUES_PER_BLOCK = 2**20
_MAX_LISTED_CAUSES = 10


class Preparation(Record):
    """
    A run's space, and the statistics of its rows.

    :param moments: Of each dimension before scaling.
    """

    space: Space
    row_counts: RowCounts = Field(alias="census")  # its key in stored plans
    moments: Moments
    warnings: tuple[str, ...]

    @property
    def mean(self) -> Floats:
        """The weighted mean of all rows, in scaled units."""
        return (self.moments.mean - self.space.centre) * self.space.factor


@dataclass
class DimensionStatistics:
    """The moments and the extremes of each dimension before scaling."""

    moments: Moments
    minimum: Floats
    maximum: Floats


def check_dimension_count(encodings: Sequence[Encoding], spec: KMeansSpec) -> None:
    """Raise a `KMeansError` if `encodings` have too many dimensions, alone or for the largest K of `spec`."""
    width = sum(encoding.width for encoding in encodings)
    if width > MAX_DIMENSIONS:
        raise KMeansError(f"The features have {width:,} dimensions, and the limit is {MAX_DIMENSIONS:,}. Use fewer.")
    if width * max(spec.k) > MAX_CENTROID_NUMBERS:
        raise KMeansError(
            f"K={max(spec.k)} times {width:,} dimensions is over the limit of {MAX_CENTROID_NUMBERS:,} numbers. "
            f"Use a K of {MAX_CENTROID_NUMBERS // width} or less."
        )


def check_skipped_rows(profile: TableProfile, spec: KMeansSpec, source_name: str) -> list[str]:
    """
    Return a warning that explains the unusable rows of `profile`, if there are any.

    :raises KMeansError: For arrays of different lengths, negative weights, or more unusable rows than usable ones.
    """
    counts = profile.counts
    skipped_count = counts.all_rows - counts.rows
    if not skipped_count:
        return []
    for label, (shortest, longest) in profile.array_lengths.items():
        if shortest != longest:
            raise KMeansError(
                f"The array {label!r} has {shortest} numbers in some rows and {longest} in others. "
                "Keep one length with where."
            )
    if profile.negative_weight_count:
        raise KMeansError(
            f"The weight {spec.weight!r} is negative in {profile.negative_weight_count:,} rows. "
            "Use weights of 0 or more."
        )
    causes = profile.skip_causes.most_common(_MAX_LISTED_CAUSES)
    reasons = "; ".join(f"{count:,} {cause}" for cause, count in causes) or "their values are too large to add up"
    if counts.rows and skipped_count - counts.weightless <= counts.rows:
        return [f"{skipped_count:,} of {counts.all_rows:,} rows were skipped: {reasons}."]
    remedies = ["Remove that feature"]
    if spec.missing != "fill":
        remedies.append("set missing to 'fill'")
    if spec.outliers.action == "drop":
        remedies.append("set outliers to 'clip'")
    raise KMeansError(
        f"{skipped_count:,} of the {counts.all_rows:,} rows of {source_name} would be skipped: {reasons}. "
        f"{', '.join(remedies)}, or filter those rows out with where."
    )


def continue_encodings(
    encodings: Sequence[Encoding], spec: KMeansSpec, previous: Space | None
) -> tuple[list[Encoding], Space | None]:
    """Return `encodings` with the choices of `previous` and that space, or both unchanged and None if it differs."""
    inherited = previous and inherit_encodings(encodings, spec, previous.encodings)
    return (inherited, previous) if inherited else (list(encodings), None)


def fit_unscaled_space(
    encodings: Sequence[Encoding],
    spec: KMeansSpec,
    profile: TableProfile,
    sample: RawSample,
    previous: Space | None,
    source_name: str,
) -> Space:
    """
    Choose the vocabularies, logarithms, fill values and limits on `sample`.

    :param previous: The space that the run continues, whose logarithms it keeps.
    :return: The space without its scaling.
    :raises KMeansError: If a category looks like an id, or there are too many dimensions.
    """
    rows = sample.rows
    encodings = [
        fit_vocabulary(encoding, count_values(rows.texts[encoding.label], sample.weights, rows.counts), source_name)
        if has_vocabulary(encoding)
        else encoding
        for encoding in encodings
    ]
    check_dimension_count(encodings, spec)

    @cache
    def get_values() -> tuple[Floats, Floats]:
        return _join_features(encodings, rows), sample.weights

    with_logs = fit_log_scales(encodings, previous, get_values)
    if not previous and (candidates := find_logarithm_candidates(with_logs, spec)):
        space = Space.from_encodings(with_logs)
        with_logs = add_automatic_logs(space, candidates, _summarize_dimensions(space, profile, sample), get_values)
    space = Space.from_encodings(with_logs)
    return with_fill_and_limits(space, spec, _build_quantile_function(space, sample, profile.counts))


def needs_encoded_profile(space: Space) -> bool:
    """Return True if the usable rows or the moments that scale `space` cannot be derived from the raw profile."""
    has_map = any(isinstance(encoding, Map) for encoding in space.encodings)
    return space.fill is not None or space.outliers != "keep" or has_map


def compute_statistics(
    space: Space, profile: TableProfile, sample: RawSample, encoded_profile: TableProfile | None
) -> DimensionStatistics:
    """Return the statistics of the dimensions of `space` before scaling. The arguments are as for `fit_scaling`."""
    if not encoded_profile:
        return _summarize_dimensions(space, profile, sample)
    moments = Moments(mean=encoded_profile.moments.mean, variance=encoded_profile.moments.variance)
    extremes = encoded_profile.extremes
    return DimensionStatistics(moments, *(np.full((2, 1), np.nan) if extremes is None else extremes))


def fit_scaling(
    space: Space, spec: KMeansSpec, profile: TableProfile, sample: RawSample, encoded_profile: TableProfile | None
) -> tuple[Space, Moments]:
    """
    Return `space` with its scaling, and the moments of its dimensions before that.

    :param profile: Of the raw columns.
    :param encoded_profile: Of the values of `space`, if `needs_encoded_profile`.
    """
    statistics = compute_statistics(space, profile, sample, encoded_profile)
    scaled = with_scaling(space, spec, statistics, _build_quantile_function(space, sample, profile.counts))
    return scaled.replace(unit_length=spec.distance == "cosine"), statistics.moments


def convert_to_points(sample: RawSample, preparation: Preparation) -> Sample:
    """Return the points of the rows of `sample` that are usable under `preparation`."""
    space, rows = preparation.space, sample.rows
    width = len(space.dimensions)
    is_unchanged = space.is_identity and not rows.texts
    if is_unchanged and rows.values.dtype == np.float32 and len(rows) * width > _MAX_FLOAT64_VALUES:
        if np.ptp(rows.weights) == 0:  # the points are then distinct already, and a copy would take a second
            return Sample(rows.values, sample.weights, rows.counts, sample.is_complete)
        return build_sample(rows.values, sample.weights, rows.counts, is_complete=sample.is_complete)

    is_rounded = len(rows) * width > _MAX_FLOAT64_VALUES and _tolerates_float32(preparation)
    points = np.empty((len(rows), width), np.float32 if is_rounded else float)

    def convert_block(block: slice) -> np.ndarray:
        points[block] = convert_rows(space, rows.take(np.arange(block.start, block.stop)))
        return find_usable_points(space, points[block])

    usable = np.concatenate(map_blocks(convert_block, len(rows), max(1, _VALUES_PER_BLOCK // width)))
    if not usable.all():
        points = points[usable]
    is_complete = sample.is_complete and not is_rounded
    return build_sample(points, sample.weights[usable], rows.counts[usable], is_complete=is_complete)


def convert_rows(space: Space, rows: RawRows) -> Floats:
    """Return the point of each of `rows` in `space`, including those that `find_usable_points` rejects."""
    return space.scale_values(space.encode_values(_join_features(space.encodings, rows)))


def find_usable_points(space: Space, points: Floats) -> np.ndarray:
    """Return whether each of `points` is finite, and has a direction if `space` needs one."""
    has_direction = points.any(axis=1) if space.unit_length else True
    return np.asarray(np.isfinite(points).all(axis=1) & has_direction)


def _tolerates_float32(preparation: Preparation) -> bool:
    variance, mean = float(preparation.moments.variance @ preparation.space.factor**2), preparation.mean
    return preparation.space.unit_length or bool(1e-50 < variance < 1e50 and mean @ mean < 1e6 * variance)


def _split_features(encodings: Sequence[Encoding], rows: RawRows) -> Iterator[tuple[Floats, slice | None]]:
    """Yield each feature's values in the source's units, and its span in `rows.values` if it is among those."""
    start = 0
    for encoding in encodings:
        if has_vocabulary(encoding):
            yield encoding.encode_texts(rows.texts[encoding.label]), None
        else:
            span = slice(start, start + encoding.width)
            yield rows.values[:, span], span
            start = span.stop


def _join_features(encodings: Sequence[Encoding], rows: RawRows) -> Floats:
    if not rows.texts:
        return rows.values  # a Float64 copy of a wide Float32 sample would double the worker's memory
    return np.hstack([values for values, _ in _split_features(encodings, rows)], dtype=float)


def _encode_in_blocks(space: Space, values: Floats) -> Floats:
    """Return `space.encode_values(values)` without temporary arrays of that size."""
    encoded = np.empty(values.shape)
    block_size = max(1, _VALUES_PER_BLOCK // values.shape[1])
    for start in range(0, len(values), block_size):
        encoded[start : start + block_size] = space.encode_values(values[start : start + block_size])
    return encoded


def _summarize_dimensions(space: Space, profile: TableProfile, sample: RawSample) -> DimensionStatistics:
    """Return the profile's exact statistics, and the sample's for logarithms and features with a vocabulary."""
    parts = []
    features = zip(space.split_by_feature(), _split_features(space.encodings, sample.rows), strict=True)
    for feature, (values, span) in features:
        if span is not None and profile.extremes is not None:
            extremes = profile.extremes[:, span]
        else:
            is_finite = np.isfinite(values)
            minimum = values.min(axis=0, where=is_finite, initial=np.inf)
            extremes = np.array([minimum, values.max(axis=0, where=is_finite, initial=-np.inf)], float)
        if span is None or feature.encodings[0].feature.log:
            moments = WeightedMoments.from_values(_encode_in_blocks(feature, values), sample.weights)
            parts.append([moments.mean, moments.variance, *feature.encode_values(extremes)])
        else:
            parts.append([profile.moments.mean[span], profile.moments.variance[span], *extremes])
    mean, variance, minimum, maximum = np.hstack(parts)
    return DimensionStatistics(Moments(mean=mean, variance=variance), minimum, maximum)


def _build_quantile_function(space: Space, sample: RawSample, counts: RowCounts) -> Quantiles:
    def compute_column_quantiles(levels: list[float]) -> Floats:
        values = _encode_in_blocks(space, _join_features(space.encodings, sample.rows))
        is_kept = np.isfinite(values).all(axis=1) if space.outliers == "drop" else slice(None)
        weights = sample.weights[is_kept]
        return np.column_stack(
            [compute_quantiles(column[is_kept], weights, levels, counts.unit_weight) for column in values.T]
        )

    return compute_column_quantiles
