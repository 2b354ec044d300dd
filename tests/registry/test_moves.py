"""Who moved between two versions."""

import pytest

from airflow_kmeans import Refresh, Registry

MOVES = "SELECT * FROM kmeans_current_moves_model ORDER BY id"


def add_version(workspace, rows, **settings):
    workspace.create_table("id UInt8, other UInt8 MATERIALIZED id + 10, x Float64", rows)
    return workspace.fit_model(["x"], **{"k": 2, "id_column": "id"} | settings)


def test_the_view_and_compare_show_who_moved_came_and_left(workspace):
    registry = Registry(workspace.client)
    add_version(workspace, "(1, 0), (2, 1), (3, 10), (4, 11)")
    assert workspace.query_rows(MOVES) == [(1, None, 0), (2, None, 0), (3, None, 1), (4, None, 1)]
    add_version(workspace, "(1, 10), (2, 11), (3, 0), (4, 1)", refresh=Refresh(publish="never"))
    add_version(workspace, "(1, 0), (2, 10), (3, 11), (5, 1)")
    moves = [(1, 0, 0), (2, 0, 1), (3, 1, 1), (4, 1, None), (5, None, 0)]
    assert workspace.query_rows(MOVES) == moves

    comparison = registry.compare("model", 1)
    assert {(move.from_cluster, move.to_cluster, move.rows) for move in comparison.moves} == {
        (*move[1:], 1) for move in moves
    }
    assert comparison.changed_share == pytest.approx(1 / 3)
    assert all(flow.source == flow.target for flow in comparison.flows)  # the model itself has not drifted
    assert registry.compare("model", 1, 2).changed_share == 1

    for _ in range(2):
        registry.publish("model", 1)
        assert workspace.query_rows(MOVES) == [(id_, after, before) for id_, before, after in moves]


def test_ids_of_another_column_are_not_compared(workspace):
    add_version(workspace, "(1, 0), (11, 10)")
    add_version(workspace, "(1, 0), (11, 10)", id_column="other")
    assert Registry(workspace.client).compare("model", 1).moves == ()
    assert workspace.query_rows(MOVES) == [(11, None, 0), (21, None, 1)]


def test_moves_are_found_across_shards(sharded):
    for points in ([0, 1, 2, 10, 11, 12], [0, 1, 12, 10, 11, 2]):
        sharded.fit_model(sharded.create_sharded_points(points), k=2, id_column="id", connected=True)
    assert sharded.query_rows(MOVES) == [(0, 0, 0), (1, 0, 0), (2, 0, 1), (3, 1, 1), (4, 1, 1), (5, 1, 0)]
    assert Registry(sharded.client).compare("model", 1).changed_share == pytest.approx(1 / 3)
