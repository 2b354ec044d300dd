import json

import numpy as np
import pandas as pd
import pytest

from airflow_kmeans import Feature, KMeansError, Registry, load_model
from airflow_kmeans.clickhouse.tables import FORMAT_VERSION
from tests.support.mixed_rows import POSITION, create_mixed_table


@pytest.mark.parametrize(
    "options",
    [
        {"size_min": 0.3},
        {"algorithm": "gaussian", "n_init": 1, "max_iterations": 2},
        {"algorithm": "prototypes", "n_init": 1},
        {"algorithm": "ward"},
    ],
    ids=str,
)
def test_a_whole_model_round_trips(workspace, tmp_path, options):
    create_mixed_table(
        workspace,
        "data",
        200,
        seed=0,
        features=[*(Feature(column=name) for name in ("amount", "city", "hour")), POSITION],
    )
    features = ["amount", "city", POSITION, Feature(expression="hour * 2")]
    for _ in range(2):  # the second version has a drift and an assessment
        fitted = workspace.fit_model(features, k=3, outliers="clip", **options)
    model = fitted.replace(names={0: "Köln"})
    path = model.export_json(tmp_path / "model.json")
    loaded = load_model(path)

    assert json.loads(path.read_text(), parse_constant=pytest.fail)["format"] == FORMAT_VERSION
    np.testing.assert_equal(loaded.model_dump(), model.model_dump())
    assert loaded.cluster_sql() == model.cluster_sql()


def test_a_large_model_predicts_without_its_database(workspace, tmp_path):
    points = np.random.default_rng(0).normal(size=(60, 300))
    model = workspace.fit_model(workspace.create_points_table(points, packed=True), k=8)
    expected = workspace.predict_clusters(model)
    path = model.export_json(tmp_path / "model.json")
    Registry(workspace.client, workspace.database).delete_model("model")

    assert model.labeller.reads_stored_vectors
    assert load_model(path).predict(pd.DataFrame({"vector": list(points)})).kmeans_cluster.tolist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read: No such file"),
        (b'{"format": 3, "model": {"na', "is not valid JSON"),
        (b"\x08\xff\xfe", "is not valid JSON"),
        (b"[1]", "has no format number"),
        (b'{"format": 99}', "has format 99.*Upgrade"),
        (b'{"format": 3, "model": {"name": "a"}}', "model.version: Field required"),
    ],
)
def test_another_file_is_rejected(tmp_path, content, message):
    if content:
        (tmp_path / "model.json").write_bytes(content)
    with pytest.raises(KMeansError, match=message):
        load_model(tmp_path / "model.json")


def test_an_export_keeps_the_permissions_of_the_file_that_it_replaces(model, tmp_path):
    path = tmp_path / "model.json"
    path.touch()
    path.chmod(0o640)

    assert model.export_json(path).stat().st_mode & 0o777 == 0o640


def test_an_export_replaces_the_target_of_a_link_and_leaves_no_other_file(model, tmp_path):
    (tmp_path / "model.json").write_text("old")
    (tmp_path / "link.json").symlink_to("model.json")
    model.export_json(tmp_path / "link.json")

    assert load_model(tmp_path / "model.json").sizes == model.sizes
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link.json", "model.json"]
    with pytest.raises(KMeansError, match="is a directory"):
        model.export_json(tmp_path)
    with pytest.raises(KMeansError, match="cannot be written: No such file"):
        model.export_json(tmp_path / "missing" / "model.json")
    with pytest.raises(KMeansError, match="cannot be written: File name too long"):
        model.export_json(tmp_path / ("m" * 300))
