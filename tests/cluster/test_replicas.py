"""Results are right whichever replica answers: on a simulator that lags, or on real ones that a variable names."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime

import numpy as np
import pytest
from clickhouse_connect.driver.exceptions import DatabaseError

from airflow_kmeans import Execution, Refresh, Registry, Window, fit, predict, track_group_means
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.server import create_server_client
from airflow_kmeans.pipeline import fit as fitting
from airflow_kmeans.pipeline.batch import run_stage
from airflow_kmeans.pipeline.checkpoints import restore_fit
from airflow_kmeans.pipeline.label import label
from airflow_kmeans.pipeline.state import StoredFit
from airflow_kmeans.registry.store import Store
from tests.support import reference
from tests.support.cluster import get_real_replicas_url
from tests.support.replicas import open_replicated_workspace, simulate_replicas
from tests.support.scheduler import wait_for

ROW_COUNT = 90


@pytest.fixture(scope="module")
def two_nodes(shared_nodes):
    return shared_nodes.take_first(2)


@pytest.fixture
def replicas(request):
    with ExitStack() as stack:
        url = get_real_replicas_url() or stack.enter_context(
            simulate_replicas(request.getfixturevalue("two_nodes"), f"test_{uuid.uuid4().hex[:8]}", request.param)
        )
        yield stack.enter_context(open_replicated_workspace(url))


each_engine = pytest.mark.parametrize("replicas", ["Shared", "Replicated"], indirect=True)


class Cycles:
    """Adds rows, fits, publishes, predicts and rolls back, and checks all that a reader sees against NumPy."""

    def __init__(self, replicas, monkeypatch):
        self.data = replicas
        self.monkeypatch = monkeypatch
        self.registry = Registry(replicas.client)
        self.points = np.empty((0, 2))
        self.models = {}
        replicas.create_replicated_table("data", "id UInt32, shop UInt8, x Float64, y Float64")
        replicas.create_replicated_table("delay", "second UInt8")
        self.add_rows(ROW_COUNT)
        self.means = [
            track_group_means(
                replicas.client,
                f"means_{incremental}",
                source="data",
                group_by="shop",
                features="x",
                incremental=incremental,
            )
            for incremental in (False, True)
        ]
        self.published = self.fit_model(2)

    def add_rows(self, count):
        ids = np.arange(len(self.points), len(self.points) + count)
        new = np.column_stack([ids % 3 * 10, ids % 2 * 7]) + np.random.default_rng(ids[0]).random((count, 2))
        rows = (f"({id_}, {id_ % 4}, {x}, {y})" for id_, (x, y) in zip(ids, new.tolist(), strict=True))
        self.data.insert_rows("data", f"VALUES {', '.join(rows)}")
        self.points = np.vstack([self.points, new])

    def fit_model(self, k):
        delay = f"sleep((SELECT count() FROM {self.data.database}.delay)) = 0"
        settings = {"scaling": "none", "id_column": "id", "where": delay, "execution": Execution(read="in_place")}
        spec = self.data.build_spec(["x", "y"], k=k, refresh=Refresh(publish="always"), **settings)
        model = fit(create_server_client(self.data.url), spec)
        assert model.version not in self.models
        assert model.rows == len(self.points)
        assert model.sse == pytest.approx(reference.compute_sse(self.points, model.centroids))
        self.models[model.version] = model
        return model

    def run_overlapping(self, attempt):
        """Make two attempts, the second while the first one's insert still runs and is never cancelled."""
        sleeping = "SELECT 1 FROM system.processes WHERE query_kind = 'Insert' AND query LIKE '%sleep(%'"
        self.data.insert_rows("delay", "SELECT 1")
        with ThreadPoolExecutor() as pool:
            first = pool.submit(attempt)
            wait_for(lambda: first.done() or self.data.query_rows(sleeping), "the first insert", interval=0.01)
            time.sleep(0.1)
            self.data.execute_statements("TRUNCATE TABLE delay")
            attempt()
            first.result()

    def label_twice(self, batch):
        stored = batch.get_only()

        def label_in_new_task():
            store = Store(Connection(create_server_client(self.data.url)), self.data.database)
            run_stage(label, StoredFit(restore_fit(store, stored.fit.plan), stored.model))

        self.run_overlapping(label_in_new_task)
        return batch

    def run_cycle(self, number):
        before = self.published
        self.add_rows(3)
        if number % 5 == 0:
            with ThreadPoolExecutor() as pool:
                concurrent_versions = [entry.version for entry in pool.map(self.fit_model, [2, 3])]
            assert self.registry.load("model").version in concurrent_versions
            model = self.models[max(concurrent_versions)]
            self.registry.publish("model", before.version)
            self.registry.publish("model", model.version)
        else:
            with self.monkeypatch.context() as patch:
                if number % 5 == 1:
                    patch.setattr(fitting, "label", self.label_twice)
                model = self.fit_model(2 + number % 3)
        assert [entry.version for entry in self.registry.versions("model")] == list(range(1, model.version + 1))
        self.check_published(model)

        def write_predictions():
            assert predict(create_server_client(self.data.url), model, into="predicted").rows == len(self.points)

        if number % 5 == 1:
            self.run_overlapping(write_predictions)
        else:
            write_predictions()
        assert self.data.query_latest_rows(
            "SELECT id, kmeans_cluster FROM predicted ORDER BY id"
        ) == self.compute_labels(model)
        assert self.registry.roll_back("model").version == before.version
        self.check_published(before)
        self.published = self.registry.publish("model", model.version) if number % 2 else before
        self.check_means()

    def compute_labels(self, model):
        return list(enumerate(np.array(model.cluster_ids)[reference.find_nearest(self.points, model.centroids)]))

    def check_published(self, model):
        read, labels = self.data.query_rows, self.compute_labels(model)
        assert self.registry.load("model").version == model.version
        assert read("SELECT id, cluster FROM kmeans_current_labels_model ORDER BY id") == labels[: model.rows]
        current_history = read("SELECT id, cluster FROM kmeans_label_history_model WHERE valid_to IS NULL ORDER BY id")
        assert current_history == labels[: model.rows]
        assert read("SELECT id, kmeans_cluster FROM kmeans_current_rows_model ORDER BY id") == labels
        sizes = read("SELECT cluster, size FROM kmeans_current_clusters_model ORDER BY cluster")
        assert sizes == list(zip(model.cluster_ids, model.sizes, strict=True))

    def check_means(self):
        self.add_rows(1)
        expected = [self.points[shop::4, 0].mean() for shop in range(4)]
        for view in self.means:
            assert self.data.query_column(f"SELECT x FROM {view} ORDER BY shop") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("replicas", "count"),
    [("Replicated", 2), pytest.param("Shared", 50, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])],
    indirect=["replicas"],
)
def test_cycles_are_right_with_racing_runs_and_overtaken_attempts(replicas, monkeypatch, count):
    cycles = Cycles(replicas, monkeypatch)
    for number in range(count):
        cycles.run_cycle(number)
    assert cycles.registry.prune("model", keep=1)
    kept = [(entry.version,) for entry in cycles.registry.versions("model")]
    assert replicas.query_latest_rows("SELECT DISTINCT version FROM kmeans_labels_model ORDER BY 1") == kept
    cycles.check_published(cycles.published)
    assert not replicas.list_scratch_tables()


