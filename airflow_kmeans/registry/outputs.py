"""Names the tables to which predictions and duplicates are written by default."""

from airflow_kmeans.clickhouse import sql

#: Separates the default prediction table's name from that of another source.
SOURCE_SEPARATOR = "_of_"


def get_predictions_table_name(name: str) -> str:
    """Return the name of the table for the predictions of the model `name` on its own source."""
    return f"kmeans_predictions_{sql.slugify(name)}"


def get_local_predictions_name(table: str) -> str:
    """Return the name that the prediction table `table` has on each shard."""
    return f"kmeans_shard_predictions_{sql.slugify(table)}"


def get_duplicates_table_name(name: str) -> str:
    """Return the name of the table for the near-duplicates in the index of the model `name`."""
    return f"kmeans_duplicates_{sql.slugify(name)}"
