"""Sets a space's fill values, limits and scaling from statistics of the rows."""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings import Array, Category, Code, Coordinates, Encoding, Map, Tags
from airflow_kmeans.features.encodings.coordinates import has_only_geo_point, project_to_surface
from airflow_kmeans.features.scalings import SCALINGS, Quantiles, Statistics
from airflow_kmeans.features.space import Space
from airflow_kmeans.record import Floats
from airflow_kmeans.spec import KMeansSpec


def is_scaled(encoding: Encoding, spec: KMeansSpec) -> bool:
    """Return True if the feature is scaled. By default an Array is not, and under the cosine distance nothing is."""
    if has_only_geo_point(spec):
        return False
    if spec.scaling:
        return encoding.measured and spec.scaling != "none"
    return encoding.measured and not isinstance(encoding, Array) and spec.distance != "cosine"


def find_scaled_dimensions(space: Space, spec: KMeansSpec) -> NDArray[np.bool_]:
    """Return whether each dimension of `space` is scaled."""
    return space.map_dimensions(lambda encoding: is_scaled(encoding, spec))


def with_fill_and_limits(space: Space, spec: KMeansSpec, quantiles: Quantiles) -> Space:
    """Return `space` with the fill values and limits of `spec`. Raise a `KMeansError` if a column has no median."""
    measured = space.map_dimensions(lambda encoding: encoding.measured)
    if spec.outliers.action != "keep":
        low, high = quantiles([spec.outliers.quantile, 1 - spec.outliers.quantile])
        width = _pool_coordinate_spreads(space, high - low)
        margin = np.where(measured & (width > 0), spec.outliers.margin * width, np.inf)
        low, high = np.nan_to_num([low, high])
        space = space.replace(outliers=spec.outliers.action, low=low - margin, high=high + margin)
    if spec.missing == "fill":
        fill = np.where(measured, quantiles([0.5])[0], 0)
        for encoding, span in space.iterate_spans():
            if isinstance(encoding, Category):
                fill[span.stop - 1] = 1
            elif isinstance(encoding, Code):
                fill[span] = len(encoding.values)
            elif isinstance(encoding, Coordinates):
                fill[span] = project_to_surface(fill[span])
        if np.isnan(fill).any():
            raise KMeansError(
                f"No row has a value of {space.dimensions[np.isnan(fill).argmax()]!r}, or too few do to find a median "
                "to fill in. Remove that feature, or fill it yourself with Feature(expression=...)."
            )
        space = space.replace(fill=fill)
    return space


def with_scaling(space: Space, spec: KMeansSpec, statistics: Statistics, quantiles: Quantiles) -> Space:
    """
    Return `space` with its scaling and feature weights. A constant dimension that is scaled gets a factor of 0.

    :raises KMeansError: If a variance overflows.
    """
    moments = statistics.moments
    scaled = find_scaled_dimensions(space, spec)
    if not np.isfinite(moments.variance).all():
        too_large = space.dimensions[np.isfinite(moments.variance).argmin()]
        raise KMeansError(f"The values of {too_large!r} are too large to square. Divide them, or take their log.")
    weights = np.where(space.is_code, 1.0, space.map_dimensions(lambda encoding: encoding.feature.weight))
    if not scaled.any():
        return space if has_only_geo_point(spec) else space.replace(factor=weights)
    center, spread = SCALINGS[spec.scaling or "standard"](statistics, quantiles)
    varies = moments.variance > 0
    center = np.where(varies, center, moments.mean)
    spread = _pool_coordinate_spreads(space, np.where(varies, spread, 0))
    factor = np.divide(1, spread, out=np.zeros(len(spread)), where=spread > 0)
    return space.replace(centre=np.where(scaled, center, 0), factor=np.where(scaled, factor, 1) * weights)


def _pool_coordinate_spreads(space: Space, spreads: Floats) -> Floats:
    """Return `spreads` with one value for all axes of a position, so that no direction is stretched."""
    pooled = spreads.astype(float)
    for encoding, span in space.iterate_spans():
        if isinstance(encoding, Coordinates):
            pooled[span] = np.linalg.norm(spreads[span])
    return pooled


def build_space_warnings(space: Space) -> Iterator[str]:
    """Yield warnings about automatic logarithms, keys that are left out, numbers held as text, and constants."""
    if logs := space.automatic_logs:
        yield (
            f"Clustered by logarithm, for a long tail: {', '.join(map(repr, logs))}. "
            "Set log in a Feature, or set scaling, to choose for yourself."
        )
    for encoding in space.encodings:
        if isinstance(encoding, Map) and encoding.all_keys > len(encoding.values):
            yield (
                f"Only the {len(encoding.values)} commonest of the {encoding.all_keys:,} keys of {encoding.label!r} "
                "are used. Raise max_categories in a Feature to use more."
            )
        elif isinstance(encoding, Category | Code) and not isinstance(encoding, Tags) and not encoding.feature.category:
            numbers = sum(bool(re.fullmatch(r"\s*[-+]?[\d.,]*\d\s*", value)) for value in encoding.values)
            if numbers > len(encoding.values) / 2:
                yield (
                    f"{encoding.label!r} holds numbers as text, which are treated as categories. Convert it with "
                    "Feature(expression='toFloat64OrNull(...)') if they are amounts, or set category=True if they "
                    "are codes."
                )
    if constant := [name for name, factor in zip(space.dimensions, space.factor, strict=True) if not factor]:
        yield f"Every row has the same {', '.join(map(repr, constant[:10]))}, which therefore adds nothing."
