"""The first stage: check the settings, profile the source, learn the space and draw the sample."""

import logging
import uuid
from dataclasses import replace
from datetime import UTC, datetime

from airflow_kmeans.algorithms import get_algorithm_class
from airflow_kmeans.clickhouse.scratch import Scratch
from airflow_kmeans.clickhouse.shards import check_shard_connections
from airflow_kmeans.features.encodings import Encoding
from airflow_kmeans.features.space import Space
from airflow_kmeans.period import Period
from airflow_kmeans.pipeline.batch import FitBatch
from airflow_kmeans.pipeline.checkpoints import save_plan, scope_store
from airflow_kmeans.pipeline.evaluation import choose_relation
from airflow_kmeans.pipeline.incremental import plan_by_partition
from airflow_kmeans.pipeline.planning import StartedRun
from airflow_kmeans.pipeline.state import RUN_SUFFIX_LENGTH, FitRequest, Training
from airflow_kmeans.registry import runs
from airflow_kmeans.registry.labels import create_labels_table
from airflow_kmeans.registry.name_state import NameState, load_states
from airflow_kmeans.scans.preparation import SourceProfiler
from airflow_kmeans.scans.snapshot import approve_snapshot, needs_snapshot, take_snapshot
from airflow_kmeans.scans.source import open_training_source

log = logging.getLogger(__name__)

# A run on more rows is recorded before its first scan, which shows it as running and reports a missing grant early.
_MAX_ROWS_OF_SHORT_RUN = 100_000


def prepare(batch: FitBatch[FitRequest]) -> FitBatch[Training]:
    """Check each source, learn its space, draw the sample, and store that plan. The fits of `batch` share a store."""
    started = batch.map(_start_run)
    states: dict[str, NameState] = {}
    if started_runs := list(started.fits.values()):
        states = load_states(
            started_runs[0].store, {run.request.spec.name for run in started_runs}, ends_dead_runs=True
        )
    return started.map(lambda run: _prepare_fit(run, states[run.request.spec.name]))


def _start_run(request: FitRequest) -> StartedRun:
    spec = request.spec
    period = request.period
    run_id = request.run_group + uuid.uuid4().hex[:RUN_SUFFIX_LENGTH]
    started_at = datetime.now(UTC)
    store = scope_store(request.store, spec, run_id)
    db = store.db
    db.cancel()  # ends what an earlier attempt left, and reports a missing grant before it matters
    origin = open_training_source(db, spec, period)
    # A query is evaluated only once, into the snapshot. A table is checked before anything is stored.
    encodings = None if origin.is_query else detect_encodings(SourceProfiler(db, origin, spec), period)
    runs.save_run(store, run_id, spec.name, started_at)
    if origin.location.cluster and db.shards:
        check_shard_connections(db, store.database, origin.location)
    if spec.id_column:
        create_labels_table(store, spec, origin)
    return StartedRun(request, store, run_id, started_at, origin, encodings)


def _prepare_fit(run: StartedRun, name_state: NameState) -> Training:
    request, store, run_id, _, origin, encodings = run
    spec = request.spec
    period = request.period
    db = store.db
    scratch = Scratch(db, store.database, run_id)
    snapshot = needs_snapshot(scratch, origin, spec)
    log.info("Reading %s %s", origin.name, "into a snapshot" if snapshot else "in place")
    if snapshot or spec.execution.read == "in_place" or not 0 < origin.size <= _MAX_ROWS_OF_SHORT_RUN:
        runs.flush_runs(store)
    source = take_snapshot(scratch, origin, () if encodings else spec.features) if snapshot else origin
    profiler = SourceProfiler(db, source, spec)
    encodings = encodings or detect_encodings(profiler, period)
    training = plan_by_partition(run, profiler, encodings, name_state)
    fit = training.fit
    if snapshot and request.spans_tasks:
        approve_snapshot(scratch)
    save_plan(fit)
    if snapshot or request.spans_tasks or choose_relation(training) or spec.id_column:
        runs.flush_runs(store)
        return training
    return replace(training, fit=replace(fit, uses_scratch=False))  # all its steps run in the worker


def detect_encodings(profiler: SourceProfiler, period: Period | None) -> list[Encoding]:
    """Return each feature's encoding. An unsupported type or size fails here, before any scan."""
    encodings = profiler.detect_encodings(period)
    get_algorithm_class(profiler.spec).check_size(profiler.spec, Space.from_encodings(encodings))
    return encodings
