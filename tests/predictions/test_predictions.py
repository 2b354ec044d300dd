from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from airflow_kmeans import KMeansError, Window, predict
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.spec import Query
from tests.model.builders import build_model_for_spec
from tests.support import reference
from tests.support.leases import expire_leases
from tests.support.tables import Workspace, generate_blobs

RESULTS = "kmeans_cluster, kmeans_distance, kmeans_outlier"


def build_date(number):
    return datetime(2024, 1, number, tzinfo=UTC)


def create_source_and_model(workspace):
    features = workspace.create_points_table([0, 1, 10, 11])
    return build_model_for_spec(workspace, workspace.build_spec(features, k=2, id_column="id"))


@pytest.fixture
def model(workspace):
    return create_source_and_model(workspace)


def test_clusters_distances_and_outliers_match_numpy(workspace):
    points = generate_blobs(2000, [(0, 0), (30, 0), (0, 300)], spread=2)[0]
    model = workspace.fit_model(workspace.create_points_table(points), k=3, id_column="id")
    predictions = predict(workspace.client, model)

    squares = reference.compute_squared_distances(points / points.std(axis=0), model.centroids / points.std(axis=0))
    clusters, distances, outliers = map(
        np.array, zip(*workspace.query_rows(f"SELECT {RESULTS} FROM {predictions.table} ORDER BY id"), strict=True)
    )
    np.testing.assert_array_equal(clusters, squares.argmin(axis=1))
    np.testing.assert_allclose(distances, np.sqrt(squares.min(axis=1)))
    for cluster in range(3):
        in_cluster = clusters == cluster
        assert outliers[in_cluster].mean() == pytest.approx(0.01, abs=0.002)
        assert distances[in_cluster & outliers].min() > distances[in_cluster & ~outliers].max()
    assert (predictions.version, predictions.rows, predictions.skipped_rows, predictions.outliers) == (
        1,
        2000,
        0,
        outliers.sum(),
    )


def test_a_point_between_two_far_centroids_gets_the_nearer(workspace):
    model = workspace.fit_model(workspace.create_points_table([20000, 20001]), k=2, scaling="none")
    workspace.create_points_table([20000.9], "new")
    assert workspace.query_column(f"SELECT kmeans_cluster FROM {predict(workspace.client, model, 'new').table}") == [1]


def test_unusable_rows_are_kept_without_a_cluster(workspace):
    model = workspace.fit_model(
        workspace.create_points_table([(1, 0), (0, 1)], packed=True), k=2, distance="cosine", id_column="id"
    )
    rows = "('a', [0, 5]), ('b', []), ('c', [1, 2, 3]), ('d', [nan, 1]), ('e', [0, 0]), ('f', [4, 3])"
    workspace.create_table("`dist{x}ance` String, vector Array(Float32)", rows, name="new")
    predictions = predict(workspace.client, model, "new", into="labelled", columns=["dist{x}ance"])
    assert workspace.query_rows(
        "SELECT `dist{x}ance`, kmeans_cluster, round(kmeans_distance, 9) FROM labelled ORDER BY 1"
    ) == [
        ("a", 0, 0),
        *((key, None, None) for key in "bcde"),
        ("f", 1, 0.2),
    ]
    assert (predictions.rows, predictions.skipped_rows) == (6, 4)


def test_a_rerun_replaces_the_rows_and_another_source_has_its_own_table(workspace, model):
    table = predict(workspace.client, model).table
    workspace.execute_statements("DELETE FROM data WHERE id = 0")
    workspace.create_points_table([5], "new")
    assert predict(workspace.client, model).table == table != predict(workspace.client, model, "new").table
    assert workspace.query_column(f"SELECT id FROM {table} ORDER BY id") == [1, 2, 3]
    assert predict(workspace.client, model, where="id > 99").rows == 0
    assert workspace.query_column(f"SELECT count() FROM {table}") == [3]
    assert not workspace.query_column("SHOW TABLES LIKE 'kmeans_draft%'")


@pytest.mark.parametrize("time_type", ["Date", "Nullable(DateTime64(3, 'Asia/Tokyo'))"])
def test_overlapping_windows_leave_each_row_once_with_its_latest_label(workspace, model, time_type):
    workspace.create_table(f"id UInt64, time {time_type}, x0 Float64", "", name="new")
    workspace.execute_statements(
        "INSERT INTO new SELECT number, toDateTime('2024-01-01', 'UTC') + number * 86400, 0 FROM numbers(30)"
    )

    def predict_period(since, until):
        predict(
            workspace.client,
            model,
            "new",
            into="out",
            window=Window(column="time"),
            since=build_date(since),
            until=build_date(until),
        )

    predict_period(1, 26)
    workspace.execute_statements(
        "ALTER TABLE new UPDATE x0 = 10 WHERE 1 SETTINGS mutations_sync = 1",
        "DELETE FROM new WHERE id BETWEEN 12 AND 20",
    )
    predict_period(10, 24)
    predict_period(10, 24)
    relabelled = [9, 10, 11, 21, 22]
    ids = [*range(12), *range(21, 25)]
    assert workspace.query_rows("SELECT id, kmeans_cluster FROM out ORDER BY id") == [
        (row_id, row_id in relabelled) for row_id in ids
    ]


