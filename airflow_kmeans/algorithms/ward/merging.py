"""Ward's merges of weighted points. SciPy's `linkage` takes no weights."""

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.record import Floats


def compute_ward_merges(points: Floats, weights: Floats) -> Floats:
    """
    Merge `points` with `weights` by the nearest-neighbor chain algorithm.

    :return: A row for each merge, cheapest first: a point's index in each of the two clusters, and the added SSE.
    """
    from scipy.spatial.distance import cdist

    weights = weights.copy()
    costs = cdist(points, points, "sqeuclidean") * np.outer(weights, weights) / np.add.outer(weights, weights)
    np.fill_diagonal(costs, np.inf)
    chain: list[int] = []
    merges: list[tuple[int, int, float]] = []
    while len(merges) < len(points) - 1:
        chain = chain or [int(np.flatnonzero(weights)[0])]
        last, nearest = chain[-1], int(costs[chain[-1]].argmin())
        if len(chain) == 1 or costs[last, nearest] < costs[last, chain[-2]]:
            chain.append(nearest)
            continue
        left, right = sorted((chain.pop(), chain.pop()))
        cost = costs[left, right]
        merges.append((left, right, cost))
        # The Lance-Williams update. Costs to clusters that are gone stay infinite.
        merged = (weights + weights[left]) * costs[left] + (weights + weights[right]) * costs[right] - weights * cost
        costs[left] = costs[:, left] = np.maximum(merged / (weights + weights[left] + weights[right]), cost)
        costs[right] = costs[:, right] = np.inf
        weights[left], weights[right] = weights[left] + weights[right], 0
    return np.array(sorted(merges, key=lambda merge: merge[2])).reshape(-1, 3)


def cut_tree(merges: Floats, k: int) -> NDArray[np.intp]:
    """Return each point's cluster when `merges` leave `k`. They are numbered from 0, in order of their first points."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    point_count = len(merges) + 1
    left, right = merges[: point_count - k, :2].T.astype(np.int32)
    labels: NDArray[np.intp] = connected_components(
        coo_array((np.ones(len(left)), (left, right)), (point_count, point_count)), False
    )[1]
    return labels
