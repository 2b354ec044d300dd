import numpy as np
import pytest

from airflow_kmeans import KMeansError
from tests.support.tables import generate_blobs


def test_a_run_is_easy_to_query_by_hand(workspace):
    features = workspace.create_points_table(generate_blobs(300, [[0, 0], [50, 0], [0, 900]])[0])
    model = workspace.fit_model(features, k=[2, 3, 4])

    assert workspace.query_rows("SELECT name, status FROM kmeans_runs FINAL") == [("model", "succeeded")]
    assert workspace.query_rows("SELECT name, version FROM kmeans_published FINAL") == [("model", 1)]
    assert workspace.query_rows("SELECT k, sse, rows, dimensions FROM kmeans_models FINAL") == [
        (3, model.sse, 300, features)
    ]
    assert workspace.query_rows("SELECT k, sse FROM kmeans_candidates FINAL ORDER BY k") == [
        (c.k, c.sse) for c in model.candidates
    ]
    steps = workspace.query_rows("SELECT k, count() - 1 FROM kmeans_steps FINAL GROUP BY k ORDER BY k")
    assert steps == [(candidate.k, candidate.iterations) for candidate in model.candidates]
    centroids = workspace.query_column("SELECT centroid FROM kmeans_clusters FINAL ORDER BY cluster_id")
    np.testing.assert_array_equal(centroids, model.centroids)
    assert sorted(np.round(model.centroids / 50).tolist()) == [[0, 0], [0, 18], [1, 0]]


def test_results_go_to_the_database_that_is_named(workspace):
    database = f"{workspace.database} re`sults"
    try:
        model = workspace.fit_model(
            workspace.create_points_table([1, 2, 9]), k=2, database=database, name="it's {a} %s", id_column="id"
        )
        assert workspace.query_column("SHOW TABLES") == ["data"]
        assert (model.database, model.name, model.published) == (database, "it's {a} %s", True)
    finally:
        workspace.execute_statements(f"DROP DATABASE IF EXISTS `{database.replace('`', '``')}`")


@pytest.mark.parametrize("table", ["kmeans_models", "kmeans_labels_model", "kmeans_current_labels_model"])
def test_a_table_of_the_users_with_one_of_our_names_is_left_alone(workspace, table):
    workspace.create_table("precious UInt8", "(7)", name=table)
    with pytest.raises(KMeansError, match=f"{table} was not made by airflow-kmeans"):
        workspace.fit_model(workspace.create_points_table([1, 2, 9]), k=2, id_column="id")
    assert workspace.query_rows(f"SELECT * FROM {table}") == [(7,)]


def test_a_later_format_is_refused(workspace):
    features = workspace.create_points_table([1, 2, 9])
    workspace.fit_model(features, k=2)
    workspace.execute_statements("ALTER TABLE kmeans_models MODIFY COMMENT 'airflow-kmeans format 99'")
    with pytest.raises(KMeansError, match=r"format 99.*Upgrade"):
        workspace.fit_model(features, k=2)
