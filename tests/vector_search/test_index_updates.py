"""An index follows its source and its model's filter, and survives pruning and interrupted builds."""

import json

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from airflow_kmeans import KMeansError, Query, Registry, Window, build_index, find_duplicates, remove_index, search

FIT_OPTIONS = {"k": 2, "id_column": "id", "n_init": 1}
SHOP_COLUMNS = "shop String, id UInt64, in_stock UInt8, vector Array(Float32)"
SHOP_ROWS = "('a', 1, 0, [0, 0]), ('a', 2, 1, [5, 5]), ('b', 1, 1, [0, 0]), ('b', 3, 1, [5, 5])"


def search_ids(workspace, vector, top=10, **options):
    return [hit.id for hit in search(workspace.client, "model", vector, top, **options)]


def search_view_ids(workspace, vector, top=10):
    return workspace.query_column(f"SELECT id FROM kmeans_search_model(vector = {vector}, top = {top})")


def convert_to_format_2(workspace):
    """Remove the keys that format 2 lacks from the description of the index."""
    details = json.loads(workspace.query_column("SELECT details FROM kmeans_index_model")[0])
    for key in ("condition", "lookup_database", "unmeasured_sample_size", "trained_probes"):
        details.pop(key, None)
    workspace.client.command(
        "CREATE OR REPLACE VIEW kmeans_index_model AS (SELECT 1 AS version, %(rows)s AS rows, %(details)s AS details) "
        "COMMENT 'airflow-kmeans format 2'",
        {"rows": details["rows"], "details": json.dumps(details)},
    )


def test_prune_spares_the_version_of_the_index_until_the_index_moves_on(workspace):
    features = workspace.create_points_table([(0, 0), (0, 1), (9, 9)], packed=True)
    first_model = workspace.fit_model(features, **FIT_OPTIONS)
    build_index(workspace.client, first_model)
    for _ in range(2):
        latest_model = workspace.fit_model(features, **FIT_OPTIONS, refresh={"publish": "always"})
    assert Registry(workspace.client).prune("model", 1) == []
    assert search_ids(workspace, [9, 8], 1) == search_view_ids(workspace, [9, 8], 1) == [2]
    build_index(workspace.client, latest_model)
    assert Registry(workspace.client).prune("model", 1) == [1]
    assert search_ids(workspace, [9, 8], 1) == [2]
    with pytest.raises(KMeansError, match="pruned"):
        build_index(workspace.client, first_model)


@pytest.mark.parametrize("stored_format", [2, 3])
def test_only_rows_under_the_models_filter_satisfy_a_search_filter(workspace, stored_format):
    workspace.create_table(SHOP_COLUMNS, SHOP_ROWS)
    model = workspace.fit_model(["vector"], **FIT_OPTIONS, where="shop = 'a'")
    build_index(workspace.client, model)
    if stored_format == 2:
        convert_to_format_2(workspace)
    assert search_ids(workspace, [0, 0], where="in_stock = 1 OR id = 3") == [2]
    assert workspace.query_rows(f"SELECT * FROM {find_duplicates(workspace.client, 'model', 1).table} ORDER BY id") == [
        (1, 1),
        (2, 2),
    ]
    assert build_index(workspace.client, model).added_rows == 0


@pytest.mark.parametrize("stored_format", [2, 3])
def test_the_models_filter_does_not_apply_to_an_explicit_source(workspace, stored_format):
    features = workspace.create_points_table([(0, 0), (9, 9), (1, 1), (2, 2)], packed=True)
    build_index(workspace.client, workspace.fit_model(features, **FIT_OPTIONS, where="id < 2"), "data")
    if stored_format == 2:
        convert_to_format_2(workspace)
    assert search_ids(workspace, [0, 0], where="id > 0") == [2, 3, 1]


def test_ids_that_are_unique_only_within_the_window_are_refused(workspace):
    rows = "(today() - 1, 7, [0, 0]), (today() - 1, 8, [5, 5]), (today() - 30, 7, [1, 1])"
    workspace.create_table("day Date, id UInt64, vector Array(Float32)", rows)
    model = workspace.fit_model(["vector"], **FIT_OPTIONS, window=Window(column="day", lookback="7 days"))
    with pytest.raises(KMeansError, match="'id' is '7' in 2 rows"):
        build_index(workspace.client, model)
    workspace.execute_statements("DELETE FROM data WHERE day < today() - 7")
    build_index(workspace.client, model)
    workspace.execute_statements("INSERT INTO data VALUES (today(), 8, [0, 0])")
    with pytest.raises(KMeansError, match="'id' is '8' in 2 rows"):
        find_duplicates(workspace.client, "model", 0)


