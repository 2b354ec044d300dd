"""Leases, which let one caller at a time change what belongs to a name."""

import logging
import random
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.failures import PermanentQueryError, ignore_refusals
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.errors import KMeansError, UnavailableError

log = logging.getLogger(__name__)

EXPIRY_SECONDS = 60.0
_RENEWALS_PER_EXPIRY = 6
_TABLE_PREFIX = "kmeans_lease_"
_THREAD_LOCKS: defaultdict[tuple[str, str], threading.Lock] = defaultdict(threading.Lock)


class Lease(Protocol):
    """The exclusive right to change what belongs to a name."""

    def check(self) -> None:
        """Raise `UnavailableError` if another caller has taken over. Call it just before the guarded write."""


@contextmanager
def acquire_lease(tables: Tables, name: str, expiry_seconds: float = EXPIRY_SECONDS) -> Iterator[Lease]:
    """
    Wait for the lease on `name` in the database of `tables`, and hold it. It is not re-entrant.

    :param expiry_seconds: The time without a renewal after which a waiter takes over. All callers must agree on it.
    """
    if tables.db.embedded:
        with _THREAD_LOCKS[tables.database, name]:
            yield _ThreadLease()
        return
    lease = _TableLease(tables, name, expiry_seconds)
    released = threading.Event()
    try:
        lease.acquire()
        threading.Thread(target=lease.renew_until, args=[released], daemon=True).start()
        yield lease
    finally:
        released.set()
        lease.release()


class _ThreadLease:
    """Embedded ClickHouse has one process, so a thread lock is enough there, and it never expires."""

    def check(self) -> None:
        pass


class _LockState(NamedTuple):
    """The id in a lock table, and the name of that owner's token table. Each is "" if its table was not listed."""

    owner_id: str
    token_table: str


class _Timestamp(NamedTuple):
    """Both clocks, since the monotonic one stops while the machine is suspended and the wall clock can be set back."""

    monotonic: float
    wall_clock: float

    @classmethod
    def read_clocks(cls) -> "_Timestamp":
        return cls(time.monotonic(), time.time())

    def measure_age(self) -> float:
        return max(time.monotonic() - self.monotonic, time.time() - self.wall_clock)


