"""Finds the principal components of the scaled points."""

from dataclasses import replace

import numpy as np

from airflow_kmeans.features.encodings import Category, Code
from airflow_kmeans.features.relation import POINT, PointRelation
from airflow_kmeans.features.space import Space
from airflow_kmeans.model.model import Model
from airflow_kmeans.record import Floats
from airflow_kmeans.report.data import Projection, divide_or_zero
from airflow_kmeans.report.sampling import ScatterSample
from airflow_kmeans.scans.aggregates import AggregateSet
from airflow_kmeans.scans.moments import build_covariance_aggregates

# The sums of a covariance grow with the square of the width.
MAX_EXACT_WIDTH = 32
_COMPONENT_COUNT = 3


def expand_codes(model: Model, spaces: list[Space], sample: ScatterSample) -> ScatterSample:
    """Return `sample` with each code dimension one-hot encoded over the values of its entry in `spaces`."""
    if not model.space.is_code.any():
        return sample
    parts = []
    for (code, span), space in zip(model.space.iterate_spans(), spaces, strict=True):
        part, (category,) = sample.points[:, span], space.encodings
        if isinstance(code, Code) and isinstance(category, Category):
            one_hot = part == np.searchsorted(code.values, category.values)
            part = np.column_stack([one_hot, ~one_hot.any(axis=1)]) * code.feature.weight / 2**0.5
        parts.append(part)
    return replace(sample, points=np.hstack(parts))


def build_projection_aggregates(model: Model, rows: PointRelation, sample: ScatterSample) -> AggregateSet[Projection]:
    """Return aggregates for the components of all `rows` if the points are narrow and numeric, or else of `sample`."""
    if rows.vector.width > MAX_EXACT_WIDTH or model.space.is_code.any():
        mean = np.average(sample.points, axis=0, weights=sample.weights)
        covariance = np.cov(sample.points, rowvar=False, ddof=0, aweights=sample.weights)
        return AggregateSet({}, lambda _: _compute_projection(mean, covariance, exact=sample.is_complete))
    values = rows.vector.scalars or [f"{POINT}[{index + 1}]" for index in range(rows.vector.width)]
    aggregates = build_covariance_aggregates(
        values, np.average(model.scaled_centroids, axis=0, weights=model.weights), rows.weight
    )
    return AggregateSet(
        aggregates.columns, lambda sums: _compute_projection(*aggregates.read(sums), exact=True), aggregates.definitions
    )


def _compute_projection(mean: Floats, covariance: Floats, *, exact: bool) -> Projection:
    if len(mean) <= MAX_EXACT_WIDTH:  # importing SciPy would cost more than it saves
        variances, axes = (result[..., -_COMPONENT_COUNT:] for result in np.linalg.eigh(covariance))
    else:
        from scipy.linalg import eigh

        variances, axes = eigh(covariance, subset_by_index=[len(mean) - _COMPONENT_COUNT, len(mean) - 1])
    axes = axes.T[::-1]
    # An eigenvector's sign is arbitrary. A positive largest loading gives every version the same orientation.
    signs = np.sign(axes[np.arange(len(axes)), np.abs(axes).argmax(axis=1)])
    explained = divide_or_zero(np.maximum(variances[::-1], 0), covariance.trace())
    return Projection(mean=mean, components=axes * signs[:, None], explained=explained, exact=exact)
