"""Reads files into a scratch table, and writes labelled rows to files. DuckDB does the reading and the writing."""
