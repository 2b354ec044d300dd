"""
Finds the nearest of many centroids with `assignCentroid`, which uses Float32 matrix products.

It is several times faster than one Float64 distance for each centroid. A row whose two lowest costs agree within
Float32 rounding may join either cluster, but joins the same one in every query, whatever its blocks.
"""

import math

import numpy as np

from airflow_kmeans.algorithms.points import find_neighbors
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.record import Floats, Record, StoredFloats

#: The first release of ClickHouse with `assignCentroid`.
MIN_RELEASE = (26, 8)

# With fewer centroids, or centroids times dimensions, Float64 distances are as fast.
_MIN_K, _MIN_TERMS = 16, 200
# The maximum of |c|^2 over the squared distance to the next centroid. Rounding moves a boundary by 1% of it at most.
_MAX_CONDITION = 1e5
# `assignCentroid` rejects a square that overflows. Beyond the second limit, all centroids within the first tie.
_MAX_SQUARE, _MAX_POINT_SQUARE = 1e20, 1e34
# A typical squared length within this factor of 1 is not rescaled.
_MAX_UNSCALED_SQUARE = 1e12
# ClickHouse hashes the enclosing subquery at each use of a centroid, so subqueries must be short.
_CENTROIDS_PER_SUBQUERY = 32


class Float32Frame(Record):
    """The coordinates `(x - origin) * factor`, in which Float32 resolves a model's centroids."""

    origin: StoredFloats | None
    factor: float

    def transform(self, points: Floats) -> Floats:
        """Return `points` in these coordinates."""
        return (points if self.origin is None else points - self.origin) * self.factor

    def build_aliases(self, point: str, centroids: Floats, prefix: str) -> dict[str, str]:
        """Return aliases for the index of the nearest of `centroids`, `prefix`, and for its cost, `<prefix>_score`."""
        offset, table = f"{prefix}_offset", f"{prefix}_centroids"
        if self.origin is not None:
            point = f"({point} - {sql.format_floats(self.origin, among=centroids.size)})"
        if self.factor != 1:
            point = f"({point} * {sql.format_float(self.factor)})"
        literals = sql.format_rows(self.transform(centroids))
        # As subqueries, or ClickHouse would analyze and name every number again at each use.
        subqueries = {
            f"{table}_{start}": f"(SELECT {sql.format_array(literals[start : start + _CENTROIDS_PER_SUBQUERY])})"
            for start in range(0, len(literals), _CENTROIDS_PER_SUBQUERY)
        }
        zeros = f"arrayWithConstant({centroids.shape[1]}, toFloat32(0))"
        bounded = f"if(L2SquaredNorm({offset}) < {_MAX_POINT_SQUARE!r}, {offset}, {zeros})"
        return subqueries | {
            table: f"(SELECT arrayConcat({', '.join(subqueries)}))",
            offset: point,
            prefix: f"toUInt16(assignCentroid({bounded}, {table}))",
            f"{prefix}_score": f"L2SquaredDistance({offset}, {table}[{prefix} + 1]) * {self.factor**-2!r}",
        }


def find_float32_frame(centroids: Floats) -> Float32Frame | None:
    """Return the frame for `centroids`, or None if they are too few to gain, or too close together for Float32."""
    if len(centroids) < _MIN_K or centroids.size < _MIN_TERMS:
        return None
    origin = np.median(centroids, axis=0)
    typical_square = float(np.median(_compute_squares(centroids - origin)))
    if not 1e-200 < typical_square < 1e200:
        return None
    needs_scaling = not 1 / _MAX_UNSCALED_SQUARE < typical_square < _MAX_UNSCALED_SQUARE
    frame = Float32Frame(
        origin=origin if origin @ origin > typical_square else None,
        factor=2.0 ** -round(math.log2(typical_square) / 2) if needs_scaling else 1,
    )
    offsets = frame.transform(centroids)
    squares = _compute_squares(offsets)
    squared_gaps = find_neighbors(offsets)[1]
    return frame if (squares < _MAX_CONDITION * squared_gaps).all() and squares.max() < _MAX_SQUARE else None


def _compute_squares(vectors: Floats) -> Floats:
    squares: Floats = np.einsum("ij,ij->i", vectors, vectors)
    return squares
