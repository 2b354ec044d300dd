"""`predict` with a family's name, compared with each group's own model."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_kmeans import Feature, GeoPoint, KMeansError, Registry, fit_groups, predict
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.predictions import group_labelling
from airflow_kmeans.predictions.literals import merge_queries, split_literals

ROWS = """
SELECT number AS id, toUInt8(number % {group_count}) AS store,
    store + intDiv(number, 7) % 3 * 5 + sin(number) AS x, if(number % 41 = 0, NULL, 20 * cos(number * number)) AS y,
    ['a', 'b', 'c'][1 + cityHash64(number) % (2 + store % 2)] AS kind, [x, sin(number * 3)] AS vector,
    toDateTime(number * 3700, 'UTC') AS time
FROM numbers({row_count})
"""


def create_rows(workspace, group_count, row_count):
    query = ROWS.format(group_count=group_count, row_count=row_count)
    workspace.execute_statements(f"CREATE TABLE data ENGINE = MergeTree ORDER BY id AS {query}")


def assert_equals_own_predictions(workspace, table, models):
    """Compare every result column of `table` with the SQL of each of `models` on its group's rows."""
    for model in models:
        definitions, results = model.labeller.build_prediction_sql(standalone=True)
        query = sql.build_select({"id": "id"} | results, "data", definitions=definitions, where=model.spec.where)
        expected = pd.DataFrame(workspace.client.query(query).result_rows, columns=["id", *results])
        query = f"SELECT {', '.join(expected)} FROM {table} WHERE {model.spec.where}"
        actual = pd.DataFrame(workspace.client.query(query).result_rows, columns=expected.columns)
        assert expected["kmeans_cluster"].notna().any()
        actual, expected = (frame.sort_values("id", ignore_index=True) for frame in (actual, expected))
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("features", "settings"),
    [
        (["x", "y", "kind"], {"k": range(2, 5)}),
        (["vector"], {"distance": "cosine"}),
        (
            [Feature(expression="x * 1.5", log=True), Feature(column="time", cycle="day"), "y"],
            {"distance": "manhattan", "missing": "fill", "outliers": "clip"},
        ),
        ([GeoPoint(longitude="x", latitude="y")], {}),
        (["x", "y"], {"size_min": 25}),
        (["x", "y", "kind"], {"algorithm": "gaussian"}),
        (["x", "kind"], {"algorithm": "prototypes"}),
        (["x", "y"], {"algorithm": "ward"}),
    ],
    ids=["search", "cosine", "preparation", "geo", "sizes", "gaussian", "prototypes", "ward"],
)
def test_each_row_gets_the_prediction_of_its_groups_own_model(workspace, features, settings):
    create_rows(workspace, 4, 360)
    spec = workspace.build_spec(features, **{"k": 3} | settings)
    names = [model.name for model in fit_groups(workspace.client, spec, by="store").values()]
    registry = Registry(workspace.client)
    registry.name_clusters(names[1], {1: "it's [1.5]"})

    result = predict(workspace.client, "model", columns=["id"])

    assert (result.rows, result.version, result.rows_without_model) == (360, None, {})
    assert_equals_own_predictions(workspace, result.table, map(registry.load, names))
    assert not workspace.list_scratch_tables()


def test_rows_of_groups_without_a_model_have_no_cluster_and_the_groups_state(workspace):
    workspace.create_table(
        "id UInt8, region Nullable(String), year UInt16, x Nullable(Float64)",
        "(1, 'n', 1, 0), (2, 'n', 1, 9), (3, NULL, 1, 5), (4, NULL, 1, 7), (5, 'n', 2, 3), (6, 'empty', 1, NULL), "
        "(7, 'gone', 1, 1), (8, 'gone', 1, 2)",
    )
    spec = workspace.build_spec(["x"], k=2, id_column="id")
    fit_groups(workspace.client, spec, by=["region", "year"])
    workspace.execute_statements("CREATE TABLE fresh ORDER BY id AS SELECT * FROM data")
    workspace.execute_statements("INSERT INTO fresh VALUES (9, 'n', 3, 1), (10, 'n', 1, NULL)")
    workspace.execute_statements("DELETE FROM data WHERE region = 'gone'")
    fit_groups(workspace.client, spec, by=["region", "year"])

    for _ in range(2):  # the second call replaces the rows of the first
        result = predict(workspace.client, "model", "fresh")

    assert result.rows_without_model == {"too_small": 1, "retired": 2, "unknown": 1}
    assert (result.rows, result.skipped_rows) == (10, 5)
    columns = "region, year, kmeans_cluster, kmeans_version > 0, kmeans_group_state"
    assert workspace.client.query(f"SELECT {columns} FROM {result.table} ORDER BY id").result_rows == [
        ("n", 1, 0, 1, "published"),
        ("n", 1, 1, 1, "published"),
        (None, 1, 0, 1, "published"),
        (None, 1, 1, 1, "published"),
        ("n", 2, 0, 1, "too_small"),
        ("empty", 1, None, 0, "too_small"),
        ("gone", 1, None, 0, "retired"),
        ("gone", 1, None, 0, "retired"),
        ("n", 3, None, 0, "unknown"),
        ("n", 1, None, 1, "published"),
    ]
    workspace.execute_statements("CREATE VIEW partial AS SELECT id, region, x FROM fresh")
    with pytest.raises(KMeansError, match="has no column 'year'"):
        predict(workspace.client, "model", "partial")


