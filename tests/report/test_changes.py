import numpy as np

from airflow_kmeans import Refresh, Registry
from tests.support.tables import generate_blobs


def test_an_ended_cluster_keeps_its_name_and_the_sentence_agrees_with_the_flows(workspace, open_report):
    features = workspace.create_points_table(generate_blobs(600, [[0, 0], [6, 0], [40, 0]], spread=0.5)[0])
    workspace.fit_model(features, k=3, scaling="none")
    Registry(workspace.client).name_clusters("model", {0: "Early", 1: "<Late>", 2: "Far"})
    model = workspace.fit_model(features, k=2, scaling="none")
    ((ended, merge_target),) = [(flow.source, flow.target) for flow in model.drift.flows if flow.source != flow.target]
    names = ["Early", "<Late>"]

    page = open_report(model)
    assert f"“{names[ended]}” merged into “{names[merge_target]}”." in page.locator("#drift").inner_text()
    assert f"{ended} · {names[ended]}" in page.locator("[data-chart=flow] .node-label").all_text_contents()
    assert f"{ended} · {names[ended]} (ended)" in page.locator("[data-chart=sizes] + .lines li").all_text_contents()
    assert "luster 0" not in page.locator("main").inner_text()


def test_history_is_what_was_published_and_a_version_that_was_kept_back_says_why(workspace, open_report):
    features = workspace.create_points_table(np.arange(40))
    workspace.fit_model(features, k=2)
    trial = workspace.fit_model(features, k=4, refresh=Refresh(publish="never"))
    page = open_report(workspace.fit_model(features, k=2))
    assert page.locator("[data-chart=sizes] .xtick").all_text_contents() == ["v1", "v3"]
    assert page.locator("[data-chart=sizes] + .lines li").count() == 2
    assert not page.locator(".kept-back").count()

    page = open_report(trial)
    assert not page.locator("[data-chart=sizes]").count()
    assert trial.kept_back in page.locator(".kept-back").inner_text()
    assert "airflow-kmeans publish" in trial.kept_back


def test_the_summary_says_when_the_clusters_were_kept(workspace, open_report):
    features = workspace.create_points_table(generate_blobs(200, [[0, 0], [9, 0]])[0])
    assert not open_report(workspace.fit_model(features, k=2)).locator("#assessment").count()
    page = open_report(workspace.fit_model(features, k=2))
    assert page.locator("#assessment").inner_text().startswith("The clusters of version 1 were kept")
    assert "clusters unchanged" in page.locator("header").first.inner_text()


def test_moves_are_reported_separately_from_the_drift_of_the_model(workspace, open_report):
    values = np.repeat([0, 10], 50) + np.arange(100) % 2
    workspace.fit_model(workspace.create_points_table(values), k=2, id_column="id")
    Registry(workspace.client).name_clusters("model", {0: "Quiet", 1: "Busy"})
    workspace.create_points_table([*values[:10] + 10, *values[10:], 0, 0, 0])
    workspace.execute_statements("DELETE FROM data WHERE id BETWEEN 80 AND 99")
    page = open_report(workspace.fit_model(["x0"], k=2, id_column="id"))

    assert page.locator("#moves").inner_text() == (
        "Who moved since version 1: 12% of the ids in both versions changed cluster. 3 came and 20 left. "
        "The largest move is 10 from “Quiet” to “Busy”."
    )
    assert "drift: 0% of" in page.locator("#drift").inner_text()
    assert {"Came", "Left"} < set(page.locator("[data-chart=moves] .node-label").all_text_contents())
