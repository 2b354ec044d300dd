import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from airflow_kmeans import KMeansError
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.deployments import Layout
from airflow_kmeans.clickhouse.results import ResultTable
from airflow_kmeans.clickhouse.tables import Tables

BY_DAY = Layout(order_by="id", partition_by="`day`")


def write_rows(tables, columns, query, day=None, layout=BY_DAY, **options):
    table = ResultTable(tables, "result", {"day": "UInt8", **columns}, layout, "result_local", **options)
    table.ensure_columns()
    with table.stage_rows(query) as staging:
        row_count = staging.query_totals({"rows": "count()"})["rows"]
        if day:
            staging.replace_partition(day)
        else:
            staging.replace()
    return row_count


@pytest.fixture
def tables(workspace):
    return Tables(Connection(workspace.client))


def query_stored_rows(workspace, columns="day, id"):
    return workspace.query_rows(f"SELECT {columns} FROM result ORDER BY day")


def test_a_staging_table_replaces_one_partition_or_all(workspace, tables):
    write_rows(tables, {"id": "UInt8"}, "SELECT arrayJoin([1, 2, 3]), 0")
    assert write_rows(tables, {"id": "UInt8"}, "SELECT 2, 7", day=2) == 1
    write_rows(tables, {"id": "UInt8"}, "SELECT 3, 7 WHERE 0", day=3)
    assert query_stored_rows(workspace) == [(1, 0), (2, 7)]
    write_rows(tables, {"id": "UInt8"}, "SELECT arrayJoin([2, 4]), 8")
    assert query_stored_rows(workspace) == [(2, 8), (4, 8)]
    assert workspace.query_column("SHOW TABLES") == ["result"]


@pytest.mark.parametrize("fixture", ["workspace", "sharded"])
@pytest.mark.parametrize("sorting_key", ["id", "(id)", "(day, id)"])
def test_a_stored_table_takes_staged_rows_whatever_its_sorting_key(request, fixture, sorting_key):
    workspace = request.getfixturevalue(fixture)
    tables = Tables(Connection(workspace.client))
    engine = f"MergeTree PARTITION BY day ORDER BY {sorting_key} COMMENT 'airflow-kmeans format 1'"
    workspace.create_table("day UInt8, id UInt8", "(1, 1)", "result", engine)
    write_rows(tables, {"id": "UInt8"}, "SELECT 2, 2", day=2)
    assert query_stored_rows(workspace) == [(1, 1), (2, 2)]


def test_a_staging_table_removes_those_of_its_earlier_tries_and_those_a_day_old(workspace, tables, monkeypatch):
    def abandon_staging_table(owner):
        table = ResultTable(
            Tables(Connection(workspace.client, owner=owner)), "result", {"day": "UInt8", "id": "UInt8"}
        )
        open_contexts.append(table.stage_rows("SELECT 1, 1"))
        return open_contexts[-1].__enter__().name

    write_rows(tables, {"id": "UInt8"}, "SELECT 1, 1")
    open_contexts, now = [], time.time()
    _, other, retry = map(abandon_staging_table, ["task", "other", "task"])
    assert set(workspace.query_column("SHOW TABLES")) == {"result", other, retry}
    monkeypatch.setattr(time, "time", lambda: now + 25 * 3600)
    write_rows(tables, {"id": "UInt8"}, "SELECT 1, 1")
    assert workspace.query_column("SHOW TABLES") == ["result"]


@pytest.mark.parametrize(
    ("old_type", "old", "new_type", "new", "expected"),
    [
        ("UInt8", "200", "UInt32", "1000", [200, 1000]),
        ("UInt32", "1000", "Nullable(Int8)", "NULL", [1000, None]),
        ("Enum8('a)' = 1)", "'a)'", "Enum8('b' = 1, 'a)' = 2)", "'b'", ["a)", "b"]),
        ("UInt64", "7", "String", "'x7'", ["7", "x7"]),
    ],
)
def test_a_key_is_widened_and_old_rows_keep_their_values(workspace, tables, old_type, old, new_type, new, expected):
    write_rows(tables, {"id": old_type}, f"SELECT 1, {old}")
    write_rows(tables, {"id": new_type}, f"SELECT 2, {new}", day=2)
    assert workspace.query_column("SELECT id FROM result ORDER BY day") == expected


