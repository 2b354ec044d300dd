"""Sends HTTP requests to ClickHouse with their id, tags and session, and handles their failures."""

import json
import logging
import random
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.summary import QuerySummary

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.balancers import CLOSE_CONNECTION, ReplicaSession, ServerPin
from airflow_kmeans.clickhouse.completion import check_summary
from airflow_kmeans.clickhouse.failures import (
    ConnectionLostError,
    HeaderOverflowError,
    PermanentQueryError,
    QueryCancelledError,
    RetryableRequestError,
    translate_errors,
)
from airflow_kmeans.clickhouse.keep_alive import adjust_progress_interval, get_progress_interval
from airflow_kmeans.clickhouse.settings import KILL, LONG_QUERY, OPTIONAL_SETTING_NAMES, Settings, append_settings

log = logging.getLogger("airflow_kmeans.sql")

_LONG_QUERY_LENGTH = 20_000
_RETRY_TIMEOUT_SECONDS = 30
_RECONNECT_PROBABILITY = 0.25
T = TypeVar("T")

#: Calls the client with a request's settings and HTTP headers.
ClientCall = Callable[[dict[str, Any], dict[str, str]], T]


class RequestSender:
    """
    Sends the requests of one `owner` through one `client`.

    :param tags: Go into the `log_comment` of a KILL QUERY.
    :param on_failure: Called when a request fails in such a way that its query may still be running.
    """

    def __init__(self, client: Client, owner: str, tags: Mapping[str, object], on_failure: Callable[[], None]) -> None:
        self.client = client
        self.embedded = client.uri.startswith("chdb:")
        self.session_id: str | None = client.get_client_setting("session_id")
        self.server_pin: ServerPin | None = None
        self.replica_session: ReplicaSession | None = None
        self.is_interrupted = False
        self._tags = dict(tags)
        self._on_failure = on_failure
        self._query_id_prefix = f"kmeans-{owner}-"
        self._is_read_only = client.server_settings["readonly"].value == "1"

    def filter_supported_settings(self, settings: Settings) -> Settings:
        """Return those `settings` that this release of ClickHouse has, and that this user should try to change."""
        definitions = self.client.server_settings
        return {
            name: value
            for name, value in settings.items()
            if name in definitions
            and not (definitions[name].readonly and (self._is_read_only or name in OPTIONAL_SETTING_NAMES))
        }

    def send_request(self, statement: str, call: ClientCall[T], tags: Mapping[str, object]) -> T:
        """
        Log `statement`, and return the result of `call`. A request that had no effect is retried for 30 s.

        :raises KMeansError: If the request fails.
        """
        is_long = len(statement) > _LONG_QUERY_LENGTH
        log.debug("%s", f"{statement[:2000]} ... {statement[-2000:]}" if is_long else statement)
        deadline = time.monotonic() + _RETRY_TIMEOUT_SECONDS
        while True:
            try:
                return self._send_once(call, self._build_settings(statement, tags))
            except PermanentQueryError:
                raise
            except RetryableRequestError as error:
                if time.monotonic() > deadline:
                    raise
                self._prepare_retry(error.reason)
            except BaseException:
                self.is_interrupted = False  # the cleanup that follows, such as the release of a lease, must run
                if self.server_pin:
                    self.server_pin.set_session(None)
                self._on_failure()
                raise

    def kill_queries(self, run_prefix: str | None) -> None:
        """Kill the queries of the runs whose ids start with `run_prefix`, or else the owner's, on one server."""
        if run_prefix:
            key, prefix = "JSONExtractString(Settings['log_comment'], 'kmeans_run')", run_prefix
        else:
            key, prefix = "initial_query_id", self._query_id_prefix
        statement = f"KILL QUERY WHERE startsWith({key}, {sql.quote_string(prefix)}) SYNC"
        # Without the owner's id and the run's tag, or two concurrent KILL statements would wait for each other.
        tags = {name: value for name, value in self._tags.items() if name != "kmeans_run"}
        identifiers = {"session_id": uuid.uuid4().hex, "query_id": f"kmeans-{uuid.uuid4().hex}"}
        with translate_errors():
            response = self.client.command(
                append_settings(statement, self.filter_supported_settings(KILL)),
                settings=self._build_settings(statement, tags) | identifiers,
            )
        if isinstance(response, QuerySummary) and not self.embedded:  # the body is empty
            check_summary(response)

    def _send_once(self, call: ClientCall[T], settings: dict[str, Any]) -> T:
        if self.is_interrupted:
            raise QueryCancelledError("The task was told to stop, so the query was not sent.")
        if self.replica_session:
            return self._execute_call(call, settings | self.replica_session.build_request_settings(), {})
        if not self.server_pin:
            return self._execute_call(call, settings, {})
        is_probe = self.server_pin.needs_probes
        headers = dict(CLOSE_CONNECTION) if is_probe else {}
        result = self._execute_call(call, settings | self.server_pin.ensure_session(), headers)
        if is_probe:
            self.server_pin.record_probe()
        return result

    def _execute_call(self, call: ClientCall[T], settings: dict[str, Any], headers: dict[str, str]) -> T:
        start_time = time.monotonic()
        try:
            with translate_errors():
                return call(settings, headers)
        except ConnectionLostError as error:
            elapsed_seconds = time.monotonic() - start_time
            interval_ms = settings.get("http_headers_progress_interval_ms")
            if interval_ms and adjust_progress_interval(self.client, interval_ms / 1000, elapsed_seconds):
                raise HeaderOverflowError(
                    f"The connection was lost after {elapsed_seconds:.0f} s. Progress headers may have filled "
                    f"a proxy's buffer (proxy_buffer_size in nginx). {error}"
                ) from None
            raise

    def _prepare_retry(self, reason: str) -> None:
        if reason != "SESSION_NOT_FOUND":
            time.sleep(random.uniform(0.02, 0.3))
        elif self.server_pin:  # either the session has expired, or another server received the request
            self.server_pin.reset_probes()
            self.server_pin.complete_probes()
            self.server_pin.set_session(None)
        else:
            # A TCP balancer chooses once for each connection. At random, or a round robin could skip the replica.
            if random.random() < _RECONNECT_PROBABILITY:
                with translate_errors():
                    self.client.raw_query(
                        "SELECT 1", settings={"session_id": uuid.uuid4().hex}, transport_settings=CLOSE_CONNECTION
                    )
            time.sleep(random.uniform(0, 0.01))

    def _build_settings(self, statement: str, tags: Mapping[str, object]) -> dict[str, Any]:
        size_limits = LONG_QUERY if len(statement) > _LONG_QUERY_LENGTH else {}
        if self.embedded:
            return dict(size_limits)
        settings: Settings = {
            **size_limits,
            "send_progress_in_http_headers": 1,
            "http_headers_progress_interval_ms": round(get_progress_interval(self.client) * 1000),
            "log_comment": json.dumps({"application": "airflow-kmeans", **tags}),
        }
        identifiers = {"query_id": self._query_id_prefix + uuid.uuid4().hex}
        if self.session_id:
            identifiers["session_id"] = self.session_id
        return {**self.filter_supported_settings(settings), **identifiers}
