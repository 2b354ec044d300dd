"""How each cluster differs from all rows, column by column, in the source's units."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from airflow_kmeans.features.encodings import OTHER, Category, Code, Coordinates, Cycle, Encoding, Time
from airflow_kmeans.features.space import Space
from airflow_kmeans.model.model import Model
from airflow_kmeans.record import Floats
from airflow_kmeans.report import wording
from airflow_kmeans.report.averages import has_scalar_columns, is_embedding
from airflow_kmeans.report.data import Spread, divide_or_zero

#: The cluster index that denotes all rows.
ALL_ROWS = -1
_MAX_SHARES = 3
# A time whose standard deviation exceeds this is formatted as a date.
_DATE_ONLY_SECONDS = 3 * 86400


@dataclass(frozen=True)
class Trait:
    """
    The summary of one column in one cluster.

    :param score: The cluster's offset from the mean of all rows, in their standard deviations.
    :param phrase: The description of a notable offset.
    :param cluster_averages: The formatted mean and, if known, median. `overall_averages` has those of all rows.
    :param bar: The cluster's low end, mean and high end, and the mean of all rows, from 0 to 1 on the column's axis.
    :param shares: For a category, some values with their share in the cluster and in all rows.
    :param mode: For a category of k-prototypes, the value that the cluster's prototype has.
    """

    label: str
    score: float = 0
    phrase: wording.Phrase | None = None
    cluster_averages: tuple[str, ...] = ()
    overall_averages: tuple[str, ...] = ()
    bar: tuple[float, ...] = ()
    log: bool = False
    shares: list[tuple[str, float, float]] = field(default_factory=list)
    mode: str | None = None


@dataclass(frozen=True)
class Column:
    """A category, a cycle, a position, or one dimension of any other feature."""

    encoding: Encoding
    label: str
    span: slice


@dataclass(frozen=True)
class Contrast:
    """One dimension, or both of a cycle, with each cluster's score."""

    traits: "Traits"
    dimension: int
    scores: Floats

    @property
    def label(self) -> str:
        """The dimension's display name."""
        return self.traits.get_label(self.dimension)

    @property
    def log(self) -> bool:
        """True if the dimension was clustered by its logarithm."""
        return bool(self.traits.logs[self.dimension])

    @property
    def is_median(self) -> bool:
        """True if the values are medians, as for a logarithmic column, whose mean is dominated by its tail."""
        return self.log and bool(np.isfinite(self.traits.medians[ALL_ROWS, self.dimension]))

    def get_value(self, cluster: int) -> float:
        """Return the mean or the median of `cluster`."""
        return float((self.traits.medians if self.is_median else self.traits.means)[cluster, self.dimension])

    def get_score(self, cluster: int) -> float:
        """Return the score of `cluster`, or 0 if its displayed value lies on the other side of that of all rows."""
        score = float(self.scores[cluster])
        is_cyclic = isinstance(self.traits.get_encoding(self.dimension), Cycle)
        return score if is_cyclic or score * (self.get_value(cluster) - self.get_value(ALL_ROWS)) > 0 else 0

    def get_sort_key(self, cluster: int) -> float:
        """Return the value by which `cluster` is sorted, or NaN if it has none. On a cycle it is the phase."""
        encoding = self.traits.get_encoding(self.dimension)
        if not isinstance(encoding, Cycle):
            return self.get_value(cluster)
        cos, sin = self.traits.means[cluster, self.dimension : self.dimension + 2]
        return (
            math.nan
            if self.format_value(cluster) == encoding.describe(np.zeros(2))
            else math.atan2(sin, cos) % math.tau
        )

    def format_value(self, cluster: int, gap: float = 0) -> str:
        """Return the value of `cluster` as text, with enough digits to show a difference of `gap`."""
        return self.traits.format_value(cluster, self.dimension, self.get_value(cluster), gap)


