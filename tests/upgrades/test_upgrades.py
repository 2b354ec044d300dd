"""What each released commit stores goes through a whole cycle of this release, under the documented grants."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from airflow_kmeans import (
    Query,
    Registry,
    Window,
    build_index,
    find_duplicates,
    fit,
    fit_groups,
    predict,
    remove_group_means,
    save_report,
    search,
    track_group_means,
)
from airflow_kmeans.registry.family_views import get_family_view_name
from airflow_kmeans.registry.views import get_view_name
from tests.support.grants import configure_engine, format_user_xml, open_engine, read_grants, run_in_process

pytestmark = pytest.mark.slow

RELEASED_COMMITS = {1: "7157ec7", 2: "a276ef1"}
GRANTS = [
    grant for heading in ("The user who fits", "Shards", "Incremental", "Migrations") for grant in read_grants(heading)
]
ROW_COUNT = 120
# Three separate groups in x and y. `spend` is log-normal, so that format 2 takes its logarithm by default.
ROWS = (
    "SELECT toUInt32(number) AS id, toDate('2024-01-01') + id % 2 AS day, [10, 50, 30][id % 3 + 1] + id / 60 AS x, "
    "[5, 5, 40][id % 3 + 1] + id % 7 / 4 AS y, ['a', 'b'][intDiv(id, 6) % 2 + 1] AS kind, toBool(id % 5 = 0) AS flag, "
    "exp(5 + 1.2 * log((id * 37 % 120 + 0.5) / (119.5 - id * 37 % 120))) AS spend "
    f"FROM numbers({ROW_COUNT})"
)


def create_sources(clients):
    for index, client in enumerate(clients):
        for statement in (
            "CREATE DATABASE IF NOT EXISTS events",
            "CREATE DATABASE IF NOT EXISTS models",
            f"CREATE TABLE events.trips ENGINE = MergeTree ORDER BY id AS {ROWS}",
            f"CREATE TABLE events.shard ENGINE = MergeTree ORDER BY id AS {ROWS} WHERE id % {len(clients)} = {index}",
            "CREATE TABLE events.sharded_trips AS events.shard ENGINE = Distributed(sharded, events, shard)",
        ):
            client.command(statement)


def write_with_release(stored_format, directory, addresses):
    """Run write_release.py with the format's own commit, and return the models as that commit reads them."""
    command = ["git", "archive", RELEASED_COMMITS[stored_format], "airflow_kmeans"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x"], cwd=directory, input=archive, check=True)
    command = [sys.executable, Path(__file__).with_name("write_release.py"), str(stored_format), *addresses]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(directory), os.environ.get("PYTHONPATH", "")])}
    return json.loads(
        subprocess.run(command, cwd=directory, env=environment, stdout=subprocess.PIPE, check=True).stdout
    )


