"""The page that lists a family's groups, in a real browser."""

from airflow_kmeans import KMeansSpec, fit_groups
from airflow_kmeans.registry.families import Family, GroupStatus
from airflow_kmeans.report.family import render_family_page

MARKUP = "</script><img src=x onerror=alert(1)>"


def read_column(page, number):
    return page.locator(f"tbody tr > :nth-child({number})").all_inner_texts()


def sort_by(page, title):
    page.get_by_role("button", name=title).click()
    return read_column(page, 1)


def test_the_groups_are_sorted_by_state_size_and_drift_and_lead_to_their_own_pages(workspace, open_report):
    rows = "SELECT '{}' AS region, toFloat64({}) AS x FROM numbers({})".format
    spec = workspace.build_spec(["x"], k=2, scaling="none", refresh={"min_improvement": 0})
    workspace.create_table("region String, x Float64", f"('{MARKUP}', 1)")
    for query in (rows("large", "number", 60), rows("moved", "number", 40), rows("gone", "number", 20)):
        workspace.execute_statements(f"INSERT INTO data {query}")
    fit_groups(workspace.client, spec, by="region")
    workspace.execute_statements("DELETE FROM data WHERE region IN ('gone', 'moved')")
    workspace.execute_statements(f"INSERT INTO data {rows('moved', 'number + 4', 40)}")
    drift = fit_groups(workspace.client, spec, by="region")["moved"].drift.moved_share
    assert drift > 0

    page = open_report("model")

    tiny, large, moved, gone = (f"region={value}" for value in (MARKUP, "large", "moved", "gone"))
    assert read_column(page, 1) == [tiny, large, moved, gone]
    assert read_column(page, 2) == ["too small", "published", "published", "retired"]
    assert "K=2 needs" in read_column(page, 7)[0]
    assert sort_by(page, "State") == [gone, large, moved, tiny]
    assert sort_by(page, "Rows")[:2] == [large, moved]
    assert sort_by(page, "Rows")[-2:] == [moved, large]
    assert (sort_by(page, "Drift")[0], read_column(page, 5)[0]) == (moved, f"{drift:.1%}")
    for label in (tiny, moved):
        page.get_by_role("link", name=label).click()
        assert page.locator("h1").inner_text() == f"model:{label}"
        page.go_back()


def test_a_long_list_is_paged_and_searched_as_a_whole(page):
    columns = {"by": ("store",), "types": ("UInt32",)}
    family = Family(name="sales", spec=KMeansSpec(name="sales", source="t", features=["x"]), run_group="", **columns)
    statuses = [
        GroupStatus(family="sales", name="", hex_values=(str(store).encode().hex(),), row_count=store, **columns)
        for store in range(20_000)
    ]
    page.set_content(render_family_page(family, statuses, lambda status: None))

    assert (page.locator("#range").inner_text(), read_column(page, 3)[0]) == ("1 to 200 of 20,000", "19,999")
    assert sort_by(page, "Group") == [f"store={store}" for store in range(200)]
    page.get_by_role("button", name="Next").click()
    assert read_column(page, 1)[0] == "store=200"
    page.get_by_label("Search the groups").fill("=12345")
    assert read_column(page, 1) == ["store=12345"]
    assert page.get_by_role("button", name="Next").is_disabled()
    assert not page.errors
