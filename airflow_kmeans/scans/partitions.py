"""Lists the partitions of a source, with the metadata that decide whether their rows are the same as before."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.balancers import SERVER_ID_SQL
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.failures import PermanentQueryError, QueryCancelledError
from airflow_kmeans.errors import UnavailableError
from airflow_kmeans.features.inputs import wrap_user_sql
from airflow_kmeans.model.assessment import MODELING_SETTINGS
from airflow_kmeans.model.table_state import BlockCounter, Part, TableState
from airflow_kmeans.period import Period, build_seconds_sql
from airflow_kmeans.scans.determinism import VolatileSqlError, resolve_deterministic_sql
from airflow_kmeans.scans.source import Source, build_table_condition
from airflow_kmeans.spec import KMeansSpec
from airflow_kmeans.version import __version__

#: The virtual column with a row's partition.
PARTITION_ID = "_partition_id"

_PLAIN_ENGINES = ("MergeTree", "ReplicatedMergeTree", "SharedMergeTree")
# Settings that limit, log or transport a query. Any other one may change what the user's SQL returns.
_NEUTRAL_SETTINGS = "^(max_|min_|log_|http_|send_|wait_|queue_|cancel_|output_|input_|insert_|priority$|database$)"
_NULL_UUID = "00000000-0000-0000-0000-000000000000"
_PATCH_PREFIX = "^patch-[0-9a-f]+-"


class NotReusableError(Exception):
    """The run cannot reuse the aggregates of any partition. The message is a sentence that says why."""


@dataclass(frozen=True)
class _StorageTable:
    """
    The table that stores the source's parts.

    :param condition: Selects it in a system table.
    :param cluster: The servers that can answer a query of the source, unless that is only the connection's.
    :param merges_keep_values: No engine and no TTL changes a value in a merge, and only one server numbers its blocks.
    """

    condition: str
    cluster: str | None
    merges_keep_values: bool = False

    def query_all_replicas(self, db: Connection, query: str) -> list[dict[str, Any]]:
        """Return the rows of `query` from every server."""
        if self.cluster:
            query = f"SELECT * FROM clusterAllReplicas({sql.quote_string(self.cluster)}, view({query}))"
        return db.query_rows(query, {"final": 0})

    def query_state(self, db: Connection) -> TableState:
        """Return the active parts. A patch part counts for the partition that it changes."""
        rows = self.query_all_replicas(
            db,
            f"SELECT {SERVER_ID_SQL} AS server_id, min_block_number AS min_block, max_block_number AS max_block, "
            "level, data_version, rows AS row_count, hash_of_all_files AS checksum, "
            f"toUInt32(modification_time) AS modified_at, match(partition_id, '{_PATCH_PREFIX}') AS is_patch, "
            f"replaceRegexpOne(partition_id, '{_PATCH_PREFIX}', '') AS source_partition_id "
            f"FROM system.parts WHERE {self.condition} AND active AND rows > 0",
        )
        parts = defaultdict(list)
        for row in rows:
            partition_id = row.pop("source_partition_id")
            parts[partition_id].append(Part(**row))
        return TableState(parts=parts, counters=self._query_counters(db) if self.merges_keep_values else {})

    def _query_counters(self, db: Connection) -> dict[str, BlockCounter]:
        tables = f"SELECT any(toString(uuid)) FROM system.tables WHERE {self.condition}"
        query = (
            f"SELECT {SERVER_ID_SQL} AS server_id, ({tables}) AS table_uuid, toInt64(now()) - uptime() AS "
            "server_started_at, sumIf(value, event = 'LoadedDataParts') AS loaded_part_count FROM system.events"
        )
        try:
            rows = self.query_all_replicas(db, query)
        except PermanentQueryError:  # without the grant on system.events, a merged partition is read once more
            return {}
        return {row.pop("server_id"): BlockCounter(**row) for row in rows if row["table_uuid"] != _NULL_UUID}


class SourcePartition(NamedTuple):
    """
    A partition that can have rows of the source.

    :param row_count: The rows that the user can see, before the filter and the window.
    :param first_seconds: The lowest value of the window's column, as `build_seconds_sql` gives it.
    :param is_cut: It also has rows outside the window.
    :param has_hidden_rows: It stores more rows than the user sees.
    """

    row_count: int
    first_seconds: int
    last_seconds: int
    is_cut: bool
    has_hidden_rows: bool


class Extent(NamedTuple):
    """The rows of one partition on one shard. `offset` counts the rows of the partitions before it there."""

    shard_number: int
    partition_id: str
    offset: int
    row_count: int
    granule_count: int


@dataclass(frozen=True)
class PartitionListing:
    """
    The partitions of a source, by id.

    :param digest: Covers the settings, the SQL and the table definitions that turn stored rows into points.
    :param state: The parts of the partitions whose aggregates are those of all their stored rows.
    """

    digest: str
    state: TableState
    partitions: dict[str, SourcePartition]
    extents: list[Extent]

    def select_remaining_rows(self, source: Source, excluded_ids: Collection[str]) -> Source:
        """Return `exclude_partitions` of `source`, with the size of the other partitions."""
        size = sum(partition.row_count for key, partition in self.partitions.items() if key not in excluded_ids)
        return exclude_partitions(source, excluded_ids).replace(size=size)


def exclude_partitions(source: Source, partition_ids: Collection[str]) -> Source:
    """Return `source` without the partitions with `partition_ids`. One that appears after the listing stays in."""
    if not partition_ids:
        return source
    condition = f"{PARTITION_ID} NOT IN {sql.format_strings(sorted(partition_ids))}"
    return source.replace(condition=sql.join_conditions(source.condition, condition))


def list_partitions(
    db: Connection, source: Source, spec: KMeansSpec, period: Period | None, replica_cluster: str | None
) -> PartitionListing:
    """
    Return the partitions of `source` within `period`. That reads no rows, unless some are deleted or hidden.

    :param replica_cluster: The cluster of the replicas among which the connection's requests are balanced, if any.
    :raises NotReusableError: If the metadata cannot prove that any partition's rows stay the same.
    """
    if source.engine not in (*_PLAIN_ENGINES, "Distributed"):
        raise NotReusableError(_explain_engine(source.engine))
    if source.copies:
        raise NotReusableError("The rows are read into a snapshot.")
    location = source.location
    table = _StorageTable(
        condition=build_table_condition(location.local or location.table), cluster=location.cluster or replica_cluster
    )
    try:
        definitions = _query_definitions(db, table)
        _check_definitions(definitions, period)
        digest = _compute_digest(db, source, spec, definitions)
        table = replace(table, merges_keep_values=all(map(_merges_keep_values, definitions)))
        # The parts come first. A row that arrives after them changes the state, which is read again after the scan.
        state = table.query_state(db)
        extents = _query_extents(db, table)
        partitions = _query_partitions(db, source, period, extents)
    except VolatileSqlError as error:
        raise NotReusableError(f"The features, the filter or their columns' defaults use {error}.") from None
    except QueryCancelledError:
        raise
    except (PermanentQueryError, UnavailableError) as error:  # a scan needs fewer grants, and not every replica
        raise NotReusableError(f"The metadata of the table's parts cannot be read. {error}") from None
    whole_ids = {key for key, partition in partitions.items() if not (partition.is_cut or partition.has_hidden_rows)}
    return PartitionListing(digest, state.select_partitions(whole_ids), partitions, extents)


def build_partition_index_sql(partition_ids: Collection[str], values: Collection[int], default: int) -> str:
    """Return SQL for the one of `values` that belongs to a row's partition, or `default` for an unlisted partition."""
    return (
        f"CAST(transform({PARTITION_ID}, {sql.format_strings(partition_ids)}, "
        f"CAST({sql.format_array(values)}, 'Array(Int32)'), toInt32({default})), 'Int32')"
    )


