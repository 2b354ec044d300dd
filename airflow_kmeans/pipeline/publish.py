"""The last stage: publish each version, or keep it back."""

import logging
from collections.abc import Callable, Iterator
from functools import cache, partial

from airflow_kmeans.clickhouse.leases import Lease
from airflow_kmeans.model.assessment import has_same_settings
from airflow_kmeans.model.comparison import compute_changed_share, has_same_features
from airflow_kmeans.model.drift import Move
from airflow_kmeans.model.model import Model
from airflow_kmeans.model.policy import Hold, find_hold, is_compared_with
from airflow_kmeans.pipeline.batch import FitBatch
from airflow_kmeans.pipeline.leases import map_under_leases
from airflow_kmeans.pipeline.state import LeasedStep, StoredFit
from airflow_kmeans.registry.labels import count_moves
from airflow_kmeans.registry.name_state import NameState
from airflow_kmeans.registry.publishing import keep_back, publish_version
from airflow_kmeans.registry.store import Store

log = logging.getLogger(__name__)

# The number of earlier publishes whose label changes a version's are compared with.
_COMPARED_PUBLISH_COUNT = 3


def decide(batch: FitBatch[StoredFit]) -> FitBatch[StoredFit]:
    """Set and store `kept_back` for each version in `batch` that should not be published now. Nothing is published."""

    def decide_under_lease(stored: StoredFit, lease: Lease, state: NameState) -> StoredFit:
        return _apply_policy(stored, state, accept=lambda model: model.replace(kept_back=None))

    return map_under_leases(batch, decide_under_lease)


def publish(batch: FitBatch[StoredFit], check_not_stopped: Callable[[], None] = lambda: None) -> FitBatch[StoredFit]:
    """
    Publish each version in `batch` unless it should be kept back, and set its `published` or `kept_back`.

    A version that another run has overtaken gets `overtaken_by` instead. One that was published and then replaced or
    rolled back gets none of the three, and nothing is written.

    :param check_not_stopped: Called under the lease, before the first write. It raises if the run has been stopped.
    """
    return map_under_leases(batch, build_publish_step(check_not_stopped))


def build_publish_step(check_not_stopped: Callable[[], None]) -> LeasedStep:
    """Return `publish` as a step for the fits of one batch, for a caller that holds their lease."""
    return partial(_publish_under_lease, check_not_stopped=cache(check_not_stopped))


def _publish_under_lease(
    stored: StoredFit, lease: Lease, state: NameState, *, check_not_stopped: Callable[[], None]
) -> StoredFit:
    def accept(model: Model) -> Model:
        check_not_stopped()
        log.info("Publishing version %d of %s", model.version, model.name)
        return publish_version(stored.fit.store, lease, state, model)

    return _apply_policy(stored, state, accept)


def _apply_policy(stored: StoredFit, state: NameState, accept: Callable[[Model], Model]) -> StoredFit:
    """Call `accept` with the version or keep it back, depending on the published version of `state`."""
    fit = stored.fit
    model = stored.model
    published = state.load_published(fit.store)
    is_repeated = published and published.run_id == model.run_id and published.version >= model.version
    if published and is_repeated and not state.has_later_family_run:
        return StoredFit(fit, accept(published), is_decided=True)  # an earlier attempt has published it
    if published and model.version in state.history:
        log.info("Version %d was published before, and version %d replaced it", model.version, published.version)
        return StoredFit(fit, model.replace(published=False, kept_back=None), is_decided=True)
    if hold := _find_hold(fit.store, state, model, published):
        model = keep_back(fit.store, state, model.replace(hold_cause=hold.cause), hold.reason)
        log.warning("Version %d of %s is kept back. %s", model.version, model.name, model.kept_back)
        return StoredFit(fit, model, is_decided=True)
    if published and not is_compared_with(model, published) and has_same_features(published, fit.spec, fit.space):
        return StoredFit(fit, model, overtaken_by=published)
    return StoredFit(fit, accept(model), is_decided=True)


def _find_hold(store: Store, state: NameState, model: Model, published: Model | None) -> Hold | None:
    """Read what the policy needs from the registry, and apply it."""
    if state.has_later_family_run:
        return Hold("Its family has had a run on later data, which published no version of this group.")
    if not published:
        return find_hold(model, None)
    return find_hold(
        model,
        published,
        repeats_rollback=any(_is_repeat(store, model, old) for old in _load_rolled_back(store, state, model)),
        label_moves=_iterate_label_moves(store, state, model, published),
    )


def _load_rolled_back(store: Store, state: NameState, model: Model) -> Iterator[Model]:
    """Yield the versions that were replaced by the published, earlier one, and the last that was held for that."""
    withdrawn = {version for version in state.history if version > state.history[-1]}
    if not withdrawn:
        return
    earlier_versions = [version for version in state.stored_versions if version < model.version]
    for version in reversed(earlier_versions):
        if version in withdrawn:
            yield state.load_model(store, version)
        elif version == earlier_versions[-1]:  # it outlasts a rolled-back version that is pruned
            latest = state.load_model(store, version)
            if latest.kept_back and latest.hold_cause == "rollback":
                yield latest


def _is_repeat(store: Store, model: Model, earlier: Model) -> bool:
    """Return True if both versions have the same settings and rows. The fingerprint does not cover the ids."""
    if model.fingerprint != earlier.fingerprint or not has_same_settings(earlier.spec, model.spec):
        return False
    return model.cluster_ids != earlier.cluster_ids or not compute_changed_share(count_moves(store, earlier, model))


def _iterate_label_moves(store: Store, state: NameState, model: Model, published: Model) -> Iterator[tuple[Move, ...]]:
    """Yield the moves of ids from `published` to `model`, and then those of earlier publishes. Each takes a query."""
    yield state.count_moves(store, published, model)
    newer = published
    stored_versions = set(state.stored_versions)
    earlier_versions = [version for version in reversed(state.stack[:-1]) if version in stored_versions]
    for version in earlier_versions[:_COMPARED_PUBLISH_COUNT]:
        older = state.load_model(store, version)
        yield count_moves(store, older, newer)
        newer = older
