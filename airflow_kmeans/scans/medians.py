"""
Finds the weighted median of every cluster in every dimension, in memory that does not grow with the rows.

Each such pair is a cell. A scan bins the cell's values by the leading bits of their offset from a guess, so the bins
are finest around the guess, and returns each bin's weight, lowest and highest value. The median is known once its bin
holds a single value. Until then it is interpolated in that bin, which makes a far better guess for another scan.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.algorithms.clusters import Clusters
from airflow_kmeans.algorithms.histograms import MANTISSA_BITS, build_bin_sql
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.replies import to_floats
from airflow_kmeans.features.relation import POINT, PointRelation
from airflow_kmeans.record import Floats

_CELLS_PER_QUERY = 2**14
# A cell's bins are its signs and powers of two, each divided by this many bits of the Float32 mantissa.
_COARSE_BITS = 3
_BITS_FOR_ALL_CELLS = 15
# Two or three scans are usual. Only a table that changes between them all can reach this limit.
_MAX_SCANS = 64
# Sums of weights differ in their last bits with the order of the rows.
_WEIGHT_TOLERANCE = 1e-11


class _Bins(NamedTuple):
    """In rising order of cell and value."""

    cell: NDArray[np.intp]
    weight: Floats
    low: Floats
    high: Floats


def scan_medians(db: Connection, relation: PointRelation, clusters: Clusters, *, exact: bool) -> Floats:
    """
    Return the medians of the rows of each of `clusters`, of shape (K, dimensions). An empty one keeps its centroid.

    Where the weight splits evenly between two values, the median is their mean, as in `numpy.median`.

    :param exact: Scan until every median is known. Otherwise one scan interpolates them.
    """
    k, width = clusters.centroids.shape
    chunk_width, chunks = _CELLS_PER_QUERY // k, []
    for start in range(0, width, chunk_width):
        guess, uncertainty = clusters.centroids[:, start : start + chunk_width].flatten(), None
        for _ in range(_MAX_SCANS if exact else 1):
            cells, medians, errors = _locate_medians(_scan_bins(db, relation, clusters, start, guess, uncertainty))
            uncertainty = np.zeros_like(guess)
            guess[cells], uncertainty[cells] = medians, errors
            if not uncertainty.any():
                break
        chunks.append(guess.reshape(k, -1))
    return np.hstack(chunks)


def _scan_bins(
    db: Connection, relation: PointRelation, clusters: Clusters, start: int, guess: Floats, uncertainty: Floats | None
) -> _Bins:
    """With `uncertainty`, the bins are finer and cover only that far from the guess. A cell with none is omitted."""
    assignment, k = clusters.assign(relation), len(clusters.centroids)
    width = len(guess) // k
    point = POINT if width == relation.vector.width else f"arraySlice({POINT}, {start + 1}, {width})"
    first_cell = f"toUInt32({assignment.cluster} * {width})"
    # The guess comes first and is never -0, so that a value which equals it has the sign of those below it.
    offset = f"{sql.format_floats(guess + 0.0)}[_km_cell + 1] - _km_value"
    bits = _BITS_FOR_ALL_CELLS - int(np.log2(len(guess) if uncertainty is None else np.count_nonzero(uncertainty)))
    if uncertainty is None:
        bits, where = min(bits, _COARSE_BITS), "1"
    else:
        limit = f"{sql.format_floats(2 * uncertainty)}[_km_cell + 1]"
        offset, where = f"least(greatest(({offset}) / {limit}, -1.), 1.)", f"{limit} > 0"
    bins_per_cell = 2 ** (32 - MANTISSA_BITS + bits)
    columns = {
        "bin": "_km_bin",
        "weight": relation.total_weight,
        "low": "toFloat64(min(_km_value))",
        "high": "toFloat64(max(_km_value))",
    }
    definitions = assignment.definitions | {
        "_km_pair": f"arrayJoin(arrayZip(range({first_cell}, toUInt32({first_cell} + {width})), {point}))",
        "_km_cell": "_km_pair.1",
        "_km_value": "_km_pair.2",
        "_km_bin": f"toUInt64(_km_cell * {bins_per_cell} + {build_bin_sql(offset, bits)})",
    }
    query = relation.build_select(columns, definitions=definitions, where=where, group_by=["bin"])
    reply = db.query_columns(query, relation.build_settings(k))
    key, weight, low, high = (to_floats(reply[name]) for name in columns)
    cell = key.astype(np.intp) // bins_per_cell
    order = np.lexsort([low, cell])
    return _Bins(cell[order], weight[order], low[order], high[order])


def _locate_medians(bins: _Bins) -> tuple[NDArray[np.intp], Floats, Floats]:
    """Return the cells that have rows, the median of each, and how far the true one may lie from it."""
    cells, starts = np.unique(bins.cell, return_index=True)
    medians, errors = np.zeros((2, len(cells)))
    for index, (start, weights) in enumerate(zip(starts, np.split(bins.weight, starts[1:]), strict=False)):
        ends = np.cumsum(weights)
        half = ends[-1] / 2
        lower, upper = np.searchsorted(ends, [half * (1 - _WEIGHT_TOLERANCE), half * (1 + _WEIGHT_TOLERANCE)])
        low, high = bins.low[start + upper], bins.high[start + lower]
        if lower < upper:
            medians[index] = (low + high) / 2
        else:
            # Below the highest value, so that the next scan splits this bin whatever its bits.
            estimate = high - (high - low) * (ends[lower] - half) / weights[lower]
            medians[index], errors[index] = max(low, min(estimate, np.nextafter(high, low))), high - low
    return cells, medians, errors
