"""The task groups under `dag.test()`, on embedded ClickHouse. They run on every supported release of Airflow."""

from collections import Counter

import numpy as np
import pytest

from airflow_kmeans import Registry
from airflow_kmeans.compat import HAS_LOOP, RELEASE
from airflow_kmeans.operators.lloyd import KMeansIterateOperator
from airflow_kmeans.plugin.page import render_response
from tests.support.dag_runs import get_task_states, list_events, read_xcom, run_dag_with_spec
from tests.support.tables import assert_same_model, generate_blobs

POINTS = generate_blobs(600, [[0, 0], [4, 0], [0, 4], [5, 5]], seed=3)[0]
RANDOM_START = {"k": [1, 4, 8], "init": "random", "n_init": 1, "moved_threshold": 3}


@pytest.fixture
def pass_ends(monkeypatch):
    """The K and the step at which each pass ended."""
    ends = []
    take_steps = KMeansIterateOperator.take_steps

    def record_pass(*arguments):
        position = take_steps(*arguments)
        ends.append((position["k"], position["step"]))
        return position

    monkeypatch.setattr(KMeansIterateOperator, "take_steps", record_pass)
    return ends


@pytest.mark.skipif(RELEASE == (3, 0), reason="its dag.test() fails any sensor that is rescheduled twice")
def test_each_k_loops_until_it_converges_and_the_model_equals_that_of_fit(workspace, load_dag, pass_ends):
    features = workspace.create_points_table(POINTS)
    expected = workspace.fit_model(features, name="by_fit", **RANDOM_START)
    run = run_dag_with_spec(
        load_dag("stepwise"), workspace.build_spec(features, name="2024", id_column="id", **RANDOM_START)
    )

    assert run.state == "success"
    steps = {candidate.k: candidate.iterations for candidate in expected.candidates}
    assert sorted(pass_ends) == [(k, min(step, last)) for k, last in steps.items() for step in range(2, last + 2, 2)]
    passes = Counter(k for k, _ in pass_ends)
    assert len(set(passes.values())) == 3
    tasks = Counter(
        task.rendered_map_index for task in run.get_task_instances() if task.task_id == "kmeans.lloyd.iterate"
    )
    assert tasks == {f"k={k}": count if HAS_LOOP else 1 for k, count in passes.items()}

    model = Registry(workspace.client).load("2024")
    assert_same_model(model, expected)
    assert [candidate.sse for candidate in model.candidates] == pytest.approx(
        [candidate.sse for candidate in expected.candidates], rel=1e-9
    )
    squares = (((POINTS[:, None] - model.centroids) / POINTS.std(axis=0)) ** 2).sum(axis=2)
    assert model.sse == pytest.approx(squares.min(axis=1).sum(), rel=1e-9)
    labels = workspace.query_column("SELECT cluster FROM kmeans_current_labels_2024 ORDER BY id")
    assert labels == np.take(model.cluster_ids, squares.argmin(axis=1)).tolist()
    assert workspace.query_column("SELECT name FROM kmeans_reports") == ["2024"]
    assert {task for task, state in get_task_states(run).items() if state != "success"} == {"kmeans.keep"}
    assert list_events(run) == [("kmeans/2024", 1)]
    assert not workspace.list_scratch_tables()


@pytest.mark.parametrize(
    ("row_count", "settings", "task_count"),
    [
        pytest.param(600, {}, 1, id="no scans"),
        pytest.param(400_000, {}, 1, id="shared scans", marks=pytest.mark.slow),
        pytest.param(400_000, {"init": "random", "max_iterations": 2}, 3, id="separate scans", marks=pytest.mark.slow),
    ],
)
def test_ks_share_one_iterate_task_unless_each_needs_its_own_scans(
    workspace, load_dag, row_count, settings, task_count
):
    features = workspace.create_points_table(generate_blobs(row_count, [[0, 0], [4, 0], [0, 4], [5, 5]])[0])
    expected = workspace.fit_model(features, name="by_fit", k=[3, 4, 5], **settings)
    run = run_dag_with_spec(load_dag("whole"), workspace.build_spec(features, k=[3, 4, 5], **settings))

    assert run.state == "success"
    labels = [task.rendered_map_index for task in run.get_task_instances() if task.task_id == "kmeans.lloyd.iterate"]
    assert len(labels) == task_count
    assert ", ".join(sorted(labels)).replace("k=", "") == ", ".join(
        str(candidate.k) for candidate in expected.candidates if not candidate.estimated
    )
    model = Registry(workspace.client).load("model")
    assert_same_model(model, expected)
    for score in ("sse", "silhouette"):
        actual_scores, expected_scores = ([getattr(c, score) for c in fit.candidates] for fit in (model, expected))
        np.testing.assert_allclose(actual_scores, expected_scores, rtol=1e-9)


def test_max_passes_adds_a_warning_and_a_kept_back_version_sends_no_event(workspace, load_dag):
    spec = workspace.build_spec(
        workspace.create_points_table(POINTS), refresh={"publish": "never"}, **RANDOM_START | {"k": 5}
    )
    run = run_dag_with_spec(load_dag("two_passes"), spec)
    model = Registry(workspace.client).load("model", 1)
    assert (run.state, model.iterations, model.converged, model.published) == ("success", 2, False, False)
    (warning,) = (warning for warning in model.warnings if "without converging" in warning)
    assert "passes" in warning
    assert "airflow-kmeans publish" in render_response("two_passes", run.run_id, 0)[0]
    assert {task for task, state in get_task_states(run).items() if state != "success"} == {"kmeans.publish"}
    assert not list_events(run)


