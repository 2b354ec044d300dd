"""Sampling plans as functions of plain values."""

from dataclasses import replace

import numpy as np

from airflow_kmeans.features.raw_rows import RawRows
from airflow_kmeans.features.sampling import SamplingPlan, thin_rows


def build_rows(values, weights, random):
    keys = random.integers(2**64, size=len(values), dtype=np.uint64)
    return RawRows(keys, values, {}, weights, np.ones(len(values)))


def test_a_plan_covers_another_exactly_if_no_row_has_a_lower_probability():
    random = np.random.default_rng(0)
    outcomes = []
    for _ in range(200):
        other = SamplingPlan(1e-9, 1e-6, random.normal(size=2), 1e-6 * random.uniform(0.5, 2, 2))
        plan = replace(
            other,
            per_weight=other.per_weight * random.uniform(0.9, 2),
            center=other.center + random.normal(0, 0.2, 2),
            coefficients=other.coefficients * random.uniform(1.1, 2, 2),
        )
        rows = build_rows(np.mgrid[-9:9:150j, -9:9:150j].reshape(2, -1).T + other.center, np.ones(150**2), random)
        margin = (plan.compute_probabilities(rows) - other.compute_probabilities(rows)).min()
        outcomes.append(plan.covers(other))
        assert margin >= 0 if outcomes[-1] else margin < 1e-8  # the grid can miss the worst row by that much
    assert 40 < sum(outcomes) < 160


def test_a_plan_does_not_cover_one_with_any_larger_term():
    other = SamplingPlan(0.1, 0.1, np.zeros(2), np.ones(2))
    plan = SamplingPlan(0.2, 0.2, np.zeros(2), np.full(2, 2.0))
    assert plan.covers(other)
    assert SamplingPlan().covers(other)
    assert not plan.covers(SamplingPlan())
    for change in ({"uniform": 0.05}, {"per_weight": 0.05}, {"coefficients": np.r_[2, 0.9]}, {"coefficients": None}):
        assert not replace(plan, **change).covers(other)


def test_the_weights_of_a_sample_are_unbiased():
    random = np.random.default_rng(0)
    rows = build_rows(random.lognormal(size=(200_000, 1)), random.uniform(1, 3, 200_000), random)
    sample = thin_rows(rows, SamplingPlan(0.02, 0.01, np.ones(1), np.full(1, 0.01)), len(rows))
    assert len(sample.rows) < len(rows) / 5
    np.testing.assert_allclose(sample.weights.sum(), rows.weights.sum(), rtol=0.02)
    np.testing.assert_allclose(sample.weights @ sample.rows.values**2, rows.weights @ rows.values**2, rtol=0.01)
