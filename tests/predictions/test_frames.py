from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from airflow_kmeans import Feature, KMeansError

COLUMNS = {
    "id UInt32": "number",
    "x Nullable(Float32)": "if(number % 11 = 0, NULL, sin(number))",
    "code Nullable(UInt8)": "if(number % 13 = 0, NULL, number % 3)",
    "kind Enum('b' = 5, 'a' = 7)": "['a', 'b'][number % 2 + 1]",
    "flag Bool": "number % 5 = 0",
    "tokyo DateTime('Asia/Tokyo')": "1700000000 + number * 4000",
    "day Date": "19000 + number * 3",
    "v Array(Float32)": "if(number = 7, [], [cos(number), number % 4])",
    "tags Array(String)": "arraySlice(['p', 'q'], 1, number % 3)",
    "m Map(String, Float64)": "map(['p', 'q'][number % 2 + 1], number / 9)",
    "pair Tuple(Float64, Float64)": "(number % 6, number % 7)",
}
FEATURES = [
    *("x", "kind", "flag", "day", "v", "tags", "m", "pair"),
    Feature(column="code", category=True),
    Feature(column="tokyo", cycle="day"),
    Feature(expression="toHour(tokyo)"),
]


def assert_labels_match_view(workspace, model, labelled):
    for column in model.labeller.types:
        expected = workspace.query_column(f"SELECT {column} FROM kmeans_current_rows_model ORDER BY id")
        actual = pa.array(pa.table(labelled[[column]] if isinstance(labelled, pd.DataFrame) else labelled)[column])
        assert actual.to_pylist() == [pytest.approx(value) if isinstance(value, float) else value for value in expected]


def test_each_library_and_each_way_to_hold_a_type_gives_the_labels_of_the_sql(workspace):
    workspace.create_table(", ".join(COLUMNS), "")
    workspace.execute_statements(f"INSERT INTO data SELECT {', '.join(COLUMNS.values())} FROM numbers(100)")
    model = workspace.fit_model(FEATURES, k=4)
    assert model.skipped_rows > 10
    arrow = workspace.client.query_arrow("SELECT * FROM data ORDER BY id", use_strings=True)
    frame = workspace.client.query_df("SELECT * FROM data ORDER BY id")
    frame["tokyo"] = pd.to_datetime(1700000000 + frame.id * 4000, unit="s", utc=True).dt.tz_convert("Asia/Tokyo")
    in_utc = frame.assign(tokyo=frame.tokyo.dt.tz_convert("UTC"), kind=frame.kind.astype("category"))
    plain = frame.assign(
        tokyo=frame.tokyo.dt.tz_localize(None), code=frame.code.astype(float), flag=frame.flag.astype(int)
    )
    for table in (arrow, frame, in_utc, plain, pl.from_pandas(in_utc)):
        labelled = model.predict(table)
        assert type(labelled) is type(table)
        assert_labels_match_view(workspace, model, labelled)


def test_a_model_from_a_server_labels_a_frame_in_place_from_many_threads(sharded):
    points = np.random.default_rng(0).standard_normal((300, 128))
    model = sharded.fit_model(sharded.create_points_table(points, packed=True), init=points[:200], max_iterations=1)
    frame = pd.DataFrame({"vector": list(points), "other": [object()] * 300}, index=np.arange(300) // -2)
    with ThreadPoolExecutor(3) as pool:
        labelled, again, empty = pool.map(model.predict, [frame, frame, frame[:0]])
    assert labelled.kmeans_cluster.tolist() == again.kmeans_cluster.tolist() == sharded.predict_clusters(model)
    assert labelled.index.equals(frame.index)
    assert list(labelled) == list(empty) == [*frame, *model.labeller.types]
    assert list(frame) == ["vector", "other"]


def test_a_frame_without_the_features_is_refused(workspace):
    workspace.create_points_table([0, 1, 10])
    model = workspace.fit_model(["x0", Feature(expression="w + 1")], k=2)
    for frame, message in [
        (pd.DataFrame({"X0": [1], "w": [1]}), "no column 'x0'. Did you mean 'X0'"),
        (pd.DataFrame({"x0": [1]}), "Unknown .* `w`"),
        (pd.DataFrame({"x0": [1, "a"], "w": 1}), "cannot be read"),
        (pd.DataFrame({"x0": pd.to_datetime(["2024-01-01"]), "w": 1}), "'x0' holds times"),
        (np.zeros((1, 2)), "not ndarray"),
    ]:
        with pytest.raises(KMeansError, match=message):
            model.predict(frame)
