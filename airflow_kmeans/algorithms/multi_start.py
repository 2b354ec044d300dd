"""The search for initial parameters that k-means, k-prototypes and mixtures share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from airflow_kmeans.record import Floats

Parameters = TypeVar("Parameters")

# A swap that lowers the loss by less than this counts as a failure, even if it is accepted.
_SIGNIFICANT_GAIN = 1e-3


@dataclass(frozen=True)
class Trial(Generic[Parameters]):
    """
    Parameters with their loss on some points.

    :param loss: The logarithm of the cost, or the negative mean log-likelihood. Differences have no unit.
    """

    parameters: Parameters
    loss: float

    def is_better(self, other: "Trial[Parameters]", margin: float) -> bool:
        """Return True if the loss is below that of `other` by more than `margin`."""
        return self.loss < other.loss - margin


def convert_to_loss(cost: float) -> float:
    """Return the `Trial.loss` of a non-negative `cost`."""
    return math.log(cost) if cost > 0 else -math.inf


def rank_trials(trials: Iterable[Trial[Parameters]]) -> list[Trial[Parameters]]:
    """Return `trials` by ascending loss, which is rounded so that equal optima keep their order on every machine."""
    return sorted(trials, key=lambda trial: round(trial.loss, 7))


class MultiStartSearch(ABC, Generic[Parameters]):
    """Optimizes several starts on a subsample, improves the best by swaps, and compares those on a larger subsample."""

    #: The number of best starts that are validated, and the number that are improved by swaps. None means all.
    finalist_count: int | None = None
    swapped_count: int | None = 1
    #: A smaller difference in loss is rounding error.
    min_gain = 1e-7

    @abstractmethod
    def generate_trials(self, start_count: int) -> Iterable[Trial[Parameters]]:
        """Return the results of `start_count` independent starts on the search subsample."""

    @abstractmethod
    def propose_swap(self, best: Trial[Parameters], failure_count: int) -> Trial[Parameters] | None:
        """Return `best` with some clusters relocated, or None to stop after `failure_count` swaps without a gain."""

    @abstractmethod
    def validate_parameters(self, parameters: Parameters) -> Trial[Parameters]:
        """Return `parameters` optimized on the validation subsample."""

    @abstractmethod
    def validate_published(self, centroids: Floats) -> Trial[Parameters] | None:
        """Return the published `centroids` optimized on the validation subsample, or None if they are unusable."""

    def find_finalists(self, start_count: int, swap_count: int) -> list[Parameters]:
        """Return the best parameters of `start_count` starts, after up to `swap_count` swaps each."""
        trials = rank_trials(self.generate_trials(start_count))[: self.finalist_count]
        trials[: self.swapped_count] = [self._run_swaps(trial, swap_count) for trial in trials[: self.swapped_count]]
        return [trial.parameters for trial in trials]

    def choose_finalist(
        self, finalists: Sequence[Parameters], published: Floats | None, margin: float
    ) -> tuple[Parameters, bool]:
        """
        Return the best validated parameters of `finalists` and `published`, and True if they are the published.

        :param margin: A finalist replaces `published` only if its loss is lower by this.
        """
        best = self.validate_parameters(finalists[0])
        for trial in map(self.validate_parameters, finalists[1:]):
            if trial.is_better(best, self.min_gain):
                best = trial
        incumbent = None if published is None else self.validate_published(published)
        if incumbent and not best.is_better(incumbent, max(margin, _SIGNIFICANT_GAIN)):
            return incumbent.parameters, True
        return best.parameters, False

    def _run_swaps(self, best: Trial[Parameters], swap_count: int) -> Trial[Parameters]:
        failure_count = 0
        for _ in range(swap_count):
            trial = self.propose_swap(best, failure_count) if best.loss > -math.inf else None
            if trial is None:
                break
            if not trial.is_better(best, _SIGNIFICANT_GAIN):
                failure_count += 1
            if trial.is_better(best, self.min_gain):
                best = trial
        return best
