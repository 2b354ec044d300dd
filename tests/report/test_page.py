import re

import numpy as np
import pytest

from airflow_kmeans import Feature, KMeansError, Profile, save_report
from tests.registry.test_migrations import old  # noqa: F401
from tests.support.tables import generate_blobs

MARKUP = "<b>x</b>%{y}</script>"
CENTERS = [[0, 0, 0], [9, 0, 5], [0, 9, 9]]


def test_every_chart_is_drawn_offline_and_names_stay_text(workspace, write_report_file, page):
    features = workspace.create_points_table(generate_blobs(300, CENTERS)[0])
    workspace.execute_statements(f"ALTER TABLE data RENAME COLUMN x2 TO `{MARKUP}`")
    for _ in range(2):
        model = workspace.fit_model(
            [*features[:2], MARKUP], k=range(2, 5), profile=Profile(longitude="x0", latitude="x1")
        )
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url := write_report_file().as_uri())
    page.click("[data-view=space]")
    page.locator("[data-chart=space] canvas").wait_for()
    page.locator("#map [data-cluster]").first.click()

    drawn = page.locator("[data-chart]:has(svg)").evaluate_all("charts => charts.map(chart => chart.dataset.chart)")
    assert set(drawn) >= {"map", "plane", "space", "sse", "silhouette", "sizes", "flow"}
    assert MARKUP in page.locator(".heat th").all_text_contents()
    assert MARKUP in page.locator(".card").first.inner_text()
    assert (requests, page.errors) == ([url], [])
    assert "<b>x" not in model._repr_html_()
    assert "&lt;b&gt;x" in model._repr_html_()


def test_the_page_fits_a_phone_and_prints_dark_on_white(workspace, open_report):
    workspace.create_points_table(np.exp(generate_blobs(300, CENTERS)[0]))
    page = open_report(
        workspace.fit_model([Feature(column="x0", log=True), "x1", "x2"], k=range(2, 5), scaling="standard")
    )
    assert page.locator(".card").first.locator("th[scope=row]:visible").all_inner_texts() == ["x0 log", "x1", "x2"]
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")
    assert page.locator(".heat td, .heat th").evaluate_all(
        "cells => cells.every(cell => cell.scrollWidth <= cell.clientWidth)"
    )

    page.evaluate(
        """() => addEventListener("beforeprint", () => {
            const chart = document.querySelector("[data-chart=sse]");
            window.printed = [chart.querySelector("svg").clientWidth, chart.querySelector("text").style.fill];
        })"""
    )
    assert page.pdf(format="A4").startswith(b"%PDF")
    width, text_color = page.evaluate("() => printed")
    assert (300 < width < 350, text_color) == (True, "rgb(96, 108, 124)")
    page.emulate_media(media="print")
    assert page.locator("h1").evaluate("heading => getComputedStyle(heading).color") == "rgb(27, 36, 48)"
    assert not page.locator("nav").is_visible()


@pytest.mark.parametrize("k", [100, pytest.param(4096, marks=pytest.mark.slow)])
def test_many_clusters_give_a_bounded_page_with_a_table_to_sort_and_search(workspace, write_report_file, page, k):
    points = np.random.default_rng(0).uniform(0, 100, (k, 2))
    path = write_report_file(workspace.fit_model(workspace.create_points_table(points), init=points, max_iterations=1))
    assert path.stat().st_size < 7e6
    page.goto(path.as_uri())
    assert page.locator(".card").count() == 40
    table_rows = page.locator(".list tbody tr:not([hidden])")
    descriptions = table_rows.evaluate_all("lines => lines.map(line => line.cells[2].textContent)")
    assert len(set(descriptions)) == k
    assert not [description for description in descriptions if re.search(r"is (\S+), not \1(;|$)", description)]
    for expected in (points[:, 0].argmin(), points[:, 0].argmax()):
        page.locator(".list th button").nth(3).click()
        assert table_rows.first.locator("td").first.text_content() == f"Cluster {expected}"
    page.fill(".list input", "very high X0")
    assert table_rows.count() == sum("very high x0" in description for description in descriptions) > 0
    assert not page.errors


def test_the_map_frames_the_bulk_and_counts_the_rest(workspace, open_report):
    city = generate_blobs(300, [[-73.98, 40.75], [-73.9, 40.7]], spread=0.01)[0]
    workspace.create_points_table(np.c_[np.r_[city, np.zeros((40, 2)), city[:2, ::-1]], np.arange(342)])
    page = open_report(workspace.fit_model(["x2"], k=2, profile=Profile(longitude="x0", latitude="x1")))
    low, high = page.locator("[data-chart=map]").evaluate("chart => chart.layout.yaxis.range")
    assert 40.5 < low < high < 41
    assert "42 rows lie far outside" in page.locator("#map").inner_text()


def test_a_fit_of_one_step_gets_a_sentence_and_a_longer_one_a_chart(workspace, open_report):
    features = workspace.create_points_table(np.arange(100))
    page = open_report(workspace.fit_model(features, init=[[24.5], [74.5]]))
    assert re.search("K=2 converged in (one step|2 steps)", page.locator("#search").inner_text())
    assert not page.locator("#search .chart").count()
    page = open_report(workspace.fit_model(features, init=[[0], [1]], name="slow"))
    assert page.locator("[data-chart=convergence] .point").count() > 2


@pytest.mark.parametrize(("width", "k", "distance"), [(1, 1, "euclidean"), (2, 2, "manhattan"), (50, 20, "cosine")])
def test_any_shape_has_a_card_for_each_cluster(workspace, write_report_file, width, k, distance):
    points = np.random.default_rng(0).standard_normal((100, width))
    workspace.fit_model(
        workspace.create_points_table(points, packed=width > 2), k=k, distance=distance, profile=Profile(show_rows=True)
    )
    html = write_report_file().read_text()
    assert html.count('<article class="card"') == k
    assert "Most typical row" in html
    assert "source has changed" not in html


def test_a_changed_or_lost_source_is_named_and_stored_data_outlives_it(workspace, write_report_file):
    workspace.fit_model(workspace.create_points_table([0, 1, 10, 11]), k=2)
    workspace.create_points_table([0, 1, 10, 11, 12])
    assert "source has changed" in write_report_file().read_text()
    workspace.execute_statements("DROP TABLE data")
    assert "source could not be read" in write_report_file().read_text()
    workspace.create_points_table([0, 1, 10, 11])
    write_report_file()
    workspace.execute_statements("DROP TABLE data")
    html = write_report_file().read_text()
    assert 'data-chart="strip"' in html
    assert "source has changed" not in html
    assert not workspace.list_scratch_tables()


def test_a_path_that_cannot_be_written_is_explained(workspace, tmp_path):
    workspace.fit_model(workspace.create_points_table([0, 1, 10, 11]), k=2)
    with pytest.raises(KMeansError, match="cannot be written"):
        save_report(workspace.client, "model", tmp_path)


def test_report_data_of_format_1_opens_without_its_source(old, tmp_path):  # noqa: F811
    ((name, version),) = old.query_rows("SELECT name, version FROM kmeans_reports LIMIT 1")
    old.execute_statements("DROP TABLE data")
    html = save_report(old.client, name, tmp_path / "old.html", version=version).read_text()
    assert 'data-chart="plane"' in html
    assert ">median<" not in html
