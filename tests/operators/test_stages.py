"""The stage operators, executed directly and in order, with each task's output passed through JSON as XCom does."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from airflow_kmeans import Registry
from airflow_kmeans.operators.lloyd import KMeansInitOperator, KMeansIterateOperator, KMeansSSEOperator
from airflow_kmeans.operators.model import KMeansChooseOperator, KMeansPublishOperator
from airflow_kmeans.operators.prepare import KMeansPrepareOperator
from tests.support.tables import assert_same_model, generate_blobs

POINTS, _ = generate_blobs(600, [[0, 0], [4, 0], [0, 4], [5, 5]], seed=3)
RANDOM_START = {"k": 8, "init": "random", "n_init": 1, "moved_threshold": 1}
# More rows than the sample's maximum of 250,000.
LARGE_TABLE = """
CREATE TABLE data ENGINE = MergeTree ORDER BY id AS
SELECT number AS id, number % 3 * 4 + cityHash64(number, 1) % 10007 / 3000 AS x0, cityHash64(number) % 10009 AS x1
FROM numbers(300000)
"""


def execute_task(operator_class, try_number=1, trajectory=0, **arguments):
    ti = SimpleNamespace(dag_id="dag", run_id="run", task_id="task", map_index=-1, try_number=try_number)
    ti.xcom_push = lambda key, value: None
    context = {"ti": ti, "run_id": "run", "test_mode": True, "loop": SimpleNamespace(index=1, trajectory=trajectory)}
    context["dag_run"] = SimpleNamespace(logical_date=None)
    context["dag"] = SimpleNamespace(timetable=None)
    return json.loads(json.dumps(operator_class(task_id="task", **arguments).execute(context), allow_nan=False))


def initialize_run(spec):
    return execute_task(KMeansInitOperator, position=execute_task(KMeansPrepareOperator, spec=spec))


def choose_version(spec, run_task=execute_task, max_steps=None):
    """Execute the stages after `prepare` up to `choose` with `run_task`, and return the version's reference."""
    positions = run_task(KMeansInitOperator, position=execute_task(KMeansPrepareOperator, spec=spec))
    for index in range(len(positions)):
        while not positions[index]["finished"]:
            positions[index] = run_task(KMeansIterateOperator, position=positions[index], max_steps=max_steps)
    return run_task(KMeansChooseOperator, positions=run_task(KMeansSSEOperator, position=positions))


def run_stages(workspace, spec, run_task=execute_task, max_steps=None):
    """Execute each stage after `prepare` with `run_task`, and return the stored model."""
    reference = choose_version(spec, run_task, max_steps)
    run_task(KMeansPublishOperator, model=reference)
    return Registry(workspace.client).load(spec.name, reference["version"])


def assert_same_candidates(model, expected):
    assert_same_model(model, expected)
    fields = {"k", "sse", "silhouette", "iterations", "converged", "estimated"}
    for candidate, expected_candidate in zip(model.candidates, expected.candidates, strict=True):
        assert candidate.model_dump(include=fields) == pytest.approx(expected_candidate.model_dump(include=fields))
    np.testing.assert_allclose(model.outlier_distances, expected.outlier_distances, rtol=1e-9)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"k": [2, 3, 6]}, id="default"),
        pytest.param(
            {"k": 4, "init": "random", "n_init": 1, "moved_threshold": 2000, "execution": {"read": "snapshot"}},
            id="moved_threshold on a snapshot",
        ),
    ],
)
def test_a_table_larger_than_its_sample_gives_the_model_of_fit_when_scratch_tables_are_lost(workspace, settings):
    def drop_scratch_tables_and_execute(operator_class, **arguments):
        workspace.execute_statements(*(f"DROP TABLE {table}" for table in workspace.list_scratch_tables()))
        return execute_task(operator_class, **arguments)

    workspace.execute_statements(LARGE_TABLE)
    spec = workspace.build_spec(["x0", "x1"], **settings)
    model = run_stages(workspace, spec, drop_scratch_tables_and_execute)
    assert_same_candidates(model, workspace.fit_model(["x0", "x1"], name="expected", **settings))
    assert model.rows == 300_000
    plans = workspace.query_column("SELECT plan FROM kmeans_runs FINAL")
    assert {json.loads(plan)["sample_is_complete"] for plan in plans} == {False}


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"k": [2, 4]}, id="kmeans"),
        pytest.param({"k": [2, 4], "algorithm": "ward"}, id="ward"),
        pytest.param({"k": 2, "algorithm": "gaussian", "n_init": 1}, id="gaussian"),
        pytest.param({"k": 3, "distance": "manhattan", "n_init": 1}, id="manhattan"),
    ],
)
def test_retrying_every_task_gives_the_model_of_fit_and_one_version(workspace, settings):
    def execute_twice(operator_class, **arguments):
        result = execute_task(operator_class, **arguments)
        retry_result = execute_task(operator_class, try_number=2, **arguments)
        if operator_class is not KMeansInitOperator:  # each try of it has a new `start_id`
            assert retry_result == result
        return retry_result

    features = workspace.create_points_table(POINTS)
    model = run_stages(workspace, workspace.build_spec(features, **settings), execute_twice, max_steps=2)
    assert workspace.query_column("SELECT version FROM kmeans_models FINAL") == [1]
    assert_same_candidates(model, workspace.fit_model(features, name="expected", **settings))


def test_moved_threshold_ends_the_steps_at_the_first_count_below_it(workspace):
    spec = workspace.build_spec(workspace.create_points_table(POINTS), **RANDOM_START | {"moved_threshold": 15})
    (position,) = execute_task(KMeansIterateOperator, position=initialize_run(spec))

    points = (POINTS - POINTS.mean(axis=0)) / POINTS.std(axis=0)
    all_centroids = np.array(workspace.query_column("SELECT scaled_centroids FROM kmeans_steps FINAL ORDER BY step"))
    labels = [((points[:, None] - centroids) ** 2).sum(axis=2).argmin(axis=1) for centroids in all_centroids[:-1]]
    *earlier_counts, last_count = (np.diff(labels, axis=0) != 0).sum(axis=1)
    assert last_count < 15 <= min(earlier_counts)
    assert (position["moved"], position["step"], position["stopped_by"]) == (last_count, len(labels), "moved_threshold")


def test_a_task_starts_from_its_own_position_when_another_trajectory_has_the_same_step_number(workspace):
    spec = workspace.build_spec(workspace.create_points_table(POINTS), **RANDOM_START, execution={"read": "in_place"})
    (start,) = initialize_run(spec)
    expected = execute_task(KMeansIterateOperator, position=start, max_steps=2)
    first_step = execute_task(KMeansIterateOperator, position=start, max_steps=1, trajectory=1)

    workspace.execute_statements("RENAME TABLE data TO original")
    workspace.create_points_table(POINTS[:100])
    execute_task(KMeansIterateOperator, position=start, max_steps=1, trajectory=2)
    workspace.execute_statements("DROP TABLE data", "RENAME TABLE original TO data")

    second_step = execute_task(KMeansIterateOperator, position=first_step, max_steps=1, trajectory=1)
    assert (second_step["step"], second_step["sse"]) == (2, pytest.approx(expected["sse"], rel=1e-9))
