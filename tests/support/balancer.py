"""An HTTP balancer on 127.0.0.1, in front of real nodes."""

import random
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlparse

import urllib3

_HOP_HEADERS = {"content-length", "transfer-encoding", "connection", "keep-alive", "host", "x-clickhouse-progress"}


@dataclass
class Request:
    parameters: dict
    headers: dict
    body: bytes

    @property
    def text(self):
        return self.parameters.get("query", "") + self.body.decode("latin-1")


class Balancer:
    """
    Sends each request to a random one of `ports`, which a test may change.

    :param sticky: Choose once for each connection, as a TCP balancer does.

    A test may set `truncation` to a function of a request's SQL text. If that returns bytes, the client receives only
    them and the connection is closed. The request is not forwarded, as if it had been cancelled on the node.
    """

    def __init__(self, ports, sticky=False):
        self.ports, self.sticky = list(ports), sticky
        self.truncation = None
        self.preferred_port = None  # if set, it receives every request
        self._random, self._pool = random.Random(0), urllib3.PoolManager(maxsize=16, retries=False)

    def handle_request(self, port, request):
        headers = {key: value for key, value in request.headers.items() if key.lower() not in _HOP_HEADERS}
        url = f"http://127.0.0.1:{port}/?{urlencode(request.parameters)}"
        return self._pool.request("POST", url, body=request.body, headers=headers, decode_content=False)

    @contextmanager
    def serve_requests(self, url):
        """Yield `url` with the balancer's port instead of its own."""
        with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
            server.balancer = self
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            try:
                yield url.replace(f":{urlparse(url).port}", f":{server.server_port}")
            finally:
                server.shutdown()
                self._pool.clear()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    port = None

    def do_POST(self):
        balancer = self.server.balancer
        if not (balancer.sticky and self.port):
            self.port = balancer.preferred_port or balancer._random.choice(balancer.ports)
        parameters = dict(parse_qsl(urlparse(self.path).query, keep_blank_values=True))
        request = Request(parameters, dict(self.headers), self._read_body())
        if balancer.truncation and (partial_response := balancer.truncation(request.text)):
            self.wfile.write(partial_response)
            self.close_connection = True
            return
        reply = balancer.handle_request(self.port, request)
        with suppress(OSError):  # the client may have given up
            self.send_response_only(reply.status)
            for key, value in reply.headers.items():
                if key.lower() not in _HOP_HEADERS:
                    self.send_header(key, value)
            self.send_header("Content-Length", len(reply.data))
            self.send_header("Connection", "close" if self.close_connection else "keep-alive")
            self.end_headers()
            self.wfile.write(reply.data)

    def _read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += chunk
        return body
