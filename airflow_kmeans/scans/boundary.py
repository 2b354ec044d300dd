"""The boundary scan: the exact size of each cluster, and the scores of the points that are nearly tied between two."""

import numpy as np

from airflow_kmeans.algorithms.balanced.calibration import Boundary, BoundaryRequest
from airflow_kmeans.algorithms.clusters import build_argmin_aliases
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.replies import to_floats, to_matrix
from airflow_kmeans.features.relation import PointRelation


def scan_boundary(db: Connection, relation: PointRelation, request: BoundaryRequest) -> Boundary | None:
    """Return the result of `request` over `relation`, or None if it has more than `request.max_points` points."""
    k = len(request.clusters.offsets)
    definitions, cluster, score = build_argmin_aliases(request.clusters.build_score_array_sql(relation), "cluster")
    scores = f"{cluster}_scores"
    # Equal points share a hash. The rows that are not returned have the key 0, and are only counted.
    definitions["_km_hash"] = f"cityHash64({score}, arraySum({scores}))"
    definitions["_km_draw"] = f"_km_hash * {sql.format_float(2.0**-64 / request.rate)}"
    radii = sql.format_floats(request.radii)
    definitions["_km_reach"] = "1 / sqrt(_km_draw)"
    definitions["_km_max_score"] = f"{score} + {radii}[{cluster} + 1] * _km_reach"
    is_near = "(_km_score, _km_radius) -> _km_score <= _km_max_score + _km_radius * _km_reach"
    is_drawn = f"_km_draw <= 1 AND arrayCount({is_near}, {scores}, {radii}) > 1"
    columns = {
        "key": f"if({is_drawn}, _km_hash, 0)",
        "cluster": cluster,
        "weight": relation.total_weight,
        "scores": f"any({scores})",
    }
    limit = request.max_points + k
    query = relation.build_select(columns, definitions=definitions, group_by=["key", "cluster"], limit=limit)
    reply = db.query_columns(query, relation.build_settings(k))
    keys, weights = to_floats(reply["key"]), to_floats(reply["weight"])
    if len(keys) == limit:
        return None
    order = np.argsort(keys)[np.count_nonzero(keys == 0) :]  # independent of threads and shards
    sizes = np.bincount(to_floats(reply["cluster"]).astype(int), weights, k).astype(float)
    return Boundary(sizes, np.ascontiguousarray(to_matrix(reply["scores"], k)[order].T), weights[order])
