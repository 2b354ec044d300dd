"""A real nginx on 127.0.0.1 with default buffers, in front of a node."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import pytest

from tests.support.nodes import find_free_ports
from tests.support.scheduler import wait_for

_TEMPORARY_PATHS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@contextmanager
def run_nginx(directory, upstream_port, directives=""):
    """Yield nginx's port. `directives` are added to its only location."""
    executable = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not executable:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("nginx is not installed")
    (port,) = find_free_ports(1)
    temporary_paths = " ".join(f"{name}_temp_path {name};" for name in _TEMPORARY_PATHS)
    (directory / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; error_log error.log; events {}\n"
        f"http {{ access_log off; {temporary_paths} server {{ listen 127.0.0.1:{port};\n"
        f"location / {{ {directives} proxy_pass http://127.0.0.1:{upstream_port}; }} }} }}"
    )

    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen([executable, "-p", directory, "-c", "nginx.conf", "-e", "error.log"]) as process:
        try:
            wait_for(is_listening, "nginx", interval=0.02)
            yield port
        finally:
            process.terminate()
