"""Users, passwords and grants on real nodes."""

import json
import traceback
from datetime import datetime
from urllib.parse import quote

import pytest
from clickhouse_connect.driver.exceptions import DatabaseError

from airflow_kmeans import (
    KMeansError,
    KMeansSpec,
    Registry,
    Window,
    fit,
    predict,
    remove_group_means,
    save_report,
    track_group_means,
)
from airflow_kmeans.clickhouse.server import create_server_client
from airflow_kmeans.errors import UnavailableError
from airflow_kmeans.hooks.kmeans import connect
from tests.registry.faults import Crash, failing_at
from tests.registry.test_migrations import restore
from tests.support.grants import format_user_xml, read_grants
from tests.support.nodes import PASSWORD

ODD_PASSWORD = "p@ss/w:rd?#%41 +&'\"<ü"
ONE_SERVER, EACH_SHARD, INCREMENTAL, MIGRATION, ANALYST = map(
    read_grants, ["The user who fits", "Shards", "Incremental", "Migrations", "An analyst"]
)
USERS = {
    "one_server": ONE_SERVER,
    "each_shard": ONE_SERVER + EACH_SHARD,
    "incremental": ONE_SERVER + EACH_SHARD + INCREMENTAL,
    "migrator": [grant.replace("models.", "format_1.") for grant in ONE_SERVER + MIGRATION],
    "two_columns": ["GRANT SELECT(id, x) ON events.trips_local", *ONE_SERVER[1:]],
    "analyst": ANALYST,
    **{f"lacks_{index}": ONE_SERVER[:index] + ONE_SERVER[index + 1 :] for index in range(len(ONE_SERVER))},
}
SPEC = KMeansSpec(name="trips", source="events.trips", features=["x"], k=2, id_column="id", database="models")


@pytest.fixture(scope="module")
def nodes(start_nodes):
    nodes = start_nodes(count=2)
    users = [format_user_xml(name, grants) for name, grants in USERS.items()]
    users += [format_user_xml("odd", ONE_SERVER, ODD_PASSWORD), format_user_xml("tuner", ONE_SERVER, profile="may_set")]
    policy = "<databases><events><trips_local><filter>id &lt; 3</filter></trips_local></events></databases>"
    tenant = [
        grant.replace("events.trips", "events.trips_local").replace("_trips", "_tenants")
        for grant in read_grants("The rows view")
    ]
    users.append(format_user_xml("tenant", tenant, user_xml=policy))
    profile = "<profiles><may_set><readonly>2</readonly></may_set></profiles>"
    nodes.add_config_file("users.d/more.xml", f"<clickhouse>{profile}<users>{''.join(users)}</users></clickhouse>")
    with nodes:
        for node in (0, 1):
            for statement in (
                "CREATE DATABASE events",
                "CREATE DATABASE models",
                f"CREATE TABLE events.trips_local ORDER BY id AS SELECT number + {node * 50} AS id, id % 7 AS x, "
                "[toFloat32(x), id / 100] AS vector, toDate('2024-01-01') + id % 2 AS day, "
                "'secret' AS email FROM numbers(50)",
                "CREATE TABLE events.trips AS events.trips_local ENGINE = Distributed(sharded, events, trips_local)",
            ):
                nodes.create_client(node).command(statement)
        yield nodes


def capture_error(action):
    """Return the error of `action`, after checking that its traceback shows no password."""
    with pytest.raises(KMeansError) as raised:
        action()
    assert "s3cret" not in "".join(traceback.format_exception(raised.value))
    return raised.value


