"""A process that is killed in the middle of a publish."""

import itertools
import logging
import os
import signal

from airflow_kmeans.clickhouse.server import create_server_client
from airflow_kmeans.registry.registry import Registry


def publish_until_killed(url, database, version, fatal_write):
    """Die just before so many statements have changed something. Each is logged before it is sent."""
    writes = itertools.count(1)

    class Killer(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith(("CREATE", "INSERT", "DROP", "ALTER")) and next(writes) == fatal_write:
                os.kill(os.getpid(), signal.SIGKILL)

    logger = logging.getLogger("airflow_kmeans.sql")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(Killer())
    Registry(create_server_client(url), database).publish("model", version)
