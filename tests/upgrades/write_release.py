"""
Stores models, predictions, group means and an index, and prints what it reads back as JSON.

It runs with the package of a released commit on PYTHONPATH. Arguments: the stored format, and then the path of an
embedded engine or the URL of each shard.
"""

import json
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import clickhouse_connect

import airflow_kmeans as release
from airflow_kmeans import Feature, KMeansSpec, Registry, Window, fit, fit_groups, predict, track_group_means

WINDOW = Window(column="day", lookback="2 days")


def list_specs(stored_format):
    plain = KMeansSpec(name="plain", source="events.trips", features=["x", "y"], k=3, id_column="id", database="models")
    yield plain
    yield plain.replace(name="sharded", source="events.sharded_trips")
    yield plain.replace(name="tiers", features=[Feature(column="spend", log=True), "kind"], k=2, tiers="spend")
    if stored_format >= 2:
        yield plain.replace(name="automatic_log", features=["spend", "y", "flag"])
        yield plain.replace(name="gaussian", algorithm="gaussian", features=["x", "spend"])
        yield plain.replace(name="gaussian_category", algorithm="gaussian", features=["x", "y", "kind", "flag"])
        yield plain.replace(name="prototypes", algorithm="prototypes", features=["x", "y", "kind"])
        yield plain.replace(name="ward", algorithm="ward")


def write_all(client, shards, stored_format):
    registry = Registry(client, "models")
    for spec in list_specs(stored_format):
        fit(client, spec, shards=shards if spec.name == "sharded" else ())
    registry.name_clusters("plain", {0: "first", 2: "last"})
    plain = fit(client, registry.load("plain").spec)
    fit_groups(client, plain.spec.replace(name="groups"), by="kind")
    fit_groups(client, registry.load("sharded").spec.replace(name="groups:sharded"), by="kind", shards=shards)
    for name in ("groups:kind=b", "groups:sharded:kind=b"):
        registry.name_clusters(name, {1: "second"})
    with tempfile.TemporaryDirectory() as directory:
        release.save_report(client, "plain", Path(directory) / "report.html", database="models")

    for model, connections in [(plain, ()), (registry.load("sharded"), shards)]:
        predict(client, model, shards=connections)
        # One call for both days: 25.8 and 26.3 restore the parts that REPLACE PARTITION removed just before a restart.
        until = datetime(2024, 1, 3, tzinfo=UTC)
        predict(client, model, into=f"daily_{model.name}", window=WINDOW, until=until, shards=connections)
    options = {"group_by": "kind", "features": ["x"], "database": "models"}
    options |= {"incremental": True} if stored_format >= 2 else {}
    track_group_means(client, "plain", source="events.trips", **options)
    track_group_means(client, "sharded", source="events.sharded_trips", shards=shards, **options)
    if stored_format >= 2:
        # The index gets an outdated value of row 0, which the next build must replace.
        client.command("ALTER TABLE events.trips UPDATE y = y + 1 WHERE id = 0 SETTINGS mutations_sync = 1")
        release.build_index(client, plain)
        client.command("ALTER TABLE events.trips UPDATE y = y - 1 WHERE id = 0 SETTINGS mutations_sync = 1")
        release.find_duplicates(client, "plain", within=0, database="models")


def read_models(client):
    def evaluate(expression):
        return client.query(f"SELECT {expression} FROM events.trips ORDER BY id").result_columns[0]

    registry = Registry(client, "models")
    for listed in registry.models():
        for version in registry.versions(listed.name):
            model = registry.load(version.name, version.version)
            is_mixture = model.name.startswith("gaussian")
            yield {
                "name": model.name,
                "version": model.version,
                "names": list(model.names.items()),
                "dimensions": model.dimensions,
                "centroids": model.centroids.tolist(),
                "cluster_sql": model.cluster_sql(),
                "labels": evaluate(model.cluster_sql()),
                "probabilities": evaluate(model.probabilities_sql()) if is_mixture else None,
            }


def connect(address):
    if address.startswith("clickhouse://"):
        return clickhouse_connect.get_client(dsn=address)
    return clickhouse_connect.get_client(interface="chdb", path=address)


if __name__ == "__main__":
    assert Path(release.__file__).is_relative_to(Path.cwd()), f"{release.__file__} is not the released package."
    clients = [connect(address) for address in sys.argv[2:]]
    write_all(clients[0], clients, int(sys.argv[1]))
    print(json.dumps(list(read_models(clients[0]))))
    clients[0].close()
