"""A family over several runs: its views, broken and vanished groups, rollbacks, pruning and deletion."""

import re
from datetime import UTC, date, datetime

import pytest

from airflow_kmeans import GroupsError, KMeansError, Query, Registry, fit, fit_groups
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.pipeline.groups import fit_chunk, plan_family
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.views import get_view_name
from tests.groups.families import ROWS_PER_STORE, Stores
from tests.registry.faults import before_statement, record_statements


@pytest.fixture
def registry(workspace):
    return Registry(workspace.client)


def list_states(registry):
    return {group.key: (group.state, group.published_version) for group in registry.groups("model")}


def test_neither_tables_nor_statements_grow_with_the_groups(workspace):
    stores = Stores(workspace)
    stores.fit_family()
    tables = workspace.query_column("SHOW TABLES")
    statement_counts = []
    for store_count in (6, 24):
        stores.replace_rows(*range(1, store_count + 1), shift=store_count / 10)
        with record_statements() as statements:
            stores.fit_family()
        # The records of runs and steps are flushed by time.
        statement_counts.append(
            sum(not re.match(r"INSERT INTO \S+_(runs|steps|candidates)`$", text) for text in statements)
        )
        for table in ("models", "clusters", "flows", "published"):
            assert statements.count(f"INSERT INTO `{workspace.database}`.`kmeans_{table}`") == 1
    assert statement_counts[0] == statement_counts[1]
    assert workspace.query_column("SHOW TABLES") == tables
    assert stores.read_versions() == {store: 1 + (store <= 6) + (store <= 3) for store in range(1, 25)}


def test_several_columns_keep_their_types_and_never_share_a_name(workspace):
    workspace.create_table(
        "id UInt8, cluster String, b Nullable(String), day Date, x Float64",
        "(1, '1,b=2', '3', '2024-01-01', 1), (2, '1', '2,b=3', '2024-01-01', 2), (3, '1', NULL, '2024-01-02', 3), "
        "(4, '1', NULL, '2024-01-02', 5)",
    )
    spec = workspace.build_spec(["x"], k=1, id_column="id", tiers="x")
    models = fit_groups(workspace.client, spec, by=["cluster", "b", "day"])
    assert {key: model.centroids.item() for key, model in models.items()} == {
        ("1", "2,b=3", "2024-01-01"): 2,
        ("1", None, "2024-01-02"): 4,
        ("1,b=2", "3", "2024-01-01"): 1,
    }
    assert models["1", None, "2024-01-02"].name == "model:cluster=1,b is NULL,day=2024-01-02"
    assert len({model.name for model in models.values()}) == 3
    labels = workspace.query_rows("SELECT id, group_cluster, b, day FROM kmeans_group_labels_model ORDER BY id")
    assert labels == workspace.query_rows("SELECT id, cluster, b, day FROM data ORDER BY id")
    assert workspace.query_column("SELECT rank FROM kmeans_group_labels_model ORDER BY id") == [1, 1, 2, 1]
    clusters = workspace.query_rows(
        "SELECT group_cluster, b, day, size FROM kmeans_group_clusters_model WHERE size = 2"
    )
    assert clusters == [("1", None, date(2024, 1, 2), 2)]


def test_a_group_is_named_and_rolled_back_alone_and_its_own_views_follow(workspace, registry):
    stores = Stores(workspace)
    stores.fit_family()
    name = "model:store=2"
    registry.name_clusters(name, {1: "big"})
    assert not workspace.query_column("SHOW TABLES LIKE 'kmeans_current%'")
    registry.create_group_views(name)
    stores.replace_rows(1, 2, 3, shift="if(id = 2000, 40, 0)")
    workspace.execute_statements("ALTER TABLE data UPDATE y = 22 WHERE id = 2000 SETTINGS mutations_sync = 1")
    assert stores.fit_family()["2"].names == {1: "big"}
    named = "SELECT store, count() FROM kmeans_group_labels_model WHERE cluster_name = 'big' GROUP BY store"
    own_view = f"SELECT count() FROM {get_view_name('labels', name)} WHERE cluster_name = 'big'"
    assert (workspace.query_rows(named), workspace.query_column(own_view)) == ([(2, 31)], [31])
    assert workspace.query_column(
        f"SELECT id FROM {get_view_name('moves', name)} WHERE from_cluster != to_cluster"
    ) == [2000]
    assert sum(move.rows for move in registry.compare(name, 1).moves) == ROWS_PER_STORE

    registry.roll_back(name)
    assert stores.read_versions() == {1: 2, 2: 1, 3: 2}
    assert (workspace.query_rows(named), workspace.query_column(own_view)) == ([(2, 30)], [30])
    (history,) = workspace.query_column("SHOW TABLES LIKE 'kmeans_label_history%'")
    assert workspace.query_column(f"SELECT cluster FROM {history} WHERE id = 2000 ORDER BY valid_from") == [0, 1, 0]

    registry.drop_group_views("model")
    assert fit(workspace.client, registry.load(name).spec.replace(seed=1)).published
    assert not workspace.query_column("SHOW TABLES LIKE '%store_2%'")
    assert stores.read_versions() == {1: 2, 2: 3, 3: 2}


