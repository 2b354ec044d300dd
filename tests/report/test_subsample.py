import numpy as np
import pytest

from airflow_kmeans import Feature, Profile, Query
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.scratch import Scratch
from airflow_kmeans.report.measure import measure_clusters
from airflow_kmeans.scans.snapshot import take_snapshot
from airflow_kmeans.scans.source import open_training_source
from tests.support.figures import measure_report_data
from tests.support.grants import open_engine, run_in_process
from tests.support.tables import Workspace

ROW_COUNT = 3_000_000
UNIFORM = "(cityHash64(number, {}) % 100000 / 100000)".format
X = f"if({UNIFORM(0)} < 0.3, 10, 0) + {UNIFORM(1)}"


def create_table(workspace, columns=f"{X} AS x", engine="MergeTree ORDER BY tuple()", rows=ROW_COUNT, name="data"):
    workspace.execute_statements(
        f"CREATE OR REPLACE TABLE {name} ENGINE = {engine} AS SELECT number AS id, {columns} FROM numbers({rows})"
    )


def fit_model(workspace, **settings):
    return workspace.fit_model(["x"], **{"k": 2, "scaling": "none"} | settings)


def measure_with_rows_read(workspace, model):
    query = "SELECT value FROM system.events WHERE event = 'SelectedRows'"
    (count_before,) = workspace.query_column(query)
    report_data = measure_report_data(workspace, model)
    return report_data, workspace.query_column(query)[0] - count_before


def assert_accurate(workspace, model, spread, column, table="data"):
    """Assert that each cluster's mean and median of `column` lie within 0.1 standard deviations of the exact ones."""
    means, medians, deviations = np.transpose(
        workspace.query_rows(
            f"SELECT avg({column}), medianExact({column}), stddevPop({column}) FROM {table} "
            f"GROUP BY {model.cluster_sql()} AS cluster ORDER BY cluster SETTINGS final = 1"
        )
    )
    assert (abs(spread.averages[column].means[:-1] - means) < 0.1 * deviations).all()
    assert (abs(spread.averages[column].medians[:-1] - medians) < 0.1 * deviations).all()


def test_a_large_table_is_sampled_by_granule_and_the_page_says_so(workspace, open_report):
    create_table(workspace, f"{X} AS x, if({UNIFORM(2)} < 0.25, 'a', 'b') AS kind", rows=2 * ROW_COUNT)
    model = fit_model(workspace, profile=Profile(columns=["kind"], show_rows=True))
    report_data, rows_read = measure_with_rows_read(workspace, model)

    assert rows_read < 0.4 * model.rows
    assert (report_data.sizes, report_data.changed) == (model.sizes, False)
    assert_accurate(workspace, model, report_data.features, "x")
    np.testing.assert_allclose(report_data.extras.means, [[0.25, 0.75, 0]] * 2, atol=0.02)
    assert list(map(len, report_data.typical.rows)) == [3, 3]
    assert 4000 < len(report_data.dots.clusters) < 6000
    text = open_report(model).locator("#sampling").inner_text()
    assert f"estimates from a random sample of {report_data.sample_size:,} rows" in text


@pytest.mark.parametrize("engine", ["MergeTree ORDER BY id", "MergeTree ORDER BY x"])
def test_a_column_that_is_constant_within_granules_stays_accurate(workspace, engine):
    create_table(workspace, f"{X} AS x, cityHash64(intDiv(number, 10000)) % 1000 / 10 AS price", engine)
    model = fit_model(workspace, profile=Profile(columns=["price"]))
    report_data = measure_report_data(workspace, model)
    assert report_data.sample_size < 150_000
    assert_accurate(workspace, model, report_data.features, "x")
    assert_accurate(workspace, model, report_data.extras, "price")


