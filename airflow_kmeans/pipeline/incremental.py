"""
Part of `prepare`: plans a run on a large, partitioned source.

If stored aggregates show that the published clusters can stay, the run reads only the other partitions. Otherwise it
reads all rows as any run does, and its two scans store the aggregates of each partition.
"""

import logging
from dataclasses import replace

from airflow_kmeans.clickhouse.failures import PermanentQueryError
from airflow_kmeans.features.encodings import Encoding
from airflow_kmeans.features.preparation import continue_encodings
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.model.model import Model
from airflow_kmeans.model.partition_reuse import PartitionReuse
from airflow_kmeans.pipeline.assess import assess_published, calibrate_sample
from airflow_kmeans.pipeline.evaluation import compute_sample_statistics
from airflow_kmeans.pipeline.partition_statistics import SplitStatistics
from airflow_kmeans.pipeline.planning import (
    StartedRun,
    build_fit,
    can_keep_clusters,
    complete_plan,
    get_min_usable_share,
    pin_clusters,
    plan_fit,
    plan_training,
    profile_rows,
    split_into_days,
)
from airflow_kmeans.pipeline.reuse import PartitionedSource
from airflow_kmeans.pipeline.state import Fit, Training
from airflow_kmeans.registry.name_state import NameState
from airflow_kmeans.registry.partitions import save_aggregates
from airflow_kmeans.scans.incremental_profile import IncrementalProfiler
from airflow_kmeans.scans.partitions import NotReusableError
from airflow_kmeans.scans.preparation import SourceProfiler
from airflow_kmeans.scans.slots import SlotProfiler
from airflow_kmeans.spec import KMeansSpec

log = logging.getLogger(__name__)

#: A source of at most this many rows is read whole, which is faster than the statements that reuse takes.
MAX_ROWS_WITHOUT_REUSE = 100_000


def plan_by_partition(
    run: StartedRun, profiler: SourceProfiler, encodings: list[Encoding], name_state: NameState
) -> Training:
    """Run `plan_training`, or reach its result from stored aggregates. The plan says which partitions were reused."""
    source, period = profiler.source, run.request.period
    if source.size <= MAX_ROWS_WITHOUT_REUSE:
        return plan_training(run, profiler, encodings, name_state)
    days = split_into_days(source, period, run.started_at)
    try:
        partitioned = PartitionedSource.open(run.store, source, profiler.spec, period, days)
    except NotReusableError as error:
        reuse = PartitionReuse(reasons=[str(error)])
        log.info("%s", reuse.describe())
        return _update_plan(plan_training(run, profiler, encodings, name_state), partition_reuse=reuse)
    try:
        return _plan_from_aggregates(run, partitioned, encodings, name_state)
    except NotReusableError as error:
        reuse = PartitionReuse(scanned_count=len(partitioned.listing.partitions), reasons=[str(error)])
    log.info("%s", reuse.describe())
    return _update_plan(_plan_from_all_rows(run, partitioned, encodings, name_state), partition_reuse=reuse)


def _plan_from_all_rows(
    run: StartedRun, partitioned: PartitionedSource, encodings: list[Encoding], name_state: NameState
) -> Training:
    profiler = SlotProfiler(run.store.db, partitioned.source, partitioned.spec, slots=partitioned.build_slots())
    profiled = profile_rows(run, profiler, encodings, name_state, partitioned.days)
    profiled, totals = partitioned.split_profile(profiled, profiler.slots)
    profiles = partitioned.confirm_profiles(profiled.profile, totals)
    fit, sample = plan_fit(run, profiler, profiled, name_state)
    save_aggregates(run.store, partitioned.spec.name, run.run_id, profiles)
    training = complete_plan(run, fit, sample, profiled, partitioned.days)
    return training if _always_refits(partitioned.spec) else _update_plan(training, partitions=partitioned.plan)


