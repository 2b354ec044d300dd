"""Chooses how each profile column is summarized: by its mean, by the shares of its values, or not at all."""

import re

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.errors import KMeansError, UnavailableError
from airflow_kmeans.features.encodings import Array, Encoding, build_encoding, unwrap_type
from airflow_kmeans.features.relation import PointRelation
from airflow_kmeans.model.model import Model
from airflow_kmeans.scans.discovery import scan_vocabulary
from airflow_kmeans.scans.source import Source
from airflow_kmeans.scans.topics import find_text_columns
from airflow_kmeans.spec import Feature
from airflow_kmeans.spec.base import MAX_CATEGORIES

_CODE_NAME = re.compile(
    r"\w*(code|zip|type)\d*|id|key|cd|no|nr|plz|postal|fips|sku|status|kind|class|category|label|group|segment|plan"
    r"|region|zone|district|country|state|city|store|branch|vendor|channel|department|gender|sex"
)
_QUANTITY_NAME = re.compile(
    r"\w*(count|amount|total)|n|num|cnt|qty|quantity|sum|price|cost|fee|fare|tip|tax|spend|revenue|income|salary|age"
    r"|tenure|recency|frequency|size|length|weight|height|distance|duration|delay|score|rating|children|\w{2,}[^su]s"
)
_MAX_CODE_VALUES = 12
_MAX_KEYS = 20


def compute_max_categories(model: Model) -> int:
    """Return the maximum number of a category's values whose shares are computed for `model`."""
    return min(max(2**16 // model.k, _MAX_KEYS), MAX_CATEGORIES)


def list_extra_columns(model: Model) -> list[str]:
    """Return the profile columns of `model` that are not also plain features."""
    profile = model.spec.profile
    features = {feature.column for feature in model.spec.features if feature.column == feature.label}
    columns = filter(None, [*profile.columns, profile.longitude, profile.latitude])
    return [column for column in dict.fromkeys(columns) if column not in features]


def scan_extra_encodings(db: Connection, source: Source, rows: PointRelation, model: Model) -> list[Encoding]:
    """
    Return the encodings of the extra columns that have a mean or frequent values. Keys and texts are omitted.

    :raises UnavailableError: If ClickHouse is unavailable. A column that causes a permanent error is omitted.
    """
    columns = [column for column in list_extra_columns(model) if column in model.spec.profile.columns]
    text_columns = find_text_columns(db, source, columns)
    encodings = []
    for column in columns:
        if column in text_columns:
            continue
        column_type = unwrap_type(source.get_type(column))
        # Tags and maps cost an aggregate for each value, and a category one for all.
        max_categories = _MAX_KEYS if column_type.startswith(("Array", "Map")) else compute_max_categories(model)
        feature = Feature(
            column=column,
            category=column_type == "Bool" or _query_is_categorical(db, source, column),
            max_categories=max_categories,
        )
        try:
            encodings.append(scan_vocabulary(db, source, build_encoding(feature, source.get_type(column)), rows.weight))
        except UnavailableError:
            raise
        except KMeansError:
            continue
    max_dimensions = max(_MAX_KEYS, model.rows / 2)
    return [
        encoding
        for encoding in encodings
        if not isinstance(encoding, Array) and len(encoding.dimensions) - 1 <= max_dimensions
    ]


def _query_is_categorical(db: Connection, source: Source, column: str) -> bool:
    """
    Return True if the integer `column` holds codes rather than quantities, by its name or else by its values.

    A few distinct values count as codes: their shares are valid in both cases, and their mean may not be.
    """
    if not re.fullmatch(r"U?Int\d+|Decimal\(\d+, 0\)", unwrap_type(source.get_type(column))):
        return False
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", column)]
    for word in reversed(words):  # price_code is a code, and code_count is not
        if _CODE_NAME.fullmatch(word) or _QUANTITY_NAME.fullmatch(word):
            return bool(_CODE_NAME.fullmatch(word)) and "per" not in words
    value = f"toFloat64({source.read(column)})"
    aggregates = {
        "rows": f"count({value})",
        "values": f"uniq({value})",
        "low": f"min({value})",
        "high": f"max({value})",
    }
    row_count, distinct_count, low, high = db.query_row(source.build_select(aggregates)).values()
    if not row_count or low < 0:
        return False
    # Postcodes have about the same number of digits, repeat, and leave most of their range unused.
    like_postcodes = low >= 100 and high < 100 * low and 5 * distinct_count < min(row_count, high - low)
    return bool(distinct_count <= min(_MAX_CODE_VALUES, row_count / 2) or like_postcodes)
