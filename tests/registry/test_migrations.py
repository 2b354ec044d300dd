"""What the first release stored, which `format_1/write.py` dumped, opens whole and can be written to."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from airflow_kmeans import Registry, fit, predict, remove_group_means, save_report
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.server import create_server_client
from airflow_kmeans.clickhouse.sql import format_datetime
from airflow_kmeans.registry.schema import TABLES
from airflow_kmeans.registry.store import Store
from tests.registry.faults import Crash, failing_at
from tests.support.tables import Workspace

STORED = json.loads((Path(__file__).parent / "format_1" / "store.json").read_text())
DATABASE = "format_1"


def restore(client):
    client.database = "default"
    client.command(f"DROP DATABASE IF EXISTS {DATABASE}")
    client.command(f"CREATE DATABASE {DATABASE}")
    client.database = DATABASE
    workspace = Workspace(client, DATABASE)
    # The views were made by an engine that has this setting, which older servers lack.
    workspace.execute_statements(
        *(statement.replace(", sql_compatible_division_for_integers = 0", "") for statement in STORED["statements"])
    )
    return workspace


@pytest.fixture
def old(client):
    yield restore(client)
    client.database = "default"
    client.command(f"DROP DATABASE {DATABASE}")


def query_structure(workspace):
    """The columns and the comment of each stored table."""
    return workspace.query_rows(
        "SELECT table, columns.name, type, default_expression, tables.comment FROM system.columns AS columns "
        "JOIN system.tables AS tables ON (tables.database, tables.name) = (columns.database, table) "
        f"WHERE database = '{workspace.database}' AND table IN {[table.name for table in TABLES]} "
        "ORDER BY table, position"
    )


def assert_contains(actual, expected):
    if not isinstance(expected, dict):
        assert actual == expected
        return
    for key, value in expected.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            for actual_item, expected_item in zip(actual[key], value, strict=True):
                assert_contains(actual_item, expected_item)
        elif key == "centroids":  # undoing a logarithm rounds differently on each kind of processor
            np.testing.assert_allclose(actual[key], value, rtol=1e-14)
        else:
            assert_contains(actual[key], value)


def assert_models_are_whole(workspace):
    for expected in map(dict, STORED["models"]):
        model = Registry(workspace.client, DATABASE).load(expected["name"], expected["version"])
        assert workspace.predict_clusters(model) == workspace.query_column(
            f"SELECT {expected.pop('cluster_sql')} FROM data ORDER BY id"
        )
        assert_contains(model.to_dict(), expected)


def test_reading_gives_everything_and_migrates_nothing(old, tmp_path):
    before, registry = query_structure(old), Registry(old.client)
    assert_models_are_whole(old)
    assert [(entry.name, entry.version) for entry in registry.models()] == [("mixed", 1), ("plain", 2)]
    assert [entry.name for entry in registry.compare("plain", 1).clusters] == ["near", None, "far"]
    old.execute_statements("DROP TABLE data")  # so that the page can come from the stored figures alone
    page = save_report(old.client, "plain", tmp_path / "report.html").read_text()
    assert "near" in page
    assert "could not be read" not in page
    assert query_structure(old) == before


def test_work_goes_on_after_the_migration(old):
    registry = Registry(old.client)
    labels, means = (f"SELECT * FROM {table} ORDER BY 1" for table in ("kmeans_labels_plain", "kmeans_means_shops"))
    stored_labels, stored_means = sorted(old.query_rows(labels)), old.query_rows(means)

    registry.publish("plain", 2)
    assert old.query_column("SELECT countIf(from_cluster = to_cluster) FROM kmeans_current_moves_plain") == [60]
    model = fit(old.client, registry.load("plain").spec)
    assert (model.version, model.published, model.names) == (4, True, {0: "near", 2: "far"})
    assert sorted(row for row in old.query_rows(labels) if row[0] < 4) == stored_labels
    assert predict(old.client, model).rows == old.query_column("SELECT count() FROM kmeans_predictions_plain")[0] == 60
    assert registry.roll_back("plain").version == 2
    assert_models_are_whole(old)
    assert registry.roll_back("plain").version == 1
    assert old.query_column("SELECT count() FROM kmeans_current_labels_plain WHERE version = 1") == [60]

    assert old.query_rows(means) == stored_means
    remove_group_means(old.client, "shops")
    assert not old.query_column("SHOW TABLES LIKE '%shops'")


def test_the_label_history_starts_with_the_published_labels(old):
    registry = Registry(old.client)
    assert registry.history("plain") == []
    expected = old.query_rows("SELECT id, cluster FROM kmeans_current_labels_plain ORDER BY id")
    created_at = registry.load("plain").created_at
    registry.roll_back("plain")
    query = "SELECT id, cluster FROM kmeans_label_history_plain WHERE {} ORDER BY id"
    assert old.query_rows(query.format(f"valid_from = {format_datetime(created_at)}")) == expected
    current = old.query_rows("SELECT id, cluster FROM kmeans_current_labels_plain ORDER BY id")
    assert old.query_rows(query.format("valid_to IS NULL")) == current


@pytest.mark.parametrize(
    ("change", "reason"),
    [("x = x * 100", "times as much"), ("y = 0", "times as much"), ("x = x * 1.1, y = y + 3", None)],
)
def test_a_batch_is_checked_against_a_model_without_feature_summaries(old, change, reason):
    old.execute_statements(f"ALTER TABLE data UPDATE {change} WHERE 1 SETTINGS mutations_sync = 1")
    model = fit(old.client, Registry(old.client).load("plain").spec)
    assert reason in model.kept_back if reason else model.published


def test_a_migration_that_dies_at_any_step_is_finished_by_the_next(workspace, old):
    Store(Connection(workspace.client), workspace.database).create()
    for step in itertools.count():
        try:  # each try is given one more statement, and leaves its own half of the work
            with failing_at("ALTER", after=step % 3):
                Store(Connection(old.client)).create()
            break
        except Crash:
            assert Registry(old.client).load("plain").names == {0: "near", 2: "far"}
    assert step > 5
    assert query_structure(old) == query_structure(workspace)
    assert_models_are_whole(old)


def test_on_a_server_a_reader_needs_no_migration_and_workers_migrate_at_once(start_nodes):
    with start_nodes(count=1) as nodes:
        old = restore(nodes.create_client(0))
        reader = Workspace(create_server_client(nodes.get_url(0, "reader")), DATABASE)
        reader.client.database = DATABASE
        assert_models_are_whole(reader)

        stores = [Store(Connection(nodes.create_client(0)), DATABASE) for _ in range(3)]
        with ThreadPoolExecutor() as pool:
            list(pool.map(Store.create, stores))
        assert {row[-1] for row in query_structure(old)} == {"airflow-kmeans format 3"}
        assert_models_are_whole(reader)
