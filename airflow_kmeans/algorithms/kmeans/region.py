"""
The bound behind skipping.

While each centroid stays within a ball around its anchor, a row can only join a cluster whose ball comes nearer to it
than the far side of every other ball. Those clusters are the row's candidates.
"""

from dataclasses import dataclass

import numpy as np

from airflow_kmeans.record import Floats

#: Candidates are listed from this K, because looking up a centroid takes as long as measuring several.
CANDIDATES_FROM_K = 32


@dataclass(frozen=True)
class Region:
    """A ball for each centroid, with its center in `anchors` and its radius in `radii`."""

    anchors: Floats
    radii: Floats

    def covers(self, *centroid_sets: Floats | None) -> bool:
        """Return True if each of `centroid_sets`, apart from None, lies within the balls."""
        return all(
            centroids.shape == self.anchors.shape
            and (np.linalg.norm(centroids - self.anchors, axis=1) <= self.radii).all()
            for centroids in centroid_sets
            if centroids is not None
        )
