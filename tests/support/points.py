"""Reads a model's points and labels from ClickHouse."""

import numpy as np

from airflow_kmeans.features.inputs import build_input_sql


def query_scaled_points(workspace, model, table="data"):
    """Return the prepared point of each row in the order of `id`, with NaN for a row that is skipped."""
    space = model.space
    valid_sql = space.build_valid_sql(build_input_sql)
    point_sql = space.build_point(build_input_sql).even_array
    rows = workspace.query_rows(f"SELECT {valid_sql}, {point_sql} FROM {table} ORDER BY id")
    return np.array([point if valid else np.full(len(point), np.nan) for valid, point in rows])


def query_stored_labels(workspace, model, key="id", table="data"):
    """Return each row's cluster from the labels table, ordered by `key`, with None for an unlabelled row."""
    labels = dict(
        workspace.query_rows(f"SELECT id, cluster FROM kmeans_labels_{model.name} WHERE version = {model.version}")
    )
    return [labels.get(row_id) for row_id in workspace.query_column(f"SELECT {key} FROM {table} ORDER BY {key}")]


def assert_model_describes(workspace, model, points, weights=1, costs=None):
    """
    The model's points, predictions, labels, sizes and SSE are those of `points`, where a row with NaN is skipped.

    :param costs: Each point's cost at each centroid. By default the squared distance.
    """
    used = np.isfinite(points).all(axis=1)
    np.testing.assert_allclose(
        query_scaled_points(workspace, model), np.where(used[:, None], points, np.nan), 1e-8, 1e-8
    )
    if costs is None:
        costs = ((points[:, None] - model.scaled_centroids) ** 2).sum(axis=2)
    labels = [model.cluster_ids[row.argmin()] if is_used else None for row, is_used in zip(costs, used, strict=True)]
    assert workspace.predict_clusters(model) == labels
    if model.spec.id_column:
        assert query_stored_labels(workspace, model) == labels
    assert model.sizes == [labels.count(cluster_id) for cluster_id in model.cluster_ids]
    assert model.skipped_rows == (~used).sum()
    np.testing.assert_allclose(model.sse, (weights * costs.min(axis=1))[used].sum(), rtol=1e-8, atol=1e-12)
