"""Resolves a `Window` to the period of a DAG run."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta, timezone
from typing import TYPE_CHECKING, Any

import pendulum

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_kmeans.period import Period
    from airflow_kmeans.spec import Window

_PARTITION_LENGTHS = {
    "StartOfHourMapper": {"hours": 1},
    "StartOfDayMapper": {"days": 1},
    "StartOfWeekMapper": {"weeks": 1},
    "StartOfMonthMapper": {"months": 1},
    "StartOfQuarterMapper": {"months": 3},
    "StartOfYearMapper": {"years": 1},
}


def resolve_run_period(window: Window | None, context: Context) -> Period | None:
    """
    Return the period of `window` for the run in `context`, or None if `window` is None.

    It ends with the run's partition or data interval, or else at its logical date or trigger time.

    :raises KMeansError: If the run has no interval and `window` has no `lookback`.
    """
    from airflow_kmeans.period import resolve_period

    if window is None:
        return None
    run = context["dag_run"]
    dag = context["dag"]
    timetable = _get_setting(dag.timetable, "timetable") or dag.timetable  # AssetOrTimeSchedule wraps one
    partition_date = getattr(run, "partition_date", None)
    if partition_date and _get_setting(timetable, "default_partition_mapper"):
        return resolve_period(window, *_get_asset_partition_interval(partition_date, timetable, dag.timezone))
    crons = [cron for cron in _get_setting(timetable, "timetables") or [timetable] if _get_setting(cron, "expression")]
    zone = _parse_zone(_get_setting(crons[0], "timezone") if crons else dag.timezone)

    start, end = _get_cron_partition_interval(run, timetable, zone) or (run.data_interval_start, run.data_interval_end)
    if end is None or start == end:
        # `airflow dags trigger --logical-date` puts the empty interval at the present, and the UI at that date.
        start, end = None, run.logical_date or run.run_after
    if window.lookback and _get_setting(timetable, "delta"):
        return _localize_period(resolve_period(window, None, end.astimezone(UTC)), zone)
    expressions = [_get_setting(cron, "expression") for cron in crons]
    return resolve_period(window, start, _get_nominal_time(end, zone, expressions))


def resolve_data_date(context: Context) -> datetime | None:
    """Return the date of the data of a run without a window: its partition date or logical date, if it has one."""
    run = context["dag_run"]
    if data_date := getattr(run, "partition_date", None) or run.logical_date:
        return pendulum.instance(data_date)
    timetable = context["dag"].timetable
    key_format, key = _get_setting(timetable, "key_format"), getattr(run, "partition_key", None)
    if key_format and key:  # before `partition_date` reached the task, only the key had the date
        return _parse_partition_key(key, key_format, _parse_zone(_get_setting(timetable, "timezone")))
    return None


def _get_setting(timetable: Any, name: str) -> Any:
    """Return a timetable's attribute, or None. It is public in the task SDK's classes and private in the core's."""
    return getattr(timetable, name, getattr(timetable, f"_{name}", None))


def _parse_zone(zone: Any) -> Any:
    return pendulum.timezone(zone) if isinstance(zone, str) else zone


def _get_cron_partition_interval(run: Any, timetable: Any, zone: Any) -> tuple[datetime | None, datetime] | None:
    """
    Return the interval of a run of `CronPartitionTimetable`, or None for any other run.

    With `run_offset < 0` it is the partition. Otherwise the run is scheduled before its partition ends, so the
    interval has no start and ends at the scheduled time. `run_after` is not used, since a backfill sets it differently.
    """
    from airflow.timetables.base import TimeRestriction
    from airflow.timetables.interval import CronDataIntervalTimetable

    key_format = _get_setting(timetable, "key_format")
    key = getattr(run, "partition_key", None)
    if not (key_format and key):
        return None
    partition_date = getattr(run, "partition_date", None) or _parse_partition_key(key, key_format, zone)
    intervals: Any = CronDataIntervalTimetable(_get_setting(timetable, "expression"), zone)
    restriction = TimeRestriction(earliest=pendulum.instance(partition_date), latest=None, catchup=True)
    partition = intervals.next_dagrun_info(last_automated_data_interval=None, restriction=restriction).data_interval
    run_offset = _get_setting(timetable, "run_offset") or 0
    if run_offset < 0:
        return partition.start, partition.end
    scheduled_time = partition.start
    for _ in range(run_offset):
        scheduled_time = intervals.infer_manual_data_interval(run_after=scheduled_time).start
    return None, scheduled_time


