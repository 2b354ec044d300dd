from datetime import datetime

import numpy as np
import pendulum
import pytest

from airflow_kmeans import Feature, KMeansError, Refresh, Registry, Window, fit
from tests.registry.faults import Crash, failing_at
from tests.registry.runs import prepare_fit
from tests.support.tables import generate_blobs


@pytest.fixture
def registry(workspace):
    return Registry(workspace.client)


def add_version(workspace, centers=((0, 0), (20, 0)), seed=0, **settings):
    points, labels = generate_blobs(100, centers, seed=seed)
    return workspace.fit_model(
        workspace.create_points_table(points[np.argsort(labels)]),  # sorted, so that most ids keep their cluster
        k=len(centers),
        id_column="id",
        **settings,
    )


def query_current_version(workspace):
    views = ["version FROM kmeans_current_labels_model", "version FROM kmeans_current_clusters_model"]
    (version,) = {
        version
        for view in [*views, "kmeans_version FROM kmeans_current_rows_model"]
        for version in workspace.query_column(f"SELECT {view}")
    }
    return version


def test_a_stored_model_reloads_whole(workspace, registry):
    workspace.create_table("time DateTime, x Float64, kind String, v Array(Float32)", "")
    workspace.execute_statements(
        "INSERT INTO data SELECT toDateTime('2024-03-09', 'UTC') + number * 900, number % 17, toString(number % 3), "
        "[number % 5, 1] FROM numbers(300)"
    )
    spec = workspace.build_spec(
        [Feature(column="x", log=True, weight=2), "kind", "v", Feature(column="time", cycle="day")],
        k=[2, 3],
        outliers="clip",
        missing="fill",
        window=Window(column="time", lookback="2 days"),
    )
    until = pendulum.datetime(2024, 3, 11, tz="America/New_York")
    fitted = fit(workspace.client, spec, until=until)
    model = registry.load("model")

    assert model.spec == spec
    assert np.isinf(model.space.low).any()
    assert np.isinf(model.space.high).any()
    assert [model.period.start.isoformat(), model.period.end.isoformat()] == [
        "2024-03-09T00:00:00-05:00",
        "2024-03-11T00:00:00-04:00",
    ]
    assert model.model_dump_json() == fitted.model_dump_json()
    window = model.period.build_condition("DateTime")
    assert (
        workspace.query_column(
            f"SELECT count() FROM data WHERE {window} GROUP BY {model.cluster_sql()} AS c ORDER BY c"
        )
        == model.sizes
    )
    (listed,) = registry.versions("model")
    assert listed.window_end.timestamp() == until.timestamp()


def test_models_and_versions_are_listed_with_the_published_one_marked(workspace, registry):
    assert registry.models() == []
    add_version(workspace)
    add_version(workspace, refresh=Refresh(publish="never"))
    add_version(workspace, name="it's `odd`", refresh=Refresh(publish="never"))

    assert [(listed.version, listed.published, listed.k, listed.rows) for listed in registry.versions("model")] == [
        (1, True, 2, 100),
        (2, False, 2, 100),
    ]
    assert [(listed.name, listed.version, listed.published) for listed in registry.models()] == [
        ("it's `odd`", 1, False),
        ("model", 1, True),
    ]
    assert isinstance(registry.models()[0].created_at, datetime)
    for call, message in [
        (lambda: registry.versions("other"), "no model 'other'. It has it's `odd`, model"),
        (lambda: registry.load("model", 0), "no version 0. Its latest versions are 1, 2"),
        (lambda: registry.publish("model", 3), "no version 3"),
        (lambda: registry.load("it's `odd`"), "no published version"),
        (lambda: registry.name_clusters("model", {5: "x"}), "no cluster 5. Its ids are 0, 1"),
        (lambda: registry.prune("model", keep=0), "keep must be 1 or more"),
    ]:
        with pytest.raises(KMeansError, match=message):
            call()


def test_rolling_back_retraces_what_was_published(workspace, registry):
    add_version(workspace)
    add_version(workspace, seed=1, refresh=Refresh(publish="never"))
    add_version(workspace, seed=2)
    assert registry.publish("model", 2).published
    assert query_current_version(workspace) == 2
    assert [(registry.roll_back("model").version, query_current_version(workspace)) for _ in range(2)] == [
        (3, 3),
        (1, 1),
    ]
    with pytest.raises(KMeansError, match="was published before version 1"):
        registry.roll_back("model")


def test_names_stay_text_reach_the_view_and_can_be_removed(workspace, registry):
    add_version(workspace)
    odd = "'); DROP TABLE data; -- {x} %s"
    registry.name_clusters("model", {0: odd, 1: "east"})
    assert registry.name_clusters("model", {1: ""}).names == {0: odd}
    assert workspace.query_rows("SELECT cluster, cluster_name FROM kmeans_current_clusters_model ORDER BY 1") == [
        (0, odd),
        (1, ""),
    ]