@pytest.mark.parametrize(("user", "shards"), [("one_server", []), ("each_shard", [0, 1])])
def test_the_documented_grants_are_enough(nodes, user, shards, caplog, tmp_path):
    client, shards = nodes.create_client(0, user), [nodes.create_client(node, user) for node in shards]
    registry = Registry(client, "models", shards=shards)
    for _ in range(3):
        model = fit(client, SPEC.replace(name=user), shards=shards)
    assert registry.prune(user, keep=1) == [1]
    assert registry.name_clusters(user, {0: "low"}).names == {0: "low"}
    assert registry.compare(user, 2).changed_share == 0
    assert registry.roll_back(user).version == 2
    assert client.command(f"SELECT count() FROM models.kmeans_current_labels_{user}") == 100
    for _ in range(2):
        window = {"window": Window(column="day", lookback="1 day"), "until": datetime(2024, 1, 2)}
        assert predict(client, model, shards=shards, **window).rows == 50
    save_report(client, model, tmp_path / "report.html")
    assert not [record.message for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(("user", "shards"), [("one_server", []), ("incremental", [0, 1])])
def test_the_documented_grants_are_enough_for_group_means(nodes, user, shards):
    client = nodes.create_client(0, user)
    options = {"database": "models", "shards": [nodes.create_client(node, user) for node in shards]}
    view = track_group_means(
        client, user, source="events.trips", group_by="day", features="x", incremental=bool(shards), **options
    )
    assert client.command(f"SELECT sum(kmeans_rows) FROM {view}") == 100
    remove_group_means(client, user, **options)


def test_the_documented_grants_are_enough_to_migrate(nodes):
    restore(nodes.create_client(0))
    assert Registry(nodes.create_client(0, "migrator"), "format_1").name_clusters("plain", {1: "new"}).names[1] == "new"


def test_a_user_with_grants_on_two_columns_can_fit_and_read_the_rows_view(nodes, caplog):
    client = nodes.create_client(0, "two_columns")
    assert fit(client, SPEC.replace(name="narrow", source="events.trips_local")).published
    rows = client.query("SELECT * FROM models.kmeans_current_rows_narrow")
    assert (rows.column_names[:3], rows.row_count) == (("id", "x", "kmeans_cluster"), 50)
    assert not [record.message for record in caplog.records if record.levelname == "WARNING"]


def test_an_analyst_sees_the_current_segments_and_nothing_else(nodes):
    writer, analyst = nodes.create_client(0, "one_server"), nodes.create_client(0, "analyst")
    for version in (1, 2):  # the grant outlives the views that each publish replaces
        fit(writer, SPEC)
        Registry(writer, "models").name_clusters("trips", {0: "low", 1: "high"})
        for view in ("labels", "clusters"):
            query = f"SELECT DISTINCT version, cluster_name FROM models.kmeans_current_{view}_trips ORDER BY 2"
            assert analyst.query(query).result_rows == [(version, "high"), (version, "low")]
    for table in ("kmeans_current_rows_trips", "kmeans_labels_trips", "kmeans_models", "kmeans_reports"):
        with pytest.raises(DatabaseError, match="ACCESS_DENIED"):
            analyst.query(f"SELECT * FROM models.{table}")


def test_a_tenant_reads_its_own_rows_during_and_after_a_publish(nodes):
    writer, tenant = nodes.create_client(0, "one_server"), nodes.create_client(0, "tenant")
    query = "SELECT id, kmeans_version FROM models.kmeans_current_rows_tenants ORDER BY id"
    spec = SPEC.replace(name="tenants", source="events.trips_local")
    fit(writer, spec)
    with pytest.raises(Crash), failing_at("INSERT INTO `models`.`kmeans_published`"):
        fit(writer, spec)
    assert "kmeans_published" in writer.command("SHOW CREATE VIEW models.kmeans_current_rows_tenants")
    assert tenant.query(query).result_rows == [(0, 1), (1, 1), (2, 1)]
    Registry(writer, "models").publish("tenants", 2)
    assert tenant.query(query).result_rows == [(0, 2), (1, 2), (2, 2)]
    for table in ("kmeans_clusters", "kmeans_current_clusters_tenants"):
        with pytest.raises(DatabaseError, match="ACCESS_DENIED"):
            tenant.query(f"SELECT typical_texts FROM models.{table}")


@pytest.mark.parametrize(
    ("missing", "expected_text"), list(enumerate(["SELECT grant", "CREATE", "system.processes", "TABLE ENGINE"]))
)
def test_a_missing_grant_is_named(nodes, missing, expected_text):
    error = capture_error(lambda: fit(nodes.create_client(0, f"lacks_{missing}"), SPEC))
    assert "grant" in str(error)
    assert expected_text in str(error)
    assert not isinstance(error, UnavailableError)


@pytest.mark.parametrize("user", ["reader", "tuner"])
def test_a_read_only_user_is_refused(nodes, user):
    error = capture_error(lambda: fit(nodes.create_client(0, user), SPEC))
    assert "read-only" in str(error)
    assert not isinstance(error, UnavailableError)


def query_user_through_hook(monkeypatch, connection):
    monkeypatch.setenv("AIRFLOW_CONN_TRIED", connection if isinstance(connection, str) else json.dumps(connection))
    with connect("tried") as db:
        return db.query_row("SELECT currentUser() AS user")["user"]


@pytest.fixture(params=["URL", "Airflow connection"])
def log_in(request, monkeypatch):
    if request.param == "URL":
        return lambda url: create_server_client(url).command("SELECT currentUser()")
    return lambda url: query_user_through_hook(monkeypatch, url)


def test_a_wrong_password_is_named_and_not_retried(nodes, log_in):
    error = capture_error(lambda: log_in(nodes.get_url().replace(PASSWORD, PASSWORD[:-1])))
    assert "user name or the password" in str(error)
    assert not isinstance(error, UnavailableError)


def test_a_password_may_hold_any_character(nodes, log_in):
    assert log_in(nodes.get_url(0, "odd").replace(PASSWORD, quote(ODD_PASSWORD, safe=""))) == "odd"


def test_a_stopped_server_is_named_and_worth_a_retry(start_nodes, log_in):
    with start_nodes(count=1) as nodes:
        url = nodes.get_url()
    error = capture_error(lambda: log_in(url))
    assert "cannot be reached" in str(error)
    assert str(nodes.http_ports[0]) in str(error)
    assert isinstance(error, UnavailableError)


@pytest.mark.parametrize("ending", ["/x", "?x", "#x", "[x"])
def test_a_url_with_an_unescaped_password_is_refused_without_repeating_it(nodes, ending):
    url = nodes.get_url().replace(PASSWORD, PASSWORD + ending)
    assert "Percent-encode" in str(capture_error(lambda: create_server_client(url)))


def connection_to(nodes, client_kwargs):
    address = {"host": "127.0.0.1", "port": nodes.http_ports[0], "login": "kmeans", "password": PASSWORD}
    return {"conn_type": "clickhouse", **address, "extra": {"client_kwargs": client_kwargs}}


@pytest.mark.parametrize("encode", [dict, json.dumps])
def test_client_kwargs_may_be_an_object_or_its_text(nodes, monkeypatch, encode):
    monkeypatch.setenv("AIRFLOW_CONN_TRIED", json.dumps(connection_to(nodes, encode({"connect_timeout": 7}))))
    with connect("tried") as db:
        assert db.client.timeout.connect_timeout == 7
        assert db.client.timeout.read_timeout > 24 * 3600
        assert db.client.get_client_setting("session_id") is None


@pytest.mark.parametrize(
    ("client_kwargs", "advice"), [("{oops", "not a JSON object"), ({"interface": "chdb"}, "a path")]
)
def test_bad_client_kwargs_are_explained(nodes, monkeypatch, client_kwargs, advice):
    assert advice in str(
        capture_error(lambda: query_user_through_hook(monkeypatch, connection_to(nodes, client_kwargs)))
    )
