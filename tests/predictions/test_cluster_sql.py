import numpy as np
import pytest

from airflow_kmeans import predict
from tests.support import reference


def fit_from_initial_points(workspace, points, k, name):
    return workspace.fit_model(["vector"], name=name, init=points[:k], max_iterations=1)


def compute_expected_labels(model, points):
    return np.take(model.cluster_ids, reference.find_nearest(points, model.centroids)).tolist()


@pytest.fixture
def points():
    return np.random.default_rng(0).standard_normal((300, 128))


def test_large_and_small_models_share_one_query_on_default_limits(workspace, points):
    workspace.create_points_table(points, packed=True)
    models = [
        fit_from_initial_points(workspace, points[start:], k, f"m{start}") for start, k in enumerate([256, 100, 15, 15])
    ]
    models.append(models[0])
    columns = zip(
        *workspace.query_rows(f"SELECT {', '.join(model.cluster_sql() for model in models)} FROM data ORDER BY id"),
        strict=True,
    )
    assert list(map(list, columns)) == [compute_expected_labels(model, points) for model in models]


def test_a_large_model_works_through_a_distributed_table(sharded, points):
    sharded.create_sharded_points(points, packed=True)
    model = fit_from_initial_points(sharded, points, 130, "model")
    labels = compute_expected_labels(model, points)
    other = fit_from_initial_points(sharded, points[100:], 20, "other")
    both = sharded.query_rows(f"SELECT {model.cluster_sql()}, {other.cluster_sql()} FROM data ORDER BY id")
    assert both == list(zip(labels, compute_expected_labels(other, points), strict=True))
    assert (
        sharded.query_column(f"SELECT count() FROM data GROUP BY {model.cluster_sql()} AS c ORDER BY c") == model.sizes
    )
    assert sharded.query_column("SELECT kmeans_cluster FROM kmeans_current_rows_model ORDER BY id") == labels
    table = predict(sharded.client, model, columns=["id"], shards=sharded.clients).table
    assert sharded.query_column(f"SELECT kmeans_cluster FROM {table} ORDER BY id") == labels
