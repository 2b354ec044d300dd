"""Finds the rows nearest to a vector."""

import re
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from clickhouse_connect.driver.client import Client
from numpy.typing import ArrayLike

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.settings import Settings
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings import Array, unwrap_type
from airflow_kmeans.features.inputs import wrap_user_sql
from airflow_kmeans.features.relation import POINT
from airflow_kmeans.model.model import Model
from airflow_kmeans.registry.indexes import get_index_view_name
from airflow_kmeans.scans.source import use_database
from airflow_kmeans.vector_search.index import (
    Float32Array,
    Index,
    LoadedIndex,
    format_float32_array,
    query_cell_sizes,
    require_index,
    resolve_model_name,
)
from airflow_kmeans.vector_search.quantization import build_shortlist_sql
from airflow_kmeans.vector_search.recall import DEFAULT_RECALL, DEFAULT_TOP, MEASURED_TOPS
from airflow_kmeans.vector_search.source import get_indexed_source, upgrade_index

MAX_TOP = 10_000
# On a few thousand rows, these optimizations cost more in planning and thread handoff than they save.
_SEARCH_SETTINGS: Settings = {
    "query_plan_optimize_lazy_materialization": 0,
    "use_query_condition_cache": 0,
    "optimize_move_to_prewhere": 0,
    "local_filesystem_read_method": "pread",
    "compile_expressions": 0,
    "compile_sort_description": 0,
}
# A search through an outdated entry fails its build check, and loads the current build.
_INDEX_CACHE: WeakKeyDictionary[Client, dict[tuple[str | None, str], tuple[LoadedIndex, Settings]]] = (
    WeakKeyDictionary()
)


class Hit(NamedTuple):
    """
    A result of `search`.

    :param id: The row's id. An id that is neither a number nor text is converted to text.
    :param distance: The row's distance from the query vector, by the model's distance.
    """

    id: Any
    distance: float


def search(
    client: Client,
    name: str | Model,
    vector: ArrayLike,
    top: int = DEFAULT_TOP,
    *,
    recall: float = DEFAULT_RECALL,
    where: str | None = None,
    database: str | None = None,
) -> list[Hit]:
    """
    Return the `top` rows nearest to a vector by the model's distance.

    For a user without a grant on the index's tables, it scans the source under that user's row policies.

    :param client: A ClickHouse client.
    :param name: A model or its name, for which `build_index` was called.
    :param vector: The features' values, in the source's units.
    :param top: The maximum number of hits, from 1 to 10,000.
    :param recall: The share of the true nearest rows to find, on average. 1 reads the whole index.
    :param where: A SQL condition on the current values of the source's columns.
    :param database: The spec's `database`. By default the connection's.
    :return: The hits, nearest first.
    :raises KMeansError: If there is no index, or if `vector`, `top`, `recall` or `where` is invalid.
    """
    if not (isinstance(top, int | np.integer) and 1 <= top <= MAX_TOP):
        raise KMeansError(f"top must be an integer from 1 to {MAX_TOP:,}, not {top!r}.")
    if not 0 < recall <= 1:
        raise KMeansError(f"recall must be above 0 and at most 1, not {recall!r}.")
    name, database = resolve_model_name(name, database)
    db = Connection(client)
    cache = _INDEX_CACHE.setdefault(client, {})
    key = (database or client.database, name)
    while True:
        cached = cache.get(key)
        failure = None
        if cached:
            try:
                loaded, settings = cached
                stored_vector = _convert_query_vector(loaded.index, vector)
                build_check = _build_check_sql(loaded.index)
                with use_database(db, loaded.index.lookup_database if where else None):
                    return query_nearest_rows(db, loaded, stored_vector, top, recall, where, settings, build_check)
            except KMeansError as error:
                failure = error
        tables = Tables(db, database)
        index = require_index(tables, name)
        if cached and failure and cached[0].index.built == index.built:
            raise failure
        index = upgrade_index(tables, index)
        # system.tables lists only the tables that the user has a grant on.
        if not tables.filter_existing(index.tables["rows"]):
            with use_database(db, index.lookup_database):
                return _scan_source(db, index, _convert_query_vector(index, vector), top, where)
        cache[key] = LoadedIndex.load_tables(db, index), tables.deployment.read


def _build_check_sql(index: Index) -> str:
    """Return a condition that throws if another build is in use. An interrupted build leaves the old tables behind."""
    view = sql.quote_identifier(index.database, get_index_view_name(index.name))
    match_count = (
        f"SELECT count() FROM {view} WHERE JSONExtractString(details, 'built') = {sql.quote_string(index.built)}"
    )
    return f"NOT throwIf(({match_count}) = 0, 'The index was rebuilt during the search.')"


def _scan_source(db: Connection, index: Index, vector: Float32Array, top: int, where: str | None) -> list[Hit]:
    """Return the exact nearest rows of the source, without reading the index's tables."""
    rows = get_indexed_source(index).build_relation(index.space, None)
    id_column = sql.quote_identifier(index.id_column)
    query = rows.build_select(
        {
            "id": _build_id_sql(index, id_column),
            "distance": index.build_distance_sql(format_float32_array(vector), index.build_stored_vector_sql(POINT)),
        },
        where=wrap_user_sql(where) if where else "1",
        order_by=["distance", id_column],
        limit=top,
    )
    return [Hit(*row.values()) for row in db.query_rows(query)]


