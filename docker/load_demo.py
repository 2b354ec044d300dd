"""Load `demo.flights` on the first server given by URL, and with several a copy over all as `demo.flights_sharded`."""

import sys

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.server import create_server_client
from airflow_kmeans.demo.flights import load_flights


def load_demo(urls: list[str]) -> None:
    first, *_ = shards = [Connection(create_server_client(url)) for url in urls]
    load_flights(first)
    if len(shards) == 1:
        return
    columns = ", ".join(f"{row['name']} {row['type']}" for row in first.query_rows("DESCRIBE TABLE demo.flights"))
    for shard in shards:
        shard.execute_statement("CREATE DATABASE IF NOT EXISTS demo")
        shard.execute_statement(
            f"CREATE TABLE IF NOT EXISTS demo.flights_local ({columns}) ENGINE = MergeTree ORDER BY id"
        )
    first.execute_statement(
        "CREATE TABLE IF NOT EXISTS demo.flights_sharded AS demo.flights_local "
        "ENGINE = Distributed(two_shards, demo, flights_local, id)"
    )
    missing_rows_query = "SELECT * FROM demo.flights WHERE id NOT IN (SELECT id FROM demo.flights_sharded)"
    settings = {"distributed_foreground_insert": 1, "asterisk_include_materialized_columns": 1}
    first.insert_select("demo.flights_sharded", missing_rows_query, settings)


if __name__ == "__main__":
    load_demo(sys.argv[1:])
