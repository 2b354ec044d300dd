"""Size limits through whole runs: every way to label the training rows gives the stored sizes."""

import numpy as np
import pandas as pd
import pytest

from airflow_kmeans import Execution, GeoPoint, KMeansError, Registry, fit_groups, predict
from airflow_kmeans.algorithms.balanced import calibration
from airflow_kmeans.features import sampling
from airflow_kmeans.form import form_params, spec_from_params
from airflow_kmeans.pipeline import initialize
from tests.support.command import run_fit
from tests.support.dag_runs import run_dag_with_spec

POINTS = np.random.default_rng(0).lognormal(sigma=0.5, size=(600, 2))
EQUAL_SIZES = {"k": 4, "size_min": 0.25, "size_max": 0.25, "n_init": 1}


@pytest.fixture
def small_sample(monkeypatch):
    """Makes the sample of 12,000 points incomplete, so that the offsets come from scans."""
    monkeypatch.setattr(sampling, "_MAX_SAMPLE_SIZE", 2000)
    monkeypatch.setattr(sampling, "_MAX_FETCHED_ROWS", 4000)
    return np.random.default_rng(1).lognormal(sigma=0.5, size=(12_000, 2))


def count_labels(workspace, model, weight="1"):
    query = f"SELECT sum({weight}) FROM data GROUP BY {model.cluster_sql()} AS cluster ORDER BY cluster"
    return workspace.query_column(query)


def test_labels_predictions_and_frames_have_the_stored_sizes(workspace):
    features = workspace.create_points_table(POINTS)
    model = workspace.fit_model(features, id_column="id", **EQUAL_SIZES)
    labels = workspace.predict_clusters(model)
    frame = model.predict(pd.DataFrame(POINTS, columns=features))
    distances = np.linalg.norm(model.space.from_source_units(POINTS) - model.scaled_centroids[labels], axis=1)

    assert model.sizes == np.bincount(labels).tolist() == [150] * 4
    assert workspace.query_column("SELECT cluster FROM kmeans_current_labels_model ORDER BY id") == labels
    predictions = predict(workspace.client, model).table
    assert workspace.query_column(f"SELECT kmeans_cluster FROM {predictions} ORDER BY id") == labels
    assert frame.kmeans_cluster.tolist() == labels
    np.testing.assert_allclose(frame.kmeans_distance.to_numpy(float), distances, atol=1e-9)
    assert model.sse == pytest.approx(distances @ distances)


@pytest.mark.parametrize("kind", ["weights", "cosine", "places"])
def test_the_limits_hold_for_weights_and_other_distances(workspace, kind):
    features = workspace.create_points_table(POINTS, weights=1 + np.arange(600) % 7 / 3)
    features, settings = {
        "weights": (features, {"weight": "w"}),
        "cosine": (features, {"distance": "cosine"}),
        "places": ([GeoPoint(longitude="x0", latitude="x1")], {}),
    }[kind]
    model = workspace.fit_model(features, k=range(2, 6), size_min=0.24, size_max=0.34, n_init=1, **settings)
    sizes = np.array(count_labels(workspace, model, settings.get("weight", "1")))

    assert [candidate.k for candidate in model.candidates] == [3, 4]
    np.testing.assert_allclose(model.weights, sizes)
    assert 0.24 * sizes.sum() <= sizes.min() <= sizes.max() <= 0.34 * sizes.sum()


def test_a_refit_restores_the_limits_and_moves_few_rows(workspace):
    features = workspace.create_points_table(POINTS[:560])
    first = workspace.fit_model(features, **EQUAL_SIZES)
    workspace.create_points_table(POINTS)
    second = workspace.fit_model(features, **EQUAL_SIZES)
    unlimited = workspace.fit_model(features, k=4, n_init=1)

    assert count_labels(workspace, first) != [150] * 4
    assert count_labels(workspace, second) == second.sizes == [150] * 4
    assert (second.published, second.warm_started, second.cluster_ids) == (True, True, first.cluster_ids)
    assert np.not_equal(workspace.predict_clusters(first), workspace.predict_clusters(second)).mean() < 0.05
    assert "offsets" not in unlimited.parameters


