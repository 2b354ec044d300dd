"""A family with earlier runs: what its labels view reads, and the groups that were stored as unrelated models."""

import pytest

from airflow_kmeans import Registry, fit
from tests.groups.families import ROWS_PER_STORE, Stores


def test_the_labels_view_reads_only_the_runs_that_have_a_published_version(workspace):
    def estimate_label_rows():
        estimates = workspace.query_rows("EXPLAIN ESTIMATE SELECT * FROM kmeans_group_labels_model")
        return sum(row_count for _, table, _, row_count, _ in estimates if table == "kmeans_family_labels_model")

    stores = Stores(workspace)
    for _ in range(3):
        stores.fit_family()
    assert estimate_label_rows() == 3 * ROWS_PER_STORE

    Registry(workspace.client).publish("model:store=2", 1)
    assert estimate_label_rows() == 2 * 3 * ROWS_PER_STORE
    assert stores.read_versions() == {1: 3, 2: 1, 3: 3}


@pytest.mark.parametrize(("earlier_filter", "expected_stores"), [("x < 100", [1, 2]), ("x > 0", [1, 2, 3])])
def test_an_unrecorded_group_without_rows_is_retired_only_under_its_own_filter(
    workspace, earlier_filter, expected_stores
):
    stores = Stores(workspace)
    fit(workspace.client, stores.spec.replace(name="model:store=3", where=f"({earlier_filter}) AND `store` = '3'"))
    stores.replace_rows(1, 2)
    stores.add_stores(3, shift=1000)

    stores.fit_family(where="x < 100")
    assert list(stores.read_versions()) == expected_stores


def test_most_groups_are_retired_only_once_a_second_run_lacks_them(workspace):
    stores = Stores(workspace)
    stores.fit_family()
    stores.replace_rows(1)

    stores.fit_family()
    assert stores.read_versions() == {1: 2, 2: 1, 3: 1}

    stores.fit_family()
    assert stores.read_versions() == {1: 3}
