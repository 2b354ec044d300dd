"""A fitted model: one version of a name."""

import os
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, ValidationInfo, field_validator

from airflow_kmeans.algorithms import get_algorithm_class
from airflow_kmeans.algorithms.clusters import Clusters
from airflow_kmeans.algorithms.convergence import StopRule
from airflow_kmeans.algorithms.selection.scores import Candidate
from airflow_kmeans.algorithms.selection.search import Choice
from airflow_kmeans.features.scalings import Moments
from airflow_kmeans.features.space import Space
from airflow_kmeans.model.assessment import Assessment
from airflow_kmeans.model.description import compute_display_values, describe_centroids, render_clusters_html
from airflow_kmeans.model.drift import Drift
from airflow_kmeans.model.explanation.names import suggest_names
from airflow_kmeans.model.explanation.rules import Rule
from airflow_kmeans.model.labelling import Labeller
from airflow_kmeans.model.partition import Partition
from airflow_kmeans.model.partition_reuse import PartitionReuse
from airflow_kmeans.model.source_names import can_reference_tables, qualify_source
from airflow_kmeans.model.summaries import BatchSummary, FeatureSummary
from airflow_kmeans.model.topic import Topic
from airflow_kmeans.period import Period
from airflow_kmeans.record import Floats, Record, StoredFloats
from airflow_kmeans.spec import KMeansSpec, Query

#: Why a version is kept back: for broken data or a limit, for a rollback of the same data, or None for another reason.
HoldCause = Literal["rejection", "rollback"] | None

_INTERNAL_FIELDS = {
    "batch",
    "recent_batches",
    "hold_cause",
    "earlier_partitions",
    "spec",
    "space",
    "scaled_centroids",
    "parameters",
    "column_types",
    "feature_summaries",
    "time_zone",
    "moments",
    "log_feature_means",
    "fingerprint",
    "run_id",
    "current_database",
}


