"""The ONNX graph, run by onnxruntime, against the model's SQL in ClickHouse."""

import json
import subprocess
import sys
from typing import get_args

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_kmeans import CustomDistance, Feature, KMeansError, Registry
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.features.encodings import Encoding
from tests.support.mixed_rows import FEATURES, POSITION, create_mixed_table, read_onnx_inputs

ALGORITHMS = {
    "euclidean": {},
    "cosine": {"distance": "cosine"},
    "manhattan": {"distance": "manhattan", "max_iterations": 2},
    "size limits": {"size_min": 0.24},
    "full": {"algorithm": "gaussian", "n_init": 1, "max_iterations": 2},
    "diagonal": {"algorithm": "gaussian", "n_init": 1, "max_iterations": 2, "covariance": "diagonal"},
    "prototypes": {"algorithm": "prototypes", "n_init": 1},
    "ward": {"algorithm": "ward"},
}


def open_session(model, directory):
    path = model.export_onnx(directory / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path)


def assert_same_as_sql(workspace, model, session, table, inputs):
    definitions, columns = model.labeller.build_prediction_sql()
    outputs = {"cluster": "ifNull(toInt64({kmeans_cluster}), -1)", "distance": "ifNull({kmeans_distance}, nan)"}
    select_list = {name: template.format(**columns) for name, template in outputs.items()}
    query = sql.build_select(select_list, table, definitions=definitions, order_by=["id"])
    expected_clusters, expected_distances = zip(*workspace.query_rows(query), strict=True)

    clusters, distances = session.run(["kmeans_cluster", "kmeans_distance"], inputs)
    np.testing.assert_array_equal(clusters, expected_clusters)
    np.testing.assert_allclose(distances, expected_distances, rtol=1e-6, atol=1e-5)
    return clusters


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@settings(max_examples=2)
@given(
    extra_feature=st.sampled_from(FEATURES),
    missing=st.sampled_from(["fill", "skip"]),
    outliers=st.sampled_from(["clip", "drop", "keep"]),
    scaling=st.sampled_from([None, "minmax", "robust"]),
    seed=st.integers(0, 1000),
)
def test_labels_and_distances_equal_sql(
    workspace, tmp_path, algorithm, extra_feature, missing, outliers, scaling, seed
):
    """The algorithms divide `FEATURES` among them, because the time to plan a query grows with its features."""
    own_features = FEATURES[list(ALGORITHMS).index(algorithm) :: len(ALGORITHMS)]
    if extra_feature == POSITION and "distance" in ALGORITHMS[algorithm]:
        extra_feature = FEATURES[0]
    features = list(dict.fromkeys([FEATURES[0], *own_features, extra_feature]))  # a continuous feature allows K=4
    create_mixed_table(workspace, "data", 150, seed, features=features)
    create_mixed_table(workspace, "unseen", 600, seed + 1, value_range=2, features=features)
    preparation = {"missing": missing, "outliers": outliers, "scaling": scaling}
    name = sql.compute_digest(features, preparation, seed)
    model = workspace.fit_model(features, k=4, name=name, **preparation, **ALGORITHMS[algorithm])
    session = open_session(model, tmp_path)

    clusters = assert_same_as_sql(workspace, model, session, "unseen", read_onnx_inputs(workspace, "unseen", session))
    assert len(set(clusters)) > 1


@pytest.mark.parametrize(
    ("features", "options"),
    [
        (FEATURES, {}),
        ([POSITION], {}),
        ([POSITION], {"size_max": 0.21}),
        (
            [Feature(column=column, category=True) for column in ("city", "code", "rate", "flag")],
            {"algorithm": "prototypes"},
        ),
        (["amount", "pair", "flag"], ALGORITHMS["full"] | {"covariance": "tied"}),
        (["amount", "pair", "flag"], ALGORITHMS["full"] | {"covariance": "spherical"}),
        (["far", "hour"], {"scaling": "none", "tiers": "hour"}),
    ],
    ids=["all encodings", "great circle", "territories", "ties", "tied", "spherical", "far from the origin"],
)
def test_skipped_rows_and_special_cases_equal_sql(workspace, tmp_path, features, options):
    create_mixed_table(workspace, "data", 400, seed=0)
    model = workspace.fit_model(features, k=5, **options)
    session = open_session(model, tmp_path)
    inputs = read_onnx_inputs(workspace, "data", session)

    clusters = assert_same_as_sql(workspace, model, session, "data", inputs)
    assert (clusters == -1).sum() == model.skipped_rows > 0
    assert [output.shape for output in session.run(None, {key: rows[:0] for key, rows in inputs.items()})] == [(0,)] * 2
    if features is FEATURES:
        encoding_classes = set(get_args(get_args(Encoding)[0])) - set(map(type, model.space.encodings))
        assert {encoding_class.__name__ for encoding_class in encoding_classes} == {"Map", "Code"}


