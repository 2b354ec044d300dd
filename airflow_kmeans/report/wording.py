"""Formats numbers, shares and the phrases that describe a cluster."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from airflow_kmeans.features.encodings import Cycle, format_number
from airflow_kmeans.model.model import Model
from airflow_kmeans.record import Floats

# In deviations of all rows. A cluster's mean must lie this far from theirs to be called high, or very high.
_MIN_SCORE, _MIN_EXTREME_SCORE = 0.4, 1.5
# A value must hold this share of a cluster, and this much more than of all rows, to describe it.
_MIN_SHARE, _MIN_SHARE_GAIN = 1 / 3, 0.15
# Below this length of the mean direction, the values lie all around their circle.
_MIN_RESULTANT_LENGTH = 0.5
_DAY_PART_START_HOURS = (5, 12, 17, 22)
_DAY_PARTS = ("at night", "in the morning", "in the afternoon", "in the evening", "at night")


class Phrase(NamedTuple):
    """A quality such as "very high", and the column that has it. Columns that share a quality are listed together."""

    quality: str
    column: str = ""


class CostName(NamedTuple):
    """What a model's `sse` is called, and what it sums."""

    title: str
    definition: str


def get_cost_name(model: Model) -> CostName:
    """Return the name of the cost that `model` reports as `sse`."""
    if model.space.is_code.all():
        return CostName("Mismatches", "values that differ from their cluster's mode")
    if model.space.is_code.any():
        return CostName("Cost", "squared distances of the numbers, plus mismatches with the modes")
    if model.spec.distance == "euclidean":
        return CostName("SSE", "in scaled units")
    distance = model.spec.distance if isinstance(model.spec.distance, str) else "custom"
    return CostName("Cost", f"the sum of the {distance} distances")


def describe_number(label: str, score: float, is_time: bool, *, is_median: bool) -> Phrase | None:
    """Return a phrase such as "very high distance" or "low median fare", or None if `score` is near 0."""
    if abs(score) < _MIN_SCORE:
        return None
    below, above = ("early", "late") if is_time else ("low", "high")
    quality = above if score > 0 else below
    if is_median:
        quality += " median"
    return Phrase(f"very {quality}" if abs(score) >= _MIN_EXTREME_SCORE else quality, label)


def describe_share(label: str, share: float, overall: float) -> Phrase | None:
    """Return a phrase such as "mostly origin = JFK" if `share` is high and well above `overall`, or else None."""
    quality = "only" if share == 1 else "mostly" if share > 0.5 else "often"
    return Phrase(quality, label) if share >= _MIN_SHARE and share - overall >= _MIN_SHARE_GAIN else None


def describe_cycle(encoding: Cycle, direction: Floats, score: float) -> Phrase | None:
    """Return a phrase such as "pickup in the morning, around 11:10", or None if `score` or `direction` is small."""
    if score < _MIN_SCORE or math.hypot(*direction) < _MIN_RESULTANT_LENGTH:
        return None
    time_text = encoding.describe(direction)
    part = (
        f" {_DAY_PARTS[bisect(_DAY_PART_START_HOURS, int(time_text[:2]))]}," if encoding.feature.cycle == "day" else ""
    )
    return Phrase(f"{encoding.label}{part} around {time_text}")


def describe_position(label: str, position: str, score: float) -> Phrase | None:
    """Return a phrase such as "dropoff around 40.6413°N 73.7781°W", or None if `score` is small."""
    return Phrase(f"{label} around {position}") if score >= _MIN_SCORE else None


def join_phrases(phrases: Iterable[Phrase]) -> str:
    """Return `phrases` as text, such as "very high distance and fare; mostly origin = JFK"."""
    columns = defaultdict(list)
    for quality, column in phrases:
        columns[quality].append(column)
    return "; ".join(f"{quality} {join_with_and(names)}".strip() for quality, names in columns.items())


def join_with_and(parts: Iterable[str]) -> str:
    """Return `parts` joined as in "a, b and c"."""
    *first, last = parts
    return " and ".join(filter(None, [", ".join(first), last]))


def format_row_count(row_count: int) -> str:
    """Return `row_count` as in "1 row" or "1,200 rows"."""
    return f"{row_count:,} row{'' if row_count == 1 else 's'}"


def format_percent(share: float) -> str:
    """Return `share` as a percentage that is never rounded to 0% or 100%."""
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.1 or 0.99 < share < 1 else f"{share:.0%}"


def format_with_resolution(value: float, resolution: float) -> str:
    """Return `value` with three significant digits, or with the decimals that a finite `resolution` requires."""

    def count_decimals(size: float) -> int:
        return max(0, 2 - math.floor(math.log10(size)))

    decimals = count_decimals(abs(value))
    if math.isfinite(resolution):
        decimals = max(count_decimals(resolution), min(decimals, 3))
    if decimals > 6 or abs(value) >= 1e15:
        return format_number(value)
    text = f"{round(value, decimals) + 0:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text
