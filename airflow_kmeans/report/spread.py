"""Aggregates for each cluster's `Spread` in the features and in the profile's columns."""

from collections.abc import Sequence

import numpy as np

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.features.encodings import OTHER, Category, Code
from airflow_kmeans.features.relation import PointRelation
from airflow_kmeans.features.space import Space
from airflow_kmeans.model.model import Model
from airflow_kmeans.report.data import Spread, divide_or_zero
from airflow_kmeans.report.extras import compute_max_categories
from airflow_kmeans.scans.aggregates import AggregateSet, Sums
from airflow_kmeans.scans.moments import build_moment_aggregates, query_shift
from airflow_kmeans.scans.source import Source
from airflow_kmeans.spec.base import MAX_CATEGORIES


def split_feature_spaces(model: Model) -> list[Space]:
    """Return the space of `model` in parts for `build_spread_aggregates`. A code feature becomes a category."""
    if not model.space.is_code.any():
        return [model.space]
    spaces = list(model.space.split_by_feature())
    for position, (code, span) in enumerate(model.space.iterate_spans()):
        if isinstance(code, Code):
            modes = {code.decode_value(mode) for mode in model.scaled_centroids[:, span.start]} - {OTHER}
            values = (
                code.values if len(code.values) <= compute_max_categories(model) else sorted(modes)[:MAX_CATEGORIES]
            )
            spaces[position] = Space.from_encodings(
                [Category(feature=code.feature, values=values, boolean=code.boolean)]
            )
    return spaces


def build_spread_aggregates(
    db: Connection, source: Source, rows: PointRelation, space: Space, *, allows_missing: bool
) -> AggregateSet[Spread]:
    """
    Return aggregates for the mean and standard deviation of each dimension of `space`.

    :param allows_missing: True if a row in `rows` may lack values in these dimensions.
    """
    if len(space.encodings) == 1 and type(category := space.encodings[0]) is Category:
        return _build_share_aggregates(source, rows, category)
    values = space.build_encoded_vector(source.read)
    shift = query_shift(db, source, values, rows.condition) * space.map_dimensions(lambda encoding: encoding.measured)
    aggregates = build_moment_aggregates(values, shift, rows.weight, allows_missing=allows_missing)

    def read_spread(sums: Sums) -> Spread:
        moments = aggregates.read(sums)
        return Spread(
            encodings=space.encodings, weights=moments.weights, means=moments.mean, deviations=moments.variance**0.5
        )

    return AggregateSet(aggregates.columns, read_spread)


def _build_share_aggregates(source: Source, rows: PointRelation, category: Category) -> AggregateSet[Spread]:
    """Return aggregates for the share of each value of `category`, without the cost of a one-hot vector."""
    text = category.build_text_sql(source.read(category.feature))
    other_index = len(category.values)
    index = (
        f"transform(assumeNotNull({text}), {sql.format_strings(category.values)}, range({other_index}), {other_index})"
        if other_index
        else 0
    )

    def read_spread(sums: Sums) -> Spread:
        weights = sums["sums"].sum(axis=1, keepdims=True) + np.zeros(other_index + 1)
        shares = divide_or_zero(sums["sums"], weights)
        return Spread(encodings=(category,), weights=weights, means=shares, deviations=np.sqrt(shares * (1 - shares)))

    arguments = f"{rows.weight or '1.'}, toUInt16(if({text} IS NULL, {other_index + 1}, {index}))"
    return AggregateSet({"sums": f"sumResample(0, {other_index + 1}, 1)({arguments})"}, read_spread)


def concatenate_spreads(spreads: Sequence[Spread]) -> Spread:
    """Return one spread with the dimensions of all `spreads`."""
    arrays = {
        key: np.hstack([getattr(spread, key) for spread in spreads]) for key in ("weights", "means", "deviations")
    }
    return Spread(encodings=sum((spread.encodings for spread in spreads), ()), **arrays)
