from datetime import UTC, datetime

import numpy as np
import pytest

from airflow_kmeans import KMeansError, Registry, Window, fit_groups
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.pipeline import groups
from airflow_kmeans.pipeline.group_chunks import BatchLimits, split_into_chunks
from airflow_kmeans.scans.groups import MAX_GROUPS, Group, find_groups
from airflow_kmeans.scans.source import open_source
from tests.support.tables import assert_same_model, generate_blobs

ODD = "{{ 1 / 0 }}' OR 1 --"
REGIONS = (
    "('north', 0), ('north', 2), ('north', 10), ('tiny', 5), (NULL, 100), (NULL, 200), "
    "('{{ 1 / 0 }}\\' OR 1 --', 7), ('{{ 1 / 0 }}\\' OR 1 --', 8)"
)
CENTROIDS = {"north": [[1], [10]], None: [[100], [200]], ODD: [[7], [8]], "tiny": [[5]]}


@pytest.fixture
def regions(workspace):
    workspace.create_table("region Nullable(String), x Float64", REGIONS)
    return workspace.build_spec(["x"], k=2, scaling="none")


def test_a_group_that_is_too_small_gets_fewer_clusters_or_none_and_fails_no_run(workspace, regions):
    workspace.execute_statements("INSERT INTO data VALUES ('empty', nan)")
    models = fit_groups(workspace.client, regions, by="region")
    assert {value: model.centroids.tolist() for value, model in models.items()} == CENTROIDS
    statuses = {group.key: group for group in Registry(workspace.client).groups("model")}
    assert statuses == models.statuses
    assert {key: (group.state, group.k, group.published_version) for key, group in statuses.items()} == {
        **dict.fromkeys(["north", None, ODD], ("published", 2, 1)),
        "tiny": ("too_small", 1, 1),
        "empty": ("too_small", 0, None),
    }
    assert statuses["tiny"].reason == "K=2 needs 2 distinct points, but its rows hold only 1."
    assert "1 have a missing 'x'" in statuses["empty"].reason
    names = {"model:region=north", "model:region=tiny", "model:region is NULL", f"model:region={ODD}"}
    assert set(workspace.query_column("SELECT name FROM kmeans_published")) == names
    assert not workspace.list_scratch_tables()


def test_a_group_with_too_few_rows_for_size_min_fails_no_run(workspace):
    workspace.create_table("store UInt8, x Float64", ", ".join(f"({int(row >= 20)}, {row})" for row in range(29)))
    models = fit_groups(workspace.client, workspace.build_spec(["x"], k=2, size_min=5), by="store")
    assert [status.state for status in models.statuses.values()] == ["published", "too_small"]
    assert list(models) == ["0"]


def test_the_log_has_each_warning_once_and_no_line_for_each_group(workspace, caplog):
    workspace.create_table("store UInt8, x Float64, y UInt8", ", ".join(f"({row // 2}, {row}, 1)" for row in range(60)))
    with caplog.at_level("INFO", "airflow_kmeans.pipeline"):
        fit_groups(workspace.client, workspace.build_spec(["x", "y"], k=2), by="store")
    assert caplog.messages[-2:] == [
        "Groups by state: 30 published",
        "store=0 and 29 more: Every row has the same 'y', which therefore adds nothing.",
    ]
    assert len(caplog.messages) < 10


def test_models_beyond_one_page_are_loaded_on_access(workspace, regions, monkeypatch):
    monkeypatch.setattr(groups, "PAGE_SIZE", 2)
    models = fit_groups(workspace.client, regions, by="region")
    for key in [*models, *reversed(list(models))]:
        assert (models[key].centroids.tolist(), models[key].published) == (CENTROIDS[key], True)


def test_chunks_cover_every_group_once_and_fit_a_mapped_task():
    row_counts = np.random.default_rng(0).lognormal(4, 2, 5000).astype(int).tolist()
    all_groups = [
        Group(by=("store",), types=("String",), hex_values=(f"{index:04X}",), row_count=row_count)
        for index, row_count in enumerate(row_counts)
    ]
    assert [
        len(chunk.groups)
        for chunk in split_into_chunks(all_groups, "run", BatchLimits(row_count=10**9, group_count=1000))
    ] == [1000] * 5
    chunks = split_into_chunks(all_groups, "run", BatchLimits(row_count=500, group_count=1000))
    assert [group for chunk in chunks for group in chunk.groups] == all_groups
    assert 256 < len({chunk.run_prefix for chunk in chunks}) == len(chunks) <= 512


