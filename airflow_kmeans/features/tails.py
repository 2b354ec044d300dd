"""The logarithm, its scale, and the rule that applies it to a long tail. None depends on the unit of the values."""

import numpy as np

from airflow_kmeans.record import Floats

#: A tail is long if the furthest `TAIL_ROWS` of the rows hold `TAIL_VARIANCE` of the variance or more.
#: They hold 8% in a normal distribution, 22% in an exponential one, and 49% in the standard log-normal.
TAIL_ROWS, TAIL_VARIANCE = 0.01, 0.4
_MAX_VARIANCE_AFTER_LOG = 0.3
# A far group of more rows than this cannot look like a long tail. Without it, a true tail is still there: the furthest
# 5% of the rest hold 36% of an exponential distribution's variance, and 42% or more of a long-tailed log-normal's.
_FAR_GROUP_ROWS, _SHOULDER_ROWS, _SHOULDER_VARIANCE = 0.03, 0.05, 0.4
# The quantile of the magnitudes that is the scale, if all values have one sign and if both signs are equally frequent.
_ONE_SIGN_QUANTILE, _BOTH_SIGNS_QUANTILE = 0.05, 0.8
# A magnitude below this fraction of the 99% quantile is the rounding error of a sum that cancels, and counts as 0.
_ZERO_TOLERANCE = 1e-12


def needs_logarithm(values: Floats, weights: Floats) -> bool:
    """Return True if the weighted `values` have a long tail that a logarithm removes, and not just a few outliers."""
    if not weights.any() or _compute_tail_variance_share(values, weights, TAIL_ROWS) < TAIL_VARIANCE:
        return False
    inner_weights = weights - _compute_tail_weights(values, weights, _FAR_GROUP_ROWS)
    return (
        _compute_tail_variance_share(values, inner_weights, _SHOULDER_ROWS) >= _SHOULDER_VARIANCE
        and _compute_tail_variance_share(signed_log(values, estimate_log_scale(values, weights)), weights, TAIL_ROWS)
        < _MAX_VARIANCE_AFTER_LOG
    )


def estimate_log_scale(values: Floats, weights: Floats) -> float:
    """
    Return the `scale` for `signed_log`: a weighted quantile of the non-zero finite magnitudes, or 1 if there are none.

    The transform is about linear below the scale. For values of one sign the quantile is low, so most values get a true
    logarithm, while zeros and a few refunds stay adjacent to them. It rises with the share of the rarer sign, because a
    small scale would split a single mode around 0 into two.
    """
    usable = np.isfinite(values) & (values != 0) & (weights > 0)
    if not usable.any():
        return 1.0
    values, weights = values[usable].astype(float), weights[usable]
    magnitudes = np.abs(values)
    weights = weights * (magnitudes > _ZERO_TOLERANCE * _get_quantile(magnitudes, weights, 0.99))
    negative_share = np.average(values < 0, weights=weights)
    level = np.interp(negative_share, [0, 0.5, 1], [_ONE_SIGN_QUANTILE, _BOTH_SIGNS_QUANTILE, _ONE_SIGN_QUANTILE])
    return _get_quantile(magnitudes, weights, float(level))


def signed_log(values: Floats, scale: Floats | float) -> Floats:
    """Return sign(x) * log(1 + |x| / scale)."""
    logs: Floats = np.sign(values) * np.log1p(np.abs(values) / scale)
    return logs


def _get_quantile(values: Floats, weights: Floats, level: float) -> float:
    """Return the smallest value whose cumulative weight reaches `level`, with a tolerance for rounding in the sum."""
    order = np.argsort(values)
    cumulative_weights = np.cumsum(weights[order])
    return float(values[order[np.searchsorted(cumulative_weights, (level - 1e-9) * cumulative_weights[-1])]])


def _compute_squared_deviations(values: Floats, weights: Floats) -> Floats:
    squares: Floats = (values - np.average(values, weights=weights)) ** 2
    return squares


def _compute_tail_weights(values: Floats, weights: Floats, share: float) -> Floats:
    """Return the part of each weight that belongs to the `share` of the rows furthest from the mean."""
    order = np.argsort(-_compute_squared_deviations(values, weights))
    tail_weights = np.zeros(len(values))
    tail_weights[order] = np.diff(np.minimum(np.cumsum(weights[order]), share * weights.sum()), prepend=0)
    return np.minimum(tail_weights, weights)


def _compute_tail_variance_share(values: Floats, weights: Floats, share: float) -> float:
    """Return the largest fraction of the variance that a `share` of the rows contributes."""
    squares = _compute_squared_deviations(values, weights)
    return float(_compute_tail_weights(values, weights, share) @ squares / (weights @ squares or 1))
