"""Aggregates for means and medians in the source's units, before any preparation."""

from collections.abc import Sequence

import numpy as np

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.features.encodings import Array, Coordinates, Encoding
from airflow_kmeans.record import Floats
from airflow_kmeans.report.data import Averages
from airflow_kmeans.scans.aggregates import AggregateSet, Sums
from airflow_kmeans.scans.source import Source

_MAX_NAMED_ARRAY_LENGTH = 16
_MAX_DIMENSIONS = 256
# ClickHouse holds the values behind all medians in memory, so larger groups are sampled.
_MAX_MEDIAN_VALUES = 4_000_000
_MIN_SAMPLE_SIZE = 100


def is_embedding(encoding: Encoding) -> bool:
    """Return True if `encoding` is an array too long for its elements to be described individually."""
    return isinstance(encoding, Array) and encoding.length > _MAX_NAMED_ARRAY_LENGTH


def has_scalar_columns(encoding: Encoding) -> bool:
    """Return True if each dimension of `encoding` is a quantity of its own, unlike a category's or a position's."""
    return encoding.measured and not isinstance(encoding, Coordinates)


def build_source_values(source: Source, encodings: Sequence[Encoding]) -> dict[str, str]:
    """Return SQL for the unprepared value of each numeric or time dimension of `encodings`, by dimension name."""
    values: dict[str, str] = {}
    for encoding in encodings:
        if has_scalar_columns(encoding) and not is_embedding(encoding):
            scalars = [
                f"toFloat64({part.even}[{index + 1}])" if part.is_array else part.sql
                for part in encoding.build_parts(source.read(encoding.feature))
                for index in range(part.width)
            ]
            values |= dict(zip(encoding.dimensions, scalars, strict=True))
    return dict(list(values.items())[:_MAX_DIMENSIONS])


def compute_median_sample_size(group_count: int, column_count: int, max_values: int = _MAX_MEDIAN_VALUES) -> float:
    """Return the row count of a group above which its medians are computed from a sample of that size."""
    return max(max_values / group_count / max(column_count, 1), _MIN_SAMPLE_SIZE)


def build_average_aggregates(
    values: list[str],
    weight: str | None,
    group: str,
    sizes: Floats,
    weights: Floats,
    max_median_values: int = _MAX_MEDIAN_VALUES,
) -> AggregateSet[Floats]:
    """
    Return aggregates for the weighted mean and median of the finite `values`, with the shape (groups, values, 2).

    :param weight: SQL for a row's weight, if any.
    :param group: SQL for the index of a row's group.
    :param sizes: The row count of each group.
    :param weights: The total weight of each group.
    :param max_median_values: The number of values above which medians are computed from a sample.
    """
    sample_size = compute_median_sample_size(len(sizes), len(values), max_median_values)
    by_size, by_weight = (
        f"{sql.format_floats(sample_size / np.maximum(totals, 1e-300))}[{group} + 1]" for totals in (sizes, weights)
    )
    # The quantile function requires integer weights. A power of two keeps the ratios between them exact.
    scale = sql.format_float(2.0 ** (44 - np.ceil(np.log2(weights.sum()))))
    definitions = {
        "_km_probability": f"least(1., {f'greatest({by_size}, {weight} * {by_weight})' if weight else by_size})",
        "_km_counts": f"if(randCanonical() < _km_probability, toUInt64({weight or 1} * {scale} / _km_probability), 0)",
    }
    formulas = {
        "means": "avgWeightedIf({x}, {w}, isFinite({x}))" if weight else "avgIf({x}, isFinite({x}))",
        # The unweighted function is several times faster: it selects from an array, and builds no hash table.
        "medians": "quantileExactWeightedInterpolatedIf(0.5)({x}, _km_counts, _km_counts > 0 AND isFinite({x}))"
        if weight
        else "quantileExactInclusiveIf(0.5)({x}, _km_counts > 0 AND isFinite({x}))",
    }

    def read_averages(sums: Sums) -> Floats:
        return np.stack([np.reshape(sums.get(key, []), (len(sizes), len(values))) for key in formulas], axis=-1)

    columns = {
        key: sql.format_array(formula.format(x=x, w=weight) for x in values) for key, formula in formulas.items()
    }
    return AggregateSet(columns, read_averages, definitions) if values else AggregateSet({}, read_averages)


def map_averages_by_name(names: Sequence[str], averages: Floats) -> dict[str, Averages]:
    """Return the result `averages` of `build_average_aggregates` in its stored form, keyed by `names`."""
    means, medians = np.where(np.isnan(averages[..., :1]), np.nan, averages).T
    return {name: Averages(means=means[index], medians=medians[index]) for index, name in enumerate(names)}
