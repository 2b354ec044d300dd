"""Tasks of a finished DAG run that are executed again, as after a clear."""

import pytest

from airflow_kmeans import Registry
from airflow_kmeans.operators.base import KMeansOperator
from airflow_kmeans.operators.events import summarize_model
from tests.support.dag_runs import get_task_states, list_events, run_dag_with_spec


@pytest.fixture
def shared_task_identity(monkeypatch):
    """Give each task one identity in all DAG runs, as a cleared task has. `dag.test()` cannot resume a run."""
    get_owner_key = KMeansOperator.get_owner_key

    def get_shared_key(task, context):
        ti = context["ti"]
        identity = type("Identity", (), {"dag_id": ti.dag_id, "run_id": "", "task_id": ti.task_id, "map_index": -1})
        return get_owner_key(task, {"ti": identity})

    monkeypatch.setattr(KMeansOperator, "get_owner_key", get_shared_key)
    for module in ("prepare", "groups"):  # a cleared run also keeps its logical date
        monkeypatch.setattr(f"airflow_kmeans.operators.{module}.resolve_data_date", lambda context: None)


def test_publish_of_a_replaced_version_changes_nothing(workspace, load_dag):
    features = workspace.create_points_table([0, 1, 10, 11])
    first, _ = (workspace.fit_model(features, k=2, name="by_asset") for _ in range(2))
    run = load_dag("by_asset").test(run_conf=summarize_model(first))
    assert Registry(workspace.client).load("by_asset", 1).kept_back is None
    assert (get_task_states(run), list_events(run)) == ({"publish": "success"}, [])
    assert workspace.query_column("SELECT history FROM kmeans_published FINAL") == [[1, 2]]


@pytest.mark.usefixtures("shared_task_identity")
def test_a_repeated_group_fit_publishes_only_if_its_rows_changed(workspace, load_dag):
    workspace.create_table("id UInt8, region String, x Float64", "(1, 'north', 1), (2, 'north', 2), (3, 'north', 9)")
    conf = workspace.build_spec(["x"], k=2, name="repeated", id_column="id").model_dump(mode="json")

    def run_dag():
        run = load_dag("per_group").test(run_conf=conf)
        assert run.state == "success"
        return [version for _, version in list_events(run) if version]

    assert (run_dag(), run_dag()) == ([1], [])
    assert workspace.query_column("SELECT version FROM kmeans_models FINAL") == [1]

    workspace.execute_statements("TRUNCATE TABLE data")
    workspace.execute_statements(
        "INSERT INTO data VALUES (3, 'north', 1), (2, 'north', 2), (1, 'north', 9)"
    )  # the same points, other ids
    assert run_dag() == [2]


@pytest.mark.usefixtures("shared_task_identity")
def test_a_repeated_run_on_unchanged_rows_stores_no_second_version(workspace, load_dag):
    spec = workspace.build_spec(
        workspace.create_points_table([0, 1, 10, 11]), k=2, name="rerun", id_column="id", execution={"read": "snapshot"}
    )
    runs = [run_dag_with_spec(load_dag("whole"), spec) for _ in range(2)]
    assert [(run.state, list_events(run)) for run in runs] == [("success", [("kmeans/rerun", 1)]), ("success", [])]
    assert workspace.query_column("SELECT version FROM kmeans_models FINAL") == [1]
    assert workspace.query_column("SELECT DISTINCT status FROM kmeans_runs FINAL") == ["succeeded"]
    assert not workspace.list_scratch_tables()
