from datetime import UTC, datetime

import numpy as np
import pytest

from airflow_kmeans import Feature, KMeansError, KMeansSpec, Query, StartRows, Window, fit, predict
from airflow_kmeans.errors import UnavailableError
from tests.support.nodes import PASSWORD
from tests.support.points import query_stored_labels
from tests.support.tables import assert_same_model, generate_blobs


@pytest.mark.parametrize(
    ("id_type", "ids", "message"),
    [
        ("UInt8", (1, 2, 2), "'key' is '2' in 2 rows"),
        ("Nullable(String)", ("'a'", "NULL", "'b'"), "'key' is NULL in 1 row of"),
        ("Tuple(UInt8, String)", ("(1, 'a')", "(1, 'b')", "(1, 'a')"), r"'key' is \"\(1,'a'\)\" in 2 rows"),
    ],
)
def test_an_id_that_is_repeated_or_null_is_named(workspace, id_type, ids, message):
    workspace.create_table(f"key {id_type}, x Float64", ", ".join(f"({key}, {x})" for x, key in enumerate(ids)))
    with pytest.raises(KMeansError, match=message):
        workspace.fit_model(["x"], k=1, id_column="key")
    assert not workspace.list_scratch_tables()


def test_ids_are_checked_within_the_memory_limit(workspace):
    workspace.execute_statements(
        "CREATE VIEW data AS SELECT hex(sipHash128(number % 2999999)) AS id, 1 AS x FROM numbers(3000000)"
    )
    with pytest.raises(KMeansError, match="in 2 rows"):
        workspace.fit_model(["x"], k=1, id_column="id", execution={"read": "in_place", "max_memory_usage": 150 * 2**20})


def test_an_id_may_repeat_outside_the_filter_and_in_superseded_rows(workspace):
    workspace.create_table(
        "id UInt8, day UInt8, x Float64", "(1, 1, 0), (2, 1, 5)", engine="ReplacingMergeTree ORDER BY (id, day)"
    )
    workspace.execute_statements(
        "SYSTEM STOP MERGES data", "INSERT INTO data SETTINGS async_insert = 0 VALUES (1, 1, 1), (1, 2, 9)"
    )
    assert workspace.fit_model(["x"], k=2, id_column="id", where="day = 1").sizes == [1, 1]


@pytest.mark.parametrize(
    ("settings", "template"),
    [
        ({"where": "toString(x) != '{{ ds }}'"}, "{{ ds }}"),
        ({"where": "{% if full %} 1 {% endif %}"}, "{% if full %}"),
        ({"source": Query(sql="SELECT x FROM data WHERE '{{params.day}}' != ''")}, "{{params.day}}"),
        ({"features": [Feature(expression="x + length('{{ ds }}')")]}, "{{ ds }}"),
        ({"init": StartRows(where="toString(x) != '{{ ds }}'")}, "{{ ds }}"),
    ],
)
def test_a_template_that_was_not_rendered_is_named(workspace, settings, template):
    workspace.create_table("x Float64", "(1), (2)")
    with pytest.raises(KMeansError, match=f"The template '{template}' has not been rendered"):
        workspace.fit_model(**{"features": ["x"], "k": 2} | settings)


def test_braces_that_are_no_template_stay_text(workspace):
    workspace.create_table("x Float64, note String", "(1, '{{1,2},{3}}'), (2, '{a}'), (3, '{{b}}'), (4, '')")
    where = r"note = '{{1,2},{3}}' OR note LIKE '{%a%}' OR note = '\x7B{b}}'"
    assert workspace.fit_model(["x"], k=1, where=where).rows == 3


def test_a_parameterised_view_needs_its_arguments(workspace):
    workspace.execute_statements("CREATE VIEW data AS SELECT number AS x FROM numbers({rows:UInt8})")
    with pytest.raises(KMeansError, match="parameterised view, so it needs its arguments") as error:
        workspace.fit_model(["x"], k=2)
    assert not isinstance(error.value, UnavailableError)
    assert workspace.fit_model(["x"], k=2, source=Query(sql="SELECT * FROM data(rows = 7)")).rows == 7


