import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler

from airflow_kmeans import Feature, KMeansError, Outliers
from tests.support import reference
from tests.support.points import assert_model_describes, query_scaled_points
from tests.support.tables import assert_same_model, generate_blobs

SCALERS = {"standard": StandardScaler, "minmax": MinMaxScaler, "robust": RobustScaler}
SHAPES = [
    pytest.param(False, "snapshot", id="columns from a snapshot"),
    pytest.param(True, "in_place", id="an array in place"),
]


def generate_dirty_points(rows=400):
    points, _ = generate_blobs(rows, [[0, 100, -5], [6, 160, -5], [3, 100, 4]], spread=[1, 10, 1])
    points[::100, 0], points[7::100, 1] = 500, -9000
    points[3::20, 0], points[4::50, 1], points[5::50, 2] = np.nan, np.inf, np.nan
    return points


def mask_non_finite(points):
    return np.where(np.isfinite(points), points, np.nan)


def compute_limits(points, quantile=0.025, margin=1):
    low, high = np.nanquantile(mask_non_finite(points), [quantile, 1 - quantile], axis=0)
    return low - margin * (high - low), high + margin * (high - low)


def apply_scaler(scaler, points):
    return scaler.fit(points[np.isfinite(points).all(axis=1)]).transform(mask_non_finite(points))


@pytest.mark.parametrize(("packed", "read"), SHAPES)
@pytest.mark.parametrize("scaling", SCALERS)
def test_scalings_agree_with_scikit_learn(workspace, scaling, packed, read):
    points, scaler = generate_dirty_points().astype("f4"), SCALERS[scaling]()
    features = workspace.create_points_table(points, packed=packed)
    model = workspace.fit_model(features, k=3, scaling=scaling, id_column="id", execution={"read": read})
    assert_model_describes(workspace, model, apply_scaler(scaler, points.astype(float)))
    np.testing.assert_allclose(model.centroids, scaler.inverse_transform(model.scaled_centroids), atol=1e-8)


@pytest.mark.parametrize(("packed", "read"), SHAPES)
@pytest.mark.parametrize(("outliers", "missing"), [("clip", "skip"), ("drop", "skip"), ("drop", "fill")])
def test_missing_and_extreme_values_are_treated_before_scaling(workspace, outliers, missing, packed, read):
    points = generate_dirty_points()
    settings = {"outliers": Outliers(action=outliers, quantile=0.05, margin=0.1), "missing": missing}
    features = workspace.create_points_table(points, packed=packed)
    model = workspace.fit_model(features, k=3, scaling="standard", id_column="id", execution={"read": read}, **settings)

    usable = points if missing == "fill" else points[np.isfinite(points).all(axis=1)]
    low, high = compute_limits(usable, 0.05, 0.1)
    points = (
        SimpleImputer(strategy="median").fit_transform(mask_non_finite(points))
        if missing == "fill"
        else mask_non_finite(points)
    )
    clipped = points.clip(low, high)
    assert (clipped > points).any()
    points = clipped if outliers == "clip" else np.where(clipped == points, points, np.nan)
    assert_model_describes(workspace, model, apply_scaler(StandardScaler(), points))


@pytest.mark.parametrize(("packed", "read"), SHAPES)
def test_logarithms_come_before_scaling_and_feature_weights_after(workspace, packed, read):
    points = generate_dirty_points().astype("f4")
    features = [
        Feature(column=name, log=True, weight=3) for name in workspace.create_points_table(points, packed=packed)
    ]
    model = workspace.fit_model([*features, "id"], k=1, scaling="standard", execution={"read": read})

    usable = points[np.isfinite(points).all(axis=1)].astype(float)
    scale = reference.get_log_scale(usable) if packed else np.apply_along_axis(reference.get_log_scale, 0, usable)
    logs = reference.apply_log(points.astype(float), scale)
    assert_model_describes(workspace, model, apply_scaler(StandardScaler(), np.c_[logs, np.arange(400)]) * [3, 3, 3, 1])
    mean = logs[np.isfinite(logs).all(axis=1)].mean(axis=0)
    np.testing.assert_allclose(model.centroids[0, :3], np.sign(mean) * np.expm1(abs(mean)) * scale)


def test_by_default_columns_and_tuples_are_scaled_and_arrays_are_not(workspace):
    points, _ = generate_blobs(50, [[0] * 5, [5] * 5], spread=np.arange(1, 6))
    workspace.create_points_table(points)
    model = workspace.fit_model(["x0", Feature(expression="[x1, x2]"), Feature(expression="(x3, x4)")], k=2)
    assert_model_describes(workspace, model, np.where([1, 0, 0, 1, 1], reference.standardize_points(points), points))


def test_filling_covers_every_kind_of_feature(workspace):
    workspace.create_table(
        "id UInt8, x Nullable(Int8), v Array(Float32), c Nullable(String), h Nullable(UInt8)",
        "(1, 1, [1, 2], 'a', 0), (2, 2, [3, 6], 'a', 6), (3, 9, [4, 7], 'b', 6), (4, NULL, [], NULL, NULL)",
    )
    model = workspace.fit_model(["x", "v", "c", Feature(column="h", cycle=24)], k=2, missing="fill", scaling="none")
    assert model.skipped_rows == 0
    assert query_scaled_points(workspace, model)[3].tolist() == [2, 3, 6, 0, 0, 1, 0, 0]


