"""Dead shards, dead runs and live sources, without a scheduler."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import clickhouse_connect
import numpy as np
import pytest

from airflow_kmeans import Execution, KMeansError, fit
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.errors import UnavailableError
from airflow_kmeans.pipeline import fit as fit_module
from airflow_kmeans.pipeline.batch import run_stage
from airflow_kmeans.pipeline.checkpoints import load_plan, restore_fit, restore_training, resume_position
from airflow_kmeans.pipeline.identify import identify
from airflow_kmeans.pipeline.initialize import initialize
from airflow_kmeans.pipeline.iterate import iterate
from airflow_kmeans.pipeline.label import label
from airflow_kmeans.pipeline.prepare import prepare
from airflow_kmeans.pipeline.score import score
from airflow_kmeans.pipeline.select import select
from airflow_kmeans.pipeline.state import FitRequest, StoredFit
from airflow_kmeans.registry import runs
from airflow_kmeans.registry.store import Store
from airflow_kmeans.scans.skipping import drop_condensed_tables
from airflow_kmeans.scans.snapshot import take_snapshot
from tests.registry.faults import Crash, failing_at
from tests.support import reference
from tests.support.cluster import Cluster
from tests.support.scheduler import wait_for
from tests.support.tables import assert_same_model, generate_blobs

POINTS, _ = generate_blobs(600, [[0, 0], [2, 1], [1, 3]], spread=1.5)
IN_PLACE = Execution(read="in_place")
SNAPSHOT = Execution(read="snapshot")
LONG_DELAY_SECONDS = 120


def open_store(workspace, connected=True, clients=None):
    clients = clients or workspace.clients
    return Store(Connection(clients[0], shards=clients if connected else ()), workspace.database)


def prepare_training(store, spec, run_group="somegroup"):
    return run_stage(prepare, FitRequest(store, spec, None, run_group, spans_tasks=True))


def resume_training(store, run_id, positions=()):
    return restore_training(restore_fit(store, load_plan(store, run_id)), positions)


def store_model(training):
    return run_stage(lambda batch: identify(select(score(iterate(initialize(batch))))), training)


def declare_row_count(training, row_count):
    """Return `training` with a source that claims `row_count` rows, so that its scans are those of a large table."""
    return replace(training, fit=replace(training.fit, source=training.fit.source.replace(size=row_count)))


def backdate_runs(workspace):
    """Move every run's last heartbeat two days back."""
    workspace.execute_statements(
        "CREATE TABLE old ENGINE = Memory AS "
        "SELECT * REPLACE (written_at - INTERVAL 2 DAY AS written_at) FROM kmeans_runs FINAL",
        "TRUNCATE kmeans_runs",
        "INSERT INTO kmeans_runs SELECT * FROM old",
        "DROP TABLE old",
    )


@pytest.fixture(scope="module")
def nodes(start_nodes):
    """Two nodes. A test that kills one restarts it."""
    with start_nodes(count=2) as nodes:
        yield nodes


@pytest.fixture
def two_shards(nodes):
    with Cluster.from_nodes(nodes).open_workspace() as workspace:
        yield workspace


@pytest.mark.parametrize("table_setting", [0, 1])
def test_a_dead_shard_fails_the_run_despite_skip_unavailable_shards(nodes, two_shards, table_setting):
    features = two_shards.create_sharded_points(POINTS)
    two_shards.execute_statements(
        f"CREATE OR REPLACE TABLE data AS data_local ENGINE = Distributed(sharded, {two_shards.database}, data_local) "
        f"SETTINGS skip_unavailable_shards = {table_setting}"
    )
    if not table_setting:
        two_shards.client.set_client_setting("skip_unavailable_shards", 1)
    with nodes.kill_temporarily(1):
        assert two_shards.query_column("SELECT count() FROM data") == [300]
        with pytest.raises(UnavailableError, match="A shard cannot be reached"):
            two_shards.fit_model(features, k=3)
    model = two_shards.fit_model(features, k=3)
    assert (model.version, model.rows) == (1, len(POINTS))


