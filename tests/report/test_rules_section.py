from airflow_kmeans import Registry
from tests.support.tables import generate_blobs


def test_rules_and_importances_are_shown_and_only_suggested_names_are_marked(workspace, page, open_report):
    features = workspace.create_points_table(generate_blobs(600, [[0, 0, 0], [12, 0, 0], [6, 9, 0]])[0])
    workspace.execute_statements("ALTER TABLE data RENAME COLUMN x0 TO `<b>x0`")
    workspace.fit_model(["<b>x0", *features[1:]], k=3)
    model = Registry(workspace.client).name_clusters("model", {1: "Named"})
    page.set_viewport_size({"width": 390, "height": 800})
    open_report(model)
    assert sorted(page.locator("#rules code").all_inner_texts()) == sorted(rule.sql for rule in model.rules)
    assert page.locator(".importances th").last.inner_text() == "x2 noise: drop it"
    assert page.inner_text("#cluster-0 .suggestion") == f"suggested name {model.suggested_names[0]}"
    assert "suggested" not in page.inner_text("#cluster-1")
    assert page.evaluate("() => document.querySelector('#rules').scrollWidth") <= 390
