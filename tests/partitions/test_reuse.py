"""A refit reads only the partitions that are new, and reaches what a run on all rows does."""

import logging

import numpy as np
import pytest

from airflow_kmeans import Feature, Registry, Window
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.period import resolve_period
from airflow_kmeans.pipeline.freshness import measure_freshness
from airflow_kmeans.registry.store import Store
from tests.partitions.events import (
    COLUMNS,
    build_events_sql,
    build_spec,
    create_events,
    fit_and_compare,
    fit_until,
    get_time,
    insert_events,
)
from tests.support.cluster import Cluster
from tests.support.dag_runs import run_dag_with_spec

small = pytest.mark.usefixtures("reuse_small_tables")
DIRTY_FEATURES = [
    Feature(expression="if(id % 40 = 0, NULL, x)"),
    Feature(expression="exp(y / 4)", log=True),
    Feature(expression="toString(x > 12)"),
]


def insert_shifted_rows(workspace, day_index, row_count, x="x", y="y"):
    events = build_events_sql(day_index, rows_per_day=row_count, seed=7)
    workspace.execute_statements(f"INSERT INTO data SELECT ts, id, {x} AS a, {y} AS b FROM ({events})")


@small
@pytest.mark.parametrize(
    "settings",
    [
        {"k": range(2, 6)},
        {"algorithm": "gaussian"},
        {"algorithm": "prototypes", "features": DIRTY_FEATURES},
        {"distance": "manhattan"},
        {"distance": "cosine"},
        {"features": DIRTY_FEATURES, "where": "id % 7 != 0"},
        {"features": DIRTY_FEATURES, "missing": "fill"},
        {"features": [Feature(expression="[x, y]")], "weight": "w"},
        {"outliers": "drop", "features": ["x", Feature(expression="if(id % 500 = 0, 1000, y)")]},
    ],
    ids=lambda settings: " ".join(map(str, settings)),
)
def test_one_more_day_gives_the_model_of_a_run_on_all_rows(workspace, settings):
    create_events(workspace, 9, columns=f"{COLUMNS}, w UInt8 MATERIALIZED id % 9")
    spec = build_spec(workspace, **settings)
    fit_and_compare(workspace, spec, 8)
    model = fit_and_compare(workspace, spec, 9)
    expected = Registry(workspace.client, workspace.database).load("reference")

    assert model.partition_reuse.describe() == "Partitions: 7 reused, 1 read. New: 1."
    assert model.drift.flows == expected.drift.flows
    assert model.log_likelihood == pytest.approx(expected.log_likelihood)
    np.testing.assert_allclose(model.outlier_distances, expected.outlier_distances, rtol=0.05)
    if expected.log_feature_means is not None:
        np.testing.assert_allclose(model.log_feature_means, expected.log_feature_means)
    scores = [
        next(item for item in each.candidates if item.k == each.k).calinski_harabasz for each in (model, expected)
    ]
    assert scores[0] == pytest.approx(scores[1], rel=0.05)


@small
@pytest.mark.slow
def test_ward_measures_its_partitions_in_the_first_run_that_keeps_its_clusters(workspace):
    create_events(workspace, 10)
    spec = build_spec(workspace, algorithm="ward")
    assert [fit_and_compare(workspace, spec, day).partition_reuse.reused_count for day in (8, 9, 10)] == [0, 0, 7]


@small
def test_a_growing_table_needs_no_window(workspace, caplog):
    create_events(workspace, 8)
    spec = build_spec(workspace, window=None)
    fit_and_compare(workspace, spec, 8)
    insert_events(workspace, 8)
    with caplog.at_level(logging.INFO, "airflow_kmeans"):
        assert fit_and_compare(workspace, spec, 9).rows == 2700
    assert "Partitions: 8 reused, 1 read. New: 1." in caplog.messages


@small
def test_monthly_partitions_of_dates_are_reused_between_the_edges_and_keep_their_daily_totals(workspace):
    columns = COLUMNS.replace("DateTime('UTC')", "Date")
    create_events(
        workspace, 75, columns=columns, engine="MergeTree PARTITION BY toYYYYMM(ts) ORDER BY id", rows_per_day=40
    )
    workspace.execute_statements("ALTER TABLE data DELETE WHERE ts = '2024-02-10' SETTINGS mutations_sync = 2")
    spec = build_spec(workspace, window=Window(column="ts", lookback="60 days"))
    fit_and_compare(workspace, spec, 70)
    model = fit_and_compare(workspace, spec, 71)
    assert model.partition_reuse.describe() == "Partitions: 1 reused, 2 read. Cut by the window's edges: 2."
    assert [str(first) for first, _ in model.batch.days.gaps] == ["2024-02-10"]


