"""The input and the result of the rules for K."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from airflow_kmeans.algorithms.selection.gaps import Gaps
from airflow_kmeans.algorithms.selection.scores import Candidate
from airflow_kmeans.record import Record


class Choice(Record):
    """The chosen K and the reason for it. `clear` is false where no K stands out."""

    k: int
    reason: str
    clear: bool


@dataclass(frozen=True)
class Search:
    """
    The results of every K that was tried.

    :param baseline: The SSE at K=1, so that the curve can bend at the smallest candidate too.
    :param gaps: For each K above 1. Empty where they cannot be sought.
    """

    candidates: Sequence[Candidate]
    baseline: float
    gaps: Mapping[int, Gaps]

    def get_scores(self, name: str) -> dict[int, float]:
        """Return the field `name` of `Candidate`, for each K that has it."""
        values = {candidate.k: getattr(candidate, name) for candidate in self.candidates}
        return {k: value for k, value in values.items() if value is not None}

    def compute_explained_share(self, k: int) -> float:
        """Return the share of the baseline that `k` removes, or 1 if a custom distance leaves that undefined."""
        return 1 - self.get_scores("sse")[k] / self.baseline if 0 < self.baseline < math.inf else 1
