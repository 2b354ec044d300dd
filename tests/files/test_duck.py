import signal
import threading

import pytest

from airflow_kmeans.files import duck


def run_query_until_sigint():
    with duck.open_session() as session:
        session.execute("SET threads = 2")  # fewer than the parts, so that the calling thread has one
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        endless = "FROM range(100000000000)"
        session.execute(f"SELECT sum(hash(range)) FROM ({' UNION ALL '.join([endless] * 8)})").fetchall()


@pytest.mark.timeout(30, method="thread")
def test_sigint_interrupts_an_endless_query_on_every_thread():
    with pytest.raises(KeyboardInterrupt):
        run_query_until_sigint()


def test_a_query_that_needs_an_extension_fails_without_a_download():
    with duck.open_session() as session, pytest.raises(duck.Error, match="exists in the fts extension"):
        session.execute("SELECT stem('running', 'english')")
