import numpy as np
import pytest

from airflow_kmeans import Feature
from airflow_kmeans.features.tails import needs_logarithm
from tests.support import reference
from tests.support.points import assert_model_describes
from tests.support.tables import assert_same_model

RANDOM = np.random.default_rng(0)
ROWS = 3000
SPEND, AGE = RANDOM.lognormal(6, 1.4, ROWS), RANDOM.normal(40, 10, ROWS)
CUSTOMERS = np.c_[SPEND, AGE]
LOGS = np.c_[reference.apply_log(SPEND), AGE]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        pytest.param(SPEND, True, id="spend"),
        pytest.param(np.floor(1 + 2 * RANDOM.pareto(1.5, ROWS)), True, id="visits"),
        pytest.param(SPEND * RANDOM.choice([-1, 1], ROWS), True, id="profit and loss"),
        pytest.param(SPEND * (RANDOM.random(ROWS) < 0.4), True, id="spend of a minority"),
        pytest.param(AGE, False, id="normal"),
        pytest.param(RANDOM.exponential(100, ROWS), False, id="exponential"),
        pytest.param(np.r_[AGE, [2000] * 10], False, id="a few errors"),
        pytest.param(np.r_[AGE, AGE[:60] + 500], False, id="a small far cluster"),
        pytest.param(SPEND * 1e-9, True, id="spend in billions"),
        pytest.param(np.r_[np.zeros(ROWS), SPEND[:20]], False, id="nearly always 0"),
        pytest.param(np.ones(5), False, id="constant"),
        pytest.param(np.r_[RANDOM.exponential(12, ROWS), [1400] * 12], False, id="skewed, with a few errors"),
    ],
)
def test_only_a_long_tail_that_it_shortens_gets_a_logarithm(values, expected):
    assert needs_logarithm(values, np.ones(len(values))) == expected


def test_a_long_tail_is_clustered_by_its_logarithm_and_the_model_says_so(workspace):
    model = workspace.fit_model(workspace.create_points_table(CUSTOMERS), k=4, id_column="id")
    assert_model_describes(workspace, model, reference.standardize_points(LOGS))
    assert model.space.automatic_logs == ["x0"]
    assert model.warnings[0].startswith("Clustered by logarithm, for a long tail: 'x0'.")


@pytest.mark.parametrize(
    ("first", "settings"), [("x0", {"scaling": "standard"}), (Feature(column="x0", log=False), {})]
)
def test_an_explicit_setting_gives_plain_z_scores(workspace, first, settings):
    workspace.create_points_table(CUSTOMERS)
    assert_model_describes(
        workspace, workspace.fit_model([first, "x1"], k=2, **settings), reference.standardize_points(CUSTOMERS)
    )


def test_only_usable_rows_count_and_each_by_its_weight(workspace):
    in_tail = np.quantile(SPEND, 0.9) < SPEND
    assert not workspace.fit_model(
        workspace.create_points_table(CUSTOMERS, weights=np.where(in_tail, 1e-6, 1)), k=2, weight="w"
    ).space.automatic_logs
    gaps = np.c_[SPEND, np.where(in_tail, np.nan, AGE)]
    assert not workspace.fit_model(workspace.create_points_table(gaps), name="skipped", k=2).space.automatic_logs
    assert workspace.fit_model(["x0", "x1"], name="filled", k=2, missing="fill").space.automatic_logs == ["x0"]


def test_row_order_changes_nothing(workspace):
    shuffled = workspace.fit_model(workspace.create_points_table(CUSTOMERS), k=3)
    assert_same_model(
        shuffled, workspace.fit_model(workspace.create_points_table(CUSTOMERS[SPEND.argsort()]), name="sorted", k=3)
    )
    assert shuffled.space.automatic_logs == ["x0"]


@pytest.mark.parametrize("long_first", [True, False])
def test_a_run_keeps_the_choice_of_the_model_that_it_continues(workspace, long_first):
    tables = [CUSTOMERS, np.c_[SPEND.clip(max=np.quantile(SPEND, 0.96)), AGE]][:: 1 if long_first else -1]
    first, second = (workspace.fit_model(workspace.create_points_table(points), k=3) for points in tables)
    assert first.space.automatic_logs == second.space.automatic_logs == ["x0"] * long_first
    assert second.drift.against_version == 1
    assert workspace.fit_model(["x0", "x1"], k=3, name="new").space.automatic_logs == ["x0"] * (not long_first)
