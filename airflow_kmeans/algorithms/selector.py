"""Applies the spec's rule for K to scored solutions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from airflow_kmeans.algorithms.base import Algorithm
from airflow_kmeans.algorithms.scoring import Solution
from airflow_kmeans.algorithms.selection.gaps import Gaps, find_gaps
from airflow_kmeans.algorithms.selection.rules import choose_k
from airflow_kmeans.algorithms.selection.scores import Candidate
from airflow_kmeans.algorithms.selection.search import Choice

# How much better a K might score on all rows than on the sample, relative to the other Ks.
_SAMPLING_ERROR = 0.005


@dataclass(frozen=True)
class KSelector:
    """The arguments of `choose_k`."""

    candidates: Sequence[Candidate]
    baseline: float
    rule: str
    incumbent_k: int | None
    gaps: Mapping[int, Gaps]

    @classmethod
    def build(cls, algorithm: Algorithm, solutions: Sequence[Solution], incumbent_k: int | None) -> "KSelector":
        """Return the selector among the scored `solutions`, in which `incumbent_k` has an advantage."""
        # Codes have no order in which to find a gap, and a mixture is judged by its BIC.
        uses_gaps = not (algorithm.preparation.space.is_code.any() or solutions[0].clusters.has_density)
        centroids = {solution.k: solution.clusters.centroids for solution in solutions}
        gaps = find_gaps(algorithm.sample, centroids) if uses_gaps and len(solutions) > 1 else {}
        candidates = [solution.candidate for solution in solutions if solution.candidate]
        return cls(candidates, solutions[0].summary.baseline, algorithm.spec.choose_k, incumbent_k, gaps)

    def choose(self) -> Choice:
        """Return the chosen K."""
        return choose_k(self.candidates, self.baseline, self.rule, self.incumbent_k, self.gaps)

    def find_possible_winners(self) -> set[int]:
        """Return the Ks that are chosen if any one candidate scores slightly better than its estimate."""
        winners = set()
        for index, candidate in enumerate(self.candidates):
            candidates = [*self.candidates[:index], _apply_optimistic_bound(candidate), *self.candidates[index + 1 :]]
            winners.add(choose_k(candidates, self.baseline, self.rule, self.incumbent_k, self.gaps).k)
        return winners


def _apply_optimistic_bound(candidate: Candidate) -> Candidate:
    factor = 1 + _SAMPLING_ERROR
    return candidate.replace(
        sse=candidate.sse / factor,
        calinski_harabasz=candidate.calinski_harabasz and candidate.calinski_harabasz * factor,
        silhouette=candidate.silhouette and candidate.silhouette * factor,
    )
