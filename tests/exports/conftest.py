import pytest

from tests.support.tables import generate_blobs


@pytest.fixture
def model(workspace):
    """A published model of the columns `x0` and `x1`, with clusters at (0, 0) and (9, 9)."""
    return workspace.fit_model(workspace.create_points_table(generate_blobs(40, [[0, 0], [9, 9]])[0]), k=2)
