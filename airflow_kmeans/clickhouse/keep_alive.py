"""
Chooses the interval between progress headers.

Balancers close a connection that is idle for 60 s, so a long query needs these headers. But nginx buffers all headers
of a response in 4 KB by default, and returns 502 after about 25. No fixed interval suits both.
"""

import logging
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakKeyDictionary

from clickhouse_connect.driver.client import Client

from airflow_kmeans.clickhouse.failures import HeaderOverflowError

log = logging.getLogger(__name__)

_INITIAL_INTERVAL_SECONDS = 50.0
_MIN_INTERVAL_SECONDS = 10.0
_READ_TIMEOUT_MARGIN_SECONDS = 5.0
# A lower bound on the number of progress headers that fill 4 KB.
_MIN_OVERFLOW_HEADER_COUNT = 12
_BACKOFF_FACTOR = 10
_INTERVALS: WeakKeyDictionary[Client, float] = WeakKeyDictionary()
T = TypeVar("T")


def get_progress_interval(client: Client) -> float:
    """Return the seconds between progress headers, which stay below the client's read timeout."""
    return min(_INTERVALS.get(client, _INITIAL_INTERVAL_SECONDS), _get_max_interval(client))


def set_progress_interval(client: Client, seconds: float) -> None:
    """Request a progress header every `seconds` in the later requests of `client`."""
    _INTERVALS[client] = seconds


def adjust_progress_interval(client: Client, failed_interval: float, elapsed_seconds: float) -> bool:
    """Adjust the interval after a lost request. Return True if it ran long enough to overflow a buffer."""
    if elapsed_seconds < failed_interval:  # no header was sent, so an idle timeout is possible
        _INTERVALS.pop(client, None)
    if elapsed_seconds < failed_interval * _MIN_OVERFLOW_HEADER_COUNT or failed_interval >= _get_max_interval(client):
        return False
    set_progress_interval(client, failed_interval * _BACKOFF_FACTOR)
    return True


def retry_on_header_overflow(operation: Callable[[], T]) -> T:
    """Call `operation`, which must be idempotent, until it ends without a `HeaderOverflowError`."""
    while True:
        try:
            return operation()
        except HeaderOverflowError as error:
            log.warning("Repeating the query with fewer progress headers. %s", error)


def _get_max_interval(client: Client) -> float:
    read_timeout = getattr(getattr(client, "timeout", None), "read_timeout", None) or float("inf")
    return max(_MIN_INTERVAL_SECONDS, read_timeout - _READ_TIMEOUT_MARGIN_SECONDS)
