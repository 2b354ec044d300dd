import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _skip_drop_delay(request, monkeypatch):
    """Skip the delay before a previous build is dropped, except on a cluster, where tests have concurrent readers."""
    if "cluster" not in request.fixturenames:
        monkeypatch.setattr("airflow_kmeans.vector_search.build.sleep", lambda seconds: None)


@pytest.fixture(scope="session")
def embeddings():
    """6,000 vectors of 32 numbers near a curved surface of 8 dimensions, with no gaps between clusters."""
    random = np.random.default_rng(0)
    latent = random.standard_normal((6000, 8))
    return (np.tanh(latent @ random.standard_normal((8, 32)) / 3) + random.normal(0, 0.02, (6000, 32))).astype("f4")
