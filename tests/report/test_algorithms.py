import json

import numpy as np
from scipy.cluster.hierarchy import linkage

from airflow_kmeans.report.cards import Cards
from tests.support.figures import build_cards
from tests.support.tables import generate_blobs


def read_traces(page, key):
    page.locator(f"[data-chart={key}] .trace").first.wait_for(state="attached")
    return json.loads(page.locator("#charts").text_content())[key]["data"]


def test_a_mixture_gets_ellipses_around_its_rows_and_a_chart_of_bic(workspace, open_report):
    points = generate_blobs(2000, [[0, 0, 0], [20, 0, 0]])[0] @ [[1, 0, 0], [2, 3, 0], [0, 1, 0.5]]
    page = open_report(workspace.fit_model(workspace.create_points_table(points), algorithm="gaussian", k=range(1, 4)))
    traces = read_traces(page, "plane")
    assert [trace["mode"] for trace in traces] == ["markers"] * 2 + ["lines"] * 2
    for markers, ellipse in zip(traces[:2], traces[2:], strict=True):
        outline = np.c_[ellipse["x"], ellipse["y"]][:-1]
        offsets = np.c_[markers["x"], markers["y"]] - outline.mean(axis=0)
        inside = (offsets @ np.linalg.inv(2 * np.cov(outline.T, ddof=0)) * offsets).sum(axis=1) <= 1
        assert 0.93 < inside.mean() < 0.97
    assert page.locator("[data-chart=bic] .point").count() == 3


def test_nested_clusters_get_the_dendrogram_of_scipy(workspace, open_report):
    points = generate_blobs(60, [[0, 0], [8, 0], [30, 0], [30, 14]])[0]
    page = open_report(
        workspace.fit_model(workspace.create_points_table(points), algorithm="ward", k=4, scaling="none")
    )
    heights = np.unique(read_traces(page, "dendrogram")[0]["x"][1::5])
    np.testing.assert_allclose(heights, linkage(points, "ward")[-3:, 2])
    leaves = [int(label[-1]) // 2 for label in page.locator("[data-chart=dendrogram] .ytick").all_text_contents()]
    assert leaves in ([0, 0, 1, 1], [1, 1, 0, 0])


def test_codes_are_shown_as_shares_of_their_values(workspace):
    workspace.execute_statements(
        "CREATE TABLE data ENGINE = MergeTree ORDER BY tuple() AS SELECT number >= 80 AS far, far * 50 AS km, "
        "if(far AND number % 4 > 0, 'plane', 'bus') AS mode FROM numbers(100)"
    )
    model = workspace.fit_model(["km", "mode"], algorithm="prototypes", k=2)
    far = build_cards(workspace, model)[-1]
    assert far.description == "very high km; mostly mode = plane"
    assert far.features[1].shares == [("plane", 0.75, 0.15), ("bus", 0.25, 0.85)]
    assert Cards(model, None).by_size[-1].features[1].cluster_averages == ("plane",)


def test_tags_and_maps_are_described_by_their_keys(workspace):
    workspace.execute_statements(
        "CREATE TABLE data ENGINE = MergeTree ORDER BY tuple() AS SELECT number >= 80 AS far, "
        "if(far, ['golf', 'wine'], ['wine']) AS tags, map('food', 5, 'travel', far * 90) AS basket FROM numbers(100)"
    )
    far = build_cards(workspace, workspace.fit_model(["tags", "basket"], k=2))[-1]
    assert far.description == "very high basket[travel]; only tags has golf"
    assert far.features[0].shares == [("golf", 1, 0.2), ("wine", 1, 1)]