def _get_asset_partition_interval(
    partition_date: datetime, timetable: Any, dag_zone: Any
) -> tuple[datetime | None, datetime]:
    """
    Return the interval of a run of `PartitionedAssetTimetable`.

    A temporal mapper defines the partition's length and time zone. Without one the length is unknown, so the interval
    has no start and ends at `partition_date`, as it does for a producer with `run_offset=0`.
    """
    for configured_mapper in (*timetable.partition_mapper_config.values(), timetable.default_partition_mapper):
        mapper = _unwrap_mapper(configured_mapper)
        for mapper_class in type(mapper).__mro__:
            if length := _PARTITION_LENGTHS.get(mapper_class.__name__):
                start = pendulum.instance(partition_date).in_tz(_get_setting(mapper, "timezone"))
                return start, start.add(**length)
    return None, pendulum.instance(partition_date).in_tz(dag_zone)


def _unwrap_mapper(mapper: Any) -> Any:
    """Return the mapper that formats the run's partition key, inside a fan-out, a chain or a forward rollup."""
    if hasattr(mapper, "downstream_mapper"):
        return _unwrap_mapper(mapper.downstream_mapper)
    if hasattr(mapper, "upstream_mapper") and getattr(mapper.window, "direction", "forward") == "forward":
        return _unwrap_mapper(mapper.upstream_mapper)
    if hasattr(mapper, "mappers"):
        return _unwrap_mapper(mapper.mappers[-1])
    return mapper


def _parse_partition_key(key: str, key_format: str, zone: Any) -> datetime:
    from airflow_kmeans.errors import KMeansError

    try:
        return pendulum.instance(datetime.strptime(key, key_format).replace(fold=1), tz=zone)
    except ValueError:
        raise KMeansError(f"The partition key {key!r} does not match key_format={key_format!r}.") from None


def _get_nominal_time(time: datetime, zone: Any, cron_expressions: list[str]) -> datetime:
    """
    Return the same instant in `zone`, with the wall-clock time that the schedule specifies.

    When daylight saving skips 02:00, Airflow schedules `0 2 * * *` at 03:00. A lookback must still count from 02:00.
    """
    from croniter import croniter  # type: ignore[import-untyped]

    local_time = pendulum.instance(time).in_tz(zone)
    previous_offset = local_time.subtract(hours=24).utcoffset() or timedelta()
    nominal_time = datetime.fromtimestamp(time.timestamp(), timezone(previous_offset)).replace(tzinfo=zone)

    def is_scheduled(candidate: datetime) -> bool:
        return any(croniter.match(expression, candidate.replace(tzinfo=None)) for expression in cron_expressions)

    if nominal_time.timestamp() == time.timestamp() and is_scheduled(nominal_time) and not is_scheduled(local_time):
        return nominal_time
    return local_time


def _localize_period(period: Period | None, zone: Any) -> Period:
    """
    Return the same instants in `zone`, for a schedule that Airflow advances in UTC, such as a `timedelta`.

    The start takes the smaller of the two UTC offsets, so that a Date column neither loses a day nor has none.
    """
    assert period
    start, end = (pendulum.instance(time).in_tz(zone) for time in (period.start, period.end))
    offset = min(start.utcoffset() or timedelta(), end.utcoffset() or timedelta())
    return type(period)(column=period.column, start=period.start.astimezone(timezone(offset)), end=end)
