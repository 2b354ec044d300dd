"""Labels do not depend on a feature's unit, and a logarithm neither depends on refunds nor creates clusters."""

from itertools import count
from typing import get_args

import numpy as np
import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from airflow_kmeans import Feature, KMeansSpec, Registry, fit

SPEND = np.random.default_rng(0).lognormal(6, 1.4, 3000)


@pytest.mark.parametrize("algorithm", get_args(KMeansSpec.model_fields["algorithm"].annotation))
def test_changing_the_unit_of_a_feature_changes_no_label(workspace, algorithm):
    @seed(0)
    @settings(max_examples=4, deadline=None, database=None, phases=[Phase.generate])
    @given(
        data_seed=st.integers(0, 2**32 - 1),
        units=st.lists(st.sampled_from([1e-6, 1 / 60, 0.3048, 100, 1e9]), min_size=4, max_size=4),
        k=st.integers(2, 4),
        log=st.sampled_from([None, True]),
    )
    def check_labels(data_seed, units, k, log):
        random = np.random.default_rng(data_seed)
        group = random.integers(3, size=400)
        spend = random.lognormal(4 + group, 1.5) * random.choice([1, 0, -0.1], 400, p=[0.96, 0.02, 0.02])
        profit = 100 * random.standard_t(2, 400)
        points = np.c_[spend, profit, random.normal(30 + 10 * group, 4), random.poisson(2 + 3 * group)]
        features = [Feature(column="x0", log=log), Feature(column="x1", log=log), "x2", "x3"]
        if algorithm == "prototypes":
            features.append(Feature(expression="toString(id % 3)"))
        labels = []
        for values in (points, points * units):
            workspace.create_points_table(values)
            labels.append(
                workspace.predict_clusters(
                    workspace.fit_model(features, name=f"model{next(model_numbers)}", algorithm=algorithm, k=k)
                )
            )
        assert labels[0] == labels[1]

    model_numbers = count()
    check_labels()


@pytest.mark.parametrize(
    "feature",
    [
        "x0",
        Feature(column="x0", log=True),
        Feature(expression="[x0, 2 * x0]", log=True),
        Feature(expression="(x0, w + id % 7)", log=True),
        Feature(expression="map('spend', x0, 'visits', w + id % 7)", log=True),
    ],
    ids=["automatic", "number", "array", "tuple", "map"],
)
def test_dollars_and_millions_give_the_same_clusters(workspace, feature):
    workspace.create_points_table(SPEND)
    dollars = workspace.fit_model([feature], k=4, name="dollars")
    workspace.create_points_table(SPEND / 1e6)
    millions = workspace.fit_model([feature], k=4, name="millions")
    assert millions.sizes == dollars.sizes
    assert min(millions.sizes) > 300
    np.testing.assert_allclose(millions.centroids[:, 0] * 1e6, dollars.centroids[:, 0])


@pytest.mark.parametrize("zero", [0, 1e-14], ids=["exact", "rounding error"])
def test_a_few_refunds_keep_the_logarithm(workspace, zero):
    random = np.random.default_rng(1)
    visits = np.ceil(SPEND / random.lognormal(5.5, 0.5, 3000))
    spend = np.r_[-random.lognormal(5, 1.4, 40), np.full(10, zero), SPEND[50:]]
    visits[:50] = 1
    model = workspace.fit_model(workspace.create_points_table(np.c_[random.exponential(90, 3000), visits, spend]), k=5)
    assert model.space.automatic_logs == ["x1", "x2"]
    assert min(model.sizes) > 0.03 * 3000


@pytest.mark.parametrize(("centre", "log"), [(0, None), (0.5, None), (0, True)])
def test_a_signed_profit_with_one_mode_has_no_clear_k(workspace, centre, log):
    workspace.create_points_table(SPEND * np.random.default_rng(1).normal(centre, 1, 3000))
    model = workspace.fit_model([Feature(column="x0", log=log)], k=range(2, 7))
    assert not model.choice.clear


def test_a_refit_keeps_the_transform_of_the_model_that_it_continues(workspace):
    features = [Feature(column="x0", log=True), "x1"]
    workspace.create_points_table(np.c_[SPEND, SPEND[::-1]])
    first = workspace.fit_model(features, k=3)
    workspace.create_points_table(np.c_[SPEND, SPEND[::-1]] * 1.2)
    second = workspace.fit_model(features, k=3)
    assert second.drift.against_version == 1
    np.testing.assert_array_equal(second.space.log_scales, first.space.log_scales)
    np.testing.assert_allclose(
        workspace.fit_model(features, k=3, name="new").space.log_scales, first.space.log_scales * 1.2
    )


@pytest.mark.parametrize("log", [None, True])
def test_a_model_stored_without_log_scales_and_its_refit_use_a_scale_of_1(workspace, log):
    workspace.create_points_table(SPEND)
    spec = workspace.fit_model([Feature(column="x0", log=log)], k=1).spec
    workspace.execute_statements(
        "ALTER TABLE kmeans_models UPDATE details = replaceAll(details, 'log_scales', 'unknown_key') WHERE 1 "
        "SETTINGS mutations_sync = 1"
    )
    assert Registry(workspace.client).load("model").space.log_scales.tolist() == [1]
    assert fit(workspace.client, spec).centroids[0, 0] == pytest.approx(np.expm1(np.log1p(SPEND).mean()))
