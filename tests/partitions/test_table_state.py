"""The proof that a partition's rows are the same, from part metadata alone."""

import pytest

from airflow_kmeans.model.table_state import BlockCounter, Part, TableState

COUNTER = BlockCounter("uuid", server_started_at=1000, loaded_part_count=7)
SURVIVOR = Part("server", 1, 1, 0, 1, 50, "old", 100, False)
FIRST = Part("server", 2, 2, 0, 2, 10, "first", 200, False)
SECOND = Part("server", 3, 3, 0, 3, 20, "second", 300, False)
MERGED = Part("server", 2, 3, 1, 2, 30, "merged", 400, False)
PATCH = Part("server", 5, 5, 0, 4, 1, "patch", 500, True)


def is_unchanged(new_parts, old_parts=(FIRST, SECOND), counter=COUNTER, survivor=SURVIVOR):
    earlier = TableState(parts={"old": [SURVIVOR], "day": old_parts}, counters={"server": COUNTER})
    later = TableState(parts={"old": [survivor], "day": new_parts}, counters={"server": counter} if counter else {})
    return "day" in later.find_unchanged_partitions(earlier)


def test_a_merge_keeps_the_rows():
    assert is_unchanged([MERGED])


def test_equal_checksums_need_no_block_counter():
    assert is_unchanged([SECOND._replace(data_version=9), FIRST._replace(server_id="replica")], counter=None)


@pytest.mark.parametrize(
    "new_parts",
    [
        pytest.param([FIRST], id="a dropped part"),
        pytest.param([MERGED, Part("server", 4, 4, 0, 4, 1, "late", 500, False)], id="late rows"),
        pytest.param([MERGED._replace(max_block=4)], id="late rows replace expired ones"),
        pytest.param([MERGED._replace(row_count=29)], id="expired rows"),
        pytest.param([MERGED._replace(data_version=4)], id="a mutation"),
        pytest.param([MERGED._replace(min_block=4, max_block=5, data_version=4)], id="a reload"),
        pytest.param([FIRST._replace(checksum="other"), SECOND], id="other rows under the same name"),
        pytest.param([FIRST, SECOND, PATCH], id="a patch"),
        pytest.param([MERGED._replace(server_id="other")], id="another server"),
    ],
)
def test_any_other_difference_is_a_change(new_parts):
    assert not is_unchanged(new_parts)


def test_a_mutation_that_had_reached_only_one_part_is_a_change():
    assert not is_unchanged([MERGED._replace(data_version=4)], [FIRST._replace(data_version=4), SECOND])
    assert is_unchanged([MERGED._replace(data_version=4)], [part._replace(data_version=4) for part in (FIRST, SECOND)])


@pytest.mark.parametrize(
    "options",
    [
        {"counter": COUNTER._replace(server_started_at=2000)},
        {"counter": COUNTER._replace(loaded_part_count=8)},
        {"counter": COUNTER._replace(table_uuid="other")},
        {"counter": None},
        {"survivor": SURVIVOR._replace(modified_at=900)},
    ],
    ids=["restart", "attach", "replaced table", "no counter", "emptied table"],
)
def test_a_merge_proves_nothing_if_block_numbers_may_have_been_assigned_again(options):
    assert not is_unchanged([MERGED], **options)
