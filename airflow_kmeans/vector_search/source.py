"""The source rows that an index covers."""

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.location import Location
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.features.inputs import build_table_sql, wrap_user_sql
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import get_models_table_name, read_model
from airflow_kmeans.scans.source import Source, use_database
from airflow_kmeans.vector_search.index import Index


def get_indexed_source(index: Index) -> Source:
    """Return the source of `index` under the filter of its build. It sends no query, so `types` is empty."""
    return Source(
        name=f"the source of the index {index.name!r}",
        location=Location(table=index.source),
        engine="",
        condition=index.condition or "1",
        types={},
        size=index.rows,
    )


def upgrade_index(tables: Tables, index: Index) -> Index:
    """
    Return `index` with its `condition`, which format 2 did not store, if the user can read the model.

    The model's `where` applied unless the build was given `source`. That may be the model's own table, so the two cases
    are distinguished by the row count.
    """
    if index.condition is not None or not tables.filter_existing(get_models_table_name()):
        return index
    model = read_model(Store(tables.db, tables.database), index.name, index.version)
    if build_table_sql(model.source) != index.source:
        return index
    index = index.replace(lookup_database=model.lookup_database)
    if not model.spec.where:
        return index
    condition = wrap_user_sql(model.spec.where)
    with use_database(tables.db, index.lookup_database):
        counts = tables.db.query_row(
            sql.build_select({"filtered": f"countIf({condition})", "total": "count()"}, index.source)
        )
    is_filtered = abs(counts["filtered"] - index.rows) <= abs(counts["total"] - index.rows)
    return index.replace(condition=condition) if is_filtered else index
