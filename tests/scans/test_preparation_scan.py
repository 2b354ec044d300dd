"""The worker prepares the sample in NumPy, and must get the points that ClickHouse computes."""

import itertools

import numpy as np
import pytest

from airflow_kmeans import Feature
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.replies import to_floats, to_matrix
from airflow_kmeans.features.relation import POINT
from airflow_kmeans.scans.preparation import SourceProfiler
from airflow_kmeans.scans.source import open_training_source
from tests.support.tables import generate_blobs

FEATURES = [
    Feature(expression="if(id % 31 = 0, NULL, exp(x1))"),
    Feature(expression="if(id % 29 = 0, NULL, toDecimal32(x1, 1))", log=True, weight=3),
    Feature(expression="if(id % 37 = 0, [], [toFloat32(x1), toFloat32(x2)])"),
    Feature(expression="[toNullable(toInt16(x0)), if(id = 9, NULL, 4)]", log=True),
    Feature(expression="(toInt8(x0), x2 > 3)"),
    Feature(expression="if(id % 41 = 0, NULL, ['a', '(other)', '\\xff', 'é', ''][id % 5 + 1])", max_categories=2),
    Feature(expression="toLowCardinality(toFixedString(toString(id % 30), 3))", category=True, max_categories=28),
    Feature(expression="if(id = 8, NULL, toDateTime(toInt64(1e9 + x2 * 9000), 'UTC'))", cycle="day"),
    Feature(expression="if(id = 7, NULL, toBool(x1 > 3))"),
    Feature(expression="arraySlice(['a', NULL, 'b', 'a', 'c'], 1, id % 6)", max_categories=2),
    Feature(expression="map(toString(id % 2), x0, '1', NULL)", log=True),
    Feature(expression="map(id % 3, if(id = 6, nan, x2))", max_categories=2),
    Feature(expression="toDate(19000 + toInt32(x0))"),
]
OPTIONS = [
    {"missing": missing, "outliers": outliers, "scaling": scaling}
    for (missing, outliers), scaling in zip(
        [*itertools.product(["skip", "fill"], ["keep", "clip", "drop"])] * 3,
        itertools.cycle([None, "standard", "minmax", "robust", "none"]),
    )
]


def prepare_sample(workspace, features, **settings):
    spec = workspace.build_spec(features, k=2, **settings)
    db = Connection(workspace.client)
    source = open_training_source(db, spec, None)
    profiler = SourceProfiler(db, source, spec)
    preparation, sample = profiler.learn_space(profiler.profile_features(profiler.detect_encodings(None), None, None))
    return preparation, sample, source.build_relation(preparation.space, spec.weight)


@pytest.mark.parametrize("seed", range(len(OPTIONS)))
def test_the_sample_has_the_points_that_clickhouse_computes(workspace, seed):
    random = np.random.default_rng(seed)
    points, _ = generate_blobs(120, [[0, 0, 0], [5, 1, 6], [1, 7, 3]], seed=seed)
    points[1, 0] = 100
    workspace.create_points_table(points, weights=random.choice([0, 0.5, 1, 1, 2, 3], 120))
    features = ["x0", *(FEATURES[(4 * seed + offset) % len(FEATURES)] for offset in range(4))]
    settings = [{}, {"distance": "cosine"}, {"algorithm": "prototypes"}, {"weight": "w"}][seed % 4]
    preparation, sample, relation = prepare_sample(workspace, features, **OPTIONS[seed], **settings)

    query = relation.build_select({"point": POINT, "weight": relation.weight or "1"})
    reply = Connection(workspace.client).query_columns(query)
    expected = to_matrix(reply["point"], relation.vector.width)
    differences = np.abs(expected[:, None] - sample.points).max(axis=2)
    assert differences.min(axis=1).max() < 1e-9 * max(1, np.abs(expected).max())
    np.testing.assert_array_equal(np.bincount(differences.argmin(axis=1)), sample.counts)
    np.testing.assert_allclose(np.bincount(differences.argmin(axis=1), to_floats(reply["weight"])), sample.weights)
    assert (preparation.row_counts.rows, sample.is_complete) == (len(expected), True)


def test_a_long_tail_with_missing_values_gets_a_logarithm_when_they_are_filled(workspace):
    spend = np.random.default_rng(0).lognormal(6, 1.4, 3000)
    spend[::20] = np.nan
    preparation, _, _ = prepare_sample(workspace, workspace.create_points_table(spend), missing="fill")
    assert preparation.space.automatic_logs == ["x0"]


def test_the_sample_keeps_the_rows_of_a_source_with_sparse_columns(workspace):
    points = np.zeros((1000, 2))
    points[500:510, 0] = points[990:, 1] = np.arange(100, 110)
    model = workspace.fit_model(workspace.create_points_table(points), k=3, scaling="none")
    sparse_columns = workspace.query_column(
        "SELECT column FROM system.parts_columns "
        "WHERE database = currentDatabase() AND table = 'data' AND serialization_kind = 'Sparse'"
    )
    assert sorted(sparse_columns) == ["x0", "x1"]
    assert sorted(model.centroids.tolist()) == [[0, 0], [0, 104.5], [104.5, 0]]
