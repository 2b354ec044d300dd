import itertools

import pytest

from airflow_kmeans import KMeansError, Registry, build_index, find_duplicates, predict, save_report
from airflow_kmeans.clickhouse.scratch import Scratch
from airflow_kmeans.registry.schema import TABLES
from tests.registry.faults import Crash, failing_at
from tests.registry.runs import prepare_fit

POINTS = [0, 1, 2, 10, 11, 12]


def dump_database(workspace):
    """Return the names of all tables and views, and the rows of the shared stored tables."""
    rows = {
        table.name: sorted(map(repr, workspace.query_rows(f"FROM {table.name} FINAL SELECT *"))) for table in TABLES
    }
    return workspace.query_column("SHOW TABLES"), rows


def test_a_deletion_that_crashes_at_every_write_removes_all_of_the_name_and_nothing_else(workspace, tmp_path):
    client, registry = workspace.client, Registry(workspace.client)
    features = workspace.create_points_table(POINTS)
    workspace.create_points_table(POINTS, "new")
    other = workspace.fit_model(features, name="model_of_other", k=2, id_column="id")
    predict(client, other)
    workspace.create_table("id UInt8", "(1)", "kmeans_predictions_model_of_users")
    expected = dump_database(workspace)

    for _ in range(2):
        model = workspace.fit_model(features, k=2, id_column="id")
    registry.name_clusters("model", {0: "low"})
    predict(client, model)
    predict(client, model, "new")
    save_report(client, model, tmp_path / "report.html")
    build_index(client, model)
    find_duplicates(client, model, within=0)
    running = prepare_fit(client, model.spec).fit
    Scratch(running.db, workspace.database, running.plan.run_id).create_marker("snapshot")

    for write_count in itertools.count():
        try:
            with failing_at("DROP|DELETE|INSERT", after=write_count):
                registry.delete_model("model")
            break
        except Crash:
            for version in registry.models():
                assert registry.load(version.name, version.version).k == 2
    assert write_count > 10
    assert dump_database(workspace) == expected
    assert workspace.query_column("SELECT count() FROM kmeans_predictions_model_of_other") == [len(POINTS)]
    with pytest.raises(KMeansError, match="no model 'model'"):
        registry.delete_model("model")
    model = workspace.fit_model(features, k=2, id_column="id")
    assert (model.version, model.names, len(registry.history("model"))) == (1, {}, 1)


def test_a_users_tables_and_another_models_predictions_stay(workspace):
    features = workspace.create_points_table(POINTS)
    for name in ("model", "other"):
        model = workspace.fit_model(features, name=name, k=2)
        predict(workspace.client, model, into="kmeans_predictions_model")
    user_tables = [
        "kmeans_labels_model",
        "kmeans_label_history_model",
        "kmeans_search_model",
        "kmeans_duplicates_model",
    ]
    for table in user_tables:
        workspace.create_table("id UInt8", "(1)", table)
    Registry(workspace.client).delete_model("model")
    assert set(workspace.query_column("SHOW TABLES LIKE '%model'")) == {*user_tables, "kmeans_predictions_model"}
    assert workspace.query_column("SELECT kmeans_model FROM kmeans_predictions_model") == ["other"] * len(POINTS)


def test_tables_on_shards_are_dropped_and_need_their_connections(sharded):
    model = sharded.fit_model(sharded.create_sharded_points(POINTS), k=2, id_column="id", connected=True)
    predict(sharded.client, model, shards=sharded.clients)
    before = dump_database(sharded)
    with pytest.raises(KMeansError, match="connection for each shard"):
        Registry(sharded.client).delete_model("model")
    assert dump_database(sharded) == before
    Registry(sharded.client, shards=sharded.clients).delete_model("model")
    remaining = {table for node in sharded.nodes for table in node.query_column("SHOW TABLES")}
    assert remaining == {"data", "data_local", *(table.name for table in TABLES)}
