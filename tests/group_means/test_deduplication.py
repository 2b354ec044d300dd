import pytest

from airflow_kmeans import KMeansError, track_group_means

DEDUPLICATING = "MergeTree ORDER BY key SETTINGS non_replicated_deduplication_window = 100"


@pytest.fixture(params=["workspace", "sharded"])
def workspace(request):
    workspace = request.getfixturevalue(request.param)
    workspace.client.set_client_setting("deduplicate_blocks_in_dependent_materialized_views", 1)
    yield workspace
    default = workspace.client.server_settings["deduplicate_blocks_in_dependent_materialized_views"].value
    workspace.client.set_client_setting("deduplicate_blocks_in_dependent_materialized_views", default)


def track_means(workspace):
    track_group_means(workspace.client, "m", source="data", group_by="key", features="x", incremental=True)


def insert_values(workspace, *values):
    workspace.execute_statements(*(f"INSERT INTO data VALUES (1, {value})" for value in values))
    return workspace.query_rows("SELECT x, kmeans_rows FROM kmeans_means_m")


def test_a_deduplicated_insert_counts_once(workspace):
    workspace.create_table("key UInt8, x Float64", "", engine=DEDUPLICATING)
    track_means(workspace)
    assert insert_values(workspace, 0, 100, 100) == [(50, 2)]
    workspace.execute_statements("TRUNCATE TABLE data")
    track_means(workspace)
    assert (
        insert_values(workspace, 0, 100, 100) == workspace.query_rows("SELECT avg(x), count() FROM data") == [(50, 2)]
    )


def test_the_sums_follow_a_change_of_the_deduplication_window(workspace):
    workspace.create_table("key UInt8, x Float64", "")
    track_means(workspace)
    assert insert_values(workspace, 30, 30) == [(30, 2)]
    workspace.execute_statements("ALTER TABLE data MODIFY SETTING non_replicated_deduplication_window = 100")
    track_means(workspace)
    assert insert_values(workspace, 90, 90) == [(50, 3)]


def test_a_profile_that_does_not_deduplicate_views_is_refused(workspace):
    workspace.create_table("key UInt8, x Float64", "", engine=DEDUPLICATING)
    workspace.client.set_client_setting("deduplicate_blocks_in_dependent_materialized_views", 0)
    with pytest.raises(KMeansError, match="deduplicate_blocks_in_dependent_materialized_views is 0"):
        track_means(workspace)
