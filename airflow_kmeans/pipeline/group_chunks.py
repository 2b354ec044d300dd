"""Fits a chunk of a family's groups, one batch at a time. A chunk is the unit that a task retries."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial

from airflow_kmeans.clickhouse.failures import PermanentQueryError
from airflow_kmeans.errors import KMeansError, UnavailableError
from airflow_kmeans.features.encodings import Encoding
from airflow_kmeans.features.sampling import Sampler
from airflow_kmeans.model.model import Model
from airflow_kmeans.period import Period
from airflow_kmeans.pipeline.batch import FitBatch
from airflow_kmeans.pipeline.checkpoints import save_plan
from airflow_kmeans.pipeline.fit import StoredStage, run_later_stages
from airflow_kmeans.pipeline.group_batch import GroupBatch
from airflow_kmeans.pipeline.group_logging import log_outcomes, mute_stage_logs
from airflow_kmeans.pipeline.prepare import prepare
from airflow_kmeans.pipeline.state import FitRequest, StoredFit
from airflow_kmeans.record import Record
from airflow_kmeans.registry.families import (
    PAGE_SIZE,
    GroupStatus,
    attach_published_versions,
    build_pending_status,
    find_family,
    save_group_statuses,
)
from airflow_kmeans.registry.runs import end_runs, keep_alive
from airflow_kmeans.registry.store import Store
from airflow_kmeans.scans.groups import Group
from airflow_kmeans.scans.source import Source, open_training_source
from airflow_kmeans.spec import KMeansSpec

log = logging.getLogger(__name__)

# Airflow maps a task over 1,024 values at most, by default.
_MAX_CHUNK_COUNT = 512
_MAX_LABEL_LENGTH = 200
# A group whose steps run in ClickHouse has a scratch table until its batch ends, and takes far longer.
_MAX_BATCH_GROUPS_WITH_TABLES = 50

#: Is called for each group that has a stored model.
ModelCallback = Callable[[GroupStatus, Model], object]
#: A group's status, and the model that its run has stored.
Outcome = tuple[GroupStatus, Model | None]


class BatchLimits(Record):
    """
    The size of a batch, whose groups share their scans and are in the worker's memory together.

    :param row_count: The most rows that one profile scan returns. A larger group is sampled, as in a plain fit.
    """

    row_count: int
    group_count: int

    @classmethod
    def for_spec(cls, spec: KMeansSpec, encodings: Sequence[Encoding]) -> "BatchLimits":
        """Return the limits for `spec`, whose features have `encodings`."""
        trains_in_worker = spec.algorithm in ("kmeans", "ward") and spec.distance in ("euclidean", "cosine")
        return cls(
            row_count=int(Sampler.for_spec(spec, encodings, max(spec.k)).max_rows_without_plan),
            group_count=PAGE_SIZE if trains_in_worker else _MAX_BATCH_GROUPS_WITH_TABLES,
        )

    def split_groups(self, groups: Sequence[Group]) -> Iterator[slice]:
        """Yield consecutive slices of `groups` that are within the limits, or have only one group."""
        start = 0
        row_count = 0
        for index, group in enumerate(groups):
            row_count += group.row_count
            if index > start and (row_count > self.row_count or index - start == self.group_count):
                yield slice(start, index)
                start = index
                row_count = group.row_count
        yield slice(start, len(groups))


class Chunk(Record):
    """
    Consecutive groups of a family.

    :param run_group: The prefix of the ids of the family's run.
    :param index: The chunk's index in that run.
    :param hex_values: Those of each group, and `row_counts` its number of rows.
    """

    run_group: str
    index: int
    by: tuple[str, ...]
    types: tuple[str, ...]
    hex_values: tuple[tuple[str | None, ...], ...]
    row_counts: tuple[int, ...]
    batch_limits: BatchLimits

    @property
    def groups(self) -> list[Group]:
        """The chunk's groups."""
        return [
            Group(by=self.by, types=self.types, hex_values=hex_values, row_count=row_count)
            for hex_values, row_count in zip(self.hex_values, self.row_counts, strict=True)
        ]

    @property
    def label(self) -> str:
        """The first group's label, and the number of further groups."""
        first, *others = self.groups
        suffix = f" and {len(others):,} more" if others else ""
        return first.label[: _MAX_LABEL_LENGTH - len(suffix)] + suffix

    @property
    def run_prefix(self) -> str:
        """The prefix of the ids of the chunk's runs, and of no other chunk's."""
        return f"{self.run_group}{self.index:03x}"


