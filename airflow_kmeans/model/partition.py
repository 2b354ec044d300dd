"""A version's clusters, reduced to what recognizes them in a later version."""

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.algorithms.prototypes.prototypes import compute_costs
from airflow_kmeans.features.encodings import Array
from airflow_kmeans.features.space import Space
from airflow_kmeans.record import Floats, Record, StoredFloats

# Rows are no members of a cluster if their mean lies beyond this fraction of the way to the next centroid.
_MAX_SPACING_FRACTION = 0.6
# A mode jumps between two categories of about equal frequency, which moves a prototype by up to this many radii.
_MODE_RADII = 1.5
_ROUNDING_TOLERANCE = 1e-9


class Partition(Record):
    """
    The clusters of one version, in that version's `space`.

    :param radii: The typical distance of each cluster's rows from its centroid.
    :param mismatch: As in `Prototypes`. It is all zeros for the other algorithms.
    """

    cluster_ids: list[int]
    space: Space
    centroids: StoredFloats
    radii: StoredFloats
    mismatch: StoredFloats

    def compute_distances(self, points: Floats) -> Floats:
        """Return the distances of shape (clusters, `points`)."""
        distances: Floats = np.sqrt(compute_costs(points, self.centroids, self.mismatch))
        return distances

    def find_nearby(self, means: Floats, *, within_radius: bool = False) -> NDArray[np.bool_]:
        """
        Return, with shape (clusters, `means`), whether rows with each of `means` can be members of each cluster.

        The limit follows from the spacing, because in many dimensions every centroid lies within every radius.

        :param means: A dimension that is NaN is ignored.
        :param within_radius: The mean must also lie within the cluster's radius.
        """
        spacing = self.compute_distances(self.centroids)
        np.fill_diagonal(spacing, np.inf)
        # A mixture's components can share their mean, so one dimension's standard deviation is always allowed.
        min_limits = self.radii * (_MODE_RADII if self.mismatch.any() else len(self.mismatch) ** -0.5)
        limits = _MAX_SPACING_FRACTION * spacing.min(axis=1)
        limits = np.maximum(np.minimum(limits, self.radii) if within_radius else limits, min_limits)
        is_known = ~np.isnan(means).any(axis=0)
        shifts = np.sqrt(compute_costs(means[:, is_known], self.centroids[:, is_known], self.mismatch[is_known]))
        tolerance = _ROUNDING_TOLERANCE * (1 + np.abs(self.centroids).max())
        is_nearby: NDArray[np.bool_] = shifts <= limits[:, None] + tolerance
        return is_nearby

    def can_convert_from(self, space: Space) -> bool:
        """Return True if a point of `space` determines the point of the same row in this partition's space."""
        keeps_lengths = self.space.unit_length or not space.unit_length
        return keeps_lengths and _get_input_signatures(self.space) <= _get_input_signatures(space)


def _get_input_signatures(space: Space) -> set[object]:
    return {
        (
            encoding.feature.model_dump_json(include={"column", "expression", "name", "cycle"}),
            encoding.kind,
            encoding.length if isinstance(encoding, Array) else 0,
        )
        for encoding in space.encodings
    }
