"""Counts the rows that a new model's clusters share with those of an earlier version, whatever its features."""

import logging

import numpy as np

from airflow_kmeans.algorithms.base import UpdateAggregates
from airflow_kmeans.algorithms.statistics import CrossTable
from airflow_kmeans.clickhouse.failures import PermanentQueryError
from airflow_kmeans.features.inputs import build_input_sql
from airflow_kmeans.features.space import normalize_vectors
from airflow_kmeans.model.comparison import has_same_features
from airflow_kmeans.model.model import Model
from airflow_kmeans.pipeline.evaluation import build_scan_options
from airflow_kmeans.pipeline.state import Fit
from airflow_kmeans.registry.lineage import cross_tabulate_labels
from airflow_kmeans.scans.assignment import ClusterRequest, EarlierVersion, ScanOptions, assign_rows

log = logging.getLogger(__name__)


def can_convert_centroids(fit: Fit, earlier: Model) -> bool:
    """Return True if a centroid of `fit` converts to the mean of its rows in the space of `earlier`."""
    return has_same_features(earlier, fit.spec, fit.space) and earlier.space.outliers == fit.space.outliers


def scan_cross_table(fit: Fit, model: Model, earlier: Model) -> CrossTable | None:
    """Return how the rows divide between `earlier` and `model`, or None if `earlier` has a label for none of them."""
    if can_convert_centroids(fit, earlier):
        options = build_scan_options(fit, earlier)
        return assign_rows(fit.db, fit.relation, [ClusterRequest(model.clusters)], options)[0].cross_table
    try:
        cross_table = _scan_in_both_spaces(fit, model, earlier)
    except PermanentQueryError as error:  # as when a column was dropped, or has another type
        log.info("The features of version %d cannot be evaluated on the new rows. %s", earlier.version, error)
        cross_table = None
    if not _has_shared_rows(cross_table):
        cross_table = cross_tabulate_labels(fit.store, fit.source, model, earlier)
    return cross_table if _has_shared_rows(cross_table) else None


def _has_shared_rows(cross_table: CrossTable | None) -> bool:
    return bool(cross_table and any(source >= 0 for source, _, _ in cross_table.cells))


def _scan_in_both_spaces(fit: Fit, model: Model, earlier: Model) -> CrossTable:
    """Scan the run's source, or the user's table if the snapshot lacks an input of `earlier`."""
    space = earlier.space
    has_inputs = all(build_input_sql(encoding.feature) in fit.source.types for encoding in space.encodings)
    source = fit.source if has_inputs else fit.plan.origin
    point, valid = space.build_point(source.read), space.build_valid_sql(source.read)
    aggregates = UpdateAggregates({"points": point.aggregate("sum", valid), "rows": f"countIf({valid})"})
    (statistics,) = assign_rows(
        fit.db,
        source.build_relation(fit.space, fit.spec.weight),
        [ClusterRequest(model.clusters, aggregates)],
        ScanOptions(earlier=EarlierVersion(earlier.version, earlier.clusters, point, valid, centroids=None)),
    )
    assert statistics.cross_table
    means = statistics.sums["points"] / np.maximum(statistics.sums["rows"], 1)[:, None]
    means = normalize_vectors(means) if space.unit_length else means
    return statistics.cross_table.replace(earlier_means=np.where(space.is_code, np.nan, means))
