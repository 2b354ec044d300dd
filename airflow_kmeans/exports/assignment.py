"""The graph that assigns points to clusters. It computes the same scores as the SQL of each `Clusters` class."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from airflow_kmeans.algorithms.balanced.clusters import OffsetCentroids
from airflow_kmeans.algorithms.clusters import Clusters
from airflow_kmeans.algorithms.gaussian.mixture import Mixture
from airflow_kmeans.algorithms.kmeans.centroids import Centroids
from airflow_kmeans.algorithms.kmeans.distances import Distance
from airflow_kmeans.algorithms.kmeans.distances.cosine import Cosine
from airflow_kmeans.algorithms.kmeans.distances.euclidean import Euclidean
from airflow_kmeans.algorithms.kmeans.distances.great_circle import EARTH_DIAMETER_KM, GreatCircle
from airflow_kmeans.algorithms.kmeans.distances.manhattan import Manhattan
from airflow_kmeans.algorithms.prototypes.prototypes import Prototypes
from airflow_kmeans.algorithms.ward.hierarchy import Hierarchy
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.graph import Tensor
from airflow_kmeans.record import Floats

# Bounds the differences that the runtime holds in memory for each row.
_MAX_VALUES_PER_BLOCK = 256
_ARCSINE_ITERATIONS = 4


class GraphAssignment(NamedTuple):
    """For each row, the index of its lowest score and the distance that users see."""

    score_index: Tensor
    distance: Tensor


class _DistanceGraph(NamedTuple):
    """The ONNX operator that reduces differences to a cost, and the conversion of that to a distance."""

    reduction: str
    convert_cost: Callable[[Tensor], Tensor]


def build_assignment_graph(clusters: Clusters, points: Tensor) -> GraphAssignment:
    """Return the assignment of `points`, of shape (rows, dimensions). Raise `KMeansError` if there is no graph."""
    if type(clusters) not in _BUILDERS:
        raise KMeansError(f"Clusters of the class {type(clusters).__name__} have no ONNX graph.")
    return _BUILDERS[type(clusters)](clusters, points)


def _assign_to_centroids(clusters: Centroids, points: Tensor) -> GraphAssignment:
    reduction, convert_cost = _get_distance_graph(clusters.distance)
    scores = _compare_with_vectors(points, clusters.vectors, lambda differences: differences.reduce(reduction, 2))
    index = _find_first_minimum(scores + clusters.offsets if isinstance(clusters, OffsetCentroids) else scores)
    # The cost is measured again, because a score may include an offset, or belong to a cell of the cluster.
    centroids = index.look_up(clusters.owners).look_up(clusters.centroids)
    return GraphAssignment(index, convert_cost((points - centroids).reduce(reduction, 1)))


def _assign_to_prototypes(clusters: Prototypes, points: Tensor) -> GraphAssignment:
    def compute_costs(differences: Tensor) -> Tensor:
        costs: Tensor = (differences * (clusters.mismatch == 0).astype(float)).reduce("ReduceSumSquare", 2)
        is_different = (~differences.equals(0.0)).cast_to_float()
        # As in SQL, mismatches of equal cost are counted before they are multiplied, so that ties are exact.
        for amount in np.unique(clusters.mismatch[clusters.mismatch > 0]):
            costs += (is_different * (clusters.mismatch == amount).astype(float)).reduce("ReduceSum", 2) * amount
        return costs

    scores = _compare_with_vectors(points, clusters.centroids[clusters.owners], compute_costs)
    return GraphAssignment(_find_first_minimum(scores), scores.reduce("ReduceMin", 1))


def _assign_to_components(mixture: Mixture, points: Tensor) -> GraphAssignment:
    squared_distances = []
    for mean, whitening in zip(mixture.means, mixture.whitening, strict=True):
        whitened = (points - mean) * whitening if mixture.is_diagonal else (points - mean) @ whitening.T
        squared_distances.append(whitened.reduce("ReduceSumSquare", 1, keep_axis=True))
    scores = points.graph.concatenate(squared_distances) + points @ mixture.coefficients.T + mixture.intercepts
    index = _find_first_minimum(scores)
    excess = scores.reduce("ReduceMin", 1) - index.look_up(mixture.min_scores)
    return GraphAssignment(index, excess.apply("Max", 0.0).apply("Sqrt"))


def _compare_with_vectors(points: Tensor, vectors: Floats, compute_costs: Callable[[Tensor], Tensor]) -> Tensor:
    """
    Return the costs of shape (rows, `vectors`). A matrix product would be faster, but cancels far from the origin.

    :param compute_costs: Reduces the last axis of differences with the shape (rows, some vectors, dimensions).
    """
    block_size = max(1, _MAX_VALUES_PER_BLOCK // vectors.shape[1])
    rows = points.insert_axis(1)
    blocks = (vectors[start : start + block_size] for start in range(0, len(vectors), block_size))
    return points.graph.concatenate([compute_costs(rows - block) for block in blocks])


def _find_first_minimum(scores: Tensor) -> Tensor:
    return scores.apply("ArgMin", axis=1, keepdims=0)


def _get_distance_graph(distance: Distance) -> _DistanceGraph:
    if type(distance) not in _DISTANCES:
        raise KMeansError(
            f"The {type(distance).__name__.lower()} distance is defined only in SQL, so it has no ONNX graph."
        )
    return _DISTANCES[type(distance)]


def _convert_to_arc(squared_chords: Tensor) -> Tensor:
    """Return great-circle distances. onnxruntime has no `Asin` for doubles, so this iterates with cubic convergence."""
    squared_sine = (squared_chords / EARTH_DIAMETER_KM**2).apply("Min", 1.0)
    sine, cosine = squared_sine.apply("Sqrt"), abs(squared_sine - 1.0).apply("Sqrt")
    angle = sine * (math.pi / 2)
    for _ in range(_ARCSINE_ITERATIONS):
        angle += sine * angle.compute_cosine() - cosine * angle.apply("Sin")  # the sine of the remaining error
    return angle * EARTH_DIAMETER_KM


# Both tables are by exact class, so that a subclass with other scores is refused and not exported wrongly.
_DISTANCES: dict[type[Distance], _DistanceGraph] = {
    Euclidean: _DistanceGraph("ReduceSumSquare", lambda cost: cost.apply("Sqrt")),
    Cosine: _DistanceGraph("ReduceSumSquare", lambda cost: cost / 2.0),
    GreatCircle: _DistanceGraph("ReduceSumSquare", _convert_to_arc),
    Manhattan: _DistanceGraph("ReduceL1", lambda cost: cost),
}
_BUILDERS: dict[type[Clusters], Callable[[Any, Tensor], GraphAssignment]] = {
    Centroids: _assign_to_centroids,
    OffsetCentroids: _assign_to_centroids,
    Hierarchy: _assign_to_centroids,
    Prototypes: _assign_to_prototypes,
    Mixture: _assign_to_components,
}