class Traits:
    """
    The traits of some columns in every cluster.

    `means` and `medians` are in the source's units, with a row for each cluster and a last one for `ALL_ROWS`.
    """

    def __init__(self, spread: Spread, overall_deviation: Floats | None = None) -> None:
        self.spread = spread
        self.space = Space.from_encodings(spread.encodings)
        self.mean, deviation = spread.compute_overall_moments()
        deviation = deviation if overall_deviation is None else overall_deviation
        self._deviation = deviation
        varies = deviation > 1e-12 * np.abs(self.mean)
        self.scores = (
            divide_or_zero(spread.means - self.mean, deviation * varies) * (spread.weights > 0) * ~self.space.is_code
        )
        self.names = [f"{name}(empty)" if name.endswith(" = ") else name for name in self.space.dimensions]
        self.logs = self.space.map_dimensions(lambda encoding: bool(encoding.feature.log))
        self.means = self.space.to_source_units(np.vstack([spread.means, self.mean]))
        self.medians = np.full_like(self.means, np.nan)
        for index, name in enumerate(self.names):
            if averages := spread.averages.get(name):
                self.means[:, index], self.medians[:, index] = averages.means, averages.medians
        self.means[:ALL_ROWS][spread.weights == 0] = self.medians[:ALL_ROWS][spread.weights == 0] = np.nan
        # Clusters that lie close together, as on a map, need more digits to be distinguishable.
        within = np.median(spread.deviations, axis=0)
        self._resolutions = np.where(varies & ~self.logs & (within > 1e-3 * deviation), within, np.inf)
        self._noise = 1e-12 * np.abs(np.nan_to_num(self.means)).max(axis=0)
        self.columns: list[Column] = []
        for encoding, span in self.space.iterate_spans():
            if has_scalar_columns(encoding):
                names = enumerate(encoding.dimensions, span.start)
                self.columns += [Column(encoding, name, slice(index, index + 1)) for index, name in names]
            else:
                self.columns.append(Column(encoding, encoding.label, span))
        #: Each cluster's position in units comparable across columns. Scores would overweight a rare category value.
        self.positions = np.where(
            self.space.map_dimensions(lambda encoding: encoding.measured), self.scores, 2 * spread.means
        )
        self._column_by_dimension = [
            column for column in self.columns for _ in range(column.span.start, column.span.stop)
        ]

    @classmethod
    def from_centroids(cls, model: Model) -> "Traits":
        """Return the traits of `model` without report data. Within-cluster variance is split evenly by dimension."""
        space, shape = model.space, model.scaled_centroids.shape
        means = space.centre + divide_or_zero(model.scaled_centroids, space.factor)
        weights = np.broadcast_to(model.weights[:, None], shape)
        spread = Spread(encodings=space.encodings, weights=weights, means=means, deviations=np.zeros(shape))
        within = divide_or_zero(np.sqrt(np.average(model.radii**2, weights=model.weights) / shape[1]), space.factor)
        return cls(spread, np.hypot(spread.compute_overall_moments()[1], within))

    def build_cluster_traits(
        self, cluster: int, max_count: int, *, include_embeddings: bool = True, modes: Mapping[str, str] = {}
    ) -> list[Trait]:
        """
        Return the traits of `cluster` in all columns, or in the `max_count // 2` most notable of more columns.

        :param modes: The values of the cluster's prototype, by column.
        """
        selected = self.columns
        if len(selected) > max_count:
            selected = [
                selected[index] for index in np.argsort(-self._strengths[cluster], kind="stable")[: max_count // 2]
            ]
        return [
            self._build_trait(cluster, column, modes.get(column.label))
            for column in selected
            if include_embeddings or not is_embedding(column.encoding)
        ]

    def select_contrasts(self, max_count: int, *, include_embeddings: bool = True) -> list[Contrast]:
        """Return up to `max_count` dimensions that differ most, in their order. On a cycle, later is higher."""
        scores = self.scores.copy()
        used = np.array([not name.endswith(OTHER) for name in self.names]) | (self.mean > 0)
        for encoding, span in self.space.iterate_spans():
            used[span] &= include_embeddings or not is_embedding(encoding)
            used[span] &= not isinstance(encoding, Coordinates)  # a position is neither high nor low
            if isinstance(encoding, Cycle):
                (cos, sin), (all_cos, all_sin) = self.spread.means[:, span].T, self.mean[span]
                scores[:, span.start] = np.copysign(np.hypot(*scores[:, span].T), all_cos * sin - all_sin * cos)
                used[span.start + 1] = False
        # Squared scores would let a few extreme rows dominate the selection.
        between = (self.spread.weights * np.abs(scores)).sum(axis=0)
        shown = np.flatnonzero(used)
        selected = np.sort(shown[np.argsort(-between[shown], kind="stable")[:max_count]])
        return [Contrast(self, index, scores[:, index]) for index in selected]

    def get_encoding(self, dimension: int) -> Encoding:
        """Return the encoding to which `dimension` belongs."""
        return self._column_by_dimension[dimension].encoding

    def get_label(self, dimension: int) -> str:
        """Return the display name of `dimension`."""
        column = self._column_by_dimension[dimension]
        return column.label if isinstance(column.encoding, Cycle | Coordinates) else self.names[dimension]

    def format_value(self, cluster: int, dimension: int, value: float, gap: float = 0) -> str:
        """Return `value` of `dimension` as text that resolves `gap`. A cycle or a position uses `cluster`."""
        encoding, span = self._column_by_dimension[dimension].encoding, self._column_by_dimension[dimension].span
        if not math.isfinite(value):
            return "none"
        if isinstance(encoding, Cycle | Coordinates):
            return encoding.describe(self.means[cluster, span])
        if isinstance(encoding, Code) and cluster == ALL_ROWS:
            return ""
        if isinstance(encoding, Time) and _DATE_ONLY_SECONDS < self._resolutions[dimension] < np.inf:
            return encoding.describe(np.array([value])).split()[0]
        if isinstance(encoding, Time | Code):
            return encoding.describe(np.array([value])) or "(empty)"
        if not encoding.measured:
            return wording.format_percent(round(value, 9))
        resolution = min(self._resolutions[dimension], 20 * gap or np.inf)
        return wording.format_with_resolution(value, resolution) if abs(value) > self._noise[dimension] else "0"

    @cached_property
    def _strengths(self) -> Floats:
        """The largest absolute score by cluster and column. Embedding elements rank below all other columns."""
        strengths = np.maximum.reduceat(np.abs(self.scores), [column.span.start for column in self.columns], axis=1)
        ranked: Floats = strengths * [1e-6 if is_embedding(column.encoding) else 1 for column in self.columns]
        return ranked

    @cached_property
    def _bars(self) -> Floats:
        """`Trait.bar` for each cluster and dimension. All clusters share a dimension's axis."""
        means = np.where(self.spread.weights > 0, self.spread.means, self.mean)
        low, high = means - self.spread.deviations, means + self.spread.deviations
        start, end = low.min(axis=0), high.max(axis=0)
        marks = np.stack([low, means, high, np.broadcast_to(self.mean, means.shape)])
        return np.moveaxis(0.5 + divide_or_zero(marks - (start + end) / 2, end - start), 0, -1)

    def _build_trait(self, cluster: int, column: Column, mode: str | None) -> Trait:
        encoding, first = column.encoding, column.span.start
        cluster_averages, overall = (self._format_averages(index, column) for index in (cluster, ALL_ROWS))
        if isinstance(encoding, Code) or not self.spread.weights[cluster, first]:
            return Trait(column.label, cluster_averages=cluster_averages, overall_averages=overall, mode=mode)
        if isinstance(encoding, Category):
            return self._build_category_trait(cluster, encoding, column.span, mode)
        if isinstance(encoding, Cycle):
            score = float(np.hypot(*self.scores[cluster, column.span]))
            phrase = wording.describe_cycle(encoding, self.means[cluster, column.span], score)
            return Trait(column.label, score, phrase, cluster_averages, overall)
        if isinstance(encoding, Coordinates):
            offset = self.spread.means[cluster, column.span] - self.mean[column.span]
            score = float(np.linalg.norm(offset) / (np.linalg.norm(self._deviation[column.span]) or 1))
            phrase = wording.describe_position(column.label, cluster_averages[0], score)
            return Trait(column.label, score, phrase, cluster_averages, overall)
        score = float(self.scores[cluster, first])
        bar = tuple(self._bars[cluster, first])
        phrase = None if is_embedding(encoding) else self._describe_number(cluster, column, score)
        return Trait(column.label, score, phrase, cluster_averages, overall, bar, bool(self.logs[first]))

    def _describe_number(self, cluster: int, column: Column, score: float) -> wording.Phrase | None:
        """
        Return the phrase for `score` if the card's figures bear it out.

        The score is taken after any logarithm, clipping or filling, so the real mean can lie on the other side.
        """
        for averages in (self.means, self.medians):
            value, overall = averages[[cluster, ALL_ROWS], column.span.start]
            if score * (value - overall) > 0:
                return wording.describe_number(
                    column.label, score, isinstance(column.encoding, Time), is_median=averages is self.medians
                )
        return None

    def _format_averages(self, cluster: int, column: Column) -> tuple[str, ...]:
        """Return the mean and the median as text. A time is too wide for both, and gets only the mean."""
        first = column.span.start
        values = [self.means[cluster, first]]
        if np.isfinite(self.medians[cluster, first]) and not isinstance(column.encoding, Time):
            values.append(self.medians[cluster, first])
        return tuple(self.format_value(cluster, first, value) for value in values)

    def _build_category_trait(self, cluster: int, encoding: Category, span: slice, mode: str | None) -> Trait:
        """Return the trait of a category: its most distinguishing value, its `mode`, and the most frequent ones."""
        shares, overall = self.means[cluster, span].round(9), self.means[ALL_ROWS, span].round(9)
        value_indices = range(len(encoding.values))
        order = sorted(value_indices, key=lambda index: (encoding.values[index] != mode, -shares[index]))
        gain = 0.0
        phrase = None
        if value_indices:
            best = max(value_indices, key=lambda index: shares[index] - overall[index])
            gain = shares[best] - overall[best]
            phrase = wording.describe_share(self.names[span][best], shares[best], overall[best])
            if phrase:
                order.sort(key=lambda index: index != best)
        values = (*encoding.values, OTHER)
        shown = [
            (values[index], shares[index], overall[index])
            for index in [*order, len(value_indices)]
            if shares[index] > 0
        ]
        # Doubled, a gain compares with a number's score, whose deviation for a share is at most a half.
        return Trait(
            encoding.label,
            2 * gain,
            phrase,
            cluster_averages=() if shown else ("none",),
            shares=shown[:_MAX_SHARES],
            mode=mode,
        )