@small
def test_runs_at_any_time_of_day_reuse_partitions_and_see_no_gap(workspace):
    create_events(workspace)
    spec = build_spec(workspace)
    models = [fit_and_compare(workspace, spec, day) for day in (8.1, 9.9, 10.45, 11.55)]
    assert [model.partition_reuse.reused_count for model in models] == [0, 6, 6, 6]
    assert not any(model.batch.days.gaps for model in models)


@small
def test_a_model_of_categories_alone_reuses_partitions(workspace):
    create_events(workspace, 9)
    features = [Feature(expression=expression) for expression in ("toString(x > 12)", "toString(y > 5)")]
    spec = build_spec(workspace, features, algorithm="prototypes")
    assert [fit_and_compare(workspace, spec, day).partition_reuse.reused_count for day in (8, 8, 9)] == [0, 0, 7]


@small
def test_a_filter_that_matches_only_the_new_partition_fits_its_rows(workspace):
    create_events(workspace, 9)
    spec = build_spec(workspace, where="toDayOfMonth(ts) IN (1, 9)")
    fit_and_compare(workspace, spec, 8)
    assert fit_and_compare(workspace, spec, 9).rows == 300


@small
def test_a_day_in_other_units_is_rejected(workspace):
    create_events(workspace, 8)
    spec = build_spec(workspace, ["x", "y", Feature(expression="z", weight=0.001)])
    workspace.execute_statements("ALTER TABLE data ADD COLUMN z Float64 DEFAULT 1 + id % 5")
    fit_until(workspace, spec, 8)
    workspace.execute_statements(f"INSERT INTO data SELECT *, (1 + id % 5) / 100 FROM ({build_events_sql(8)})")
    model = fit_until(workspace, spec, 9)
    assert model.partition_reuse.reused_count == 7
    assert model.is_rejected
    assert "on 2024-01-09, as in other units" in model.kept_back


@small
def test_pruning_and_deleting_remove_the_aggregates(workspace):
    create_events(workspace)
    spec = build_spec(workspace)
    models = [fit_until(workspace, spec, day) for day in (8, 9, 10, 11)]
    registry = Registry(workspace.client, workspace.database)
    assert registry.prune(spec.name, keep=1) == [1, 2]
    stored_runs = workspace.query_column("SELECT DISTINCT run_id FROM kmeans_partitions")
    assert sorted(stored_runs) == sorted(model.run_id for model in models[2:])
    assert fit_until(workspace, spec, 12).partition_reuse.reused_count == 7
    registry.delete_model(spec.name)
    assert workspace.query_column("SELECT count() FROM kmeans_partitions") == [0]


@small
def test_the_tasks_of_a_dag_store_and_reuse_the_aggregates_and_label_every_row(workspace, load_dag):
    create_events(workspace, 8)
    spec = build_spec(workspace, window=None, id_column="id", execution={"read": "in_place"})
    assert run_dag_with_spec(load_dag("whole"), spec).state == "success"
    insert_events(workspace, 8)
    assert run_dag_with_spec(load_dag("whole"), spec).state == "success"
    model = Registry(workspace.client, workspace.database).load(spec.name)
    assert (model.version, model.partition_reuse.reused_count) == (2, 8)
    query = "SELECT count() FROM kmeans_current_labels_model GROUP BY cluster ORDER BY cluster"
    assert workspace.query_column(query) == model.sizes


@small
def test_a_shard_that_changes_one_partition_has_it_read_on_all_shards(sharded):
    for seed, node in enumerate(sharded.nodes):
        create_events(node, 9, "data_local", rows_per_day=100, seed=seed)
    sharded.create_distributed_table()
    spec = build_spec(sharded)
    fit_and_compare(sharded, spec, 8)
    sharded.nodes[2].execute_statements(
        "ALTER TABLE data_local UPDATE x = x + 0.1 WHERE ts = '2024-01-04 00:00:00' SETTINGS mutations_sync = 2"
    )
    reuse = fit_and_compare(sharded, spec, 9).partition_reuse
    assert reuse.describe() == "Partitions: 6 reused, 2 read. Changed, or not proven unchanged: 1. New: 1."


