import pytest

from tests.support.cluster import Cluster


@pytest.fixture(scope="module")
def node(shared_nodes):
    return shared_nodes.take_first(1)


@pytest.fixture
def node_workspace(node):
    """As `workspace`, on one real node."""
    with Cluster.from_nodes(node).open_workspace() as workspace:
        yield workspace
