"""Builds or updates a model's search index."""

import logging
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from time import sleep

import numpy as np
from clickhouse_connect.driver.client import Client

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.column_types import get_storable_type
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.leases import Lease
from airflow_kmeans.clickhouse.settings import append_settings
from airflow_kmeans.clickhouse.shards import check_shard_connections
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings import Array, Number, can_read
from airflow_kmeans.model.model import Model
from airflow_kmeans.model.source_names import qualify_table
from airflow_kmeans.record import Record
from airflow_kmeans.registry.indexes import (
    drop_index,
    drop_index_tables,
    get_index_view_name,
    get_search_view_name,
    get_table_prefix,
)
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import build_not_found_error, list_stored_versions, load_model, read_model
from airflow_kmeans.scans.ids import check_ids
from airflow_kmeans.scans.source import Source, open_source, use_database
from airflow_kmeans.spec import Query
from airflow_kmeans.vector_search.cells import MAX_CELLS
from airflow_kmeans.vector_search.index import (
    Index,
    LoadedIndex,
    find_index,
    read_centroids,
    require_index,
    resolve_model_name,
)
from airflow_kmeans.vector_search.measurement import measure_index, merge_unmeasured_checksums
from airflow_kmeans.vector_search.quantization import train_codebook, write_codes
from airflow_kmeans.vector_search.rows import RowChanges, write_rows
from airflow_kmeans.vector_search.search import build_search_view_sql

log = logging.getLogger(__name__)

# A query that has just resolved the views needs time to open the previous build's tables.
_DROP_DELAY_SECONDS = 1.0
# Cells are retrained once the source has grown by this factor.
_MAX_ROW_GROWTH = 2
# Cells are also retrained once a default search must probe more than this multiple of its cells after training.
_MAX_PROBE_GROWTH = 2


class BuiltIndex(Record):
    """
    The result of `build_index`.

    :param name: The model's name.
    :param version: The model version that the index was built from.
    :param view: The parameterized view that searches from SQL.
    :param rows: The number of rows in the index.
    :param added_rows: The rows that were new, or all rows if the previous build was not reusable. A changed row counts
        here and in `removed_rows`.
    :param removed_rows: The rows of the previous build that the source no longer has.
    :param skipped_rows: The source's rows that have a missing value or an array of another length.
    :param cells: The number of cells.
    :param probes: The number of cells that a default search reads.
    """

    name: str
    version: int
    view: str
    rows: int
    added_rows: int
    removed_rows: int
    skipped_rows: int
    cells: int
    probes: int


def build_index(
    client: Client,
    model: str | Model,
    source: str | Query | None = None,
    *,
    compress: bool = False,
    cells: int | None = None,
    database: str | None = None,
    shards: Sequence[Client] = (),
) -> BuiltIndex:
    """
    Store a source's vectors by cluster, for `search` and `find_duplicates`. A later call applies the changes.

    :param client: A ClickHouse client.
    :param model: A model, or the name of one for its published version.
    :param source: A table, view or query with the model's id and features. By default the model's, under its `where`.
    :param compress: Also store one byte for every eight numbers, with which a search reads far fewer bytes.
    :param cells: The approximate number of cells. By default 4 times the square root of the row count.
    :param database: The spec's `database`, if `model` is a name. By default the connection's.
    :param shards: For a Distributed source, a client for each shard. With them, the vectors stay on the shards.
    :return: The search view's name and the index's counts.
    :raises KMeansError: If the model has no `id_column` or an unsupported distance or feature, if an id repeats, or if
        `cells` is out of range. The previous build stays in use.
    """
    db = Connection(client, shards=shards)
    if isinstance(model, str):
        model = load_model(Store(db, database), model, None)
    return write_index(db, model, source, compress=compress, cells=cells)


def remove_index(
    client: Client, name: str | Model, *, database: str | None = None, shards: Sequence[Client] = ()
) -> None:
    """
    Drop a model's index. The model is unchanged.

    :param client: A ClickHouse client.
    :param name: A model or its name.
    :param database: The spec's `database`. By default the connection's.
    :param shards: The shard clients that `build_index` was given.
    :raises KMeansError: If there is no index.
    """
    name, database = resolve_model_name(name, database)
    store = Store(Connection(client, shards=shards), database)
    require_index(store.tables, name)
    with store.acquire_lease(get_index_view_name(name)):
        drop_index(store.tables, name)