@pytest.mark.parametrize("scores_per_scan", [2**22, 2000])
def test_scans_give_exact_sizes_on_a_table_and_on_shards(
    workspace, sharded, small_sample, monkeypatch, scores_per_scan
):
    monkeypatch.setattr(calibration, "_SCORES_PER_SCAN", scores_per_scan)
    scan_boundary, requests = initialize.scan_boundary, []
    monkeypatch.setattr(initialize, "scan_boundary", lambda *args: requests.append(args) or scan_boundary(*args))
    features = workspace.create_points_table(small_sample)
    sharded.create_sharded_points(small_sample)

    for target in (workspace, sharded):
        requests.clear()
        model = target.fit_model(features, execution=Execution(read="in_place"), **EQUAL_SIZES)
        assert count_labels(target, model) == model.sizes == [3000] * 4
        assert 1 <= len(requests) <= 6


def test_a_search_estimates_each_k_with_its_offsets(workspace, small_sample):
    features = workspace.create_points_table(small_sample)
    settings = {"size_min": 0.24, "size_max": 0.5, "n_init": 1}
    search = workspace.fit_model(features, k=range(2, 5), **settings)
    estimate = max((candidate for candidate in search.candidates if candidate.estimated), key=lambda item: item.k)

    exact = workspace.fit_model(features, name="exact", k=estimate.k, **settings)

    assert estimate.sse == pytest.approx(exact.sse, rel=0.04)


def test_each_group_meets_the_limits_and_is_predicted_by_its_own_offsets(workspace):
    features = workspace.create_points_table(POINTS, weights=np.arange(600) < 200)
    models = fit_groups(workspace.client, workspace.build_spec(features, id_column="id", **EQUAL_SIZES), by="w")
    predictions = predict(workspace.client, "model").table

    assert [models[value].sizes for value in ("0", "1")] == [[100] * 4, [50] * 4]
    query = f"SELECT count() FROM {predictions} GROUP BY id < 200 AS is_first, kmeans_cluster ORDER BY is_first"
    assert workspace.query_column(query) == [100] * 4 + [50] * 4


def test_a_scan_names_the_equal_rows_that_exceed_the_limit(workspace, small_sample):
    small_sample[:4000] = 1
    with pytest.raises(KMeansError, match="3,000 to 3,000 rows: one point has 4,000 rows"):
        workspace.fit_model(workspace.create_points_table(small_sample), **EQUAL_SIZES)


def test_rows_that_arrive_during_the_run_fail_it(workspace, small_sample, monkeypatch):
    scan_boundary = initialize.scan_boundary

    def scan_and_insert(*args):
        boundary = scan_boundary(*args)
        workspace.execute_statements("INSERT INTO data SELECT * FROM data LIMIT 10 SETTINGS async_insert = 0")
        return boundary

    monkeypatch.setattr(initialize, "scan_boundary", scan_and_insert)
    features = workspace.create_points_table(small_sample)
    with pytest.raises(KMeansError, match=r"rows changed during the run.*read='snapshot'"):
        workspace.fit_model(features, execution=Execution(read="in_place"), **EQUAL_SIZES)


def test_the_dag_the_form_and_the_command_take_the_limits(workspace, load_dag):
    features = workspace.create_points_table(POINTS)
    source = f"{workspace.database}.data"
    defaults = {name: param.resolve() for name, param in form_params(source=source, features=features).items()}
    values = {"name": "form", "database": workspace.database, "k_min": 3, "k_max": 4, "n_init": 1}
    spec = spec_from_params({"params": defaults | values | {"size_min": 0.25, "size_max": 0.25}})

    run = run_dag_with_spec(load_dag("stepwise"), spec)
    output = run_fit(workspace, source, "--features", "x0,x1", "-k", 4, "--n-init", 1, "--size-max", 150, "--json")

    assert run.state == "success"
    assert Registry(workspace.client).load("form").sizes == output.json["sizes"] == [150] * 4
