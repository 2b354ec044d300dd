"""How each type of column becomes numbers, and how those numbers are shown to a person again."""

import re
from typing import Annotated, Any

from clickhouse_connect.datatypes.registry import get_from_name
from pydantic import Field

from airflow_kmeans.clickhouse.column_types import unwrap_type
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings.base import format_number, is_number
from airflow_kmeans.features.encodings.categories import BOOLEANS, OTHER, Category, Code, Tags
from airflow_kmeans.features.encodings.coordinates import Coordinates
from airflow_kmeans.features.encodings.numbers import Array, Map, Number, Tuple
from airflow_kmeans.features.encodings.times import Cycle, Time
from airflow_kmeans.spec import Feature, GeoPoint

__all__ = ["OTHER", "Array", "Category", "Code", "Coordinates", "Cycle", "Encoding", "Map", "Number", "Tags", "Time"]
__all__ += ["Tuple", "build_encoding", "can_read", "format_number", "is_number", "unwrap_type"]

Encoding = Annotated[
    Number | Time | Cycle | Category | Tags | Code | Tuple | Array | Map | Coordinates, Field(discriminator="kind")
]

_TEXT = r"String|FixedString.*|Enum.*"
_ID = r"UUID|IPv[46]"
_TIME = r"Date.*|Time.*"


def build_encoding(feature: Feature, column_type: str) -> Encoding:
    """
    Return the encoding of `feature` for `column_type`, without what depends on the rows, such as a category's values.

    :raises KMeansError: If the type cannot be clustered, or does not support the feature's `log` or `cycle`.
    """
    type_name = unwrap_type(column_type)
    if isinstance(feature, GeoPoint):
        return _build_coordinates(feature, type_name)
    encoding = _choose_encoding(feature.model_copy(update={"log": bool(feature.log)}), type_name)
    subject = f"The feature {feature.label!r} has the type {column_type}"
    if type_name.startswith("AggregateFunction"):
        raise KMeansError(
            f"{subject}, which is a partial aggregate and not a value. Merge the states in a Query, as in "
            "SELECT key, sumMerge(total) AS total FROM t GROUP BY key. Where each key has one row, "
            "Feature(expression='finalizeAggregation(...)') will do."
        )
    if encoding is None and re.fullmatch(_ID, type_name):
        raise KMeansError(
            f"{subject}, so it looks like an id. Pass it as id_column, or set category=True in a Feature if it has "
            "few values."
        )
    if encoding is None:
        raise KMeansError(
            f"{subject}, which cannot be clustered. Use numbers, times, categories, an Array of text, or an Array, "
            "Tuple or Map of numbers, or convert it with Feature(expression=...)."
        )
    if feature.log and not isinstance(encoding, Number | Tuple | Array | Map):
        raise KMeansError(f"log needs numbers, but the feature {feature.label!r} has the type {column_type}.")
    if feature.cycle and not (isinstance(encoding, Cycle) and _has_cycle(type_name, feature.cycle)):
        raise KMeansError(
            f"{subject}, which has no cycle {feature.cycle!r}. "
            "A number takes its period, a DateTime 'day', 'week' or 'year', and a Date 'week' or 'year'."
        )
    return encoding


def can_read(fitted: Encoding, column_type: str) -> bool:
    """Return True if the `fitted` encoding interprets `column_type` as it did the type that it was fitted on."""

    def get_signature(encoding: Encoding) -> tuple[object, ...]:
        has_time_of_day = getattr(encoding, "type", "").startswith(("DateTime", "Time"))
        encoding_kind = "category" if isinstance(encoding, Code) else encoding.kind
        return encoding_kind, has_time_of_day, getattr(encoding, "elements", ()), getattr(encoding, "text_keys", None)

    holds_codes = fitted.kind in ("category", "code") and re.fullmatch(r"U?Int\d+", unwrap_type(column_type))
    return bool(holds_codes) or get_signature(build_encoding(fitted.feature, column_type)) == get_signature(fitted)


def _build_coordinates(feature: GeoPoint, tuple_type: str) -> Coordinates:
    for column, element_type in zip(feature.columns, _parse_type(tuple_type).element_types, strict=True):
        if not is_number(element_type.name):
            raise KMeansError(
                f"The column {column!r} of a GeoPoint has the type {element_type.name}. It must hold degrees as "
                "numbers. Convert it in a Query or a view, as with toFloat64OrNull."
            )
    return Coordinates(feature=feature)


def _choose_encoding(feature: Feature, type_name: str) -> Encoding | None:
    if feature.category and type_name == "Bool":
        return Category(feature=feature, values=BOOLEANS, boolean=True)
    if feature.category or re.fullmatch(_TEXT, type_name):
        return Category(feature=feature)
    if re.fullmatch(_TIME, type_name):
        return Cycle(feature=feature, type=type_name) if feature.cycle else Time(feature=feature, type=type_name)
    if is_number(type_name):
        return Cycle(feature=feature, type=type_name) if feature.cycle else Number(feature=feature)
    if type_name.startswith("QBit("):
        return Array(feature=feature, element_type=type_name)
    if type_name.startswith("Array(") and is_number(type_name[6:-1]):
        return Array(feature=feature, element_type=type_name[6:-1])
    if type_name.startswith("Array(") and re.fullmatch(_TEXT, unwrap_type(type_name[6:-1])):
        return Tags(feature=feature)
    if type_name.startswith("Map("):
        key, value = (getattr(_parse_type(type_name), part).name for part in ("key_type", "value_type"))
        return Map(feature=feature, text_keys=unwrap_type(key) == "String") if is_number(value) else None
    elements = _get_numeric_elements("Tuple(Float64, Float64)" if type_name == "Point" else type_name)
    return Tuple(feature=feature, elements=elements) if elements else None


def _has_cycle(type_name: str, cycle: str | float) -> bool:
    if is_number(type_name) or not isinstance(cycle, str):
        return is_number(type_name) and not isinstance(cycle, str)
    return type_name.startswith("DateTime") or (cycle == "day") == type_name.startswith("Time")


def _get_numeric_elements(type_name: str) -> tuple[str, ...]:
    """Return the names of a Tuple's elements, if they are all numbers."""
    if not type_name.startswith("Tuple("):
        return ()
    parsed = _parse_type(type_name)
    types = [element.name for element in parsed.element_types]
    return tuple(parsed.element_names or map(str, range(1, len(types) + 1))) if all(map(is_number, types)) else ()


def _parse_type(type_name: str) -> Any:
    return get_from_name(" ".join(type_name.split()))