def test_no_other_table_is_ever_written_to(workspace):
    model = workspace.fit_model(workspace.create_points_table([0, 1, 10, 11]), k=2, id_column="id")
    predict(workspace.client, model, into="out", columns=["id", "x0"])
    for into, message in [
        ("data", "not made by airflow-kmeans"),
        ("kmeans_models", "other columns"),
        ("kmeans_current_rows_model", "other columns"),
    ]:
        with pytest.raises(KMeansError, match=message):
            predict(workspace.client, model, into=into)
    assert workspace.query_rows("SELECT (SELECT count() FROM data), (SELECT count() FROM out)") == [(4, 4)]


def test_a_run_without_a_window_cannot_empty_a_table_of_windows(workspace, model):
    workspace.create_table("id UInt64, time Date, x0 Float64", "(1, '2024-01-01', 0)", name="new")
    predict(
        workspace.client,
        model,
        "new",
        into="out",
        window=Window(column="time"),
        since=build_date(1),
        until=build_date(2),
    )
    with pytest.raises(KMeansError, match="is partitioned by toYearWeek"):
        predict(workspace.client, model, "new", into="out", columns=["id", "time"], where="0")


@pytest.mark.parametrize(("columns", "message"), [("y Float64", "no column 'x0'"), ("x0 Date", "has the type Date")])
def test_a_source_without_the_features_is_refused(workspace, model, columns, message):
    workspace.create_table(columns, "", name="new")
    with pytest.raises(KMeansError, match=message):
        predict(workspace.client, model, "new")


def test_a_sharded_source_is_labelled_on_its_shards_or_on_the_initiator(sharded):
    features = sharded.create_sharded_points(generate_blobs(90, [[0], [20]])[0])
    model = build_model_for_spec(sharded, sharded.build_spec(features, k=2, id_column="id"))
    for into, shards in [("here", ()), ("there", sharded.clients)] * 2:
        assert predict(sharded.client, model, into=into, shards=shards).rows == 90
        assert sharded.query_column(f"SELECT kmeans_cluster FROM {into} ORDER BY id") == sharded.predict_clusters(model)
    for node in sharded.nodes:
        assert node.query_column("SELECT id FROM kmeans_shard_predictions_there ORDER BY id") == node.query_column(
            "SELECT id FROM data_local ORDER BY id"
        )
    with pytest.raises(KMeansError, match="one connection for each shard"):
        predict(sharded.client, model, into="there", shards=sharded.clients[:2])
    with pytest.raises(KMeansError, match="kept on the shards"):
        predict(sharded.client, model, into="there")
    assert not sharded.list_scratch_tables()


def predict_day(workspace, model, number, **options):
    window = {"window": Window(column="time"), "since": build_date(number), "until": build_date(number + 1)}
    return predict(workspace.client, model, "new", into="out", **window, **options)


def test_only_columns_that_the_spec_or_the_call_names_are_copied(workspace):
    workspace.create_table("email String, x Float64", "('a@example.com', 0), ('b@example.com', 9)")
    model = workspace.fit_model(["x"], k=2)
    table = predict(workspace.client, model).table
    assert workspace.query_column(f"DESCRIBE {table}") == ["x", *model.labeller.types, "kmeans_model", "kmeans_scope"]
    workspace.execute_statements("ALTER TABLE data ADD COLUMN phone String")
    predict(workspace.client, model)
    assert workspace.query_column(f"DESCRIBE {table}") == ["x", *model.labeller.types, "kmeans_model", "kmeans_scope"]


def test_earlier_periods_stay_whole_when_columns_are_added_dropped_and_widened(workspace, model):
    workspace.create_table("id UInt8, time DateTime('UTC'), x0 Float64, kind Enum('a'), old UInt8", "", name="new")
    workspace.execute_statements("INSERT INTO new VALUES (1, '2024-01-01', 0, 'a', 7)")
    predict_day(workspace, model, 1, columns=["id", "kind", "old"])
    workspace.create_table(
        "id UInt32, time DateTime64(3, 'UTC'), x0 Float32, kind Enum('b', 'a'), added UInt8", "", name="new"
    )
    workspace.execute_statements("INSERT INTO new VALUES (1000, '2024-01-02 00:00:00.25', 10, 'b', 8)")
    predict_day(workspace, model, 2, columns=["id", "kind", "added"])
    assert workspace.query_rows(
        "SELECT id, toMillisecond(time), kind, old, added, kmeans_cluster FROM out ORDER BY id"
    ) == [
        (1, 0, "a", 7, None, 0),
        (1000, 250, "b", None, 8, 1),
    ]


