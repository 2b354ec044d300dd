"""What the defaults make of tables of customers."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from airflow_kmeans import Feature
from airflow_kmeans.features.defaults import choose_default_encoding, inherit_encodings
from airflow_kmeans.features.encodings import Number
from tests.support.tables import generate_blobs

RANDOM = np.random.default_rng(0)
SPEND = RANDOM.lognormal(6, 1.5, 4000)
VISITS = np.ceil(SPEND / RANDOM.lognormal(5.5, 0.5, 4000))
CUSTOMERS = np.c_[RANDOM.exponential(90, 4000), VISITS, SPEND]


def test_customers_fall_into_segments_of_useful_sizes(workspace):
    shares = np.divide(workspace.fit_model(workspace.create_points_table(CUSTOMERS), k=5).sizes, 4000)
    assert 0.03 < shares.min() < shares.max() < 0.4


def test_the_best_customers_are_a_long_tail_and_never_to_be_dropped(workspace):
    model = workspace.fit_model(workspace.create_points_table(CUSTOMERS), k=5, scaling="standard")
    assert model.warnings
    assert all("end of a long tail" in warning and "drop" not in warning for warning in model.warnings)


def test_small_true_clusters_get_no_advice(workspace):
    large, _ = generate_blobs(6000, [[150, 350], [180, 380], [210, 350]], spread=3.5)
    small, _ = generate_blobs(500, [[440, 300], [440, 400], [490, 350], [540, 300], [540, 400]], spread=9)
    model = workspace.fit_model(workspace.create_points_table(np.vstack([large, small])), k=8, scaling="none")
    assert (np.sort(model.sizes)[:5].sum(), model.warnings) == (500, [])


def test_a_few_stray_values_are_pointed_out(workspace):
    points, _ = generate_blobs(3000, [[10, 10], [20, 20]])
    points[:5, 1] *= 1000
    warnings = workspace.fit_model(workspace.create_points_table(points), k=3).warnings
    assert any("extreme values of 'x1' and no rows between them and the rest" in warning for warning in warnings)


def test_a_bool_that_is_noise_does_not_outweigh_the_categories(workspace):
    truth = RANDOM.integers(3, size=1500)
    noisy = np.where(RANDOM.random((3, 1500)) < 0.9, truth, RANDOM.integers(3, size=(3, 1500)))
    categories = [Feature(column=column, category=True) for column in workspace.create_points_table(noisy.T)]
    model = workspace.fit_model([*categories, Feature(expression="toBool(cityHash64(id) % 2)")], k=3)
    assert adjusted_rand_score(truth, workspace.predict_clusters(model)) > 0.9


@pytest.mark.parametrize(("features", "is_continued"), [(["flag"], True), (["flag", "other"], False)])
def test_a_model_that_took_a_bool_as_a_number_is_continued_so(workspace, features, is_continued):
    stored = Number.model_validate_json('{"kind": "number", "feature": {"column": "flag", "log": false}}')
    spec = workspace.build_spec(features)
    inherited = inherit_encodings(
        [choose_default_encoding(feature, "Bool", codes=False) for feature in spec.features], spec, [stored]
    )
    assert inherited == ([stored] if is_continued else None)
