"""Mutual exclusion on a real node, whichever holder stalls or dies."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from airflow_kmeans.clickhouse import leases
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.leases import acquire_lease
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.errors import UnavailableError
from tests.support.leases import expire_leases

SCRIPT_HEADER = """
import multiprocessing, sys
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.leases import acquire_lease
from airflow_kmeans.clickhouse.server import create_server_client
from airflow_kmeans.clickhouse.tables import Tables

def open_tables():
    return Tables(Connection(create_server_client(sys.argv[1])), sys.argv[2])
"""
HOLDER_SCRIPT = f"""{SCRIPT_HEADER}
with acquire_lease(open_tables(), "name", expiry_seconds=1) as lease:
    print("holding", flush=True)
    input()
    lease.check()
    print("wrote")
"""
PROCESS_COUNT = 8
INCREMENT_COUNT = 6
INCREMENT_SCRIPT = f"""{SCRIPT_HEADER}
def increment_counter(_):
    tables = open_tables()
    path = tables.qualify_name("counter")
    for _ in range({INCREMENT_COUNT}):
        with acquire_lease(tables, "counter") as lease:
            number = tables.db.query_row("SELECT max(number) + 1 AS next FROM " + path)["next"]
            for _ in range(5):
                lease.renew()
            tables.db.insert_select(path, "SELECT %d" % number)

with multiprocessing.get_context("fork").Pool({PROCESS_COUNT}) as pool:
    pool.map(increment_counter, range({PROCESS_COUNT}))
"""


@pytest.fixture
def open_tables(cluster, sharded):
    """A function that opens the database through a new connection. No table may be left in it."""
    yield lambda: Tables(Connection(cluster.create_client()), sharded.database)
    assert not sharded.query_column("SHOW TABLES")


def test_processes_that_increment_a_counter_under_a_lease_write_each_number_once(cluster, sharded):
    sharded.create_table("number UInt32", "", "counter", "Memory")
    subprocess.run([sys.executable, "-c", INCREMENT_SCRIPT, cluster.urls[0], sharded.database], check=True)
    expected = list(range(1, PROCESS_COUNT * INCREMENT_COUNT + 1))
    assert sharded.query_column("SELECT number FROM counter ORDER BY number") == expected
    assert sharded.query_column("SHOW TABLES") == ["counter"]


def test_a_stalled_holder_loses_the_lease_to_one_waiter_at_a_time_and_fails_its_check(cluster, sharded, open_tables):
    command = [sys.executable, "-c", HOLDER_SCRIPT, cluster.urls[0], sharded.database]
    holders = []

    def count_concurrent_holders(number):
        with acquire_lease(open_tables(), "name", expiry_seconds=3) as lease:
            holders.append(number)
            time.sleep(0.1)
            lease.check()
            holder_count = len(holders)
            holders.remove(number)
        return holder_count

    with subprocess.Popen(command, text=True, stdin=-1, stdout=-1, stderr=-1) as stalled:
        assert stalled.stdout.readline() == "holding\n"
        os.kill(stalled.pid, signal.SIGSTOP)
        try:
            with ThreadPoolExecutor(4) as pool:
                assert list(pool.map(count_concurrent_holders, range(4))) == [1] * 4
        finally:
            os.kill(stalled.pid, signal.SIGCONT)
        with acquire_lease(open_tables(), "name") as lease:
            output, errors = stalled.communicate("\n")
            lease.renew()  # the old holder's release has not removed it
    assert not output
    assert "UnavailableError: The lease on 'name' expired" in errors


def test_a_holder_whose_machine_was_suspended_fails_its_check(sharded, open_tables, monkeypatch):
    with acquire_lease(open_tables(), "name") as lease:
        expire_leases(sharded, monkeypatch)
        with pytest.raises(UnavailableError, match="expired"):
            lease.check()


def test_a_live_holder_keeps_the_lease_past_its_expiry_and_blocks_no_other_name(open_tables):
    def acquire_and_release(name):
        with acquire_lease(open_tables(), name, expiry_seconds=2):
            pass

    with ThreadPoolExecutor() as pool, acquire_lease(open_tables(), "name", expiry_seconds=2) as lease:
        waiter = pool.submit(acquire_and_release, "name")
        acquire_and_release("another name")
        assert wait([waiter], timeout=3).not_done
        lease.renew()
    waiter.result()


def test_a_takeover_fails_if_the_holder_has_renewed_since_the_listing(open_tables):
    waiter = leases._TableLease(open_tables(), "name", 60)
    with acquire_lease(open_tables(), "name") as holder:
        stale_state = waiter._read_lock_state()
        holder.renew()
        waiter._remove_expired_lock(stale_state)
        assert not waiter._try_acquire()
        holder.renew()


def test_a_lock_table_without_a_token_table_is_removed_once(sharded, open_tables):
    holder, late_waiter = (leases._TableLease(open_tables(), "name", 60) for _ in range(2))
    holder.acquire()
    sharded.execute_statements(f"DROP TABLE {holder._token_table}")
    orphaned_state = late_waiter._read_lock_state()
    with acquire_lease(open_tables(), "name", expiry_seconds=1):
        late_waiter._remove_expired_lock(orphaned_state)
        holder.release()
        assert not late_waiter._try_acquire()
    sharded.execute_statements(f"DROP TABLE kmeans_lease_orphaned_{orphaned_state.owner_id}")


def test_an_uncontended_lease_and_its_checks_take_three_statements(open_tables, caplog):
    tables = open_tables()
    with caplog.at_level("DEBUG", "airflow_kmeans.sql"), acquire_lease(tables, "name", expiry_seconds=600) as lease:
        lease.check()
    assert [message.split()[0] for message in caplog.messages] == ["CREATE", "CREATE", "DROP"]
