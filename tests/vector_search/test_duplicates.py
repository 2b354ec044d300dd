import numpy as np
import pyarrow as pa
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist, pdist

from airflow_kmeans import KMeansError
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.vector_search.build import build_index
from airflow_kmeans.vector_search.components import find_components, generate_edges
from airflow_kmeans.vector_search.duplicates import find_duplicates


def compute_keep_ids(points, distance, within):
    _, groups = connected_components(cdist(points, points, distance) <= within)
    return np.unique(groups, return_index=True)[1][groups].tolist()


@pytest.fixture
def points(embeddings):
    """A third of them are near-copies of others, and some are exact ones."""
    noisy = embeddings[:700] + np.random.default_rng(1).normal(0, 0.06, (700, 32)).astype("f4")
    return np.concatenate([embeddings[:1400], noisy, embeddings[[5] * 30]])


@pytest.mark.parametrize(("distance", "within"), [("euclidean", 0.4), ("euclidean", 0), ("cosine", 0.03)])
def test_the_groups_are_those_of_brute_force_across_the_borders_of_cells(workspace, points, distance, within):
    model = workspace.fit_model(
        workspace.create_points_table(points, packed=True), k=8, id_column="id", distance=distance, max_iterations=2
    )
    build_index(workspace.client, model, cells=150)
    result = find_duplicates(workspace.client, "model", within)
    expected = compute_keep_ids(points, distance, within)
    assert workspace.query_column(f"SELECT keep_id FROM {result.table} ORDER BY id") == expected
    sizes = np.bincount(expected)
    assert (result.rows, result.duplicates, result.groups) == (
        len(points),
        len(points) - (sizes > 0).sum(),
        (sizes > 1).sum(),
    )


def create_cells(workspace, points, cell_count):
    """Store `points` in the table `cells`, with their row numbers as checksums, and return the cells' centroids."""
    centroids = points[:cell_count].astype("f4")
    workspace.create_table("cell UInt16, checksum UInt64, vector Array(Float32)", "", "cells")
    cells = cdist(points, centroids).argmin(axis=1)
    arrow = pa.table({"cell": cells, "checksum": range(len(points)), "vector": points.tolist()})
    workspace.client.insert_arrow("cells", arrow, settings={"async_insert": 0})
    return centroids


@pytest.mark.parametrize("radius", [0.4, 0.8])
def test_components_are_those_of_brute_force_in_batches_far_smaller_than_the_table(workspace, points, radius):
    centroids = create_cells(workspace, points, 150)
    members = find_components(Connection(workspace.client), "cells", centroids, radius, batch_values=8000)
    representatives = np.arange(len(points))
    representatives[members[:, 0]] = members[:, 1]
    assert representatives.tolist() == compute_keep_ids(points, "euclidean", radius)


@pytest.mark.parametrize("radius", [8, 100])
def test_a_dense_group_yields_far_fewer_edges_than_it_has_close_pairs(workspace, radius):
    points = np.random.default_rng(0).standard_normal((4000, 32)).astype("f4")
    centroids = create_cells(workspace, points, 62)
    edges = np.concatenate(list(generate_edges(Connection(workspace.client), "cells", centroids, radius)))
    graph = coo_array((np.ones(len(edges)), edges.T.astype(int)), shape=(4000, 4000))
    assert connected_components(graph, directed=False)[0] == 1
    assert len(edges) < (pdist(points) <= radius).sum() / 50


def test_duplicates_on_different_shards_are_found_and_a_rerun_replaces_them(sharded, points):
    model = sharded.fit_model(sharded.create_sharded_points(points, packed=True), k=8, id_column="id", max_iterations=2)
    build_index(sharded.client, model, shards=sharded.clients)
    for within in (0.5, 0.3):
        find_duplicates(sharded.client, "model", within, into="out")
    assert sharded.query_column("SELECT keep_id FROM out ORDER BY id") == compute_keep_ids(points, "euclidean", 0.3)
    for options, message in [
        ({"within": -1}, "0 or more"),
        ({"within": 1, "into": "data"}, "not made by airflow-kmeans"),
        ({"within": 1, "into": "kmeans_models"}, "other columns"),
    ]:
        with pytest.raises(KMeansError, match=message):
            find_duplicates(sharded.client, "model", **options)
