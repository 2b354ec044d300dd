"""Measures a model's clusters in its source. It only reads, and creates no table."""

import logging
from dataclasses import replace
from datetime import UTC, datetime
from itertools import compress
from typing import Any

import numpy as np

from airflow_kmeans.algorithms.clusters import Assignment
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.relation import PointRelation
from airflow_kmeans.features.space import Space
from airflow_kmeans.features.vector import Part, Vector
from airflow_kmeans.model.model import Model
from airflow_kmeans.report import projection
from airflow_kmeans.report.averages import (
    build_average_aggregates,
    build_source_values,
    compute_median_sample_size,
    map_averages_by_name,
)
from airflow_kmeans.report.data import ReportData, ScatterPoints
from airflow_kmeans.report.extras import scan_extra_encodings
from airflow_kmeans.report.sampling import ScatterSampler
from airflow_kmeans.report.spread import build_spread_aggregates, concatenate_spreads, split_feature_spaces
from airflow_kmeans.report.subsample import is_representative, sample_source
from airflow_kmeans.scans.aggregates import AggregateSet, DenseKey, scan_aggregates
from airflow_kmeans.scans.source import Source

log = logging.getLogger(__name__)

_MAX_INLINE_SCORES = 64


class _UnrepresentativeSampleError(Exception):
    """A sample disagrees with the model: the source has changed, or a few rows dominate a cluster."""


def measure_clusters(db: Connection, model: Model, source: Source) -> ReportData:
    """
    Return the report data of `model` from a sample of `source`, or from all rows if a sample is not accurate enough.

    :raises KMeansError: If `source` has no usable row.
    """
    if sample := sample_source(db, model, source):
        try:
            return _scale_to_all_rows(_measure_rows(db, model, sample, is_sample=True), model)
        except _UnrepresentativeSampleError:
            log.info("The sample's cluster sizes or SSE differ from the model's, so the report reads all rows")
    return _measure_rows(db, model, source, is_sample=False)


def _scale_to_all_rows(report_data: ReportData, model: Model) -> ReportData:
    """Return the `report_data` of a sample with its counts scaled up, and with the exact values that `model` has."""
    sample_size = sum(report_data.sizes)
    averages = dict(report_data.features.averages)
    if model.log_feature_means is not None:  # a sample estimates the mean of a long tail poorly
        names = compress(model.space.dimensions, model.space.is_logarithmic)
        for name, means in zip(names, model.log_feature_means.T, strict=True):
            if name in averages and np.isfinite(means).all():
                averages[name] = averages[name].replace(means=np.r_[means, np.average(means, weights=model.weights)])
    return report_data.replace(
        changed=False,
        sizes=model.sizes,
        sample_size=sample_size,
        features=report_data.features.replace(averages=averages),
        projection=report_data.projection.replace(exact=False),
        off_the_map=round((report_data.off_the_map or 0) * model.rows / sample_size),
    )


