"""Finds what a type does not say: the length of an array, the zone of a time and the values of a category."""

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.settings import Settings
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings import OTHER, Array, Category, Code, Cycle, Encoding, Map, Tags
from airflow_kmeans.features.relation import ARRAY_BLOCK_ROWS, build_weight_condition
from airflow_kmeans.features.vocabulary import (
    MAX_DISTINCT_VALUES,
    ValueCounts,
    fit_vocabulary,
    get_max_value_count,
    has_vocabulary,
)
from airflow_kmeans.scans.source import Source


def detect_length(db: Connection, source: Source, encoding: Encoding, no_rows_error: KMeansError) -> Encoding:
    """Return an Array with the length of its first non-empty value. Raise `no_rows_error` if the source is empty."""
    if not isinstance(encoding, Array):
        return encoding
    length = f"length({source.read(encoding.feature)})"
    # Without a condition, LIMIT applies before the expression. With one, it is evaluated for a granule or more.
    first = db.query_rows(source.build_select({"length": length}, limit=1))
    if not first:
        raise no_rows_error
    if not first[0]["length"]:
        query = source.build_select({"length": length}, where=f"{length} > 0", limit=1)
        first = db.query_rows(query, {"max_block_size": ARRAY_BLOCK_ROWS, "max_threads": 1})
    if not first:
        raise KMeansError(f"No row of {source.name} has any number in the array {encoding.label!r}. Check the filter.")
    return encoding.replace(length=first[0]["length"])


def set_time_zone(source: Source, encoding: Encoding) -> Encoding:
    """Return a Cycle with the time zone of `source`, and any other `encoding` unchanged."""
    return encoding.replace(zone=source.time_zone) if isinstance(encoding, Cycle) else encoding


def scan_vocabulary(db: Connection, source: Source, encoding: Encoding, weight: str | None) -> Encoding:
    """Return `encoding` with its vocabulary, if it has one, from a scan that counts its values in all rows."""
    if not has_vocabulary(encoding):
        return encoding
    query = _build_value_counts_sql(source, encoding, weight, get_max_value_count(encoding))
    limits: Settings = {"max_rows_to_group_by": MAX_DISTINCT_VALUES[encoding.kind], "group_by_overflow_mode": "break"}
    row = db.query_row(query, limits)
    weights = dict(zip(row["values"], row["shares"], strict=True))
    return fit_vocabulary(encoding, ValueCounts(weights, row["distinct"], row["rows"], row["weight"]), source.name)


def _build_value_counts_sql(source: Source, encoding: Category | Code | Map, weight: str | None, limit: int) -> str:
    """Return the query for the counts of a feature's values, and for the `limit` most common with their weights."""
    column = source.read(encoding.feature)
    text = (
        f"arrayJoin({encoding.build_texts_sql(column)})"
        if isinstance(encoding, Tags | Map)
        else encoding.build_text_sql(column)
    )
    each_value = source.build_select(
        {"value": "assumeNotNull(_km_text)", "copies": "count()", "share": f"toFloat64(sum({weight or 1}))"},
        definitions={"_km_text": text},
        where=sql.join_conditions("_km_text IS NOT NULL", build_weight_condition(weight)),
        group_by=["value"],
    )
    value, copies, share = map(sql.get_output_alias, ("value", "copies", "share"))
    nameable = f"isValidUTF8({value}) AND {value} != {sql.quote_string(OTHER)}"
    return sql.build_select(
        {
            "distinct": "count()",
            "rows": f"sum({copies})",
            "weight": f"sum({share})",
            "shares": "arrayMap(_km_entry -> -_km_entry.1, _km_most_common)",
            "values": "arrayMap(_km_entry -> CAST(_km_entry.2, 'String'), _km_most_common)",
        },
        f"({each_value})",
        definitions={"_km_most_common": f"groupArraySortedIf({limit})((-{share}, {value}), {nameable})"},
    )
