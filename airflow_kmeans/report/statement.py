"""Writes the SQL statement that the report offers to copy."""

from dataclasses import dataclass

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.features.inputs import build_table_sql
from airflow_kmeans.features.relation import build_weight_condition
from airflow_kmeans.model.model import Model
from airflow_kmeans.registry.runs import load_source_condition
from airflow_kmeans.registry.store import Store

# About 1 MB of SQL.
_MAX_INLINE_NUMBERS = 100_000


@dataclass(frozen=True)
class Statement:
    """
    A query that counts the rows of each cluster.

    :param reads_store: It reads the centroids from the model's database, so it runs only on that server.
    :param is_store_embedded: That server is an embedded ClickHouse.
    """

    text: str
    reads_store: bool
    is_store_embedded: bool


def build_sizes_statement(store: Store, model: Model) -> Statement:
    """Return the statement of `model`. No SQL client can reach an embedded `store`, so its centroids are inlined."""
    standalone = store.db.embedded and model.clusters.vectors.size <= _MAX_INLINE_NUMBERS
    condition = load_source_condition(store, model.run_id)
    table = "your_table" if model.fitted_on_a_file else build_table_sql(model.source)
    weight = model.spec.weight and f"toFloat64({sql.quote_identifier(model.spec.weight)})"
    text = f"""SELECT
    {model.labeller.build_cluster_sql(standalone=standalone)} AS kmeans_cluster,
    count() AS kmeans_rows
FROM {table}
WHERE {sql.join_conditions(condition, build_weight_condition(weight), "kmeans_cluster IS NOT NULL")}
GROUP BY kmeans_cluster
ORDER BY kmeans_cluster
SETTINGS final = {int(model.spec.execution.final)}"""
    return Statement(text, model.labeller.reads_stored_vectors and not standalone, store.db.embedded)
