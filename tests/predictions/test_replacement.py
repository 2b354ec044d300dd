from datetime import UTC, datetime

import pytest

from airflow_kmeans import KMeansError, Query, Window, predict
from tests.model.builders import build_model_for_spec

COLUMNS = "id UInt64, region String, day Date, x Float64"
# Day 19723 is 2024-01-01.
ROWS = "SELECT number, ['north', 'south'][number % 2 + 1], 19723 + intDiv(number, 4), number FROM numbers(8)"
FIRST_DAY = {"window": Window(column="day", lookback="1 day"), "until": datetime(2024, 1, 2, tzinfo=UTC)}
with_and_without_window = pytest.mark.parametrize(("window", "row_count"), [({}, 8), (FIRST_DAY, 4)])


def create_source(workspace):
    workspace.create_table(COLUMNS, "")
    workspace.execute_statements(f"INSERT INTO data {ROWS}")
    return workspace.build_spec(["x"], k=2, id_column="id")


@pytest.fixture
def spec(workspace):
    return create_source(workspace)


@pytest.fixture
def model(workspace, spec):
    return build_model_for_spec(workspace, spec)


def read_ids(workspace):
    return workspace.query_column("SELECT id FROM out ORDER BY id")


@with_and_without_window
def test_each_filter_replaces_only_its_own_rows(workspace, model, window, row_count):
    for region in ("north", "south"):
        predict(workspace.client, model, into="out", where=f"region = '{region}'", **window)
    assert read_ids(workspace) == list(range(row_count))
    workspace.execute_statements("DELETE FROM data WHERE id < 2")
    predict(workspace.client, model, into="out", where="region = 'north'", **window)
    assert read_ids(workspace) == list(range(1, row_count))
    predict(workspace.client, model, into="out", **window)
    assert read_ids(workspace) == list(range(2, row_count))


@with_and_without_window
def test_models_share_a_table(workspace, spec, window, row_count):
    models = {
        region: build_model_for_spec(
            workspace, spec.replace(name=f"model:region={region}", where=f"region = '{region}'")
        )
        for region in ("north", "south")
    }
    for model in [*models.values()] * 2:
        predict(workspace.client, model, into="out", **window)
    assert read_ids(workspace) == list(range(row_count))
    assert workspace.query_column("SELECT kmeans_model FROM out WHERE id = 1") == ["model:region=south"]
    predict(workspace.client, models["north"], into="out", where="id = 2", overwrite=True, **window)
    assert read_ids(workspace) == sorted([2, *range(1, row_count, 2)])


@with_and_without_window
def test_an_empty_source_deletes_nothing_without_overwrite(workspace, model, window, row_count):
    predict(workspace.client, model, into="out", **window)
    workspace.execute_statements("TRUNCATE TABLE data")
    with pytest.raises(KMeansError, match="no rows to label"):
        predict(workspace.client, model, into="out", **window)
    assert read_ids(workspace) == list(range(row_count))
    assert predict(workspace.client, model, into="out", overwrite=True, **window).rows == 0
    assert read_ids(workspace) == []


def test_an_overlapping_filter_or_another_source_is_refused(workspace, model):
    predict(workspace.client, model, into="out", where="id < 3")
    with pytest.raises(KMeansError, match="stored twice"):
        predict(workspace.client, model, into="out", where="id > 1")
    with pytest.raises(KMeansError, match="another source"):
        predict(workspace.client, model, Query(sql="SELECT * FROM data WHERE id = 7"), into="out")
    assert read_ids(workspace) == [0, 1, 2]
    assert not workspace.list_scratch_tables()


def test_a_refit_with_an_overlapping_filter_deletes_nothing_without_overwrite(workspace, spec):
    predict(workspace.client, build_model_for_spec(workspace, spec.replace(where="id < 5")), into="out")
    model = build_model_for_spec(workspace, spec.replace(where="id > 2"))
    with pytest.raises(KMeansError, match=r"stored twice.*overwrite=True"):
        predict(workspace.client, model, into="out")
    assert read_ids(workspace) == [0, 1, 2, 3, 4]
    predict(workspace.client, model, into="out", overwrite=True)
    assert read_ids(workspace) == [3, 4, 5, 6, 7]


@pytest.mark.parametrize("stored_format", [1, 2])
def test_rows_of_an_earlier_format_stay_until_their_filter_runs_again(sharded, stored_format):
    model = build_model_for_spec(sharded, create_source(sharded))
    sharded.create_table(
        "id UInt64, kmeans_cluster Nullable(UInt32), kmeans_version UInt32",
        "(0, 0, 9), (2, 0, 9), (100, 0, 9)",
        name="out",
        engine=f"MergeTree ORDER BY tuple() COMMENT 'airflow-kmeans format {stored_format}'",
    )
    predict(sharded.client, model, into="out", where="region = 'south'")
    assert read_ids(sharded) == [0, 1, 2, 3, 5, 7, 100]
    predict(sharded.client, model, into="out", where="region = 'north'")
    assert read_ids(sharded) == list(range(8))


def test_filters_keep_their_rows_on_shards(sharded):
    features = sharded.create_sharded_points([[index] for index in range(12)])
    model = build_model_for_spec(sharded, sharded.build_spec(features, k=2, id_column="id"))
    for where in ["id < 5", "id >= 5", "id < 5"]:
        predict(sharded.client, model, into="out", where=where, shards=sharded.clients)
    assert read_ids(sharded) == list(range(12))


def build_daily_model(workspace, day, id_sql, id_column="id"):
    query = Query(sql=f"SELECT {id_sql} AS id, day, x FROM data WHERE day = '{{{{ ds }}}}'")
    spec = workspace.build_spec(["x"], source=query, k=2, id_column=id_column)
    return build_model_for_spec(
        workspace, spec.render_templates(lambda text: text.replace("{{ ds }}", f"2024-01-0{day}"))
    )


def test_a_query_for_another_date_keeps_the_rows_with_other_ids(workspace, spec):
    models = [build_daily_model(workspace, day, "id") for day in (1, 2)]
    for model in models * 2:
        predict(workspace.client, model, into="out")
    assert read_ids(workspace) == list(range(8))


@pytest.mark.parametrize(
    ("id_column", "window"),
    [
        ("id", {}),
        (None, {}),
        ("id", {"window": Window(column="day", lookback="7 days"), "until": datetime(2024, 1, 3, tzinfo=UTC)}),
    ],
    ids=["repeated ids", "no ids", "overlapping windows"],
)
def test_a_query_for_another_date_deletes_nothing_without_overwrite(workspace, spec, id_column, window):
    first, second = (build_daily_model(workspace, day, "id % 4", id_column) for day in (1, 2))
    options = {"into": "out", "columns": ["id", "x"], **window}
    predict(workspace.client, first, **options)
    with pytest.raises(KMeansError, match=r"another date.*window.*overwrite=True"):
        predict(workspace.client, second, **options)
    assert workspace.query_column("SELECT x FROM out ORDER BY x") == [0, 1, 2, 3]
    predict(workspace.client, second, overwrite=True, **options)
    assert workspace.query_column("SELECT x FROM out ORDER BY x") == [4, 5, 6, 7]


def test_daily_windows_keep_every_date_of_a_query_with_repeated_ids(workspace, spec):
    for day in (1, 2):
        model = build_daily_model(workspace, day, "id % 4")
        predict(workspace.client, model, into="out", **FIRST_DAY | {"until": datetime(2024, 1, day + 1, tzinfo=UTC)})
    assert read_ids(workspace) == [0, 0, 1, 1, 2, 2, 3, 3]
