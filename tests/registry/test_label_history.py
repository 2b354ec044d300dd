"""The label history, compared with intervals that plain Python derives from each publication's labels."""

import itertools
import random
from datetime import UTC, datetime, timedelta

import pytest

from airflow_kmeans import KMeansError, Refresh, Registry, fit
from airflow_kmeans.registry.label_history import choose_valid_from
from tests.registry.faults import Crash, failing_at

SETTINGS = {"k": 2, "id_column": "id", "refresh": Refresh(publish="always")}


def load_labels(workspace, labels, id_type="UInt8", name="data"):
    """Create a table whose rows get the cluster `labels[id]`."""
    rows = ", ".join(f"('{id_}', {index}, {100 * cluster})" for index, (id_, cluster) in enumerate(labels.items()))
    workspace.create_table(f"id {id_type}, other_id UInt8, x Float64", rows, name)


def fit_labels(workspace, labels, id_type="UInt8", until=None, **settings):
    load_labels(workspace, labels, id_type)
    model = fit(workspace.client, workspace.build_spec(["x"], **SETTINGS | settings), until=until)
    assert model.published, model.kept_back
    return model


def query_intervals(workspace):
    """Return (id, cluster, first publication, first publication without it), with the sequence for each time."""
    sequences = {record.valid_from: record.sequence for record in Registry(workspace.client).history("model")}
    query = "SELECT id, cluster, valid_from, valid_to FROM kmeans_label_history_model ORDER BY id, valid_from"
    return [
        (id_, cluster, *(time and sequences[time.replace(tzinfo=UTC)] for time in times))
        for id_, cluster, *times in workspace.query_rows(query)
    ]


def compute_intervals(snapshots):
    intervals = []
    for id_ in sorted({id_ for labels in snapshots for id_ in labels}):
        start = 1
        for cluster, repeats in itertools.groupby(labels.get(id_) for labels in snapshots):
            end = start + len(list(repeats))
            if cluster is not None:
                intervals.append((id_, cluster, start, end if end <= len(snapshots) else None))
            start = end
    return intervals


def count_changes(snapshots):
    pairs = itertools.pairwise([{}, *snapshots])
    return sum(old.get(id_) != new.get(id_) for old, new in pairs for id_ in old | new)


def assert_history(workspace, snapshots):
    assert query_intervals(workspace) == compute_intervals(snapshots)
    assert workspace.query_column("SELECT count() FROM kmeans_label_changes_model") == [count_changes(snapshots)]


def draw_labels(generator):
    """Return 20 fixed ids, which keep the cluster ids stable, and 6 that move, leave and return."""
    changing = {id_: generator.randrange(2) for id_ in range(20, 26) if generator.random() < 0.7}
    return {id_: id_ % 2 for id_ in range(20)} | changing


def test_the_history_follows_a_seeded_sequence_of_fits_rollbacks_publishes_and_prunes(workspace):
    generator, registry = random.Random(0), Registry(workspace.client)
    labels_by_version, published_versions, pruned_versions = {}, [], []
    actions = ["fit"] * 5 + ["rollback", "publish", "prune"] * 2
    generator.shuffle(actions)
    for action in ["fit"] * 3 + actions:
        if action == "fit":
            labels = draw_labels(generator)
            version = fit_labels(workspace, labels).version
            labels_by_version[version] = labels
        elif action == "rollback":
            version = registry.roll_back("model").version
        elif action == "publish":
            version = registry.publish("model", generator.choice(registry.versions("model")).version).version
        else:
            pruned_versions += registry.prune("model", keep=1)
        if published_versions[-1:] != [version]:
            published_versions.append(version)
        assert_history(workspace, [labels_by_version[version] for version in published_versions])
    assert pruned_versions
    registry.name_clusters("model", {1: "it's high"})
    names = workspace.query_rows("SELECT DISTINCT cluster, cluster_name FROM kmeans_label_history_model ORDER BY 1")
    assert names == [(0, ""), (1, "it's high")]