class Model(Record):
    """
    One stored version of a model, with its clusters, its scores and the preparation of its features.

    Every per-cluster field is in the order of `cluster_ids`, which is ascending.

    :param name: The spec's name.
    :param version: The version number, from 1.
    :param database: The database in which it is stored.
    :param run_id: The id of the run that fitted it.
    :param created_at: The time of the fit.
    :param spec: The rendered spec of the fit.
    :param period: The time range that was read, if the spec has a window.
    :param data_date: The date of its data: the window's end, or else `until` or the DAG run's date, if any.
    :param space: The encoding and scaling of the features.
    :param cluster_ids: The id of each cluster, which is stable across versions.
    :param current_database: The connection's database during the run, in which unqualified tables resolve.
    :param scaled_centroids: The centroids in `space`.
    :param sizes: The row count of each cluster.
    :param weights: The total weight of each cluster.
    :param costs: The SSE of each cluster.
    :param sse: The exact cost of all rows, in scaled units.
    :param outlier_distances: The distance from each centroid beyond which `outlier_share` of its cluster lay.
    :param iterations: The number of training iterations.
    :param converged: Whether training converged.
    :param warm_started: Whether training started from an earlier version's centroids.
    :param candidates: The scores of each K that was tried.
    :param choice: The chosen K and the reason for it.
    :param drift: The difference from the version that it continues, if any.
    :param earlier_partitions: The clusters of earlier versions with a retired id, which identify one that returns.
    :param warnings: The warnings of the fit.
    :param rows: The number of rows that were used.
    :param skipped_rows: The number of rows with a missing or unusable value.
    :param rows_changed: The source was read in place and changed during the run.
    :param fingerprint: Equal for two versions that read the same points.
    :param stopped_by: The rule that ended the iterations.
    :param log_likelihood: Of all rows, in scaled units, if the algorithm fits a density.
    :param parameters: The algorithm's other fitted parameters, which `clusters` reads.
    :param log_feature_means: The weighted mean of each cluster's source values, with a column for each dimension of
        a logarithmic feature. None without such a feature, and in formats 1 and 2.
    :param moments: The mean and variance of each dimension before scaling. Format 1 has none.
    :param assessment: How the published clusters fitted its rows, if its run had their settings.
    :param partition_reuse: How many of the source's partitions its run did not have to read, and why it read the
        others. None for a source of at most 100,000 rows.
    :param kept_back: Why its run did not publish it.
    :param column_types: The types that the source's columns had, by which a frame's values are read.
    :param time_zone: The server's time zone during the run.
    :param hold_cause: The kind of reason in `kept_back`.
    :param batch: The statistics of its rows that detect a broken batch. Formats 1 and 2 have none.
    :param recent_batches: Those of the versions that were published before it, which may since have been pruned.
    :param feature_summaries: The part of `batch` that format 2 stored.
    :param topics: The distinguishing words and typical texts of each cluster, by id, if the profile has text.
    :param rules: Conditions in the source's units that approximate the clusters, by cluster id and descending recall.
        There are none above 50 clusters, under the cosine distance, for embeddings, and in formats 1 and 2.
    :param feature_importances: Each feature's share of the variance between the clusters, by label. The shares add up
        to 1. It is empty with one cluster, and in formats 1 and 2.
    :param noise_features: The labels of the features in which the clusters do not differ.
    :param names: The user-defined name of each cluster, by id.
    :param published: Whether it was the published version when it was read.
    """

    name: str
    version: int
    database: str
    current_database: str = ""
    run_id: str
    created_at: datetime
    spec: KMeansSpec
    period: Period | None
    data_date: datetime | None = Field(None, validate_default=True)
    space: Space
    cluster_ids: list[int]
    scaled_centroids: StoredFloats
    sizes: list[int]
    weights: StoredFloats
    costs: StoredFloats
    outlier_distances: StoredFloats
    sse: float
    iterations: int
    converged: bool
    warm_started: bool
    rows: int
    skipped_rows: int
    rows_changed: bool
    fingerprint: str
    candidates: list[Candidate]
    choice: Choice
    drift: Drift | None
    warnings: list[str]
    stopped_by: StopRule | None = None
    log_likelihood: float | None = None
    parameters: dict[str, Any] = {}
    log_feature_means: StoredFloats | None = None
    moments: Moments | None = None
    column_types: dict[str, str] = {}
    time_zone: str = "UTC"
    feature_summaries: dict[str, FeatureSummary] = {}
    topics: dict[int, Topic] = {}
    rules: list[Rule] = []
    feature_importances: dict[str, float] = {}
    noise_features: list[str] = []
    names: dict[int, str] = {}
    assessment: Assessment | None = None
    partition_reuse: PartitionReuse | None = None
    earlier_partitions: tuple[Partition, ...] = ()
    batch: BatchSummary | None = None
    recent_batches: tuple[BatchSummary, ...] = ()
    kept_back: str | None = None
    hold_cause: HoldCause = None
    published: bool = False

    @field_validator("data_date")
    @classmethod
    def _default_to_window_end(cls, data_date: datetime | None, info: ValidationInfo) -> datetime | None:
        period = info.data.get("period")
        return period.end if period else data_date

    def __repr__(self) -> str:
        return f"Model(name={self.name!r}, version={self.version}, k={self.k}, rows={self.rows}, sse={self.sse:.6g})"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        titles = [f"{cluster_id} {self.names.get(cluster_id, '')}" for cluster_id in self.cluster_ids]
        clusters = zip(titles, self.sizes, self.describe_clusters(), strict=True)
        notes = [self.choice.reason, *self.warnings]
        return render_clusters_html(self.name, self.version, self.published, notes, clusters)

    def describe_clusters(self) -> list[dict[str, str]]:
        """
        Format each cluster's centroid. A logarithmic feature shows the mean of the cluster's rows.

        :return: For each of `cluster_ids`, a text by feature name.
        """
        return describe_centroids(self.space, self.space.to_source_units(self.scaled_centroids), self.log_feature_means)

    @property
    def suggested_names(self) -> dict[int, str]:
        """A short name by id for the clusters without one in `names`, from their topic or their centroid."""
        means = compute_display_values(
            self.space, self.space.to_source_units(self.scaled_centroids), self.log_feature_means
        )
        variances = self.moments.variance if self.moments else None
        names = suggest_names(self.space, self.scaled_centroids, means, self.weights, variances)
        by_id = dict(zip(self.cluster_ids, names, strict=True))
        by_id |= {cluster_id: ", ".join(topic.words[:3]) for cluster_id, topic in self.topics.items() if topic.words}
        return {cluster_id: name for cluster_id, name in by_id.items() if name and cluster_id not in self.names}

    def get_batch(self) -> BatchSummary:
        """Return `batch`, or the part of it that formats 1 and 2 stored."""
        if self.batch:
            return self.batch
        expressions = {encoding.label: encoding.feature.expression for encoding in self.space.encodings}
        return BatchSummary(
            row_count=self.rows,
            data_date=self.data_date,
            window_seconds=self.period.get_elapsed_seconds(self.created_at) if self.period else None,
            features={
                label: summary.replace(expression=expressions.get(label))
                for label, summary in self.feature_summaries.items()
            },
        )

    @property
    def is_rejected(self) -> bool:
        """Whether it is kept back for broken data or a limit, and not as a backfill, by request or after a rollback."""
        return self.kept_back is not None and self.hold_cause == "rejection" and not self.published

    @property
    def k(self) -> int:
        """The number of clusters."""
        return len(self.cluster_ids)

    @property
    def clusters_kept(self) -> bool:
        """Whether it has the clusters and the preparation of the version before it, with fresh sizes and labels."""
        return bool(self.assessment and self.assessment.clusters_kept)

    @property
    def typical_cost(self) -> float:
        """The cost of its rows for each unit of weight, without the far rows that its run set aside."""
        if self.assessment and self.assessment.far_row_count:
            saved_share = 0 if self.clusters_kept else self.assessment.improvement or 0
            return self.assessment.mean_cost * (1 - saved_share)
        return self.sse / float(self.weights.sum())

    @property
    def centroids(self) -> Floats:
        """The centroids in the source's units, with shape (`k`, `dimensions`). A `GeoPoint` is in degrees."""
        return self.space.to_public_values(self.scaled_centroids)

    @property
    def dimensions(self) -> list[str]:
        """The name of each column of `centroids`."""
        return self.space.public_dimensions

    @property
    def clusters(self) -> Clusters:
        """The fitted parameters, which give the SQL that assigns a point."""
        return get_algorithm_class(self.spec).load_clusters(
            self.spec, {**self.parameters, "centroids": self.scaled_centroids}
        )

    @property
    def radii(self) -> Floats:
        """The typical distance of each cluster's rows from its centroid, in scaled units."""
        return self.clusters.compute_radii(self.costs / np.where(self.weights > 0, self.weights, 1))

    @property
    def source(self) -> str | Query:
        """The table or query of the fit. A table name is qualified with `current_database`."""
        return qualify_source(self.spec.source, self.current_database)

    @property
    def lookup_database(self) -> str | None:
        """The fit's current database if the spec's query or filter can name a table or a dictionary, else None."""
        return self.current_database if self.current_database and can_reference_tables(self.spec) else None

    @property
    def fitted_on_a_file(self) -> bool:
        """Whether the source was a file, whose rows were not kept."""
        return self.spec.file is not None

    @property
    def numbering(self) -> str:
        """The id namespace: ids of two versions correspond only if it is equal. Tiers restart at 0 for each K."""
        return f"{self.k} tiers by {self.spec.tiers}" if self.spec.tiers else ""

    @property
    def labeller(self) -> Labeller:
        """The builder of the SQL that labels rows with this version."""
        return Labeller(
            self.space,
            self.clusters,
            self.cluster_ids,
            self.outlier_distances,
            self.radii,
            self.weights / self.weights.sum(),
            self.names,
            self.database,
            self.name,
            self.version,
        )

    def cluster_sql(self, k: int | None = None) -> str:
        """
        Build a SQL expression over the source's columns for a row's cluster id.

        :param k: For nested clusters, another level of the hierarchy. Its clusters are numbered from 0.
        :return: The expression, which is NULL for a skipped row.
        :raises KMeansError: If the model has no level `k`.
        """
        return self.labeller.build_cluster_sql(k)

    def probabilities_sql(self) -> str:
        """
        Build a SQL expression for a row's probability of each of `cluster_ids`.

        :return: An array expression, which is empty for a skipped row.
        :raises KMeansError: If the algorithm fits no density.
        """
        return self.labeller.build_probabilities_sql()

    def predict(self, frame: Any) -> Any:
        """
        Label a frame in embedded ClickHouse.

        :param frame: A pandas or Polars DataFrame or an Arrow Table with the features' columns.
        :return: A frame of the same type and order, with the prediction columns added.
        :raises KMeansError: If a column is missing or unreadable, or the extra `local` is not installed.
        """
        from airflow_kmeans.predictions.frames import label_frame  # it needs the extra [local]

        return label_frame(self.labeller, frame, self.column_types, self.time_zone)

    def export_onnx(self, path: str | os.PathLike[str]) -> Path:
        """
        Write the preparation and the assignment as one ONNX graph, which needs only `onnxruntime`.

        It has an input for each source column, of doubles or strings, with the shape [N], or [N, D] for an array.
        Its outputs are `kmeans_cluster` and `kmeans_distance`, which are -1 and NaN for a skipped row.

        :param path: The file to create or replace.
        :return: The file's path.
        :raises KMeansError: If a feature is a SQL expression or a Map, the distance is a `CustomDistance`, the file
            cannot be written, or the extra `onnx` is not installed.
        """
        from airflow_kmeans.exports.onnx_file import write_onnx  # it needs the extra [onnx]

        return write_onnx(self, path)

    def export_json(self, path: str | os.PathLike[str]) -> Path:
        """
        Write the whole model and its format's number as JSON, which `load_model` reads.

        :param path: The file to create or replace.
        :return: The file's path.
        :raises KMeansError: If the file cannot be written.
        """
        from airflow_kmeans.exports.json_file import write_json  # it imports this module

        return write_json(self, path)

    def to_dict(self) -> dict[str, Any]:
        """Return the public fields as JSON values, as the command prints them."""
        fields = self.model_dump(mode="json", exclude=_INTERNAL_FIELDS)
        derived = {"k": self.k, "dimensions": self.dimensions, "centroids": np.ndarray.tolist(self.centroids)}
        fields["is_rejected"] = self.is_rejected
        fields["rules"] = [rule.model_dump(exclude={"intervals"}) for rule in self.rules]
        fields["suggested_names"] = {str(cluster_id): name for cluster_id, name in self.suggested_names.items()}
        return {"name": self.name, "version": self.version, **derived, **fields, "cluster_sql": self.cluster_sql()}