def test_a_table_of_format_1_keeps_its_rows_and_takes_more(workspace, model):
    results = "kmeans_cluster Nullable(UInt32), kmeans_distance Nullable(Float64), kmeans_outlier Nullable(Bool)"
    workspace.create_table(
        f"id UInt64, time Date, {results}, kmeans_version UInt32",
        "(1, '2024-01-01', 1, 0.5, false, 9), (2, '2024-01-02', 1, 0.5, false, 9)",
        name="out",
        engine="MergeTree PARTITION BY toYearWeek(assumeNotNull(time)) ORDER BY assumeNotNull(time) "
        "COMMENT 'airflow-kmeans format 1'",
    )
    workspace.create_table("id UInt64, time Date, x0 Float64", "(2, '2024-01-02', 0)", name="new")
    predict_day(workspace, model, 2)
    assert workspace.query_rows("SELECT id, kmeans_cluster, kmeans_version FROM out ORDER BY id") == [
        (1, 1, 9),
        (2, 0, 1),
    ]


def test_a_period_is_written_without_rewriting_the_rest_of_its_week(workspace, model):
    workspace.create_table("id UInt64, time DateTime('UTC'), x0 Float64", "(0, '2024-01-02', 0)", name="new")
    workspace.execute_statements("INSERT INTO new SELECT number + 1, '2024-01-01', 10 FROM numbers(5000)")
    predict_day(workspace, model, 1)
    workspace.execute_statements("SYSTEM STOP MERGES out")

    def get_index_inode():
        (directory,) = workspace.query_column(
            "SELECT path FROM system.parts WHERE database = currentDatabase() AND table = 'out' AND active "
            "AND rows >= 5000"
        )
        return Path(directory, "primary.cidx").stat().st_ino

    before = get_index_inode()
    for _ in range(2):
        predict_day(workspace, model, 2)
        assert get_index_inode() == before
        assert workspace.query_rows("SELECT count(), uniqExact(id) FROM out") == [(5001, 5001)]


def test_each_query_is_labelled_into_a_table_of_its_own(workspace):
    workspace.create_table("customer UInt8, spend Float64", "(1, 1), (1, 2), (2, 50), (2, 60), (3, 4)")
    totals = Query(sql="SELECT customer, sum(spend) AS total FROM data GROUP BY customer")
    model = workspace.fit_model(["total"], source=totals, k=2, id_column="customer")
    others = [Query(sql=f"SELECT 9 AS customer, {total} AS total") for total in (0, 99)]
    tables = [predict(workspace.client, model, source).table for source in (None, *others)]
    labels = [workspace.query_rows(f"SELECT customer, kmeans_cluster FROM {table} ORDER BY 1") for table in tables]
    assert labels == [[(1, 0), (2, 1), (3, 0)], [(9, 0)], [(9, 1)]]


@pytest.mark.parametrize("stalled_prefix", ["CREATE TABLE `{}`.`kmeans_draft_weeks", "ALTER TABLE `{}`.`out` REPLACE"])
def test_a_run_that_stalls_past_its_lease_loses_neither_its_day_nor_another(
    sharded, cluster, monkeypatch, stalled_prefix
):
    model = create_source_and_model(sharded)
    rows = "(1, '2024-01-01', 0), (2, '2024-01-02', 0), (3, '2024-01-03', 10)"
    sharded.create_table("id UInt64, time Date, x0 Float64", rows, name="new")
    predict_day(sharded, model, 1)
    other = Workspace(cluster.create_client(), sharded.database)
    other.client.database = sharded.database
    execute_statement = Connection.execute_statement
    stalls = []

    def expire_lease_once(db, statement, *settings):
        if statement.startswith(stalled_prefix.format(sharded.database)) and not stalls:
            stalls.append(statement)
            expire_leases(other, monkeypatch)
            predict_day(other, model, 3)
        return execute_statement(db, statement, *settings)

    monkeypatch.setattr(Connection, "execute_statement", expire_lease_once)
    predict_day(sharded, model, 2)
    assert stalls
    assert sharded.query_column("SELECT id FROM out ORDER BY id") == [1, 2, 3]
    assert not sharded.query_column("SHOW TABLES LIKE 'kmeans_draft%'")
