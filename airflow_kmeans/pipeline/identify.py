"""The sixth stage: give each model its version and the cluster ids that it continues, and store it."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np

from airflow_kmeans.clickhouse.leases import Lease
from airflow_kmeans.model.advice import build_warnings
from airflow_kmeans.model.identity import assign_cluster_ids
from airflow_kmeans.model.model import Model
from airflow_kmeans.pipeline.batch import FitBatch
from airflow_kmeans.pipeline.cross_tables import scan_cross_table
from airflow_kmeans.pipeline.leases import map_under_leases
from airflow_kmeans.pipeline.reruns import find_stored_equivalent
from airflow_kmeans.pipeline.state import LeasedStep, Selection, StoredFit
from airflow_kmeans.registry.lineage import find_predecessor
from airflow_kmeans.registry.name_state import NameState, load_state_for_update
from airflow_kmeans.registry.publishing import keep_back
from airflow_kmeans.registry.runs import flush_runs
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import delete_clusters, save_drift, save_models

log = logging.getLogger(__name__)


def identify(batch: FitBatch[Selection], next_step: LeasedStep | None = None) -> FitBatch[StoredFit]:
    """
    Store each model of `batch` as a new version. A repeated attempt that reaches a stored model returns that version.

    :param next_step: Runs under the same lease for each new version that needs no labels.
    """
    results = batch.map(_reuse_equivalent)
    while (pending := results.filter_type(Selection)).fits:
        selection = next(iter(pending.fits.values()))
        if not next_step or any(selection.fit.spec.id_column for selection in pending.fits.values()):
            flush_runs(selection.fit.store)  # the record protects the unpublished version from pruning
        attempts = map_under_leases(pending, partial(_store_version, next_step=next_step))
        results = results.update(attempts.map(_scan_if_outdated))
    return FitBatch(results.filter_type(StoredFit).fits, results.errors)


def rematch(batch: FitBatch[StoredFit]) -> FitBatch[StoredFit]:
    """
    Make each stored version of `batch` continue the one that has overtaken it.

    The ids of a stored version never change. If it needs others, it is kept back, and stored again as a new version.
    """
    return batch.map(_rematch_fit)


def _reuse_equivalent(selection: Selection) -> Selection | StoredFit:
    equivalent = find_stored_equivalent(selection)
    return StoredFit(selection.fit, equivalent) if equivalent else selection


def _store_version(
    selection: Selection, lease: Lease, state: NameState, *, next_step: LeasedStep | None
) -> Selection | StoredFit:
    """Return the stored version, or else `selection` with the other predecessor that a concurrent run has given it."""
    fit = selection.fit
    predecessor = find_predecessor(fit.store, state)
    if predecessor and not (selection.predecessor and selection.predecessor.version == predecessor.version):
        return replace(selection, predecessor=predecessor)
    model = _number_model(selection, state)
    lease.check()
    _save_version(fit.store, state, model)
    log.info("Stored version %d of %s, with K=%d", model.version, model.name, model.k)
    stored = StoredFit(fit, model)
    return next_step(stored, lease, state.with_new_version(model)) if next_step and not fit.spec.id_column else stored


def _scan_if_outdated(attempt: Selection | StoredFit) -> Selection | StoredFit:
    """Compare a selection with its new predecessor, so that both agree on the ids. The scan needs no lease."""
    if isinstance(attempt, StoredFit):
        return attempt
    assert attempt.predecessor
    return replace(attempt, cross_table=scan_cross_table(attempt.fit, attempt.model, attempt.predecessor))


def _number_model(selection: Selection, state: NameState) -> Model:
    """Return the selected model with its version, cluster ids, names and warnings."""
    model = assign_cluster_ids(
        selection.model,
        selection.predecessor,
        selection.cross_table,
        state.next_cluster_id,
        selection.sample,
        state.cluster_names.get("", {}),
    )
    model = model.replace(version=state.next_version)
    row_count = selection.fit.plan.preparation.row_counts.rows
    warnings = build_warnings(model, selection.predecessor, selection.sample, row_count)
    for warning in warnings:
        log.warning("%s", warning)
    return state.attach_names(model.replace(warnings=[*model.warnings, *warnings]))


def _save_version(store: Store, state: NameState, model: Model) -> None:
    if state.has_orphan_clusters:
        delete_clusters(store, model.name, model.version)
    save_models(store, [model])


def _rematch_fit(stored: StoredFit) -> StoredFit:
    fit = stored.fit
    model = stored.model
    published = stored.overtaken_by
    assert published
    log.info("Version %d was published meanwhile, so the model is measured against that", published.version)
    cross_table = scan_cross_table(fit, model, published)
    with fit.store.acquire_lease(model.name) as lease:
        state = load_state_for_update(fit.store, model)
        named_ids = state.cluster_names.get("", {})
        matched = assign_cluster_ids(model, published, cross_table, state.next_cluster_id, named_ids=named_ids)
        matched = matched.replace(kept_back=None)
        lease.check()
        has_same_order = np.array_equal(matched.scaled_centroids, model.scaled_centroids)
        if has_same_order and matched.cluster_ids == model.cluster_ids:
            save_drift(fit.store, matched)
            return StoredFit(fit, matched)
        matched = state.attach_names(matched.replace(version=state.next_version))
        _save_version(fit.store, state, matched)
        reason = f"Version {matched.version} is the same model with the ids of version {published.version}."
        keep_back(fit.store, state, model, reason)
    return StoredFit(fit, matched)