def test_filled_and_unseen_values_of_all_features_equal_sql_under_prototypes(workspace, tmp_path):
    create_mixed_table(workspace, "data", 150, seed=0)
    create_mixed_table(workspace, "unseen", 600, seed=1, value_range=2)
    model = workspace.fit_model(FEATURES, k=4, missing="fill", **ALGORITHMS["prototypes"])
    session = open_session(model, tmp_path)

    clusters = assert_same_as_sql(workspace, model, session, "unseen", read_onnx_inputs(workspace, "unseen", session))
    assert set(clusters) == set(model.cluster_ids)


def test_a_time_of_day_follows_daylight_saving_to_the_second(workspace, tmp_path):
    timestamps = np.add.outer([1710054000, 1730613600], [-3600, -1, 0, 1, 3600]).ravel()
    rows = ", ".join(f"({index}, {timestamp})" for index, timestamp in enumerate(timestamps))
    workspace.create_table("id UInt8, time DateTime('America/New_York')", rows)
    model = workspace.fit_model([Feature(column="time", cycle="day")], k=2)

    assert_same_as_sql(workspace, model, open_session(model, tmp_path), "data", {"time": timestamps.astype(float)})


@pytest.mark.parametrize("column_type", ["Time", "Time64(3)"])
def test_a_column_of_times_of_day_is_seconds_since_midnight(workspace, tmp_path, column_type):
    times = ["-01:00:00", "00:00:00", "00:00:01", "12:30:00", "23:59:59", "30:00:00"]
    rows = ", ".join([*map(str, enumerate(times)), "(6, NULL)"])
    workspace.create_table(f"id UInt8, time Nullable({column_type})", rows)
    model = workspace.fit_model(["time", Feature(column="time", cycle="day", name="cycle")], k=3)
    inputs = {"time": np.array([-3600, 0, 1, 45000, 86399, 108000, np.nan])}

    assert_same_as_sql(workspace, model, open_session(model, tmp_path), "data", inputs)


def test_a_model_without_column_types_reads_categories_as_text(workspace, tmp_path):
    """Format 1 stored no types of categories."""
    workspace.create_table("id UInt8, code Nullable(Int8)", "(0, 7), (1, 7), (2, -1), (3, -1), (4, NULL)")
    model = workspace.fit_model([Feature(column="code", category=True)], k=2).replace(column_types={})
    inputs = {"code": np.array([7, 7, -1, -1, None], object)}

    assert_same_as_sql(workspace, model, open_session(model, tmp_path), "data", inputs)


def test_inputs_have_the_names_of_the_columns(workspace, tmp_path):
    workspace.create_table("`a b` UInt8, `ä` String, v Array(Float32)", "(1, 'x', [1, 2]), (2, 'x', [3, 4])")
    workspace.fit_model([Feature(column="a b", name="renamed"), "ä", "v"], k=2)
    registry = Registry(workspace.client, workspace.database)
    registry.name_clusters("model", {0: "First"})
    session = open_session(registry.load("model"), tmp_path)

    assert [(item.name, item.type, item.shape) for item in session.get_inputs()] == [
        ("a b", "tensor(double)", ["N"]),
        ("ä", "tensor(string)", ["N"]),
        ("v", "tensor(double)", ["N", 2]),
    ]
    metadata = session.get_modelmeta()
    assert (metadata.version, json.loads(metadata.custom_metadata_map["cluster_names"])) == (1, {"0": "First"})


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        ([Feature(expression="x * 2", name="twice")], {}, "'twice' is a SQL expression"),
        (["counts"], {}, "'counts' is a Map"),
        (["x"], {"distance": CustomDistance(sql="LinfDistance")}, "custom distance is defined only in SQL"),
        ([Feature(column="code", category=True)], {}, "codes in 'code' are too large"),
        (["day", Feature(column="day", category=True, name="text")], {}, "column 'day' as different types"),
        (["kmeans_distance"], {}, "'kmeans_distance' has the name of an output"),
    ],
)
def test_what_has_no_graph_is_refused_by_name(workspace, tmp_path, features, options, message):
    row = "(1, {'a': 1}, 9007199254740993, '2024-01-01', 1)"
    columns = "x Float64, counts Map(String, UInt8), code UInt64, day Date, kmeans_distance Float64"
    workspace.create_table(columns, ", ".join([row] * 4))
    model = workspace.fit_model(features, k=1, **options)

    with pytest.raises(KMeansError, match=message):
        model.export_onnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_the_missing_extra_is_named(model, tmp_path):
    script = (
        "import sys; sys.modules['onnx'] = None; from airflow_kmeans import load_model;"
        "load_model(sys.argv[1]).export_onnx(sys.argv[2])"
    )
    arguments = [model.export_json(tmp_path / "model.json"), tmp_path / "model.onnx"]
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)

    assert "pip install 'airflow-kmeans[onnx]'" in result.stderr
