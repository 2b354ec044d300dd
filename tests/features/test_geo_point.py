"""`GeoPoint`, against scikit-learn's haversine distance."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.pairwise import haversine_distances

from airflow_kmeans import Execution, GeoPoint, KMeansError, Registry, fit_groups, predict
from airflow_kmeans.form import form_params, spec_from_params
from tests.support.command import run_fit
from tests.support.dag_runs import run_dag_with_spec
from tests.support.tables import generate_blobs

POSITION = GeoPoint(longitude="x0", latitude="x1")


def compute_haversine_km(points, others):
    return 6371.0088 * haversine_distances(np.radians(points[:, ::-1]), np.radians(others[:, ::-1]))


def generate_positions(longitudes, latitudes, row_count=600):
    random = np.random.default_rng(0)
    longitude = (random.uniform(*longitudes, row_count) + 180) % 360 - 180
    return np.column_stack([longitude, random.uniform(*latitudes, row_count)])


def generate_cities(row_count=600):
    """Return positions in three groups, of which the first straddles the date line, and each one's group."""
    points, groups = generate_blobs(row_count, [[180, -17], [170, -22], [-170, -14]], spread=0.5)
    points[:, 0] = (points[:, 0] + 180) % 360 - 180
    return points, groups


@pytest.mark.parametrize(
    ("longitudes", "latitudes"),
    [((170, 190), (-20, -10)), ((-180, 180), (80, 90)), ((-180, 180), (-90, 90)), ((-74.001, -74), (40.7, 40.701))],
    ids=["date line", "pole", "globe", "street"],
)
def test_labels_and_distances_equal_haversine(workspace, longitudes, latitudes):
    points = generate_positions(longitudes, latitudes)
    workspace.create_points_table(points)
    model = workspace.fit_model([POSITION], k=5, scaling="standard")
    labels = model.predict(pd.DataFrame(points, columns=["x0", "x1"]))

    expected = compute_haversine_km(points, model.centroids)
    assert model.dimensions == ["x0", "x1"]
    assert labels.kmeans_cluster.tolist() == np.take(model.cluster_ids, expected.argmin(axis=1)).tolist()
    np.testing.assert_allclose(labels.kmeans_distance, expected.min(axis=1), rtol=1e-6)
    assert model.sizes == np.bincount(expected.argmin(axis=1)).tolist()


@pytest.mark.parametrize("algorithm", ["kmeans", "gaussian", "ward", "prototypes"])
def test_a_group_on_the_date_line_is_one_cluster(workspace, algorithm):
    points, groups = generate_cities()
    workspace.create_points_table(points)
    model = workspace.fit_model([POSITION], k=3, algorithm=algorithm, execution=Execution(read="snapshot"))

    assert adjusted_rand_score(groups, workspace.predict_clusters(model)) == 1
    assert compute_haversine_km(np.array([[180, -17]]), model.centroids).min() < 10


@pytest.mark.parametrize("scaling", ["standard", "minmax", "robust"])
def test_scaling_beside_other_features_keeps_the_ratios_of_distances(workspace, scaling):
    points = generate_positions((0, 20), (70, 71))
    workspace.create_points_table(np.column_stack([points, np.arange(len(points))]))
    model = workspace.fit_model([POSITION, "x2"], k=2, scaling=scaling)

    probes = np.array([[10, 70.5], [10.1, 70.5], [10, 70.6], [9.9, 70.4]])
    scaled = model.space.from_public_values(np.column_stack([probes, np.zeros(4)]))
    ratios = np.linalg.norm(scaled[1:] - scaled[0], axis=1) / compute_haversine_km(probes[:1], probes[1:])[0]
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-5)
    assert model.dimensions == ["x0", "x1", "x2"]
    assert ((model.centroids[:, 1] > 70) & (model.centroids[:, 1] < 71.3)).all()


@pytest.mark.parametrize(("missing", "row_count"), [("skip", 5), ("fill", 9)])
def test_null_and_out_of_range_values_are_missing(workspace, missing, row_count):
    valid = "(1, -1, 50), (2, 359, 50), (3, 1, 51), (4, 100, -90), (5, 0, 0)"
    invalid = "(6, NULL, 50), (7, 1, 91), (8, -999, 50), (9, inf, 50)"
    workspace.create_table("id UInt8, x0 Nullable(Float32), x1 Decimal(9, 6)", f"{valid}, {invalid}")
    model = workspace.fit_model([POSITION], k=2, missing=missing)

    labels = workspace.predict_clusters(model)
    assert model.rows == row_count == sum(label is not None for label in labels)
    assert labels[0] == labels[1]