def _explain_engine(engine: str) -> str:
    return f"The source is a {engine}, and only a plain MergeTree's parts determine its rows."


def _query_definitions(db: Connection, table: _StorageTable) -> list[dict[str, Any]]:
    """Return the definition of `table` and the user's settings on each server."""
    columns = f"FROM system.columns WHERE {table.condition}"
    return table.query_all_replicas(
        db,
        "SELECT engine, engine_full, partition_key, create_table_query, "
        "toUInt32(metadata_modification_time) AS modified_at, "
        "toUInt8(getSetting('apply_mutations_on_fly')) AS applies_mutations, "
        f"(SELECT groupArray([name, default_expression, toString(is_in_partition_key)]) {columns}) AS table_columns, "
        "(SELECT groupArray(concat(name, '=', value)) FROM system.settings "
        f"WHERE changed AND NOT match(name, '{_NEUTRAL_SETTINGS}')) AS changed_settings "
        f"FROM system.tables WHERE {table.condition}",
    )


def _check_definitions(definitions: list[dict[str, Any]], period: Period | None) -> None:
    if not definitions:
        raise NotReusableError("The table that stores the parts is not visible to this user.")
    for definition in definitions:
        if definition["engine"] not in _PLAIN_ENGINES:
            raise NotReusableError(_explain_engine(definition["engine"]))
        if definition["partition_key"] in ("", "tuple()"):
            raise NotReusableError("The table has no PARTITION BY.")
        key_columns = [name for name, _, is_in_key in definition["table_columns"] if is_in_key == "1"]
        if period and period.column not in key_columns:
            raise NotReusableError(f"The table's PARTITION BY does not use the window's column {period.column!r}.")
        if definition["applies_mutations"]:
            raise NotReusableError("With apply_mutations_on_fly, rows change before their parts do.")


