"""HTTP sessions that keep requests on one of the servers behind a balancer."""

import threading
import uuid
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from clickhouse_connect.driver.client import Client

from airflow_kmeans.clickhouse.completion import check_body
from airflow_kmeans.clickhouse.failures import translate_errors
from airflow_kmeans.errors import KMeansError

# The UUID alone would not distinguish servers that were cloned from one disk.
SERVER_ID_SQL = "hex(sipHash128(serverUUID(), hostName(), tcpPort()))"
# Many balancers choose a server once for each connection.
CLOSE_CONNECTION = {"Connection": "close"}
# A balancer that picks one of two servers at random passes all probes once in 4,096 times.
_REQUIRED_PROBE_COUNT = 12
_SESSION_TIMEOUT_SECONDS = 3600
_PROBE_COUNTS: WeakKeyDictionary[Client, int] = WeakKeyDictionary()


@dataclass
class ReplicaSession:
    """Keeps requests on the replica that received the first one. Other replicas answer SESSION_NOT_FOUND."""

    session_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    is_open: bool = False

    def build_request_settings(self) -> dict[str, object]:
        """Return the session parameters of the next request. The first request opens the session."""
        session_check = int(self.is_open)
        self.is_open = True
        return {
            "session_id": self.session_id,
            "session_check": session_check,
            "session_timeout": _SESSION_TIMEOUT_SECONDS,
        }


@dataclass
class ServerPin:
    """
    Keeps a client's requests on the server `server_id`, which holds the unreplicated `database`.

    Each request names an HTTP session that only this server knows, so any other server refuses it before it runs.
    A request that closes its connection therefore also probes for a balancer, without an extra statement.

    :param server_id_query: Selects `SERVER_ID_SQL`, with the settings that make its reply the same in every session.
    :param client_session_id: The client's own session, if that is to be used. Otherwise each thread opens one.
    """

    client: Client
    database: str
    server_id: str
    server_id_query: str
    client_session_id: str | None
    _thread_state: threading.local = field(default_factory=threading.local)

    @property
    def needs_probes(self) -> bool:
        """True until enough connections of the client have reached the same server."""
        return _PROBE_COUNTS.get(self.client, 0) < _REQUIRED_PROBE_COUNT

    def clone_for_thread(self) -> "ServerPin":
        """Return a pin to the same server that shares no session with this one."""
        return replace(self, client_session_id=None, _thread_state=threading.local())

    def ensure_session(self) -> dict[str, object]:
        """Open this thread's session if it has none, and return the session parameters of a request."""
        if not getattr(self._thread_state, "session_id", None):
            self.set_session(self._open_session(self.client_session_id))
        return {"session_id": self._thread_state.session_id, "session_check": 1}

    def set_session(self, session_id: str | None) -> None:
        """Use the open session `session_id` in this thread. After None, the next request opens a session."""
        self._thread_state.session_id = session_id

    def record_probe(self) -> None:
        """Count a request that reached the server and closed its connection."""
        _PROBE_COUNTS[self.client] = _PROBE_COUNTS.get(self.client, 0) + 1

    def reset_probes(self) -> None:
        """Discard the client's probes, because the servers behind its address may have changed."""
        _PROBE_COUNTS.pop(self.client, None)

    def complete_probes(self) -> None:
        """Send the probes that the client still lacks. Raise `KMeansError` if one reaches another server."""
        while self.needs_probes:
            self._open_session(headers=CLOSE_CONNECTION)
            self.record_probe()

    def _open_session(self, session_id: str | None = None, headers: dict[str, str] | None = None) -> str:
        session_id = session_id or uuid.uuid4().hex
        with translate_errors():
            body = self.client.raw_query(
                self.server_id_query, settings={"session_id": session_id}, transport_settings=headers
            )
        if check_body(body, b"\n").decode().strip() != self.server_id:
            self.reset_probes()
            raise KMeansError(
                f"This connection reaches several servers, as through a balancer, and the database {self.database!r} "
                "is not replicated, so each server would keep its own results. Connect to one of the servers, or "
                "store the results in a database with the engine Replicated."
            )
        return session_id
