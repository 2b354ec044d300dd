"""
Writes `store.json`: a small database in stored format 1, and what that release read from it.

Run it with the code of commit 7157ec7 on PYTHONPATH.
"""

import json
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import clickhouse_connect

from airflow_kmeans import (
    Feature,
    KMeansSpec,
    Refresh,
    Registry,
    Window,
    fit,
    predict,
    save_report,
    track_group_means,
)

DATABASE = "format_1"
SOURCE = (
    "CREATE TABLE data ORDER BY id AS SELECT toUInt32(number) AS id, toDate('2024-01-01') + id % 2 AS day, "
    "toUInt8(id % 5) AS shop, [10, 50, 30][id % 3 + 1] + id / 30 AS x, [5, 5, 40][id % 3 + 1] + id % 7 / 4 AS y, "
    "['a', 'b'][id % 2 + 1] AS kind FROM numbers(60)"
)


def fill(client, folder):
    client.command(SOURCE)
    plain = KMeansSpec(name="plain", source="data", features=["x", "y"], k=3, id_column="id", scaling="none")
    fit(client, plain)
    Registry(client).name_clusters("plain", {0: "near", 2: "far"})
    published = fit(client, plain)
    fit(client, plain.replace(k=2, refresh=Refresh(publish="never")))
    mixed = KMeansSpec(
        name="mixed",
        source="data",
        features=[Feature(column="x", log=True), "kind", Feature(column="day", cycle="week")],
        k=2,
        tiers="x",
        outliers="clip",
        missing="fill",
        window=Window(column="day", lookback="2 days"),
    )
    fit(client, mixed, until=datetime(2024, 1, 3, tzinfo=UTC))
    predict(client, published)
    save_report(client, "plain", folder / "report.html")
    track_group_means(client, "shops", source="data", group_by="shop", features=["x", "y"])


def dump(client):
    """Statements that build the database again: tables with their rows first, then the views."""
    tables = client.query(
        "SELECT name, engine, create_table_query FROM system.tables WHERE database = currentDatabase() "
        "ORDER BY engine LIKE '%View', name"
    ).result_rows
    for name, engine, create in tables:
        yield create
        if not engine.endswith("View"):
            final = "FINAL" if engine == "ReplacingMergeTree" else ""
            if rows := client.raw_query(f"SELECT * FROM `{name}` {final}", fmt="Native").hex():
                yield f"INSERT INTO `{name}` SELECT * FROM format(Native, unhex('{rows}'))"


with tempfile.TemporaryDirectory() as temporary:
    client = clickhouse_connect.get_client(interface="chdb", path=temporary)
    client.command(f"CREATE DATABASE {DATABASE}")
    client.database = DATABASE
    fill(client, Path(temporary))
    registry = Registry(client)
    versions = [one for listed in registry.models() for one in registry.versions(listed.name)]
    models = [registry.load(one.name, one.version).to_dict() for one in versions]
    stored = {"statements": list(dump(client)), "models": models}
    Path(__file__).with_name("store.json").write_text(json.dumps(stored, indent=1) + "\n")
    client.close()
