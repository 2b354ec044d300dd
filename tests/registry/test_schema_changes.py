"""Views and labels after the source's columns have changed."""

import pytest
from clickhouse_connect.driver.exceptions import DatabaseError

from airflow_kmeans import Registry

VIEW = "kmeans_current_rows_model"
COLUMNS = "id UInt8, x UInt8, small UInt8, kind Enum8('a' = 1), day Date, note String, tags Array(UInt8)"


@pytest.fixture
def fitted(workspace):
    rows = ", ".join(f"({id_}, {x}, 7, 'a', '2024-01-0{id_}', 'n', [1])" for id_, x in [(1, 0), (2, 1), (3, 10)])
    workspace.create_table(COLUMNS, rows, engine="MergeTree ORDER BY kind")
    return workspace.fit_model(["x"], k=2, id_column="id")


def test_the_rows_view_shows_what_the_source_holds(workspace, fitted):
    workspace.execute_statements(
        "ALTER TABLE data MODIFY COLUMN x UInt32, MODIFY COLUMN small Nullable(UInt32), DROP COLUMN note, "
        "MODIFY COLUMN kind Enum8('a' = 1, 'b' = 2), ADD COLUMN added UInt8 DEFAULT 5",
        "INSERT INTO data (id, x, small, kind) VALUES (4, 1000, 1000, 'b'), (5, 256, NULL, 'a')",
    )
    assert [
        (*row[:4], row[5], row[7]) for row in workspace.query_rows(f"SELECT * FROM {VIEW} WHERE id > 3 ORDER BY id")
    ] == [
        (4, 1000, 1000, "b", None, 1),
        (5, 256, None, "a", None, 1),
    ]
    Registry(workspace.client).publish("model", 1)
    columns = workspace.query_column(f"DESCRIBE {VIEW}")
    assert ("added" in columns, "note" in columns) == (True, False)


@pytest.mark.parametrize(
    ("change", "column"),
    [
        ("MODIFY COLUMN small Float64", "small"),
        ("MODIFY COLUMN day DateTime", "day"),
        ("MODIFY COLUMN tags Array(UInt32)", "tags"),
        ("DROP COLUMN tags", "tags"),
    ],
)
def test_a_column_that_the_view_cannot_follow_fails_alone_and_with_the_cause(workspace, fitted, change, column):
    workspace.execute_statements(f"ALTER TABLE data {change}")
    with pytest.raises(DatabaseError, match=f"column '{column}' has changed or is gone. Fit or publish"):
        workspace.query_rows(f"SELECT {column} FROM {VIEW}")
    assert workspace.query_rows(f"SELECT note, kmeans_cluster FROM {VIEW} ORDER BY id") == [
        ("n", 0),
        ("n", 0),
        ("n", 1),
    ]


@pytest.mark.parametrize(
    ("settings", "change", "cause"),
    [
        ({"features": ["x", "small"], "missing": "fill"}, "DROP COLUMN small", "small"),
        ({"features": ["x"], "where": "note != ''"}, "DROP COLUMN note", "note"),
        ({"features": ["x", "day"]}, "MODIFY COLUMN day DateTime", "'day' has changed"),
    ],
)
def test_the_view_gives_no_cluster_from_a_column_that_the_model_cannot_read(workspace, fitted, settings, change, cause):
    workspace.fit_model(k=2, **settings)
    workspace.execute_statements(f"ALTER TABLE data {change}")
    with pytest.raises(DatabaseError, match=cause):
        workspace.query_rows(f"SELECT kmeans_cluster FROM {VIEW}")
    assert workspace.fit_model(["x"], k=2).published
    assert workspace.query_column(f"SELECT count(kmeans_cluster) FROM {VIEW}") == [3]


def test_a_filter_on_the_rows_view_uses_the_sources_key(workspace):
    workspace.create_table(
        "shop UInt16, x Float64", "", engine="MergeTree ORDER BY shop SETTINGS index_granularity = 10"
    )
    workspace.execute_statements("INSERT INTO data SELECT intDiv(number, 10), number % 7 FROM numbers(1000)")
    workspace.fit_model(["x"], k=2)
    assert workspace.query_rows(f"EXPLAIN ESTIMATE SELECT kmeans_cluster FROM {VIEW} WHERE shop = 5")[0][3] <= 20


@pytest.mark.parametrize(("id_type", "new_id"), [("UInt64", 2**40), ("String", "a")])
def test_a_changed_id_blocks_nothing_and_old_versions_stay_whole(workspace, fitted, id_type, new_id):
    workspace.execute_statements(
        f"ALTER TABLE data MODIFY COLUMN id {id_type}", f"INSERT INTO data (id, x) VALUES ({new_id!r}, 11)"
    )
    old = [(type(new_id)(id_), cluster) for id_, cluster in [(1, 0), (2, 0), (3, 1)]]
    labels = "SELECT id, cluster FROM kmeans_current_labels_model ORDER BY id"
    assert workspace.fit_model(["x"], k=2, id_column="id").published
    assert workspace.query_rows(labels) == [*old, (new_id, 1)]
    Registry(workspace.client).roll_back("model")
    assert workspace.query_rows(labels) == old
