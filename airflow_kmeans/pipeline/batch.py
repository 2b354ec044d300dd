"""The unit of work of the pipeline: a list of fits, of which each can fail without stopping the others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from airflow_kmeans.errors import KMeansError

State = TypeVar("State")
NextState = TypeVar("NextState")


@dataclass(frozen=True)
class FitBatch(Generic[State]):
    """
    Fits that have reached one stage.

    :param fits: The state of each fit that has not failed, by its position in the original list.
    :param errors: The error of each other fit, by its position.
    """

    fits: Mapping[int, State]
    errors: Mapping[int, KMeansError] = field(default_factory=dict)

    @classmethod
    def from_list(cls, fits: Sequence[State]) -> "FitBatch[State]":
        """Return the batch of `fits`."""
        return cls(dict(enumerate(fits)))

    def map(self, function: Callable[[State], NextState]) -> "FitBatch[NextState]":
        """Return the batch after applying `function` to each fit. A `KMeansError` fails only that fit."""
        fits = {}
        errors = dict(self.errors)
        for position, state in self.fits.items():
            try:
                fits[position] = function(state)
            except KMeansError as error:
                errors[position] = error
        return FitBatch(fits, errors)

    def filter(self, condition: Callable[[State], bool]) -> "FitBatch[State]":
        """Return the fits that meet `condition`, without the failed ones."""
        return FitBatch({position: state for position, state in self.fits.items() if condition(state)})

    def filter_type(self, state_type: type[NextState]) -> "FitBatch[NextState]":
        """Return the fits whose state is a `state_type`, without the failed ones."""
        return FitBatch({position: state for position, state in self.fits.items() if isinstance(state, state_type)})

    def update(self, other: "FitBatch[State]") -> "FitBatch[State]":
        """Return the batch with the states and the errors of `other` in place of its own."""
        fits = {position: state for position, state in self.fits.items() if position not in other.errors}
        return FitBatch({**fits, **other.fits}, {**self.errors, **other.errors})

    def get_only(self) -> State:
        """Return the state of a batch of one fit, or raise its error."""
        for error in self.errors.values():
            raise error
        (state,) = self.fits.values()
        return state


def run_stage(stage: Callable[[FitBatch[State]], FitBatch[NextState]], state: State) -> NextState:
    """Return the result of `stage` for a single fit, or raise its error."""
    return stage(FitBatch.from_list([state])).get_only()
