"""One level of a hierarchy of cells."""

import numpy as np
from pydantic import Field

from airflow_kmeans.algorithms.clusters import Assignment, SampleAssignment
from airflow_kmeans.algorithms.kmeans.centroids import Centroids
from airflow_kmeans.algorithms.kmeans.distances import Distance, Euclidean
from airflow_kmeans.algorithms.points import Points
from airflow_kmeans.algorithms.ward.merging import cut_tree
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.relation import POINT, PointRelation
from airflow_kmeans.record import Floats, StoredFloats

# Up to this product of rows, cells and dimensions, planning a term for each cell takes longer than the scan.
_MAX_LOOP_OPERATIONS = 2**26
_CELLS_PER_LOOP = 64


class Hierarchy(Centroids):
    """
    Clusters in which a row joins the cluster of its nearest cell. Its distance is that to the cluster's mean.

    :param cells: The center of each cell.
    :param merges: A row for each merge, lowest first: a cell of each side, and the height as SciPy gives it.
    """

    distance: Distance = Field(default_factory=Euclidean, exclude=True)
    cells: StoredFloats
    merges: StoredFloats

    @property
    def vectors(self) -> Floats:
        return self.cells

    def assign(self, relation: PointRelation, name: str = "cluster", point: str = POINT) -> Assignment:
        """
        Return the assignment, with the cells inside lambdas.

        ClickHouse expands `point` once for each lambda instead of once for each cell, and holds the scores of one
        lambda at a time, so the memory of a query does not depend on the number of cells.
        """
        if self.uses_float32(relation):
            return super().assign(relation, name, point)
        if 0 < relation.size * self.cells.size <= _MAX_LOOP_OPERATIONS:
            nearest = self._build_loop_sql(point)
        else:
            nearest = self.build_argmin_sql(point, lambda index, _: index, self.format_vectors)
        alias = sql.ALIAS_PREFIX + name
        return self.build_assignment({alias: f"toUInt16({nearest})"}, point, alias, score="")

    def _build_loop_sql(self, point: str) -> str:
        """Return the index of the nearest cell, from `arrayMap` over constant arrays of cells."""
        pairs = []
        for start in range(0, len(self.cells), _CELLS_PER_LOOP):
            cells = sql.format_array(self.format_vectors(slice(start, start + _CELLS_PER_LOOP)))
            scores = f"arrayMap(_km_cell -> {self.distance.build_cost_sql('_km_row', '_km_cell')}, (SELECT {cells}))"
            pair = f"(arrayMin(_km_scores), indexOf(_km_scores, arrayMin(_km_scores)) - 1 + {start})"
            pairs.append(sql.bind_value("_km_scores", scores, pair))
        return sql.bind_value("_km_row", point, f"arraySort({sql.format_array(pairs)})[1].2")

    def build_assignment(self, definitions: dict[str, str], point: str, index: str, score: str) -> Assignment:
        cluster = self.build_cluster_sql(index)
        cost = self.build_cost_sql(point, f"{sql.format_array(sql.format_rows(self.centroids))}[{cluster} + 1]")
        return Assignment(definitions, cluster, cost, f"sqrt({cost})")

    def assign_points(self, points: Points, limit: int | None = None) -> SampleAssignment:
        clusters = super().assign_points(points, limit).clusters
        return self._convert_nearest(points, clusters, points.compute_costs(self.centroids, clusters, slice(limit)))

    def reduce_to_centroids(self) -> Centroids:
        return Centroids(centroids=self.centroids, distance=self.distance)

    def get_owners_at_level(self, k: int) -> list[int]:
        if not 1 <= k <= len(self.cells):
            raise KMeansError(f"k={k} is out of range: the hierarchy has from 1 to {len(self.cells):,} clusters.")
        return cut_tree(self.merges.reshape(-1, 3), k).tolist()  # type: ignore[no-any-return]

    def build_linkage(self) -> Floats:
        k, owners = len(self.centroids), self.owners
        nodes = np.arange(k)
        linkage = np.zeros((k - 1, 4))
        for index, (left, right, height) in enumerate(self.merges[len(self.cells) - k :]):
            sides = sorted(nodes[[owners[int(left)], owners[int(right)]]])
            members = np.isin(nodes, sides)
            nodes[members] = k + index
            linkage[index] = (*sides, height, members.sum())
        return linkage