def write_index(
    db: Connection, model: Model, source: str | Query | None = None, *, compress: bool = False, cells: int | None = None
) -> BuiltIndex:
    """Run `build_index` on the open connection `db`, with the same arguments, result and errors."""
    if cells is not None and not 1 <= cells <= MAX_CELLS:
        raise KMeansError(f"cells must be from 1 to {MAX_CELLS:,}, not {cells}.")
    db = db.with_limits(model.spec.execution).with_tags(model=model.name)
    store = Store(db, model.database)
    _check_version_exists(store, model)
    if source is None:
        lookup_database = model.lookup_database
    else:
        lookup_database = db.get_database(None).name if isinstance(source, Query) else None
    with use_database(db, lookup_database):
        return _write_build(store, model, source, lookup_database, compress, cells)


def _write_build(
    store: Store,
    model: Model,
    source: str | Query | None,
    lookup_database: str | None,
    compress: bool,
    cells: int | None,
) -> BuiltIndex:
    """Write a new build under the index's lease and switch to it. After a failure, the previous build stays in use."""
    db = store.db
    rows = _open_index_source(db, model, source)
    check_ids(db, rows, model.spec)
    store.tables.create_database()
    check_shard_connections(db, store.database, rows.location)
    with store.acquire_lease(get_index_view_name(model.name)) as index_lease:
        index = _describe_index(model, rows, db, compress, cells, lookup_database)
        source_rows = index.trained_rows
        previous = find_index(store.tables, model.name)
        if previous and _can_reuse_cells(previous, index):
            index = previous.replace(
                built=index.built,
                condition=index.condition,
                lookup_database=lookup_database,
                trained_probes=previous.trained_probes or previous.default_probes,
            )
            if index.version != model.version:
                model = read_model(store, model.name, index.version)
                rows = _open_index_source(db, model, source).replace(condition=rows.condition)
        else:
            previous = None
        try:
            loaded, changes = _write_tables(store.tables, model, rows, index, previous)
            added_checksums = merge_unmeasured_checksums(db, index, changes.added_checksums, previous)
            index = measure_index(store.tables, loaded, added_checksums)
            if index.trained_probes and index.default_probes > _MAX_PROBE_GROWTH * index.trained_probes:
                log.info("Retraining the cells: probes rose from %d to %d", index.trained_probes, index.default_probes)
                drop_index_tables(store.tables, index.built)
                index = _describe_index(model, rows, db, compress, cells, lookup_database)
                loaded, _ = _write_tables(store.tables, model, rows, index, None)
                # The added rows may be too few to get cells of their own, so their recall is measured again.
                index = measure_index(store.tables, loaded, added_checksums)
            index = index.replace(trained_probes=index.trained_probes or index.default_probes)
            _switch_views(store, model, index, index_lease)
        except BaseException:
            with suppress(KMeansError):
                current = find_index(store.tables, model.name)
                if current is None or current.built != index.built:
                    drop_index_tables(store.tables, index.built)
            raise
    cell_count = sum(index.cells)
    log.info("The index of %s has %s rows in %s cells", model.name, f"{index.rows:,}", f"{cell_count:,}")
    return BuiltIndex(
        name=model.name,
        version=model.version,
        view=qualify_table(store.database, get_search_view_name(model.name)),
        rows=index.rows,
        added_rows=changes.added_count,
        removed_rows=changes.removed_count,
        skipped_rows=max(source_rows - index.rows, 0),
        cells=cell_count,
        probes=index.default_probes,
    )


def _check_version_exists(store: Store, model: Model) -> None:
    if model.version not in list_stored_versions(store, model.name):
        raise build_not_found_error(store, model.name, model.version)


def _open_index_source(db: Connection, model: Model, name: str | Query | None) -> Source:
    """Return the source `name`, or else that of `model`. Raise `KMeansError` if it or `model` cannot be indexed."""
    spec = model.spec
    if not spec.id_column:
        raise KMeansError(f"An index requires an id_column, but the model {model.name!r} has id_column=None.")
    if spec.distance not in ("euclidean", "cosine"):
        raise KMeansError(
            f"An index requires distance='euclidean' or 'cosine', but {model.name!r} has {spec.distance!r}."
        )
    if name is None and model.fitted_on_a_file:
        raise KMeansError(f"{model.name!r} was fitted on a file, whose rows were not stored. Pass a source to index.")
    source = open_source(db, name or model.source, [*spec.features, spec.id_column], where=None if name else spec.where)
    for encoding in model.space.encodings:
        column_type = source.get_type(encoding.feature)
        if not (isinstance(encoding, Array | Number) and can_read(encoding, column_type)):
            raise KMeansError(
                f"The feature {encoding.label!r} has the type {column_type} in {source.name}. "
                "An index requires numbers or arrays of numbers, as in the model's source."
            )
    return source


