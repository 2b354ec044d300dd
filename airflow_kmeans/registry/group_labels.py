"""
The labels of all groups of a family, in one table with a partition for each run.

The labels of a version are attached whole and only once, and a reader sees them only through the version's pointer.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.deployments import Layout
from airflow_kmeans.clickhouse.results import ResultTable, StagingTable
from airflow_kmeans.model.drift import Move
from airflow_kmeans.registry.families import GroupStatus, build_family_condition
from airflow_kmeans.registry.schema import MODELS
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import VersionKey, build_versions_condition
from airflow_kmeans.scans.groups import Group, format_value

#: The partition of the labels that were copied from the tables of single groups.
MIGRATED_PARTITION = ""

_RUN_GROUP_LENGTH = 12
_PARTITION_SQL = f"substring(run_id, 1, {_RUN_GROUP_LENGTH})"
_LAYOUT = Layout(order_by="model_name, version, id", partition_by="run_group")


def get_group_labels_table(store: Store, family_name: str) -> ResultTable:
    """Return the labels table of a family, without its columns."""
    slug = sql.slugify(family_name)
    local = f"kmeans_shard_family_labels_{slug}"
    return ResultTable(store.tables, f"kmeans_family_labels_{slug}", layout=_LAYOUT, local=local)


def get_key_column_name(column: str) -> str:
    """Return the name under which the labels table stores the source's `column`, which is one of `by`."""
    return f"group_{column}"


def get_partition(run_id: str) -> str:
    """Return the partition for the labels of the run `run_id`. All groups of one run of a family have the same."""
    return run_id[:_RUN_GROUP_LENGTH]


def build_partition_condition(store: Store, versions_condition: str) -> str:
    """
    Return the SQL condition for the partitions with the labels of the versions that meet `versions_condition`.

    A granule spans many groups, so a condition on the sorting key alone reads the labels of every run.
    """
    partitions = f"DISTINCT arrayJoin([{_PARTITION_SQL}, {sql.quote_string(MIGRATED_PARTITION)}])"
    return f"run_group GLOBAL IN ({store.build_select(MODELS, partitions, where=versions_condition)})"


def create_group_labels_table(
    store: Store, family_name: str, group: Group, label_types: Mapping[str, str], cluster: str | None
) -> ResultTable:
    """
    Create or widen the labels table of a family, and return it.

    :param group: Any of its groups.
    :param label_types: The columns of a single model's labels table. They come last, after those of the group.
    :param cluster: The source's cluster.
    """
    columns = {
        "run_group": "LowCardinality(String)",
        "model_name": "LowCardinality(String)",
        **dict(zip(map(get_key_column_name, group.by), group.types, strict=True)),
        **label_types,
    }
    table = replace(get_group_labels_table(store, family_name), columns=columns, cluster=cluster)
    table.ensure_columns()
    return table


def build_group_columns_sql(group: GroupStatus, partition: str) -> dict[str, str]:
    """Return the constants for the columns that precede those of a single model's labels."""
    columns = {"run_group": sql.quote_string(partition), "model_name": sql.quote_string(group.name)}
    for index, (digits, column_type) in enumerate(zip(group.hex_values, group.types, strict=True)):
        columns[f"group_{index}"] = f"CAST({format_value(digits)}, {sql.quote_string(column_type)})"
    return columns


def attach_labels(staging: StagingTable, keys: Collection[VersionKey]) -> None:
    """Add the staged labels of the versions `keys` to their table, except those that another attempt has added."""
    with staging.table.acquire_lease() as lease:
        for part in staging.table.parts:
            db = part.tables.db
            path = part.tables.qualify_name(staging.name)
            partitions = _list_partitions(replace(part, name=staging.name))
            is_candidate = f"run_group IN {sql.format_strings({MIGRATED_PARTITION, *partitions})}"
            where = sql.join_conditions(is_candidate, _build_labels_condition(keys))
            query = f"SELECT DISTINCT model_name, version FROM {part.path} WHERE {where}"
            if stored_keys := [(row["model_name"], row["version"]) for row in db.query_rows(query)]:
                part.tables.delete(staging.name, _build_labels_condition(stored_keys))
            commands = [f"ATTACH PARTITION {sql.quote_string(partition)} FROM {path}" for partition in partitions]
            lease.check()
            part.tables.alter_partitions(part.name, commands, staging.name)


def count_group_moves(
    store: Store, family_name: str, version_pairs: Mapping[str, tuple[int, int]]
) -> dict[str, tuple[Move, ...]]:
    """Return `count_moves` for the old and the new version of each name in `version_pairs`, from one query."""
    old_keys, new_keys = ([(name, pair[index]) for name, pair in version_pairs.items()] for index in (0, 1))
    is_old, is_new = map(_build_labels_condition, (old_keys, new_keys))
    is_candidate = build_partition_condition(store, build_versions_condition(old_keys + new_keys))
    clusters = (
        "SELECT model_name, anyOrNullIf(cluster, is_old) AS from_cluster, "
        f"anyOrNullIf(cluster, NOT is_old) AS to_cluster FROM {get_group_labels_table(store, family_name).path} "
        f"WHERE {is_candidate} AND (({is_old} AS is_old) OR {is_new}) GROUP BY model_name, id"
    )
    query = (
        "SELECT toString(model_name) AS name, from_cluster, to_cluster, count() AS rows "
        f"FROM ({clusters}) GROUP BY 1, 2, 3 ORDER BY 1, 2, 3"
    )
    moves = defaultdict(list)
    for row in store.db.query_rows(query):
        moves[row.pop("name")].append(Move(**row))
    return {name: tuple(moves[name]) for name in version_pairs}


def drop_unused_partitions(store: Store, family_name: str) -> None:
    """Drop the labels of each run of a family whose versions are all pruned."""
    table = get_group_labels_table(store, family_name)
    with table.acquire_write_lease() as lease:
        parts = table.list_stored_parts()
        # A version is stored before its labels, and no labels are attached while this lease is held.
        where = f"NOT pruned AND {build_family_condition(store, family_name)}"
        rows = store.read(MODELS, f"DISTINCT {_PARTITION_SQL} AS prefix", where=where)
        used_partitions = {MIGRATED_PARTITION, *(row["prefix"] for row in rows)}
        for part in parts:
            unused_partitions = sorted(_list_partitions(part) - used_partitions)
            lease.check()
            commands = [f"DROP PARTITION {sql.quote_string(partition)}" for partition in unused_partitions]
            part.tables.alter_partitions(part.name, commands)


def delete_group_labels(store: Store, family_name: str, keys: Collection[VersionKey]) -> None:
    """Delete the labels of the versions `keys` of a family, if they have any."""
    table = get_group_labels_table(store, family_name)
    condition = _build_labels_condition(keys)
    with table.acquire_write_lease():  # or a concurrent widening could restore the rows
        for part in table.list_stored_parts():
            if part.tables.db.query_rows(f"SELECT 1 FROM {part.path} WHERE {condition} LIMIT 1"):
                part.tables.delete(part.name, condition)


def _list_partitions(part: ResultTable) -> set[str]:
    query = f"SELECT toString(run_group) AS name FROM {part.path} GROUP BY run_group"
    return {row["name"] for row in part.tables.db.query_rows(query)}


def _build_labels_condition(keys: Collection[VersionKey]) -> str:
    return build_versions_condition(keys, name_column="model_name")