def test_a_rejection_fails_the_run_after_its_report_without_a_retry(workspace, load_dag):
    features = workspace.create_points_table([0, 1, 2, 10])
    run = run_dag_with_spec(load_dag("whole"), workspace.build_spec(features, k=2, refresh={"min_cluster_share": 0.3}))
    tasks = {task.task_id: (task.state, task.try_number) for task in run.get_task_instances()}
    assert (run.state, tasks["kmeans.done"], tasks["downstream"][0]) == ("failed", ("failed", 1), "upstream_failed")
    assert workspace.query_column("SELECT version FROM kmeans_reports") == [1]
    assert (list_events(run), workspace.list_scratch_tables()) == ([], [])
    outcome = read_xcom(run, "kmeans.done")
    assert (outcome["published"], outcome["is_rejected"]) == (False, True)
    assert "min_cluster_share=0.3" in outcome["kept_back"]
    assert "min_cluster_share=0.3" in render_response("whole", run.run_id, 0, may_read_logs=False)[0]


@pytest.mark.parametrize(("on_rejection", "expected_state"), [("fail", "failed"), ("warn", "success")])
def test_a_rejected_group_lets_the_others_publish(workspace, load_dag, on_rejection, expected_state):
    workspace.create_table("region String, x Float64", "('n', 0), ('n', 9), ('s', 0), ('s', 1), ('s', 2), ('s', 9)")
    refresh = {"min_cluster_share": 0.3, "on_rejection": on_rejection}
    spec = workspace.build_spec(["x"], k=2, name=on_rejection, refresh=refresh)
    run = load_dag("per_group").test(run_conf=spec.model_dump(mode="json"))
    assert run.state == expected_state
    assert sorted(list_events(run)) == [(f"kmeans/{on_rejection}", None), (f"kmeans/{on_rejection}:region=n", 1)]
    assert workspace.query_column("SELECT count() FROM kmeans_reports") == [2]
    assert "min_cluster_share=0.3" in render_response("per_group", run.run_id, 0, may_read_logs=False)[0]


def test_a_permanent_error_fails_the_run_without_a_retry_and_its_report_gives_the_cause(workspace, load_dag):
    run = run_dag_with_spec(
        load_dag("whole"),
        workspace.build_spec(workspace.create_points_table(POINTS), k=700, execution={"read": "snapshot"}),
    )
    tasks = {task.task_id: (task.state, task.try_number) for task in run.get_task_instances()}
    assert run.state == "failed"
    assert (tasks["kmeans.prepare"], tasks["kmeans.clean_up"]) == (("failed", 1), ("success", 1))
    assert tasks["downstream"][0] == "upstream_failed"
    assert not workspace.list_scratch_tables()
    page, _ = render_response("whole", run.run_id, 0)
    assert all(text in page for text in ("kmeans.prepare", "=700", "clear the task"))


def test_a_version_whose_publish_task_fails_after_its_write_gets_its_event_from_clean_up(
    workspace, load_dag, monkeypatch
):
    spec = workspace.build_spec(workspace.create_points_table([0, 1, 10, 11]), k=2, name="half_way")
    run = run_dag_with_spec(load_dag("whole"), spec, fail_after="kmeans.publish")
    assert (run.state, Registry(workspace.client).load("half_way").version) == ("failed", 1)
    assert list_events(run) == [("kmeans/half_way", 1)]

    page, status = render_response("whole", run.run_id, 0)
    assert (status, "half_way" in page, "The task kmeans.publish failed" in page) == (200, True, True)
    monkeypatch.delenv("AIRFLOW_CONN_CLICKHOUSE_DEFAULT")
    page, status = render_response("whole", run.run_id, 0)
    assert (status, "no connection" in page, "clickhouse_default" in page) == (503, True, True)


def test_a_skip_before_the_group_skips_all_of_it_and_is_no_failure(load_dag):
    run = load_dag("skipped").test()
    assert (run.state, set(get_task_states(run).values())) == ("success", {"skipped"})


def test_skips_by_a_short_circuit_a_trigger_rule_or_an_empty_mapping_do_not_fail_the_run(load_dag):
    run = load_dag("skips_beside_the_group").test()
    assert run.state == "success"
    assert {get_task_states(run)[task] for task in ("indirect", "on_failure", "process", "skip")} == {"skipped"}


def test_a_group_that_is_marked_as_failed_before_it_publishes_is_not_published(workspace, load_dag, monkeypatch):
    from airflow.models.taskinstance import TaskInstance
    from airflow.utils.session import create_session

    from airflow_kmeans.pipeline import group_chunks

    end_runs = group_chunks.end_runs

    def mark_fit_failed(*arguments):
        end_runs(*arguments)
        with create_session() as session:
            instances = session.query(TaskInstance).filter_by(dag_id="per_group", task_id="kmeans.fit")
            instances.update({"state": "failed"})

    monkeypatch.setattr(group_chunks, "end_runs", mark_fit_failed)
    workspace.create_table("region String, x Float64", "('north', 1)")
    load_dag("per_group").test(run_conf=workspace.build_spec(["x"], k=1, name="marked").model_dump(mode="json"))
    (status,) = Registry(workspace.client).groups("marked")
    assert (status.state, status.published_version) == ("pending", None)