def test_replaced_rows_are_not_sampled(workspace):
    create_table(workspace, f"{X} AS x, 1000. AS price", "ReplacingMergeTree ORDER BY id", rows=1_100_000)
    workspace.execute_statements(
        "SYSTEM STOP MERGES data", f"INSERT INTO data SELECT number, {X}, 1 FROM numbers(1100000)"
    )
    model = fit_model(workspace, profile=Profile(columns=["price"]))
    report_data = measure_report_data(workspace, model)
    assert report_data.sample_size
    assert report_data.extras.averages["price"].means.tolist() == [1, 1, 1]


def test_a_tiny_cluster_is_measured_in_all_rows(workspace):
    create_table(workspace, f"if(number % 500000 = 7, 1e6, {UNIFORM(1)}) AS x", rows=1_100_000)
    report_data = measure_report_data(workspace, fit_model(workspace, init=[[0], [1e6]]))
    assert (report_data.sample_size, report_data.sizes[1], report_data.dots.clusters.count(1)) == (None, 3, 1)


def test_the_mean_of_a_long_tail_is_exact(workspace):
    create_table(workspace, f"1 / (1e-5 + {UNIFORM(1)}) AS x", rows=1_100_000)
    model = workspace.fit_model([Feature(column="x", log=True)], k=2)
    report_data = measure_report_data(workspace, model)
    assert report_data.sample_size
    assert report_data.features.averages["x"].means[-1] == pytest.approx(
        workspace.query_column("SELECT avg(x) FROM data")[0]
    )


def test_a_changed_source_is_noticed(workspace):
    create_table(workspace, rows=1_100_000)
    model = fit_model(workspace)
    workspace.execute_statements("INSERT INTO data SELECT 0, 0.5")
    assert measure_report_data(workspace, model).changed
    create_table(workspace, f"{X} + 1 AS x", rows=1_100_000)
    report_data = measure_report_data(workspace, model)
    assert (report_data.changed, report_data.sample_size) == (True, None)
    assert not workspace.query_column("SELECT version FROM kmeans_reports")


def test_a_snapshot_of_a_query_is_sampled(workspace):
    create_table(workspace, rows=1_100_000)
    model = fit_model(workspace, source=Query(sql="SELECT x FROM data"))
    db = Connection(workspace.client)
    snapshot = take_snapshot(Scratch(db, workspace.database, "run"), open_training_source(db, model.spec, None))
    report_data = measure_clusters(db, model, snapshot)
    assert report_data.sample_size
    assert_accurate(workspace, model, report_data.features, "x")


def fit_and_measure_with_column_grants(directory):
    with open_engine(directory) as client:
        client.command("CREATE DATABASE events")
        client.command("CREATE DATABASE models")
        workspace = Workspace(client, "models")
        create_table(workspace, rows=1_100_000, name="events.data")
        model = fit_model(workspace, source="events.data")
    with open_engine(directory, ["GRANT SELECT(x) ON events.data", "GRANT SELECT ON models.*"]) as client:
        return measure_report_data(Workspace(client, "models"), model).sample_size


def test_a_user_with_a_grant_on_one_column_gets_a_sample(tmp_path):
    assert 50_000 < run_in_process(fit_and_measure_with_column_grants, tmp_path) < 150_000


def test_each_shard_reads_only_the_sampled_granules_of_the_window(sharded):
    for index, node in enumerate(sharded.nodes):
        columns = f"intDiv(number, 250000) AS day, {X} + {index / 100} AS x"
        create_table(node, columns, "MergeTree PARTITION BY day ORDER BY id", 2_000_000, "data_local")
    sharded.create_distributed_table()
    model = fit_model(sharded, where="day >= 2")
    report_data = measure_report_data(sharded, model)
    ((rows_read,),), *_ = sharded.read_query_log("max(read_rows)", "is_initial_query AND query LIKE '%subsample%'")
    assert 0 < rows_read < 0.25 * model.rows
    assert_accurate(sharded, model, report_data.features, "x", "data WHERE day >= 2")
