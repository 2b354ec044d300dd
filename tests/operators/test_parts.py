"""The operators outside the task groups, under `dag.test()`."""

import pendulum
import pytest

from airflow_kmeans import Registry
from airflow_kmeans.compat import HAS_LOOP, RELEASE
from airflow_kmeans.operators import events
from airflow_kmeans.operators.base import KMeansOperator
from airflow_kmeans.plugin.page import render_response
from tests.operators.test_stages import choose_version
from tests.support.dag_runs import get_task_states, list_events, read_xcom, run_dag_with_spec
from tests.support.tables import assert_same_model, generate_blobs


@pytest.fixture
def lineage(monkeypatch):
    """The inputs and outputs that each executed task reports to OpenLineage."""
    datasets_by_task = {}

    def post_execute(task, context, result=None):
        facets = task.get_openlineage_facets_on_complete(context["ti"])
        datasets_by_task[task.task_id] = [
            {dataset.name for dataset in datasets} for datasets in (facets.inputs, facets.outputs)
        ]

    monkeypatch.setattr(KMeansOperator, "post_execute", post_execute)
    return datasets_by_task


def test_a_form_with_a_table_its_features_and_k_runs_without_a_loop(workspace, load_dag, lineage):
    features = workspace.create_points_table(generate_blobs(300, [[0, 0], [4, 0], [0, 4]])[0])
    database = workspace.database
    form = {"source": f" {database}.data", "features": [" x0, x1", ""], "k_min": 3, "k_max": 3}
    run = load_dag("no_loop").test(run_conf=form | {"database": database, "id_column": "id"})
    assert run.state == "success"
    model = Registry(workspace.client).load("data")
    assert_same_model(model, workspace.fit_model(features, k=3))
    assert workspace.query_column(
        "SELECT cluster FROM kmeans_current_labels_data ORDER BY id"
    ) == workspace.predict_clusters(model)
    inputs, outputs = lineage["publish"]
    assert inputs == {f"{database}.data"}
    assert outputs >= {
        f"{database}.kmeans_models",
        f"{database}.kmeans_current_labels_data",
        f"{database}.kmeans_current_clusters_data",
    }


@pytest.mark.skipif(not HAS_LOOP, reason="it needs Airflow's own loop")
def test_a_pass_in_which_no_k_moves_branches_to_the_check(workspace, load_dag):
    run = run_dag_with_spec(
        load_dag("one_pass_too_many"), workspace.build_spec(workspace.create_points_table([0, 1, 10, 11]), k=2)
    )
    tasks = [(task.task_id, task.state) for task in run.get_task_instances()]
    assert run.state == "success"
    assert sorted(state for task, state in tasks if task == "lloyd.iterate") == ["skipped", "success"]
    assert [state for task, state in tasks if task == "lloyd.check"] == ["success", "success"]
    assert workspace.query_column("SELECT size FROM kmeans_clusters") == [2, 2]


@pytest.mark.parametrize("name", ["by_asset", "by_alias"])
def test_each_change_of_the_published_version_sends_one_event_and_the_metrics(workspace, load_dag, monkeypatch, name):
    gauges = {}
    monkeypatch.setattr(events, "Stats", type("Stats", (), {"gauge": gauges.__setitem__}))
    features = workspace.create_points_table([0, 1, 10, 11])
    workspace.fit_model(features, k=2, name=name)
    second = choose_version(workspace.build_spec(features, k=2, name=name))

    def run_publish(**conf):
        run = load_dag(name).test(run_conf=second | conf)
        assert get_task_states(run) == {"publish": "success"}
        return list_events(run)

    assert run_publish(crash=True) == [(f"kmeans/{name}", 2)]
    assert run_publish() == []
    Registry(workspace.client).roll_back(name)
    assert (run_publish(), Registry(workspace.client).load(name).version) == ([], 1)
    expected_gauges = {"rows": 4, "k": 2, "sse": second["sse"], "moved_share": 0, "published": 1}
    assert gauges == {f"kmeans.{name}.{gauge}": value for gauge, value in expected_gauges.items()}


@pytest.mark.parametrize(("rows", "expected_state"), [(0, "failed"), (2, "skipped"), (3, "success")])
def test_the_sensor_fails_without_rows_and_skips_with_too_few(workspace, load_dag, rows, expected_state):
    workspace.create_table("x Float64", "(1), (2), (3), (4)")
    spec = workspace.build_spec(["x"], where="x <= {{ dag_run.conf.rows }}")
    assert get_task_states(run_dag_with_spec(load_dag("sensor"), spec, rows=rows)) == {"fresh": expected_state}


def test_a_specs_query_and_filter_are_rendered(workspace, load_dag):
    workspace.create_table("x Float64", "(0), (1), (2)")
    run = load_dag("templated_sensor").test(run_conf={"database": workspace.database})
    assert read_xcom(run, "fresh") == {"rows": 2, "fresh_rows": 2}


@pytest.mark.parametrize("secret", ["conn.clickhouse_default.extra", "macros.uuid.os.environ"])
def test_a_filter_that_came_with_the_trigger_reaches_no_secret(workspace, load_dag, secret):
    workspace.create_table("x Float64", "(1), (2), (3)")
    run = run_dag_with_spec(
        load_dag("sensor"), workspace.build_spec(["x"], where=f"'{{{{ {secret} | length }}}}' != ''")
    )
    assert get_task_states(run) == {"fresh": "failed"}
    assert "cannot be rendered" in read_xcom(run, "fresh", "cause")


def test_names_that_look_like_numbers_stay_text_under_native_rendering(workspace, load_dag, lineage):
    features = workspace.create_points_table([0, 1, 10, 11])
    database = workspace.database
    for name in ("2024", "2024", "2024", "1.10"):
        workspace.fit_model(features, k=2, name=name)
    run = load_dag("native").test(run_conf={"database": database, "name": "1.10"})
    assert (read_xcom(run, "prune"), read_xcom(run, "predict")["rows"]) == ([1], 4)
    assert lineage["predict"] == [{f"{database}.data", f"{database}.kmeans_models"}, {f"{database}.predicted"}]


def test_the_group_means_task_starts_the_means(workspace, load_dag):
    workspace.create_table("customer UInt8, x Float64", "(1, 1), (1, 2)")
    assert load_dag("means").test(run_conf={"database": workspace.database}).state == "success"
    workspace.execute_statements("INSERT INTO data VALUES (1, 6)")
    assert workspace.query_rows("SELECT * FROM kmeans_means_customers") == [(1, 3, 3)]


def test_an_invalid_template_fails_without_a_retry_and_the_report_names_it(load_dag):
    date_argument = "logical_date" if RELEASE >= (3, 0) else "execution_date"
    run = load_dag("invalid_templates").test(**{date_argument: pendulum.datetime(2024, 1, 8)})
    assert [(task.state, task.try_number) for task in run.get_task_instances()] == [("failed", 1)] * 3
    page, _ = render_response("invalid_templates", run.run_id, 0)
    assert page.count("{{ logical_date - 7 }}") == page.count("unsupported operand") == 3


def test_models_with_non_ascii_names_have_separate_metrics(workspace, monkeypatch):
    gauges = {}
    monkeypatch.setattr(events, "Stats", type("Stats", (), {"gauge": gauges.__setitem__}))
    features = workspace.create_points_table([0, 1, 10, 11])
    for k, name in enumerate(["北京", "上海"], 1):
        events.send_metrics(workspace.fit_model(features, k=k, name=name))
    assert (gauges["kmeans._u5317_u4eac.k"], gauges["kmeans._u4e0a_u6d77.k"]) == (1, 2)
