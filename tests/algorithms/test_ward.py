"""Ward's method against SciPy's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import fcluster, is_valid_linkage, linkage
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

from airflow_kmeans import KMeansError
from airflow_kmeans.algorithms.scoring import Solution
from airflow_kmeans.algorithms.ward.algorithm import CELL_COUNT
from airflow_kmeans.algorithms.ward.merging import compute_ward_merges, cut_tree
from airflow_kmeans.clickhouse.requests import RequestSender
from tests.algorithms.support import build_algorithm, compute_statistics
from tests.support.tables import generate_blobs


def query_level(workspace, model, k):
    return workspace.query_column(f"SELECT {model.cluster_sql(k)} FROM data ORDER BY id")


@given(seed=st.integers(0, 10**6), count=st.integers(2, 60), width=st.integers(1, 5))
def test_weighted_merges_equal_scipys_of_repeated_points(seed, count, width):
    random = np.random.default_rng(seed)
    points, copies = random.standard_normal((count, width)), random.integers(1, 4, count)
    merges, expected = compute_ward_merges(points, copies.astype(float)), linkage(points.repeat(copies, axis=0), "ward")
    np.testing.assert_allclose(np.sqrt(2 * merges[:, 2]), expected[-(count - 1) :, 2])
    k = random.integers(1, count + 1)
    assert adjusted_rand_score(cut_tree(merges, k).repeat(copies), fcluster(expected, k, "maxclust")) == 1


def test_2000_points_give_scipys_partition_at_every_level():
    algorithm = build_algorithm(np.random.default_rng(0).standard_normal((2000, 3)), algorithm="ward", k=2)
    points = algorithm.sample.points
    cells = algorithm.initialize(*algorithm.get_trained_ks((2,)), None, None).parameters
    statistics = compute_statistics(points, np.ones(2000), cdist(points, cells, "sqeuclidean"))
    trained = Solution(algorithm.build_clusters(cells), algorithm.summarize(cells, statistics))
    expected = linkage(points, "ward")

    for solution in algorithm.build_solutions([trained], (2, 3, 7, 40)):
        assert adjusted_rand_score(solution.clusters.owners, fcluster(expected, solution.k, "maxclust")) == 1
        assert solution.summary.sse == pytest.approx((expected[: 2000 - solution.k, 2] ** 2).sum() / 2)
        assert is_valid_linkage(solution.clusters.build_linkage())
        np.testing.assert_allclose(solution.clusters.build_linkage()[:, 2], expected[1 - solution.k :, 2])


def test_the_sql_of_a_level_gives_scipys_partition(workspace):
    points = np.random.default_rng(0).standard_normal((200, 3))
    model = workspace.fit_model(workspace.create_points_table(points), algorithm="ward", scaling="none", k=range(2, 8))
    for k in (model.k, 40):
        assert (
            adjusted_rand_score(query_level(workspace, model, k), fcluster(linkage(points, "ward"), k, "maxclust")) == 1
        )


def test_a_large_table_goes_through_cells_and_its_clusters_nest(workspace):
    points, true_labels = generate_blobs(2500, [[0, 0], [0, 9], [30, 0], [30, 9]])
    model = workspace.fit_model(workspace.create_points_table(points), algorithm="ward", scaling="none", k=4)
    labels = np.array(workspace.predict_clusters(model))

    assert adjusted_rand_score(true_labels, labels) > 0.99
    np.testing.assert_allclose(model.centroids, [points[labels == j].mean(axis=0) for j in range(4)], atol=1e-9)
    assert model.sse == pytest.approx(((points - model.centroids[labels]) ** 2).sum(), rel=1e-9)
    assert len(set(zip(query_level(workspace, model, 9), labels, query_level(workspace, model, 2), strict=True))) == 9
    with pytest.raises(KMeansError, match=f"k=1025 is out of range: .* 1 to {len(model.clusters.cells):,} clusters"):
        model.cluster_sql(CELL_COUNT + 1)


def test_other_algorithms_have_no_levels(workspace):
    model = workspace.fit_model(workspace.create_points_table([1, 2, 8, 9]), k=2)
    with pytest.raises(KMeansError, match="algorithm='ward' gives every K"):
        model.cluster_sql(3)


def test_a_refit_runs_no_scan_with_a_term_for_each_cell(workspace, monkeypatch):
    """ClickHouse takes seconds to plan a query with a distance term for each of 2,000 cells."""
    statements = []
    send_request = RequestSender.send_request

    def record_request(sender, statement, *args, **kwargs):
        statements.append(statement)
        return send_request(sender, statement, *args, **kwargs)

    monkeypatch.setattr(RequestSender, "send_request", record_request)
    sql_lengths = []
    for seed in (0, 1):
        statements.clear()
        features = workspace.create_points_table(np.random.default_rng(seed).standard_normal((2000, 2)))
        model = workspace.fit_model(features, algorithm="ward", k=4)
        sql_lengths.append(sum(map(len, statements)))

    assert sum(flow.rows for flow in model.drift.flows) == 2000
    assert 0 < sql_lengths[1] < 4 * sql_lengths[0]  # during the switch, the rows view has both versions
    scans = [statement for statement in statements if not statement.startswith("CREATE OR REPLACE VIEW")]
    assert sum(scan.count("L2SquaredDistance") for scan in scans) < 2000