def _describe_index(
    model: Model, rows: Source, db: Connection, compress: bool, cells: int | None, lookup_database: str | None
) -> Index:
    """Return the description of a new, untrained index, which has no tables yet."""
    prefix = get_table_prefix(model.name, model.version) + uuid.uuid4().hex[:8]
    id_column = str(model.spec.id_column)
    return Index(
        name=model.name,
        version=model.version,
        database=model.database,
        trained=prefix,
        built=prefix,
        source=rows.location.table,
        condition=rows.condition,
        lookup_database=lookup_database,
        cluster=rows.location.cluster if db.shards else None,
        id_column=id_column,
        id_type=get_storable_type(rows.get_type(id_column)),
        space=model.space.replace(outliers="keep", fill=None),  # distances use unclipped, unfilled values
        mean=np.average(model.scaled_centroids, axis=0, weights=model.sizes),
        compress=compress,
        wanted_cells=cells,
        trained_rows=db.query_row(rows.build_select({"rows": "count()"}))["rows"],
    )


def _can_reuse_cells(previous: Index, new: Index) -> bool:
    """Return True if the cells of `previous` and the rows in them are valid for `new`."""
    settings = ["source", "cluster", "id_type"]
    if new.trained_rows:  # an empty source cannot train cells, so it empties the previous build of any version
        settings += ["version", "compress", "wanted_cells"]
    is_compatible = all(getattr(previous, setting) == getattr(new, setting) for setting in settings)
    return is_compatible and new.trained_rows <= _MAX_ROW_GROWTH * previous.trained_rows


def _write_tables(
    tables: Tables, model: Model, rows: Source, index: Index, previous: Index | None
) -> tuple[LoadedIndex, RowChanges]:
    """Write the rows and the codes of `index`, and return it with the changes since `previous`."""
    loaded, changes = write_rows(tables, model, rows, index, previous)
    index = loaded.index.replace(unmeasured_rows=index.unmeasured_rows + changes.added_count + changes.removed_count)
    if index.compress:
        if not previous:
            train_codebook(tables, loaded)
        loaded = replace(loaded, codebook=read_centroids(tables.db, index.get_table_path("codebook")))
        write_codes(tables, loaded, previous)
    return replace(loaded, index=index), changes


def _switch_views(store: Store, model: Model, index: Index, index_lease: Lease) -> None:
    """Point the views to the new build, and drop every other. Replacing the search view is the atomic commit."""
    tables = store.tables
    with store.acquire_lease(model.name) as model_lease:
        _check_version_exists(store, model)
        other_tables = set(tables.list_by_prefix(get_table_prefix(model.name))) - set(index.tables.values())
        views = [
            (get_index_view_name(model.name), _build_transition_sql(tables, find_index(tables, model.name), index)),
            (get_search_view_name(model.name), append_settings(build_search_view_sql(index), tables.deployment.read)),
            (get_index_view_name(model.name), _build_description_sql(index)),
        ]
        for view, query in views:
            index_lease.check()
            model_lease.check()
            tables.replace_view(view, query)
    if any(not table.startswith(index.built) for table in other_tables):
        sleep(_DROP_DELAY_SECONDS)
        index_lease.check()
        drop_index_tables(tables, get_table_prefix(model.name), keep=index.tables.values())


def _build_description_sql(index: Index) -> str:
    details = sql.quote_string(index.model_dump_json())
    return f"SELECT {index.version} AS version, {index.rows} AS rows, {details} AS details"


def _build_transition_sql(tables: Tables, old: Index | None, new: Index) -> str:
    """Return a query that describes `new` once the search view's definition names its table, and `old` until then."""
    is_committed = (
        f"SELECT count() FROM system.tables WHERE database = {sql.quote_string(tables.database)} "
        f"AND name = {sql.quote_string(get_search_view_name(new.name))} "
        f"AND position(create_table_query, {sql.quote_string(new.built)}) > 0"
    )
    candidates = [f"{_build_description_sql(index)}, {int(index is new)} AS is_new" for index in (old, new) if index]
    return f"SELECT version, rows, details FROM ({' UNION ALL '.join(candidates)}) WHERE is_new = ({is_committed})"
