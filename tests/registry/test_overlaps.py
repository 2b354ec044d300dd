"""Runs and attempts of one name that overlap."""

import pytest

from airflow_kmeans import Refresh, Registry, fit
from airflow_kmeans.pipeline.publish import decide
from airflow_kmeans.registry.labels import write_labels
from tests.registry.faults import Crash, before_statement, failing_at
from tests.registry.runs import label_version, prepare_fit, publish_version, store_version
from tests.support.tables import generate_blobs

THREE_CENTERS = [(0, 0), (20, 0), (0, 20)]
POOR_START = [(0, 10), (20, 1), (20, -1)]


@pytest.fixture
def spec(workspace):
    return workspace.build_spec(
        workspace.create_points_table(generate_blobs(300, THREE_CENTERS)[0]), k=3, id_column="id", scaling="none"
    )


def store_and_label(workspace, spec):
    return label_version(store_version(prepare_fit(workspace.client, spec)))


def test_two_first_runs_at_once_agree_on_ids_and_the_newer_stays(workspace, spec):
    runs = [prepare_fit(workspace.client, spec.replace(id_column=None)) for _ in range(2)]
    older, newer = map(store_version, runs)
    assert older.model.cluster_ids == newer.model.cluster_ids
    assert publish_version(newer).published
    assert publish_version(older).kept_back.startswith("Version 2 is newer.")


@pytest.mark.parametrize("overtaken", ["while it trains", "after it is stored"])
def test_a_run_is_judged_against_the_version_that_was_published_meanwhile(workspace, spec, overtaken):
    poor = spec.replace(init=POOR_START, id_column=None)
    fit(workspace.client, poor)
    good = store_and_label(workspace, spec)
    run = prepare_fit(workspace.client, poor)
    stored = store_version(run) if overtaken == "after it is stored" else None
    assert stored is None or publish_version(stored, decide).kept_back is None  # it is as good as version 1
    assert publish_version(good).published

    judged = publish_version(stored or store_version(run))
    assert (judged.published, judged.drift.against_version) == (False, 2)
    assert "and version 2 has" in judged.kept_back
    assert Registry(workspace.client).load("model", judged.version).drift == judged.drift
    assert workspace.query_column(
        f"SELECT DISTINCT from_version FROM kmeans_flows FINAL WHERE version = {judged.version}"
    ) == [2]


def test_an_overtaken_run_that_needs_no_other_ids_keeps_its_version(workspace, spec):
    fit(workspace.client, spec)
    first, second = (store_and_label(workspace, spec) for _ in range(2))
    publish_version(first)
    model = publish_version(second)
    assert (model.version, model.published, model.drift.against_version) == (3, True, 2)


def test_an_overtaken_run_takes_over_the_ids_and_names_that_were_published_meanwhile(workspace, spec):
    registry = Registry(workspace.client)
    fit(workspace.client, spec)
    workspace.create_points_table(generate_blobs(400, [*THREE_CENTERS, (20, 20)])[0])
    first, second = (store_and_label(workspace, spec.replace(k=4, refresh=Refresh(warm_start=False))) for _ in range(2))
    assert (first.model.cluster_ids, second.model.cluster_ids) == ([0, 1, 2, 3], [0, 1, 2, 4])
    publish_version(first)
    registry.name_clusters("model", {3: "far"})

    for _ in range(2):  # a retry still knows only the first number
        model = publish_version(second)
        assert (model.version, model.published, model.cluster_ids, model.names) == (4, True, [0, 1, 2, 3], {3: "far"})
    assert workspace.query_column(
        "SELECT cluster FROM kmeans_current_labels_model ORDER BY id"
    ) == workspace.predict_clusters(model)
    assert registry.load("model", 3).kept_back.startswith("Version 4 is the same model")


def test_a_retry_beside_an_attempt_that_still_writes_labels_doubles_nothing(workspace, spec):
    stored = store_version(prepare_fit(workspace.client, spec))
    model = stored.model
    with before_statement("INSERT", lambda: write_labels(stored.fit.store, model, stored.fit.source)):
        label_version(stored)
    assert workspace.query_column("SELECT cluster FROM kmeans_labels_model ORDER BY id") == workspace.predict_clusters(
        model
    )


def test_a_fit_that_is_overtaken_during_its_scan_continues_the_new_version(workspace, spec):
    spec = spec.replace(id_column=None)
    fit(workspace.client, spec)
    with before_statement("(?s).*cityHash64", lambda: fit(workspace.client, spec)):
        model = fit(workspace.client, spec)
    assert (model.version, model.published, model.drift.against_version) == (3, True, 2)


def test_the_clusters_of_a_run_that_died_while_saving_are_replaced(workspace, spec):
    with failing_at(r"INSERT INTO \S*kmeans_models"), pytest.raises(Crash):
        fit(workspace.client, spec)
    model = fit(workspace.client, spec.replace(k=2))
    assert workspace.query_rows("SELECT version, cluster_id FROM kmeans_clusters FINAL ORDER BY 2") == [(1, 0), (1, 1)]
    assert model.published
