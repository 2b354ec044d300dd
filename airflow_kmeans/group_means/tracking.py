"""Creates and removes the view with the mean vector of each group of a table."""

import re
from collections.abc import Sequence

from clickhouse_connect.driver.client import Client

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.settings import append_settings
from airflow_kmeans.clickhouse.view_types import get_widest_type
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings import Array, Encoding, Number, is_number, unwrap_type
from airflow_kmeans.group_means.definition import Definition
from airflow_kmeans.group_means.migration import parse_definition
from airflow_kmeans.group_means.sums import GroupSums
from airflow_kmeans.model.source_names import qualify_table
from airflow_kmeans.registry.group_means import (
    delete_definition,
    find_definition_json,
    list_definition_names,
    save_definition_json,
)
from airflow_kmeans.registry.store import Store
from airflow_kmeans.scans.source import Source, open_source
from airflow_kmeans.spec import Feature


def track_group_means(
    client: Client,
    name: str,
    *,
    source: str,
    group_by: str | Sequence[str],
    features: str | Sequence[str],
    length: int | None = None,
    incremental: bool = False,
    database: str | None = None,
    shards: Sequence[Client] = (),
) -> str:
    """
    Create a view with the mean of each feature for each group. The call is idempotent.

    :param client: A clickhouse-connect client.
    :param name: The name of the means. The view is `kmeans_means_<name>`.
    :param source: A table or a view.
    :param group_by: The column or columns that identify a group.
    :param features: Columns of numbers, or of arrays of numbers.
    :param length: The length of the arrays. By default the most common one. Other rows are skipped.
    :param incremental: Keep sums through a materialized view, which makes reads fast and the source's inserts slower.
        The source must be a MergeTree table, or a Distributed table over such.
    :param database: The database for the view. By default the connection's.
    :param shards: For incremental means of a Distributed source, a client for each shard.
    :return: The view's qualified name, which a spec takes as its `source`.
    :raises KMeansError: If a column or the source's engine is unsupported, or `name` exists with other settings.
    """
    store = Store(Connection(client, shards=shards), database)
    return create_group_means(store, name, source, group_by, features, length, incremental)


def remove_group_means(
    client: Client, name: str, *, database: str | None = None, shards: Sequence[Client] = ()
) -> None:
    """
    Drop the view, and the sums if it is incremental. Concurrent inserts into the source are safe.

    :param client: A clickhouse-connect client.
    :param name: The name that `track_group_means` was given.
    :param database: The view's database. By default the connection's.
    :param shards: For incremental means of a Distributed source, a client for each shard.
    :raises KMeansError: If `database` has no group means `name`.
    """
    store = Store(Connection(client, shards=shards), database)
    if not (definition := _read_definition(store, name)):
        existing_names = ", ".join(list_definition_names(store)[:20])
        raise KMeansError(
            f"The database {store.database!r} has no group means {name!r}. It has {existing_names or 'none'}."
        )
    with store.acquire_lease(_get_view_name(name)) as lease:
        sums = _build_sums(store, _read_definition(store, name) or definition)
        lease.check()
        store.tables.drop(_get_view_name(name))
        if sums:
            sums.drop_tables()
        delete_definition(store, name)


def create_group_means(
    store: Store,
    name: str,
    table: str,
    group_by: str | Sequence[str],
    features: str | Sequence[str],
    length: int | None,
    incremental: bool = False,
) -> str:
    """Run `track_group_means` on an open `store`, with `table` as its source."""
    keys, columns = ([names] if isinstance(names, str) else list(names) for names in (group_by, features))
    view_columns = [*keys, *columns, "kmeans_rows"]
    if not (name and keys and columns) or len(set(view_columns)) < len(view_columns):
        raise KMeansError(
            f"name={name!r}, group_by={keys} and features={columns} must be non-empty, with no column given twice."
        )
    if length is not None and length < 1:
        raise KMeansError(f"length must be 1 or more, not {length}.")
    source = open_source(store.db, table, [*keys, *columns])
    stored = _read_definition(store, name)
    stored_lengths = stored.lengths if stored else {}
    definition = Definition(
        name=name,
        location=source.location,
        keys={key: get_widest_type(source.get_type(key)) for key in keys},
        encodings=tuple(
            _infer_encoding(store.db, source, column, length or stored_lengths.get(column)) for column in columns
        ),
        incremental=incremental,
    )
    if sums := _build_sums(store, definition):
        definition = definition.replace(deduplication=sums.check_source())
        sums = _build_sums(store, definition)

    store.create()
    with store.acquire_lease(_get_view_name(name)) as lease:
        stored = _read_definition(store, name)
        if stored and not stored.has_same_arguments(definition):
            raise KMeansError(
                f"The group means {name!r} have other settings: source {stored.location.table}, group_by "
                f"{list(stored.keys)}, features and lengths {stored.lengths}. Remove them, or use another name."
            )
        outdated_sums = _build_sums(store, stored) if stored and not stored.has_same_storage(definition) else None
        lease.check()
        if outdated_sums or not sums:
            _replace_view(store, name, definition.build_direct_means_sql())
        if outdated_sums:
            outdated_sums.drop_tables()
        save_definition_json(store, name, definition.model_dump_json())
        if sums:
            sums.synchronize_sums(lease)
            lease.check()
            _replace_view(store, name, sums.build_means_sql())
    return qualify_table(store.database, _get_view_name(name))


def _get_view_name(name: str) -> str:
    return f"kmeans_means_{sql.slugify(name)}"


def _replace_view(store: Store, name: str, query: str) -> None:
    """Set the view's query, with settings that exclude superseded rows and fail on an unavailable shard."""
    settings = {"final": 1, "skip_unavailable_shards": 0, **store.tables.deployment.read}
    store.tables.replace_view(_get_view_name(name), append_settings(query, settings))


def _read_definition(store: Store, name: str) -> Definition | None:
    stored_json = find_definition_json(store, name)
    return parse_definition(stored_json) if stored_json else None


def _build_sums(store: Store, definition: Definition) -> GroupSums | None:
    return GroupSums(store.tables, definition) if definition.incremental else None


def _infer_encoding(db: Connection, source: Source, column: str, length: int | None) -> Encoding:
    """Return the encoding of `column`, which also accepts any numeric type that it gets later."""
    column_type = source.get_type(column)
    if is_number(column_type):
        return Number(feature=Feature(column=column))
    array_match = re.fullmatch(r"Array\((.*)\)", unwrap_type(column_type))
    if not (array_match and is_number(array_match[1])):
        raise KMeansError(
            f"The feature {column!r} has the type {column_type}. Means need numbers or arrays of numbers."
        )
    if not length:
        size = f"length({sql.quote_identifier(column)})"
        query = source.build_select(
            {"n": size}, where=f"{size} > 0", group_by=["n"], order_by=["count() DESC", "n"], limit=1
        )
        if not (length_rows := db.query_rows(query)):
            raise KMeansError(f"No row of {source.name} has any number in the array {column!r} yet. Pass length.")
        length = length_rows[0]["n"]
    return Array(feature=Feature(column=column), element_type="Nullable(Float64)", length=length)
