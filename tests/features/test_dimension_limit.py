"""An array that exceeds the dimension limit fails before the rows are materialised."""

import pytest

from airflow_kmeans import Feature, KMeansError, Query

EXPRESSION = "arrayMap(i -> toFloat64(i + id), range(5000))"


@pytest.mark.parametrize(("is_query", "max_megabytes"), [(False, 100), (True, 2000)], ids=["table", "query"])
def test_5000_dimensions_on_a_million_rows_fail_within_a_memory_limit(workspace, is_query, max_megabytes):
    workspace.execute_statements(
        "CREATE TABLE data ENGINE = MergeTree ORDER BY id AS SELECT number AS id FROM numbers(1000000)"
    )
    settings = {"execution": {"max_memory_usage": max_megabytes * 10**6, "max_threads": 2}}
    if is_query:
        settings["source"] = Query(sql=f"SELECT {EXPRESSION} AS vector FROM {workspace.database}.data")
    with pytest.raises(KMeansError, match=r"dimensions.* the limit is 4,096"):
        workspace.fit_model(["vector" if is_query else Feature(expression=EXPRESSION)], k=2, **settings)