@pytest.mark.parametrize(
    ("column_type", "values"),
    [
        ("Nullable(String)", r"NULL;'NULL';'';' ';'a\\';'a\nb';'цена';'\xFF';'\\xff';'%s{x}';repeat('y', 300)"),
        ("LowCardinality(String)", r"'a';'A';'a ';'a\0'"),
        ("FixedString(3)", r"'a';'\xFF\x00\x01'"),
        ("Nullable(Float32)", "0.1;nan;inf;NULL"),
        ("Int128", "-1;'170141183460469231731687303715884105727'"),
        ("Decimal(9, 2)", "1.5;10"),
        (r"Enum8('a' = 1, 'it\'s' = 2)", "1;2"),
        ("Bool", "true;false"),
        ("Date", "'2024-01-01';'2024-01-02'"),
        ("DateTime64(3, 'Asia/Tokyo')", "'2024-01-01 00:00:00.001';'2024-01-01 00:00:00.002'"),
        ("UUID", "generateUUIDv4(1);generateUUIDv4(2)"),
        ("Array(String)", "[];['a', 'b']"),
    ],
)
def test_each_value_of_any_type_picks_its_own_rows_and_has_its_own_name(workspace, column_type, values):
    workspace.create_table(f"`the group` {column_type}, x UInt8", "")
    selects = [f"SELECT CAST({value} AS {column_type}), {row}" for row, value in enumerate(values.split(";"))]
    workspace.execute_statements(f"INSERT INTO data {' UNION ALL '.join(selects)}")
    spec = workspace.build_spec(["x"], k=1, id_column="x", where="x < 99 OR x > 99 -- any row")
    models = fit_groups(workspace.client, spec, by="the group")
    picked = [workspace.query_column(f"SELECT x FROM data WHERE {model.spec.where}") for model in models.values()]
    assert sorted(picked) == [[row] for row in range(len(selects))]
    assert picked == [model.centroids[0].tolist() for model in models.values()]
    assert len({model.name for model in models.values()}) == len(selects)
    assert all(model.name.isprintable() for model in models.values())
    typed_value = "hex(toString(`the group`)), toTypeName(`the group`)"
    expected = workspace.query_rows(f"SELECT x, {typed_value} FROM data ORDER BY x")
    for view, row in [("labels", "id"), ("clusters", "centroid[1]")]:
        assert (
            workspace.query_rows(f"SELECT {row}, {typed_value} FROM kmeans_group_{view}_model ORDER BY 1") == expected
        )


def test_the_limit_and_a_wrong_column_are_checked_before_any_fit(workspace):
    spec = workspace.build_spec(workspace.create_points_table(np.arange(MAX_GROUPS + 1)))
    for wrong, by, message in [
        (spec, "id", "'id' has more than 100,000 values"),
        (spec, ["w", "w"], "list of distinct column names"),
        (spec, [], "list of distinct column names"),
        (spec, "ids", "no column 'ids'"),
        (spec.replace(features=["x9"]), "w", "no column 'x9'"),
        (spec.replace(where="id > 500000"), "w", "no rows where id > 500000"),
    ]:
        with pytest.raises(KMeansError, match=message):
            fit_groups(workspace.client, wrong, by=by)
    assert workspace.query_column("SHOW TABLES") == ["data"]
    db = Connection(workspace.client)
    assert len(find_groups(db, open_source(db, spec.source, ["id"], where="id > 0"), ["id"])) == MAX_GROUPS


def test_a_window_limits_the_groups_and_their_rows(workspace):
    workspace.create_table(
        "day Date, batch UInt8, x Int8", "('2024-01-01', 1, 1), ('2024-01-01', 2, 2), ('2024-01-05', 2, 9)"
    )
    spec = workspace.build_spec(["x"], k=1, window=Window(column="day", lookback="2 days"))
    models = fit_groups(workspace.client, spec, by="batch", until=datetime(2024, 1, 6, tzinfo=UTC))
    assert {value: model.centroids.tolist() for value, model in models.items()} == {"2": [[9]]}


def test_groups_on_shards_equal_their_own_fits_on_one_server(workspace, sharded):
    points, batches = generate_blobs(120, [[0, 0], [9, 9]])[0], np.where(np.arange(120) < 50, 2, 10)
    features = sharded.create_sharded_points(points, weights=batches)
    models = fit_groups(
        sharded.client, sharded.build_spec(features, k=2, id_column="id"), by="w", shards=sharded.clients
    )
    assert list(models) == ["2", "10"]
    for value, model in models.items():
        assert_same_model(
            model, workspace.fit_model(workspace.create_points_table(points[batches == int(value)]), k=2, name=value)
        )
