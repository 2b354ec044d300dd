"""A row is a duplicate only by its values in the source."""

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from airflow_kmeans import build_index, find_duplicates

FIT_OPTIONS = {"k": 2, "id_column": "id", "n_init": 1}


def find_keep_ids(workspace, within):
    return workspace.query_column(
        f"SELECT keep_id FROM {find_duplicates(workspace.client, 'model', within).table} ORDER BY id"
    )


@pytest.mark.parametrize("within", [0, 0.01])
def test_rows_without_a_usable_vector_keep_themselves(workspace, within):
    workspace.create_table(
        "id UInt64, vector Array(Float32)", "(1, [1, 0]), (2, [1, 0]), (3, [0, 1]), (4, []), (5, [0, 0])"
    )
    build_index(workspace.client, workspace.fit_model(["vector"], **FIT_OPTIONS, distance="cosine"))
    workspace.execute_statements("INSERT INTO data VALUES (6, []), (7, [0, 0])")
    table = find_duplicates(workspace.client, "model", within).table
    assert workspace.query_column(f"SELECT id FROM data WHERE id IN (SELECT keep_id FROM {table}) ORDER BY id") == [
        1,
        *range(3, 8),
    ]


def test_rows_that_changed_after_the_build_are_judged_by_their_current_values(workspace):
    features = workspace.create_points_table([(0, 0), (0, 0.1), (5, 5), (5, 5), (9, 9)], packed=True)
    build_index(workspace.client, workspace.fit_model(features, **FIT_OPTIONS))
    workspace.execute_statements(
        "DELETE FROM data WHERE id IN (0, 3)", "INSERT INTO data VALUES (3, 1, [7, 7]), (5, 1, [20, 20])"
    )
    assert find_keep_ids(workspace, 0.5) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("scaling", "within"), [("standard", 0), ("standard", 1e-9), ("none", 0.5), ("none", 1)])
def test_unix_times_one_second_apart_are_distinct(workspace, scaling, within):
    times = np.repeat(np.random.default_rng(0).integers(1.0e9, 1.7e9, 300), 2) + np.tile([0, 1], 300)
    points = np.column_stack([times, np.repeat(np.arange(300) % 7, 2)])
    build_index(
        workspace.client,
        workspace.fit_model(workspace.create_points_table([*points, points[0]]), **FIT_OPTIONS, scaling=scaling),
    )
    expected = np.arange(600) // 2 * 2 if within == 1 else np.arange(600)
    assert find_keep_ids(workspace, within) == [*expected, 0]


@pytest.mark.parametrize("within", [0, 0.01])
def test_a_column_that_was_constant_at_the_fit_distinguishes_rows(workspace, within):
    model = workspace.fit_model(
        workspace.create_points_table([(0, 1), (5, 1), (9, 1)]), **FIT_OPTIONS, scaling="standard"
    )
    workspace.execute_statements("INSERT INTO data VALUES (3, 1, 0, 2), (4, 1, 0, 3), (5, 1, 0, 3)")
    build_index(workspace.client, model)
    assert find_keep_ids(workspace, within) == [0, 1, 2, 3, 4, 4]


def test_within_zero_compares_values_without_rounding(workspace):
    workspace.create_table(
        "id UInt64, x Int64, y Float64", f"(0, {2**60}, 0), (1, {2**60 + 1}, 0), (2, 0, 0), (3, 0, -0.0)"
    )
    build_index(workspace.client, workspace.fit_model(["x", "y"], **FIT_OPTIONS, scaling="none"))
    assert find_keep_ids(workspace, 0) == [0, 1, 2, 2]


@pytest.mark.parametrize("within", [0.02, 0.05, 0.15])
def test_dense_groups_match_brute_force(workspace, within):
    random = np.random.default_rng(0)
    points = random.uniform(0, 3, (40, 3))[random.integers(40, size=1500)] + random.normal(0, 0.04, (1500, 3))
    build_index(
        workspace.client, workspace.fit_model(workspace.create_points_table(points, packed=True), **FIT_OPTIONS)
    )
    _, groups = connected_components(cdist(points, points) <= within)
    assert find_keep_ids(workspace, within) == np.unique(groups, return_index=True)[1][groups].tolist()
