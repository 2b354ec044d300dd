"""Names the tables of a model's search index, and drops them. `vector_search` fills and reads them."""

from collections.abc import Collection

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.results import ResultTable
from airflow_kmeans.clickhouse.tables import Tables

#: The suffix of a Distributed table's local table on each shard.
LOCAL_SUFFIX = "_local"


def get_index_view_name(name: str) -> str:
    """Return the name of the view whose one row describes the build that the search view reads."""
    return f"kmeans_index_{sql.slugify(name)}"


def get_search_view_name(name: str) -> str:
    """Return the name of the parameterized view that searches the current build of the index of `name`."""
    return f"kmeans_search_{sql.slugify(name)}"


def get_table_prefix(name: str, version: int | None = None) -> str:
    """Return the prefix of the names of the index tables of `version`, or of all versions."""
    return f"kmeans_vectors_{sql.compute_digest(name)}_{f'{version}_' if version else ''}"


def get_indexed_versions(tables: Tables, names: Collection[str]) -> dict[str, set[int]]:
    """Return the version that the index was built from, for each of `names` that has an index."""
    names_by_view = {get_index_view_name(name): name for name in names}
    versions = {}
    for view in tables.filter_existing(*names_by_view):
        rows = tables.db.query_rows(f"SELECT version FROM {tables.qualify_name(view)}")
        versions[names_by_view[view]] = {row["version"] for row in rows}
    return versions


def drop_index(tables: Tables, name: str) -> None:
    """Drop a name's index, if it has one."""
    drop_index_tables(tables, get_table_prefix(name))
    tables.drop(get_search_view_name(name), get_index_view_name(name))


def drop_index_tables(tables: Tables, prefix: str, keep: Collection[str] = ()) -> None:
    """Drop the index tables whose names start with `prefix`, except `keep`, with their local tables."""
    table_names = [
        table for table in tables.list_by_prefix(prefix) if not table.endswith(LOCAL_SUFFIX) and table not in keep
    ]
    # The row tables come first, so that missing shard connections fail before anything is dropped.
    for table in sorted(table_names, key=lambda table: not table.endswith("_rows")):
        ResultTable(tables, table, local=table + LOCAL_SUFFIX).drop()
