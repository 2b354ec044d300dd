"""A run that dies at any write leaves each group at its old or its new version, whole."""

import itertools
import multiprocessing
import os
import signal

import pytest

from airflow_kmeans import Registry, fit_groups
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.server import create_server_client
from airflow_kmeans.pipeline import fit, group_chunks
from airflow_kmeans.pipeline.groups import fit_chunk, plan_family
from airflow_kmeans.registry.store import Store
from tests.groups.families import Stores
from tests.registry.faults import Crash, before_statement, failing_at

# The statements that change what a reader can see, or that a later run builds on.
WRITE = r"INSERT INTO \S+_(clusters|flows|models|published|groups)`|ALTER TABLE"


def test_a_crash_at_any_write_leaves_whole_versions_and_the_retry_doubles_nothing(workspace):
    stores = Stores(workspace)
    stores.fit_family()
    store = Store(Connection(workspace.client))
    outcomes = set()
    for write_count in itertools.count():
        old_versions = stores.read_versions()
        stores.replace_rows(1, 2, 3, shift=write_count / 10)
        (chunk,) = plan_family(store, stores.spec, "store", None, f"{write_count:012}")
        try:
            with failing_at(WRITE, after=write_count):
                fit_chunk(store, stores.spec, chunk, None)
            break
        except Crash:
            new_versions = {key: version + 1 for key, version in old_versions.items()}
        outcomes.add([old_versions, new_versions].index(stores.read_versions()))
        statuses = fit_chunk(store, stores.spec, chunk, None)
        assert stores.read_versions() == new_versions == {int(status.key): status.version for status in statuses}
    assert outcomes == {0, 1}
    assert not workspace.list_scratch_tables()


@pytest.mark.parametrize("stage", ["identify", "publish"])
def test_a_run_that_another_overtakes_leaves_each_group_whole_with_the_same_ids(workspace, monkeypatch, stage):
    stores = Stores(workspace)
    stores.fit_family(k=3)
    run_stage = getattr(fit, stage)
    overtaking_models = {}

    def overtake(*arguments, **options):
        monkeypatch.undo()
        overtaking_models.update(stores.fit_family(seed=1))
        return run_stage(*arguments, **options)

    monkeypatch.setattr(fit, stage, overtake)
    models = stores.fit_family()
    assert stores.read_versions() == {1: 3, 2: 3, 3: 3}
    assert [model.published for model in models.values()] == [stage == "identify"] * 3
    for key, model in overtaking_models.items():
        assert Registry(workspace.client).load(model.name).cluster_ids == model.cluster_ids, key


def fit_until_killed(url, spec, write_count):
    group_chunks.PAGE_SIZE = 2
    with before_statement(WRITE, lambda: os.kill(os.getpid(), signal.SIGKILL), write_count):
        fit_groups(create_server_client(url), spec, by="store")


@pytest.mark.slow
def test_a_process_that_is_killed_half_way_leaves_each_group_whole(sharded, cluster):
    stores = Stores(sharded.nodes[0], range(1, 7))
    stores.fit_family()
    stores.replace_rows(*range(1, 7), shift=0.5)
    # The first chunk takes 7 writes, and the second dies with its labels stored and its pointers unmoved.
    process = multiprocessing.get_context("spawn").Process(
        target=fit_until_killed, args=[cluster.urls[0], stores.spec, 11]
    )
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert stores.read_versions() == {1: 2, 2: 2, 3: 1, 4: 1, 5: 1, 6: 1}
    stores.fit_family()
    assert stores.read_versions() == {1: 3, 2: 3, 3: 3, 4: 3, 5: 2, 6: 2}
    assert {group.state for group in Registry(sharded.client).groups("model")} == {"published"}
