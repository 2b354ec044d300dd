"""Checks that the shard connections lead to the shards of a Distributed table, one to each."""

from contextlib import suppress

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.location import Location
from airflow_kmeans.clickhouse.scratch import count_stored_rows
from airflow_kmeans.clickhouse.staging import generate_staging_name
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.errors import KMeansError, UnavailableError

_PROBE_COLUMNS = {"mark": "UInt8"}


def check_shard_connections(db: Connection, database: str, source: Location) -> None:
    """
    Write a row to `database` through each shard connection, and count the rows that the cluster of `source` reaches.

    It does nothing if `source` is not Distributed, or if `db` has no shard connections.

    :raises KMeansError: Unless there is exactly one connection for each shard.
    """
    if not (source.cluster and db.shards):
        return
    initiator = Tables(db, database)
    probe_table = generate_staging_name("probe")
    local_table = f"{probe_table}_local"
    advice = f"Give exactly one connection for each shard of the cluster {source.cluster!r}"
    try:
        for number, tables in enumerate(initiator.on_shards, 1):
            tables.create_database()
            if tables.filter_existing(local_table):
                if tables.deployment.has_replicas:
                    raise KMeansError(
                        f"Shard connection {number} and an earlier one share the replicated database {database!r}, "
                        "which cannot hold different rows for each shard. Leave out the shard connections."
                    )
                raise KMeansError(f"{advice}: connection {number} leads to the same server as an earlier one.")
            tables.create(local_table, _PROBE_COLUMNS)
            tables.db.insert_select(tables.qualify_name(local_table), "SELECT 1")
        initiator.create_distributed(probe_table, _PROBE_COLUMNS, source.cluster, local_table)
        try:
            shard_count = db.query_row(f"SELECT count() AS rows FROM {initiator.qualify_name(probe_table)}")["rows"]
        except UnavailableError:
            count_stored_rows(db, source)  # fails too if a shard is down
            raise KMeansError(f"{advice}: one of them has none.") from None
        if shard_count != len(db.shards):
            raise KMeansError(f"{advice}: it has {shard_count}, and {len(db.shards)} were given.")
    finally:
        for node in (db, *db.shards):
            with suppress(UnavailableError):
                Tables(node, database).drop_known(probe_table, local_table)
