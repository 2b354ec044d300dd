import re

import numpy as np
import pytest

from airflow_kmeans import Feature, GeoPoint, Profile
from tests.support.tables import generate_blobs

MAP = Profile(longitude="x0", latitude="x1")
DISTRICTS = {
    "in the centre": [-73.98, 40.75],
    "in the north": [-73.98, 40.79],
    "in the south": [-73.98, 40.71],
    "in the east": [-73.93, 40.75],
    "in the north-west": [-74.02, 40.78],
}


def create_city_table(workspace):
    """Create a table of `DISTRICTS`, in which 1% of the rows are at (0, 0)."""
    points = generate_blobs(1000, list(DISTRICTS.values()), spread=0.002)[0]
    return workspace.create_points_table(np.r_[points, np.zeros((10, 2))])


def test_compass_directions_are_taken_within_the_bulk(workspace, open_report):
    features = create_city_table(workspace)
    model = workspace.fit_model(features, init=[*DISTRICTS.values(), [0, 0]], scaling="none", profile=MAP)
    page = open_report(model)
    for expected, center in (DISTRICTS | {"without valid coordinates": [0, 0]}).items():
        cluster_id = model.cluster_ids[np.linalg.norm(model.centroids - center, axis=1).argmin()]
        assert page.locator(f"#cluster-{cluster_id} .description").inner_text() == expected
    assert f"outside the frame: cluster {cluster_id} (10 rows)." in page.locator("#map").inner_text()
    assert not page.locator("#map-hint").count()


@pytest.mark.parametrize("read", ["in_place", "snapshot"])
def test_a_geo_point_gets_a_map_unasked_even_across_the_date_line(workspace, open_report, read):
    points = generate_blobs(300, [[179, -17], [181, -17], [180, -14]], spread=0.05)[0]
    points[points[:, 0] > 180, 0] -= 360
    workspace.create_points_table(points)
    model = workspace.fit_model([GeoPoint(longitude="x0", latitude="x1")], k=3, execution={"read": read})
    page = open_report(model)
    west, east = page.locator("[data-chart=map]").evaluate("chart => chart.layout.xaxis.range")
    assert 170 < west < 179 < 181 < east < 190
    assert page.locator("[data-chart=map] .point").count() == 300
    assert sorted(page.locator(".description").all_inner_texts()) == ["in the east", "in the north", "in the west"]
    assert "outside" not in page.locator("#map").inner_text()
    assert model.describe_clusters()[0]["x0, x1"] in page.locator("#cluster-0").inner_text()


def test_the_cartesian_axes_of_a_geo_point_are_never_shown(workspace, open_report):
    workspace.create_points_table(generate_blobs(300, [[10, 50, 10, 50, 0], [10, 60, 20, 50, 9]], spread=0.5)[0])
    features = [
        GeoPoint(longitude="x0", latitude="x1", name="start"),
        GeoPoint(longitude="x2", latitude="x3", name="end"),
    ]
    page = open_report(
        workspace.fit_model([*features, Feature(column="x4", log=True)], k=2, profile={"show_rows": True})
    )
    descriptions = " ".join(page.locator(".description").all_inner_texts())
    assert "start in the north" in descriptions
    assert "end around " in descriptions
    assert page.locator(".heat tbody th").all_inner_texts() == ["x4 log"]
    assert not re.search(r"\([xyz]\)", page.locator("main").inner_text())


@pytest.mark.parametrize(
    ("names", "has_hint"),
    [(("pickup_longitude", "pickup_latitude"), True), (("lng", "lat"), True), (("long_calls", "latency"), False)],
)
def test_a_hint_offers_the_map_for_features_that_look_like_coordinates(workspace, open_report, names, has_hint):
    create_city_table(workspace)
    workspace.execute_statements("ALTER TABLE data RENAME COLUMN x0 TO {}, RENAME COLUMN x1 TO {}".format(*names))
    text = open_report(workspace.fit_model(names, k=2)).locator(".summary").inner_text()
    assert ('Profile(longitude="{}", latitude="{}")'.format(*names) in text) == has_hint


@pytest.mark.parametrize(("distance", "is_shown"), [(16, True), (500, False)])
def test_three_far_rows_are_shown_or_counted(workspace, open_report, distance, is_shown):
    far = [[distance, 0], [distance, 0.1], [distance, 0.2]]
    features = workspace.create_points_table(np.r_[generate_blobs(4500, [[0, 0], [6, 0]])[0], far])
    page = open_report(workspace.fit_model(features, init=[[0, 0], [6, 0], far[0]], scaling="none"))
    is_inside = page.locator("[data-chart=plane]").evaluate(
        "chart => chart.data.at(-1).x.every(x => x < chart.layout.xaxis.range[1])"
    )
    is_counted = "outside the frame: cluster 2 (3 rows)." in page.locator("#shape").inner_text()
    assert (is_inside, is_counted) == (is_shown, not is_shown)


def test_a_swipe_over_any_chart_scrolls_the_page(workspace, write_report_file, browser):
    path = write_report_file(workspace.fit_model(create_city_table(workspace), k=range(2, 5), profile=MAP))
    with browser.new_context(viewport={"width": 390, "height": 800}, has_touch=True, is_mobile=True) as phone:
        page = phone.new_page()
        page.goto(path.as_uri())
        assert not page.get_by_text("Drag to zoom").is_visible()
        session = phone.new_cdp_session(page)
        for key in ("map", "plane", "sse"):
            chart = page.locator(f"[data-chart={key}]")
            chart.evaluate("chart => chart.scrollIntoView({ block: 'center' })")
            start, box = page.evaluate("() => scrollY"), chart.bounding_box()
            for step, event_type in enumerate(["touchStart", *["touchMove"] * 8]):
                point = {"x": 220, "y": box["y"] + box["height"] / 3 + 15 * step}
                session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": [point]})
            session.send("Input.dispatchTouchEvent", {"type": "touchCancel", "touchPoints": []})
            page.wait_for_function("start => scrollY < start - 50", arg=start, timeout=10_000)