@pytest.mark.parametrize("connected", [False, True])
def test_a_shard_that_dies_in_a_query_fails_it_and_a_later_run_removes_what_was_left(nodes, two_shards, connected):
    features = two_shards.create_sharded_points(POINTS, None if connected else np.ones(len(POINTS)))
    condition = two_shards.build_delay_condition()
    spec = two_shards.build_spec(features, k=3, where=condition, id_column="id", execution=IN_PLACE)
    store = open_store(two_shards, connected)
    stored = store_model(prepare_training(store, spec))
    two_shards.set_delay(LONG_DELAY_SECONDS)
    with ThreadPoolExecutor() as pool:
        labelling = pool.submit(run_stage, label, stored)
        wait_for(two_shards.list_running_queries, "the query")
        with nodes.kill_temporarily(1):
            with pytest.raises(UnavailableError, match="cannot be reached"):
                labelling.result()
            runs.end_runs(store, "somegroup")

    assert not two_shards.list_running_queries()
    assert bool(two_shards.list_scratch_tables()) == connected
    two_shards.set_delay(0)
    model = fit(two_shards.client, spec, shards=two_shards.clients if connected else ())
    labels = two_shards.query_column("SELECT cluster FROM kmeans_current_labels_model ORDER BY id")
    assert labels == two_shards.predict_clusters(model)
    assert two_shards.query_column("SELECT DISTINCT version FROM kmeans_labels_model") == [model.version]
    assert not two_shards.list_scratch_tables()


@pytest.mark.parametrize("connected", [False, True])
def test_labels_that_time_out_are_cancelled_and_a_retry_writes_each_once(cluster, sharded, connected):
    features = sharded.create_sharded_points(np.arange(6), None if connected else np.zeros(6))
    spec = sharded.build_spec(features, k=2, where=sharded.build_delay_condition(), id_column="id", execution=IN_PLACE)
    stored = store_model(prepare_training(open_store(sharded, connected), spec))
    sharded.nodes[2 if connected else 0].create_table("seconds UInt32", f"({LONG_DELAY_SECONDS})", "delay")

    clients = [clickhouse_connect.get_client(dsn=url, send_receive_timeout=3) for url in cluster.urls]
    fit_with_timeout = restore_fit(open_store(sharded, connected, clients), stored.fit.plan)
    with pytest.raises(UnavailableError, match="did not answer in time"):
        run_stage(label, StoredFit(fit_with_timeout, stored.model))
    assert not sharded.list_running_queries()
    # Even the shards without a delay have stored nothing.
    assert sharded.query_column("SELECT count() FROM kmeans_labels_model") == [0]

    sharded.set_delay(0)
    run_stage(label, stored)
    assert sharded.query_column("SELECT id FROM kmeans_labels_model ORDER BY id") == list(range(6))


def test_a_fit_that_is_interrupted_in_a_query_leaves_nothing_behind(cluster, sharded, monkeypatch):
    features = sharded.create_sharded_points(POINTS)
    spec = sharded.build_spec(features, k=2, where=sharded.build_delay_condition(), execution=IN_PLACE)
    clients = [clickhouse_connect.get_client(dsn=url) for url in cluster.urls]  # each has a session

    def send_sigint():
        wait_for(sharded.list_running_queries, "the query")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def iterate_with_delay(batch):
        batch.get_only().fit.scratch.create_marker("marker")
        sharded.set_delay(LONG_DELAY_SECONDS)
        threading.Thread(target=send_sigint, daemon=True).start()
        return iterate(batch)

    monkeypatch.setattr(fit_module, "iterate", iterate_with_delay)
    with pytest.raises(KeyboardInterrupt):
        fit(clients[0], spec, shards=clients)
    assert not sharded.list_running_queries()
    assert not sharded.list_scratch_tables()
    assert sharded.query_column("SELECT status FROM kmeans_runs FINAL") == ["failed"]


def test_a_retry_resumes_from_its_own_last_step_and_a_cleared_task_does_not(sharded, caplog):
    features = sharded.create_sharded_points(POINTS)
    spec = sharded.build_spec(features, init=POINTS[:3], scaling="none", moved_threshold=1, execution=IN_PLACE)
    (start,) = run_stage(initialize, prepare_training(open_store(sharded), spec)).positions

    def run_task(last_step, trajectory_number=0):
        """Return the task's last position and the number of its scans."""
        store = open_store(sharded)
        training = resume_training(store, start.run_id, [resume_position(store, start, trajectory_number)])
        caplog.clear()
        with caplog.at_level("DEBUG", "airflow_kmeans.sql"):
            (position,) = run_stage(partial(iterate, last_step=last_step), training).positions
        return position, sum(f"`{sharded.database}`.`data`" in statement for statement in caplog.messages)

    assert run_task(3)[1] == 3
    retried, retry_scan_count = run_task(5)
    cleared, cleared_scan_count = run_task(5, trajectory_number=1)
    assert (retry_scan_count, cleared_scan_count) == (2, 5)
    assert retried.moved == cleared.moved == reference.run_lloyd(POINTS, POINTS[:3], 5)[-1][1]