@small
def test_a_partition_is_read_if_any_replica_has_changed_it(sharded):
    for node in sharded.nodes:
        create_events(node, 8, "data_local")
    sharded.create_distributed_table(cluster="replicated")
    spec = build_spec(sharded)
    fit_until(sharded, spec, 8)
    sharded.nodes[2].execute_statements(
        "ALTER TABLE data_local UPDATE x = x + 0.1 WHERE ts = '2024-01-04 00:00:00' SETTINGS mutations_sync = 2"
    )
    assert fit_until(sharded, spec, 8).partition_reuse.reused_count == 7


@small
@pytest.mark.slow
def test_a_replica_that_is_down_makes_the_run_scan_the_other(start_nodes):
    with start_nodes(count=2) as nodes, Cluster.from_nodes(nodes).open_workspace() as sharded:
        for node in sharded.nodes:
            create_events(node, 8, "data_local")
        sharded.create_distributed_table(cluster="replicated")
        spec = build_spec(sharded)
        first = fit_until(sharded, spec, 8)
        with nodes.kill_temporarily(1):
            second = fit_until(sharded, spec, 8)
    assert (second.partition_reuse.reused_count, second.sizes) == (0, first.sizes)


def test_the_sensor_and_the_refit_read_little_on_shards(sharded):
    rows_per_day = 45_000
    for seed, node in enumerate(sharded.nodes):
        create_events(node, 40, "data_local", rows_per_day=rows_per_day // 3, seed=seed)
    sharded.create_distributed_table()
    spec = build_spec(sharded, window=Window(column="ts", lookback="39 days"))

    def count_rows_read():
        return sharded.read_query_log("sum(read_rows)", f"has(tables, '{sharded.database}.data')")[0][0][0]

    def measure_fresh_rows(day_index):
        period = resolve_period(spec.window, None, get_time(day_index))
        freshness = measure_freshness(Store(Connection(sharded.client)), spec, period)
        return freshness.rows, freshness.fresh_rows, freshness.repeat

    window_rows = 39 * rows_per_day
    fit_until(sharded, spec, 39)
    after_fit = count_rows_read()
    assert 2 * window_rows <= after_fit <= 2.3 * window_rows
    assert measure_fresh_rows(39) == (window_rows, 0, True)
    assert measure_fresh_rows(40) == (window_rows, rows_per_day, False)
    after_sensor = count_rows_read()
    assert after_sensor - after_fit < 2.1 * rows_per_day
    model = fit_until(sharded, spec, 40)
    assert model.partition_reuse.reused_count == 38
    assert count_rows_read() - after_sensor < 2 * rows_per_day + 350_000

    insert_events(sharded.nodes[1], 20, table="data_local", rows_per_day=7, seed=9)
    assert measure_fresh_rows(40) == (window_rows + 7, 7, False)


def test_a_new_segment_in_the_fresh_rows_gets_a_cluster(workspace):
    create_events(workspace, 20, rows_per_day=30_000)
    spec = build_spec(workspace, window=None, k=range(3, 6))
    assert fit_until(workspace, spec, 20).k == 3
    insert_events(workspace, 20, rows_per_day=30_000)
    insert_shifted_rows(workspace, 20, 6000, x="x % 2", y="y % 2 + 20")
    model = fit_until(workspace, spec, 21)
    assert (model.k, min(model.sizes)) == (4, 6000)
    assert model.partition_reuse.describe().startswith("Partitions: 0 reused, 21 read. A sample suggests a refit")


@pytest.mark.slow
def test_a_segment_that_grows_by_a_little_each_day_is_noticed_when_a_run_on_all_rows_notices_it(workspace):
    """Each day's part of it is a small part of its own, which the sampled granules can miss."""
    create_events(workspace, 20, rows_per_day=30_000)
    workspace.execute_statements("SYSTEM STOP MERGES data")
    spec = build_spec(workspace, window=None, k=4)
    fit_and_compare(workspace, spec, 20)
    models = []
    for day_index in range(20, 23):
        insert_events(workspace, day_index, rows_per_day=30_000)
        insert_shifted_rows(workspace, day_index, 230, x="x % 2 + 8", y="y % 2 + 16")
        models.append(fit_and_compare(workspace, spec, day_index + 1))
    assert models[0].partition_reuse.reused_count == 20
    assert [model.clusters_kept for model in models] == [True, True, False]
