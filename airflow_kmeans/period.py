"""The period of time that a run with a window reads."""

from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

import pendulum
from pydantic import field_validator

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings import unwrap_type
from airflow_kmeans.record import Record
from airflow_kmeans.spec import Window

SECONDS_PER_DAY = 86_400
_MIN_DAYS, _MAX_DAYS = 7, 400


class Days(NamedTuple):
    """
    `day_count` consecutive days from `first`.

    :param start_seconds: The start of the first day, and `seconds_sql` a row's time, as in `build_seconds_sql`.
    """

    first: date
    day_count: int
    start_seconds: int
    seconds_sql: str

    @property
    def index_sql(self) -> str:
        """SQL for the index of a row's day among them."""
        day_before = self.start_seconds - SECONDS_PER_DAY
        return f"toUInt32(intDiv({self.seconds_sql} - ({day_before}), {SECONDS_PER_DAY}) - 1)"


class Period(Record):
    """The rows with `start <= column < end`."""

    column: str
    start: datetime
    end: datetime

    @field_validator("start", "end")
    @classmethod
    def _convert_to_fixed_offset(cls, time: datetime) -> datetime:
        """Python compares times of one zone by wall clock, which is ambiguous when daylight saving ends."""
        return datetime.fromisoformat(pendulum.instance(time).isoformat())

    def __str__(self) -> str:
        return f"{self.column} from {self.start:%Y-%m-%d %H:%M:%S%z} until before {self.end:%Y-%m-%d %H:%M:%S%z}"

    def build_condition(self, column_type: str) -> str:
        """Return the SQL condition for a column of `column_type`. Raise `KMeansError` unless it is a date or time."""
        start, end = self.build_bounds_sql(column_type)
        return f"{sql.quote_identifier(self.column)} >= {start} AND {sql.quote_identifier(self.column)} < {end}"

    def build_overlap_sql(self, column_type: str) -> str:
        """Return the aggregate condition that the column's range in a group of rows overlaps the period."""
        start, end = self.build_bounds_sql(column_type)
        column = sql.quote_identifier(self.column)
        return f"ifNull(max({column}) >= {start} AND min({column}) < {end}, 1)"

    def build_bounds_sql(self, column_type: str) -> tuple[str, str]:
        """Return SQL for `start` and `end`, to compare with a column of `column_type`."""
        base_type = unwrap_type(column_type)
        if base_type.startswith("DateTime"):
            return sql.format_datetime(self.start), sql.format_datetime(self.end)
        if base_type.startswith("Date"):  # whole days, by the calendar of the run's time zone
            return f"toDate32('{self.start:%Y-%m-%d}')", f"toDate32('{self.end:%Y-%m-%d}')"
        raise KMeansError(f"The window's column {self.column!r} has the type {column_type}. Use a Date or DateTime.")

    def get_elapsed_seconds(self, now: datetime) -> float:
        """Return the length of the part that has passed at `now`, or the whole length if it has not begun."""
        return ((min(self.end, now) if self.start < now else self.end) - self.start).total_seconds()

    def split_into_days(self, column_sql: str, column_type: str, now: datetime) -> Days | None:
        """Return the newest whole days that have passed at `now`, or None if they are less than a week."""
        # The hour that daylight saving takes from a window does not make its last day incomplete.
        elapsed_count = int((self.get_elapsed_seconds(now) + 3600) // SECONDS_PER_DAY)
        if elapsed_count < _MIN_DAYS:
            return None
        day_count = min(elapsed_count, _MAX_DAYS)
        start = self.start + timedelta(days=elapsed_count - day_count)
        start_seconds = int(start.timestamp())
        if not unwrap_type(column_type).startswith("DateTime"):
            start_seconds = (start.date() - date(1970, 1, 1)).days * SECONDS_PER_DAY
        return Days(start.date(), day_count, start_seconds, build_seconds_sql(column_sql, column_type))


def build_seconds_sql(value_sql: str, value_type: str) -> str:
    """Return SQL for a DateTime as a Unix time, or for a Date as that of its midnight in UTC."""
    number = f"toInt64(assumeNotNull({value_sql}))"
    return number if unwrap_type(value_type).startswith("DateTime") else f"({number} * {SECONDS_PER_DAY})"


def resolve_run_dates(
    window: Window | None, since: datetime | None, until: datetime | None
) -> tuple[Period | None, datetime | None]:
    """
    Return a fit's period and the date of its data. Without a `window`, `until` is only that date.

    :raises KMeansError: If the period is empty or reversed, or if `since` is given without `window`.
    """
    if period := resolve_period(window, since, until if window else None):
        return period, period.end
    return None, until and pendulum.instance(until)


def resolve_period(window: Window | None, start: datetime | None = None, end: datetime | None = None) -> Period | None:
    """
    Return the period of `window`, or None if `window` is None.

    :param start: The period's start. It is ignored if `window` has a `lookback`.
    :param end: The period's end, by default now. Days and longer units follow its time zone, which defaults to UTC.
    :raises KMeansError: If the period is empty or reversed, or if `start` or `end` is given without `window`.
    """
    if window is None:
        if start or end:
            raise KMeansError("since and until are the ends of a window. Give a window with its time column too.")
        return None
    end = end or pendulum.now("UTC")
    until = pendulum.instance(end)
    if end.tzinfo:  # pendulum resolves a wall-clock time that daylight saving skips differently from Python
        until = pendulum.instance(end.astimezone(UTC)).in_tz(until.tzinfo)  # type: ignore[arg-type]
    if window.lookback:
        since = _subtract_lookback(until, end, window.lookback)
    else:
        since = pendulum.instance(start).in_tz(until.tzinfo) if start else until  # type: ignore[arg-type]
    period = Period(column=window.column, start=since, end=until)
    if period.start > period.end:
        raise KMeansError(f"The window starts at {period.start}, which is after its end at {period.end}.")
    if period.start == period.end:
        raise KMeansError(
            "This run has no data interval, as with a cron string, an Asset or a manual trigger. "
            "Give its window a lookback, such as '30 days'."
        )
    return period


def _subtract_lookback(until: pendulum.DateTime, wall_clock: datetime, lookback: str) -> datetime:
    """Return the start of a window. `wall_clock` is `until` as it was given, which may be a skipped local time."""
    amount, unit = lookback.removesuffix("s").split()
    length = {f"{unit}s": int(amount)}
    if unit in ("second", "minute", "hour"):
        # In the UTC offset of `until`, so that 24 hours are one day of a Date column.
        return until.in_tz(pendulum.FixedTimezone(until.offset or 0)).subtract(**length)
    start = pendulum.naive(*wall_clock.timetuple()[:6], wall_clock.microsecond).subtract(**length)
    # fold=1 resolves a skipped or repeated time to the later instant, as Airflow's timetables do.
    return pendulum.datetime(*start.timetuple()[:6], start.microsecond, tz=until.timezone, fold=1)
