"""Part of `prepare`: turns a profiled source into a plan, in the published space or in a new one."""

import logging
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from airflow_kmeans.algorithms import get_algorithm_class
from airflow_kmeans.algorithms.pinned import PinnedSolution
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings import Encoding
from airflow_kmeans.features.inputs import build_input_sql
from airflow_kmeans.features.preparation import Preparation
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.features.space import Space
from airflow_kmeans.model.assessment import Assessment, has_same_settings
from airflow_kmeans.model.batch_checks import get_history
from airflow_kmeans.model.comparison import has_same_features
from airflow_kmeans.model.day_checks import summarize_days
from airflow_kmeans.model.model import Model
from airflow_kmeans.model.summaries import summarize_batch
from airflow_kmeans.period import Days, Period
from airflow_kmeans.pipeline.assess import assess_published
from airflow_kmeans.pipeline.checkpoints import build_training
from airflow_kmeans.pipeline.state import Fit, FitRequest, Plan, Training
from airflow_kmeans.registry.name_state import NameState
from airflow_kmeans.registry.store import Store
from airflow_kmeans.scans.custom_scaling import check_custom_scaling
from airflow_kmeans.scans.preparation import ProfiledSource, SourceProfiler
from airflow_kmeans.scans.source import Source
from airflow_kmeans.scans.start_rows import read_given_centroids
from airflow_kmeans.spec import KMeansSpec

log = logging.getLogger(__name__)

# The published space is given up once its outlier limits drop this much more of the rows than they did.
_MAX_NEWLY_SKIPPED_SHARE = 0.01


class StartedRun(NamedTuple):
    """A request whose source has been checked. `encodings` is None for a query."""

    request: FitRequest
    store: Store
    run_id: str
    started_at: datetime
    origin: Source
    encodings: list[Encoding] | None


def plan_training(
    run: StartedRun, profiler: SourceProfiler, encodings: list[Encoding], name_state: NameState
) -> Training:
    """Profile the rows of `profiler`, and return the run with its plan and its sample."""
    days = split_into_days(profiler.source, run.request.period, run.started_at)
    profiled = profile_rows(run, profiler, encodings, name_state, days)
    fit, sample = plan_fit(run, profiler, profiled, name_state)
    return complete_plan(run, fit, sample, profiled, days)


def profile_rows(
    run: StartedRun, profiler: SourceProfiler, encodings: list[Encoding], name_state: NameState, days: Days | None
) -> ProfiledSource:
    """Run the profile scan, with the choices of encodings that the name's last version made."""
    previous = name_state.load_published(run.store) or name_state.load_latest(run.store)
    return profiler.profile_features(encodings, previous.space if previous else None, run.request.period, days)


def complete_plan(run: StartedRun, fit: Fit, sample: Sample, profiled: ProfiledSource, days: Days | None) -> Training:
    """Add the summaries of the `profiled` rows to the plan of `fit`, log it, and return the run with its `sample`."""
    assert fit.name_state
    fit = replace(fit, plan=_add_batch_summaries(fit.plan, profiled, days, fit.name_state.load_published(run.store)))
    log.info("Rows: %s. Dimensions: %s.", f"{fit.plan.preparation.row_counts.rows:,}", f"{len(fit.space.dimensions):,}")
    for warning in fit.plan.warnings:
        log.warning("%s", warning)
    return build_training(fit, sample, stores_sample=run.request.spans_tasks)


def split_into_days(source: Source, period: Period | None, now: datetime) -> Days | None:
    """Return the days of `period` that get daily totals, or None if there are none or `source` lacks their column."""
    if not (period and build_input_sql(period.column) in source.types):
        return None
    return period.split_into_days(source.read(period.column), source.get_type(period.column), now)


def _add_batch_summaries(plan: Plan, profiled: ProfiledSource, days: Days | None, published: Model | None) -> Plan:
    """Return `plan` with what the publish policy compares: the summary of its rows, and those of recent versions."""
    daily_totals = profiled.profile.days
    batch = summarize_batch(profiled.encodings, profiled.profile, profiled.sample).replace(
        data_date=plan.data_date,
        window_seconds=plan.period.get_elapsed_seconds(plan.started_at) if plan.period else None,
        days=summarize_days(days.first, daily_totals) if days and daily_totals else None,
        cost_ratio=plan.assessment.cost_ratio if plan.assessment else None,
    )
    return plan.replace(batch=batch, recent_batches=tuple(get_history(published)) if published else ())


