"""
Finds the connected components of the graph that joins vectors within a Euclidean radius.

A dense group of n vectors has n^2 edges, of which n suffice. Each cell is therefore covered with balls of that radius,
and a ball's members are compared with another vector only if its centre leaves the result undecided.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.record import Floats
from airflow_kmeans.vector_search.index import (
    BATCH_VALUES,
    Float32Array,
    Integers,
    Vectors,
    query_cell_sizes,
    read_vectors,
    split_into_batches,
)

#: Checksums of vectors, with the shape (pairs, 2).
Pairs = NDArray[np.uint64]

# Keeps a pair that is exactly at the radius, despite Float64 rounding.
_RADIUS_TOLERANCE = 1e-6
# Bounds the relative error of the Float32 arithmetic that selects neighbouring cells.
_BORDER_TOLERANCE = 1e-5
# Above this ratio of a squared norm to the squared radius, |a|^2 + |b|^2 - 2ab exceeds `_RADIUS_TOLERANCE`.
_MAX_CANCELLATION = 1e8
_CENTERS_PER_ROUND = 64


class Balls(NamedTuple):
    """For each vector, the index of the centre that covers it, and the radius of the ball that it is the centre of."""

    center_indices: Integers
    radii: Floats


def find_components(
    db: Connection, table: str, centroids: Float32Array, radius: float, batch_values: int = BATCH_VALUES
) -> Pairs:
    """
    Return each vector that has a neighbour, paired with the representative of its component.

    :param table: The path of a table with the columns `cell`, `checksum` and `vector`.
    :param centroids: The centroid of each cell.
    :param batch_values: The approximate size of the largest array in memory.
    """
    members = np.empty((0, 2), np.uint64)
    pending_edges, pending_count = [], 0
    for edges in generate_edges(db, table, centroids, radius * (1 + _RADIUS_TOLERANCE), batch_values):
        pending_edges.append(edges[edges[:, 0] != edges[:, 1]])
        pending_count += len(pending_edges[-1])
        if pending_count > batch_values // 2 + len(members):
            members = _merge_edges(np.concatenate([members, *pending_edges]))
            pending_edges, pending_count = [], 0
    return _merge_edges(np.concatenate([members, *pending_edges]))


def generate_edges(
    db: Connection, table: str, centroids: Float32Array, radius: float, batch_values: int = BATCH_VALUES
) -> Iterator[Pairs]:
    """Yield edges that span every component, for the arguments of `find_components`, two batches at a time."""
    width = centroids.shape[1]
    value_counts = query_cell_sizes(db, table, len(centroids)) * width

    def read_cells(cells: list[int]) -> Vectors:
        return read_vectors(db, table, width, f"cell IN {sql.format_array(cells)}")

    for cells in split_into_batches(np.flatnonzero(value_counts), value_counts, batch_values):
        batch = read_cells(cells)
        balls = Balls(np.arange(len(batch.cells)), np.zeros(len(batch.cells)))
        candidates = []
        for cell in cells:
            rows = np.arange(*np.searchsorted(batch.cells, [cell, cell + 1]))
            cell_balls = _cover_with_balls(batch.values[rows], radius)
            balls.center_indices[rows], balls.radii[rows] = rows[cell_balls.center_indices], cell_balls.radii
            centers = np.unique(balls.center_indices[rows])
            margins = radius / 2 + balls.radii[centers]
            for neighbor_cells, indices in _find_neighbor_cells(
                batch.values[centers], margins, cell, centroids, batch_values
            ):
                candidates.append(np.stack([neighbor_cells, centers[indices]]).astype(np.int32))
        yield np.column_stack([batch.checksums, batch.checksums[balls.center_indices]])

        candidate_cells, candidate_centers = np.concatenate(candidates, axis=1)
        order = np.argsort(candidate_cells, kind="stable")
        neighbor_cells, starts = np.unique(candidate_cells[order], return_index=True)
        centers_by_cell = dict(zip(neighbor_cells, np.split(candidate_centers[order], starts[1:]), strict=True))
        for other_cells in split_into_batches(
            neighbor_cells[value_counts[neighbor_cells] > 0], value_counts, batch_values
        ):
            other_batch = read_cells(other_cells)
            for cell in other_cells:
                span = slice(*np.searchsorted(other_batch.cells, [cell, cell + 1]))
                targets, checksums = other_batch.values[span], other_batch.checksums[span]
                for left, right in _link_balls(
                    batch.values, balls, centers_by_cell[cell], targets, radius, batch_values
                ):
                    yield np.column_stack([batch.checksums[left], checksums[right]])


def _cover_with_balls(vectors: Floats, radius: float) -> Balls:
    """Greedily assign each vector to a centre within `radius`, which is one of `vectors`."""
    center_indices, uncovered = np.arange(len(vectors)), np.arange(len(vectors))
    while len(uncovered):
        centers = uncovered[:_CENTERS_PER_ROUND]
        is_close = _compute_squared_distances(vectors[centers], vectors[uncovered], radius) <= radius**2
        np.fill_diagonal(is_close, True)
        is_covered = is_close.any(axis=0)
        center_indices[uncovered[is_covered]] = centers[is_close[:, is_covered].argmax(axis=0)]
        uncovered = uncovered[~is_covered]
    radii = np.zeros(len(vectors))
    np.maximum.at(radii, center_indices, np.linalg.norm(vectors - vectors[center_indices], axis=1))
    return Balls(center_indices, radii)


def _find_neighbor_cells(
    vectors: Floats, margins: Floats, cell: int, centroids: Float32Array, batch_values: int
) -> Iterator[tuple[Integers, Integers]]:
    """
    Yield cells, including `cell`, paired with the indices of the vectors that lie within `margins` of their border.

    The border is the bisecting plane of two centroids. The signed distances of a close pair from it, each towards its
    own centroid, sum to at most the radius. So one of the two lies within half the radius of it.
    """
    offsets = (vectors - centroids[cell]).astype(np.float32)
    margins = (margins + _BORDER_TOLERANCE * np.linalg.norm(offsets, axis=1)).astype(np.float32)
    step = max(batch_values // max(vectors.shape), 1)
    for start in range(0, len(centroids), step):
        directions = centroids[start : start + step] - centroids[cell]
        gaps = np.sqrt(np.einsum("ij,ij->i", directions, directions))[:, None]
        cells, indices = np.nonzero(directions @ offsets.T >= gaps * (gaps * (1 - _BORDER_TOLERANCE) / 2 - margins))
        yield cells + start, indices


def _link_balls(
    vectors: Floats, balls: Balls, centers: Integers, targets: Floats, radius: float, batch_values: int
) -> Iterator[tuple[Integers, Integers]]:
    """Yield indices into `vectors` and `targets` of edges that connect each ball with all targets close to a member."""
    step = max(batch_values // len(targets), 1)
    for chunk in np.split(centers, range(step, len(centers), step)):
        squared_distances = _compute_squared_distances(vectors[chunk], targets, radius)
        is_reachable = squared_distances <= (radius + balls.radii[chunk, None]) ** 2
        reaching = np.flatnonzero(is_reachable.any(axis=1))
        if not reaching.size:
            continue
        chunk, is_reachable = chunk[reaching], is_reachable[reaching]
        is_close = squared_distances[reaching] <= radius**2
        # One edge per row and per column connects a dense block. Only edges between its components are added to them.
        rows, columns = np.flatnonzero(is_close.any(axis=1)), np.flatnonzero(is_close.any(axis=0))
        left = np.concatenate([rows, is_close.argmax(axis=0)[columns]])
        right = np.concatenate([is_close.argmax(axis=1)[rows], columns])
        yield chunk[left], right
        labels = _label_components(left, right + len(chunk), len(chunk) + len(targets))
        is_unlinked = is_reachable & (labels[: len(chunk), None] != labels[len(chunk) :])
        left, right = np.nonzero(is_unlinked & is_close)
        yield chunk[left], right
        is_undecided = is_unlinked & ~is_close
        columns = np.flatnonzero(is_undecided.any(axis=0))
        if columns.size:
            for left, right in _link_members(
                vectors, balls, chunk[is_undecided.any(axis=1)], targets[columns], radius, batch_values
            ):
                yield left, columns[right]


def _link_members(
    vectors: Floats, balls: Balls, centers: Integers, targets: Floats, radius: float, batch_values: int
) -> Iterator[tuple[Integers, Integers]]:
    """Compare every member of the balls at `centers` with `targets`, and yield one edge per close ball and target."""
    members = np.flatnonzero(np.isin(balls.center_indices, centers))
    members = members[np.argsort(balls.center_indices[members])]
    step = max(batch_values // len(targets), 1)
    for chunk in np.split(members, range(step, len(members), step)):
        is_close = _compute_squared_distances(vectors[chunk], targets, radius) <= radius**2
        chunk_centers, starts = np.unique(balls.center_indices[chunk], return_index=True)
        rows, columns = np.nonzero(np.logical_or.reduceat(is_close, starts))
        yield chunk_centers[rows], columns


def _compute_squared_distances(left: Floats, right: Floats, radius: float) -> Floats:
    """Return the matrix of squared distances, with an error that is negligible relative to `radius`."""
    left, right = left - right[0], right - right[0]
    left_norms, right_norms = np.einsum("ij,ij->i", left, left), np.einsum("ij,ij->i", right, right)
    squared_distances: Floats
    if right_norms.max() > _MAX_CANCELLATION * radius**2:
        squared_distances = cdist(left, right, "sqeuclidean")
    else:
        squared_distances = left @ (-2 * right.T)
        squared_distances += left_norms[:, None]
        squared_distances += right_norms
    return squared_distances


def _label_components(left: Integers, right: Integers, node_count: int) -> Integers:
    graph = coo_array((np.ones(len(left), bool), (left, right)), shape=(node_count, node_count))
    labels: Integers = connected_components(graph, directed=False)[1]
    return labels


def _merge_edges(edges: Pairs) -> Pairs:
    """Return one pair for each checksum in `edges`: itself and the smallest checksum of its component."""
    checksums, nodes = np.unique(edges.ravel(), return_inverse=True)
    labels = _label_components(nodes[::2], nodes[1::2], len(checksums))
    first_indices = np.unique(labels, return_index=True)[1]
    return np.column_stack([checksums, checksums[first_indices[labels]]])
