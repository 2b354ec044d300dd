"""Whole fits against plain Lloyd in NumPy: in the worker, in SQL, and on condensed tables."""

import logging

import numpy as np
import pytest

from tests.support import reference
from tests.support.tables import generate_blobs

MAX_ITERATIONS = 14


@pytest.mark.parametrize(
    ("read", "distinct_count", "copy_count", "k", "width", "is_weighted", "threshold", "is_condensed"),
    [
        pytest.param("auto", 500, 3, 9, 5, True, 1, False, id="worker"),
        pytest.param("in_place", 500, 3, 9, 5, True, 1, False, id="sql"),
        pytest.param("auto", 700, 10, 65, 8, False, None, False, id="worker without a threshold"),
        pytest.param("in_place", 700, 10, 65, 8, False, None, False, id="sql without a threshold"),
        pytest.param("in_place", 5000, 36, 31, 2, False, 1, True, id="condensed"),
        pytest.param("in_place", 5000, 36, 32, 2, True, None, True, id="condensed with candidates"),
        pytest.param("snapshot", 160_000, 3, 6, 4, False, 1, True, id="condensed from a sampled snapshot"),
    ],
)
def test_a_fit_has_the_steps_sizes_and_sse_of_plain_lloyd(
    workspace, caplog, read, distinct_count, copy_count, k, width, is_weighted, threshold, is_condensed
):
    random = np.random.default_rng(0)
    points, _ = generate_blobs(distinct_count, 1.5 * random.standard_normal((k, width)))
    weights = random.uniform(0.2, 3, distinct_count) if is_weighted else np.ones(distinct_count)
    start = reference.run_lloyd(points[:5000], points[:k], 10)[-1][0] if is_condensed else points[:k]
    history = reference.run_lloyd(points, start, MAX_ITERATIONS, weights)
    caplog.set_level(logging.INFO, "airflow_kmeans")

    model = workspace.fit_model(
        workspace.create_points_table(
            points.repeat(copy_count, axis=0), packed=k % 2, weights=weights.repeat(copy_count)
        ),
        init=start,
        scaling="none",
        weight="w" if is_weighted else None,
        moved_threshold=threshold,
        max_iterations=MAX_ITERATIONS,
        execution={"read": read},
    )

    assert ("may still move" in caplog.text) == is_condensed
    centroids, last_moved = history[-1]
    assert (model.rows, model.rows_changed) == (distinct_count * copy_count, False)
    assert model.iterations == len(history) >= 3
    assert model.sizes == (copy_count * np.bincount(reference.find_nearest(points, centroids))).tolist()
    assert model.sse == pytest.approx(copy_count * reference.compute_sse(points, centroids, weights), rel=1e-10)
    np.testing.assert_allclose(model.centroids, centroids, atol=1e-10)
    convergence_rule = "moved_threshold" if threshold else "no_improvement"
    assert model.stopped_by == (convergence_rule if last_moved == 0 else "max_iterations")
    moves = workspace.query_column("SELECT moved FROM kmeans_steps WHERE step > 0 ORDER BY step")
    assert moves == [moved and copy_count * moved if threshold else None for _, moved in history]
    assert not workspace.list_scratch_tables()


@pytest.mark.parametrize("settings", [{}, {"moved_threshold": 1, "execution": {"read": "in_place"}}])
def test_every_copy_of_a_repeated_row_counts_among_many_clusters(workspace, settings):
    points = np.random.default_rng(0).standard_normal((2000, 8))
    features = workspace.create_points_table(points.repeat(10, axis=0))
    model = workspace.fit_model(features, k=96, scaling="none", n_init=1, **settings)
    assert (model.rows, model.rows_changed, model.warnings) == (20_000, False, [])
    assert model.sizes == (10 * np.bincount(reference.find_nearest(points, model.centroids))).tolist()
    assert model.sse == pytest.approx(10 * reference.compute_sse(points, model.centroids), rel=1e-10)