def test_a_query_gives_the_model_the_labels_the_view_and_the_predictions_of_its_result(workspace):
    workspace.create_points_table(generate_blobs(900, [[0], [20], [50]])[0], "lines")
    columns = "id % 200 AS id, max(x0) AS largest, sum(x0) AS total, toDate('2024-01-01') + id % 4 AS day"
    query = f"SELECT {columns} FROM lines GROUP BY ALL"
    workspace.execute_statements(f"CREATE TABLE data ENGINE = MergeTree ORDER BY id AS {query}")
    spec = workspace.build_spec(
        ["largest", "total"], k=3, id_column="id", where="id > 9", window=Window(column="day", lookback="3 days")
    )
    until = datetime(2024, 1, 4, tzinfo=UTC)
    table = fit(workspace.client, spec.replace(name="table"), until=until)
    model = fit(workspace.client, spec.replace(source=Query(sql=f"{query} -- by customer")), until=until)

    assert_same_model(model, table)
    assert query_stored_labels(workspace, model) == query_stored_labels(workspace, table)
    expected = workspace.predict_clusters(table)[10:]
    assert workspace.query_column("SELECT kmeans_cluster FROM kmeans_current_rows_model ORDER BY id") == expected
    predict(workspace.client, model, into="scored")
    assert workspace.query_column("SELECT kmeans_cluster FROM scored ORDER BY id") == expected


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELECT 1 AS x WHERE 0", "The query has no rows"),
        ("SELECT 1 AS y", "The query has no column 'x'"),
        ("DROP TABLE data", "cannot run the query"),
    ],
)
def test_a_query_that_cannot_be_clustered_says_why(workspace, query, message):
    with pytest.raises(KMeansError, match=message):
        workspace.fit_model(["x"], k=1, source=Query(sql=query))
    assert not workspace.list_scratch_tables()


def test_a_run_evaluates_its_query_once(sharded):
    sharded.create_sharded_points(np.arange(60.0))
    query = Query(sql=f"SELECT id, [x0, randCanonical()] AS v FROM {sharded.database}.data")
    model = sharded.fit_model(["v"], source=query, id_column="id", init=StartRows(where="id < 2"), connected=True)
    assert (model.rows, model.rows_changed) == (60, False)
    reads = sharded.read_query_log(
        "query_kind", "is_initial_query AND query LIKE '%randCanonical%' AND read_rows >= 20"
    )
    assert reads == [[("Insert",)], [], []]


@pytest.mark.parametrize("connected", [True, False])
def test_an_id_that_two_shards_share_is_found(sharded, connected):
    features = sharded.create_sharded_points(np.arange(30.0))
    sharded.nodes[2].execute_statements("INSERT INTO data_local SETTINGS async_insert = 0 VALUES (3, 1, 99)")
    with pytest.raises(KMeansError, match="'id' is '3' in 2 rows"):
        sharded.fit_model(features, k=2, id_column="id", connected=connected)


def test_a_user_with_column_grants_can_fit(start_nodes):
    grants = ["SELECT(id, x) ON events.trips", "ALL ON models.*", "SELECT ON system.processes", "TABLE ENGINE ON *"]
    queries = "".join(f"<query>GRANT {grant}</query>" for grant in grants)
    user = f"<password>{PASSWORD}</password><networks><ip>127.0.0.1</ip></networks><grants>{queries}</grants>"
    nodes = start_nodes(count=1)
    nodes.add_config_file("users.d/more.xml", f"<clickhouse><users><narrow>{user}</narrow></users></clickhouse>")
    with nodes:
        owner, narrow = nodes.create_client(), nodes.create_client(username="narrow")
        owner.command("CREATE DATABASE events")
        owner.command(
            "CREATE TABLE events.trips ORDER BY id AS SELECT number AS id, id % 2 AS x, 'a@b' AS email FROM numbers(9)"
        )
        spec = KMeansSpec(name="m", source="events.trips", features=["x"], k=2, id_column="id", database="models")
        assert fit(narrow, spec).sizes == [5, 4]
        assert not owner.query(
            "SELECT table FROM system.columns WHERE database = 'models' AND name = 'email'"
        ).result_rows
        with pytest.raises(KMeansError, match="without a SELECT grant"):
            fit(narrow, spec.replace(features=["email"]))