def _plan_from_aggregates(
    run: StartedRun, partitioned: PartitionedSource, encodings: list[Encoding], name_state: NameState
) -> Training:
    """
    Return a run that keeps the published clusters, and has their exact statistics already.

    :raises NotReusableError: If no aggregates hold, or if only all rows can tell whether to refit.
    """
    db, spec = run.store.db, partitioned.spec
    published = _get_keepable_version(run, encodings, name_state)
    stored, unchanged_ids = partitioned.find_unchanged_profiles(published)
    if not unchanged_ids:
        raise NotReusableError(" ".join(partitioned.explain_reuse(stored, (), ()).reasons))
    profiler = IncrementalProfiler(
        db,
        partitioned.source,
        spec,
        slots=partitioned.build_slots(unchanged_ids),
        listing=partitioned.listing,
        stored=stored,
        reused_ids=unchanged_ids,
    )
    try:
        profiled = profile_rows(run, profiler, encodings, name_state, partitioned.days)
    except PermanentQueryError as error:  # if the fault is in the user's SQL, the full scan reports it
        raise NotReusableError(f"The partitions cannot be sampled by granule. {error}") from None
    reused_totals = {key: stored.totals[key] for key in unchanged_ids}
    profiled, totals = partitioned.split_profile(profiled, profiler.slots, reused_totals)
    statistics, measured_ids = partitioned.merge_statistics(published)
    if statistics.sizes.sum() < max(get_min_usable_share(published), 0.5) * profiled.profile.counts.rows:
        raise NotReusableError(f"The outlier limits of version {published.version} drop more rows than they did.")
    preparation, sample = profiler.convert_to_space(profiled, published.space, statistics)
    if len(sample) < published.k:
        raise NotReusableError(f"The sampled granules have fewer than {published.k} distinct points.")
    fit, sample = _confirm_clusters(build_fit(run, profiler, preparation, sample, name_state), sample, statistics)

    profiles = partitioned.confirm_profiles(profiled.profile, totals)
    record = statistics.build_record(profiles.digest, profiles.state)
    save_aggregates(run.store, spec.name, run.run_id, profiles, record)
    reuse = partitioned.explain_reuse(stored, unchanged_ids, unchanged_ids & measured_ids)
    log.info("%s", reuse.describe())
    training = complete_plan(run, fit, sample, profiled, partitioned.days)
    # The mean of all rows moves with the window, so the cost between the clusters comes from the sample.
    estimate = compute_sample_statistics(training, published.clusters)
    summary = statistics.summarize(spec.outlier_share)
    summary = summary.replace(baseline=summary.sse + estimate.baseline - estimate.sse)
    return _update_plan(training, partition_reuse=reuse, summary=summary)


def _get_keepable_version(run: StartedRun, encodings: list[Encoding], name_state: NameState) -> Model:
    """Return the published version, or raise `NotReusableError` if the run cannot keep its clusters."""
    spec = run.request.spec
    published = name_state.load_published(run.store)
    if not published:
        raise NotReusableError("No version is published.")
    if not can_keep_clusters(published, spec, continue_encodings(encodings, spec, published.space)[0]):
        raise NotReusableError(f"The settings or the features differ from those of version {published.version}.")
    if _always_refits(spec):
        raise NotReusableError("With size limits or min_improvement=0, every run refits.")
    return published


def _always_refits(spec: KMeansSpec) -> bool:
    return spec.has_size_limits or not spec.refresh.min_improvement


def _confirm_clusters(fit: Fit, sample: Sample, statistics: SplitStatistics) -> tuple[Fit, Sample]:
    """
    Return `fit` pinned to the published clusters, and `sample` with the weights that match their `statistics`.

    :raises NotReusableError: If a refit on the sample earns its cost, or the sample lacks rows that could cause that.
    """
    assert fit.published
    calibration = calibrate_sample(fit, sample, statistics)
    sample = replace(sample, weights=calibration.weights)
    assessment, pinned = assess_published(fit, sample, fit.published)
    if not (pinned and assessment.clusters_kept):
        raise NotReusableError("A sample suggests a refit, which all rows decide.")
    if calibration.unsampled_cost_share >= fit.spec.refresh.min_improvement:
        raise NotReusableError(f"A sample lacks distant rows with {calibration.unsampled_cost_share:.1%} of the cost.")
    far_row_count = round(calibration.far_share * fit.plan.preparation.row_counts.rows)
    assessment = assessment.replace(far_row_count=max(assessment.far_row_count, far_row_count))
    return pin_clusters(fit, assessment, pinned), sample


def _update_plan(training: Training, **changes: object) -> Training:
    return replace(training, fit=replace(training.fit, plan=training.fit.plan.replace(**changes)))
