"""The manual's grants, and an embedded engine that enforces them. Older releases cannot run as nodes."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from xml.sax.saxutils import escape

import clickhouse_connect

from tests.support.nodes import PASSWORD
from tests.support.old_engine import patch_engine_25_8

_PAGE = Path(__file__).parents[2] / "docs" / "reference" / "grants.md"


def read_grants(heading):
    """Return the GRANT statements under a heading of docs/reference/grants.md, without their grantee."""
    (section,) = (text for text in re.split(r"^#+ ", _PAGE.read_text(), flags=re.M) if text.startswith(heading))
    statements = re.findall(r"^(GRANT .*?)\s+TO \w+;", section, re.M | re.S)
    assert statements, f"The section {heading!r} has no GRANT statement."
    return [" ".join(statement.split()) for statement in statements]


def format_grants_xml(grants):
    return f"<grants>{''.join(f'<query>{grant}</query>' for grant in grants)}</grants>"


def format_user_xml(name, grants, password=PASSWORD, profile="default", user_xml=""):
    """Return a node's user, for a file in `users.d`. `user_xml` holds more elements, such as row policies."""
    return (
        f"<{name}><password>{escape(password)}</password><networks><ip>127.0.0.1</ip></networks>"
        f"<profile>{profile}</profile>{format_grants_xml(grants)}{user_xml}</{name}>"
    )


def configure_engine(directory, grants=None, user_xml=""):
    """
    Write an embedded engine's configuration, and return its connection path.

    Every client is the user `default`, who has `grants`, or else all rights. The user `definer` has all rights.
    The cluster `sharded` has one shard, which is the engine itself.
    """
    (directory / "users.xml").write_text(
        "<clickhouse><profiles><default/></profiles><users><default><password/><networks><ip>::/0</ip></networks>"
        f"<profile>default</profile>{format_grants_xml(grants) if grants else ''}{user_xml}</default>"
        "<definer><password/><networks><ip>::/0</ip></networks><profile>default</profile></definer>"
        "</users></clickhouse>"
    )
    # A replica with the engine's own tcp_port is local, so no socket is opened.
    (directory / "config.xml").write_text(
        f"<clickhouse><tcp_port>1</tcp_port><users_config>{directory / 'users.xml'}</users_config><remote_servers>"
        "<sharded><shard><replica><host>127.0.0.1</host><port>1</port></replica></shard></sharded>"
        "</remote_servers></clickhouse>"
    )
    return f"{directory / 'data'}?config-file={directory / 'config.xml'}"


@contextmanager
def open_engine(directory, grants=None, user_xml=""):
    """Yield a client of the engine that `configure_engine` describes. Call it through `run_in_process`."""
    path = configure_engine(directory, grants, user_xml)
    with closing(clickhouse_connect.get_client(interface="chdb", path=path)) as client:
        if not client.min_version("26") and not grants:
            patch_engine_25_8(client)
        yield client


def run_in_process(function, *arguments):
    """Call `function` in a new process: chDB opens one directory per process, and the test session has its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
