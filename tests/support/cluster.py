"""Test data on a cluster that has one node for each shard."""

import os
import uuid
from contextlib import contextmanager

import numpy as np
import pytest

from airflow_kmeans import fit
from airflow_kmeans.clickhouse.server import create_server_client
from tests.support.tables import Workspace

CLUSTER_VARIABLE = "AIRFLOW_KMEANS_TEST_CLUSTER"


def get_real_replicas_url():
    """Return the variable's URL if it holds just one, which names an empty Shared or Replicated database."""
    urls = os.environ.get(CLUSTER_VARIABLE, "").split()
    return urls[0] if len(urls) == 1 else None


class Cluster:
    """`urls` lead to the shards of the cluster named `sharded`, in its order."""

    def __init__(self, urls):
        if urls == [get_real_replicas_url()]:
            pytest.skip(f"{CLUSTER_VARIABLE} names replicas, and this test needs shards")
        self.urls = urls

    @classmethod
    def from_nodes(cls, nodes):
        return cls([nodes.get_url(node) for node in range(len(nodes.directories))])

    def create_client(self, node=0):
        return create_server_client(self.urls[node])

    @contextmanager
    def open_workspace(self):
        workspace = ShardedWorkspace([self.create_client(node) for node in range(len(self.urls))])
        yield workspace
        for node in workspace.nodes:
            node.execute_statements(f"DROP DATABASE {workspace.database} SYNC")
            node.client.close()


class ShardedWorkspace(Workspace):
    """A fresh database on every node. What it inherits acts on the first node alone, as on a single server."""

    def __init__(self, clients):
        super().__init__(clients[0], f"test_{uuid.uuid4().hex[:8]}")
        self.clients, self.nodes = clients, [Workspace(client, self.database) for client in clients]
        for client in clients:
            client.command(f"CREATE DATABASE {self.database}")
            client.database = self.database

    def create_distributed_table(self, name="data", cluster="sharded"):
        """Create a Distributed table over each node's `<name>_local`."""
        engine = f"Distributed({cluster}, {self.database}, {name}_local)"
        self.execute_statements(f"CREATE OR REPLACE TABLE {name} AS {name}_local ENGINE = {engine}")

    def create_sharded_points(self, points, shard_of=None, name="data", **options):
        """As `create_points_table`, but Distributed. `shard_of` gives each row's shard, by default round robin."""
        shard_of = np.arange(len(points)) % len(self.nodes) if shard_of is None else np.asarray(shard_of)
        for shard, node in enumerate(self.nodes):
            features = node.create_points_table(points, f"{name}_local", row_mask=shard_of == shard, **options)
        self.create_distributed_table(name)
        return features

    def build_delay_condition(self):
        """
        Return a condition that every row meets, after the seconds last given to `set_delay`.

        Unlike a real scan, its sleep ends early only for a KILL on the node that sleeps.
        """
        for node in self.nodes:
            node.execute_statements(
                "CREATE TABLE IF NOT EXISTS delay (seconds UInt32) ENGINE = MergeTree ORDER BY tuple()"
            )
        return f"sleep((SELECT max(seconds) FROM {self.database}.delay)) = 0"

    def set_delay(self, seconds):
        """Set the delay of `build_delay_condition` for the queries that start later."""
        for node in self.nodes:
            node.create_table("seconds UInt32", f"({seconds})", "delay")

    def list_running_queries(self, condition="1"):
        """Return the ids of the product's delayed queries on this database, on all nodes."""
        return {
            query
            for node in self.nodes
            for query in node.query_column(
                f"SELECT initial_query_id FROM system.processes WHERE query LIKE '%{self.database}%' AND {condition} "
                "AND startsWith(initial_query_id, 'kmeans-') AND elapsed > 0.5 "
                "AND query LIKE '%sleep(%'"
            )
        }

    def read_query_log(self, columns, condition="1"):
        """Return, for each node, the `columns` of `system.query_log` for the product's queries here."""
        for node in self.nodes:
            node.execute_statements("SYSTEM FLUSH LOGS")
        return [
            node.query_rows(
                f"SELECT {columns} FROM system.query_log WHERE type != 'QueryStart' AND {condition} "
                f"AND query LIKE '%{self.database}%' AND startsWith(initial_query_id, 'kmeans-')"
            )
            for node in self.nodes
        ]

    def fit_model(self, features, *, connected=False, **settings):
        """`connected` gives the run a client for each shard."""
        return fit(self.client, self.build_spec(features, **settings), shards=self.clients if connected else ())

    def list_scratch_tables(self):
        return [table for node in self.nodes for table in node.list_scratch_tables()]
