"""Stores and loads report data."""

import logging

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.model.model import Model
from airflow_kmeans.registry.reports import find_report_json, save_report_json
from airflow_kmeans.registry.store import Store
from airflow_kmeans.report.data import ReportData
from airflow_kmeans.report.history import query_moves
from airflow_kmeans.report.measure import measure_clusters
from airflow_kmeans.scans.source import Source, open_training_source, use_database

log = logging.getLogger(__name__)


def measure_and_store_report(store: Store, model: Model, source: Source | None = None) -> ReportData:
    """
    Measure, store and return the report data of `model`.

    :param source: The rows of the model's run. If None, the current source is read, and the data is stored only if its
        rows are unchanged and the user may write.
    :raises KMeansError: If the source cannot be read, or if `source` is given and the write fails.
    """
    log.info("Measuring the clusters of %s for the report", model.name)
    store = store.with_connection(store.db.with_limits(model.spec.execution))
    spec = model.spec.replace(source=model.source)
    with use_database(store.db, model.lookup_database):
        measured_source = source or open_training_source(store.db, spec, model.period)
        report_data = measure_clusters(store.db, model, measured_source)
        if report_data.sample_size and not source:  # a sample does not reveal a few added or deleted rows
            row_count = store.db.query_row(measured_source.build_select({"rows": "count()"}))["rows"]
            report_data = report_data.replace(changed=row_count != model.rows + model.skipped_rows)
    report_data = report_data.replace(moves=query_moves(store, model))
    try:
        if source or not report_data.changed:
            save_report_json(store, model, report_data.model_dump_json())
    except KMeansError as error:
        if source:
            raise
        log.info("The report data was not stored, so the next report measures again. %s", error)
    return report_data


def load_report_data(store: Store, model: Model) -> ReportData | None:
    """Return the stored report data of `model`, if any. Typical rows are omitted unless the spec has `show_rows`."""
    stored_json = find_report_json(store, model)
    if stored_json is None:
        return None
    report_data = ReportData.model_validate_json(stored_json)
    return report_data if model.spec.profile.show_rows else report_data.replace(typical=None)
