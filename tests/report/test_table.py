import numpy as np
import pytest

from airflow_kmeans import Feature, Profile, Registry

WORDS = "apple banana cherry damson elder fig grape hazel ilama jujube"


def list_visible_ids(page):
    titles = page.locator(".list tbody tr:not([hidden]) td:first-child").all_text_contents()
    return [int(title.removeprefix("Cluster ").split()[0]) for title in titles]


def search(page, text):
    page.fill(".list input", text)
    return list_visible_ids(page)


def test_the_search_finds_everything_on_a_card_and_an_exact_id_comes_first(workspace, open_report):
    """Cluster 20 has a quarter of digit 2, too few for its description. Clusters 42 and 43 are too small for a card."""
    digit = "multiIf(x IN (20, 43) AND copy % 4 = 0, 2, x = 5, 25, x = 2, 2, 1)"
    text = f"if(x IN (11, 42), '{WORDS} ' || toString(copy), 'one two three four ' || toString(copy))"
    workspace.execute_statements(
        "CREATE TABLE data ENGINE = MergeTree ORDER BY tuple() AS SELECT number % 44 AS x, intDiv(number, 44) AS copy, "
        f"toString({digit}) AS digit, {text} AS body FROM numbers(44 * 12) WHERE x < 40 OR copy < 8"
    )
    model = workspace.fit_model(["x"], init=np.arange(44)[:, None], profile=Profile(columns=["digit", "body"]))
    Registry(workspace.client).name_clusters("model", {3: "Top 7 shops", 30: "Top"})
    page = open_report("model")

    assert sorted(search(page, "digit = 2")) == sorted(search(page, "DIGIT=2")) == [2, 20, 43]
    assert sorted(search(page, model.topics[11].words[-1])) == [11, 42]
    assert search(page, "7")[0] == search(page, "cluster 7")[0] == 7
    assert 3 in search(page, "7")
    assert 37 not in search(page, "cluster 3")
    assert search(page, "top")[:2] == [30, 3]
    assert search(page, "(") != search(page, "[") == []
    assert len(search(page, "")) == 44


@pytest.mark.parametrize(("column", "cycle"), [("toDateTime(3600 * number, 'UTC')", "day"), ("number", 24)])
def test_a_cycle_is_sorted_by_time_and_a_missing_value_comes_last(workspace, open_report, column, cycle):
    workspace.execute_statements(
        f"CREATE TABLE data ENGINE = MergeTree ORDER BY tuple() AS SELECT {column} AS at, number AS id, "
        "if(number % 5, number, NULL) AS price FROM numbers(1, 23)"
    )
    model = workspace.fit_model([Feature(column="at", cycle=cycle)], k=23, profile=Profile(columns=["price"]))
    ids_by_time = workspace.predict_clusters(model)
    page = open_report(model)
    page.get_by_role("button", name="at", exact=True).click()
    assert list_visible_ids(page) == ids_by_time

    priced_ids = [cluster_id for hour, cluster_id in enumerate(ids_by_time, 1) if hour % 5]
    for expected in (priced_ids, priced_ids[::-1]):
        page.get_by_role("button", name="price").click()
        assert list_visible_ids(page)[: len(expected)] == expected