def test_a_publish_that_crashes_at_any_write_shows_one_whole_history_and_can_be_repeated(workspace):
    generator, registry = random.Random(1), Registry(workspace.client)
    first, second = draw_labels(generator), draw_labels(generator)
    snapshots = [first, second]
    for labels in snapshots:
        fit_labels(workspace, labels)
    outcomes = set()
    for write_count in itertools.count():
        version, labels = [(1, first), (2, second)][write_count % 2]
        try:
            with failing_at("CREATE|INSERT", after=write_count):
                registry.publish("model", version)
            break
        except Crash:
            is_published = registry.load("model").version == version
        outcomes.add(is_published)
        assert query_intervals(workspace) == compute_intervals([*snapshots, labels] if is_published else snapshots)
        registry.publish("model", version)
        snapshots.append(labels)
        assert_history(workspace, snapshots)
    assert outcomes == {False, True}


def test_an_id_that_changes_its_shard_is_no_change_and_a_rollback_needs_no_shard_connection(sharded):
    generator = random.Random(2)
    snapshots = [draw_labels(generator), draw_labels(generator)]
    for offset, labels in enumerate(snapshots):
        for shard, node in enumerate(sharded.nodes):
            shard_labels = {id_: labels[id_] for id_ in labels if (id_ + offset) % len(sharded.nodes) == shard}
            load_labels(node, shard_labels, name="data_local")
        sharded.create_distributed_table()
        sharded.fit_model(["x"], connected=True, **SETTINGS)
    Registry(sharded.client).roll_back("model")
    assert_history(sharded, [*snapshots, snapshots[0]])


def test_the_history_continues_through_a_wider_id_another_id_column_and_none(workspace):
    fit_labels(workspace, {7: 0, 8: 1})
    fit_labels(workspace, {7: 0, 1000: 1}, "UInt16")
    fit_labels(workspace, {7: 0, 1000: 1}, "UInt16", id_column="other_id")
    fit_labels(workspace, {7: 0, 1000: 1}, "UInt16", id_column=None)
    assert query_intervals(workspace) == [(0, 0, 3, 4), (1, 1, 3, 4), (7, 0, 1, 3), (8, 1, 1, 2), (1000, 1, 2, 3)]


def test_the_history_continues_after_the_labels_table_was_dropped(workspace):
    fit_labels(workspace, {7: 0, 8: 1})
    workspace.execute_statements("DROP TABLE kmeans_labels_model")
    fit_labels(workspace, {7: 0, 9: 1})
    assert query_intervals(workspace) == [(7, 0, 1, 2), (7, 0, 2, None), (8, 1, 1, 2), (9, 1, 2, None)]


def test_a_users_table_with_the_name_of_the_view_stays(workspace):
    workspace.create_table("id UInt8", "(1)", "kmeans_label_history_model")
    with pytest.raises(KMeansError, match="kmeans_label_history_model was not made by"):
        fit_labels(workspace, {7: 0, 8: 1})
    assert workspace.query_column("SELECT id FROM kmeans_label_history_model") == [1]


def test_a_run_is_valid_from_the_date_of_its_data_and_a_rollback_from_its_own_time(workspace):
    dates, registry = [datetime(2024, 1, day, tzinfo=UTC) for day in (1, 2)], Registry(workspace.client)
    fit_labels(workspace, {7: 0, 8: 1}, until=dates[0])
    fit_labels(workspace, {7: 0, 9: 1}, until=dates[1])
    registry.roll_back("model")
    records = registry.history("model")
    assert [record.valid_from for record in records] == [*dates, records[2].published_at]
    assert_history(workspace, [{7: 0, 8: 1}, {7: 0, 9: 1}, {7: 0, 8: 1}])


@pytest.mark.parametrize(
    ("data_date", "previous", "expected"),
    [(5, None, 5), (5, 4, 5), (5, 5, 10), (5, 6, 10), (None, 6, 10), (11, 6, 10), (5, 10, 11), (None, 20, 21)],
)
def test_validity_always_advances(data_date, previous, expected):
    def build_time(microseconds):
        return microseconds and datetime(2024, 1, 1, tzinfo=UTC) + timedelta(microseconds=microseconds)

    assert choose_valid_from(build_time(data_date), build_time(previous), build_time(10)) == build_time(expected)
