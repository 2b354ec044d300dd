"""The parts of `docker-compose.yml` that can be tested without Docker."""

import re
import runpy
from pathlib import Path
from urllib.parse import urlparse
from xml.etree import ElementTree

import yaml

from airflow_kmeans import fit
from airflow_kmeans.clickhouse.server import create_server_client

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def test_ports_are_on_loopback_images_are_pinned_and_mounted_files_exist():
    for service in SERVICES.values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
        assert "build" in service or re.search(r":\d+\.\d+", service["image"])
        mounts = [volume.split(":")[0] for volume in service.get("volumes", ()) if volume.startswith(".")]
        assert all((ROOT / mount).exists() for mount in mounts)
    (version,) = re.findall(r"^apache-airflow==(\S+)", (ROOT / "constraints.txt").read_text(), re.M)
    assert f"FROM apache/airflow:{version}-" in (ROOT / "docker" / "Dockerfile").read_text()


def test_the_replicas_configuration_names_the_services_of_its_profile():
    profile = {name for name, service in SERVICES.items() if service.get("profiles") == ["replicated"]}
    backends = re.findall(r"server \S+ (\S+):8123", (ROOT / "docker/haproxy.cfg").read_text())
    assert backends == [SERVICES[name]["hostname"] for name in backends] == ["replica-1", "replica-2"]
    keeper = ElementTree.parse(ROOT / "docker/clickhouse/replica.xml").find("zookeeper/node")
    keeper_port = ElementTree.parse(ROOT / "docker/clickhouse/keeper.xml").findtext("keeper_server/tcp_port")
    assert keeper.findtext("port") == keeper_port
    assert {*backends, keeper.findtext("host"), "balancer"} <= profile


def test_its_cluster_user_demo_data_and_spec_work_on_real_nodes(start_nodes):
    nodes = start_nodes(count=2)
    cluster = (ROOT / "docker/clickhouse/cluster.xml").read_text()
    for node, port in enumerate(nodes.tcp_ports):
        cluster = cluster.replace(f"clickhouse-{node + 1}</host><port>9000", f"127.0.0.1</host><port>{port}")
    nodes.add_config_file("config.d/cluster.xml", cluster)
    nodes.add_config_file("users.d/kmeans.xml", (ROOT / "docker/clickhouse/users.xml").read_text())

    def translate_url(url):
        port = nodes.http_ports[int(urlparse(url).hostname.removeprefix("clickhouse-")) - 1]
        return re.sub(r"clickhouse-\d:8123", f"127.0.0.1:{port}", url)

    example = runpy.run_path(ROOT / "docker/dags/kmeans_sharded.py")
    with nodes:
        for _ in range(2):  # every `up` runs it
            load_demo = runpy.run_path(ROOT / "docker/load_demo.py")["load_demo"]
            load_demo(list(map(translate_url, SERVICES["load-demo"]["command"])))
        client, *shards = (
            create_server_client(translate_url(SERVICES["scheduler"]["environment"][f"AIRFLOW_CONN_CLICKHOUSE_{name}"]))
            for name in ("DEFAULT", "SHARD_1", "SHARD_2")
        )
        assert [shard.command("SELECT count() FROM demo.flights_local") for shard in shards] == [168_388] * 2
        model = fit(client, example["spec"].replace(k=3), shards=shards)
        assert model.rows == client.command("SELECT count(air_time) FROM demo.flights")
        assert model.rows == client.command("SELECT uniqExact(id) FROM kmeans_current_labels_sharded_flights")
