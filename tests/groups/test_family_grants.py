"""A family under the manual's grants."""

import pytest

from airflow_kmeans import Registry, fit_groups, predict
from tests.registry.test_grants import SPEC, create_source
from tests.support.grants import open_engine, read_grants, run_in_process


def manage_family(directory, sharded):
    with open_engine(directory) as client:
        create_source(client)
    headings = ["The user who fits", "Shards"] if sharded else ["The user who fits"]
    with open_engine(directory, [grant for heading in headings for grant in read_grants(heading)]) as client:
        source, shards = ("events.sharded_trips", [client]) if sharded else ("events.trips", [])
        for _ in range(3):
            fit_groups(client, SPEC.replace(source=source), by="tenant", shards=shards)
        registry = Registry(client, "models", shards=shards)
        assert registry.prune("trips", keep=1) == [1]
        assert client.command("SELECT countIf(version = 3) FROM models.kmeans_group_labels_trips") == 40
        assert predict(client, "trips", database="models", shards=shards).rows == 40
        registry.delete_model("trips")
        assert not client.query("SHOW TABLES FROM models LIKE '%trips%'").result_rows


@pytest.mark.parametrize("sharded", [False, True])
def test_the_documented_grants_suffice_to_manage_a_family(tmp_path, sharded):
    run_in_process(manage_family, tmp_path, sharded)
