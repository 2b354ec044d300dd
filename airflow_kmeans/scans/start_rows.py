"""Reads the initial centroids that the user chose."""

import numpy as np

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.replies import to_matrix
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.relation import POINT
from airflow_kmeans.features.space import Space
from airflow_kmeans.record import Floats
from airflow_kmeans.scans.source import Source
from airflow_kmeans.spec import MAX_CENTROID_NUMBERS, MAX_K, KMeansSpec, StartRows


def read_given_centroids(db: Connection, spec: KMeansSpec, space: Space, source: Source) -> Floats | None:
    """
    Return the centroids that the spec's `init` gives, in scaled units, or None if it names a method.

    :raises KMeansError: If their number or their dimensions do not suit the spec.
    """
    if isinstance(spec.init, str):
        return None
    if not isinstance(spec.init, StartRows):
        return space.convert_given_centroids(spec.init)
    width = len(space.dimensions)
    max_count = min(MAX_K, MAX_CENTROID_NUMBERS // width)
    relation = source.build_relation(space, spec.weight)
    query = relation.build_select({"point": POINT}, where=source.read(spec.init), distinct=True, limit=max_count + 1)
    points = np.unique(to_matrix(db.query_columns(query)["point"], width), axis=0)
    if not 1 <= len(points) <= max_count:
        matched = f"more than {max_count:,} distinct points" if len(points) else "no usable row"
        raise KMeansError(
            f"The condition of init, {spec.init.where}, matches {matched}. Match one row for each cluster."
        )
    if not spec.allows_start_of(len(points)):
        raise KMeansError(f"init matches {len(points)} distinct points, so k must be that or left out.")
    return points
