"""Default fits of a table that is larger than its sample, on a real server that counts the rows it reads."""

import pytest

from airflow_kmeans import KMeansError
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.errors import UnavailableError
from airflow_kmeans.registry.labels import write_labels
from airflow_kmeans.registry.store import Store
from airflow_kmeans.scans.source import open_training_source

ROW_COUNT = 600_000


def build_noise_sql(seed):
    return f"((cityHash64(id, {seed}) % 1000003 + cityHash64({seed}, id) % 1000003) / 1000003 - 1)"


def create_table(workspace, columns, row_count=ROW_COUNT):
    workspace.execute_statements(
        f"CREATE TABLE data ENGINE = MergeTree ORDER BY id AS SELECT number AS id, {columns} FROM numbers({row_count})"
    )


def fit_and_count_scans(sharded, features, row_count=ROW_COUNT, **settings):
    """Return the model, and the rows that its fit read as a multiple of `row_count`."""

    def count_rows_read():
        return sharded.read_query_log("sum(read_rows)", f"has(tables, '{sharded.database}.data')")[0][0][0]

    count_before = count_rows_read()
    model = sharded.fit_model(features, **settings)
    return model, (count_rows_read() - count_before) / row_count


@pytest.mark.parametrize(
    ("features", "settings", "scan_count"),
    [
        pytest.param(["x", "y"], {"k": 3, "id_column": "id"}, 3, id="labels"),
        pytest.param(["x", "y"], {"k": range(2, 5)}, 2, id="search"),
        pytest.param(["x", "spend", "plan"], {"k": 3}, 2, id="long tail, category and NULLs"),
    ],
)
def test_a_fit_and_a_refit_take_two_scans_and_labels_a_third(sharded, features, settings, scan_count):
    create_table(
        sharded,
        f"id % 3 * 4 + {build_noise_sql(1)} AS x, id % 3 % 2 * 4 + {build_noise_sql(2)} AS y, "
        f"if(id % 50 = 0, NULL, exp(id % 3 + 4 * {build_noise_sql(3)})) AS spend, toString(id % 3) || 'a' AS plan",
    )
    first, first_scans = fit_and_count_scans(sharded, features, **settings)
    sharded.execute_statements(
        f"INSERT INTO data SELECT id + {ROW_COUNT}, x + 0.01, y, spend, plan FROM data WHERE id < 999"
    )
    second, second_scans = fit_and_count_scans(sharded, features, ROW_COUNT + 999, **settings)
    assert scan_count <= first_scans <= scan_count + 0.3
    assert scan_count <= second_scans <= scan_count + 0.3
    assert (first.k, second.drift.against_version) == (3, 1)
    assert first.space.automatic_logs == (["spend"] if "spend" in features else [])


def test_a_selective_filter_without_an_index_costs_no_further_scan(sharded):
    create_table(sharded, f"{build_noise_sql(1)} AS x, cityHash64(id) % 500 AS tenant")
    model, scans = fit_and_count_scans(sharded, ["x"], k=2, where="tenant = 7")
    assert model.rows == sharded.query_column("SELECT count() FROM data WHERE tenant = 7")[0]
    assert 1 <= scans <= 1.3


def test_200_far_rows_among_two_million_get_a_cluster(workspace):
    columns = (
        f"id % 2 * 4 + {build_noise_sql(1)} AS x, if(id BETWEEN 1000 AND 1199, 300, 0) + {build_noise_sql(2)} AS y"
    )
    create_table(workspace, columns, 2_000_000)
    assert sorted(workspace.fit_model(["x", "y"], k=3).sizes) == [200, 999_900, 999_900]


def test_labels_are_rejected_if_a_source_read_in_place_shrinks_or_repeats_an_id(workspace):
    create_table(workspace, "id % 2 AS x", 1000)
    model = workspace.fit_model(["x"], k=2, id_column="id", execution={"read": "in_place"})
    store = Store(Connection(workspace.client), workspace.database)
    source = open_training_source(store.db, model.spec, None)

    with pytest.raises(UnavailableError, match="from 1,000 usable rows to 900"):
        write_labels(store, model, source.replace(condition="id < 900"))
    workspace.execute_statements("INSERT INTO data SELECT 5, 1")
    with pytest.raises(KMeansError, match="id_column='id' became NULL or repeated"):
        write_labels(store, model, source)
    assert workspace.query_column("SELECT count() FROM kmeans_labels_model") == [1000]

    write_labels(store, model, source.replace(condition="id != 5"))  # a loss below 1%, as through a TTL
    assert workspace.query_column("SELECT count() FROM kmeans_labels_model") == [999]
