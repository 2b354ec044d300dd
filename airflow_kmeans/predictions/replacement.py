"""Replaces a subset of a table's rows, without rewriting the other rows of their partitions."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.deployments import Layout
from airflow_kmeans.clickhouse.failures import STAGING_PREFIX
from airflow_kmeans.clickhouse.leases import Lease
from airflow_kmeans.clickhouse.results import ResultTable, StagingTable, generate_staging_name
from airflow_kmeans.errors import KMeansError, UnavailableError
from airflow_kmeans.period import Period

_MAX_ATTEMPTS = 3


def build_weekly_layout(period: Period) -> Layout:
    """Return the layout of a table that is sorted by `period.column` and partitioned by its week."""
    time = f"assumeNotNull({sql.quote_identifier(period.column)})"
    return Layout(order_by=time, partition_by=f"toYearWeek({time})")


def replace_rows(staging: StagingTable, build_condition: Callable[[], str]) -> None:
    """
    Replace the rows that match a condition with those of `staging`. If the lease expires, it is acquired again.

    :param build_condition: Returns the condition as SQL. It is called under the table's lease.
    :raises UnavailableError: If the lease expires in every attempt.
    """
    for _ in range(_MAX_ATTEMPTS):
        with staging.table.acquire_lease() as lease:
            try:
                condition = build_condition()
                for part in staging.table.parts:
                    _swap_partitions(part, staging.name, condition, lease)
                return
            except KMeansError:
                if not _is_lease_lost(lease):
                    raise
    raise UnavailableError(f"The lease on {staging.table.name} expired {_MAX_ATTEMPTS} times. Retry the task.")


def _is_lease_lost(lease: Lease) -> bool:
    with suppress(UnavailableError):
        lease.check()
        return False
    return True


def _swap_partitions(part: ResultTable, staging: str, condition: str, lease: Lease) -> None:
    """Assemble each partition in a temporary table and swap it in atomically. ATTACH links files and copies no row."""
    tables = part.tables
    writer = f"weeks{sql.compute_digest(part.name)}"
    # A previous lease holder's swap may still be in flight and would undo this one. Dropping its table makes it fail.
    tables.drop_by_prefix(STAGING_PREFIX + writer)
    assembly = generate_staging_name(writer)

    def query_partition_ids(table: str, where: str = "1") -> set[str]:
        query = sql.build_select({"id": "_partition_id"}, tables.qualify_name(table), where=where, distinct=True)
        return {row["id"] for row in tables.db.query_rows(query, {"final": 0})}

    def build_partition_commands(command: str, ids: Iterable[str], source: str) -> list[str]:
        return [
            f"{command} PARTITION ID {sql.quote_string(partition_id)} FROM {tables.qualify_name(source)}"
            for partition_id in sorted(ids)
        ]

    old_ids = query_partition_ids(part.name, condition)
    new_ids = query_partition_ids(staging)
    affected_ids = old_ids | new_ids
    if not affected_ids:
        return
    shared_ids = query_partition_ids(
        part.name, f"_partition_id IN {sql.format_strings(sorted(affected_ids))} AND NOT ({condition})"
    )
    tables.create_like(assembly, part.name)
    try:
        if shared_ids:
            tables.alter_partitions(assembly, build_partition_commands("REPLACE", shared_ids, part.name), part.name)
        if shared_ids & old_ids:
            tables.delete(assembly, condition)
        if new_ids:
            tables.alter_partitions(assembly, build_partition_commands("ATTACH", new_ids, staging), staging)
        drop_commands = [
            f"DROP PARTITION ID {sql.quote_string(partition_id)}"
            for partition_id in sorted(old_ids - new_ids - shared_ids)
        ]
        lease.check()
        tables.alter_partitions(
            part.name, [*build_partition_commands("REPLACE", new_ids | shared_ids, assembly), *drop_commands], assembly
        )
    finally:
        with suppress(UnavailableError):
            tables.drop_known(assembly)
