"""Detects that a cleared or retried run has reached the model that an earlier attempt stored."""

import logging

import numpy as np

from airflow_kmeans.model.model import Model
from airflow_kmeans.pipeline.state import RUN_SUFFIX_LENGTH, Fit, Selection
from airflow_kmeans.registry.labels import has_outdated_labels

log = logging.getLogger(__name__)

_INPUT_FIELDS = {"spec", "period", "data_date", "space", "fingerprint", "rows", "skipped_rows"}


def find_stored_equivalent(selection: Selection) -> Model | None:
    """Return a version of the same run with the selected clusters, or of its run group with the same input."""
    fit = selection.fit
    model = selection.model
    run_group = model.run_id[:-RUN_SUFFIX_LENGTH]
    versions = {
        version: status.run_id
        for version, status in selection.name_state.versions.items()
        if status.run_id.startswith(run_group)
    }
    for version in (version for version, run_id in versions.items() if run_id == model.run_id):
        stored = selection.name_state.load_model(fit.store, version)
        if sorted(stored.sizes) == sorted(model.sizes) and np.isclose(stored.sse, model.sse, rtol=1e-10, atol=0):
            return stored
    if not (versions and selection.predecessor):
        return None
    stored = selection.name_state.load_model(fit.store, max(versions))
    if not _has_same_input(fit, stored, model):
        return None
    log.info("An earlier attempt stored version %d from the same settings and rows", stored.version)
    return stored


def _has_same_input(fit: Fit, stored: Model, model: Model) -> bool:
    if stored.rows_changed or model.rows_changed or stored.stopped_by == "max_passes":
        return False  # these models also depend on something other than `_INPUT_FIELDS`
    if _serialize_input(stored) != _serialize_input(model):
        return False
    return not has_outdated_labels(fit.store, stored, fit.source)  # the fingerprint does not cover the ids


def _serialize_input(model: Model) -> list[str]:
    return [model.model_dump_json(include=_INPUT_FIELDS), *sorted(map(repr, model.topics.values()))]