def test_a_placeholder_position_is_reported_and_can_be_dropped(workspace):
    points = generate_positions((-74.1, -73.8), (40.6, 40.9), 2000)
    points[:20] = 0
    workspace.create_points_table(points)

    (warning,) = workspace.fit_model([POSITION], k=3).warnings
    assert "one value of 'x0, x1'" in warning
    assert workspace.fit_model([POSITION], k=3, name="dropped", outliers="drop").skipped_rows == 20


def test_a_stored_model_refits_and_predicts(workspace):
    points, _ = generate_cities()
    workspace.create_points_table(points)
    first = workspace.fit_model([POSITION], k=3, id_column="id")
    second = workspace.fit_model([POSITION], init=first.centroids, id_column="id")
    stored = Registry(workspace.client, workspace.database).load("model", second.version)
    predictions = predict(workspace.client, "model", database=workspace.database)

    assert stored.spec.features == (POSITION,)
    assert (stored.cluster_ids, stored.sizes) == (first.cluster_ids, first.sizes)
    assert predictions.rows == len(points)
    np.testing.assert_allclose(stored.centroids, first.centroids)
    clusters = workspace.query_column("SELECT centroid FROM kmeans_clusters WHERE version = 1 ORDER BY cluster_id")
    np.testing.assert_allclose(clusters, first.centroids)


def test_shards_give_the_same_clusters(sharded):
    points, groups = generate_cities()
    sharded.create_sharded_points(points)
    model = sharded.fit_model([POSITION], k=3, connected=True, execution=Execution(read="snapshot"))

    assert adjusted_rand_score(groups, sharded.predict_clusters(model)) == 1
    assert sorted(model.sizes) == sorted(np.bincount(groups))


def test_the_command_clusters_a_file(workspace, tmp_path):
    points, groups = generate_cities()
    source, labels = tmp_path / "cities.csv", tmp_path / "labels.csv"
    pd.DataFrame(points, columns=["lon", "lat"]).to_csv(source, index=False)
    model = run_fit(workspace, source, "--geo-point", "lon,lat", "-k", 3, "--labels", labels, "--json").json

    assert model["dimensions"] == ["lon", "lat"]
    assert adjusted_rand_score(groups, pd.read_csv(labels).cluster) == 1
    assert "takes LONGITUDE,LATITUDE" in run_fit(workspace, source, "--geo-point", "lon").error


@pytest.mark.parametrize(
    ("feature", "settings", "message"),
    [
        ({"longitude": "x0", "latitude": "text"}, {}, "'text' of a GeoPoint has the type String"),
        ({"longitude": "x0", "latitude": "x2"}, {}, "has no column 'x2'"),
        ({"longitude": "x0", "latitude": "x0"}, {}, "must be two columns"),
        ({"longitude": "x0"}, {}, "GeoPoint.latitude: Field required"),
        ({"longitude": "x0", "latitude": "x1", "log": True}, {}, "GeoPoint.log is not a setting"),
        (POSITION, {"distance": "cosine"}, "distance cannot be set with a GeoPoint"),
        (POSITION, {"init": [[40, -100]]}, "longitude and then the latitude"),
    ],
)
def test_invalid_settings_are_rejected(workspace, feature, settings, message):
    workspace.create_table("x0 Float64, x1 Float64, text String", "(1, 2, '3')")
    with pytest.raises(KMeansError, match=message):
        workspace.fit_model([feature], k=1, **settings)


def test_a_dag_run_from_the_form_gives_degrees(workspace, load_dag):
    workspace.create_points_table(generate_cities()[0])
    form = {name: param.resolve() for name, param in form_params(source="data", features=["x0"]).items()}
    form |= {"features": ['{"longitude": "x0", "latitude": "x1"}'], "k_min": 3, "k_max": 3}
    form |= {"source": f"{workspace.database}.data", "database": workspace.database}

    assert run_dag_with_spec(load_dag("whole"), spec_from_params({"params": form})).state == "success"
    model = Registry(workspace.client, workspace.database).load("data")
    assert model.spec.features == (POSITION,)
    assert compute_haversine_km(np.array([[180, -17]]), model.centroids).min() < 10


def test_each_group_has_centroids_in_degrees(workspace):
    points, groups = generate_cities()
    workspace.create_points_table(points, weights=groups)
    workspace.execute_statements("ALTER TABLE data ADD COLUMN city UInt8 DEFAULT w")
    models = fit_groups(workspace.client, workspace.build_spec([POSITION], k=1), by="city")

    centroids = np.vstack([model.centroids for model in models.values()])
    distances = compute_haversine_km(np.array([[180, -17], [170, -22], [-170, -14]]), centroids)
    assert distances.min(axis=1).max() < 10
