"""Counts the rows that no stored version has seen."""

from dataclasses import dataclass

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.model.model import Model
from airflow_kmeans.model.partition_aggregates import PartitionProfiles
from airflow_kmeans.period import Period
from airflow_kmeans.pipeline.reuse import PartitionedSource
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import find_latest, load_publication_history
from airflow_kmeans.scans.partitions import NotReusableError, exclude_partitions
from airflow_kmeans.scans.preparation import SourceProfiler
from airflow_kmeans.scans.source import Source, open_training_source
from airflow_kmeans.spec import KMeansSpec


@dataclass(frozen=True)
class Freshness:
    """
    How many of a run's rows are new.

    :param rows: All rows that a run would read.
    :param fresh_rows: Those that `last` has not seen.
    :param last: The version that they were compared with.
    :param repeat: `last` was fitted on this very window, and nothing in it has changed.
    """

    rows: int
    fresh_rows: int
    last: Model | None = None
    repeat: bool = False


def measure_freshness(store: Store, spec: KMeansSpec, period: Period | None) -> Freshness:
    """Count the rows outside the last version's window, and those that have been added inside it since."""
    db = store.db.with_limits(spec.execution)
    store = store.with_connection(db)
    source, last = open_training_source(db, spec, period), _find_last_finished(store, spec, period)
    profiles, unchanged_ids = _find_unchanged_partitions(store, source, spec, period, last)
    stored_count = profiles.merge_counts(unchanged_ids).all_rows if profiles else 0
    unknown_rows = exclude_partitions(source, unchanged_ids)
    rows = stored_count + _count_rows(db, unknown_rows)
    if last is None or not rows:
        return Freshness(rows, rows)

    seen_source = open_training_source(db, spec, last.period)
    overlap = rows
    if last.period != period:
        overlap = stored_count + _count_rows(db, unknown_rows, seen_source.condition)
        profiles, unchanged_ids = _find_unchanged_partitions(store, seen_source, spec, last.period, last)
    if not overlap:
        return Freshness(rows, rows, last)
    row_counts = SourceProfiler(db, exclude_partitions(seen_source, unchanged_ids), spec).count_rows(last.space)
    if profiles:
        row_counts = row_counts.merge(profiles.merge_counts(unchanged_ids))
    added = row_counts.all_rows - last.rows - last.skipped_rows
    if row_counts.fingerprint == last.fingerprint:
        return Freshness(rows, rows - overlap, last, repeat=period is not None and last.period == period)
    if added > 0:
        return Freshness(rows, rows - overlap + min(added, overlap), last)
    # Rows were changed or removed, and nothing tells how many. A window that has moved on may just have expired some.
    return Freshness(rows, rows - overlap if added < 0 and last.period != period else rows, last)


def _count_rows(db: Connection, source: Source, condition: str = "1") -> int:
    return int(db.query_row(source.build_select({"rows": "count()"}, where=condition))["rows"])


def _find_unchanged_partitions(
    store: Store, source: Source, spec: KMeansSpec, period: Period | None, last: Model | None
) -> tuple[PartitionProfiles | None, set[str]]:
    """Return the totals that the run of `last` stored, and the partitions of `source` for which they still hold."""
    if not (last and last.partition_reuse):
        return None, set()
    try:
        return PartitionedSource.open(store, source, spec, period).find_unchanged_profiles(last)
    except NotReusableError:
        return None, set()


def _find_last_finished(store: Store, spec: KMeansSpec, period: Period | None) -> Model | None:
    """Return the version before this run, unless its settings differ or its run was interrupted."""
    last = find_latest(store, spec.name, period.end if period else None)
    if last is None or last.spec.model_dump() != spec.model_dump():
        return None
    return last if last.kept_back or last.version in load_publication_history(store, spec.name) else None