class UpgradedDatabase:
    """The database `models`, as an earlier release left it. `stored_models` is the output of write_release.py."""

    def __init__(self, clients, stored_format, stored_models):
        self.client, self.clients = clients[0], clients
        self.stored_format, self.stored_models = stored_format, stored_models
        self.registry = Registry(self.client, "models", shards=clients)
        self.published_labels = {stored["name"]: stored["labels"] for stored in stored_models}
        self.names = [name for name in self.published_labels if not name.startswith("groups:")]

    def run_cycle(self, output_directory):
        self.check_stored_models()
        self.check_stored_results(output_directory)
        self.check_refits()
        self.check_predictions()
        self.check_groups()
        self.check_group_means()
        self.check_index()
        self.check_stored_models()
        self.check_rollbacks()
        self.check_pruning()
        self.check_deletion()

    def get_shards(self, name):
        return self.clients if name == "sharded" else ()

    def select(self, expression, table="events.trips"):
        return [row[0] for row in self.client.query(f"SELECT {expression} FROM {table} ORDER BY id").result_rows]

    def assert_views_show(self, name, labels):
        assert self.select("cluster", f"models.kmeans_current_labels_{name}") == labels, name
        assert self.select("kmeans_cluster", f"models.kmeans_current_rows_{name}") == labels, name

    def assert_search_is_exact(self):
        points = np.array(self.select("[x, y]"))
        expected = np.argsort(np.linalg.norm((points - [31, 39]) / points.std(axis=0), axis=1))[:5]
        hits = search(self.client, "plain", [31, 39], top=5, recall=1, database="models")
        assert [hit.id for hit in hits] == expected.tolist()

    def assert_means_are_exact(self, name):
        means = self.client.query(f"SELECT x FROM models.kmeans_means_{name} ORDER BY kind").result_rows
        expected = self.client.query("SELECT avg(x) FROM events.trips GROUP BY kind ORDER BY kind").result_rows
        np.testing.assert_allclose(means, expected)

    def check_stored_models(self):
        for stored in self.stored_models:
            model = self.registry.load(stored["name"], stored["version"])
            assert self.select(model.cluster_sql()) == self.select(stored["cluster_sql"]) == stored["labels"], model
            assert (model.names, model.dimensions) == (dict(stored["names"]), stored["dimensions"]), model
            np.testing.assert_allclose(model.centroids, stored["centroids"], rtol=1e-12, atol=1e-12)
            if stored["probabilities"]:
                np.testing.assert_allclose(self.select(model.probabilities_sql()), stored["probabilities"], atol=1e-9)

    def check_stored_results(self, output_directory):
        for name in self.names:
            self.assert_views_show(name, self.published_labels[name])
        for name in ("plain", "sharded"):
            self.assert_means_are_exact(name)
        page = save_report(self.client, self.registry.load("plain"), output_directory / "report.html").read_text()
        assert "could not be read" not in page
        if self.stored_format >= 2:
            self.assert_search_is_exact()
            assert "log" in self.registry.load("automatic_log").cluster_sql()

    def check_refits(self):
        for name in self.names:
            previous = self.registry.load(name)
            model = fit(self.client, previous.spec, shards=self.get_shards(name))
            assert (model.version, model.published) == (previous.version + 1, True), (model, model.kept_back)
            labels = self.select(model.cluster_sql())
            self.assert_views_show(name, labels)
            history = f"models.kmeans_label_history_{name}"
            first_rows = f"(FROM {history} SELECT * WHERE valid_from = (SELECT min(valid_from) FROM {history}))"
            assert self.select("cluster", first_rows) == self.published_labels[name], name
            assert self.select("cluster", f"{history} WHERE valid_to IS NULL") == labels, name
            if not name.startswith("gaussian"):  # EM continues from the stored parameters, and may move rows
                assert (labels, model.names) == (self.published_labels[name], previous.names), model

    def check_predictions(self):
        window = {"window": Window(column="day", lookback="1 day"), "until": datetime(2024, 1, 3, tzinfo=UTC)}
        for name in ("plain", "sharded"):
            model, shards = self.registry.load(name), self.get_shards(name)
            for table in (
                predict(self.client, model, shards=shards).table,
                predict(self.client, model, into=f"daily_{name}", shards=shards, **window).table,
            ):
                assert self.select("kmeans_cluster", table) == self.published_labels[name], table
            assert set(self.select("kmeans_version", f"models.kmeans_predictions_{name}")) == {model.version}
            versions = self.select("kmeans_version", f"models.daily_{name}")
            assert versions == [model.version - 1, model.version] * (ROW_COUNT // 2)

    def check_groups(self):
        """The group "b" is missing from the first run of the family "groups", and returns in its second."""
        spec = self.registry.load("plain").spec.replace(name="groups")
        fit_groups(
            self.client, spec.replace(source=Query(sql="SELECT * FROM events.trips WHERE kind = 'a'")), by="kind"
        )
        assert [group.state for group in self.registry.groups("groups")] == ["published", "retired"]
        sharded_spec = self.registry.load("sharded").spec.replace(name="groups:sharded")
        for family_spec, shards in [(spec, ()), (sharded_spec, self.clients)]:
            models = fit_groups(self.client, family_spec, by="kind", shards=shards)
            assert list(models) == ["a", "b"]
            for model in models.values():
                assert model.published, model
                assert self.select(model.cluster_sql()) == self.published_labels[model.name], model
            assert (models["b"].version, models["b"].names) == (2, {1: "second"})
            self.assert_group_views_show(family_spec.name, models["b"])
            self.assert_group_views_show(family_spec.name, self.registry.roll_back(models["b"].name))
        assert not self.client.query("SHOW TABLES FROM models LIKE 'kmeans_label%groups%'").result_rows

    def assert_group_views_show(self, family_name, model):
        columns = "(id, cluster, cluster_name, version)"
        rows = zip(self.select("(id, kind)"), self.published_labels[model.name], strict=True)
        expected = [
            (id_, label, model.names.get(label, ""), model.version) for (id_, kind), label in rows if kind == "b"
        ]
        assert self.select(columns, f"models.{get_view_name('labels', model.name)}") == expected
        assert (
            self.select(columns, f"models.{get_family_view_name('labels', family_name)} WHERE kind = 'b'") == expected
        )

    def check_group_means(self):
        for name, source in [("plain", "events.trips"), ("sharded", "events.sharded_trips")]:
            options = {"database": "models", "shards": self.get_shards(name)}
            track_group_means(
                self.client, name, source=source, group_by="kind", features="x", incremental=True, **options
            )
            self.assert_means_are_exact(name)
            remove_group_means(self.client, name, **options)
        assert not self.client.query("SHOW TABLES FROM models LIKE 'kmeans%sums%'").result_rows

    def check_index(self):
        for version in (2, 3):  # version 2 has the index of format 2, which the first build updates
            assert build_index(self.client, self.registry.load("plain", version)).rows == ROW_COUNT
            self.assert_search_is_exact()
            (hit,) = search(self.client, "plain", [10, 5], top=1, recall=1, database="models")
            assert hit == (0, pytest.approx(0, abs=1e-5))
        duplicates = find_duplicates(self.client, "plain", within=0, database="models")
        assert self.select("keep_id", duplicates.table) == list(range(ROW_COUNT))

    def check_rollbacks(self):
        for name in self.names:
            version = self.registry.load(name).version
            assert self.registry.roll_back(name).version == version - 1
            self.assert_views_show(name, self.published_labels[name])

    def check_pruning(self):
        for name in ("plain", "sharded"):
            spec = self.registry.load(name).spec
            for _ in range(2):
                model = fit(self.client, spec, shards=self.get_shards(name))
                self.registry.publish(name, model.version)  # it has the rows of the version that was rolled back
            pruned = self.registry.prune(name, keep=1)
            assert 1 in pruned
            remaining = {version.version for version in self.registry.versions(name)}
            assert remaining == set(range(1, model.version + 1)) - set(pruned)
            assert set(self.select("version", f"models.kmeans_labels_{name}")) == remaining
            self.assert_views_show(name, self.published_labels[name])

    def check_deletion(self):
        for name in ("plain", "sharded"):
            self.registry.delete_model(name)
            for client in self.clients:
                tables = client.query(f"SHOW TABLES FROM models LIKE 'kmeans%{name}'").result_rows
                assert [table for (table,) in tables if not table.endswith(f"daily_{name}")] == []


def create_embedded_sources(directory):
    with open_engine(directory) as client:
        create_sources([client])


def run_embedded_cycle(directory, stored_format, stored_models):
    with open_engine(directory, GRANTS) as client:
        UpgradedDatabase([client], stored_format, stored_models).run_cycle(directory)


@pytest.mark.parametrize("stored_format", RELEASED_COMMITS)
def test_upgrade_on_the_embedded_engine(stored_format, tmp_path):
    run_in_process(create_embedded_sources, tmp_path)
    stored_models = write_with_release(stored_format, tmp_path, [configure_engine(tmp_path)])
    run_in_process(run_embedded_cycle, tmp_path, stored_format, stored_models)


@pytest.mark.parametrize("stored_format", RELEASED_COMMITS)
def test_upgrade_on_real_nodes(stored_format, tmp_path, start_nodes):
    nodes = start_nodes(count=2)
    nodes.add_config_file(
        "users.d/more.xml", f"<clickhouse><users>{format_user_xml('clustering', GRANTS)}</users></clickhouse>"
    )
    with nodes:
        create_sources([nodes.create_client(node) for node in (0, 1)])
        stored_models = write_with_release(stored_format, tmp_path, [nodes.get_url(node) for node in (0, 1)])
        clients = [nodes.create_client(node, "clustering") for node in (0, 1)]
        UpgradedDatabase(clients, stored_format, stored_models).run_cycle(tmp_path)
