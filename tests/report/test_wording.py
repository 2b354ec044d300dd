import numpy as np
import pytest

from airflow_kmeans import Feature, Refresh, Registry
from tests.support.tables import generate_blobs

LONG_NAME = "Wholesale customers who order rarely but in very large quantities"
ALWAYS = Refresh(publish="always")


def read_colors(page):
    return dict(page.locator(".card").evaluate_all("cards => cards.map(card => [card.id, card.style.cssText])"))


@pytest.mark.parametrize(("features", "cost_title"), [(["mode", "fuel"], "Mismatches"), (["km", "mode"], "Cost")])
def test_k_prototypes_marks_the_modes_and_names_its_cost(workspace, open_report, features, cost_title):
    workspace.execute_statements(
        "CREATE TABLE data ENGINE = MergeTree ORDER BY tuple() AS SELECT number >= 80 AS far, far * 50 AS km, "
        "if(far, if(number % 4 > 0, 'plane', 'ship'), if(number % 8 > 0, 'bus', 'tram')) AS mode, "
        "if(far, 'oil', 'power') AS fuel FROM numbers(100)"
    )
    model = workspace.fit_model(features, algorithm="prototypes", k=range(2, 4))
    page = open_report(model)
    marked = page.locator(".card tr:has(th:text-is('mode')) .values > span:has(small:text-is('mode'))")
    assert sorted(text.split(":")[0] for text in marked.all_inner_texts()) == sorted(
        cluster["mode"] for cluster in model.describe_clusters()
    )
    assert page.locator(".facts dt").nth(2).inner_text() == cost_title
    assert "SSE" not in " ".join(page.locator(".facts, figcaption").all_inner_texts())


def test_high_is_never_said_of_a_mean_below_that_of_all_rows(workspace, open_report):
    spend = np.r_[np.full(700, 1), np.full(290, 100), np.full(10, 1e6)]
    features = [Feature(column=name, log=True) for name in workspace.create_points_table(spend)]
    page = open_report(workspace.fit_model(features, k=3))
    assert page.locator(".description").all_inner_texts() == ["low x0", "high median x0", "very high x0"]


def test_descriptions_differ_in_more_than_word_order(workspace, open_report):
    points = np.repeat([[0, 0], [10, 11], [11, 10]], [100, 5, 5], axis=0)
    page = open_report(workspace.fit_model(workspace.create_points_table(points), k=3))
    _, *descriptions = page.locator(".description").all_inner_texts()
    assert [("; like cluster" in description) for description in descriptions] == [True, True]


def test_a_cluster_whose_ids_moved_has_not_vanished(workspace, open_report):
    values = np.repeat([0, 10, 30], 40) + np.arange(120) % 2
    workspace.fit_model(workspace.create_points_table(values), k=3, id_column="id")
    features = workspace.create_points_table(np.where(values >= 30, values - 20, values))
    model = workspace.fit_model(features, k=2, id_column="id", refresh=ALWAYS)
    assert [event.kind for event in model.drift.events] == ["vanished"]
    assert "Cluster 2 has ended: 40 ids moved to cluster 1." in open_report(model).locator("#drift").inner_text()


def test_the_parts_of_a_divided_cluster_are_counted(workspace, open_report):
    features = workspace.create_points_table(np.repeat([0, 4, 6, 10], [100, 22, 8, 100]))
    workspace.fit_model(features, init=[[0], [5], [10]])
    text = open_report(workspace.fit_model(features, init=[[0], [10]])).locator("#drift").inner_text()
    assert "Cluster 1 was divided: 22 rows went to cluster 0 and 8 to cluster 2." in text


def test_a_merge_changes_no_color(workspace, open_report):
    points = np.repeat([[0], [1], *([10 * index] for index in range(1, 15))], 5, axis=0)
    features = workspace.create_points_table(points)
    before = read_colors(open_report(workspace.fit_model(features, k=16)))
    after = read_colors(open_report(workspace.fit_model(features, k=15)))
    assert len(set(before.values())) == 16
    assert len(after) == 15
    assert after.items() < before.items()


@pytest.mark.parametrize("width", [390, 1500])
def test_a_long_name_is_whole_in_every_chart(workspace, open_report, width):
    features = workspace.create_points_table(generate_blobs(90, [[0], [9], [30]])[0])
    for _ in range(2):
        workspace.fit_model(features, k=3, algorithm="ward", id_column="id")
    Registry(workspace.client).name_clusters("model", {index: f"{LONG_NAME} {index}" for index in range(3)})
    page = open_report("model")
    page.set_viewport_size({"width": width, "height": 800})
    page.wait_for_function("width => document.documentElement.scrollWidth <= width", arg=width)
    for key in ("dendrogram", "strip", "moves", "flow", "sizes"):
        text = page.locator(f":has(> [data-chart={key}])").text_content()
        assert LONG_NAME.replace(" ", "") in text.replace(" ", ""), key
    assert LONG_NAME in page.locator(".heat").inner_text()
