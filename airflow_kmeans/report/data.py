"""The statistics that a report measures. They are stored as JSON, so that a page is rendered without the source."""

from datetime import datetime

import numpy as np

from airflow_kmeans.features.encodings import Encoding
from airflow_kmeans.model.drift import Move
from airflow_kmeans.record import Floats, Record, StoredFloats


class Averages(Record):
    """A column's means and medians in source units: one for each cluster, followed by one for all rows."""

    means: StoredFloats
    medians: StoredFloats


class Spread(Record):
    """
    The weighted mean and population deviation of each dimension, with a row for each cluster.

    The values are prepared but not scaled.

    :param weights: The weight of the rows that have a value there.
    :param averages: By dimension, for numbers and times. Format 1 has none.
    """

    encodings: tuple[Encoding, ...]
    weights: StoredFloats
    means: StoredFloats
    deviations: StoredFloats
    averages: dict[str, Averages] = {}

    def compute_overall_moments(self) -> tuple[Floats, Floats]:
        """Return the mean and the standard deviation of each dimension over all clusters."""
        shares = divide_or_zero(self.weights, self.weights.sum(axis=0))
        mean = (shares * self.means).sum(axis=0)
        return mean, np.sqrt((shares * (self.deviations**2 + (self.means - mean) ** 2)).sum(axis=0))


class Projection(Record):
    """
    The first principal components of the scaled points.

    :param components: One row of loadings for each.
    :param explained: The share of the variance along each.
    :param exact: True if they come from the covariance of all rows rather than of a sample.
    """

    mean: StoredFloats
    components: StoredFloats
    explained: StoredFloats
    exact: bool

    def project_points(self, points: Floats) -> Floats:
        """Return the coordinates of the scaled `points` along the components."""
        return (points - self.mean) @ self.components.T


class ScatterPoints(Record):
    """The rows that scatter plots show: each one's cluster by index, its components, and its longitude and latitude."""

    clusters: list[int]
    components: StoredFloats
    places: StoredFloats | None


class TypicalRows(Record):
    """For each cluster, the rows nearest to its centroid, as text under `columns`."""

    columns: list[str]
    rows: list[list[list[str]]]


class Moves(Record):
    """The id counts by cluster in the previously published version, `since_version`, and in this one."""

    since_version: int
    counts: tuple[Move, ...]


class ReportData(Record):
    """
    The statistics of one version's rows.

    :param changed: The rows that were measured are not those that the model was fitted to.
    :param typical: None unless the spec has `Profile(show_rows=True)`.
    :param extras: The columns of the spec's profile.
    :param off_the_map: The rows that lie outside the map's bounds, or have no coordinates.
    :param sample_size: The number of rows that were measured, unless all were. `sizes` are then the model's.
    :param has_sampled_medians: Some medians are from a sample of the measured rows.
    """

    measured_at: datetime
    changed: bool
    sizes: list[int]
    features: Spread
    extras: Spread | None
    projection: Projection
    dots: ScatterPoints
    typical: TypicalRows | None
    off_the_map: int | None = None
    moves: Moves | None = None
    sample_size: int | None = None
    has_sampled_medians: bool = False


def divide_or_zero(numerator: Floats, denominator: Floats) -> Floats:
    """Return the elementwise quotient, with 0 where `denominator` is 0."""
    quotient: Floats = np.divide(
        numerator, denominator, out=np.zeros(np.broadcast(numerator, denominator).shape), where=denominator != 0
    )
    return quotient
