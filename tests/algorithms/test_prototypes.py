"""k-prototypes and k-modes against NumPy and the kmodes package."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kmodes.kmodes import KModes
from kmodes.kprototypes import KPrototypes

from airflow_kmeans import Feature, StartRows
from tests.algorithms.support import build_algorithm, compute_statistics
from tests.support import reference


def generate_codes(row_count, columns, k, values=4, noise=0.5, seed=0):
    """Each row repeats one of `k` patterns of codes, but for some random ones."""
    random = np.random.default_rng(seed)
    true_labels, patterns = random.integers(k, size=row_count), random.integers(values, size=(k, columns))
    return np.where(
        random.random((row_count, columns)) < noise,
        random.integers(values, size=(row_count, columns)),
        patterns[true_labels],
    ), true_labels


def create_code_table(workspace, codes, numbers=None):
    """A table of the texts `c0`, `c1`, ... and then the numbers."""
    count = codes.shape[1]
    columns = workspace.create_points_table(codes if numbers is None else np.hstack([codes, numbers]), "raw")
    texts = ", ".join(f"concat('v', toString(x{i})) AS c{i}" for i in range(count))
    workspace.execute_statements(
        f"CREATE OR REPLACE TABLE data ENGINE = MergeTree ORDER BY id AS SELECT *, {texts} FROM raw"
    )
    return [f"c{i}" for i in range(count)] + columns[count:]


def get_modes(model, count):
    descriptions = [model.space.describe(centroid) for centroid in model.centroids]
    return np.array([[int(description[f"c{i}"][1:]) for i in range(count)] for description in descriptions])


def test_k_modes_counts_mismatches_and_has_no_more_than_the_best_of_ten_of_kmodes(workspace):
    codes, _ = generate_codes(300, 8, 6)
    model = workspace.fit_model(create_code_table(workspace, codes), algorithm="prototypes", k=5, id_column="id")
    mismatches, labels = (
        (codes[:, None] != get_modes(model, 8)).sum(axis=2),
        np.array(workspace.predict_clusters(model)),
    )

    assert model.sse == mismatches.min(axis=1).sum() == mismatches[range(300), labels].sum()
    assert model.sse <= KModes(5, init="Huang", n_init=10, random_state=0).fit(codes).cost_
    assert (np.sort(mismatches)[:, 0] == np.sort(mismatches)[:, 1]).sum() > 20  # rows that tie
    assert np.bincount(labels).tolist() == model.sizes
    assert workspace.query_column("SELECT cluster FROM kmeans_current_labels_model ORDER BY id") == labels.tolist()


def test_mixed_columns_cost_no_more_than_the_best_of_ten_of_kmodes(workspace):
    codes, true_labels = generate_codes(150, 3, 4)
    numbers = 50 * np.random.default_rng(1).standard_normal((150, 2)) + 60 * true_labels[:, None]
    model = workspace.fit_model(
        create_code_table(workspace, codes, numbers), algorithm="prototypes", k=4, scaling="standard"
    )
    scaled, labels = reference.standardize_points(numbers), np.array(workspace.predict_clusters(model))

    means = np.array([scaled[labels == j].mean(axis=0) for j in range(4)])
    assert model.sse == pytest.approx(
        ((scaled - means[labels]) ** 2).sum() + (codes != get_modes(model, 3)[labels]).sum()
    )
    expected = KPrototypes(4, gamma=1, n_init=10, random_state=0).fit(np.hstack([codes, scaled]), categorical=[0, 1, 2])
    assert model.sse <= expected.cost_ * (1 + 1e-9)


def test_steps_from_given_rows_reach_modes_and_means_and_follow_feature_weights(workspace):
    codes, _ = generate_codes(400, 2, 3)
    numbers = np.random.default_rng(1).standard_normal((400, 1))
    features = [Feature(column=create_code_table(workspace, codes, numbers)[0], weight=2), "c1", "x2"]
    model = workspace.fit_model(features, algorithm="prototypes", init=StartRows(where="id < 3"), moved_threshold=1)
    labels, modes, scaled = (
        np.array(workspace.predict_clusters(model)),
        get_modes(model, 2),
        reference.standardize_points(numbers),
    )

    assert (model.stopped_by, model.iterations > 2) == ("moved_threshold", True)
    assert modes.tolist() == [[np.bincount(column).argmax() for column in codes[labels == j].T] for j in range(3)]
    within = sum(scaled[labels == j].var() * (labels == j).sum() for j in range(3))
    assert model.sse == pytest.approx(within + ((codes != modes[labels]) @ [4, 1]).sum())


def test_thousands_of_values_are_fine_and_ids_follow_the_modes_not_their_codes(workspace):
    codes, _ = generate_codes(12_000, 3, 3, values=5000, noise=0.3)
    first = workspace.fit_model(create_code_table(workspace, codes), algorithm="prototypes", k=3)
    assert first.sse == (codes[:, None] != get_modes(first, 3)).sum(axis=2).min(axis=1).sum() < 0.31 * codes.size

    later = workspace.fit_model(create_code_table(workspace, codes[:9000]), algorithm="prototypes", k=3)
    assert (later.published, later.cluster_ids, later.drift.max_shift) == (True, [0, 1, 2], 0)
    assert get_modes(later, 3).tolist() == get_modes(first, 3).tolist()


@given(seed=st.integers(0, 10**6), k=st.integers(1, 5))
def test_an_update_gives_the_weighted_modes_and_means_and_its_exact_gain(seed, k):
    random = np.random.default_rng(seed)
    points = np.column_stack([random.integers(4, size=(80, 2)), 3 * random.standard_normal(80)])
    weights = random.uniform(0.1, 3, 80)
    algorithm = build_algorithm(points, weights, code_counts=[4, 4], algorithm="prototypes", k=k)
    mismatch = np.cov(points[:, 2], aweights=weights, bias=True)

    def compute_costs(prototypes):
        offsets = points[:, None] - prototypes
        return mismatch * (offsets[:, :, :2] != 0).sum(axis=2) + offsets[:, :, 2] ** 2

    statistics = compute_statistics(points, weights, compute_costs(points[:k]))
    labels = compute_costs(points[:k]).argmin(axis=1)
    member_weights = weights * (labels == np.arange(k)[:, None])
    code_weights = [member_weights @ np.eye(5)[points[:, index].astype(int)] for index in range(2)]
    statistics.sums.update(code_0=code_weights[0], code_1=code_weights[1])

    update = algorithm.update(points[:k], statistics, None)

    means = [np.average(points[:, 2], weights=cluster_weights) for cluster_weights in member_weights]
    np.testing.assert_allclose(update.parameters, np.column_stack([*np.argmax(code_weights, axis=2), means]))
    cost_after = weights @ compute_costs(update.parameters)[range(80), labels]
    assert update.improvement == pytest.approx(1 - cost_after / statistics.sse, abs=1e-5)
