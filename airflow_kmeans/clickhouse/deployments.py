"""What differs between one server, a Replicated database and ClickHouse Cloud: table engines and settings."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.settings import Settings, format_assignments


@dataclass(frozen=True)
class Layout:
    """
    How a table stores its rows, independent of the deployment.

    :param latest_by: Of the rows with one sorting key, keep the one that has the greatest value in this column.
    :param aggregating: Merge the rows with one sorting key through their aggregate functions.
    :param merged: False for a table that is written once and read a few times, where merges cost more than they save.
    :param settings: MergeTree settings, such as `index_granularity`.
    """

    order_by: str = "tuple()"
    partition_by: str = ""
    latest_by: str = ""
    aggregating: bool = False
    merged: bool = True
    settings: Settings = field(default_factory=dict)


@dataclass(frozen=True)
class Deployment:
    """
    One way to run ClickHouse.

    :param replicates_parts: True if each replica stores its own copy of the parts, and so can lack some.
    :param can_change_settings: False for a user with `readonly=1`.
    :param engine_arguments: The Keeper path and the replica name, unless the server's defaults apply.
    :param table: MergeTree settings for every table.
    :param read: Settings for views and queries.
    :param query: Further settings for queries. They depend on the number of replicas, so no view stores them.
    :param write: Settings for an insert into a long-lived table.
    :param bulk_write: Further settings for an insert that fills a new table, which every active replica must receive.
    :param change: Settings with which every active replica has applied a CREATE, ALTER, DELETE or DROP on return.
    """

    has_replicas: bool = False
    replicates_parts: bool = False
    can_change_settings: bool = True
    engine_arguments: tuple[str, ...] = ()
    table: Settings = field(default_factory=dict)
    read: Settings = field(default_factory=dict)
    query: Settings = field(default_factory=dict)
    write: Settings = field(default_factory=dict)
    bulk_write: Settings = field(default_factory=dict)
    change: Settings = field(default_factory=dict)

    def build_latest_rows_sql(self, path: str) -> str:
        """
        Return a FROM expression with the current rows of a ReplacingMergeTree that receives inserts.

        On ReplicatedMergeTree, `select_sequential_consistency` fails on a replica that lacks the last quorum part, but
        also hides every part after it, such as those written while there was one replica. So only a subquery has it.
        """
        if not (self.replicates_parts and self.can_change_settings):
            return f"{path} FINAL"
        lag_check = f"(SELECT count() FROM {path} SETTINGS select_sequential_consistency = 1) >= 0"
        return f"(SELECT * FROM {path} FINAL WHERE {lag_check} SETTINGS select_sequential_consistency = 0)"

    def build_engine_sql(self, layout: Layout) -> str:
        """Return the text after `ENGINE =` for a table with `layout`."""
        engine = "AggregatingMergeTree" if layout.aggregating else "MergeTree"
        arguments = list(map(sql.quote_string, self.engine_arguments))
        if layout.latest_by:
            engine = "ReplacingMergeTree"
            arguments.append(layout.latest_by)
        if self.replicates_parts:
            engine = f"Replicated{engine}"
        if arguments:
            engine = f"{engine}({', '.join(arguments)})"
        partitions = f" PARTITION BY {layout.partition_by}" if layout.partition_by else ""
        merges = {} if layout.merged else {"max_bytes_to_merge_at_max_space_in_pool": 0}
        settings = format_assignments({"allow_nullable_key": 1, **self.table, **merges, **layout.settings})
        return f"{engine}{partitions} ORDER BY ({layout.order_by}) SETTINGS {settings}"


# Otherwise a block that was written or attached before is dropped silently, even after a delete.
_NO_DEDUPLICATION: Settings = {"replicated_deduplication_window": 0}
# A profile may force parallel replicas, which refuse FINAL.
_NO_PARALLEL_REPLICAS: Settings = {"enable_parallel_replicas": 0}
_SEQUENTIAL_READS: Settings = {**_NO_PARALLEL_REPLICAS, "select_sequential_consistency": 1}

#: Embedded ClickHouse too, and each shard.
ONE_SERVER = Deployment(read=_NO_PARALLEL_REPLICAS, change={"lightweight_deletes_sync": 2})

#: The server turns MergeTree into SharedMergeTree. 3 waits for the active replicas, and 2 for stopped ones too.
CLOUD = Deployment(
    has_replicas=True,
    table=_NO_DEDUPLICATION,
    read=_SEQUENTIAL_READS,
    change={"alter_sync": 3, "lightweight_deletes_sync": 3},
)


class ReplicaCounts(NamedTuple):
    """The replicas of a Replicated database. `total` is 0 while the answering server has no session with Keeper."""

    total: int
    active: int


def build_replicated_deployment(counts: ReplicaCounts, engine_definition: str) -> Deployment:
    """Return the deployment of a Replicated database, given its `engine_full`. A majority of replicas must be up."""
    # A number, because "auto" would accept the majority of one shard if a macro had split the table.
    majority = counts.total // 2 + 1
    return Deployment(
        has_replicas=True,
        replicates_parts=True,
        engine_arguments=_get_engine_arguments(engine_definition),
        table=_NO_DEDUPLICATION,
        read={**_NO_PARALLEL_REPLICAS, "select_sequential_consistency": 0},
        query={"select_sequential_consistency": int(counts.total != 1)},
        # Without parallel quorums, two threads of one insert would refuse each other.
        write={
            "insert_quorum": majority if counts.total else "auto",
            "insert_quorum_parallel": 0,
            "max_insert_threads": 1,
        },
        # A sequential read checks only the last part, and a replica can fetch that before a larger, earlier one.
        bulk_write={"insert_quorum": counts.active} if counts.active > majority else {},
        change={
            "alter_sync": 2,
            "lightweight_deletes_sync": 2,
            "replication_wait_for_inactive_replica_timeout": 0,
            "distributed_ddl_output_mode": "throw_only_active",
            "distributed_ddl_task_timeout": 180,
            "database_replicated_allow_replicated_engine_arguments": 3,
        },
    )


def _get_engine_arguments(engine_definition: str) -> tuple[str, ...]:
    """
    Return table engine arguments that give all replicas of the database one Keeper path.

    The default path contains the server's `{shard}`, and ClickHouse refuses a path without a macro. A macro in the
    database's shard name has one value on all servers, since the database has one shard.
    """
    match = re.match(r"Replicated\('[^']*', '([^']*\{[^']*)'", engine_definition)
    if not match or match[1] == "{shard}":
        return ()
    return f"/clickhouse/tables/{{uuid}}/{match[1]}", "{shard}-{replica}"
