"""Histograms whose bins are the leading bits of a Float32, so that they are finest near 0 and need no range."""

from dataclasses import dataclass

import numpy as np

from airflow_kmeans.record import Floats

#: The bits of a Float32 that are not in its sign or its exponent.
MANTISSA_BITS = 23

# Distances are binned by their relative offset from a reference, between 2**-6 and 2**6, with 8 bins for each octave.
_DISTANCE_BITS, _MIN_EXPONENT, _OCTAVE_COUNT, _EXPONENT_BIAS = 3, -6, 12, 127
#: The bins of each cluster's histogram of distances.
DISTANCE_BIN_COUNT = 2 * _OCTAVE_COUNT << _DISTANCE_BITS


def build_bin_sql(value: str, mantissa_bits: int) -> str:
    """Return SQL for the bin of `value`: its sign, its exponent and `mantissa_bits` more bits, as an integer."""
    return f"bitShiftRight(reinterpretAsUInt32(toFloat32({value})), {MANTISSA_BITS - mantissa_bits})"


def build_distance_bin_sql(ratio: str) -> str:
    """Return SQL for a bin below `DISTANCE_BIN_COUNT`, from the `ratio` of a distance to its reference."""
    first = (_EXPONENT_BIAS + _MIN_EXPONENT) << _DISTANCE_BITS
    last = first + DISTANCE_BIN_COUNT // 2 - 1
    magnitude = f"least(greatest({build_bin_sql(f'abs({ratio} - 1)', _DISTANCE_BITS)}, {first}), {last})"
    return f"toUInt8(({magnitude} - {first}) * 2 + ({ratio} > 1))"


def interpolate_quantile(weights: Floats, lows: Floats, highs: Floats, level: float) -> float:
    """Return the quantile at `level` of disjoint bins with these `weights` and extreme values, or 0 without any."""
    used = np.flatnonzero(weights > 0)
    if not len(used):
        return 0.0
    used = used[np.argsort(lows[used])]
    cumulative_weights = np.cumsum(weights[used])
    edges = np.column_stack([cumulative_weights - weights[used], cumulative_weights]).ravel()
    return float(np.interp(level * cumulative_weights[-1], edges, np.column_stack([lows[used], highs[used]]).ravel()))


@dataclass(frozen=True)
class DistanceHistogram:
    """The weight and the lowest and highest distance in each bin, each of shape (clusters, `DISTANCE_BIN_COUNT`)."""

    weights: Floats
    lows: Floats
    highs: Floats

    def merge(self, other: "DistanceHistogram") -> "DistanceHistogram":
        """Return the histogram of these rows and those of `other`, which must have the same reference distances."""
        lows = np.minimum(*(np.where(histogram.weights > 0, histogram.lows, np.inf) for histogram in (self, other)))
        highs = np.maximum(*(np.where(histogram.weights > 0, histogram.highs, -np.inf) for histogram in (self, other)))
        return DistanceHistogram(self.weights + other.weights, lows, highs)

    def compute_quantiles(self, level: float) -> Floats:
        """Return each cluster's quantile at `level`."""
        clusters = zip(self.weights, self.lows, self.highs, strict=True)
        return np.array([interpolate_quantile(weights, lows, highs, level) for weights, lows, highs in clusters])
