import re
from datetime import date, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_kmeans.features.profile import DailyTotals
from airflow_kmeans.model.batch_checks import HISTORY_LENGTH, explain_broken_batch, get_history
from airflow_kmeans.model.day_checks import explain_broken_days, summarize_days
from airflow_kmeans.model.summaries import FeatureSummary
from tests.model.builders import CREATED_AT, build_model_from_points, build_period, seeds

INDEXES = np.arange(900)
VALUES = 10 + 20 * (INDEXES % 3 == 1) + np.sin(INDEXES)


def run_daily(batches):
    """Return the reason, or None, for each of `batches` after the first. Those without a reason are published."""
    published = None
    reasons = []
    for index, values in enumerate(batches):
        model = build_model_from_points(values, data_date=CREATED_AT + timedelta(index))
        if published:
            reasons.append(explain_broken_batch(model, published))
            if reasons[-1]:
                continue
            model = model.replace(recent_batches=get_history(published))
        published = model
    assert len(get_history(published)) <= HISTORY_LENGTH
    return reasons


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (VALUES[:18], "there are 18 where about 900 were expected"),
        (VALUES * 0, "'x0' varied, and now has one value"),
        (np.where(INDEXES % 20 == 1, VALUES, 0), "'x0' has one value in 95%"),
        (VALUES * 100, r"'x0' is typically 1,0\d\d, against 10\.\d+, as in other units"),
        (VALUES / 10, r"'x0' is typically 1\.0\d+, against 10\.\d+"),
        (-VALUES, r"'x0' has shifted: its median is -10\.\d+, against 10\.\d+"),
        (VALUES * 1.8 + 32, "'x0' has shifted"),
        (np.where(INDEXES % 10 == 0, -9999, VALUES), "'x0' is -9,999 in 10% of them"),
        (np.where(INDEXES % 5 == 0, 0, VALUES), "'x0' is 0 in 20% of them"),
    ],
)
def test_a_broken_batch_is_explained_each_time_and_does_not_block_the_next(values, expected):
    *reasons, after_repair = run_daily([VALUES, values, values, VALUES])
    assert all(re.search(expected, reason) for reason in reasons)
    assert after_repair is None


ORDINARY_CHANGES = {
    "weekend": VALUES[:135],
    "busy day": np.tile(VALUES, 12),
    "higher values": VALUES * 1.5,
    "one outlier": np.where(INDEXES == 7, 1e6, VALUES),
    "a new remote cluster": np.where(INDEXES % 5 < 2, 5000 + VALUES, VALUES),
}


@pytest.mark.parametrize("values", ORDINARY_CHANGES.values(), ids=ORDINARY_CHANGES)
def test_an_ordinary_change_and_its_reverse_are_accepted(values):
    assert run_daily([VALUES, values, VALUES, VALUES]) == [None] * 3


def test_weekends_are_accepted_and_a_count_far_below_theirs_is_not():
    *reasons, last_reason = run_daily([*([VALUES] * 5 + [VALUES[:135]] * 2) * 3, VALUES[:40]])
    assert reasons == [None] * 20
    assert "there are 40 where about 900" in last_reason


@pytest.mark.parametrize("share", [0.3, 1])
@pytest.mark.parametrize("flag_index", [0, 4])
def test_a_flag_may_be_set_on_one_day(share, flag_index):
    assert run_daily([(900 * share > INDEXES) * (index == flag_index) for index in range(7)]) == [None] * 6


@pytest.mark.parametrize(("days", "row_count", "expected_count"), [(3, 90, None), (3, 8, 90), (300, 900, None)])
def test_the_expected_row_count_falls_with_a_shorter_window_only(days, row_count, expected_count):
    reference = build_model_from_points(VALUES, period=build_period(30))
    reason = explain_broken_batch(build_model_from_points(VALUES[:row_count], period=build_period(days)), reference)
    if expected_count:
        assert f"about {expected_count} were expected" in reason
    else:
        assert reason is None


@given(seeds, st.sampled_from(["normal", "lognormal", "exponential"]), st.floats(-6, 6), st.sampled_from([0.01, 100]))
def test_a_new_sample_is_accepted_and_a_change_of_units_is_not(seed, distribution, exponent, factor):
    reference_values, values = getattr(np.random.default_rng(seed), distribution)(size=(2, 300)) * 10**exponent
    sound_reason, broken_reason = run_daily([reference_values, values, values * factor])
    assert sound_reason is None
    assert "as in other units" in broken_reason


def test_a_version_of_format_2_counts_with_the_statistics_that_it_has():
    summaries = {"x0": FeatureSummary(varied_share=1, quartiles=(9.6, 10.7, 29.3))}
    reference = build_model_from_points(VALUES).replace(batch=None, feature_summaries=summaries)
    assert explain_broken_batch(build_model_from_points(VALUES * 2), reference) is None
    assert "as in other units" in explain_broken_batch(build_model_from_points(VALUES * 100), reference)


def summarize_window(empty_days=(), rescaled_days=()):
    days = np.arange(90)
    counts = np.where(np.isin(days, empty_days), 0.0, 100)
    log_sums = counts * np.log(np.where(np.isin(days, rescaled_days), 60, 1) * (5 + np.sin(days)))
    return summarize_days(date(2024, 1, 1), DailyTotals(counts, {"x": np.array([counts, log_sums])}))


SATURDAYS = list(range(5, 90, 7))


@pytest.mark.parametrize(
    ("window", "published_window", "expected"),
    [
        ({"rescaled_days": [89]}, {}, "on 2024-03-30, as in other units"),
        ({"rescaled_days": [40]}, {"rescaled_days": [40]}, None),
        ({"empty_days": range(31, 61)}, {}, "30 of 90 days have no usable rows: 2024-02-01 to 2024-03-01"),
        ({"empty_days": [88, 89]}, {}, "the newest days have no usable rows: 2024-03-29 to 2024-03-30"),
        ({"empty_days": [50]}, {}, None),
        ({"empty_days": [*SATURDAYS, 86, 87, 88]}, {"empty_days": SATURDAYS}, None),
        ({"empty_days": range(40)}, {"empty_days": range(41)}, None),
    ],
)
def test_the_broken_days_of_a_window_are_named(window, published_window, expected):
    reason = next(explain_broken_days(summarize_window(**window), [summarize_window(**published_window)]), None)
    assert reason.endswith(expected) if expected else reason is None
