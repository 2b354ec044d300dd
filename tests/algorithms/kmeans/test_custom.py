import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances

from airflow_kmeans import CustomDistance, KMeansError
from tests.support import reference
from tests.support.points import assert_model_describes
from tests.support.tables import generate_blobs

POINTS, _ = generate_blobs(300, [[0, 0], [4, 1], [1, 5]])
SCALED = reference.standardize_points(POINTS)


@pytest.mark.parametrize(
    ("distance", "costs", "read"),
    [
        ("LinfDistance", lambda centroids: cdist(SCALED, centroids, "chebyshev"), "snapshot"),
        ("cosineDistance", lambda centroids: cdist(SCALED, centroids, "cosine"), "snapshot"),
        ("-dotProduct({point}, {centroid}) -- nearest is largest", lambda centroids: -SCALED @ centroids.T, "in_place"),
        (
            "arraySum((x, c) -> pow(abs(x - c), 3), {point}, {centroid})",
            lambda centroids: cdist(SCALED, centroids, "minkowski", p=3) ** 3,
            "in_place",
        ),
    ],
)
def test_rows_join_the_lowest_value_and_centroids_are_means(workspace, distance, costs, read):
    settings = {"distance": CustomDistance(sql=distance), "execution": {"read": read}}
    model = workspace.fit_model(
        workspace.create_points_table(POINTS), k=3, moved_threshold=1, id_column="id", **settings
    )
    costs = costs(model.scaled_centroids)
    assert_model_describes(workspace, model, SCALED, costs=costs)
    np.testing.assert_allclose(model.centroids, [POINTS[costs.argmin(axis=1) == j].mean(axis=0) for j in range(3)])
    assert (model.converged, model.warnings) == (True, [])


def test_a_users_own_function_can_search_for_k(workspace):
    function = f"{workspace.database}_distance"
    workspace.execute_statements(f"CREATE FUNCTION {function} AS (a, b) -> L2SquaredDistance(a, b)")
    try:
        model = workspace.fit_model(
            workspace.create_points_table(POINTS), k=range(2, 5), distance=CustomDistance(sql=function)
        )
        assert model.k == 3
        assert_model_describes(workspace, model, SCALED)
    finally:
        workspace.execute_statements(f"DROP FUNCTION {function}")


@pytest.mark.parametrize("invalid_value", ["NULL", "nan"])
def test_null_and_nan_count_as_an_infinite_distance(workspace, invalid_value):
    features = workspace.create_points_table([0, 1, 10, 11])
    distance = CustomDistance(sql=f"if(L1Distance({{point}}, {{centroid}}) > 3, {invalid_value}, 1)")
    model = workspace.fit_model(features, k=2, scaling="none", distance=distance)
    assert (model.centroids.tolist(), model.sse) == ([[0.5], [10.5]], 4)
    with pytest.raises(KMeansError, match="NULL, NaN or infinite from some rows to every centroid"):
        workspace.fit_model(features, k=1, scaling="none", distance=distance, name="one")


def test_an_empty_cluster_is_refilled_where_every_cost_is_negative(workspace):
    distance = CustomDistance(sql="L1Distance({point}, {centroid}) - 1000")
    model = workspace.fit_model(
        workspace.create_points_table([0, 1, 10, 11, 20, 21]), init=[0, 10, 500], scaling="none", distance=distance
    )
    assert model.centroids.ravel().tolist() == [0.5, 10.5, 20.5]


def test_centroids_that_cycle_stop_early_and_do_not_converge(workspace):
    farthest = CustomDistance(sql="100 - L1Distance({point}, {centroid})")
    model = workspace.fit_model(
        workspace.create_points_table([0, 1, 10, 11]), init=[[0], [10]], scaling="none", distance=farthest
    )
    assert (model.converged, model.iterations) == (False, 3)
    assert "centroids cycle" in model.warnings[0]


@pytest.mark.parametrize("distance", ["noSuchDistance", "arrayConcat({point}, {centroid})", "{point} +* {centroid}"])
def test_invalid_distance_sql_is_rejected(workspace, distance):
    with pytest.raises(KMeansError, match="SQL of your own"):
        workspace.fit_model(workspace.create_points_table(POINTS), k=2, distance=CustomDistance(sql=distance))


GREAT_CIRCLE = "greatCircleDistance({point}[1], {point}[2], {centroid}[1], {centroid}[2])"


@pytest.mark.parametrize(
    "distance",
    [
        GREAT_CIRCLE,
        "hypot(0.76 * ({point}[1] - {centroid}[1]), {point}[2] - {centroid}[2])",
        "arraySum((x, c) -> 1 - cos(radians(x - c)), {point}, {centroid})",
        "least(L2Distance({point}, {centroid}), 10)",
    ],
)
def test_a_distance_that_depends_on_units_requires_an_explicit_scaling(workspace, distance):
    with pytest.raises(KMeansError, match="scaling='none'"):
        workspace.fit_model(workspace.create_points_table(POINTS), k=2, distance=CustomDistance(sql=distance))


def test_a_great_circle_distance_gets_degrees_without_scaling(workspace):
    points, cities = generate_blobs(200, [[13.4, 52.5], [-74, 40.7]], spread=0.05)
    model = workspace.fit_model(
        workspace.create_points_table(points), k=2, scaling="none", distance=CustomDistance(sql=GREAT_CIRCLE)
    )
    centers = np.array([points[cities == city].mean(axis=0) for city in (0, 1)])[cities]
    radians = haversine_distances(np.radians(points[:, ::-1]), np.radians(centers[:, ::-1])).diagonal()
    assert model.sse == pytest.approx(6_371_000 * radians.sum(), rel=0.01)