def query_nearest_rows(
    db: Connection,
    loaded: LoadedIndex,
    vector: Float32Array,
    top: int,
    recall: float,
    where: str | None = None,
    settings: Settings = {},
    build_check: str | None = None,
) -> list[Hit]:
    """Return the hits of `search` for a `vector` in the stored form. `build_check` is an additional SQL condition."""
    index = loaded.index
    order = np.argsort(loaded.compute_cell_scores(vector))
    compression = index.compression if index.compression and recall < index.compression.recall and not where else None
    probes = index.curves.get_probe_count(top, recall / compression.recall if compression else recall, len(order))
    matches = None
    if where:
        matching_ids = get_indexed_source(index).build_select(
            {"id": sql.quote_identifier(index.id_column)}, where=wrap_user_sql(where)
        )
        matches = f"id GLOBAL IN ({matching_ids})"
    if matches:  # as many matching rows are compared as a search without a filter compares
        matching = query_cell_sizes(db, index.get_table_path("rows"), len(order), matches)[order]
        probes = max(probes, int(np.searchsorted(np.cumsum(matching), probes * index.rows / len(order))) + 1)
    while True:
        cells = np.sort(order[:probes]).tolist()
        shortlisted = compression and build_shortlist_sql(
            loaded, vector, cells, compression.shortlist * max(top, DEFAULT_TOP)
        )
        condition = shortlisted or sql.join_conditions(f"cell IN {sql.format_array(cells)}", matches)
        query = build_search_sql(
            index, _build_id_sql(index), format_float32_array(vector), sql.join_conditions(condition, build_check), top
        )
        hits = [
            Hit(*row.values())
            for row in db.query_rows(query, {**db.filter_supported_settings(_SEARCH_SETTINGS), **settings})
        ]
        if len(hits) == top or probes >= len(order):
            return hits
        probes *= 4


def build_search_view_sql(index: Index) -> str:
    """Return the query of the search view of `index`, which has the parameters `vector` and `top`."""
    parameter = "{vector:Array(Float64)}"
    top = "{top:UInt32}"
    cells = sum(index.cells)
    parts = {
        encoding.label: f"arraySlice({parameter}, {span.start + 1}, {encoding.length})"
        if isinstance(encoding, Array)
        else f"{parameter}[{span.start + 1}]"
        for encoding, span in index.space.iterate_spans()
    }
    point = index.space.build_point(lambda feature: parts[feature.label]).even_array
    vector = f"(SELECT {index.build_stored_vector_sql(point)})"
    valid = (
        f"length({parameter}) = {index.width} AND {index.space.build_valid_sql(lambda feature: parts[feature.label])}"
    )
    message = sql.quote_string(
        f"The vector must have {index.width} finite numbers, and a nonzero norm for the cosine distance."
    )
    probe_counts = {limit: index.curves.get_probe_count(limit, DEFAULT_RECALL, cells) for limit in MEASURED_TOPS}
    measured = (f"{top} <= {limit}, {probe_count}" for limit, probe_count in probe_counts.items())
    extrapolated = f"{probe_counts[MEASURED_TOPS[-1]]} * (intDiv({top} - 1, {MEASURED_TOPS[-1]}) + 1)"
    probed = (
        f"SELECT position FROM {index.get_table_path('centroids')} WHERE NOT throwIf(NOT ({valid}), {message}) "
        f"ORDER BY L2SquaredDistance(centroid, {vector}) LIMIT multiIf({', '.join(measured)}, {extrapolated})"
    )
    return build_search_sql(index, "id", vector, f"cell GLOBAL IN ({probed})", top)


def build_search_sql(index: Index, column: str, vector: str, condition: str, top: int | str) -> str:
    """Return the query for `column` and the distance of the `top` rows nearest to `vector` that match `condition`."""
    return (
        f"SELECT {column}, {index.build_distance_sql(vector)} AS distance FROM {index.get_table_path('rows')}\n"
        f"WHERE {condition} ORDER BY distance, id LIMIT {top}"
    )


def _build_id_sql(index: Index, column: str = "id") -> str:
    """Return SQL for the id `column` in a type that Arrow transfers unchanged."""
    is_native = re.fullmatch(r"U?Int(8|16|32|64)|Float\d+|String", unwrap_type(index.id_type))
    return column if is_native else f"toString({column})"


def _convert_query_vector(index: Index, vector: ArrayLike) -> Float32Array:
    """Validate `vector`, which is in source units, and return it in the stored form of `index`."""
    try:
        values = np.asarray(vector, float)
    except (TypeError, ValueError):
        raise KMeansError(f"vector must be a list of numbers, not {vector!r:.80}.") from None
    if values.shape not in ((index.width,), (1, index.width)):
        shape_text = " x ".join(map(str, values.shape)) or "1"
        raise KMeansError(
            f"vector has {shape_text} numbers, but the index of {index.name!r} requires the length {index.width}."
        )
    if not np.isfinite(values).all():
        raise KMeansError(f"vector has a NaN or infinite value at index {np.isfinite(values).argmin()}.")
    point = index.space.from_source_units(values.ravel())
    if index.space.unit_length and not point.any():
        raise KMeansError("vector has norm 0 in the model's space, so its cosine distance is undefined.")
    return (point - index.mean).astype(np.float32)
