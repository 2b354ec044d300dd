import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from airflow_kmeans import KMeansError
from airflow_kmeans.vector_search.build import build_index, remove_index
from airflow_kmeans.vector_search.search import search

FIT_OPTIONS = {"k": 8, "id_column": "id", "max_iterations": 3, "n_init": 1}


def fit_vectors(workspace, points, **settings):
    return workspace.fit_model(workspace.create_points_table(points, packed=True), **FIT_OPTIONS | settings)


def search_ids(workspace, vector, *arguments, **options):
    return [hit.id for hit in search(workspace.client, "model", vector, *arguments, **options)]


def measure_recall(workspace, queries, distances, top=10, **options):
    """Return the share of the exact `top` neighbors, by `distances`, that a search finds."""
    pairs = zip(queries, np.argsort(distances, axis=1)[:, :top], strict=True)
    return np.mean(
        [np.isin(expected, search_ids(workspace, query, top, **options)).mean() for query, expected in pairs]
    )


def list_index_tables(workspace):
    return workspace.query_column(r"SHOW TABLES LIKE 'kmeans\_vectors%'") + workspace.query_column(
        "SHOW TABLES LIKE 'kmeans_draft%'"
    )


@pytest.mark.parametrize(("distance", "compress"), [("euclidean", False), ("cosine", False), ("cosine", True)])
def test_unseen_queries_get_the_recall_that_was_asked_for_from_few_cells(workspace, embeddings, distance, compress):
    queries, points = embeddings[:80], embeddings[80:]
    built = build_index(workspace.client, fit_vectors(workspace, points, distance=distance), compress=compress)
    distances = cdist(queries, points, distance)
    assert built.probes < built.cells / 3
    assert (
        0.8
        <= measure_recall(workspace, queries, distances, recall=0.8)
        < 0.95
        <= measure_recall(workspace, queries, distances)
    )
    assert measure_recall(workspace, queries[:20], distances[:20], top=150) >= 0.95
    exact = search(workspace.client, "model", queries[0], 5, recall=1)
    assert [hit.id for hit in exact] == np.argsort(distances[0])[:5].tolist()
    assert [hit.distance for hit in exact] == pytest.approx(np.sort(distances[0])[:5], rel=1e-5)
    if compress:  # the view does not use the codes
        return
    for query, top in [(queries[1], 10), (queries[2], 150)]:
        in_sql = workspace.query_column(f"SELECT id FROM {built.view}(vector = {query.tolist()}, top = {top})")
        assert in_sql == search_ids(workspace, query, top)


@pytest.mark.slow
def test_a_compressed_search_reads_an_eighth_of_the_bytes(sharded):
    random = np.random.default_rng(0)
    points = (random.standard_normal((12_020, 16)) @ random.standard_normal((16, 256))).astype("f4")
    queries, points = points[:20], points[20:]
    model, bytes_read = fit_vectors(sharded, points), []
    for compress in (False, True):
        build_index(sharded.client, model, compress=compress)
        start = sharded.query_column("SELECT toString(now64(6))")[0]
        assert measure_recall(sharded, queries, cdist(queries, points)) >= 0.93
        searches = f"query LIKE '%ORDER BY distance%' AND query_start_time_microseconds > '{start}'"
        bytes_read.append(sharded.read_query_log("sum(ProfileEvents['ReadCompressedBytes'])", searches)[0][0][0])
    assert 0 < 8 * bytes_read[1] < bytes_read[0]


def test_a_filter_keeps_the_recall_although_it_leaves_few_and_far_rows(workspace, embeddings):
    queries, points = embeddings[:30], embeddings[30:]
    build_index(workspace.client, fit_vectors(workspace, points))
    for where, allowed in [("id % 5 = 0", np.arange(len(points)) % 5 == 0), ("vector[1] > 0.8", points[:, 0] > 0.8)]:
        assert (
            measure_recall(workspace, queries, np.where(allowed, cdist(queries, points), np.inf), where=where) >= 0.95
        )
    assert search_ids(workspace, queries[0], where="id = 7") == [7]


def test_a_rebuild_copies_the_remaining_rows_if_thousands_were_deleted(workspace, embeddings):
    points = embeddings[:, :4]
    model = fit_vectors(workspace, points)
    build_index(workspace.client, model, compress=True, cells=16)
    workspace.execute_statements("DELETE FROM data WHERE id >= 500")
    built = build_index(workspace.client, model, compress=True, cells=16)
    assert (built.rows, built.added_rows, built.removed_rows) == (500, 0, 5500)
    assert sorted(search_ids(workspace, points[0], 6000)) == list(range(500))


@pytest.mark.parametrize("compress", [False, True])
def test_a_rebuild_moves_only_the_rows_that_changed(workspace, embeddings, compress):
    model = fit_vectors(workspace, embeddings[:2000])
    build_index(workspace.client, model, compress=compress)
    assert search_ids(workspace, embeddings[0], 1) == [0]
    new, changed = embeddings[3000].tolist(), embeddings[3001].tolist()
    workspace.execute_statements(
        f"INSERT INTO data VALUES (9000, 1, {new}), (9001, 1, [1, 2])",
        "DELETE FROM data WHERE id = 0",
        f"ALTER TABLE data UPDATE vector = {changed} WHERE id = 1 SETTINGS mutations_sync = 1",
    )
    built = build_index(workspace.client, model, compress=compress)
    assert (built.rows, built.added_rows, built.removed_rows, built.skipped_rows) == (2000, 2, 2, 1)
    assert (search_ids(workspace, new, 1), search_ids(workspace, changed, 1)) == ([9000], [1])
    assert sorted(search_ids(workspace, new, 3000)) == [*range(1, 2000), 9000]
    assert build_index(workspace.client, model, compress=compress).added_rows == 0
    assert len(list_index_tables(workspace)) == (5 if compress else 3)


