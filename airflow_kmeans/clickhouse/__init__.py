"""Talks to ClickHouse: quoting, the connection, and tables and leases on every kind of deployment."""
