"""The E step and the M step, in NumPy and as SQL aggregates."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from airflow_kmeans.algorithms.base import SoftAssignment, UpdateAggregates
from airflow_kmeans.algorithms.gaussian.constraints import Constraints
from airflow_kmeans.algorithms.gaussian.mixture import Mixture, get_odds_alias
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.features.relation import POINT, PointRelation
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.features.vector import Part, Vector
from airflow_kmeans.record import Floats

# A row adds nothing to a component whose probability is below this.
_MIN_RESPONSIBILITY = 1e-10
# Sums of scalars are several times faster than those of arrays, but a query needs one for each pair of dimensions.
_MAX_SCALAR_DIMENSIONS = 24
_VALUES_PER_BLOCK = 2**17

#: The alias of the component that a row is counted for.
COMPONENT = "_km_component"


@dataclass(frozen=True)
class Responsibilities:
    """For each component: its rows' weight, and the weighted sums of their offsets from its mean and of the squares."""

    weights: Floats
    offsets: Floats
    squares: Floats


def maximize_likelihood(means: Floats, sums: Responsibilities, constraints: Constraints) -> Mixture:
    """Return the most likely mixture under `constraints`, from `sums` around `means`. An empty component stays."""
    weights = np.maximum(sums.weights, 1e-15 * sums.weights.sum())
    shifts = sums.offsets / weights[:, None]
    if sums.squares.ndim == 2:
        variances = sums.squares / weights[:, None] - shifts**2
    else:
        variances = sums.squares / weights[:, None, None] - shifts[:, None] * shifts[:, :, None]
    return Mixture(
        centroids=means + shifts,
        weights=weights / weights.sum(),
        variances=constraints.constrain_variances(variances, weights),
        variables=constraints.variables,
    )


def compute_gain(old: Mixture, new: Mixture) -> float:
    """Return a lower bound on the gain in mean log-likelihood of the EM step from `old` to `new`."""
    shifts = (old.whiten_offsets((new.means - old.means)[:, None]) ** 2).sum(axis=(1, 2))
    if old.is_diagonal:
        spreads = (new.variances * old.whitening**2).sum(axis=1)
    else:
        spreads = (old.whitening @ new.variances * old.whitening).sum(axis=(1, 2))
    linear_terms = ((old.coefficients - new.coefficients) * new.means).sum(axis=1) + old.intercepts - new.intercepts
    return float(new.weights @ (shifts + spreads - old.numeric_mask.sum() + linear_terms) / 2)


def compute_responsibilities(sample: Sample, mixture: Mixture, *, hard: bool = False) -> tuple[Responsibilities, float]:
    """
    Return the sums of `sample` under `mixture`, and its mean log-likelihood.

    :param hard: A point counts only for its most probable component.
    """
    block_sums = []
    log_likelihood = 0.0
    block_size = max(256, _VALUES_PER_BLOCK // mixture.centroids.size)
    for start in range(0, len(sample), block_size):
        offsets = mixture.compute_offsets(sample.points[start : start + block_size])
        weights = sample.weights[start : start + block_size]
        scores = mixture.compute_scores(offsets)
        min_scores = scores.min(axis=0)
        odds = (
            scores == min_scores if hard else np.exp(np.maximum((min_scores - scores) / 2, -600))
        )  # subnormals are slow
        totals = odds.sum(axis=0)
        log_likelihood += weights @ (np.log(totals) - min_scores / 2)
        responsibilities = (odds * (weights / totals))[:, None]
        squares = (
            (responsibilities @ offsets**2)[:, 0]
            if mixture.is_diagonal
            else (offsets.swapaxes(1, 2) * responsibilities) @ offsets
        )
        block_sums.append((responsibilities.sum(axis=(1, 2)), (responsibilities @ offsets)[:, 0], squares))
    sums = Responsibilities(*(np.sum(terms, axis=0) for terms in zip(*block_sums, strict=True)))
    return sums, log_likelihood / sample.weights.sum()


def _expand_components(relation: PointRelation, mixture: Mixture) -> SoftAssignment:
    """
    Return `relation` with each row repeated for every `COMPONENT` that has a responsibility for it.

    The point and the responsibility are joined as columns, because ClickHouse analyzes an alias again in every sum.
    """
    vector = Vector((Part("_km_joined_point", relation.vector.width, is_array=True),))
    nearest = mixture.assign(replace(relation, vector=vector), point="_km_joined_point")
    odds = get_odds_alias()
    all_pairs = f"arrayZip(range({len(mixture.weights)}), {odds} / arraySum({odds}))"
    pairs = f"arrayFilter(_km_entry -> _km_entry.2 > {_MIN_RESPONSIBILITY!r}, {all_pairs})"
    joins = f"\nARRAY JOIN [{relation.vector.even_array}] AS _km_joined_point\nARRAY JOIN {pairs} AS _km_pair"
    location = relation.location.replace(table=relation.location.table + joins)
    return SoftAssignment(replace(relation, location=location, vector=vector), nearest, COMPONENT)


def build_responsibility_aggregates(relation: PointRelation, mixture: Mixture) -> UpdateAggregates:
    """Return the sums of `compute_responsibilities` over `relation`, for `parse_responsibilities`."""
    soft = _expand_components(relation, mixture)
    width = mixture.centroids.shape[1]
    definitions = {COMPONENT: "_km_pair.1", "_km_share": relation.apply_weight("_km_pair.2")}
    if width <= _MAX_SCALAR_DIMENSIONS:
        values = [f"{POINT}[{index + 1}]" for index in range(width)]
        means = (f"{sql.format_floats(column)}[{COMPONENT} + 1]" for column in mixture.means.T)
        offset_aliases = {
            f"_km_offset_{i}": f"{x} - {mean}" for i, (x, mean) in enumerate(zip(values, means, strict=True))
        }
        offsets = list(offset_aliases)
        tails = [Vector.from_scalars(*list(offset_aliases)[index:]) for index in range(width)]
    else:
        offset_aliases = {
            "_km_offset": f"{POINT} - {sql.format_array(sql.format_rows(mixture.means))}[{COMPONENT} + 1]"
        }
        offsets = [f"_km_offset[{index + 1}]" for index in range(width)]
        tails = [Vector((Part(f"arraySlice(_km_offset, {i + 1})", width - i, is_array=True),)) for i in range(width)]
    if mixture.is_diagonal:
        squares = [tails[0].map("({x} * {x})").multiply("_km_share")]
    else:  # the upper triangle, a row at a time
        squares = [tail.multiply(f"({offset} * _km_share)") for offset, tail in zip(offsets, tails, strict=True)]
    columns = {f"squares_{index}": products.aggregate("sum") for index, products in enumerate(squares)}
    totals = {"weights": "sum(_km_share)", "offsets": tails[0].multiply("_km_share").aggregate("sum")}
    return UpdateAggregates(totals | columns, definitions | offset_aliases, soft)


def parse_responsibilities(sums: Mapping[str, Floats], mixture: Mixture) -> Responsibilities:
    """Return the `sums` that the aggregates of `build_responsibility_aggregates` gave for `mixture`."""
    k, width = mixture.centroids.shape
    squares = np.hstack([values for key, values in sums.items() if key.startswith("squares_")])
    if not mixture.is_diagonal:
        upper = np.triu_indices(width)
        triangle = squares
        squares = np.zeros((k, width, width))
        squares[:, upper[0], upper[1]] = squares[:, upper[1], upper[0]] = triangle
    return Responsibilities(sums["weights"], sums["offsets"], squares)