class _TableLease:
    """
    A lease on a server. Each state change is one DDL statement, which the server or Keeper makes atomic.

    The holder is the caller whose CREATE of the lock table succeeds. Its token table has a unique name, which each
    renewal changes. Both a release and a takeover drop the token table by that name and then the lock table, so they
    fail before the lock table if the lease was renewed or has another holder.

    `system.tables` omits a table during its RENAME, so a listing only selects which statement to attempt. A waiter
    measures the expiry on its own monotonic clock, so no two machines' clocks are compared. It starts counting after
    the holder has sent its last renewal, so `check` needs no statement while that renewal is recent.
    """

    def __init__(self, tables: Tables, name: str, expiry_seconds: float) -> None:
        self._tables = tables
        self._name = name
        self._expiry_seconds = expiry_seconds
        self._renewal_seconds = expiry_seconds / _RENEWALS_PER_EXPIRY
        self._lock_table = f"{_TABLE_PREFIX}{sql.compute_digest(name)}"
        self._owner_id = ""
        self._renewal_count = 0
        # When the last statement was sent, if it is known to have left this caller as the holder.
        self._confirmed_at: _Timestamp | None = None
        self._state_lock = threading.Lock()

    def acquire(self) -> None:
        while not self._try_acquire():
            self._wait_until_unlocked()

    def check(self) -> None:
        confirmed_at = self._confirmed_at
        if not confirmed_at or confirmed_at.measure_age() > self._renewal_seconds:
            self.renew()

    def renew(self) -> None:
        self._rename_token(self._tables)

    def renew_until(self, released: threading.Event) -> None:
        while not released.wait(self._renewal_seconds):
            try:
                self._rename_token(Tables(self._tables.db.clone_for_thread(), self._tables.database))
            except KMeansError as error:
                log.warning("The lease on %r was not renewed. %s", self._name, error)

    def release(self) -> None:
        """Release the lease. If that fails it expires, and the guarded writes remain valid."""
        with self._state_lock:
            is_confirmed = self._confirmed_at is not None
            self._confirmed_at = None
            try:
                if is_confirmed:
                    self._unlock(self._token_table)
                    return
                state = self._read_lock_state()
                if state.owner_id == self._owner_id and state.token_table:
                    self._unlock(state.token_table)
                else:
                    self._tables.drop_known(self._token_table)
            except UnavailableError as error:
                log.warning("The lease on %r was not released, and will expire. %s", self._name, error)

    @property
    def _token_table(self) -> str:
        return self._build_token_name(self._renewal_count)

    def _build_token_name(self, renewal_count: int) -> str:
        return f"{_TABLE_PREFIX}owner_{self._owner_id}_{renewal_count}"

    def _try_acquire(self) -> bool:
        self._owner_id = uuid.uuid4().hex
        self._tables.create_marker(self._token_table)
        sent_at = _Timestamp.read_clocks()
        try:
            self._tables.create(self._lock_table, {f"owner_{self._owner_id}": "UInt8"}, "Null")
        except PermanentQueryError as error:
            if error.reason != "TABLE_ALREADY_EXISTS":
                raise
            self._tables.drop_known(self._token_table)
            return False
        self._confirmed_at = sent_at
        return True

    def _wait_until_unlocked(self) -> None:
        """Poll until the lock table is missing, and remove it if its state is unchanged for the expiry time."""
        previous_state = None
        deadline = 0.0
        while (state := self._read_lock_state()).owner_id:
            if state != previous_state:
                previous_state = state
                deadline = time.monotonic() + self._expiry_seconds
            elif time.monotonic() > deadline:
                self._remove_expired_lock(state)
                previous_state = None
                continue
            time.sleep(random.uniform(0.02, 0.3))

    def _remove_expired_lock(self, state: _LockState) -> None:
        if state.token_table:
            self._unlock(state.token_table)
            return
        # The server stopped between the two tables of a DROP. The renamed table is kept, so that a second waiter's
        # RENAME fails and cannot remove the next holder's lock table.
        with ignore_refusals("TABLE_ALREADY_EXISTS", "UNKNOWN_TABLE"):
            self._tables.rename(self._lock_table, f"{_TABLE_PREFIX}orphaned_{state.owner_id}")

    def _unlock(self, token_table: str) -> None:
        with ignore_refusals("UNKNOWN_TABLE"):
            self._tables.drop_in_order(token_table, self._lock_table)

    def _rename_token(self, tables: Tables) -> None:
        with self._state_lock:
            self._confirmed_at = None
            sent_at = _Timestamp.read_clocks()
            try:
                tables.rename(self._token_table, self._build_token_name(self._renewal_count + 1))
            except PermanentQueryError as error:
                if error.reason != "UNKNOWN_TABLE":
                    raise
                raise UnavailableError(
                    f"The lease on {self._name!r} expired: no renewal was confirmed within {self._expiry_seconds:g} s. "
                    "The guarded write was not executed. Retry the task."
                ) from None
            self._renewal_count += 1
            self._confirmed_at = sent_at

    def _read_lock_state(self) -> _LockState:
        rows = self._tables.db.query_rows(
            "SELECT name, extract(create_table_query, '[(]`?owner_([0-9a-f]{32})') AS owner_id FROM system.tables "
            f"WHERE database = {sql.quote_string(self._tables.database)} AND startsWith(name, '{_TABLE_PREFIX}')"
        )
        owner_ids = {row["name"]: row["owner_id"] for row in rows}
        owner_id = owner_ids.get(self._lock_table, "")
        token_tables = (table for table in owner_ids if table.startswith(f"{_TABLE_PREFIX}owner_{owner_id}_"))
        return _LockState(owner_id, next(token_tables, ""))
