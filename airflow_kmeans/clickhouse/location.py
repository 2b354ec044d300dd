"""The address of a set of rows."""

from airflow_kmeans.record import Record


class Location(Record):
    """
    A table or a subquery, as SQL for a FROM clause.

    :param local: If `table` is Distributed, its table on each shard of `cluster`.
    """

    table: str
    local: str | None = None
    cluster: str | None = None
