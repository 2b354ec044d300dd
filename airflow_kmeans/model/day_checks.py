"""Finds the broken days of a long window, which are too few to change the statistics of all its rows."""

from collections.abc import Iterator, Sequence
from datetime import date, timedelta

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.features.profile import DailyTotals
from airflow_kmeans.record import Record

# A day is in other units if its typical value differs by this factor, and by this many median absolute deviations.
_MIN_UNIT_FACTOR = 10
_MIN_DEVIATION_COUNT = 8
# A day with fewer values has no reliable typical value, and a source with fewer rows a day can miss one by chance.
_MIN_DAILY_ROWS = 20
_MAX_EMPTY_SHARE_INCREASE = 0.25
# The newest days are missing if they outnumber the window's longest other gap by this factor.
_MAX_TRAILING_GAP_FACTOR = 7
# Windows whose lengths differ by more than this share have different shares of empty days, as in a young table.
_MAX_LENGTH_DIFFERENCE = 0.15
_MAX_LISTED_RANGES = 5

#: The first and the last of consecutive days.
DateRange = tuple[date, date]


class DailySummary(Record):
    """
    The unusual days among the `day_count` whole days of a window.

    :param gaps: The days without a usable row.
    :param has_trailing_gap: The last gap ends the window, and is far longer than the others.
    :param rescaled_days: By feature, the days whose values are far larger or smaller than those of the other days.
    """

    day_count: int
    gaps: tuple[DateRange, ...]
    has_trailing_gap: bool
    rescaled_days: dict[str, tuple[date, ...]]

    @property
    def empty_share(self) -> float:
        """The share of the days that have no usable row."""
        return sum(map(_count_days, self.gaps)) / self.day_count


def summarize_days(first_day: date, totals: DailyTotals) -> DailySummary:
    """Return the unusual days among `totals`, which start with `first_day`."""
    row_counts = totals.row_counts
    days = np.array([first_day + timedelta(index) for index in range(len(row_counts))])
    gaps = _group_consecutive_days(days[row_counts == 0])
    has_trailing_gap = False
    if row_counts.any() and not row_counts[-1] and np.median(row_counts[row_counts > 0]) >= _MIN_DAILY_ROWS:
        longest_gap = max(map(_count_days, gaps[:-1]), default=0)
        has_trailing_gap = _count_days(gaps[-1]) > _MAX_TRAILING_GAP_FACTOR * longest_gap
    rescaled_days = {label: tuple(days[_find_rescaled_days(*sums)]) for label, sums in totals.log_sums.items()}
    return DailySummary(
        day_count=len(days),
        gaps=gaps,
        has_trailing_gap=has_trailing_gap,
        rescaled_days={label: found_days for label, found_days in rescaled_days.items() if found_days},
    )


def explain_broken_days(summary: DailySummary, history: Sequence[DailySummary]) -> Iterator[str]:
    """Yield each fault of `summary` that the summaries of recent published versions, `history`, do not have."""
    for label, days in summary.rescaled_days.items():
        accepted_days = {day for earlier in history for day in earlier.rescaled_days.get(label, ())}
        # A day of a DateTime column starts at the window's time of day, so its date can differ by 1 between runs.
        new_days = [day for day in days if all(abs((day - accepted).days) > 1 for accepted in accepted_days)]
        if new_days:
            yield (
                f"{label!r} differs from the other days by a factor over {_MIN_UNIT_FACTOR} on "
                f"{_format_ranges(_group_consecutive_days(new_days))}, as in other units"
            )
    comparable = [old for old in history if abs(old.day_count / summary.day_count - 1) <= _MAX_LENGTH_DIFFERENCE]
    if not comparable:
        return
    empty_shares = [earlier.empty_share for earlier in comparable]
    if summary.empty_share > max(float(np.median(empty_shares)), empty_shares[-1]) + _MAX_EMPTY_SHARE_INCREASE:
        empty_count = sum(map(_count_days, summary.gaps))
        yield f"{empty_count} of {summary.day_count} days have no usable rows: {_format_ranges(summary.gaps)}"
    elif summary.has_trailing_gap and not comparable[-1].has_trailing_gap:
        yield f"the newest days have no usable rows: {_format_ranges(summary.gaps[-1:])}"


def _find_rescaled_days(value_counts: NDArray[np.float64], log_sums: NDArray[np.float64]) -> NDArray[np.bool_]:
    is_reliable = value_counts >= _MIN_DAILY_ROWS
    if not is_reliable.any():
        return is_reliable
    means = log_sums / np.maximum(value_counts, 1)
    deviations = np.abs(means - np.median(means[is_reliable]))
    tolerance = max(np.log(_MIN_UNIT_FACTOR), _MIN_DEVIATION_COUNT * np.median(deviations[is_reliable]))
    return np.asarray(is_reliable & (deviations > tolerance))


def _group_consecutive_days(days: Sequence[date]) -> tuple[DateRange, ...]:
    ranges: list[DateRange] = []
    for day in days:
        if ranges and (day - ranges[-1][1]).days == 1:
            ranges[-1] = ranges[-1][0], day
        else:
            ranges.append((day, day))
    return tuple(ranges)


def _count_days(date_range: DateRange) -> int:
    return (date_range[1] - date_range[0]).days + 1


def _format_ranges(ranges: Sequence[DateRange]) -> str:
    """Return the longest of `ranges` as text, in the order of their dates."""
    listed = sorted(sorted(ranges, key=_count_days)[-_MAX_LISTED_RANGES:])
    text = ", ".join(str(first) if first == last else f"{first} to {last}" for first, last in listed)
    return text if len(listed) == len(ranges) else f"{text} and others"
