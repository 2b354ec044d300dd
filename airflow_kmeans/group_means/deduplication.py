"""
Reads the settings with which a source deduplicates inserts.

ClickHouse passes a block to a materialized view even if the source discards it as a duplicate. The view's target
discards it too only if it has a deduplication window, and with a window that the source lacks it would lose rows.
"""

import re

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.errors import KMeansError

_VIEW_SETTING = "deduplicate_blocks_in_dependent_materialized_views"


def read_deduplication(db: Connection, table: str, engine_full: str) -> dict[str, int]:
    """
    Return the deduplication settings in `engine_full`, which are empty if `table` keeps repeated inserts.

    :raises KMeansError: If `table` deduplicates inserts but its materialized views do not.
    """
    prefix = "non_replicated" if engine_full.startswith("MergeTree") else "replicated"
    window = f"{prefix}_deduplication_window"
    settings = {name: int(value) for name, value in re.findall(rf"\b({window}\w*) = '?(\d+)", engine_full)}
    if prefix == "replicated":  # ClickHouse's default, which the product's tables otherwise override with 0
        settings.setdefault(window, 10_000 if db.client.min_version("25.9") else 1000)
    if not settings.get(window):
        return {}
    if not db.query_row(f"SELECT toUInt8(getSetting('{_VIEW_SETTING}')) AS enabled")["enabled"]:
        raise KMeansError(
            f"{table} deduplicates inserts, but {_VIEW_SETTING} is 0, so incremental means would count a repeated "
            "insert twice. Set it to 1 in the profiles of this user and of the writers, or leave out incremental."
        )
    return settings
