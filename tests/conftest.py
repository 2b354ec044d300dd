import json
import os
import shutil
import signal
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from airflow_kmeans.clickhouse.embedded import open_embedded_client
from tests.support.cluster import CLUSTER_VARIABLE, Cluster
from tests.support.dag_runs import airflow_db, load_dag  # noqa: F401
from tests.support.nodes import Nodes, get_unavailable_reason
from tests.support.old_engine import patch_engine_25_8
from tests.support.processes import fail_on_leftover_processes  # noqa: F401
from tests.support.tables import Workspace

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def _find_memory_directory():
    """Return a large tmpfs, if there is one. ClickHouse creates and syncs many small files for each statement."""
    directory = Path("/dev/shm")
    is_usable = os.access(directory, os.W_OK) and shutil.disk_usage(directory).free > 4 * 2**30
    return directory if is_usable else None


# Airflow reads these when it is first imported, and must never find the developer's own.
_HOME = Path(tempfile.mkdtemp(prefix="airflow-kmeans-tests-", dir=_find_memory_directory()))
for _key in [key for key in os.environ if key.startswith(("AIRFLOW", "CLICKHOUSE_URL"))]:
    if _key != CLUSTER_VARIABLE:
        del os.environ[_key]
os.environ |= {
    "AIRFLOW_HOME": str(_HOME / "airflow"),
    "AIRFLOW__CORE__DAGS_FOLDER": str(Path(__file__).parent / "dags"),
    "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
    "AIRFLOW_CONN_CLICKHOUSE_DEFAULT": json.dumps(
        {
            "conn_type": "clickhouse",
            "extra": {"client_kwargs": {"interface": "chdb", "path": str(_HOME / "clickhouse")}},
        }
    ),
    "AIRFLOW_KMEANS_HOME": str(_HOME / "command"),
}


def pytest_unconfigure():
    shutil.rmtree(_HOME, ignore_errors=True)


@pytest.fixture(autouse=True)
def _default_sigint_handler():
    """A shell starts background jobs with Ctrl-C ignored, which Python and its children then keep."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def embedded_directory():
    return _HOME / "clickhouse"


@pytest.fixture(scope="session")
def client(embedded_directory):
    """Embedded ClickHouse. Under `dag.test()` it is also behind the connection `clickhouse_default`."""
    with open_embedded_client(embedded_directory) as client:
        if not client.min_version("26"):
            patch_engine_25_8(client)
        yield client


@pytest.fixture
def workspace(client):
    database = f"test_{uuid.uuid4().hex[:8]}"
    client.command(f"CREATE DATABASE {database}")
    client.database = database
    yield Workspace(client, database)
    client.database = "default"
    client.command(f"DROP DATABASE {database}")


@pytest.fixture(scope="session")
def start_nodes():
    """A factory of private `Nodes`, which a test may kill or configure: `with start_nodes(count=2) as nodes`."""
    if reason := get_unavailable_reason():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return lambda **options: Nodes(tempfile.mkdtemp(prefix="nodes-", dir=_HOME), **options)


@pytest.fixture(scope="session")
def shared_nodes(start_nodes):
    """Three running nodes for all tests. No test may stop or configure them."""
    with start_nodes() as nodes:
        yield nodes


@pytest.fixture(scope="session")
def cluster(request):
    """The shards whose URLs are in AIRFLOW_KMEANS_TEST_CLUSTER, or else `shared_nodes`."""
    if urls := os.environ.get(CLUSTER_VARIABLE):
        return Cluster(urls.split())
    return Cluster.from_nodes(request.getfixturevalue("shared_nodes"))


@pytest.fixture
def sharded(cluster):
    """As `workspace`, with the database on every node of `cluster`. Its client is the first node's."""
    with cluster.open_workspace() as workspace:
        yield workspace
