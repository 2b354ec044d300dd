"""A proxy on 127.0.0.1 in front of a node."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


@contextmanager
def run_relay(port, wrap=lambda connection: connection, drops_reply=lambda request: False):
    """
    Yield the port of a proxy to `port`.

    :param wrap: Applied to the client's connection, as to end TLS.
    :param drops_reply: Returns True for a request whose connection is closed instead of forwarding the reply.
    """

    def relay_connection(connection, *_):
        with suppress(OSError), wrap(connection) as outer, socket.create_connection(("127.0.0.1", port)) as inner:
            for side in (outer, inner):
                side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            request = b""
            while data := (sender := select.select([outer, inner], [], [])[0][0]).recv(2**16):
                if sender is inner and drops_reply(request):
                    return
                request = request + data if sender is outer else b""
                (inner if sender is outer else outer).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay_connection) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield proxy.server_address[1]
        finally:
            proxy.shutdown()
