import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits

from tests.algorithms.support import build_algorithm, run_steps
from tests.support import datasets, reference


def assert_equals_lloyd(model, points, start, weights=None, steps=300):
    expected = KMeans(len(start), init=start, n_init=1, tol=0, max_iter=steps).fit(points, sample_weight=weights)
    np.testing.assert_allclose(model.scaled_centroids, expected.cluster_centers_, atol=1e-9)
    assert model.sse == pytest.approx(expected.inertia_, rel=1e-9, abs=1e-12)
    assert model.sizes == np.bincount(expected.labels_, minlength=len(start)).tolist()
    return expected


def query_stored_moves(workspace, model):
    return workspace.query_column(
        f"SELECT moved FROM kmeans_steps WHERE run_id = '{model.run_id}' AND step > 0 ORDER BY step"
    )


def test_the_flights_end_where_scikit_learn_does(workspace):
    raw = datasets.load_flights()[["dep_delay", "arr_delay", "distance", "air_time", "hour"]].to_numpy(float)[::10]
    usable = raw[np.isfinite(raw).all(axis=1)]
    indexes = [0, 5000, 10_000, 20_000, 30_000]
    features = workspace.create_points_table(raw)
    model = workspace.fit_model(features, init=usable[indexes], moved_threshold=1, scaling="standard")

    scaled = reference.standardize_points(usable)
    assert model.iterations == assert_equals_lloyd(model, scaled, scaled[indexes]).n_iter_
    assert (model.rows, model.skipped_rows, model.converged) == (len(usable), len(raw) - len(usable), True)
    assert query_stored_moves(workspace, model) == [
        moved for _, moved in reference.run_lloyd(scaled, scaled[indexes], 300)
    ]


@pytest.mark.parametrize(("packed", "read"), [(False, "snapshot"), (False, "in_place"), (True, "in_place")])
def test_64_dimensions_end_where_scikit_learn_does(workspace, packed, read):
    digits = load_digits().data[:300]
    start = digits[:10] + 0.01 * np.random.default_rng(0).random((10, 64))  # whole numbers would tie
    features = workspace.create_points_table(digits, packed=packed)
    model = workspace.fit_model(features, init=start, moved_threshold=1, scaling="none", execution={"read": read})
    assert workspace.predict_clusters(model) == assert_equals_lloyd(model, digits, start).labels_.tolist()


@given(
    seed=st.integers(0, 10**6),
    row_count=st.integers(10, 300),
    width=st.integers(1, 6),
    k=st.integers(1, 6),
    max_iterations=st.sampled_from([1, 3, 300]),
    is_weighted=st.booleans(),
)
def test_updates_end_where_scikit_learn_does(seed, row_count, width, k, max_iterations, is_weighted):
    random = np.random.default_rng(seed)
    points = random.standard_normal((row_count, width)) * random.uniform(0.1, 10, width)
    weights = random.uniform(0.1, 5, row_count) if is_weighted else None
    history = reference.run_lloyd(points, points[:k], max_iterations, weights)
    assume(len(history) == max_iterations or history[-1][1] == 0)
    algorithm = build_algorithm(points, weights, k=k, moved_threshold=1, max_iterations=max_iterations)

    steps, rule = run_steps(algorithm, points, points[:k], weights)

    expected = KMeans(k, init=points[:k], n_init=1, tol=0, max_iter=max_iterations).fit(points, sample_weight=weights)
    np.testing.assert_allclose(steps[-1].parameters, expected.cluster_centers_, atol=1e-9)
    assert len(steps) == len(history)
    assert rule == ("moved_threshold" if history[-1][1] == 0 else "max_iterations")


@given(seed=st.integers(0, 10**6), k=st.integers(1, 6))
def test_the_improvement_is_the_share_of_the_sse_that_the_update_removes(seed, k):
    points = np.random.default_rng(seed).standard_normal((100, 3))
    (step,), _ = run_steps(build_algorithm(points, k=k, max_iterations=1), points, points[:k])
    sse_after = ((points - step.parameters[reference.find_nearest(points, points[:k])]) ** 2).sum()
    assert step.improvement == pytest.approx(1 - sse_after / step.sse)


def test_an_empty_cluster_is_refilled_as_scikit_learn_refills_it(workspace):
    points = np.random.default_rng(1).standard_normal((200, 2))
    start = np.array([[0.0, 1], [1, -1], [90, 90]])
    model = workspace.fit_model(workspace.create_points_table(points), init=start, scaling="none", moved_threshold=1)
    assert_equals_lloyd(model, points, start)
    assert workspace.query_column("SELECT refilled FROM kmeans_steps WHERE step = 1") == [1]


@pytest.mark.parametrize(("threshold", "limit"), [(25, 25), (0.01, 20)])
def test_steps_stop_at_the_first_with_fewer_moves_than_the_threshold(threshold, limit):
    points = np.random.default_rng(2).standard_normal((2000, 3))
    steps, _ = run_steps(build_algorithm(points, k=6, moved_threshold=threshold), points, points[:6])
    moves = [moved for _, moved in reference.run_lloyd(points, points[:6], 300)]
    assert len(steps) == next(step for step, moved in enumerate(moves[1:], 2) if moved < limit) < len(moves)