def test_rows_have_null_in_a_column_that_they_were_written_without(workspace, tables):
    write_rows(tables, {"id": "UInt8", "dropped": "UInt8"}, "SELECT 1, 1, 5")
    write_rows(tables, {"added": "LowCardinality(String)", "id": "UInt8"}, "SELECT 2, 'new', 2", day=2)
    assert query_stored_rows(workspace, "id, dropped, added") == [(1, 5, None), (2, None, "new")]


def test_a_widening_that_died_after_its_drop_is_finished_by_the_next_write(workspace, tables, monkeypatch):
    write_rows(tables, {"id": "UInt8"}, "SELECT 1, 1")
    with monkeypatch.context() as patch:
        patch.setattr(tables, "rename_over", lambda _, old: tables.drop(old) or 1 / 0)
        with pytest.raises(ZeroDivisionError):
            write_rows(tables, {"id": "UInt16"}, "SELECT 2, 300", day=2)
    write_rows(tables, {"id": "UInt16"}, "SELECT 3, 400", day=3)
    assert query_stored_rows(workspace) == [(1, 1), (3, 400)]


def test_a_table_with_other_partitions_is_refused(workspace, tables):
    write_rows(tables, {"id": "UInt8"}, "SELECT 1, 1")
    with pytest.raises(KMeansError, match="partitioned by day, and these rows by nothing"):
        write_rows(tables, {"id": "UInt8"}, "SELECT 2, 2", layout=Layout())
    assert query_stored_rows(workspace) == [(1, 1)]


def test_rows_stay_on_their_shards_and_are_widened_there(sharded):
    tables = Tables(Connection(sharded.client, shards=sharded.clients))
    write_rows(tables, {"id": "UInt8"}, "SELECT 1, 1", cluster="sharded")
    assert write_rows(tables, {"id": "UInt16"}, "SELECT 2, 300", day=2, cluster="sharded") == 3
    assert query_stored_rows(sharded) == [(1, 1)] * 3 + [(2, 300)] * 3
    with pytest.raises(KMeansError, match="kept on the shards"):
        write_rows(Tables(Connection(sharded.client)), {"id": "UInt8"}, "SELECT 1, 1", cluster="sharded")
    tables.replace_view("reader_view", f"SELECT * FROM {tables.qualify_name('result')}", "definer")
    assert sharded.query_column("SELECT count() FROM reader_view") == [6]
    ResultTable(tables, "result", local="result_local").drop()
    assert [node.query_column("SHOW TABLES") for node in sharded.nodes] == [["reader_view"], [], []]


def test_a_shards_table_is_widened_only_under_the_lease_that_writers_hold(cluster, sharded):
    def open_tables():
        return Tables(Connection(cluster.create_client(), shards=sharded.clients), sharded.database)

    write_rows(open_tables(), {"id": "UInt8"}, "SELECT 1, 1", cluster="sharded")
    wider = ResultTable(open_tables(), "result", {"day": "UInt8", "id": "UInt16"}, BY_DAY, "result_local", "sharded")
    with ThreadPoolExecutor() as pool, ResultTable(open_tables(), "result").acquire_lease():
        widening = pool.submit(wider.ensure_columns)
        assert wait([widening], timeout=1).not_done
        assert sharded.nodes[0].query_column("SELECT toTypeName(id) FROM result_local") == ["UInt8"]
    widening.result()
    assert sharded.query_column("SELECT toTypeName(id) FROM result") == ["UInt16"] * 3


def test_views_can_have_their_definers_rights(workspace, tables):
    for table in ("source", "target"):
        tables.create(table, {"id": "UInt8"})
    tables.create_materialized_view("feed", "target", f"SELECT id FROM {tables.qualify_name('source')}")
    tables.replace_view("reader_view", f"SELECT id FROM {tables.qualify_name('target')}", "definer")
    workspace.execute_statements("INSERT INTO source VALUES (4)")
    assert workspace.query_column("SELECT id FROM reader_view") == [4]


def test_a_partition_is_dropped_while_the_table_has_the_name_of_its_widened_copy(workspace, tables):
    write_rows(tables, {"id": "UInt8"}, "SELECT 1, 1")
    write_rows(tables, {"id": "UInt8"}, "SELECT 2, 2", day=2)
    tables.rename("result", f"kmeans_widened_{sql.compute_digest('result')}")
    ResultTable(tables, "result").drop_partition(1)
    write_rows(tables, {"id": "UInt8"}, "SELECT 3, 3", day=3)
    assert query_stored_rows(workspace) == [(2, 2), (3, 3)]