@pytest.mark.parametrize(("batch_size", "batch_count"), [(450, 1), (75, 6)])
def test_rows_of_new_topics_get_the_requested_recall_from_few_cells(workspace, batch_size, batch_count):
    random = np.random.default_rng(0)

    def generate_topics(topic_count, row_count):
        centers = random.standard_normal((topic_count, 48))
        return centers[random.integers(topic_count, size=row_count)] + random.normal(0, 0.5, (row_count, 48))

    old_points, new_points = generate_topics(40, 6000), generate_topics(5, 510)
    points, queries = np.concatenate([old_points, new_points[:450]]), new_points[450:]
    workspace.create_points_table(points, "all_rows", packed=True)
    model = workspace.fit_model(
        workspace.create_points_table(old_points, packed=True), **FIT_OPTIONS | {"k": 20, "max_iterations": 2}
    )
    first_build = build_index(workspace.client, model)
    if batch_count == 1:
        convert_to_format_2(workspace)
    for start in range(6000, 6000 + batch_size * batch_count, batch_size):
        workspace.execute_statements(
            f"INSERT INTO data SELECT * FROM all_rows WHERE id >= {start} AND id < {start + batch_size}"
        )
        built = build_index(workspace.client, model)
        assert built.added_rows == batch_size
    assert built.probes <= 3 * first_build.probes
    assert len(workspace.query_column(r"SHOW TABLES LIKE 'kmeans\_vectors%\_rows'")) == 1
    expected = np.argsort(cdist(queries, points), axis=1)[:, :10]
    recalls = [np.isin(ids, search_ids(workspace, query)).mean() for query, ids in zip(queries, expected, strict=True)]
    assert np.mean(recalls) >= 0.95


@pytest.mark.parametrize(("compress", "refit"), [(False, False), (True, False), (False, True)])
def test_an_emptied_source_gives_no_hits_until_it_has_rows_again(workspace, compress, refit):
    features = workspace.create_points_table([(0, 0), (0, 1), (9, 9)], packed=True)
    model = workspace.fit_model(features, **FIT_OPTIONS)
    build_index(workspace.client, model, compress=compress)
    if refit:
        model = workspace.fit_model(features, **FIT_OPTIONS)
    workspace.execute_statements("TRUNCATE TABLE data")
    built = build_index(workspace.client, model, compress=compress)
    assert (built.rows, built.removed_rows) == (0, 3)
    assert search_ids(workspace, [0, 0]) == search_view_ids(workspace, [0, 0]) == []
    workspace.execute_statements("INSERT INTO data VALUES (5, 1, [1, 1])")
    assert build_index(workspace.client, model, compress=compress).version == model.version
    assert search_ids(workspace, [0, 0]) == search_view_ids(workspace, [0, 0]) == [5]


@pytest.mark.parametrize("completed_view_statements", [1, 2])
def test_python_and_sql_search_the_same_build_after_a_killed_build(workspace, monkeypatch, completed_view_statements):
    class SimulatedKill(BaseException):
        pass

    model = workspace.fit_model(workspace.create_points_table([(0, 0), (0, 1), (9, 9)], packed=True), **FIT_OPTIONS)
    build_index(workspace.client, model)
    assert search_ids(workspace, [0, 0]) == [0, 1, 2]
    workspace.execute_statements("DELETE FROM data WHERE id = 0")
    run_command, view_statements = workspace.client.command, []

    def run_until_killed(statement, *arguments, **options):
        if len(view_statements) == completed_view_statements:
            raise SimulatedKill
        if "CREATE OR REPLACE VIEW" in statement:
            view_statements.append(statement)
        return run_command(statement, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(workspace.client, "command", run_until_killed)
        with pytest.raises(SimulatedKill):
            build_index(workspace.client, model)
    view_ids = search_view_ids(workspace, [0, 0])
    assert search_ids(workspace, [0, 0]) == view_ids
    assert workspace.query_column("SELECT rows FROM kmeans_index_model") == [len(view_ids)]
    build_index(workspace.client, model)
    assert search_ids(workspace, [0, 0]) == search_view_ids(workspace, [0, 0]) == [1, 2]


def test_each_function_takes_a_model_or_its_name_from_another_database(workspace):
    features = workspace.create_points_table([(0, 0), (0, 0), (9, 9)], packed=True)
    model = workspace.fit_model(features, **FIT_OPTIONS, source=Query(sql="SELECT * FROM data"))
    workspace.client.database = "default"
    assert build_index(workspace.client, "model", database=workspace.database).rows == 3
    assert search(workspace.client, model, [9, 9], 1, where="id > 0") == [(2, 0)]
    assert find_duplicates(workspace.client, model, 0).duplicates == 1
    remove_index(workspace.client, model)
    with pytest.raises(KMeansError, match="no index"):
        search(workspace.client, model, [9, 9])
