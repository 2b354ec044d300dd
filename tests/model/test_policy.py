from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_kmeans import Refresh
from airflow_kmeans.model.drift import Drift, Flow, Move, Shift
from airflow_kmeans.model.policy import find_hold
from tests.model.builders import CREATED_AT, build_model, build_period

PUBLISHED = build_model([0, 10], sse=100)


def get_rejection_reason(model, published, **facts):
    hold = find_hold(model, published, **facts)
    return hold and hold.reason


def build_moves(changed_share):
    """Return the moves of 1,000 ids between two clusters of equal size."""
    changed_count = round(500 * changed_share)
    return [
        Move(from_cluster=old, to_cluster=new, rows=500 - changed_count if old == new else changed_count)
        for old in (0, 1)
        for new in (0, 1)
    ]


def build_candidate(sse=100, shift=0, moved_count=0, sizes=(100, 100), against_version=1, **refresh):
    drift = Drift(
        against_version=against_version,
        published_k=2,
        published_sse=100,
        shifts=[Shift(cluster_id=0, shift=shift, share_before=0.5, share=0.5)],
        flows=[Flow(source=0, target=1, rows=moved_count), Flow(source=0, target=0, rows=200 - moved_count)],
        events=(),
    )
    settings = {"refresh": Refresh(**refresh)}
    return build_model(range(len(sizes)), sizes=sizes, version=3, sse=sse, drift=drift, settings=settings)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"publish": "never"}, "never to publish"),
        ({"sse": 101}, "Its SSE is 101, and version 1 has 100"),
        ({"shift": 2, "max_shift": 1.5}, "moved by 2, more than max_shift=1.5"),
        ({"moved_count": 1, "max_moved_share": 0}, "0.5% of the rows change cluster, more than max_moved_share=0"),
        ({"sizes": (190, 10), "min_cluster_share": 0.1}, "5.00% of the rows, below min_cluster_share=0.1"),
        ({"sizes": (5, 5)}, "there are 10 where about 200 were expected"),
    ],
)
def test_each_rule_rejects_with_its_reason(options, expected):
    assert expected in get_rejection_reason(build_candidate(**options), PUBLISHED)


@pytest.mark.parametrize(
    "options",
    [
        {"sse": 100.005},
        {"shift": 1.5, "max_shift": 1.5},
        {"moved_count": 20, "max_moved_share": 0.1},
        {"sizes": (180, 20), "min_cluster_share": 0.1},
        {"sse": 500, "sizes": (50, 50, 100)},
        {"sse": 500, "against_version": 2},
        {"sse": 500, "sizes": (1, 9), "shift": 9, "max_shift": 1, "publish": "always"},
    ],
    ids=str,
)
def test_a_version_within_the_limits_or_without_a_comparable_cost_is_accepted(options):
    assert get_rejection_reason(build_candidate(**options), PUBLISHED) is None


def test_the_first_version_is_checked_only_for_its_smallest_cluster():
    assert get_rejection_reason(build_candidate(sse=500, shift=9, max_shift=1), None) is None
    assert "min_cluster_share" in get_rejection_reason(build_candidate(sizes=(199, 1), min_cluster_share=0.1), None)


def test_a_window_that_ends_in_the_future_counts_until_the_fit():
    published = PUBLISHED.replace(period=build_period(60, CREATED_AT + timedelta(days=30)))
    next_day = CREATED_AT + timedelta(days=1)
    model = build_candidate().replace(created_at=next_day, period=build_period(30, next_day))
    assert get_rejection_reason(model, published) is None


@given(st.lists(st.integers(0, 3), min_size=2, max_size=6), st.sampled_from(["always", "if_no_worse"]), st.data())
def test_the_latest_window_is_published_in_any_order_of_completion(ages, publish, data):
    models = [
        build_model(
            [0, 10],
            version=version,
            period=build_period(30, CREATED_AT - timedelta(days=age)),
            settings={"refresh": Refresh(publish=publish)},
        )
        for version, age in enumerate(ages, 1)
    ]
    published = None
    for model in data.draw(st.permutations(models)):
        if get_rejection_reason(model, published) is None:
            published = model
    assert published.version == max(version for version, age in enumerate(ages, 1) if age == min(ages))


@pytest.mark.parametrize(
    ("changed_shares", "options", "expected"),
    [
        ([0.5], {}, "50.0% of the ids change cluster, about as many as if they were shuffled."),
        ([0.35], {}, None),
        ([0.9], {"moved_count": 100}, None),
        ([0.35, 0.02, 0.04], {}, "35.0% of the ids change cluster, against 3.0% recently."),
        ([0.5, 0.45], {}, None),
        ([0.5, 0.4, 0, 0], {}, "50.0% of the ids change cluster, against 0.0% recently."),
        ([0.35, 0.02], {"moved_count": 60}, None),
        ([0.1], {"max_moved_share": 0.05}, "10.0% of the ids change cluster, more than max_moved_share=0.05."),
        ([0.5], {"max_moved_share": 1}, None),
        ([0.5], {"max_moved_share": 0.05, "moved_count": 60, "sizes": (50, 50, 100)}, None),
    ],
)
def test_label_changes_are_judged_by_recent_ones_unless_k_was_changed(changed_shares, options, expected):
    label_moves = map(build_moves, changed_shares)
    assert get_rejection_reason(build_candidate(**options), PUBLISHED, label_moves=label_moves) == expected


def test_only_broken_data_and_limits_are_rejections():
    model = build_candidate()
    backfill = model.replace(data_date=CREATED_AT - timedelta(days=1))
    assert find_hold(build_candidate(sizes=(5, 5)), PUBLISHED).cause == "rejection"
    assert find_hold(build_candidate(shift=2, max_shift=1), PUBLISHED).cause == "rejection"
    assert find_hold(build_candidate(publish="never"), PUBLISHED).cause is None
    assert find_hold(backfill, PUBLISHED.replace(data_date=CREATED_AT)).cause is None
    assert find_hold(build_candidate(publish="always"), PUBLISHED, repeats_rollback=True).cause == "rollback"