def test_a_table_larger_than_the_sample_gets_close_quantiles_whatever_the_order_and_read(workspace):
    points = generate_dirty_points(200_000)
    settings = {"k": 3, "scaling": "robust", "outliers": "clip", "missing": "fill"}
    model = workspace.fit_model(workspace.create_points_table(points), execution={"read": "snapshot"}, **settings)

    filled = SimpleImputer(strategy="median").fit(mask_non_finite(points))
    scaler = RobustScaler().fit(filled.transform(mask_non_finite(points)).clip(*compute_limits(points)))
    space = model.space
    actual = np.array([space.fill, space.low, space.high, space.centre, 1 / space.factor])
    expected = np.array([filled.statistics_, *compute_limits(points), scaler.center_, scaler.scale_])
    np.testing.assert_allclose(actual / scaler.scale_, expected / scaler.scale_, atol=0.03)
    prepared = (
        np.where(np.isfinite(points), points, space.fill).clip(space.low, space.high) - space.centre
    ) * space.factor
    assert workspace.predict_clusters(model) == reference.find_nearest(prepared, model.scaled_centroids).tolist()
    np.testing.assert_allclose(model.sse, reference.compute_sse(prepared, model.scaled_centroids))
    reversed_model = workspace.fit_model(
        workspace.create_points_table(points[::-1]), name="reversed", execution={"read": "in_place"}, **settings
    )
    assert_same_model(model, reversed_model)


def test_deviations_survive_large_offsets_and_float32(workspace):
    workspace.create_table("t UInt32, y Float32", "(1700000001, 40.75), (1700000002, 40.76), (1700000003, 40.77)")
    model = workspace.fit_model(["t", "y"], k=1)
    np.testing.assert_allclose(1 / model.space.factor, [0.8165, 0.008165], rtol=1e-4)
    np.testing.assert_allclose(1 / model.space.factor[0], (2 / 3) ** 0.5, rtol=1e-12)
    assert model.centroids[0, 0] == 1700000002


@pytest.mark.parametrize("scaling", SCALERS)
def test_a_constant_column_adds_nothing_and_is_named(workspace, scaling):
    varying, _ = generate_blobs(1000, [[0], [9]])
    model = workspace.fit_model(workspace.create_points_table(np.c_[varying, np.full(1000, 0.1)]), k=2, scaling=scaling)
    assert model.warnings == ["Every row has the same 'x1', which therefore adds nothing."]
    assert model.centroids[:, 1].tolist() == [0.1, 0.1]
    workspace.create_points_table(np.c_[varying, np.arange(1000) * 1e6])
    assert_model_describes(workspace, model, np.c_[apply_scaler(SCALERS[scaling](), varying), np.zeros(1000)])


def test_a_column_that_is_mostly_one_value_is_neither_flattened_nor_dropped(workspace):
    tolls = np.where(np.arange(200) < 3, 5.0, 0)
    model = workspace.fit_model(workspace.create_points_table(tolls), k=2, scaling="robust", outliers="drop")
    assert_model_describes(workspace, model, tolls[:, None] / tolls.std())


def test_skipped_rows_are_explained_and_a_majority_of_them_fails_the_run(workspace):
    workspace.create_table(
        "x Float64, sparse Nullable(Float64), never Nullable(Float64), w Int8",
        "(0, 1, NULL, 1), (1, NULL, NULL, 1), (nan, NULL, NULL, 1), (9, NULL, NULL, 0), (8, 2, NULL, 1)",
    )
    assert workspace.fit_model(["x"], k=2, weight="w").warnings == [
        "2 of 5 rows were skipped: 1 have a missing 'x'; 1 have no weight in 'w'."
    ]
    with pytest.raises(KMeansError, match=r"3 of the 5 rows .* 3 have a missing 'sparse'.* set missing to 'fill'"):
        workspace.fit_model(["x", "sparse"], k=2)
    with pytest.raises(KMeansError, match="No row has a value of 'never'"):
        workspace.fit_model(["x", "never"], k=2, missing="fill")
    workspace.execute_statements("INSERT INTO data SETTINGS async_insert = 0 VALUES (1, 1, 1, -1)")
    with pytest.raises(KMeansError, match="'w' is negative in 1 rows"):
        workspace.fit_model(["x"], k=2, weight="w")


def test_zero_coordinates_take_a_cluster_with_a_warning_until_outliers_are_dropped(workspace):
    points, truth = generate_blobs(2000, [[-74, 40.7], [-73.8, 40.65]], spread=0.01)
    points[:20] = 0
    features = workspace.create_points_table(points)
    (warning,) = workspace.fit_model(features, k=2).warnings
    assert "holds only 20 rows, which share one value of 'x" in warning
    assert "set outliers to 'drop'" in warning
    model = workspace.fit_model(features, k=2, outliers="drop", name="clean")
    assert workspace.predict_clusters(model) == [None] * 20 + truth[20:].tolist()


def test_a_frame_of_first_centroids_is_matched_by_name(workspace):
    features = workspace.create_points_table([[0, 10], [1, 10], [10, 0], [10, 1]])
    frame = pd.DataFrame({"x1": [0, 10], "size": [5, 5], "x0": [10, 0]})
    np.testing.assert_allclose(workspace.fit_model(features, init=frame).centroids, [[10, 0.5], [0.5, 10]])
    with pytest.raises(KMeansError, match=r"no column of numbers named 'x0'\. It needs these: x0, x1"):
        workspace.fit_model(features, init=frame.rename(columns={"x0": "X"}))
