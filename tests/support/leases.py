"""Simulates the expiry of leases."""

import time

from airflow_kmeans.clickhouse.leases import EXPIRY_SECONDS


def expire_leases(workspace, monkeypatch):
    """Advance the wall clock past the expiry, and remove every lease in `workspace`, as a waiter would."""
    read_clock = time.time
    monkeypatch.setattr(time, "time", lambda: read_clock() + EXPIRY_SECONDS)
    for table in workspace.query_column("SHOW TABLES LIKE 'kmeans_lease_%'"):
        workspace.execute_statements(f"DROP TABLE {table}")
