import numpy as np
import pytest

from airflow_kmeans import CustomDistance, Feature, StartRows
from tests.support.points import query_stored_labels
from tests.support.tables import assert_same_model, generate_blobs

FEATURES = [
    Feature(column="x0", log=True, weight=2),
    Feature(expression="if(id % 13 = 0, [], [toFloat32(x1), toFloat32(x2)])"),
    Feature(expression="(toDecimal32(x0, 1), x2 > 3)"),
    Feature(expression="if(id % 17 = 0, NULL, ['a', 'b', 'c', 'a'][id % 4 + 1])", max_categories=2),
    Feature(expression="toDateTime(toInt64(1e9 + x2 * 9000), 'UTC')", cycle="day"),
]
COLLECTIONS = [
    Feature(expression="arraySlice(['a', 'b', 'c'], 1, id % 4)", max_categories=2),
    Feature(expression="map(toString(id % 2), x0)"),
]
MANY_VALUES = Feature(expression="id % 70", category=True, max_categories=70)


@pytest.mark.parametrize(
    ("connected", "features", "settings"),
    [
        (False, FEATURES, {"distance": "manhattan", "scaling": "robust", "outliers": "drop", "weight": "w"}),
        (True, [*COLLECTIONS, Feature(expression="toBool(x1 > 3)")], {"weight": "w"}),
        (True, FEATURES, {"distance": "cosine", "missing": "fill", "outliers": "clip", "scaling": "minmax"}),
        (
            False,
            [Feature(expression="exp(x0)"), MANY_VALUES],
            {"distance": CustomDistance(sql="L1Distance"), "init": StartRows(where="id < 3")},
        ),
    ],
)
@pytest.mark.slow
def test_shards_give_the_model_of_one_server(workspace, sharded, connected, features, settings):
    points, truth = generate_blobs(900, [[0, 0, 0], [5, 1, 6], [1, 7, 3]])
    points[5, 1], weights = 300, np.random.default_rng(0).uniform(0.5, 2, 900)
    workspace.create_points_table(points, weights=weights)
    sharded.create_sharded_points(points, shard_of=truth % len(sharded.nodes), weights=weights)
    settings = {"k": 3, "id_column": "id", "max_iterations": 4} | settings

    single_node_model, sharded_model = (
        workspace.fit_model(features, **settings),
        sharded.fit_model(features, connected=connected, **settings),
    )
    assert_same_model(single_node_model, sharded_model)
    assert (
        sharded.predict_clusters(sharded_model)
        == query_stored_labels(sharded, sharded_model)
        == workspace.predict_clusters(single_node_model)
    )
