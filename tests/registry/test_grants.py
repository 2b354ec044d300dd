"""The manual's grants, enforced by the installed ClickHouse release. .ci/test-versions runs the older ones."""

from datetime import datetime

import pytest
from clickhouse_connect.driver.exceptions import DatabaseError

from airflow_kmeans import (
    KMeansError,
    KMeansSpec,
    Profile,
    Registry,
    Window,
    fit,
    predict,
    remove_group_means,
    track_group_means,
)
from tests.support.grants import open_engine, read_grants, run_in_process

SPEC = KMeansSpec(name="trips", source="events.trips", features="x", k=2, id_column="id", database="models")
# 2 centroids of 1,001 dimensions make a large model, whose SQL reads kmeans_clusters.
TEXT_SPEC = SPEC.replace(features="vector", profile=Profile(columns=["text"]))
ROW_POLICY = "<databases><events><trips><filter>tenant = 'own'</filter></trips></events></databases>"
OWN_IDS = list(range(0, 40, 4))


def create_source(client):
    for statement in (
        "CREATE DATABASE events",
        "CREATE DATABASE models",
        "CREATE TABLE events.trips ENGINE = MergeTree ORDER BY id AS SELECT number AS id, "
        "intDiv(id, 20) * 100 + id % 7 AS x, arrayWithConstant(1001, toFloat32(x)) AS vector, "
        "toDate('2024-01-01') + id % 2 AS day, if(id % 4 = 0, 'own', 'other') AS tenant, "
        "concat(if(tenant = 'own', 'a visible text', if(id < 20, 'a hidden text secretcats', "
        "'a hidden text secretdogs')), ' number ', toString(id)) AS text "
        "FROM numbers(40)",
        "CREATE TABLE events.sharded_trips AS events.trips ENGINE = Distributed(sharded, events, trips)",
    ):
        client.command(statement)


def read_everything(client):
    """Return the text of every column in `models` on which the client's user has a grant."""
    query = "SELECT table, groupArray(name) FROM system.columns WHERE database = 'models' GROUP BY table"
    return "\n".join(
        client.raw_query(f"SELECT {', '.join(columns)} FROM models.{table}").decode()
        for table, columns in client.query(query).result_rows
    )


def manage_models(directory, sharded):
    with open_engine(directory) as client:
        create_source(client)
    headings = ["The user who fits", "Shards", "Incremental"] if sharded else ["The user who fits"]
    with open_engine(directory, [grant for heading in headings for grant in read_grants(heading)]) as client:
        with pytest.raises(DatabaseError, match="ACCESS_DENIED"):
            client.command("CREATE DATABASE forbidden")
        source, shards = ("events.sharded_trips", [client]) if sharded else ("events.trips", [])
        for _ in range(3):
            model = fit(client, SPEC.replace(source=source), shards=shards)
        registry = Registry(client, "models", shards=shards)
        assert registry.prune("trips", keep=1) == [1]
        assert registry.roll_back("trips").version == 2
        for day in (2, 3, 2):  # the rerun deletes one day from a week's partition
            window = {"window": Window(column="day", lookback="1 day"), "until": datetime(2024, 1, day)}
            assert predict(client, model, shards=shards, **window).rows == 20
        assert client.command("SELECT count() FROM models.kmeans_predictions_trips") == 40
        options = {"database": "models", "shards": shards}
        view = track_group_means(
            client, "days", source=source, group_by="day", features="x", incremental=sharded, **options
        )
        assert client.command(f"SELECT sum(kmeans_rows) FROM {view}") == 40
        remove_group_means(client, "days", **options)
        registry.delete_model("trips")
        assert not client.query("SHOW TABLES FROM models LIKE '%trips%'").result_rows


@pytest.mark.parametrize("sharded", [False, True])
def test_the_documented_grants_suffice_to_manage_models(tmp_path, sharded):
    run_in_process(manage_models, tmp_path, sharded)


def publish_model(directory, spec):
    with open_engine(directory) as client:
        create_source(client)
        fit(client, spec)
        Registry(client, "models").name_clusters("trips", {0: "low", 1: "high"})
        for view in (
            "current_labels",
            "current_clusters",
            "label_history",
        ):  # their definer is `default`, who becomes the reader
            client.command(f"ALTER TABLE models.kmeans_{view}_trips MODIFY DEFINER = definer")
        return client.raw_query("SELECT topic_words, typical_texts FROM models.kmeans_current_clusters_trips").decode()


def read_under_row_policy(directory):
    topics = publish_model(directory, TEXT_SPEC.replace(profile=Profile(columns=["text"], show_rows=True)))
    assert "'secretcats'" in topics
    assert "a hidden text" in topics
    with open_engine(directory, read_grants("The rows view"), ROW_POLICY) as client:
        rows = client.query("SELECT id, kmeans_cluster_name FROM models.kmeans_current_rows_trips ORDER BY id")
        assert rows.result_rows == [(id_, "low" if id_ < 20 else "high") for id_ in OWN_IDS]
        visible_text = read_everything(client)
        assert "a visible text" in visible_text
        assert "secret" not in visible_text
    with open_engine(directory, read_grants("An analyst")) as client:
        assert client.command("SELECT sum(size) FROM models.kmeans_current_clusters_trips") == 40
        assert client.command("SELECT count() FROM models.kmeans_label_history_trips WHERE valid_to IS NULL") == 40
        assert "secret" not in read_everything(client)


def test_a_reader_of_the_views_sees_no_text_of_a_hidden_row(tmp_path):
    run_in_process(read_under_row_policy, tmp_path)


def load_models(directory):
    publish_model(directory, TEXT_SPEC)
    grants = read_grants("Loading models")
    with open_engine(directory, grants) as client:
        registry = Registry(client, "models")
        model = registry.load("trips")
        assert (model.sizes, model.names) == ([20, 20], {0: "low", 1: "high"})
        assert [version.version for version in registry.models()] == [1]
        assert all(topic.words for topic in model.topics.values())
        assert "a hidden text" not in read_everything(client)
        assert not client.query("SELECT 1 FROM system.columns WHERE database = 'models' AND name = 'id'").result_rows
    for table in ("kmeans_names", "kmeans_published"):
        other_grants = [grant for grant in grants if table not in grant]
        with open_engine(directory, other_grants) as client, pytest.raises(KMeansError, match=f"grant.*{table}"):
            Registry(client, "models").load("trips")


def test_a_user_who_loads_models_sees_no_source_row_and_is_told_of_a_missing_grant(tmp_path):
    run_in_process(load_models, tmp_path)
