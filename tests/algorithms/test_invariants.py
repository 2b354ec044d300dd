"""What holds for every algorithm."""

from typing import get_args

import numpy as np
import pytest

from airflow_kmeans import KMeansSpec, Registry, StartRows, predict, save_report
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.pipeline.batch import FitBatch
from airflow_kmeans.pipeline.checkpoints import load_plan, restore_fit, restore_training
from airflow_kmeans.pipeline.fit import generate_run_group
from airflow_kmeans.pipeline.identify import identify
from airflow_kmeans.pipeline.initialize import initialize
from airflow_kmeans.pipeline.iterate import iterate
from airflow_kmeans.pipeline.prepare import prepare
from airflow_kmeans.pipeline.score import score
from airflow_kmeans.pipeline.select import select
from airflow_kmeans.pipeline.state import FitRequest
from airflow_kmeans.registry.store import Store
from tests.support.tables import assert_same_model, generate_blobs

pytestmark = pytest.mark.parametrize("algorithm", get_args(KMeansSpec.model_fields["algorithm"].annotation))

_NUMBERS, _LABELS = generate_blobs(400, [[0, 0], [3, 1], [1, 4]])
POINTS = np.column_stack([_NUMBERS, (_LABELS + (np.arange(400) % 5 == 0)) % 3])
FEATURES = ["x0", "x1", {"expression": "concat('v', toString(x2))", "name": "kind"}]


def get_settings(algorithm):
    """Return the arguments of a fit. These clusters need no swaps."""
    settings = {"features": FEATURES if algorithm == "prototypes" else FEATURES[:2], "algorithm": algorithm}
    return settings if algorithm == "ward" else settings | {"init": "kmeans++", "n_init": 3}


def test_a_weight_equals_repeated_rows(workspace, algorithm):
    copies = 1 + np.arange(400) % 3
    workspace.create_points_table(POINTS, weights=copies)
    weighted = workspace.fit_model(**get_settings(algorithm), k=3, weight="w", name="weighted")
    workspace.create_points_table(POINTS.repeat(copies, axis=0)[::-1])
    repeated = workspace.fit_model(**get_settings(algorithm), k=3)

    np.testing.assert_allclose(weighted.centroids, repeated.centroids, atol=1e-8)
    np.testing.assert_allclose(weighted.outlier_distances, repeated.outlier_distances, atol=1e-6)
    assert (weighted.sse, weighted.weights.tolist()) == (pytest.approx(repeated.sse), repeated.sizes)
    assert weighted.log_likelihood == (repeated.log_likelihood and pytest.approx(repeated.log_likelihood))


def test_sql_on_shards_gives_the_model_of_one_server(sharded, algorithm):
    sharded.create_sharded_points(POINTS[:150])
    sharded.execute_statements("CREATE TABLE gathered ENGINE = MergeTree ORDER BY id AS SELECT * FROM data")
    settings = get_settings(algorithm) | {"k": 3, "id_column": "id"}
    expected = sharded.fit_model(name="single", source=f"{sharded.database}.gathered", **settings)
    for connected in (False, True):
        model = sharded.fit_model(name=f"m{connected}", connected=connected, execution={"read": "in_place"}, **settings)
        assert_same_model(model, expected)
        labels = sharded.query_column(f"SELECT cluster FROM kmeans_current_labels_m{connected} ORDER BY id")
        assert sharded.predict_clusters(model) == labels


def test_a_task_that_resumes_from_a_stored_step_gives_the_same_model(workspace, algorithm):
    workspace.create_points_table(POINTS)
    settings = get_settings(algorithm) | {"k": 3}
    if algorithm != "ward":
        settings |= {"init": StartRows(where="id IN (1, 2, 3)"), "n_init": None}
    expected = workspace.fit_model(name="uninterrupted", **settings)
    store = Store(Connection(workspace.client), workspace.database)
    request = FitRequest(store, workspace.build_spec(**settings), None, generate_run_group(), spans_tasks=True)
    interrupted = iterate(initialize(prepare(FitBatch.from_list([request]))), last_step=1).get_only()

    fit = restore_fit(store, load_plan(store, interrupted.fit.plan.run_id))
    resumed = restore_training(fit, [trajectory.position for trajectory in interrupted.trajectories])
    stored = identify(select(score(iterate(FitBatch.from_list([resumed]))))).get_only()

    assert algorithm == "ward" or expected.iterations > 1
    assert_same_model(stored.model, expected)


@pytest.mark.parametrize("reads_stored_vectors", [False, True])
def test_every_way_of_labelling_gives_the_stored_sizes(workspace, tmp_path, algorithm, reads_stored_vectors):
    workspace.create_points_table(np.vstack([POINTS.round(), [np.nan, 0, 0]]))  # whole numbers, so that rows tie
    settings = get_settings(algorithm)
    if reads_stored_vectors:  # too many numbers for the text of a query
        width = {"gaussian": 24, "ward": 50}.get(algorithm, 501)
        padding = {"expression": f"arrayWithConstant({width}, 0.)", "name": "padding"}
        settings["features"] = [*settings["features"], padding]
    workspace.fit_model(k=4, scaling="none", id_column="id", **settings)
    model = Registry(workspace.client).load("model")
    labels = workspace.predict_clusters(model)

    assert ("SELECT" in model.cluster_sql()) == reads_stored_vectors
    assert labels[-1] is None
    assert np.bincount(labels[:-1]).tolist() == model.sizes
    stored = workspace.query_rows("SELECT cluster, distance FROM kmeans_current_labels_model ORDER BY id")
    for table in ("kmeans_current_rows_model", predict(workspace.client, model).table):
        rows = workspace.query_rows(f"SELECT kmeans_cluster, kmeans_distance FROM {table} WHERE id < 400 ORDER BY id")
        np.testing.assert_allclose(rows, stored, atol=1e-6)
    assert [row[0] for row in stored] == labels[:-1]
    report = save_report(workspace.client, "model", tmp_path / "report.html").read_text()
    assert report.count('<article class="card"') == 4


def test_a_refit_keeps_ids_and_names(workspace, algorithm):
    points, true_labels = generate_blobs(600, [[0, 0], [9, 1], [1, 9]])
    points = np.column_stack([points, true_labels])
    workspace.create_points_table(points[:300])
    first = workspace.fit_model(k=range(2, 5), **get_settings(algorithm))
    Registry(workspace.client).name_clusters("model", {1: "named"})
    workspace.create_points_table(points[300:] + np.array([0.3, 0, 0]))
    second = workspace.fit_model(k=range(2, 5), **get_settings(algorithm))

    assert (first.k, second.published, second.names) == (3, True, {1: "named"})
    assert workspace.predict_clusters(first) == workspace.predict_clusters(second)
    assert second.drift.moved_share == 0
