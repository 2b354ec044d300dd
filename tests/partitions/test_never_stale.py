"""What a run reuses after each change, and the reason that it gives for the rest."""

from contextlib import contextmanager

import pytest

from airflow_kmeans import Execution, Feature, Query, Refresh
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.errors import UnavailableError
from airflow_kmeans.pipeline import incremental
from airflow_kmeans.scans.determinism import NONDETERMINISTIC_NAMES
from airflow_kmeans.scans.partitions import list_partitions
from airflow_kmeans.scans.source import open_training_source
from tests.partitions.events import (
    COLUMNS,
    ENGINE,
    build_events_sql,
    build_spec,
    create_events,
    fit_and_compare,
    fit_until,
    get_partition_id,
    insert_events,
)

pytestmark = pytest.mark.usefixtures("reuse_small_tables")


def query_cluster_sizes(workspace, model):
    condition = model.period.build_condition("DateTime")
    query = f"SELECT count() FROM data WHERE {condition} GROUP BY {model.cluster_sql()} AS cluster ORDER BY cluster"
    return workspace.query_column(query)


def create_unmerged_events(workspace, **options):
    """Create eight days, of which the newest has two parts with the table's highest block numbers."""
    create_events(workspace, 7, **options)
    workspace.execute_statements("SYSTEM STOP MERGES data")
    insert_newest_day(workspace, seed=1)


def insert_newest_day(workspace, seed):
    for offset in (0, 1):
        insert_events(workspace, 7, rows_per_day=150, seed=seed + offset)


def merge_newest_day(workspace):
    workspace.execute_statements("SYSTEM START MERGES data", f"OPTIMIZE TABLE data PARTITION {get_partition_id(7)}")


def list_parts(workspace):
    condition = f"database = currentDatabase() AND table = 'data' AND partition_id = '{get_partition_id(7)}'"
    return workspace.query_column(f"SELECT name FROM system.parts WHERE {condition} AND active ORDER BY name")


@contextmanager
def run_before_profile_scan(workspace, monkeypatch, statement):
    """Inside the block, a run executes `statement` between listing the partitions and its first scan."""
    profile_rows = incremental.profile_rows

    def execute_and_profile(*arguments):
        workspace.execute_statements(statement)
        return profile_rows(*arguments)

    with monkeypatch.context() as context:
        context.setattr(incremental, "profile_rows", execute_and_profile)
        yield


def test_a_merged_partition_is_reused(workspace):
    create_unmerged_events(workspace)
    spec = build_spec(workspace)
    first = fit_until(workspace, spec, 8)
    merge_newest_day(workspace)
    assert len(list_parts(workspace)) == 1
    second = fit_until(workspace, spec, 8)
    assert second.partition_reuse.describe() == "Partitions: 8 reused, 0 read."
    assert (second.sizes, second.fingerprint) == (first.sizes, first.fingerprint)


def test_a_reload_under_the_same_block_numbers_is_read(workspace):
    create_unmerged_events(workspace)
    spec = build_spec(workspace)
    fit_until(workspace, spec, 8)
    names = list_parts(workspace)
    workspace.execute_statements(
        "SYSTEM START MERGES data",
        f"ALTER TABLE data DETACH PARTITION {get_partition_id(7)}",
        "ALTER TABLE data DROP DETACHED PARTITION ALL SETTINGS allow_drop_detached = 1",
        "DETACH TABLE data",
        "ATTACH TABLE data",
        "SYSTEM STOP MERGES data",
    )
    insert_newest_day(workspace, seed=5)
    assert list_parts(workspace) == names
    merge_newest_day(workspace)
    model = fit_until(workspace, spec, 8)
    assert model.partition_reuse.describe() == "Partitions: 7 reused, 1 read. Changed, or not proven unchanged: 1."
    assert model.sizes == query_cluster_sizes(workspace, model)


def test_a_column_ttl_changes_rows_in_a_merge(workspace):
    columns = f"{COLUMNS}, bonus Float64 TTL ts + INTERVAL 1 DAY"
    create_events(workspace, 7, columns=columns)
    workspace.execute_statements("SYSTEM STOP MERGES data")
    for seed in (1, 2):
        workspace.execute_statements(f"INSERT INTO data SELECT *, 0.2 FROM ({build_events_sql(7, seed=seed)})")
    spec = build_spec(workspace, ["x", Feature(expression="y + bonus")])
    first = fit_and_compare(workspace, spec, 8)
    merge_newest_day(workspace)
    assert fit_and_compare(workspace, spec, 8).fingerprint != first.fingerprint


def test_rows_that_change_during_the_scan_are_read_again(workspace, monkeypatch):
    """The partition changes after its parts are listed, and gets those parts back before the next run."""
    create_events(workspace, 8)
    workspace.execute_statements("CREATE TABLE original AS data", "CREATE TABLE other AS data")
    replace_partition = f"ALTER TABLE {{}} REPLACE PARTITION {get_partition_id(3)} FROM {{}}".format
    workspace.execute_statements(replace_partition("original", "data"))
    insert_events(workspace, 3, table="other", seed=1)
    spec = build_spec(workspace)
    with run_before_profile_scan(workspace, monkeypatch, replace_partition("data", "other")):
        fit_until(workspace, spec, 8)
    workspace.execute_statements(replace_partition("data", "original"))
    model = fit_until(workspace, spec, 8)
    assert model.partition_reuse.reused_count == 7
    assert model.sizes == query_cluster_sizes(workspace, model)


