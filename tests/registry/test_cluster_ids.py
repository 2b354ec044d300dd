"""An id and its name follow a cluster's members through changed settings, broken batches and pruning."""

from collections import Counter

import numpy as np
import pytest
from sklearn.datasets import load_digits

from airflow_kmeans import Feature, Query, Refresh, Registry
from tests.support.tables import generate_blobs

CENTERS = [(10, 10, 90), (30, 10, 50), (10, 30, 10)]
POINTS, GROUPS = generate_blobs(600, CENTERS)
ALWAYS = Refresh(publish="always")
NAMES = {0: "a", 1: "b", 2: "c"}


def fit_named_model(workspace, features=("x0", "x1"), points=POINTS, **settings):
    """Fit a first version, in an order that no new model has by itself. Return it and each row's id."""
    workspace.create_points_table(points)
    model = workspace.fit_model(
        list(features), init=points[[GROUPS.tolist().index(group) for group in (1, 2, 0)], :2].tolist(), **settings
    )
    Registry(workspace.client).name_clusters("model", NAMES)
    return model, workspace.predict_clusters(model)


@pytest.mark.parametrize(
    "change",
    [
        {"features": [Feature(column="x0", log=True), "x1"]},
        {"features": ["x0", "x1", "x2"]},
        {"features": ["x2"]},
        {"features": ["x2"], "id_column": "id"},
        {"distance": "cosine", "scaling": "none"},
        {"distance": "manhattan"},
        {"algorithm": "gaussian", "features": ["x1", "x2"]},
        {"algorithm": "ward", "outliers": "clip"},
    ],
    ids=["log", "added feature", "other feature", "snapshot", "cosine", "manhattan", "gaussian", "ward"],
)
def test_ids_and_names_carry_over_to_other_settings(workspace, change):
    _, labels = fit_named_model(workspace)
    new = workspace.fit_model(**{"features": ["x0", "x1"], "k": 3} | change)
    assert workspace.predict_clusters(new) == labels
    assert (new.names, new.published, new.drift.moved_share, new.warnings) == (NAMES, True, 0, [])


def test_a_clipped_cluster_keeps_its_id(workspace):
    points = np.vstack([POINTS, generate_blobs(5, [(5000, 10, 0)])[0]])
    workspace.create_points_table(points)
    features = [Feature(column="x0", log=False), "x1"]
    old = workspace.fit_model(features, init=[(5000, 10), (20, 10), (10, 30)])
    new = workspace.fit_model(features, k=4, outliers="clip")
    counts = Counter(zip(workspace.predict_clusters(old), workspace.predict_clusters(new), strict=True))
    assert {(flow.source, flow.target): flow.rows for flow in new.drift.flows} == counts
    assert counts[2, 2] == (GROUPS == 2).sum()


def test_ids_follow_their_members_when_an_automatic_logarithm_ends(workspace):
    spend = np.exp(np.random.default_rng(0).normal(0, 1.5, 600))
    features = workspace.create_points_table(np.c_[POINTS[:, 2], POINTS[:, 2], POINTS[:, 1], spend])
    features[-1] = Feature(column="x3", weight=0.2)
    old = workspace.fit_model(features, k=3)
    new = workspace.fit_model(features, k=3, scaling="standard")
    assert (old.space.automatic_logs, new.space.automatic_logs) == (["x3"], [])
    assert workspace.predict_clusters(new) == workspace.predict_clusters(old)


@pytest.mark.parametrize("id_column", ["id", None])
def test_stored_labels_carry_the_ids_when_the_old_columns_are_gone(workspace, id_column):
    _, labels = fit_named_model(workspace, id_column=id_column)
    source = Query(sql=f"SELECT id, x2 FROM {workspace.database}.data")
    new = workspace.fit_model(["x2"], k=3, source=source, id_column=id_column)
    if id_column:
        assert (workspace.predict_clusters(new), new.names, new.drift.moved_share) == (labels, NAMES, 0)
    else:
        assert (new.cluster_ids, new.names, new.drift, new.published) == ([3, 4, 5], {}, None, True)
        assert "starts afresh" in new.warnings[0]


def test_stored_labels_carry_the_ids_over_shards(sharded):
    def fit_column(column, sign):
        for index, node in enumerate(sharded.nodes):
            node.create_table(f"id UInt64, {column} Float64", "", name="data_local")
            node.execute_statements(
                f"INSERT INTO data_local SELECT number, {sign} * (number % 3) FROM numbers({90 * index}, 90)"
            )
        sharded.create_distributed_table()
        return sharded.predict_clusters(sharded.fit_model([column], k=3, id_column="id"))

    assert fit_column("old", 1) == fit_column("new", -1)


@pytest.mark.parametrize(
    "broken",
    [
        POINTS * [-1, 1, 1],
        POINTS[:, [2, 0, 1]],
        POINTS * [1.8, 1, 1] + [32, 0, 0],
        np.where((np.arange(600)[:, None] % 10 == 0) & [True, False, False], -9999, POINTS),
        np.where(GROUPS[:, None] == 1, np.nan, POINTS),
        POINTS[GROUPS == 0],
    ],
    ids=["flipped sign", "swapped columns", "Fahrenheit", "placeholder", "a third missing", "one cluster"],
)
def test_all_ids_and_names_return_with_the_good_rows(workspace, broken):
    _, labels = fit_named_model(workspace)
    workspace.create_points_table(broken)
    assert workspace.fit_model(["x0", "x1"], k=3, refresh=ALWAYS).published
    workspace.create_points_table(POINTS)
    repaired = workspace.fit_model(["x0", "x1"], k=3, refresh=ALWAYS)
    assert (workspace.predict_clusters(repaired), repaired.names) == (labels, NAMES)


def test_a_cluster_returns_after_its_versions_were_pruned(workspace):
    _, labels = fit_named_model(workspace)
    workspace.create_points_table(POINTS[GROUPS != 1])
    versions = [workspace.fit_model(["x0", "x1"], k=2, refresh=ALWAYS) for _ in range(2)]
    assert Registry(workspace.client).prune("model", keep=1) == [1]
    workspace.create_points_table(POINTS)
    new = workspace.fit_model(["x0", "x1"], k=3, refresh=ALWAYS)

    assert list(map(str, versions[0].drift.events)) == ["Cluster 0 has vanished."]
    assert list(map(str, new.drift.events)) == ["Cluster 0 has returned."]
    assert (workspace.predict_clusters(new), new.names, new.earlier_partitions) == (labels, NAMES, ())


def test_one_digit_does_not_inherit_the_id_of_another(workspace):
    images, digits = load_digits(return_X_y=True)

    def fit_digits(included):
        is_included = np.isin(digits, included)
        features = workspace.create_points_table(images[is_included], packed=True)
        model = workspace.fit_model(features, k=4, scaling="none", refresh=ALWAYS)
        labels = np.array(workspace.predict_clusters(model))
        return [np.bincount(labels[digits[is_included] == digit]).argmax() for digit in included]

    first, second, third = map(fit_digits, [(0, 4, 6, 3), (0, 4, 6, 7), (0, 4, 6, 3)])
    assert (second, third) == ([*first[:3], 4], first)