def test_groups_with_broken_data_keep_their_versions_while_the_others_publish(workspace, registry):
    stores = Stores(workspace, range(1, 7))
    stores.fit_family()
    stores.replace_rows(*range(1, 7), shift="multiIf(store = 2, nan, store = 3, 1e5, 0)")
    workspace.execute_statements(
        "INSERT INTO data VALUES (4001, 4, 50, 24)",
        "ALTER TABLE data UPDATE id = 5000 + (id + 1) % 60 WHERE store = 5 SETTINGS mutations_sync = 1",
    )
    with pytest.raises(GroupsError, match="2 of the 6 values of 'store'") as raised:
        stores.fit_family()
    assert list(raised.value.failures) == ["2", "4"]
    assert raised.value.models["3"].is_rejected
    groups = registry.groups("model")
    assert [group.state for group in groups] == ["published", "failed", "kept_back", "failed", "kept_back", "published"]
    assert [group.is_rejected for group in groups] == [False, False, True, False, True, False]
    for group, cause in zip(groups[1:], ["missing 'x'", "'x'", "4001", "ids change cluster"], strict=False):
        assert cause in group.reason
    assert stores.read_versions() == {1: 2, 2: 1, 3: 1, 4: 1, 5: 1, 6: 2}
    registry.publish("model:store=3", 2)
    assert list_states(registry)["3"] == ("published", 2)
    assert stores.read_versions()[3] == 2


def test_a_group_that_becomes_constant_is_rejected_and_one_that_becomes_tiny_is_not(workspace):
    stores = Stores(workspace)
    stores.fit_family()
    stores.replace_rows(1)
    workspace.execute_statements(
        f"INSERT INTO data SELECT 2000 + number, 2, 0, 0 FROM numbers({ROWS_PER_STORE})",
        "INSERT INTO data VALUES (3000, 3, 10, 3)",
    )
    outcomes = [(status.state, status.is_rejected) for status in stores.fit_family().statuses.values()]
    assert outcomes == [("published", False), ("kept_back", True), ("too_small", False)]
    assert stores.read_versions() == {1: 2, 2: 1, 3: 1}


def test_a_group_whose_rows_make_the_shared_scan_fail_stops_no_other(workspace):
    workspace.create_table("store UInt8, text String", "(1, '1'), (1, '2'), (2, '3'), (2, 'n/a'), (3, '4'), (3, '6')")
    spec = workspace.build_spec([{"expression": "toFloat64(text)", "name": "x"}], k=1)
    with pytest.raises(GroupsError, match="n/a") as raised:
        fit_groups(workspace.client, spec, by="store")
    assert {key: model.centroids.item() for key, model in raised.value.models.items()} == {"1": 1.5, "3": 5}


def test_a_vanished_group_is_retired_and_comes_back_with_its_ids_and_names(workspace, registry):
    stores = Stores(workspace)
    stores.fit_family(k=3)
    before = stores.fit_family()["2"]
    assert before.cluster_ids != [0, 1]  # those of a new group
    name = before.name
    registry.name_clusters(name, {before.cluster_ids[1]: "kept"})
    registry.create_group_views(name)
    (history,) = workspace.query_column("SHOW TABLES LIKE 'kmeans_label_history%'")
    open_labels = f"SELECT count() FROM {history} WHERE valid_to IS NULL"

    stores.replace_rows(1, 3)
    stores.fit_family()
    registry.prune("model", keep=1)
    assert list_states(registry) == {"1": ("published", 3), "2": ("retired", None), "3": ("published", 3)}
    assert stores.read_versions() == {1: 3, 3: 3}
    assert workspace.query_column(f"SELECT count() FROM {get_view_name('labels', name)}") == [0]
    assert workspace.query_column(open_labels) == [0]
    assert [listed.published for listed in registry.models()] == [True, False, True]
    with pytest.raises(KMeansError, match="its group is retired"):
        registry.load(name)

    stores.add_stores(2, shift=0.5)
    after = stores.fit_family()["2"]
    assert (after.published, after.cluster_ids) == (True, before.cluster_ids)
    assert after.names == {before.cluster_ids[1]: "kept"}
    assert stores.read_versions() == {1: 4, 2: 3, 3: 4}
    assert workspace.query_column(open_labels) == [ROWS_PER_STORE]
    assert [record.action for record in registry.history(name)] == ["run", "run", "retire", "run"]


