"""One Asset event for each change of the published version, wherever it was made."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from airflow_kmeans import Registry, fit_groups
from airflow_kmeans.compat import AssetEvent
from airflow_kmeans.operators.events import select_unannounced
from tests.operators.test_stages import choose_version
from tests.support.dag_runs import get_task_states, list_events, read_xcom


@pytest.mark.parametrize(
    ("event_days", "expected_ids"),
    [
        pytest.param({}, [4], id="no events"),
        pytest.param({1: 1, 3: 3}, [2, 4], id="gaps"),
        pytest.param({3: 3, 4: 4}, [], id="old events deleted"),
        pytest.param({2: 4, 4: 4}, [], id="only a late event retained of the old ones"),
        pytest.param({None: 2}, [3, 4], id="an event without a publication"),
    ],
)
def test_a_publication_that_may_have_lost_its_event_is_not_announced_again(event_days, expected_ids):
    history = [SimpleNamespace(id=day, published_at=datetime(2026, 1, day, tzinfo=UTC)) for day in range(1, 5)]
    events = [
        AssetEvent(datetime(2026, 1, day, 12, tzinfo=UTC), {"publication_id": publication_id})
        for publication_id, day in event_days.items()
    ]
    assert [publication.id for publication in select_unannounced(history, events)] == expected_ids


def test_a_retried_rollback_goes_back_one_version_and_sends_one_event(workspace, load_dag):
    features = workspace.create_points_table([0, 1, 10, 11])
    for _ in range(3):
        workspace.fit_model(features, k=2, name="retried")
    run = load_dag("roll_back").test(run_conf={"name": "retried", "database": workspace.database, "crash": True})
    assert (run.state, run.get_task_instance("roll_back").try_number) == ("success", 2)
    assert (Registry(workspace.client).load("retried").version, list_events(run)) == (2, [("kmeans/retried", 2)])


def test_changes_from_python_are_announced_once_even_if_their_version_is_pruned(workspace, load_dag):
    def announce_changes():
        run = load_dag("announce").test(run_conf={"database": workspace.database})
        assert run.state == "success"
        return [version for _, version in list_events(run)]

    assert announce_changes() == []
    features = workspace.create_points_table([0, 1, 10, 11])
    workspace.fit_model(features, k=2, name="outside")
    assert announce_changes() == [1]
    for _ in range(3):
        workspace.fit_model(features, k=2, name="outside")
    assert 2 in Registry(workspace.client).prune("outside", keep=1)
    Registry(workspace.client).roll_back("outside")
    assert (announce_changes(), announce_changes()) == ([2, 3, 4, 3], [])


def test_a_family_is_announced_once_for_each_change_of_its_published_versions(workspace, load_dag):
    def announce_changes():
        return sorted(list_events(load_dag("announce").test(run_conf={"database": workspace.database})))

    workspace.create_table("region String, x Float64", "('n', 1)")
    for _ in range(2):
        fit_groups(workspace.client, workspace.build_spec(["x"], k=1, name="family"), by="region")
    assert (announce_changes(), announce_changes()) == ([("kmeans/family", None), ("kmeans/family:region=n", 2)], [])
    Registry(workspace.client).roll_back("family:region=n")
    assert announce_changes() == [("kmeans/family", None), ("kmeans/family:region=n", 1)]


def test_a_change_is_left_to_its_dag_run_until_that_has_ended(workspace, load_dag):
    from airflow.models.taskinstance import TaskInstance
    from airflow.utils.session import create_session

    def announce_changes(rollback_state):
        with create_session() as session:
            session.query(TaskInstance).filter_by(dag_id="roll_back").update({"state": rollback_state})
        return list_events(load_dag("announce").test(run_conf={"database": workspace.database}))

    features = workspace.create_points_table([0, 1, 10, 11])
    for _ in range(2):
        workspace.fit_model(features, k=2, name="crashed")
    run = load_dag("roll_back").test(run_conf={"name": "crashed", "database": workspace.database, "crash": "always"})
    assert (run.state, list_events(run)) == ("failed", [])
    assert (announce_changes("up_for_retry"), announce_changes("failed")) == ([], [("kmeans/crashed", 1)])


def test_a_publish_task_without_a_result_task_fails_for_a_rejection(workspace, load_dag):
    features = workspace.create_points_table([0, 1, 2, 10])
    reference = choose_version(workspace.build_spec(features, k=2, refresh={"min_cluster_share": 0.3}))
    run = load_dag("by_alias").test(run_conf=reference)
    assert (get_task_states(run), list_events(run)) == ({"publish": "failed"}, [])
    assert "min_cluster_share=0.3" in read_xcom(run, "publish", "cause")
