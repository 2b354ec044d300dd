"""The SQL that says which clusters of a region a row can join."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce

from airflow_kmeans.algorithms.kmeans.centroids import Centroids
from airflow_kmeans.algorithms.kmeans.distances import Euclidean
from airflow_kmeans.algorithms.kmeans.region import Region
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.features.relation import PointRelation

# Widens the bound by more than the rounding of any distance.
_ROUNDING_MARGIN = 1 + 1e-12
_BITS = 64


@dataclass(frozen=True)
class Candidates:
    """
    A query that finds each row's candidate clusters, and expressions over its result.

    :param query: Gives the columns that were asked for, `at_anchor`, a row's cost at its nearest anchor, and `words`.
    :param words: Hold a bit for each candidate. An array of all clusters would take longer than the distances.
    """

    query: str
    words: list[str]

    @property
    def has_one_candidate(self) -> str:
        """Whether a row has only one candidate."""
        return f"{sql.build_sum([f'bitCount({word})' for word in self.words])} = 1"

    @property
    def only_cluster(self) -> str:
        """The cluster of a row with one candidate. One less than its bit has a bit for each cluster before it."""
        indexes = [f"({word} != 0) * ({_BITS * i} + bitCount({word} - 1))" for i, word in enumerate(self.words)]
        return sql.build_sum(indexes)

    def build_array_sql(self, aggregate: str = "") -> str:
        """Return SQL for the candidates in ascending order, after the function `aggregate` on each bitmask."""
        arrays = (
            f"arrayMap(bit -> bit + {_BITS * index}, bitPositionsToArray({aggregate}({word})))"
            for index, word in enumerate(self.words)
        )
        return f"arrayConcat({', '.join(arrays)})"


def build_candidates_query(rows: PointRelation, region: Region, columns: Mapping[str, str]) -> Candidates:
    """
    Return the query for `columns` and the candidates of each row.

    It runs on one node, so it may nest queries. With aliases alone it would grow with the square of K.
    """
    anchors = Centroids(centroids=region.anchors, distance=Euclidean())
    squares = {f"square{j}": square for j, square in enumerate(anchors.build_fast_scores_sql(rows))}
    measured = rows.build_select({**columns, **squares}, on_shard=True)
    clusters = list(zip(map(sql.get_output_alias, squares), map(sql.format_float, region.radii), strict=True))

    by_radius: dict[str, list[str]] = {}  # clusters with the same radius share one square root and one limit
    for square, radius in clusters:
        by_radius.setdefault(radius, []).append(square)
    at_anchor = _build_minimum_sql(map(_build_minimum_sql, by_radius.values()))
    upper_bound = _build_minimum_sql(
        f"sqrt({_build_minimum_sql(group)}) + {radius}" for radius, group in by_radius.items()
    )
    bounded = f"SELECT *, {at_anchor} AS at_anchor, {upper_bound} AS upper_bound\nFROM ({measured})"

    near = [
        f"{square} <= (upper_bound + {radius}) * (upper_bound + {radius}) * {_ROUNDING_MARGIN!r}"
        for square, radius in clusters
    ]
    words = {f"near{i // _BITS}": _build_bitmask_sql(near[i : i + _BITS]) for i in range(0, len(near), _BITS)}
    listed = ", ".join(
        [*map(sql.get_output_alias, columns), "at_anchor", *(f"{word} AS {name}" for name, word in words.items())]
    )
    return Candidates(f"SELECT {listed}\nFROM ({bounded})", list(words))


def _build_bitmask_sql(conditions: list[str]) -> str:
    """Return a UInt64 with a bit for each condition. Packing them into bytes first moves an eighth of the memory."""

    def pack_bits(values: list[str], bits_each: int) -> str:
        shifted = (f"bitShiftLeft({value}, {bits_each * i})" if i else value for i, value in enumerate(values))
        return reduce("bitOr({}, {})".format, shifted)

    return pack_bits([f"toUInt64({pack_bits(conditions[i : i + 8], 1)})" for i in range(0, len(conditions), 8)], 8)


def _build_minimum_sql(values: Iterable[str]) -> str:
    """Return the least of floats that are not negative. They sort as their bits do, which compare five times faster."""
    first, *others = values
    bits = ", ".join(f"reinterpretAsInt64({value})" for value in (first, *others))
    return f"reinterpretAsFloat64(least({bits}))" if others else first
