"""The constraints on a mixture's parameters: the covariance type, the variance floors and the categorical variables."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from airflow_kmeans.algorithms.gaussian.categorical import CategoricalVariable, get_numeric_mask
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.record import Floats
from airflow_kmeans.threads import map_blocks

# Values that differ by less than this share of their dimension's spread differ only by rounding error.
_ROUNDING_TOLERANCE = 1e-9
# The minimum standard deviation, relative to a dimension's spread and to the magnitude of its values.
_MIN_RELATIVE_DEVIATION, _MIN_DEVIATION_PER_MAGNITUDE = 1e-5, 1e-12
# Bounds the condition number of a correlation matrix, so that its Cholesky factorisation succeeds.
_MIN_EIGENVALUE_RATIO = 1e-12


@dataclass(frozen=True)
class Constraints:
    """
    The constraints on the parameters of a mixture.

    :param covariance: The spec's covariance type.
    :param floors: The minimum variance of each dimension.
    :param variables: The dimensions that have a categorical likelihood.
    """

    covariance: str
    floors: Floats
    variables: tuple[CategoricalVariable, ...]

    @cached_property
    def numeric_mask(self) -> NDArray[np.bool_]:
        """True for each dimension that has a normal likelihood."""
        return get_numeric_mask(self.variables, len(self.floors))

    def constrain_variances(self, variances: Floats, weights: Floats) -> Floats:
        """
        Return the most likely variances that satisfy the constraints, given the empirical `variances`.

        The entries of categorical dimensions are not part of the likelihood, and stay empirical.
        """
        indexes = np.flatnonzero(self.numeric_mask)
        if not len(indexes):
            return variances
        floors = self.floors[indexes]
        block = (slice(None), indexes) if variances.ndim == 2 else (slice(None), indexes[:, None], indexes)
        numeric = variances[block]
        if self.covariance == "tied":
            numeric = np.average(numeric, axis=0, weights=weights)[None]
        if self.covariance == "spherical":
            numeric = np.maximum(numeric.mean(axis=1, keepdims=True), floors.mean())
        elif variances.ndim == 2:
            numeric = np.maximum(numeric, floors)
        else:
            numeric = _clip_eigenvalues(numeric, floors)
        constrained = variances.copy()
        constrained[block] = numeric
        return constrained


def _clip_eigenvalues(matrices: Floats, floors: Floats) -> Floats:
    """Raise each matrix to at least `diag(floors)` in every direction. A matrix above that is returned unchanged."""
    deviations = np.sqrt(np.maximum(floors, _MIN_EIGENVALUE_RATIO * np.diagonal(matrices, axis1=1, axis2=2)))
    scales = deviations[:, :, None] * deviations[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(matrices / scales)
    deficits = np.maximum(1 - eigenvalues, 0)
    clipped: Floats = matrices + (eigenvectors * deficits[:, None]) @ eigenvectors.swapaxes(1, 2) * scales
    return clipped


def estimate_variance_floors(sample: Sample) -> Floats:
    """
    Return the minimum variance of each dimension: the square of half its resolution.

    At that width, components on adjacent values merge into one mode, so isolating a value gains no likelihood.
    """

    def estimate_floor(dimensions: slice) -> float:
        return _estimate_min_deviation(sample.points[:, dimensions.start].astype(float), sample.weights) ** 2

    floors = np.array(map_blocks(estimate_floor, sample.points.shape[1], block_size=1))
    # A constant dimension adds the same term to every component, so any positive floor is valid.
    constant_floor = np.min(floors, where=floors > 0, initial=1e-6)
    return np.where(floors > 0, floors, np.maximum(constant_floor, (_MIN_DEVIATION_PER_MAGNITUDE * sample.mean) ** 2))


def _estimate_min_deviation(column: Floats, weights: Floats) -> float:
    """Return half the step between adjacent values where most ties occur, or 0 if `column` is constant."""
    values, inverse = np.unique(column, return_inverse=True)
    if len(values) == 1:
        return 0.0
    median = np.median(values)
    spread = np.median(np.abs(values - median))
    gaps = np.diff(values)
    is_step = gaps > _ROUNDING_TOLERANCE * spread
    value_weights = np.bincount(np.append(0, np.cumsum(is_step))[inverse], weights / weights.sum())
    # The minimum of two steps on each side, so that the distance to an isolated value is not taken for a step.
    steps = sliding_window_view(np.pad(gaps[is_step], 2, constant_values=np.inf), 4).min(axis=1)
    order = np.argsort(steps)
    tie_probabilities = np.cumsum(value_weights[order] ** 2)
    resolution = steps[order[np.searchsorted(tie_probabilities, tie_probabilities[-1] * (0.5 - 1e-9))]]
    return float(max(resolution / 2, _MIN_RELATIVE_DEVIATION * spread, _MIN_DEVIATION_PER_MAGNITUDE * abs(median)))