@each_engine
def test_a_replacing_source_is_read_with_final_into_a_snapshot_and_its_id_may_widen(replicas):
    replicas.create_replicated_table("data", "id UInt8, x Float64", "ReplacingMergeTree ORDER BY id")
    replicas.insert_rows("data", "SELECT number, 1000 FROM numbers(4)")
    replicas.insert_rows("data", "SELECT number, [0, 1, 10, 11][number + 1] FROM numbers(4)")
    replicas.create_replicated_table("wider", "id UInt32, x Float64")
    replicas.insert_rows("wider", "SELECT number + 1000, [0, 1, 10, 11][number + 1] FROM numbers(4)")
    settings = {"k": 2, "scaling": "none", "id_column": "id", "execution": Execution(read="snapshot")}

    assert replicas.fit_model(["x"], **settings).centroids.tolist() == [[0.5], [10.5]]
    replicas.fit_model(["x"], source="wider", **settings)
    ids = replicas.query_latest_rows("SELECT version, min(id), count() FROM kmeans_labels_model GROUP BY 1 ORDER BY 1")
    assert ids == [(1, 0, 4), (2, 1000, 4)]


@each_engine
def test_days_of_one_week_that_are_predicted_at_once_and_again_all_stay(replicas):
    replicas.create_replicated_table("data", "id UInt8, x Float64, time DateTime('UTC')")
    replicas.insert_rows(
        "data", "SELECT number, number % 2, toDateTime('2024-01-01', 'UTC') + number * 21600 FROM numbers(12)"
    )
    model = replicas.fit_model(["x"], k=2, id_column="id")

    def write_predictions(day):
        period = {"since": datetime(2024, 1, day, tzinfo=UTC), "until": datetime(2024, 1, day + 1, tzinfo=UTC)}
        return predict(
            create_server_client(replicas.url), model, into="days", window=Window(column="time"), **period
        ).rows

    with ThreadPoolExecutor() as pool:
        assert [*pool.map(write_predictions, [1, 2, 3]), write_predictions(2)] == [4] * 4
    assert replicas.query_latest_rows("SELECT id, kmeans_cluster FROM days ORDER BY id") == [
        (id_, id_ % 2) for id_ in range(12)
    ]


@pytest.mark.skipif(bool(get_real_replicas_url()), reason="it tests the simulator")
@pytest.mark.parametrize("replicas", ["Shared"], indirect=True)
def test_the_simulator_lags_unless_a_read_asks_for_the_latest_rows(replicas):
    replicas.create_replicated_table("data", "n UInt8")
    replicas.insert_rows("data", "SELECT 1")
    assert {replicas.query_rows("SELECT count() FROM data")[0] for _ in range(12)} == {(0,), (1,)}
    assert {replicas.query_latest_rows("SELECT count() FROM data")[0] for _ in range(12)} == {(1,)}


@pytest.mark.skipif(bool(get_real_replicas_url()), reason="it tests the simulator")
@pytest.mark.parametrize("replicas", ["Replicated"], indirect=True)
def test_the_simulator_deduplicates_blocks_and_tracks_the_last_quorum_part(replicas):
    replicas.create_replicated_table("data", "n UInt8")
    replicas.insert_rows("data", "SELECT 1")
    replicas.insert_rows("data", "SELECT 1")
    assert replicas.query_latest_rows("SELECT count() FROM data") == [(1,)]
    replicas.execute_statements("INSERT INTO data SELECT 2")
    with pytest.raises(DatabaseError, match="after its last quorum part"):
        replicas.query_latest_rows("SELECT count() FROM data")