@pytest.mark.parametrize(("k", "row_count"), [(4, 30_000_000), (40, 5_000_000)], ids=["compiled", "not compiled"])
def test_settled_rows_are_skipped_on_the_shards_and_the_steps_are_still_lloyds(sharded, caplog, k, row_count):
    caplog.set_level("INFO")
    points, _ = generate_blobs(20_000, [[0, 0], [4, 1], [1, 5], [6, 6]], spread=2)
    settings = {"init": points[:k], "scaling": "none", "moved_threshold": 1, "max_iterations": 25}
    spec = sharded.build_spec(sharded.create_sharded_points(points), execution=IN_PLACE, **settings)
    training = run_stage(initialize, prepare_training(open_store(sharded), spec))
    prepared_tables = sharded.list_scratch_tables()
    (trajectory,) = run_stage(iterate, declare_row_count(training, row_count)).trajectories

    steps = reference.run_lloyd(points, points[:k], 25)
    assert "the next steps read only" in caplog.text
    np.testing.assert_allclose(trajectory.step.parameters, steps[-1][0], rtol=1e-9, atol=1e-9)
    moved_counts = sharded.query_column("SELECT moved FROM kmeans_steps WHERE step > 0 ORDER BY step")
    assert moved_counts == [moved_count for _, moved_count in steps]
    assert sharded.list_scratch_tables() == prepared_tables


def test_a_retry_drops_only_the_condensed_tables_of_its_own_k(sharded):
    points, _ = generate_blobs(20_000, [[0, 0], [4, 1], [1, 5], [6, 6]], spread=2)
    features = sharded.create_sharded_points(points)
    settings = {"init": points[:40], "scaling": "none", "moved_threshold": 1, "max_iterations": 25}
    spec = sharded.build_spec(features, execution=IN_PLACE, **settings)
    training = run_stage(initialize, prepare_training(open_store(sharded), spec))
    prepared_tables = sharded.list_scratch_tables()
    with pytest.raises(Crash), failing_at("DROP TABLE"):
        run_stage(iterate, declare_row_count(training, 5_000_000))
    leftover_tables = sharded.list_scratch_tables()

    drop_condensed_tables(training.fit.scratch, 4)
    assert sharded.list_scratch_tables() == leftover_tables != prepared_tables
    drop_condensed_tables(training.fit.scratch, 40)
    assert sharded.list_scratch_tables() == prepared_tables


def test_a_source_that_takes_inserts_gives_sizes_and_an_sse_of_the_same_rows(sharded, monkeypatch):
    features = sharded.create_sharded_points(POINTS)
    added_points = [(14.0, -3.0), (21.0, -3.0), (28.0, -3.0)]

    def insert_and_iterate(batch):
        for node, point in zip(sharded.nodes, added_points, strict=True):
            node.execute_statements(f"INSERT INTO data_local (x0, x1) VALUES {point}")
        return iterate(batch)

    monkeypatch.setattr(fit_module, "iterate", insert_and_iterate)
    model = sharded.fit_model(features, k=[2, 3, 4], scaling="none", execution=IN_PLACE)

    points = np.vstack([POINTS, added_points])
    assert (model.rows, model.rows_changed) == (603, True)
    assert list(model.sizes) == np.bincount(reference.find_nearest(points, model.centroids)).tolist()
    assert model.sse == pytest.approx(reference.compute_sse(points, model.centroids), rel=1e-9)


def test_concurrent_runs_of_one_model_do_not_mix(cluster, sharded):
    features = sharded.create_sharded_points(POINTS)

    def fit_with_new_clients(k):
        clients = [cluster.create_client(node) for node in range(len(cluster.urls))]
        return fit(clients[0], sharded.build_spec(features, k=k, id_column="id"), shards=clients)

    with ThreadPoolExecutor() as pool:
        models = list(pool.map(fit_with_new_clients, [2, 3, 4]))
    assert ([model.k for model in models], len({model.version for model in models})) == ([2, 3, 4], 3)
    points = reference.standardize_points(POINTS)
    for model in models:
        query = f"SELECT cluster FROM kmeans_labels_model WHERE version = {model.version} ORDER BY id"
        indexes = reference.find_nearest(points, model.scaled_centroids)
        assert sharded.query_column(query) == [model.cluster_ids[index] for index in indexes]
        assert model.sse == pytest.approx(reference.compute_sse(points, model.scaled_centroids))
    (published,) = sharded.query_column("SELECT DISTINCT version FROM kmeans_current_labels_model")
    assert sharded.query_column("SELECT DISTINCT version FROM kmeans_current_clusters_model") == [published]
    assert published in {model.version for model in models if model.published}
    assert not sharded.list_scratch_tables()