def split_into_chunks(groups: Sequence[Group], run_group: str, batch_limits: BatchLimits) -> list[Chunk]:
    """Return a chunk for each batch of `groups`, or for several batches if there are too many."""
    batches = list(batch_limits.split_groups(groups))
    step = -(-len(batches) // _MAX_CHUNK_COUNT)
    spans = [
        slice(batches[start].start, batches[start : start + step][-1].stop) for start in range(0, len(batches), step)
    ]
    return [
        Chunk(
            run_group=run_group,
            index=index,
            by=groups[0].by,
            types=groups[0].types,
            hex_values=tuple(group.hex_values for group in groups[span]),
            row_counts=tuple(group.row_count for group in groups[span]),
            batch_limits=batch_limits,
        )
        for index, span in enumerate(spans)
    ]


def fit_chunk(
    store: Store,
    spec: KMeansSpec,
    chunk: Chunk,
    period: Period | None,
    *,
    data_date: datetime | None = None,
    warnings: Sequence[str] = (),
    before_publishing: StoredStage | None = None,
    check_not_stopped: Callable[[], None] = lambda: None,
    on_model: ModelCallback | None = None,
) -> list[GroupStatus]:
    """
    Run every stage for each group of `chunk`, and return the groups' statuses. Except in a backfill, store them.

    A repeated call keeps the versions that an earlier one stored from the same rows.

    :param spec: The family's spec. `period`, `data_date` and `warnings` are those of a `FitRequest`.
    :param before_publishing: As for `run_pipeline`, and so is `check_not_stopped`.
    :raises KMeansError: If ClickHouse is unavailable or a grant is missing. One group's error is in its status.
    """
    request = FitRequest(
        store, spec, period, chunk.run_prefix, warnings, data_date=data_date, allows_fewer_clusters=True
    )
    fitter = _BatchFitter(request, chunk, before_publishing, check_not_stopped)
    groups = [build_pending_status(group, spec, chunk.run_group) for group in chunk.groups]
    statuses = []
    family = find_family(store, spec.name)
    is_backfill = family and family.is_backfill(period.end if period else data_date)
    end_runs(store, chunk.run_prefix)
    with store.buffer_writes(), keep_alive(store, chunk.run_prefix):
        for span in chunk.batch_limits.split_groups(groups):
            try:
                outcomes = list(fitter.fit_batch(groups[span]))
            finally:
                _clean_up(store, chunk)
            log_outcomes(outcomes)
            batch_statuses = [status for status, _ in outcomes]
            if not is_backfill:
                save_group_statuses(store, batch_statuses)
            statuses += attach_published_versions(store, batch_statuses)
            for status, (_, model) in zip(statuses[span], outcomes, strict=True):
                if model and on_model:
                    on_model(status, model)
    return statuses


class _BatchFitter:
    """Fits batches of the groups of one chunk. `request` has the family's spec."""

    def __init__(
        self,
        request: FitRequest,
        chunk: Chunk,
        before_publishing: StoredStage | None,
        check_not_stopped: Callable[[], None],
    ) -> None:
        self._request = request
        self._chunk = chunk
        self._run_later_stages = partial(
            run_later_stages, before_publishing=before_publishing, check_not_stopped=check_not_stopped
        )

    @cached_property
    def _origin(self) -> Source:
        spec = self._request.spec
        db = self._request.store.db.with_limits(spec.execution)
        return open_training_source(db, spec, self._request.period, self._chunk.by)

    def fit_batch(self, groups: Sequence[GroupStatus]) -> Iterator[Outcome]:
        """Yield the status and the stored model of each of `groups`."""
        log.info("Fitting %s groups, from %s", f"{len(groups):,}", groups[0].label)
        if groups[0].row_count > self._chunk.batch_limits.row_count:
            prepared = prepare(FitBatch.from_list([self._build_request(groups[0])]))
            yield from self._describe_results(groups, self._run_later_stages(prepared))
            return
        origin = self._origin
        try:
            batch = GroupBatch.scan_groups(self._request, origin, groups)
        except KMeansError as error:
            _raise_if_independent_of_rows(error)
            yield from self._isolate_error(groups, error)
            return
        with mute_stage_logs():
            prepared = batch.prepare([self._build_request(group) for group in groups])
            results = self._run_later_stages(prepared, label_stage=batch.label)
        batch.finish()
        yield from self._describe_results(batch.groups, results)

    def _isolate_error(self, groups: Sequence[GroupStatus], error: KMeansError) -> Iterator[Outcome]:
        """Fit the halves of `groups` separately if the `error` of their scan can come from the rows of one."""
        if isinstance(error, PermanentQueryError) and len(groups) > 1:
            yield from self.fit_batch(groups[: len(groups) // 2])
            yield from self.fit_batch(groups[len(groups) // 2 :])
        else:
            yield from ((_describe_error(group, self._request.spec, error), None) for group in groups)

    def _build_request(self, group: GroupStatus) -> FitRequest:
        request = self._request
        return replace(request, spec=group.spec(request.spec), run_group=request.run_group + group.digest)

    def _describe_results(self, groups: Sequence[GroupStatus], results: FitBatch[StoredFit]) -> Iterator[Outcome]:
        for error in results.errors.values():
            _raise_if_independent_of_rows(error)
        for index, group in enumerate(groups):
            if stored := results.fits.get(index):
                save_plan(stored.fit, "succeeded")
                yield _describe_model(group, stored), stored.model
            else:
                yield _describe_error(group, self._request.spec, results.errors[index]), None


def _raise_if_independent_of_rows(error: KMeansError) -> None:
    """Raise `error` if it is transient or a missing grant. Those fail the chunk, and not one group."""
    is_denied = isinstance(error, PermanentQueryError) and error.reason == "ACCESS_DENIED"
    if is_denied or isinstance(error, UnavailableError):
        raise error


def _has_too_few_rows(group: GroupStatus, spec: KMeansSpec) -> bool:
    # A fit may skip half of its rows, so a sound group needs two for each cluster.
    min_cluster_rows = max(2, 0 if spec.weight else spec.size_min or 0)
    return group.row_count < min_cluster_rows * min(spec.k)


def _describe_model(group: GroupStatus, stored: StoredFit) -> GroupStatus:
    model = stored.model
    status = group.replace(
        state="published",
        k=model.k,
        version=model.version,
        drift=model.drift.moved_share if model.drift else None,
    )
    min_k = min(model.spec.k)
    is_broken = model.is_rejected and not _has_too_few_rows(group, model.spec)  # as when all rows have one value
    if stored.fit.plan.given is None and model.k < min_k and not is_broken:
        reason = f"K={min_k} needs {min_k} distinct points, but its rows hold only {model.k}."
        return status.replace(state="too_small", reason=" ".join(filter(None, [reason, model.kept_back])))
    if model.published:
        return status
    reason = model.kept_back or f"Version {model.version} was published and then replaced."
    return status.replace(state="kept_back", reason=reason, is_rejected=model.is_rejected)


def _describe_error(group: GroupStatus, spec: KMeansSpec, error: KMeansError) -> GroupStatus:
    if _has_too_few_rows(group, spec):
        reason = f"It has {group.row_count} rows, which is too few for K={min(spec.k)}. {error}"
        return group.replace(state="too_small", reason=reason)
    return group.replace(state="failed", reason=str(error))


def _clean_up(store: Store, chunk: Chunk) -> None:
    try:
        end_runs(store, chunk.run_prefix)
    except KMeansError as error:  # it must hide neither the models nor the run's own error
        log.warning("The chunk's scratch tables were not removed, which a later run will do. %s", error)
