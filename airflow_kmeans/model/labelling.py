"""Builds the SQL that labels rows with a stored model, for labels, views, predictions and files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from airflow_kmeans.algorithms.clusters import Assignment, Clusters
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.inputs import build_input_sql
from airflow_kmeans.features.space import Space
from airflow_kmeans.model.remoteness import compute_remoteness
from airflow_kmeans.record import Floats

#: The stored table from which the SQL of a large model reads its vectors. Users keep that SQL, so the name is fixed.
CLUSTERS_TABLE = "kmeans_clusters"

# ClickHouse's default limit on a query's length holds about 12,000 numbers, which several models should share.
_MAX_INLINE_NUMBERS = 2000

# A row exactly at its cluster's limit is no outlier, whichever way two kernels round its distance.
_ROUNDING_MARGIN = 1 + 1e-9


@dataclass(frozen=True)
class Labeller:
    """Builds the SQL that labels rows with one version. `shares` are the `Model`'s weights divided by their sum."""

    space: Space
    clusters: Clusters
    cluster_ids: list[int]
    outlier_distances: Floats
    radii: Floats
    shares: Floats
    names: Mapping[int, str]
    database: str
    name: str
    version: int

    @property
    def types(self) -> dict[str, str]:
        """The ClickHouse type of each column of `build_prediction_sql`."""
        return {
            "kmeans_cluster": "Nullable(UInt32)",
            "kmeans_distance": "Nullable(Float64)",
            "kmeans_outlier": "Nullable(Bool)",
            "kmeans_version": "UInt32",
            "kmeans_cluster_name": "Nullable(String)",
            "kmeans_anomaly": "Nullable(Float64)",
            **({"kmeans_probability": "Nullable(Float64)"} if self.clusters.has_density else {}),
        }

    @property
    def reads_stored_vectors(self) -> bool:
        """Whether the vectors are too large to inline, so that `cluster_sql` reads them from `CLUSTERS_TABLE`."""
        return self.clusters.vectors.size > _MAX_INLINE_NUMBERS

    def build_stored_vectors(self) -> list[list[list[float]]]:
        """Return the `parameters` column for each cluster's stored row. The first row has all vectors, if any."""
        vectors = (
            self.clusters.vectors.tolist() if self.reads_stored_vectors and not self._vectors_are_centroids else []
        )
        return [vectors, *[[]] * (len(self.cluster_ids) - 1)]

    def build_cluster_sql(self, k: int | None = None, *, standalone: bool = False) -> str:
        """
        Return the expression for `Model.cluster_sql`. Raise `KMeansError` if the model has no level `k`.

        :param standalone: As for `build_prediction_sql`.
        """
        ids: Sequence[int] | None
        if k is None or k == len(self.cluster_ids):
            ids = [self.cluster_ids[owner] for owner in self.clusters.owners]
        else:
            ids = self.clusters.get_owners_at_level(k)
        if ids is None:
            raise KMeansError(f"k={k}: the model {self.name!r} has only its own K. algorithm='ward' gives every K.")
        vectors = self.clusters.format_vectors if standalone else self._build_vectors_sql
        nearest = self.clusters.build_argmin_sql(
            self._build_point_sql(), lambda index, _: f"{sql.format_array(ids)}[{index} + 1]", vectors
        )
        return f"if({self.space.build_valid_sql(build_input_sql)}, {nearest}, NULL)"

    def build_probabilities_sql(self) -> str:
        """Return the expression for `Model.probabilities_sql`. Raise `KMeansError` if the model has no density."""
        if not (
            probabilities := self.clusters.build_probabilities_sql(self._build_point_sql(), self._build_vectors_sql)
        ):
            raise KMeansError(f"The model {self.name!r} has no probabilities. Fit it with algorithm='gaussian'.")
        return f"if({self.space.build_valid_sql(build_input_sql)}, {probabilities}, [])"

    def build_columns_sql(self, nearest: Assignment, names: str | None = None) -> dict[str, str]:
        """
        Return SQL by column name for the cluster, distance, outlier flag, name and anomaly score of a valid row.

        :param nearest: SQL for the index of the row's cluster and for its distance.
        :param names: SQL for a constant pair of arrays, ids and their names. By default `self.names`.
        """

        def build_lookup(values: str) -> str:
            return f"{values}[{nearest.cluster} + 1]"

        limits = self.outlier_distances
        remoteness = compute_remoteness(
            self.clusters.centroids, self.shares, self.radii, self.clusters.compute_distances
        )
        scales = np.where(limits > 0, limits, np.median(limits[limits > 0]) if (limits > 0).any() else 1)
        anomaly = f"{nearest.distance} / {build_lookup(sql.format_floats(scales))}"
        if remoteness.any():
            anomaly = f"hypot({anomaly}, {build_lookup(sql.format_floats(remoteness))})"
        cluster = f"toUInt32({build_lookup(sql.format_array(self.cluster_ids))})"
        if not names:
            names = f"({sql.format_array([*self.names] or [0])}, {sql.format_strings([*self.names.values()] or [''])})"
        threshold = build_lookup(sql.format_floats(np.where(remoteness > 0, -np.inf, limits * _ROUNDING_MARGIN)))
        return {
            "kmeans_cluster": cluster,
            "kmeans_distance": nearest.distance,
            "kmeans_outlier": f"toBool({nearest.distance} > {threshold})",
            "kmeans_cluster_name": f"transform({cluster}, tupleElement({names}, 1), tupleElement({names}, 2), '')",
            "kmeans_anomaly": anomaly,
        }

    def build_prediction_sql(
        self, *, standalone: bool = False, names: str | None = None
    ) -> tuple[dict[str, str], dict[str, str]]:
        """
        Return the WITH definitions and the columns of a prediction. A skipped row gets NULLs.

        :param standalone: Inline every vector, for a server that cannot read `CLUSTERS_TABLE`.
        :param names: As for `build_columns_sql`.
        """
        vectors = self.clusters.format_vectors if standalone else self._build_vectors_sql
        definitions = {
            "_km_nearest": self.clusters.build_argmin_sql(self._build_point_sql(), "({}, {})".format, vectors),
            "_km_valid": self.space.build_valid_sql(build_input_sql),
        }
        nearest = self.clusters.build_assignment(
            definitions, self._build_point_sql(), "(_km_nearest.1)", "(_km_nearest.2)"
        )
        values = self.build_columns_sql(nearest, names)
        if probabilities := self.clusters.build_probabilities_sql(self._build_point_sql(), vectors):
            values["kmeans_probability"] = f"arrayMax({probabilities})"
        columns = {column: f"if(_km_valid, {value}, NULL)" for column, value in values.items()}
        columns["kmeans_version"] = f"toUInt32({self.version})"
        return nearest.definitions, {column: columns[column] for column in self.types}

    def _build_point_sql(self) -> str:
        return self.space.build_point(build_input_sql).even_array

    @property
    def _vectors_are_centroids(self) -> bool:
        return np.array_equal(self.clusters.vectors, self.clusters.centroids[self.clusters.owners])

    def _build_vectors_sql(self, part: slice) -> Sequence[str]:
        if not self.reads_stored_vectors:
            return self.clusters.format_vectors(part)
        start, stop, _ = part.indices(len(self.clusters.vectors))
        if self._vectors_are_centroids:
            ids = sql.format_array(self.cluster_ids[owner] for owner in self.clusters.owners[part])
            vectors = "arrayMap(entry -> entry.2, arraySort(groupArray((_km_index, scaled_centroid))))"
            condition = f"(indexOf({ids}, cluster_id) AS _km_index) > 0"
        else:
            vectors = f"arraySlice(parameters, {start + 1}, {stop - start})"
            condition = "notEmpty(parameters)"
        stored = (
            f"(SELECT {vectors} FROM {sql.quote_identifier(self.database, CLUSTERS_TABLE)} FINAL "
            f"WHERE name = {sql.quote_string(self.name)} AND version = {self.version} AND {condition})"
        )
        alias = sql.ALIAS_PREFIX + sql.compute_digest(self.database, self.name, self.version, start, stop)[:6]
        return [f"({stored} AS {alias})[1]", *(f"{alias}[{position}]" for position in range(2, stop - start + 1))]