def test_nothing_is_stored_from_a_scan_under_another_definition(workspace, monkeypatch):
    create_events(workspace, 8)
    function = f"scale_{workspace.database}"
    define_function = f"CREATE OR REPLACE FUNCTION {function} AS (value) -> value * {{}}".format
    workspace.execute_statements(define_function(1))
    spec = build_spec(workspace, ["x", Feature(expression=f"{function}(y)")])
    with run_before_profile_scan(workspace, monkeypatch, define_function(1.01)):
        fit_until(workspace, spec, 8)
    workspace.execute_statements(define_function(1))
    assert fit_until(workspace, spec, 8).partition_reuse.reused_count == 0
    workspace.execute_statements(f"DROP FUNCTION {function}")


def test_a_redefined_sql_function_is_evaluated_again(workspace):
    create_events(workspace, 8)
    function = f"shift_{workspace.database}"
    spec = build_spec(workspace, ["x", Feature(expression=f"{function}(y)")])
    reused_counts = []
    for offset in (0, 0, 0.1):
        workspace.execute_statements(f"CREATE OR REPLACE FUNCTION {function} AS (value) -> value + {offset}")
        reused_counts.append(fit_and_compare(workspace, spec, 8).partition_reuse.reused_count)
    workspace.execute_statements(f"DROP FUNCTION {function}")
    assert reused_counts == [0, 8, 0]


@pytest.mark.parametrize(
    ("table", "settings", "expected"),
    [
        ({"engine": "MergeTree ORDER BY id"}, {}, "no PARTITION BY"),
        ({"engine": "MergeTree PARTITION BY id % 4 ORDER BY id"}, {}, "does not use the window's column 'ts'"),
        ({"engine": f"Replacing{ENGINE}"}, {}, "is a ReplacingMergeTree"),
        ({}, {"source": Query(sql="SELECT * FROM data")}, "is a Query"),
        ({}, {"execution": Execution(read="snapshot")}, "snapshot"),
        ({}, {"features": ["x", Feature(expression="y + toYear(today())")]}, "the function today"),
        ({}, {"features": ["x", Feature(expression="y + _part_offset % 2")]}, "the virtual column _part_offset"),
        ({}, {"where": "id NOT IN (SELECT 5)", "execution": Execution(read="in_place")}, "a subquery"),
        ({"columns": f"{COLUMNS}, z ALIAS y + toYear(now())"}, {"features": ["x", "z"]}, "the function now"),
        (
            {"columns": f"{COLUMNS}, year DEFAULT toYear(now()), z DEFAULT y + year"},
            {"features": ["x", "z"]},
            "the function now",
        ),
    ],
)
def test_a_source_without_a_proof_stores_nothing_and_says_why(workspace, table, settings, expected):
    create_events(workspace, 8, **table)
    spec = build_spec(workspace, **settings)
    reuse = fit_until(workspace, spec, 8).partition_reuse
    assert (reuse.reused_count, reuse.scanned_count) == (0, None)
    assert expected in reuse.describe()
    assert workspace.query_column("SELECT count() FROM kmeans_partitions") == [0]


def test_a_user_who_cannot_read_the_parts_scans_all_rows(open_shop):
    create_events(open_shop(), 8)
    limited = open_shop("limited")
    spec = build_spec(limited)
    fit_until(open_shop(), spec, 8)
    model = fit_until(limited, spec, 8)
    assert model.partition_reuse.reused_count == 0
    assert "system.parts" in model.partition_reuse.describe()
    assert model.sizes == query_cluster_sizes(limited, model)


def test_a_task_that_is_stopped_while_it_lists_partitions_does_not_fall_back_to_a_scan(workspace):
    create_events(workspace, 8)
    db = Connection(workspace.client)
    spec = build_spec(workspace, window=None)
    source = open_training_source(db, spec, None)
    db.interrupt()
    with pytest.raises(UnavailableError, match="told to stop"):
        list_partitions(db, source, spec, None, None)


def test_a_mutation_that_applies_on_the_fly_prevents_reuse(open_shop):
    workspace = open_shop()
    create_events(workspace, 8)
    workspace.client.set_client_setting("apply_mutations_on_fly", 1)
    spec = build_spec(workspace, refresh=Refresh(publish="always"))
    fit_until(workspace, spec, 8)
    mutation = "ALTER TABLE data UPDATE x = x + 8 WHERE id % 20 = 0 SETTINGS mutations_sync = 0, alter_sync = 0"
    workspace.execute_statements("SYSTEM STOP MERGES data", mutation)
    model = fit_until(workspace, spec, 8)
    assert "apply_mutations_on_fly" in model.partition_reuse.describe()
    assert model.sizes == query_cluster_sizes(workspace, model)


def test_the_names_for_older_releases_cover_every_nondeterministic_function(client):
    if not client.query("SELECT 1 FROM system.columns WHERE table = 'functions' AND name = 'deterministic'").row_count:
        pytest.skip("this release does not say which functions are deterministic")
    query = "SELECT name FROM system.functions WHERE deterministic = 0 AND alias_to = ''"
    names = [name for (name,) in client.query(query).result_rows]
    assert "rand" in names
    assert " ".join(name for name in names if not NONDETERMINISTIC_NAMES.match(name)) == ""
    assert not any(map(NONDETERMINISTIC_NAMES.match, ["plus", "if", "log", "toHour", "equals", "toTimeZone", "round"]))
