"""A distance that the user wrote in SQL."""

from airflow_kmeans.algorithms.kmeans.distances.base import Distance
from airflow_kmeans.clickhouse import sql


class Custom(Distance):
    """The SQL expression `template` over `{point}` and `{centroid}`. Centroids are still means."""

    lowers_cost = False

    def __init__(self, template: str) -> None:
        self.template = sql.parenthesize(template)

    def build_cost_sql(self, point: str, centroid: str) -> str:
        cost = self.template.replace("{point}", point).replace("{centroid}", centroid)
        # A NaN would compare as neither nearer nor further, and put the row in no cluster.
        return f"ifNotFinite(ifNull(toFloat64({cost}), nan), inf)"
