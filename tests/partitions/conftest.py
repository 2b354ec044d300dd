import pytest

from airflow_kmeans.features import sampling
from airflow_kmeans.pipeline import incremental
from airflow_kmeans.scans import incremental_profile
from tests.support.grants import format_user_xml
from tests.support.tables import Workspace


@pytest.fixture
def reuse_small_tables(monkeypatch):
    """Treat 2,000 rows as a large source: one that exceeds its sample, and reuses its partitions."""
    monkeypatch.setattr(incremental, "MAX_ROWS_WITHOUT_REUSE", 0)
    monkeypatch.setattr(sampling, "_MAX_SAMPLE_SIZE", 1500)
    monkeypatch.setattr(incremental_profile, "_MIN_SAMPLE_SHARE", 1)


@pytest.fixture(scope="session")
def nodes(start_nodes):
    """One node. A row policy hides rows of `shop.data` from `tenant`, and `limited` cannot read system.parts."""
    policy = "<databases><shop><data><filter>id % 10 != 0</filter></data></shop></databases>"
    grants = ["GRANT ALL ON shop.*", "GRANT SELECT ON system.processes", "GRANT TABLE ENGINE ON *"]
    users = [
        format_user_xml("tenant", [*grants, "GRANT SELECT ON system.*"], user_xml=policy),
        format_user_xml("limited", grants),
    ]
    nodes = start_nodes(count=1)
    nodes.add_config_file("users.d/shop.xml", f"<clickhouse><users>{''.join(users)}</users></clickhouse>")
    with nodes:
        yield nodes


@pytest.fixture
def open_shop(nodes):
    """A function from a user's name to their `Workspace` in the new database `shop`."""

    def open_workspace(username="kmeans"):
        client = nodes.create_client(0, username)
        client.database = "shop"
        return Workspace(client, "shop")

    nodes.create_client().command("CREATE DATABASE shop")
    yield open_workspace
    nodes.create_client().command("DROP DATABASE shop SYNC")