def test_any_two_versions_can_be_compared(workspace, registry):
    first = add_version(workspace, [(0, 0), (20, 0), (5, 20)], scaling="none")
    add_version(workspace, [(1, 0), (20, 0)], scaling="none")
    third = add_version(workspace, [(3, 0), (20, 0), (90, 90)], scaling="none")

    comparison = registry.compare("model", 1)
    assert [
        (cluster.cluster_id, cluster.share_before is None, cluster.share is None) for cluster in comparison.clusters
    ] == [
        (0, False, False),
        (2, False, False),
        (3, True, False),
        (1, False, True),
    ]
    assert comparison.clusters[0].shift == pytest.approx(np.linalg.norm(third.centroids[0] - first.centroids[0]))
    assert comparison.flows == ()
    assert sum(flow.rows for flow in registry.compare("model", 1, 2).flows) == 100


def test_pruning_frees_old_versions_but_not_their_numbers_or_ids(workspace, registry):
    add_version(workspace)
    add_version(workspace, seed=1)
    add_version(workspace, [(0, 0), (20, 0), (90, 90)], refresh=Refresh(publish="never"))
    workspace.execute_statements("INSERT INTO kmeans_reports (name, version, figures) VALUES ('model', 3, '{}')")
    add_version(workspace, seed=2)
    add_version(workspace, seed=3, refresh=Refresh(publish="never"))
    add_version(workspace, name="other")

    assert registry.prune("model", keep=1) == [1, 3]
    assert registry.prune("model", keep=1) == []
    assert [listed.version for listed in registry.versions("model")] == [2, 4, 5]
    assert set(workspace.query_column("SELECT version FROM kmeans_labels_model")) == {2, 4, 5}
    for table in ("clusters", "flows", "reports"):
        assert not workspace.query_rows(f"SELECT 1 FROM kmeans_{table} WHERE name = 'model' AND version IN (1, 3)")
    assert workspace.query_column("SELECT uniqExact(run_id) FROM kmeans_steps") == [4]
    assert registry.load("other").k == 2
    assert registry.roll_back("model").version == query_current_version(workspace) == 2
    later = add_version(workspace, [(0, 0), (20, 0), (90, 90)])
    assert (later.version, later.cluster_ids) == (6, [0, 1, 3])


def test_pruning_spares_the_version_that_a_run_in_progress_continues(workspace, registry):
    first = add_version(workspace)
    prepare_fit(workspace.client, first.spec)
    for seed in (1, 2, 3):
        add_version(workspace, seed=seed)
    assert registry.prune("model", keep=1) == [2]


def test_labels_on_the_shards_are_pruned_only_with_their_connections(sharded):
    features = sharded.create_sharded_points(generate_blobs(60, [(0, 0), (20, 0)])[0])
    for _ in range(3):
        sharded.fit_model(features, connected=True, k=2, id_column="id")
    with pytest.raises(KMeansError, match="connection for each shard"):
        Registry(sharded.client).prune("model", keep=1)
    assert Registry(sharded.client, shards=sharded.clients).prune("model", keep=1) == [1]
    assert set(sharded.query_column("SELECT version FROM kmeans_labels_model")) == {2, 3}
    assert query_current_version(sharded) == 3


def test_a_materialized_view_on_a_large_models_sql_outlives_the_pruning_of_that_version(workspace, registry):
    points = generate_blobs(40, np.eye(2, 1100) * 50)[0]
    model, *_ = (
        workspace.fit_model(workspace.create_points_table(points, packed=True), k=2, id_column="id") for _ in range(3)
    )
    assert model.labeller.reads_stored_vectors
    workspace.execute_statements(
        f"CREATE MATERIALIZED VIEW mine ORDER BY id AS SELECT id, {model.cluster_sql()} AS cluster FROM data"
    )
    clusters = workspace.predict_clusters(model)

    assert registry.prune("model", keep=1) == [1]
    workspace.execute_statements("INSERT INTO data SELECT * FROM data")
    assert workspace.query_column("SELECT cluster FROM mine ORDER BY id") == clusters
    assert set(workspace.query_column("SELECT version FROM kmeans_labels_model")) == {2, 3}


def test_a_prune_that_was_interrupted_is_finished_by_the_next(workspace, registry):
    for seed in range(3):
        add_version(workspace, seed=seed)
    with failing_at("DELETE", after=2), pytest.raises(Crash):
        registry.prune("model", keep=1)
    assert registry.prune("model", keep=1) == []
    assert set(workspace.query_column("SELECT version FROM kmeans_clusters")) == {2, 3}
