"""Clients for a ClickHouse server."""

from urllib.parse import parse_qs, urlparse

import clickhouse_connect
from clickhouse_connect.driver.client import Client

from airflow_kmeans.clickhouse.failures import translate_errors
from airflow_kmeans.errors import KMeansError

# No session of the client's, so that threads can share it. A scan may take hours.
CLIENT_DEFAULTS = {"autogenerate_session_id": False, "send_receive_timeout": 7 * 24 * 3600}
_INTERFACES = {"clickhouse": None, "clickhousedb": None, "http": "http", "https": "https", "clickhouses": "https"}


def create_server_client(url: str) -> Client:
    """
    Return a client for a `url` such as `clickhouse://user:password@host:8123/database`, or the same with `https://`.

    :raises KMeansError: If `url` is malformed or the connection fails. The message never contains the password.
    """
    try:
        parts = urlparse(url)
        is_well_formed = parts.scheme in _INTERFACES and parts.hostname and (parts.port is None or parts.port > 0)
    except ValueError:  # its message would repeat a part of the password
        is_well_formed = False
    if not is_well_formed or "@" in parts.path + parts.query + parts.fragment:
        raise KMeansError(
            "The URL is not of the form clickhouse://user:password@host:8123/database (or https://...). "
            "Percent-encode any of / ? # @ in the password."
        )
    try:
        with translate_errors():
            return clickhouse_connect.get_client(dsn=url, interface=_INTERFACES[parts.scheme], **CLIENT_DEFAULTS)  # type: ignore[arg-type]
    except (TypeError, ValueError, OSError):  # their messages may repeat a value
        raise KMeansError(
            f"One of the URL's options ({', '.join(parse_qs(parts.query))}) is unknown or has a wrong value. "
            "The options are arguments of clickhouse_connect.get_client, such as secure, ca_cert and connect_timeout."
        ) from None
