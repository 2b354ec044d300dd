"""The scalings. Each gives a centre and a spread for every dimension."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from airflow_kmeans.record import Floats, Record, StoredFloats

_STABLE_BITS = 41


class Moments(Record):
    """The weighted mean and population variance of each dimension before scaling."""

    mean: StoredFloats
    variance: StoredFloats


class Statistics(Protocol):
    """What a scaling may know of each dimension."""

    moments: Moments
    minimum: Floats
    maximum: Floats


Quantiles = Callable[[list[float]], Floats]
Scaling = Callable[[Statistics, Quantiles], tuple[Floats, Floats]]


def fit_standard_scaling(statistics: Statistics, _: Quantiles) -> tuple[Floats, Floats]:
    """Return the mean and the standard deviation, rounded so that the result is independent of row order."""
    mean, deviation = statistics.moments.mean, np.sqrt(statistics.moments.variance)
    resolution = np.ldexp(1.0, np.frexp(deviation)[1] - _STABLE_BITS)
    return np.round(mean / resolution) * resolution, np.round(deviation / resolution) * resolution


def fit_minmax_scaling(statistics: Statistics, _: Quantiles) -> tuple[Floats, Floats]:
    """Return the minimum and the range."""
    return statistics.minimum, statistics.maximum - statistics.minimum


def fit_robust_scaling(statistics: Statistics, quantiles: Quantiles) -> tuple[Floats, Floats]:
    """Return the median and the interquartile range, or the deviation where most rows share one value."""
    low, median, high = quantiles([0.25, 0.5, 0.75])
    return median, np.where(high > low, high - low, fit_standard_scaling(statistics, quantiles)[1])


SCALINGS: dict[str, Scaling] = {
    "standard": fit_standard_scaling,
    "minmax": fit_minmax_scaling,
    "robust": fit_robust_scaling,
}
