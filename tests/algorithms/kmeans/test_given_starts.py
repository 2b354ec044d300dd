import numpy as np
import pytest
from sklearn.cluster import KMeans

from airflow_kmeans import Feature, KMeansError, KMeansSpec, StartRows, fit
from tests.support import reference
from tests.support.tables import generate_blobs

POINTS = abs(generate_blobs(200, [[2, 100], [6, 300], [9, 100]], spread=[1.5, 60])[0])


def compute_step_from_rows(indexes):
    scaled = reference.standardize_points(np.c_[POINTS[:, 0], reference.apply_log(POINTS[:, 1])])
    return KMeans(len(indexes), init=scaled[indexes], n_init=1, max_iter=1).fit(scaled).cluster_centers_


def test_given_centroids_are_in_the_sources_units_and_keep_their_order(workspace):
    workspace.create_points_table(POINTS)
    model = workspace.fit_model(["x0", Feature(column="x1", log=True)], init=POINTS[[5, 0, 9]], max_iterations=1)
    np.testing.assert_allclose(model.scaled_centroids, compute_step_from_rows([5, 0, 9]))


@pytest.mark.parametrize("read", ["snapshot", "in_place"])
def test_matching_rows_are_the_start_even_in_a_spec_that_was_stored(workspace, read):
    workspace.create_points_table(POINTS)
    features, init = ["x0", Feature(column="x1", log=True)], StartRows(where="id IN (5, 0, 9)")
    spec = workspace.build_spec(features, init=init, max_iterations=1, execution={"read": read})
    model = fit(workspace.client, KMeansSpec.model_validate_json(spec.model_dump_json()))
    np.testing.assert_allclose(
        model.scaled_centroids, compute_step_from_rows(sorted([5, 0, 9], key=POINTS[:, 0].__getitem__))
    )


def test_invalid_starts_are_rejected(workspace):
    features = workspace.create_points_table(np.arange(10_000).reshape(-1, 2))
    for settings, message in [
        ({"init": [[1, 2, 3]]}, "3 numbers, but the features have 2 dimensions: x0, x1"),
        ({"init": [[0, 0], [1, 1]], "distance": "cosine"}, "no direction"),
        ({"init": StartRows(where="id < 0")}, "matches no usable row"),
        ({"init": StartRows(where="id >= 0")}, "more than 4,096 distinct points"),
        ({"init": StartRows(where="id < 3"), "k": 2}, "matches 3 distinct points"),
        ({"init": StartRows(where="nope = 1")}, "nope"),
    ]:
        with pytest.raises(KMeansError, match=message):
            workspace.fit_model(features, **settings)
