"""The seventh stage: write each row's cluster, if the spec has an `id_column`."""

import logging

from airflow_kmeans.pipeline.batch import FitBatch
from airflow_kmeans.pipeline.state import StoredFit
from airflow_kmeans.registry.labels import is_labeled, write_labels

log = logging.getLogger(__name__)


def label(batch: FitBatch[StoredFit]) -> FitBatch[StoredFit]:
    """Write the labels of each version whose spec asks for them, unless they are complete already."""
    return batch.map(_label_fit)


def _label_fit(stored: StoredFit) -> StoredFit:
    fit, model = stored.fit, stored.model
    if fit.spec.id_column and not is_labeled(fit.store, model):
        write_labels(fit.store, model, fit.source)
        log.info("Labelled the rows of version %d", model.version)
    return stored
