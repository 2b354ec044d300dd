"""Chooses the features that get a logarithm, and its scales, from a weighted sample of encoded values."""

from collections.abc import Callable, Sequence

import numpy as np

from airflow_kmeans.features.encodings import Array, Encoding, Number
from airflow_kmeans.features.scalings import Statistics
from airflow_kmeans.features.space import Space
from airflow_kmeans.features.tails import TAIL_ROWS, TAIL_VARIANCE, estimate_log_scale, needs_logarithm
from airflow_kmeans.record import Floats

# Bounds the memory that sorting the elements of an Array takes.
_MAX_VALUES_PER_SCALE = 2**22

#: Returns `(values, weights)`, of shapes (points, dimensions) and (points,). It is called only if the rows are needed.
SampleGetter = Callable[[], tuple[Floats, Floats]]


def remove_logarithms(encodings: Sequence[Encoding]) -> list[Encoding]:
    """Return the encodings that yield the values in the source's units."""
    return [
        encoding.replace(feature=encoding.feature.model_copy(update={"log": False}))
        if encoding.feature.log
        else encoding
        for encoding in encodings
    ]


def fit_log_scales(encodings: Sequence[Encoding], previous: Space | None, get_sample: SampleGetter) -> list[Encoding]:
    """
    Return the encodings with `log_scales` for each feature that has a logarithm.

    :param previous: The space of the model that the run continues. Dimensions that varied there keep their scale.
    :param get_sample: Samples the values of `remove_logarithms(encodings)`.
    """
    inherited: dict[str, float] = {}
    if previous:
        dimensions = zip(previous.dimensions, previous.log_scales.tolist(), previous.factor, strict=True)
        inherited = {name: scale for name, scale, factor in dimensions if factor}

    def fit_encoding(encoding: Encoding, span: slice) -> Encoding:
        scales = [inherited.get(name) for name in encoding.dimensions]
        if None in scales:
            values, weights = get_sample()
            estimates = _estimate_scales(encoding, values[:, span], weights)
            scales = [scale or estimate for scale, estimate in zip(scales, estimates, strict=True)]
        return encoding.replace(log_scales=tuple(scales))

    spans = Space.from_encodings(encodings).iterate_spans()
    return [fit_encoding(encoding, span) if encoding.feature.log else encoding for encoding, span in spans]


def add_automatic_logs(
    space: Space, candidates: Sequence[Number], statistics: Statistics, get_sample: SampleGetter
) -> list[Encoding]:
    """
    Return the encodings of `space`, with a logarithm and its scale for each of `candidates` that has a long tail.

    :param statistics: Those of all rows. The extremes rule out most long tails without a sample.
    :param get_sample: Samples the encoded values of `space`.
    """
    mean, variance = statistics.moments.mean, statistics.moments.variance
    max_deviation = np.maximum(statistics.maximum - mean, mean - statistics.minimum)
    has_extremes = max_deviation > np.sqrt(variance * TAIL_VARIANCE / TAIL_ROWS)

    def choose_encoding(encoding: Number, index: int) -> Encoding:
        values, weights = get_sample()
        is_finite = np.isfinite(values[:, index])
        values, weights = values[is_finite, index].astype(float), weights[is_finite]
        if not needs_logarithm(values, weights):
            return encoding
        return encoding.with_automatic_log().replace(log_scales=(estimate_log_scale(values, weights),))

    return [
        choose_encoding(encoding, span.start)
        if isinstance(encoding, Number) and encoding in candidates and has_extremes[span.start]
        else encoding
        for encoding, span in space.iterate_spans()
    ]


def _estimate_scales(encoding: Encoding, values: Floats, weights: Floats) -> list[float]:
    """Return a scale for each dimension. The elements of an Array share a unit, and therefore a scale."""
    if isinstance(encoding, Array):
        rows = slice(None, None, 1 + values.size // _MAX_VALUES_PER_SCALE)
        return [estimate_log_scale(values[rows].ravel(), weights[rows].repeat(encoding.length))] * encoding.length
    return [estimate_log_scale(column, weights) for column in values.T]