def test_neither_a_backfill_nor_a_narrower_filter_nor_a_trial_retires_a_group(workspace, registry):
    stores = Stores(workspace)
    stores.fit_family(until=datetime(2024, 1, 2, tzinfo=UTC))
    stores.fit_family(where="store = 1")
    stores.replace_rows(1, 2)
    stores.fit_family(until=datetime(2024, 1, 1, tzinfo=UTC))
    stores.fit_family(refresh={"publish": "never"})
    assert stores.read_versions() == {1: 2, 2: 1, 3: 1}
    stores.fit_family(where="store = 1")
    assert list(stores.read_versions()) == [1, 2]


def test_a_backfill_or_a_repeated_old_run_publishes_no_vanished_group_and_keeps_the_states(workspace, registry):
    stores = Stores(workspace)
    store = Store(Connection(workspace.client))
    first_day = datetime(2024, 1, 1, tzinfo=UTC)
    (chunk,) = plan_family(store, stores.spec, "store", None, "000000000000", first_day)
    fit_chunk(store, stores.spec, chunk, None, data_date=first_day)
    stores.replace_rows(1, 2)
    stores.fit_family(until=datetime(2024, 1, 2, tzinfo=UTC))
    states = list_states(registry)

    stores.add_stores(3, 4)
    fit_chunk(store, stores.spec, chunk, None, data_date=first_day)
    assert "later data" in stores.fit_family(until=first_day)["4"].kept_back
    assert stores.read_versions() == {1: 2, 2: 2}
    assert list_states(registry) == states | {"4": ("pending", None)}


def test_a_trial_with_other_columns_leaves_the_views_as_they_are(workspace):
    stores = Stores(workspace)
    stores.fit_family()
    fit_groups(workspace.client, stores.spec.replace(refresh={"publish": "never"}, where="id < 1003"), by="id")
    assert stores.read_versions() == {1: 1, 2: 1, 3: 1}


def test_a_model_with_the_name_of_a_family_is_pruned_and_deleted_alone(workspace, registry):
    stores = Stores(workspace)
    for _ in range(3):
        stores.fit_family()
    fit(workspace.client, stores.spec)
    assert registry.prune("model", keep=1) == []
    registry.delete_model("model")
    assert len(registry.versions("model")) == 9
    assert stores.read_versions() == {1: 3, 2: 3, 3: 3}


def test_listing_pruning_and_deleting_take_the_name_of_the_family(workspace, registry):
    stores = Stores(workspace)
    stores.fit_family(name="other")
    other_tables = workspace.query_column("SHOW TABLES")
    for _ in range(4):
        stores.fit_family()
    registry.publish("model:store=2", 1)
    assert [family.name for family in registry.families()] == ["model", "other"]

    assert registry.prune("model", keep=1) == [1, 2, 3]
    expected = [
        (f"model:store={store}", version) for store, version in [(1, 3), (1, 4), (2, 1), (2, 4), (3, 3), (3, 4)]
    ]
    assert [(listed.name, listed.version) for listed in registry.versions("model")] == expected
    assert (
        workspace.query_rows("SELECT DISTINCT model_name, version FROM kmeans_family_labels_model ORDER BY ALL")
        == expected
    )
    assert stores.read_versions() == {1: 4, 2: 1, 3: 4}
    assert workspace.query_column("SELECT count() FROM kmeans_runs FINAL WHERE name LIKE 'model:%'") == [len(expected)]

    registry.delete_model("model:store=3")
    assert stores.read_versions() == {1: 4, 2: 1}
    assert workspace.query_column("SELECT uniqExact(model_name) FROM kmeans_family_labels_model") == [2]

    registry.create_group_views("model:store=1")
    registry.delete_model("model")
    assert workspace.query_column("SHOW TABLES") == other_tables
    for table in ("models", "clusters", "published", "runs", "steps", "groups", "families"):
        prefixes = workspace.query_column(f"SELECT DISTINCT substring(name, 1, 5) FROM kmeans_{table}")
        assert prefixes == ["other"], table
    with pytest.raises(KMeansError, match="no family 'model'"):
        registry.groups("model")


def test_a_query_is_the_source_of_a_family(workspace):
    stores = Stores(workspace)
    stores.fit_family(source=Query(sql="SELECT * FROM data WHERE store < 3"))
    assert stores.read_versions() == {1: 1, 2: 1}


def test_a_row_that_changes_before_the_labels_of_a_table_read_in_place_gets_its_new_cluster(workspace):
    stores = Stores(workspace, execution={"read": "in_place"})
    update = "ALTER TABLE data UPDATE x = 50, y = 22 WHERE id = 2000 SETTINGS mutations_sync = 1"
    with before_statement(r"INSERT INTO \S+kmeans_models", lambda: workspace.execute_statements(update)):
        stores.fit_family()
    labels = workspace.query_rows("SELECT id, cluster FROM kmeans_group_labels_model ORDER BY id")
    assert labels == workspace.query_rows("SELECT id, x > 30 FROM data ORDER BY id")
