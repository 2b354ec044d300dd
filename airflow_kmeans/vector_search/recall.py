"""How many cells a search must probe to find a given share of the true nearest neighbours."""

import math

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.record import Record

DEFAULT_TOP = 10
DEFAULT_RECALL = 0.95
#: The values of `top` for which recall is measured. A search uses the smallest that is at least its own.
MEASURED_TOPS = (1, 3, 10, 30, 100)
# A one-sided 95% confidence bound, so that sampling error rarely makes searches miss their recall.
_STANDARD_ERRORS = 1.65
_CURVE_LENGTH = 100


class RecallCurves(Record):
    """For each of `MEASURED_TOPS`, a lower bound on the recall at each number of `probes`."""

    probes: list[int] = []
    recalls: dict[int, list[float]] = {}

    @classmethod
    def from_ranks(cls, ranks: NDArray[np.int64]) -> "RecallCurves":
        """Return the curves for `ranks`, which counts the nearer cells for each query and each true neighbor."""
        if not ranks.size:
            return cls()
        probes = _select_probe_counts(ranks.max() + 1)

        def compute_lower_bounds(top: int) -> list[float]:
            recalls = (ranks[:, :top, None] < probes).mean(axis=1)
            margin = (_STANDARD_ERRORS * recalls.std(axis=0) + len(recalls) ** -0.5 / top) / len(recalls) ** 0.5
            return list((recalls.mean(axis=0) - margin).round(4))

        return cls(probes=probes.tolist(), recalls={top: compute_lower_bounds(top) for top in MEASURED_TOPS})

    def take_minimum(self, other: "RecallCurves") -> "RecallCurves":
        """Return the pointwise minimum of both sets of curves. Curves without measurements are ignored."""
        if not (self.probes and other.probes):
            return self if self.probes else other
        probes = _select_probe_counts(max(self.probes[-1], other.probes[-1]))

        def resample_curve(curves: RecallCurves, top: int) -> NDArray[np.float64]:
            return np.array(curves.recalls[top])[np.searchsorted(curves.probes, probes, side="right") - 1]

        recalls = {
            top: np.minimum(resample_curve(self, top), resample_curve(other, top)).tolist() for top in MEASURED_TOPS
        }
        return RecallCurves(probes=probes.tolist(), recalls=recalls)

    def get_probe_count(self, top: int, recall: float, cell_count: int) -> int:
        """Return the cells to probe for `top` hits at `recall`, or `cell_count` if no measurement reaches it."""
        measured = next((measured_top for measured_top in MEASURED_TOPS if measured_top >= top), MEASURED_TOPS[-1])
        curve = zip(self.probes, self.recalls.get(measured, ()), strict=True)
        probe_count = next((probes for probes, reached in curve if reached >= recall), cell_count)
        return min(cell_count, probe_count * math.ceil(top / measured))


def _select_probe_counts(maximum: int) -> NDArray[np.int64]:
    return np.unique(np.geomspace(1, maximum, _CURVE_LENGTH).round()).astype(np.int64)
