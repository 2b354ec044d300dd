"""The forms of `prepare` and `label` for a batch of small groups, which share one scan in each."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from airflow_kmeans.clickhouse.scratch import Scratch
from airflow_kmeans.pipeline.batch import FitBatch
from airflow_kmeans.pipeline.checkpoints import save_plan, scope_store
from airflow_kmeans.pipeline.label import label
from airflow_kmeans.pipeline.planning import StartedRun, plan_training, split_into_days
from airflow_kmeans.pipeline.prepare import detect_encodings
from airflow_kmeans.pipeline.state import RUN_SUFFIX_LENGTH, FitRequest, StoredFit, Training
from airflow_kmeans.registry import runs
from airflow_kmeans.registry.families import GroupStatus
from airflow_kmeans.registry.label_uploads import upload_labels
from airflow_kmeans.registry.labels import create_labels_table, filter_labeled
from airflow_kmeans.registry.name_state import NameState, load_states
from airflow_kmeans.scans.group_profiles import GroupProfiler, SharedProfiler, SharedScan, filter_source
from airflow_kmeans.scans.preparation import SourceProfiler
from airflow_kmeans.scans.sample import can_assign_in_worker
from airflow_kmeans.scans.snapshot import needs_snapshot, take_snapshot
from airflow_kmeans.scans.source import Source


@dataclass(frozen=True)
class GroupBatch:
    """
    Groups after their shared profile scan. The position of a group's fit in a `FitBatch` is its index in `groups`.

    :param run: The run of the family's spec that owns the shared scratch tables. Its origin has all groups' rows.
    :param source: The origin or its snapshot, without the condition for `groups`.
    """

    run: StartedRun
    groups: Sequence[GroupStatus]
    source: Source
    scan: SharedScan

    @classmethod
    def scan_groups(cls, request: FitRequest, origin: Source, groups: Sequence[GroupStatus]) -> "GroupBatch":
        """Profile `groups` in `origin`, the source of the family's `request`."""
        spec = request.spec
        run_id = _generate_run_id(request)
        run = StartedRun(request, scope_store(request.store, spec, run_id), run_id, datetime.now(UTC), origin, None)
        runs.save_run(run.store, run_id, spec.name, run.started_at)
        runs.flush_runs(run.store)
        source = origin
        rows = filter_source(origin, groups)
        scratch = Scratch(run.store.db, run.store.database, run_id)
        if needs_snapshot(scratch, rows, spec):
            source = rows = take_snapshot(scratch, rows, spec.features)
        profiler = SharedProfiler(run.store.db, rows, spec)
        days = split_into_days(rows, request.period, run.started_at)
        scan = profiler.scan_groups(groups, detect_encodings(profiler, request.period), days)
        row_counts = {index: profile.counts.all_rows for index, profile in scan.profiles.items()}
        counted = [group.replace(row_count=row_counts.get(index, 0)) for index, group in enumerate(groups)]
        return cls(run, counted, source, scan)

    def prepare(self, requests: Sequence[FitRequest]) -> FitBatch[Training]:
        """Run `prepare` for the request of each of `groups`."""
        states = load_states(self.run.store, [group.name for group in self.groups], ends_dead_runs=True)
        indexes = FitBatch.from_list(range(len(requests)))
        return indexes.map(lambda index: self._prepare_group(index, requests[index], states))

    def label(self, batch: FitBatch[StoredFit]) -> FitBatch[StoredFit]:
        """Run `label` for fits of `groups`. Those that the worker can assign share a scan."""
        store = self.run.store
        spec = self.run.request.spec
        if not (spec.id_column and batch.fits):
            return batch
        keys = {index: (stored.model.name, stored.model.version) for index, stored in batch.fits.items()}
        labeled_keys = filter_labeled(store, keys.values())
        models = {
            index: stored.model
            for index, stored in batch.fits.items()
            if keys[index] not in labeled_keys and self._can_label_in_worker(index, stored)
        }
        if models:
            table = create_labels_table(store, spec, self.source, self.groups[0])
            scratch = Scratch(store.db, store.database, self.run.run_id)
            labeled_keys |= upload_labels(store, table, scratch, self.scan, models)
        remaining = batch.filter(lambda stored: (stored.model.name, stored.model.version) not in labeled_keys)
        return batch.update(label(remaining))

    def finish(self) -> None:
        """Record that the shared run has succeeded."""
        run = self.run
        runs.save_run(run.store, run.run_id, run.request.spec.name, run.started_at, status="succeeded")

    def _prepare_group(self, index: int, request: FitRequest, states: Mapping[str, NameState]) -> Training:
        spec = request.spec
        group = [self.groups[index]]
        run_id = _generate_run_id(request)
        store = scope_store(request.store, spec, run_id)
        origin = filter_source(self.run.origin, group)
        source = filter_source(self.source, group) if self.source.copies else origin
        run = StartedRun(request, store, run_id, self.run.started_at, origin, None)
        runs.save_run(store, run_id, spec.name, run.started_at)
        if profile := self.scan.find_complete_profile(index):
            profiler: SourceProfiler = GroupProfiler(store.db, source, spec, self.scan, profile)
            encodings = self.scan.encodings
        else:
            profiler = SourceProfiler(store.db, source, spec)
            encodings = detect_encodings(profiler, request.period)
        training = plan_training(run, profiler, encodings, states[spec.name])
        save_plan(training.fit)
        return training

    def _can_label_in_worker(self, index: int, stored: StoredFit) -> bool:
        model = stored.model
        is_profiled = self.scan.find_complete_profile(index) and self.scan.has_columns_of(model.space.encodings)
        return bool(is_profiled) and can_assign_in_worker(model.clusters)


def _generate_run_id(request: FitRequest) -> str:
    return request.run_group + uuid.uuid4().hex[:RUN_SUFFIX_LENGTH]
