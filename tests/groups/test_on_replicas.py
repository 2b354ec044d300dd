"""A family's whole life in a database with replicas."""

from airflow_kmeans import Registry, fit_groups
from tests.cluster.test_replicas import each_engine, replicas, two_nodes  # noqa: F401


@each_engine
def test_a_family_is_fitted_retired_pruned_and_deleted_on_replicas(replicas):  # noqa: F811
    replicas.create_replicated_table("data", "id UInt8, store UInt8, x Float64")
    replicas.insert_rows("data", "SELECT number, number % 3, number % 2 * 100 + number FROM numbers(30)")
    spec = replicas.build_spec(["x"], k=2, id_column="id")
    registry = Registry(replicas.client)
    fit_groups(replicas.client, spec, by="store")
    for _ in range(2):
        fit_groups(replicas.client, spec.replace(source={"sql": "SELECT * FROM data WHERE store < 2"}), by="store")
    assert registry.prune("model", keep=1) == [1]
    labels = replicas.query_latest_rows("SELECT id, cluster, version FROM kmeans_group_labels_model ORDER BY id")
    assert labels == [(id_, id_ % 2, 3) for id_ in range(30) if id_ % 3 < 2]
    registry.delete_model("model")
    assert not registry.families()
    assert not replicas.list_scratch_tables()