def test_a_later_run_ends_the_queries_and_tables_of_a_dead_run_and_spares_a_live_one(cluster, sharded):
    features = sharded.create_sharded_points(POINTS)
    spec = sharded.build_spec(features, k=2, where=sharded.build_delay_condition(), execution=IN_PLACE)

    def start_run(run_group):
        store = open_store(sharded, clients=[cluster.create_client(node) for node in range(3)])
        return run_stage(initialize, prepare_training(store, spec, run_group))

    dead, live = start_run("dead"), start_run("live")
    sharded.set_delay(LONG_DELAY_SECONDS)
    with ThreadPoolExecutor() as pool:
        tasks = [pool.submit(run_stage, iterate, training) for training in (dead, live)]
        try:
            wait_for(lambda: len(sharded.list_running_queries()) == 2, "a query of each run")
            sharded.set_delay(0)
            backdate_runs(sharded)
            with runs.keep_alive(live.fit.store, "live", 0.5):
                recent_runs = "SELECT 1 FROM kmeans_runs WHERE written_at > now() - 3600"
                wait_for(lambda: sharded.query_rows(recent_runs), "a heartbeat")
            fit(sharded.client, spec, shards=sharded.clients)
            assert {table.removeprefix("kmeans_scratch_")[:4] for table in sharded.list_scratch_tables()} == {"live"}
            assert len(sharded.list_running_queries()) == 1
            assert [task.done() for task in tasks] == [True, False]
        finally:
            for training in (dead, live):
                training.fit.db.cancel()

    statuses = dict(sharded.query_rows("SELECT run_id, status FROM kmeans_runs FINAL"))
    assert (statuses[dead.fit.plan.run_id], statuses[live.fit.plan.run_id]) == ("failed", "running")


@pytest.mark.parametrize("loss", ["cleanup", "a shard's rows"])
def test_a_task_rebuilds_a_lost_snapshot(sharded, loss):
    spec = sharded.build_spec(sharded.create_sharded_points(POINTS), k=3, execution=SNAPSHOT)
    store = open_store(sharded)
    prepared = prepare_training(store, spec).fit
    if loss == "cleanup":
        runs.end_runs(store, "somegroup")
    else:
        sharded.nodes[1].execute_statements(f"TRUNCATE {prepared.source.location.local}")
    training = resume_training(store, prepared.plan.run_id)
    assert sharded.query_column(f"SELECT count() FROM {training.fit.source.location.table}") == [len(POINTS)]
    expected = fit(sharded.client, spec.replace(name="other", execution=Execution()))
    assert_same_model(store_model(training).model, expected)


def test_a_task_refuses_changed_rows_even_if_a_killed_task_has_copied_them(sharded):
    store = open_store(sharded)
    spec = sharded.build_spec(sharded.create_sharded_points(POINTS), k=3, execution=SNAPSHOT)
    prepared = prepare_training(store, spec).fit
    runs.end_runs(store, "somegroup")
    sharded.nodes[2].execute_statements("ALTER TABLE data_local UPDATE x0 = 9 WHERE id = 2 SETTINGS mutations_sync = 1")
    take_snapshot(prepared.scratch, prepared.plan.origin)
    with pytest.raises(KMeansError, match=r"rows of .* have changed since"):
        resume_training(store, prepared.plan.run_id)
    assert not sharded.list_scratch_tables()


def test_results_are_not_stored_in_a_database_that_a_restart_would_empty(sharded):
    sharded.execute_statements(f"CREATE DATABASE {sharded.database}_memory ENGINE = Memory")
    with pytest.raises(KMeansError, match="has the engine Memory"):
        sharded.fit_model(sharded.create_points_table([1, 2, 9]), k=2, database=f"{sharded.database}_memory")
    sharded.execute_statements(f"DROP DATABASE {sharded.database}_memory")


def test_an_interrupt_between_two_queries_fails_the_next_and_allows_cleanup(cluster):
    db = Connection(cluster.create_client())
    db.interrupt()
    with pytest.raises(UnavailableError, match="told to stop"):
        db.query_row("SELECT 1 AS value")
    assert db.query_row("SELECT 1 AS value") == {"value": 1}


def test_cancelling_on_the_initiator_alone_ends_the_query_on_every_shard(cluster, sharded):
    db = Connection(cluster.create_client())
    slow_query = "SELECT sum(sleep(0.1) + number) AS n FROM cluster(sharded, numbers(1000))"
    processes = f"SELECT 1 FROM system.processes WHERE startsWith(initial_query_id, 'kmeans-{db.owner}')"
    with ThreadPoolExecutor() as pool:
        query = pool.submit(db.query_row, slow_query, {"max_block_size": 1, "max_threads": 1})
        wait_for(lambda: all(node.query_rows(processes) for node in sharded.nodes), "the query on every shard")
        db.cancel()
        with pytest.raises(UnavailableError, match="cancelled"):
            query.result()
    wait_for(lambda: not any(node.query_rows(processes) for node in sharded.nodes), "the shards to stop", 30)
