"""Aggregates for weighted means, variances and covariances. Sums are taken around a shift, or they would cancel."""

from itertools import combinations_with_replacement

import numpy as np

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.replies import to_matrix
from airflow_kmeans.features.profile import WeightedMoments, choose_shift
from airflow_kmeans.features.vector import Vector
from airflow_kmeans.record import Floats
from airflow_kmeans.scans.aggregates import AggregateSet, Sums
from airflow_kmeans.scans.source import Source

_SHIFT_ROW_COUNT = 101


def query_shift(db: Connection, source: Source, values: Vector, where: str) -> Floats:
    """Return a typical value of each dimension of `values`, from the first rows that meet `where`."""
    query = source.build_select({"values": values.array}, where=where, limit=_SHIFT_ROW_COUNT)
    return choose_shift(to_matrix(db.query_columns(query)["values"], values.width))


def build_moment_aggregates(
    values: Vector, shift: Floats, weight: str | None, *, where: str | None = None, allows_missing: bool = False
) -> AggregateSet[WeightedMoments]:
    """
    Return the aggregates for the mean and the variance of each dimension of `values`.

    :param weight: SQL for a row's weight, unless all are 1.
    :param where: Only the rows that meet this condition count.
    :param allows_missing: A row may lack some of the values, and then counts for the others.
    """
    if allows_missing:
        offsets = values.map("ifNotFinite({x} - {s}, 0.)", s=shift)
        terms = {"weights": values.map("toFloat64(isFinite({x}))"), "squares": offsets.map("({x} * {x})")}
    else:
        offsets = values.map("({x} - {s})", s=shift)
        terms = {"weights": Vector.from_scalars("1."), "squares": values.map("(({x} - {s}) * ({x} - {s}))", s=shift)}

    def parse_result(result: Sums) -> WeightedMoments:
        weights, sums, squares = (np.array(result[key], dtype=float) for key in ("weights", "sums", "squares"))
        if not weights.any():  # an aggregate over no arrays is empty
            sums = squares = weights = np.zeros((*weights.shape[:-1], values.width))
        return WeightedMoments.from_sums(shift, weights, sums, squares)

    terms["sums"] = offsets
    return AggregateSet(
        {key: term.multiply(weight).aggregate("sum", where) for key, term in terms.items()}, parse_result
    )


def build_covariance_aggregates(
    values: list[str], shift: Floats, weight: str | None
) -> AggregateSet[tuple[Floats, Floats]]:
    """Return the aggregates for the mean and the population covariance of scalar `values`, in a scan without a key."""
    offsets = {
        f"_km_offset_{index}": f"{value} - {sql.format_float(shift[index])}" for index, value in enumerate(values)
    }
    products = (f"{left} * {right}" for left, right in combinations_with_replacement(offsets, 2))
    terms = {
        "weight": Vector.from_scalars("1."),
        "sums": Vector.from_scalars(*offsets),
        "products": Vector.from_scalars(*products),
    }

    def parse_result(result: Sums) -> tuple[Floats, Floats]:
        offset, means = (np.array(result[key]) / result["weight"][0] for key in ("sums", "products"))
        matrix, upper = np.zeros((len(values), len(values))), np.triu_indices(len(values))
        matrix[upper] = matrix.T[upper] = means
        return shift + offset, matrix - np.outer(offset, offset)

    return AggregateSet(
        {key: term.multiply(weight).aggregate("sum") for key, term in terms.items()}, parse_result, offsets
    )
