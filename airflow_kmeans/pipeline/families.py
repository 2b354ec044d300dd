"""The steps of a family's run before and after its chunks: find and record the groups, and retire the vanished."""

import logging
from collections.abc import Sequence
from datetime import UTC, datetime

from airflow_kmeans.clickhouse.shards import check_shard_connections
from airflow_kmeans.period import Period
from airflow_kmeans.pipeline.group_chunks import BatchLimits, Chunk, split_into_chunks
from airflow_kmeans.pipeline.prepare import detect_encodings
from airflow_kmeans.registry import families
from airflow_kmeans.registry.families import Family, GroupStatus
from airflow_kmeans.registry.family_views import replace_family_views
from airflow_kmeans.registry.group_migration import find_unrecorded_groups, migrate_labels
from airflow_kmeans.registry.labels import create_labels_table
from airflow_kmeans.registry.retirement import retire_groups
from airflow_kmeans.registry.store import Store
from airflow_kmeans.scans.groups import Group, find_groups, find_present_keys, parse_group_columns
from airflow_kmeans.scans.preparation import SourceProfiler
from airflow_kmeans.scans.source import Source, build_no_rows_error, open_source, open_training_source
from airflow_kmeans.spec import KMeansSpec

log = logging.getLogger(__name__)


def plan_family(
    store: Store,
    spec: KMeansSpec,
    by: str | Sequence[str],
    period: Period | None,
    run_group: str,
    data_date: datetime | None = None,
) -> list[Chunk]:
    """
    Find the groups of the columns `by`, record them and the family, create its views, and return their chunks.

    :param run_group: The prefix of the run's ids. `period` and `data_date` are those of a `FitRequest`.
    :raises KMeansError: If the settings or the source are wrong, or there are no rows or too many groups.
    """
    columns = parse_group_columns(by)
    db = store.db.with_limits(spec.execution)
    source = open_training_source(db, spec, period, columns)
    groups = find_groups(db, source, columns)
    if not groups:
        raise build_no_rows_error(spec, period)
    encodings = detect_encodings(SourceProfiler(db, source, spec), period)
    store.create()
    if source.location.cluster and db.shards:
        check_shard_connections(db, store.database, source.location)
    data_date = period.end if period else data_date
    family = Family(
        name=spec.name,
        by=columns,
        types=groups[0].types,
        spec=spec,
        run_group=run_group,
        data_date=data_date and min(data_date, datetime.now(UTC)),
    )
    if spec.id_column:
        create_labels_table(store, spec, source, families.build_pending_status(groups[0], spec, run_group))
    current_family = _record_family(store, family)
    _record_groups(store, family, groups, source)
    with store.acquire_lease(spec.name):
        replace_family_views(store, current_family)
    log.info("Groups: %s", f"{len(groups):,}")
    return split_into_chunks(groups, run_group, BatchLimits.for_spec(spec, encodings))


def finish_family(store: Store, spec: KMeansSpec, chunks: Sequence[Chunk], period: Period | None) -> list[GroupStatus]:
    """
    Retire the groups that are in none of `chunks`, and return them. The arguments are those of `plan_family`.

    A backfill retires none, and neither does a run that never publishes or that a later one has overtaken. A group
    that was fitted under another filter is retired only if the source has none of its rows without that filter.
    If most groups vanish at once, as in a partial load, they are retired only if the next run lacks them too.
    """
    family = families.find_family(store, spec.name)
    if not family or family.run_group != chunks[0].run_group or spec.refresh.publish == "never":
        return []
    present_names = {group.build_model_name(spec.name) for chunk in chunks for group in chunk.groups}
    names = families.list_group_names(store, spec.name, includes_retired=False)
    vanished = []
    for page in families.split_into_pages([name for name in names if name not in present_names]):
        absent = [status for status in families.load_group_statuses(store, page) if status.by == family.by]
        vanished += _filter_vanished(store, spec, period, absent)
    confirmed = [status for status in vanished if status.run_group != family.previous_run_group]
    if (sudden_count := len(vanished) - len(confirmed)) > len(present_names):
        log.warning("%s groups of the last run have no rows. They stay published for one run.", f"{sudden_count:,}")
        vanished = confirmed
    retired = []
    for statuses in families.split_into_pages(vanished):
        retired += retire_groups(store, statuses, family.run_group)
    if retired:
        log.info("Retired groups: %s", f"{len(retired):,}")
    return retired


def _record_family(store: Store, family: Family) -> Family:
    """Store `family` unless its run is a backfill or a trial, and return the stored record."""
    with store.acquire_lease(family.name):
        stored = families.find_family(store, family.name)
        is_trial = stored and family.spec.refresh.publish == "never" and stored.spec.refresh.publish != "never"
        if stored and (is_trial or stored.is_backfill(family.data_date)):
            return stored
        if stored and not family.data_date:
            family = family.replace(data_date=stored.data_date)
        if stored:
            is_retry = stored.run_group == family.run_group
            family = family.replace(previous_run_group=stored.previous_run_group if is_retry else stored.run_group)
        families.save_family(store, family)
    return family


def _record_groups(store: Store, family: Family, groups: Sequence[Group], source: Source) -> None:
    """Record the groups that are new, and those that an earlier format stored."""
    recorded_names = set(families.list_group_names(store, family.name))
    pending = (families.build_pending_status(group, family.spec, family.run_group) for group in groups)
    statuses = {status.name: status for status in (*find_unrecorded_groups(store, family), *pending)}
    migrate_labels(store, statuses.values(), source.location.cluster)
    new_statuses = [status for name, status in statuses.items() if name not in recorded_names]
    for page in families.split_into_pages(new_statuses):
        families.save_group_statuses(store, page)


def _filter_vanished(
    store: Store, spec: KMeansSpec, period: Period | None, absent: Sequence[GroupStatus]
) -> list[GroupStatus]:
    """Return the `absent` groups, without those that only a new filter in `spec` excludes."""
    selection = families.compute_selection_digest(spec)
    doubtful = [status for status in absent if spec.where and status.selection != selection]
    if not doubtful:
        return list(absent)
    db = store.db.with_limits(spec.execution)
    present_keys = find_present_keys(db, open_source(db, spec.source, doubtful[0].by, period=period), doubtful)
    return [status for status in absent if status.scan_key not in present_keys]