def plan_fit(
    run: StartedRun, profiler: SourceProfiler, profiled: ProfiledSource, name_state: NameState
) -> tuple[Fit, Sample]:
    """Return the run and its sample: in the published space if its clusters are settled there, or else in a new one."""
    published = name_state.load_published(run.store)
    assessment = None
    if published and can_keep_clusters(published, profiler.spec, profiled.encodings):
        reused = profiler.reuse_space(profiled, published.space, get_min_usable_share(published))
        if reused and len(reused[1]) >= published.k:
            fit = build_fit(run, profiler, *reused, name_state)
            assessment, pinned = assess_published(fit, reused[1], published)
            if pinned:
                return pin_clusters(fit, assessment, pinned), reused[1]
        reused = None  # or both samples would be in memory
    preparation, sample = profiler.learn_space(profiled)
    fit = build_fit(run, profiler, preparation, sample, name_state)
    return replace(fit, plan=fit.plan.replace(assessment=assessment)), sample


def can_keep_clusters(published: Model, spec: KMeansSpec, encodings: list[Encoding]) -> bool:
    """Return True if `published` has the settings of `spec`, and the features that have `encodings`."""
    encoded_space = Space.from_encodings(encodings)
    return has_same_settings(published.spec, spec) and has_same_features(published, spec, encoded_space)


def get_min_usable_share(published: Model) -> float:
    """Return the share of the rows that the space of `published` must be able to use, for a run to keep it."""
    return published.rows / (published.rows + published.skipped_rows) - _MAX_NEWLY_SKIPPED_SHARE


def build_fit(
    run: StartedRun, profiler: SourceProfiler, preparation: Preparation, sample: Sample, name_state: NameState
) -> Fit:
    """Return the run in the space of `preparation`."""
    published = name_state.load_published(run.store)
    plan = _build_plan(run, profiler, preparation, sample, published)
    return Fit(run.store, plan, profiler.source, published if plan.continues else None, name_state)


def pin_clusters(fit: Fit, assessment: Assessment, pinned: PinnedSolution) -> Fit:
    """Return `fit` with the clusters that its `assessment` has settled."""
    return replace(fit, plan=fit.plan.replace(assessment=assessment, pinned=pinned, ks=(pinned.choice.k,)))


def _build_plan(
    run: StartedRun, profiler: SourceProfiler, preparation: Preparation, sample: Sample, published: Model | None
) -> Plan:
    spec = profiler.spec
    space = preparation.space
    get_algorithm_class(spec).check_size(spec, space)
    check_custom_scaling(profiler.db, spec, space)
    if spec.tiers:
        space.find_tier_dimension(spec.tiers)
    given = read_given_centroids(profiler.db, spec, space, profiler.source)
    continued = published if published and has_same_features(published, spec, space) else None
    warnings = [*run.request.warnings, *preparation.warnings]
    ks, k_warnings = _filter_feasible_ks(
        spec.k if given is None else (len(given),),
        sample,
        preparation.row_counts.rows,
        allows_fewer=run.request.allows_fewer_clusters and given is None,
    )
    return Plan(
        run_id=run.run_id,
        started_at=run.started_at,
        spec=spec,
        period=run.request.period,
        data_date=run.request.period.end if run.request.period else run.request.data_date,
        origin=run.origin,
        snapshot=bool(profiler.source.copies),
        preparation=preparation,
        ks=ks,
        given=given,
        continues=continued and continued.version,
        warnings=(*warnings, *k_warnings),
        sample_size=len(sample),
        sample_is_complete=sample.is_complete,
    )


def _filter_feasible_ks(
    ks: tuple[int, ...], sample: Sample, row_count: int, *, allows_fewer: bool
) -> tuple[tuple[int, ...], list[str]]:
    """Return the Ks up to the number of distinct points, all of which a sample that small holds, and a warning."""
    feasible = tuple(k for k in ks if k <= len(sample))
    if feasible == ks:
        return ks, []
    k = ks[len(feasible)]
    problem = f"K={k} needs {k} distinct points, but the {row_count:,} usable rows hold only {len(sample)}."
    if not feasible and allows_fewer:
        return (len(sample),), [f"{problem} The model has K={len(sample)}."]
    if not feasible:
        raise KMeansError(f"{problem} Use a smaller K.")
    return feasible, [f"{problem} That K and any larger one are left out."]
