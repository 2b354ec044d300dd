"""Which values of source rows a report shows and stores."""

import json

import pytest

from airflow_kmeans import Profile, save_report
from tests.registry.test_migrations import old  # noqa: F401

#: Substrings of an id, a key and a text. The text's word order occurs in no list of topic words.
ROW_VALUES = ["customer-7", "@example.org", "asked the bank about a loan"]


def create_customers(workspace):
    workspace.execute_statements(
        "CREATE TABLE data ENGINE = MergeTree ORDER BY id AS SELECT concat('customer-', toString(700 + number)) AS id, "
        "number % 2 * 100 + number / 100 AS x, concat(toString(number), '@example.org') AS email, "
        "concat(toString(number), if(number % 2, ' asked the bank about a loan', ' cats sleep all day')) AS note "
        "FROM numbers(60)"
    )


def find_row_values(text):
    return [value for value in ROW_VALUES if value in text]


@pytest.mark.parametrize("settings", [{}, {"show_rows": True}])
def test_a_report_shows_and_stores_rows_only_if_the_spec_asks(workspace, write_report_file, settings):
    create_customers(workspace)
    model = workspace.fit_model(["x"], k=2, id_column="id", profile=Profile(columns=["email", "note"], **settings))
    html = write_report_file(model).read_text()
    (stored,) = workspace.query_column("SELECT figures FROM kmeans_reports")
    expected = ROW_VALUES if settings else []
    assert (find_row_values(html), find_row_values(stored)) == (expected, expected)
    assert '<li dir="auto">loan</li>' in html


def test_rows_that_an_earlier_release_stored_are_not_shown(old, tmp_path):  # noqa: F811
    ((name, version, report_data),) = old.query_rows("SELECT name, version, figures FROM kmeans_reports LIMIT 1")
    assert all(json.loads(report_data)["typical"]["rows"])
    html = save_report(old.client, name, tmp_path / "old.html", version=version).read_text()
    assert 'data-chart="plane"' in html
    assert '<table class="typical">' not in html
