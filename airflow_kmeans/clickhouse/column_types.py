"""Pure functions of the names of ClickHouse types."""

import re

#: Matches the opening of a type that changes only how its argument is stored, or that adds NULL.
WRAPPER_PATTERN = r"(?:Nullable\(|LowCardinality\(|SimpleAggregateFunction\(\w+, )"
_NEVER_NULL = r"Array|Tuple|Map|Variant|Dynamic|JSON|Point|Ring|Polygon|Multi|LineString|\w*AggregateFunction"


def unwrap_type(column_type: str) -> str:
    """Return `column_type` without any outer Nullable, LowCardinality or SimpleAggregateFunction."""
    while match := re.fullmatch(rf"(?s){WRAPPER_PATTERN}(.*)\)", column_type):
        column_type = match[1]
    return column_type


def get_storable_type(column_type: str) -> str:
    """Return `column_type` with LowCardinality only around text. ClickHouse creates any other only under a setting."""
    return re.sub(
        r"LowCardinality\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)",
        lambda match: match[0] if "String" in match[1] else match[1],
        column_type,
    )


def make_nullable(column_type: str) -> str:
    """Return the Nullable form of the unwrapped `column_type`, or `column_type` itself if it has none."""
    inner_type = unwrap_type(column_type)
    return column_type if re.match(_NEVER_NULL, inner_type) else f"Nullable({inner_type})"
