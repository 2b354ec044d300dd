"""The steps of a fit, and the rules that end them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from airflow_kmeans.record import Floats

#: Why the steps ended. Those in `CONVERGED` mean that they converged.
StopRule = Literal["moved_threshold", "no_improvement", "cycle", "max_iterations", "max_passes"]
CONVERGED = ("moved_threshold", "no_improvement")


@dataclass(frozen=True)
class Step:
    """
    The parameters after `number` steps, with a row for each cluster that begins with its centroid.

    :param previous: The parameters by which the last step assigned the rows, at a cost of `sse`.
    :param moved: The number of rows that changed cluster in that step, if they were counted.
    :param refilled: The number of clusters that were empty.
    :param improvement: The gain of its update: a share of the cost, or for a mixture the mean log-likelihood.
    """

    number: int
    parameters: Floats
    previous: Floats | None = None
    moved: int | None = None
    sse: float | None = None
    refilled: int = 0
    improvement: float | None = None

    def __str__(self) -> str:
        moved = "" if self.moved is None else f"{self.moved:,} points moved, "
        refilled = f", {self.refilled} empty clusters refilled" if self.refilled else ""
        return f"k={len(self.parameters)} step {self.number}: {moved}SSE {self.sse:,.10g}{refilled}"


@dataclass(frozen=True)
class StopCriteria:
    """
    When the steps end.

    :param tolerance: They end once a step's improvement is below this.
    :param moved_threshold: If set, they end instead once fewer rows than this change cluster.
    :param keeps_input: The parameters have converged on the sample, so a step only corrects the sampling error. The
        last step's update is then discarded, and its scan gives the exact statistics of the result.
    :param tolerance_per_cluster: K times this is the tolerance where it is larger: a costly step must gain more.
    """

    tolerance: float
    max_iterations: int
    moved_threshold: float | None = None
    keeps_input: bool = False
    tolerance_per_cluster: float = 0

    def get_stop_rule(self, step: Step, step_before: Step | None = None) -> StopRule | None:
        """Return the rule by which no step follows `step`, if any. A cycle is detected only with `step_before`."""
        tolerance = max(self.tolerance, self.tolerance_per_cluster * len(step.parameters))
        if self.moved_threshold:
            if not step.refilled and step.moved is not None and step.moved < self.moved_threshold:
                return "moved_threshold"
        elif not step.refilled and step.improvement is not None and step.improvement < tolerance:
            return "no_improvement"
        if step_before and _reverts_step(step, step_before):
            return "cycle"
        return "max_iterations" if step.number >= self.max_iterations else None


def _reverts_step(step: Step, step_before: Step) -> bool:
    """Return True if `step` undoes `step_before`. Under a custom distance that can repeat indefinitely."""
    if not step.moved or step_before.previous is None:
        return False
    rounding = 1e-9 * np.abs(step.parameters - step_before.parameters).max()
    return np.allclose(step.parameters, step_before.previous, rtol=1e-14, atol=rounding)