def _measure_rows(db: Connection, model: Model, source: Source, *, is_sample: bool) -> ReportData:
    """
    Return the report data of the rows of `source` from three scans: per-cluster sums, the dots, and overall sums.

    :param is_sample: `source` is a sample of about `source.size` rows, which may be others in each scan.
    :raises _UnrepresentativeSampleError: If that sample disagrees with `model`.
    """
    rows = source.build_relation(model.space, model.spec.weight)
    assigned, assignment = _assign_rows(model, rows)
    sampler = ScatterSampler(model, source, assigned, assignment, is_sample=is_sample)
    spaces = split_feature_spaces(model)
    encodings = scan_extra_encodings(db, source, rows, model)
    feature_values = build_source_values(source, model.space.encodings)
    extra_values = build_source_values(source, encodings)
    values = [*feature_values.values(), *extra_values.values()]
    share = source.size / model.rows if is_sample else 1
    sizes, weights = share * np.array(model.sizes, float), share * model.weights
    totals = {"rows": "count()", "weight": rows.total_weight, "cost": f"sum({rows.apply_weight(assignment.cost)})"}

    aggregate_sets: list[AggregateSet[Any]] = [
        AggregateSet(totals | sampler.columns, dict),
        build_average_aggregates(values, rows.weight, assignment.cluster, sizes, weights),
        *(build_spread_aggregates(db, source, rows, space, allows_missing=False) for space in spaces),
        *(
            build_spread_aggregates(db, source, rows, Space.from_encodings([encoding]), allows_missing=True)
            for encoding in encodings
        ),
    ]
    by_cluster = DenseKey(assignment.cluster, model.k, assignment.definitions)
    sums, averages, *spreads = scan_aggregates(
        db, assigned, aggregate_sets, rows.build_settings(len(model.clusters.owners)), by=by_cluster
    )
    if is_sample and not is_representative(model, sums["weight"], sums["cost"].sum()):
        raise _UnrepresentativeSampleError
    if not sums["rows"].any():
        raise KMeansError(f"{source.name} no longer has any of the rows that this model could use.")

    sample = projection.expand_codes(model, spaces, sampler.query_sample(db, sums["distinct"], sums["typical_cost"]))
    aggregate_sets = [
        build_average_aggregates(values, rows.weight, "0", sizes.sum(keepdims=True), weights.sum(keepdims=True)),
        projection.build_projection_aggregates(model, rows, sample),
        sampler.build_off_map_aggregates(sample),
    ]
    settings = {**rows.build_settings(projection.MAX_EXACT_WIDTH), "compile_aggregate_expressions": 0}
    if any(aggregates.columns for aggregates in aggregate_sets):
        overall, axes, off_the_map = scan_aggregates(db, rows, aggregate_sets, settings)
    else:  # an embedding without a profile needs no overall sums
        overall, axes, off_the_map = (aggregates.read({}) for aggregates in aggregate_sets)
    averages = np.concatenate([averages, overall])
    feature_averages = map_averages_by_name(list(feature_values), averages[:, : len(feature_values)])
    extra_averages = map_averages_by_name(list(extra_values), averages[:, len(feature_values) :])
    features = concatenate_spreads(spreads[: len(spaces)])
    extras = spreads[len(spaces) :]
    measured_sizes = sums["rows"].astype(int).tolist()
    return ReportData(
        measured_at=datetime.now(UTC),
        changed=measured_sizes != model.sizes or not np.isclose(sums["cost"].sum(), model.sse, rtol=1e-6, atol=1e-12),
        sizes=measured_sizes,
        features=features.replace(averages=feature_averages),
        extras=concatenate_spreads(extras).replace(averages=extra_averages) if extras else None,
        projection=axes,
        dots=ScatterPoints(
            clusters=sample.clusters.tolist(), components=axes.project_points(sample.points), places=sample.coordinates
        ),
        typical=sample.typical,
        off_the_map=off_the_map,
        has_sampled_medians=bool(values) and sizes.max() > compute_median_sample_size(model.k, len(values)),
    )


def _assign_rows(model: Model, rows: PointRelation) -> tuple[PointRelation, Assignment]:
    """
    Return `rows` and their assignment. With many scores, a join turns the assignment into a column.

    ClickHouse analyzes an alias again at each use, and the report's queries have dozens of uses.
    """
    if len(model.clusters.owners) <= _MAX_INLINE_SCORES:
        return rows, model.clusters.assign(rows)
    point = "_km_joined_point"
    result_alias = "_km_joined"
    joined = replace(rows, vector=Vector((Part(point, rows.vector.width, is_array=True),)))
    assignment = model.clusters.assign(joined, point=point)
    joins = (
        f"ARRAY JOIN [{rows.vector.even_array}] AS {point}\n"
        f"ARRAY JOIN [({assignment.cluster}, {assignment.cost})] AS {result_alias}"
    )
    joined = replace(joined, location=rows.location.replace(table=f"{rows.location.table}\n{joins}"))
    return joined, replace(assignment, cluster=f"({result_alias}.1)", cost=f"({result_alias}.2)")
