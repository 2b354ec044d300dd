import html
import re
from datetime import UTC, datetime

import numpy as np
import pytest

from airflow_kmeans import Query, Window, fit, save_report


def read_statement(path):
    return html.unescape(re.search(r'<pre tabindex="0">(.*?)</pre>', path.read_text(), re.DOTALL)[1])


@pytest.mark.parametrize("source", ["data", Query(sql="SELECT * FROM data WHERE id != 7 -- all but one")])
def test_the_statement_gives_the_sizes_under_a_filter_a_window_and_weights(workspace, write_report_file, source):
    workspace.create_table(
        "id UInt32, day Date, w Nullable(UInt8), vector Array(Nullable(Float32))",
        "",
        engine="ReplacingMergeTree ORDER BY id",
    )
    rows = "number, toDate('2024-01-01') + number % 9, number % 3, [number % 7, nullIf(number % 11, 0)]"
    workspace.execute_statements("SYSTEM STOP MERGES data", *[f"INSERT INTO data SELECT {rows} FROM numbers(300)"] * 2)
    window = Window(column="day", lookback="5 days")
    spec = workspace.build_spec(["vector"], source=source, k=3, where="id < 100 OR id > 150", weight="w", window=window)
    model = fit(workspace.client, spec, until=datetime(2024, 1, 8, 12, tzinfo=UTC))

    path = write_report_file(model)
    assert workspace.query_rows(read_statement(path)) == list(zip(model.cluster_ids, model.sizes, strict=True))
    assert "must not be pruned" not in path.read_text()


def test_the_statement_of_a_large_model_runs_without_the_embedded_store(workspace, open_report):
    points = np.random.default_rng(0).standard_normal((40, 700))
    model = workspace.fit_model(workspace.create_points_table(points, packed=True), k=3)
    statement = open_report(model).locator("#sql pre").inner_text()
    workspace.execute_statements("DROP TABLE kmeans_clusters")
    assert workspace.query_rows(statement) == list(zip(model.cluster_ids, model.sizes, strict=True))


def test_a_statement_that_needs_the_embedded_store_says_so(workspace, open_report):
    points = np.random.default_rng(0).standard_normal((51, 2000))
    page = open_report(workspace.fit_model(workspace.create_points_table(points, packed=True), init=points))
    assert "runs only in the embedded ClickHouse that stores this model" in page.locator("#sql p").inner_text()


def test_a_statement_that_reads_a_server_says_so(sharded, tmp_path):
    points = np.random.default_rng(0).standard_normal((40, 700))
    model = sharded.fit_model(sharded.create_points_table(points, packed=True), k=3)
    path = save_report(sharded.client, model, tmp_path / "report.html")
    assert sharded.query_rows(read_statement(path)) == list(zip(model.cluster_ids, model.sizes, strict=True))
    assert f"reads the centroids from the database <code>{sharded.database}</code>" in path.read_text()
