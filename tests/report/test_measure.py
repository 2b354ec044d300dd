import numpy as np
import pytest
from sklearn.decomposition import PCA

from airflow_kmeans import Feature, Profile
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.report.averages import build_average_aggregates
from tests.support.figures import measure_report_data
from tests.support.tables import generate_blobs


@pytest.mark.parametrize(("width", "packed", "rows"), [(4, False, 9000), (4, True, 500), (40, True, 500)])
def test_report_data_equals_that_of_numpy_and_scikit_learn(workspace, width, packed, rows):
    random = np.random.default_rng(1)
    points, _ = generate_blobs(rows, 1e6 + 8 * random.standard_normal((3, width)), spread=np.geomspace(3, 0.01, width))
    weights = random.integers(1, 4, rows)
    features = workspace.create_points_table(points, packed=packed, weights=weights)
    model = workspace.fit_model(features, k=3, weight="w", id_column="id", profile={"show_rows": True})
    report_data = measure_report_data(workspace, model)

    repeated = np.repeat(points, weights, axis=0)
    scale = (lambda x: x) if packed else (lambda x: (x - repeated.mean(axis=0)) / repeated.std(axis=0))
    distances = np.linalg.norm(scale(points)[:, None] - scale(model.centroids), axis=2)
    labels = distances.argmin(axis=1)
    assert report_data.sizes == np.bincount(labels).tolist()
    assert not report_data.changed
    for cluster in range(3):
        cluster_points = repeated[np.repeat(labels, weights) == cluster]
        np.testing.assert_allclose(report_data.features.means[cluster], cluster_points.mean(axis=0), rtol=0, atol=1e-6)
        np.testing.assert_allclose(report_data.features.deviations[cluster], cluster_points.std(axis=0), rtol=1e-5)
        if width < 16:
            medians = [averages.medians[cluster] for averages in report_data.features.averages.values()]
            np.testing.assert_allclose(medians, np.median(cluster_points, axis=0), rtol=0, atol=1e-6)
        assert [int(row[0]) for row in report_data.typical.rows[cluster]] == distances[:, cluster].argsort()[
            :3
        ].tolist()
    pca = PCA(3, svd_solver="full").fit(scale(repeated))
    assert report_data.projection.exact
    np.testing.assert_allclose(report_data.projection.explained, pca.explained_variance_ratio_, rtol=1e-5)
    np.testing.assert_allclose(abs(report_data.projection.components), abs(pca.components_), atol=1e-4)
    assert min(rows, 4000) <= len(report_data.dots.clusters) <= min(rows, 6000)


@pytest.mark.parametrize("settings", [{"log": True}, {"outliers": "clip"}, {"missing": "fill"}])
def test_means_and_medians_are_those_of_the_source_whatever_the_preparation(workspace, settings):
    spend = np.random.default_rng(0).lognormal(6, 2, 400)
    spend[::10] = np.nan
    workspace.create_points_table(spend)
    feature = Feature(column="x0", log=settings.pop("log", False))
    model = workspace.fit_model([feature], k=3, **settings)
    averages = measure_report_data(workspace, model).features.averages["x0"]
    labels = np.array(workspace.predict_clusters(model), float)

    groups = [*(spend[labels == id_] for id_ in model.cluster_ids), spend]
    np.testing.assert_allclose(averages.means, list(map(np.nanmean, groups)))
    np.testing.assert_allclose(averages.medians, list(map(np.nanmedian, groups)))


def test_the_median_of_a_large_cluster_is_sampled_by_row_and_by_weight(workspace):
    copies, heavy = np.r_[np.zeros(6000), np.linspace(1, 2, 4000)], np.linspace(100, 101, 10_000)
    workspace.create_points_table(np.r_[copies, heavy], weights=np.r_[np.ones(19_999), 20_000])
    sizes, weights = np.array([10_000.0, 10_000.0]), np.array([10_000.0, 29_999.0])
    aggregates = build_average_aggregates(["x0"], "w", "(x0 > 50)", sizes, weights, max_median_values=1000)
    columns = {"medians": aggregates.columns["medians"], "sampled": "countIf(_km_counts > 0)"}
    query = sql.build_select(columns, "data", definitions=aggregates.definitions) + " GROUP BY x0 > 50"
    rows = sorted(workspace.query_rows(query))
    assert [medians for medians, _ in rows] == [[0], [101]]
    assert all(350 < sample_size < 650 for _, sample_size in rows)


def test_stored_report_data_has_only_columns_that_the_spec_names(workspace, write_report_file):
    workspace.create_table(
        "x Float64, title String, email String", "(1, 'Dune', 'ann@example.org'), (9, 'Emma', 'bo@example.org')"
    )
    html = write_report_file(workspace.fit_model(["x"], k=2, profile=Profile(columns=["title"]))).read_text()
    (stored,) = workspace.query_column("SELECT figures FROM kmeans_reports")
    assert "Dune" in stored
    assert "example.org" not in stored + html


def test_repeated_points_are_sampled_once(workspace):
    workspace.execute_statements(
        "CREATE TABLE data ENGINE = MergeTree ORDER BY tuple() AS SELECT number % 4 AS x FROM numbers(50000)"
    )
    report_data = measure_report_data(workspace, workspace.fit_model(["x"], k=2))
    assert sorted(report_data.dots.clusters) == [0, 0, 1, 1]
    assert report_data.sizes == [25_000, 25_000]


@pytest.mark.parametrize("k", [3, pytest.param(70, marks=pytest.mark.slow)])
def test_shards_give_the_report_data_and_topics_of_one_server(sharded, k):
    points = generate_blobs(700, [[0, 0], [9, 0], [0, 9]])[0]
    points[::50] = np.nan
    features = sharded.create_sharded_points(points)
    text = "concat('row of ', if(x0 > 5, 'east', 'west'), ' side ', toString(id % 30))"
    for node in sharded.nodes:
        node.execute_statements(
            f"ALTER TABLE data_local ADD COLUMN zip UInt16 DEFAULT id % 3, ADD COLUMN body String DEFAULT {text}"
        )
    sharded.create_distributed_table()
    sharded.execute_statements("CREATE TABLE whole ENGINE = MergeTree ORDER BY id AS SELECT * FROM data")
    settings = {"init": points[np.isfinite(points[:, 0])][:k], "profile": Profile(columns=["zip", "body"])}
    models = [sharded.fit_model(features, source=table, name=table, **settings) for table in ("data", "whole")]
    spread, single_node = (measure_report_data(sharded, model) for model in models)

    assert (spread.changed, spread.sizes) == (False, single_node.sizes)
    words = [[topic.words for topic in model.topics.values()] for model in models]
    assert words[0] == words[1]
    assert any(words[0])
    np.testing.assert_allclose(spread.extras.means, single_node.extras.means)
    np.testing.assert_allclose(spread.features.averages["x0"].medians, single_node.features.averages["x0"].medians)


@pytest.mark.parametrize(("row_count", "is_exact"), [(80, True), (10_400, False)])
def test_components_of_a_truncated_sample_are_not_exact(workspace, row_count, is_exact):
    # All points are equidistant from their mean, so all are sampled until the query's limit applies.
    signs = np.random.default_rng(0).choice([-1, 1], (row_count // 2, 40))
    model = workspace.fit_model(workspace.create_points_table(np.vstack([signs, -signs]), packed=True), k=1)
    assert measure_report_data(workspace, model).projection.exact == is_exact
