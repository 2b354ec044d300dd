"""The graph for local times and dates. ONNX has no calendar, so the graph holds tables of offsets and years."""

from bisect import bisect_left
from datetime import datetime
from functools import cache
from zoneinfo import ZoneInfo

import numpy as np

from airflow_kmeans.features.graph import Tensor

SECONDS_PER_DAY = 86400
# The first day of each year in the range of DateTime64, in days since 1970.
_YEAR_STARTS = np.arange("1900", "2301", dtype="datetime64[Y]").astype("datetime64[D]").astype(float)


def convert_to_local_seconds(timestamps: Tensor, zone: str) -> Tensor:
    """
    Return the whole seconds from 1970-01-01 00:00 to the wall-clock time of the Unix `timestamps` in `zone`.

    :raises ZoneInfoNotFoundError: If Python has no data for `zone`.
    """
    starts, offsets = _list_utc_offsets(zone)
    return timestamps.apply("Floor") + timestamps.find_interval(starts).look_up(offsets)


def compute_days_since_new_year(days: Tensor) -> Tensor:
    """Return the time since 1 January for `days` since 1970."""
    return days - days.find_interval(_YEAR_STARTS).look_up(_YEAR_STARTS)


@cache
def _list_utc_offsets(zone: str) -> tuple[list[int], list[float]]:
    """Return the timestamps at which the UTC offset of `zone` changes, and the offset in seconds from each."""
    zone_info = ZoneInfo(zone)

    def get_offset(timestamp: int) -> float:
        offset = datetime.fromtimestamp(timestamp, zone_info).utcoffset()
        return offset.total_seconds() if offset else 0.0

    def find_transition(day: int) -> int:
        seconds = range(day, day + SECONDS_PER_DAY)
        return day + bisect_left(seconds, True, key=lambda second: get_offset(second) != get_offset(day))

    # `zoneinfo` does not list its transitions, so they are found by bisection within each day whose ends differ.
    days = range(int(_YEAR_STARTS[0]) * SECONDS_PER_DAY, int(_YEAR_STARTS[-1]) * SECONDS_PER_DAY, SECONDS_PER_DAY)
    changed_indexes = np.flatnonzero(np.diff(list(map(get_offset, days))))
    starts = [days[0], *(find_transition(days[index]) for index in changed_indexes)]
    return starts, list(map(get_offset, starts))
