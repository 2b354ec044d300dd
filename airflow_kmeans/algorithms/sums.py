"""Sums by cluster, in the worker."""

import numpy as np
import scipy  # its submodules load on first use, which most tasks never reach
from numpy.typing import NDArray

from airflow_kmeans.record import Floats

# Building a sparse matrix takes as long as multiplying by a dense one of this size.
_MAX_DENSE_SIZE = 2**14


def sum_by_cluster(values: Floats, clusters: NDArray[np.intp], weights: Floats, k: int) -> Floats:
    """
    Return the weighted sum of `values` in each of `k` clusters, of shape (k, ...).

    :param values: Shape (rows, ...).
    :param clusters: Shape (rows,), or (rows, m) if each row contributes to m distinct clusters.
    :param weights: The factor of each contribution, in the shape of `clusters`.
    """
    row_count = len(values)
    clusters = clusters.reshape(row_count, -1)
    weights = weights.reshape(clusters.shape)
    if k * row_count <= _MAX_DENSE_SIZE:
        membership = np.zeros((k, row_count))
        membership[clusters, np.arange(row_count)[:, None]] = weights
    else:
        column_starts = np.arange(row_count + 1) * clusters.shape[1]
        membership = scipy.sparse.csc_array((weights.ravel(), clusters.ravel(), column_starts), (k, row_count))
    totals: Floats = membership @ values.reshape(row_count, -1)
    return totals.reshape(k, *values.shape[1:])