def test_a_group_that_was_rolled_back_to_other_features_is_labelled_by_that_version(workspace):
    create_rows(workspace, 2, 120)
    for features in (["y"], ["x", "kind"]):
        fit_groups(workspace.client, workspace.build_spec(features, k=2), by="store")
    registry = Registry(workspace.client)
    registry.roll_back("model:store=0")
    models = [registry.load(f"model:store={store}") for store in range(2)]
    assert [model.version for model in models] == [1, 2]
    assert_equals_own_predictions(workspace, predict(workspace.client, "model", columns=["id"]).table, models)


def test_the_statement_count_does_not_grow_with_the_groups_and_batch_limits_change_no_result(workspace, monkeypatch):
    create_rows(workspace, 60, 1800)
    models = fit_groups(workspace.client, workspace.build_spec(["x"], k=2, scaling="standard"), by="store")
    inserts = []
    insert_select = Connection.insert_select

    def record_insert(db, table, query, *arguments, **options):
        inserts.append(query)
        insert_select(db, table, query, *arguments, **options)

    monkeypatch.setattr(Connection, "insert_select", record_insert)
    predict(workspace.client, "model", columns=["id"], into="whole")
    assert len(inserts) <= 5
    assert sum(f"FROM `{workspace.database}`.`data`" in query for query in inserts) == 1

    inserts.clear()
    monkeypatch.setattr(group_labelling, "_MAX_BATCH_CHARACTERS", 3000)
    predict(workspace.client, "model", columns=["id"], into="split")
    assert len(inserts) > 5
    whole, split = (workspace.client.query(f"SELECT * FROM {table} ORDER BY id") for table in ("whole", "split"))
    assert whole.result_rows == split.result_rows
    assert_equals_own_predictions(workspace, "split", [models["0"], models["59"]])


@pytest.mark.parametrize("has_shard_connections", [True, False])
def test_a_distributed_source_is_labelled_by_group(sharded, has_shard_connections):
    stores = np.arange(90) % 3 + 1
    features = sharded.create_sharded_points((100 * stores + np.arange(90) % 2 * 9.0)[:, None], weights=stores)
    shards = sharded.clients if has_shard_connections else ()
    fit_groups(sharded.client, sharded.build_spec(features, k=2), by="w", shards=shards)
    result = predict(sharded.client, "model", columns=["id"], shards=shards)
    query = f"SELECT kmeans_cluster FROM {result.table} ORDER BY id"
    assert sharded.query_column(query) == (np.arange(90) % 2).tolist()


@given(
    st.lists(st.tuples(st.floats(), st.lists(st.floats(), min_size=1, max_size=3)), min_size=1, max_size=4), st.text()
)
def test_substituting_the_columns_of_a_merged_query_restores_each_query(constants, text):
    queries = [
        f"f({sql.quote_string(text + '[1.5]')}, `2.5`, t.1, a[1], 3, {scalar!r}, {sql.format_array(vector)}[2])"
        for scalar, vector in constants
    ]
    split_queries = list(map(split_literals, queries))
    assert {(query.fragments, len(query.literals)) for query in split_queries} == {(split_queries[0].fragments, 2)}
    merged, columns = merge_queries(split_queries)
    for index, query in enumerate(queries):
        restored = merged
        for column, values in columns.items():
            restored = restored.replace(column, values[index])
        assert restored == query
