"""HTTPS, through a proxy that ends TLS in front of a real node, as a load balancer does."""

import ssl
import subprocess
from functools import partial

import pytest

from airflow_kmeans import KMeansError, KMeansSpec, fit
from airflow_kmeans.clickhouse.server import create_server_client
from tests.support.cluster import Cluster
from tests.support.relay import run_relay


@pytest.fixture(scope="module")
def https(shared_nodes, tmp_path_factory):
    """The URL, and the file of its self-signed certificate."""
    pem = tmp_path_factory.mktemp("tls") / "node.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=node -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    with (
        Cluster.from_nodes(shared_nodes.take_first(1)).open_workspace() as workspace,
        run_relay(shared_nodes.http_ports[0], partial(tls.wrap_socket, server_side=True)) as port,
    ):
        address = shared_nodes.get_url().replace("clickhouse", "https").rpartition(":")[0]
        yield f"{address}:{port}/{workspace.database}", pem


def test_a_run_works_over_https(https):
    url, certificate = https
    client = create_server_client(f"{url}?ca_cert={certificate}")
    client.command("CREATE TABLE data ORDER BY x AS SELECT arrayJoin([0, 1, 10, 11]) AS x")
    model = fit(client, KMeansSpec(name="model", source="data", features=["x"], k=2, scaling="none"))
    assert (model.centroids.tolist(), model.sse) == ([[0.5], [10.5]], 1)


def test_an_unknown_certificate_is_refused(https):
    with pytest.raises(KMeansError, match="CERTIFICATE_VERIFY_FAILED"):
        create_server_client(https[0])