def _merges_keep_values(definition: dict[str, Any]) -> bool:
    """A column's TTL and a TTL with GROUP BY can change values and keep the row count."""
    column_definitions = definition["create_table_query"].rsplit(definition["engine_full"], 1)[0]
    has_changing_ttl = re.search(r"\bTTL\b", column_definitions) or "GROUP BY" in definition["engine_full"]
    return definition["engine"] == "MergeTree" and not has_changing_ttl


def _compute_digest(db: Connection, source: Source, spec: KMeansSpec, definitions: list[dict[str, Any]]) -> str:
    columns = [column for definition in definitions for column in definition["table_columns"]]
    # Every part stores the columns of the partition key.
    defaults = {name: expression for name, expression, is_in_key in columns if expression and is_in_key != "1"}
    expressions = [source.read(column) for column in filter(None, [*spec.features, spec.weight])]
    expressions += [wrap_user_sql(spec.where)] if spec.where else []
    tree = resolve_deterministic_sql(db, source.location.table, expressions, {name for name, *_ in columns}, defaults)
    return sql.compute_digest(
        __version__,
        spec.model_dump_json(include=MODELING_SETTINGS),
        spec.window and spec.window.column,
        source.model_dump_json(include={"location", "time_zone", "release"}),
        tree,
        sorted({(definition["create_table_query"], definition["modified_at"]) for definition in definitions}),
        sorted({setting for definition in definitions for setting in definition["changed_settings"]}),
    )


def _query_extents(db: Connection, table: _StorageTable) -> list[Extent]:
    """Return the stored rows of one replica of each shard, in the order of `_part_starting_offset`."""
    parts = (
        "SELECT partition_id, rows, marks FROM system.parts "
        f"WHERE {table.condition} AND active AND NOT match(partition_id, '{_PATCH_PREFIX}')"
    )
    relation = f"cluster({sql.quote_string(table.cluster)}, view({parts}))" if table.cluster else f"({parts})"
    query = (
        "SELECT shardNum() AS shard_number, partition_id, sum(rows) AS row_count, "
        f"sum(greatest(marks - 1, 1)) AS granule_count FROM {relation} GROUP BY shard_number, partition_id"
    )
    extents = []
    offsets: defaultdict[int, int] = defaultdict(int)
    for row in sorted(db.query_rows(query, {"final": 0}), key=lambda row: row["partition_id"]):
        extents.append(Extent(**row, offset=offsets[row["shard_number"]]))
        offsets[row["shard_number"]] += row["row_count"]
    return extents


def _query_partitions(
    db: Connection, source: Source, period: Period | None, extents: list[Extent]
) -> dict[str, SourcePartition]:
    """
    Count each partition's rows as the user, and compare that with the stored rows.

    If the two are equal, no row policy, table filter or lightweight delete hides any, whatever its definition.
    """
    columns = {"id": PARTITION_ID, "rows": "count()", "first": "0", "last": "0", "is_cut": "0"}
    hint = "1"
    having = ""
    if period:
        column_type = source.get_type(period.column)
        low, high = (f"{function}({source.read(period.column)})" for function in ("min", "max"))
        start, end = period.build_bounds_sql(column_type)
        columns |= {
            "first": build_seconds_sql(low, column_type),
            "last": build_seconds_sql(high, column_type),
            "is_cut": f"ifNull({low} < {start} OR {high} >= {end}, 1)",
        }
        hint = f"indexHint({period.build_condition(column_type)})"
        having = period.build_overlap_sql(column_type)
    stored_counts: defaultdict[str, int] = defaultdict(int)
    for extent in extents:
        stored_counts[extent.partition_id] += extent.row_count
    rows = db.query_rows(sql.build_select(columns, source.location.table, where=hint, group_by=["id"], having=having))
    return {
        row["id"]: SourcePartition(
            row["rows"], row["first"], row["last"], bool(row["is_cut"]), row["rows"] != stored_counts[row["id"]]
        )
        for row in sorted(rows, key=lambda row: row["id"])
    }