@pytest.mark.slow
def test_readers_on_shards_see_one_whole_index_while_it_is_rebuilt(sharded, cluster, embeddings):
    points = embeddings[:900]
    model = sharded.fit_model(sharded.create_sharded_points(points, packed=True), **FIT_OPTIONS)
    view = build_index(sharded.client, model, shards=sharded.clients).view
    for node in sharded.nodes:
        (local,) = node.query_column("SHOW TABLES LIKE '%rows_local'")
        assert node.query_column(f"SELECT id FROM {local} ORDER BY id") == node.query_column(
            "SELECT id FROM data_local ORDER BY id"
        )
    done, hit_counts = threading.Event(), set()

    def search_until_done():
        client, last = cluster.create_client(), False
        while not last:
            last = done.is_set()
            hit_counts.add(len(search(client, "model", points[0], 1000, database=sharded.database)))
            hit_counts.add(client.command(f"SELECT count() FROM {view}(vector = {points[0].tolist()}, top = 1000)"))

    with ThreadPoolExecutor() as pool:
        reader = pool.submit(search_until_done)
        try:
            for node in sharded.nodes:
                node.execute_statements("DELETE FROM data_local WHERE id < 30")
            assert build_index(sharded.client, model, shards=sharded.clients).removed_rows == 30
            assert build_index(sharded.client, model, compress=True, shards=sharded.clients).added_rows == 870
        finally:
            done.set()
    reader.result()
    assert hit_counts == {900, 870}
    assert search_ids(sharded, points[40], 1) == search_ids(sharded, points[40], 1, where="id > 35") == [40]
    remove_index(sharded.client, "model", shards=sharded.clients)
    assert not any(map(list_index_tables, sharded.nodes))
    assert build_index(sharded.client, model).rows == 870
    assert build_index(sharded.client, model).added_rows == 0


@pytest.mark.parametrize("vector_type", ["Array(BFloat16)", "QBit(Float32, 2)", "Array(Float64)"])
def test_each_type_of_vector_and_ids_that_are_no_numbers(workspace, vector_type):
    if "QBit" in vector_type and not workspace.client.min_version("26.12"):
        pytest.skip("this release cannot read a QBit as an array")
    offset = 1e9 if vector_type == "Array(Float64)" else 0.0
    keys = [f"00000000-0000-0000-0000-00000000000{number}" for number in range(3)]
    workspace.create_table(
        f"id UUID, v {vector_type}", ", ".join(f"('{key}', [{offset + 3 * i}, {4 * i}])" for i, key in enumerate(keys))
    )
    build_index(workspace.client, workspace.fit_model(["v"], k=2, id_column="id"))
    assert search(workspace.client, "model", [offset + 6, 8]) == list(zip(keys[::-1], [0, 5, 10], strict=True))


def test_number_columns_are_searched_in_the_models_scaled_units(workspace):
    points = np.random.default_rng(0).normal([0, 500], [1, 100], (200, 2))
    built = build_index(
        workspace.client,
        workspace.fit_model(workspace.create_points_table(points), k=3, id_column="id", scaling="standard"),
    )
    distances = np.linalg.norm((points - [1, 400]) / points.std(axis=0), axis=1)
    expected = [(id_, pytest.approx(distances[id_], rel=1e-5)) for id_ in np.argsort(distances)[:3]]
    assert search(workspace.client, "model", [1, 400], 3) == expected
    assert workspace.query_rows(f"SELECT * FROM {built.view}(vector = [1, 400], top = 3)") == expected


def test_what_cannot_be_indexed_or_searched_is_refused(workspace, embeddings):
    model = fit_vectors(workspace, embeddings[:50], distance="cosine")
    with pytest.raises(KMeansError, match="no index for 'model'"):
        search_ids(workspace, embeddings[0])
    workspace.create_table("id UInt8, vector Array(Float32)", "(1, [1])", name="short")
    for other, options, message in [
        (workspace.fit_model(["vector"], name="anonymous", k=2), {}, "id_column"),
        (
            workspace.fit_model(["vector"], name="blocks", **FIT_OPTIONS, distance="manhattan"),
            {},
            "'euclidean' or 'cosine'.*'manhattan'",
        ),
        (model, {"cells": 65_537}, "from 1 to 65,536"),
        (model, {"source": "short"}, "no row with a valid vector"),
    ]:
        with pytest.raises(KMeansError, match=message):
            build_index(workspace.client, other, **options)
    assert not list_index_tables(workspace)
    view = build_index(workspace.client, model).view
    for vector, options, message in [
        ([1, 2], {}, "has 2 numbers.* length 32"),
        ([np.nan] * 32, {}, "NaN"),
        ([0] * 32, {}, "norm 0"),
        ("text", {}, "list of numbers"),
        (embeddings[0], {"top": 0}, "top must"),
        (embeddings[0], {"recall": 95}, "recall must"),
        (embeddings[0], {"where": "missing = 1"}, "missing"),
    ]:
        with pytest.raises(KMeansError, match=message):
            search_ids(workspace, vector, **options)
    with pytest.raises(Exception, match="must have 32 finite numbers"):
        workspace.query_rows(f"SELECT * FROM {view}(vector = [1, 2], top = 3)")
