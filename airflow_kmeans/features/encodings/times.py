"""Encodings of times, on a line or on a circle."""

import math
import re
from datetime import UTC, datetime, timedelta
from typing import Literal
from zoneinfo import ZoneInfoNotFoundError

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.calendar import SECONDS_PER_DAY, compute_days_since_new_year, convert_to_local_seconds
from airflow_kmeans.features.encodings.base import BaseEncoding, cast_to_float, format_number
from airflow_kmeans.features.graph import Graph, Tensor
from airflow_kmeans.features.vector import Part
from airflow_kmeans.record import Floats

_QUOTED_TEXT_PATTERN = "'(.*?)'"
# 1970-01-01 was a Thursday.
_EPOCH_DAYS_SINCE_MONDAY = 3.0


class Time(BaseEncoding):
    """Seconds since 1970, or since midnight for a time of day."""

    kind: Literal["time"] = "time"
    type: str

    def build_parts(self, column: str) -> list[Part]:
        return [Part(cast_to_float(f"toInt32({column}) * 86400" if self.type in ("Date", "Date32") else column))]

    def build_graph(self, graph: Graph) -> Tensor:
        return graph.read_scalar(self.input_name)

    def describe(self, values: Floats) -> str:
        timestamp = datetime.fromtimestamp(0, UTC) + timedelta(seconds=round(values[0]))
        return f"{timestamp:%H:%M}" if self.type.startswith("Time") else f"{timestamp:%Y-%m-%d %H:%M} UTC"


class Cycle(BaseEncoding):
    """
    A point on the unit circle, so that the end of a period lies beside its start.

    :param zone: For a column that has none. Otherwise the clusters would change with each reader's session.
    """

    measured = False
    kind: Literal["cycle"] = "cycle"
    type: str
    zone: str = "UTC"

    @property
    def dimensions(self) -> list[str]:
        return [f"{self.label} (cos)", f"{self.label} (sin)"]

    def build_parts(self, column: str) -> list[Part]:
        angle = f"{cast_to_float(self._build_phase_sql(column))} * {2 * math.pi!r}"
        return [Part(f"cos({angle})"), Part(f"sin({angle})")]

    def _build_phase_sql(self, column: str) -> str:
        if not isinstance(self.feature.cycle, str):
            return f"toFloat64({column}) / {self.feature.cycle!r}"
        if self.type.startswith("Time"):
            return f"toFloat64({column}) / 86400"
        day = "0"
        if self.type.startswith("DateTime"):
            default_zone = sql.quote_string(sql.quote_string(self.zone))
            zones = f"concat(toTypeName({column}), {default_zone})"  # the zone of the type comes first
            column = f"toTimeZone({column}, extract({zones}, {sql.quote_string(_QUOTED_TEXT_PATTERN)}))"
            day = f"(toHour({column}) * 3600 + toMinute({column}) * 60 + toSecond({column})) / 86400."
        return {
            "day": day,
            "week": f"(toDayOfWeek({column}) - 1 + {day}) / 7.",
            "year": f"(toDayOfYear({column}) - 1 + {day}) / 365.25",
        }[self.feature.cycle]

    def build_graph(self, graph: Graph) -> Tensor:
        angle = self._build_phase_graph(graph.read_scalar(self.input_name)) * (2 * math.pi)
        return graph.concatenate([angle.compute_cosine(), angle.apply("Sin")])

    def _build_phase_graph(self, values: Tensor) -> Tensor:
        """Return the phase of `values`, which for a time are seconds as in `Time`."""
        if not isinstance(self.feature.cycle, str):
            return values / float(self.feature.cycle or 1)
        if self.type.startswith("DateTime"):
            zone = parse_time_zone(self.type) or self.zone
            try:
                values = convert_to_local_seconds(values, zone)
            except ZoneInfoNotFoundError:
                raise KMeansError(f"Python has no data for the time zone {zone!r} of {self.label!r}.") from None
        if self.feature.cycle == "year":
            return compute_days_since_new_year(values / float(SECONDS_PER_DAY)) / 365.25
        period = float(SECONDS_PER_DAY * (7 if self.feature.cycle == "week" else 1))
        seconds = values + _EPOCH_DAYS_SINCE_MONDAY * SECONDS_PER_DAY
        return seconds.apply("Mod", period, fmod=1) / period

    def describe(self, values: Floats) -> str:
        if math.hypot(*values) < 0.2:  # spread around the circle, so that its mean angle says nothing
            return "any"
        phase = math.atan2(values[1], values[0]) / (2 * math.pi) % 1
        if not isinstance(self.feature.cycle, str):
            return format_number(phase * (self.feature.cycle or 1))
        days, pattern = {"day": (1, "%H:%M"), "week": (7, "%a %H:%M"), "year": (365.25, "%d %b")}[self.feature.cycle]
        first_monday_of_a_year = datetime(2001, 1, 1)
        return f"{first_monday_of_a_year + timedelta(minutes=round(phase * days * 1440)):{pattern}}"


def parse_time_zone(type_name: str) -> str | None:
    """Return the zone in a DateTime's `type_name`, or None if it has none."""
    match = re.search(_QUOTED_TEXT_PATTERN, type_name)
    return match[1] if match else None
