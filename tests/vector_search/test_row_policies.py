"""Search on a real node, by readers with the documented grants."""

import pytest
from clickhouse_connect.driver.exceptions import DatabaseError

from airflow_kmeans import KMeansSpec, build_index, fit, search
from airflow_kmeans.clickhouse.tables import Tables
from tests.support.nodes import PASSWORD

READER_GRANTS = {
    "tenant": ["models.kmeans_index_items", "shop.items"],
    "index_reader": ["models.kmeans_index_items", "models.kmeans_search_items", "models.kmeans_vectors_*"],
}
ROW_POLICY = "<databases><shop><items><filter>id % 2 = 1</filter></items></shop></databases>"


def format_user_xml(name, tables):
    grants = "".join(f"<query>GRANT SELECT ON {table}</query>" for table in tables)
    return (
        f"<{name}><password>{PASSWORD}</password><networks><ip>127.0.0.1</ip></networks><profile>readonly</profile>"
        f"<grants>{grants}</grants>{ROW_POLICY if name == 'tenant' else ''}</{name}>"
    )


@pytest.fixture(scope="module")
def nodes(start_nodes):
    nodes = start_nodes(count=1)
    users = "".join(format_user_xml(name, tables) for name, tables in READER_GRANTS.items())
    nodes.add_config_file("users.d/readers.xml", f"<clickhouse><users>{users}</users></clickhouse>")
    with nodes:
        client = nodes.create_client()
        client.command("CREATE DATABASE shop")
        client.command(
            "CREATE TABLE shop.items ORDER BY id AS SELECT number AS id, [toFloat32(id), 1] AS vector FROM numbers(50)"
        )
        options = {"features": "vector", "id_column": "id", "k": 2, "where": "id != 11", "database": "models"}
        build_index(client, fit(client, KMeansSpec(name="items", source="shop.items", **options)))
        yield nodes


def test_a_reader_under_a_row_policy_finds_only_visible_rows(nodes):
    client = nodes.create_client(0, "tenant")
    hits = search(client, "items", [10.5, 1], 3, database="models")
    assert hits == [(9, pytest.approx(1.5)), (13, pytest.approx(2.5)), (7, pytest.approx(3.5))]
    assert [hit.id for hit in search(client, "items", [10, 1], 2, where="id > 9", database="models")] == [13, 15]
    hidden_tables = set(nodes.create_client().query("SHOW TABLES FROM models").result_columns[0]) - {
        "kmeans_index_items"
    }
    assert any(table.startswith("kmeans_vectors_") for table in hidden_tables)
    for table in hidden_tables:
        arguments = "(vector = [10, 1], top = 3)" if table == "kmeans_search_items" else ""
        with pytest.raises(DatabaseError, match="ACCESS_DENIED"):
            client.query(f"SELECT * FROM models.{table}{arguments}")


def test_a_reader_of_the_index_needs_no_grant_on_the_source(nodes):
    client = nodes.create_client(0, "index_reader")
    expected = [(10, 0), (9, 1)]
    assert search(client, "items", [10, 1], 2, database="models") == expected
    assert client.query("SELECT * FROM models.kmeans_search_items(vector = [10, 1], top = 2)").result_rows == expected


def test_a_reader_sees_the_committed_build_after_an_interrupted_switch(nodes, monkeypatch):
    replace_view = Tables.replace_view

    def interrupt_after_search_view(tables, view, query):
        replace_view(tables, view, query)
        if view == "kmeans_search_items":
            raise KeyboardInterrupt

    nodes.create_client().command("INSERT INTO shop.items SETTINGS async_insert = 0 VALUES (100, [100, 1])")
    monkeypatch.setattr(Tables, "replace_view", interrupt_after_search_view)
    with pytest.raises(KeyboardInterrupt):
        build_index(nodes.create_client(), "items", database="models")
    assert search(nodes.create_client(0, "index_reader"), "items", [100, 1], 1, database="models") == [(100, 0)]


def test_the_search_view_takes_its_vector_from_a_subquery(nodes):
    vector = "(SELECT toString(vector) FROM shop.items WHERE id = 10)"
    query = f"SELECT * FROM models.kmeans_search_items(vector = {vector}, top = 2)"
    assert nodes.create_client().query(query).result_rows == [(10, 0), (9, 1)]
