"""Runs a step for the fits of a batch under the leases on their names, with one insert for each table."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import TypeVar

from airflow_kmeans.clickhouse.leases import Lease
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.pipeline.batch import FitBatch
from airflow_kmeans.pipeline.state import Selection, StoredFit
from airflow_kmeans.registry.name_state import NameState, load_states_for_update
from airflow_kmeans.registry.store import get_lease_name

State = TypeVar("State", Selection, StoredFit)
NextState = TypeVar("NextState")


def map_under_leases(
    batch: FitBatch[State], step: Callable[[State, Lease, NameState], NextState]
) -> FitBatch[NextState]:
    """
    Apply `step` to each fit, with the state of its name. The groups of a family share a lease and its statements.

    A failed insert fails all fits that share it.
    """
    fits_by_lease: defaultdict[tuple[str, int], dict[int, State]] = defaultdict(dict)
    occurrences: Counter[str] = Counter()  # two fits of one name cannot share a state
    for position, state in batch.fits.items():
        name = state.model.name
        occurrences[name] += 1
        fits_by_lease[get_lease_name(name), occurrences[name]][position] = state
    results: FitBatch[NextState] = FitBatch({}, batch.errors)
    for fits in fits_by_lease.values():
        try:
            results = results.update(_map_under_lease(FitBatch(fits), step))
        except KMeansError as error:
            results = results.update(FitBatch({}, dict.fromkeys(fits, error)))
    return results


def _map_under_lease(
    batch: FitBatch[State], step: Callable[[State, Lease, NameState], NextState]
) -> FitBatch[NextState]:
    states = list(batch.fits.values())
    store = states[0].fit.store
    loaded = [state.fit.published for state in states]
    loaded += [state.predecessor if isinstance(state, Selection) else state.model for state in states]
    with store.acquire_lease(states[0].model.name) as lease, store.collect_inserts(lease):
        name_states = load_states_for_update(store, [state.model for state in states], loaded)
        return batch.map(lambda state: step(state, lease, name_states[state.model.name]))
