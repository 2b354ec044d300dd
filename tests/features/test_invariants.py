import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_kmeans import CustomDistance, Feature
from tests.support.points import query_stored_labels
from tests.support.tables import assert_same_model, generate_blobs

NAMES = (f"model_{number}" for number in itertools.count())
seeds = st.integers(0, 1000)
options = st.fixed_dictionaries(
    {
        "scaling": st.sampled_from([None, "standard", "minmax", "robust", "none"]),
        "missing": st.sampled_from(["skip", "fill"]),
        "outliers": st.sampled_from(["keep", "clip", "drop"]),
        "distance": st.sampled_from(["euclidean", "cosine", "manhattan", CustomDistance(sql="LinfDistance")]),
        "execution": st.sampled_from([{"read": "snapshot"}, {"read": "in_place"}]),
        "max_iterations": st.just(4),
    }
)
MIXED = [
    Feature(column="x0", weight=2),
    Feature(expression="if(id % 11 = 0, NULL, toDecimal32(x1, 1))", log=True),
    Feature(expression="if(id % 13 = 0, [], [toFloat32(x1), toFloat32(x2)])"),
    Feature(expression="(toInt8(x0), x2 > 3)"),
    Feature(expression="if(id % 17 = 0, NULL, ['a', 'b', 'c'][id % 3 + 1])", max_categories=2),
    Feature(expression="toDateTime(toInt64(1e9 + x2 * 9000), 'UTC')", cycle="day"),
    Feature(expression="toBool(x1 > 3)"),
    Feature(expression="arraySlice(['a', 'b', 'c'], 1, id % 4)", max_categories=2),
    Feature(expression="map(toString(id % 2), x0)", log=True),
    Feature(expression="toDate(19000 + toInt32(x0))"),
]


def generate_points(seed):
    points, _ = generate_blobs(80, [[0, 0, 0], [5, 1, 6], [1, 7, 3]], seed=seed)
    points[1, 0] = 100
    return points


@settings(max_examples=8)
@given(seeds, options, st.lists(st.sampled_from(MIXED), min_size=2, unique=True))
def test_prediction_reproduces_the_training_labels(workspace, seed, options, features):
    workspace.create_points_table(generate_points(seed))
    model = workspace.fit_model(features, name=next(NAMES), k=3, id_column="id", **options)
    predicted = workspace.predict_clusters(model)
    assert predicted == query_stored_labels(workspace, model)
    assert [predicted.count(cluster) for cluster in (*model.cluster_ids, None)] == [*model.sizes, model.skipped_rows]


@settings(max_examples=5)
@given(seeds, options)
def test_a_weight_equals_repeated_rows(workspace, seed, options):
    points, copies = generate_points(seed), np.random.default_rng(seed).integers(4, size=80)
    points[2, 1] = np.nan
    features = [*workspace.create_points_table(points, weights=copies), Feature(expression="x0 > 2 ? 'high' : 'low'")]
    weighted = workspace.fit_model(features, name=next(NAMES), k=3, weight="w", **options)
    workspace.create_points_table(points.repeat(copies, axis=0))
    repeated = workspace.fit_model(features, name=next(NAMES), k=3, **options)
    np.testing.assert_allclose(weighted.weights, repeated.sizes)
    np.testing.assert_allclose(weighted.centroids, repeated.centroids, atol=1e-9)
    np.testing.assert_allclose(weighted.sse, repeated.sse)


@settings(max_examples=4)
@given(seeds, st.sampled_from(["standard", "minmax", "robust"]), st.floats(-1e6, 1e6), st.integers(-30, 30))
def test_shifting_or_rescaling_a_scaled_column_changes_no_label(workspace, seed, scaling, shift, magnitude):
    points, labels = generate_points(seed), []
    for first in (points[:, 0], (points[:, 0] + shift) * 3.7**magnitude):
        features = workspace.create_points_table(np.c_[first, points[:, 1:]])
        labels.append(
            workspace.predict_clusters(
                workspace.fit_model(features, name=next(NAMES), k=4, scaling=scaling, outliers="clip")
            )
        )
    assert labels[0] == labels[1]


def test_the_order_of_the_rows_changes_no_bit_of_the_scaling(workspace):
    points = generate_points(0) * 1e-3 + 0.1
    model, other = (
        workspace.fit_model(workspace.create_points_table(rows), name=next(NAMES), k=3)
        for rows in (points, points[::-1])
    )
    assert (model.space.centre.tolist(), model.space.factor.tolist()) == (
        other.space.centre.tolist(),
        other.space.factor.tolist(),
    )
    assert_same_model(model, other)
