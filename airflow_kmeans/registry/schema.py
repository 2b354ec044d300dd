"""The stored tables, and the columns that each stored format added to them."""

from dataclasses import dataclass, field

from airflow_kmeans.clickhouse.deployments import Layout
from airflow_kmeans.model.labelling import CLUSTERS_TABLE

TIME = "DateTime64(6, 'UTC')"
_VERSION = {"name": "String", "version": "UInt32"}


@dataclass(frozen=True)
class Column:
    """A column that a migration adds. `default` is the SQL for its value in the rows that are stored already."""

    type: str
    default: str


@dataclass(frozen=True)
class Table:
    """
    A stored table. Writing a row again under the same `key` replaces it, which makes every write safe to repeat.

    :param initial_fields: The type of each column of format 1.
    :param migrations: The columns that each later format adds. A new one needs a new `FORMAT_VERSION`.
    """

    name: str
    key: str
    initial_fields: dict[str, str]
    migrations: dict[int, dict[str, Column]] = field(default_factory=dict)

    def get_added_columns(self, stored_format: int) -> dict[str, Column]:
        """Return the columns that a table in `stored_format` lacks."""
        later = (columns for number, columns in self.migrations.items() if number > stored_format)
        return {name: column for columns in later for name, column in columns.items()}

    def build_added_definitions(self, stored_format: int) -> dict[str, str]:
        """Return the SQL definition of each column that a table in `stored_format` lacks."""
        columns = self.get_added_columns(stored_format)
        return {name: f"{column.type} DEFAULT {column.default}" for name, column in columns.items()}

    @property
    def fields(self) -> dict[str, str]:
        """The type of each column that a write can give."""
        return self.initial_fields | {name: column.type for name, column in self.get_added_columns(1).items()}

    @property
    def definitions(self) -> dict[str, str]:
        """Every column as CREATE TABLE takes it, in the order that a migrated table has too."""
        return {**self.initial_fields, "written_at": f"{TIME} DEFAULT now64(6)", **self.build_added_definitions(1)}

    @property
    def layout(self) -> Layout:
        """The sorting key and the version column."""
        return Layout(order_by=self.key, latest_by="written_at")


RUNS = Table(
    "kmeans_runs",
    "run_id",
    {"run_id": "String", "name": "String", "status": "String", "started_at": TIME, "tags": "String", "plan": "String"},
)
STEPS = Table(
    "kmeans_steps",
    "run_id, k, start_id, step, segment",
    {
        "run_id": "String",
        "name": "String",
        "k": "UInt16",
        "start_id": "String",
        "segment": "String",
        "step": "UInt32",
        "moved": "Nullable(UInt64)",
        "sse": "Nullable(Float64)",
        "refilled": "UInt16",
        "scaled_centroids": "Array(Array(Float64))",
    },
    {2: {"improvement": Column("Nullable(Float64)", "NULL")}},
)
CANDIDATES = Table(
    "kmeans_candidates",
    "run_id, k",
    {
        "run_id": "String",
        "name": "String",
        "k": "UInt16",
        "start_id": "String",
        "sse": "Float64",
        "calinski_harabasz": "Nullable(Float64)",
        "silhouette": "Nullable(Float64)",
        "iterations": "UInt32",
        "converged": "Bool",
        "tally": "String",
    },
    {2: {"details": Column("String", "''")}},
)
MODELS = Table(
    "kmeans_models",
    "name, version",
    {
        **_VERSION,
        "run_id": "String",
        "created_at": TIME,
        "window_start": f"Nullable({TIME})",
        "window_end": f"Nullable({TIME})",
        "k": "UInt16",
        "sse": "Float64",
        "rows": "UInt64",
        "skipped_rows": "UInt64",
        "iterations": "UInt32",
        "converged": "Bool",
        "reason": "String",
        "dimensions": "Array(String)",
        "cluster_ids": "Array(UInt32)",
        "labelled": "Bool",
        "pruned": "Bool",
        "details": "String",
    },
    {2: {"kept_back": Column("Nullable(String)", "NULL")}},
)
CLUSTERS = Table(
    CLUSTERS_TABLE,
    "name, version, cluster_id",
    {
        **_VERSION,
        "cluster_id": "UInt32",
        "numbering": "String",
        "size": "UInt64",
        "sse": "Float64",
        "centroid": "Array(Float64)",
        "scaled_centroid": "Array(Float64)",
    },
    {
        2: {
            "parameters": Column("Array(Array(Float64))", "[]"),
            "topic_words": Column("Array(String)", "[]"),
            "typical_texts": Column("Array(String)", "[]"),
        }
    },
)
FLOWS = Table(
    "kmeans_flows",
    "name, version, from_cluster, to_cluster",
    {**_VERSION, "from_version": "UInt32", "from_cluster": "Int64", "to_cluster": "UInt32", "rows": "UInt64"},
)
PUBLISHED = Table(
    "kmeans_published",
    "name",
    {**_VERSION, "earlier_versions": "Array(UInt32)"},
    {
        2: {"history": Column("Array(UInt32)", "arrayPushBack(earlier_versions, version)")},
        3: {"publications": Column("Array(String)", "[]")},
    },
)
NAMES = Table(
    "kmeans_names",
    "name, numbering, cluster_id",
    {"name": "String", "numbering": "String", "cluster_id": "UInt32", "cluster_name": "String"},
)
REPORTS = Table("kmeans_reports", "name, version", {**_VERSION, "figures": "String"})
PARTITIONS = Table(
    "kmeans_partitions", "run_id, k", {"run_id": "String", "name": "String", "k": "UInt16", "aggregates": "String"}
)
TRACKED_MEANS = Table("kmeans_tracked_means", "name", {"name": "String", "definition": "String"})
FAMILIES = Table("kmeans_families", "name", {"name": "String", "definition": "String"})
GROUPS = Table(
    "kmeans_groups",
    "name",
    {
        "name": "String",
        "family": "String",
        "group_by": "Array(String)",
        "types": "Array(String)",
        "scan_key": "String",
        "row_count": "UInt64",
        "state": "String",
        "reason": "Nullable(String)",
        "is_rejected": "Bool",
        "k": "UInt16",
        "version": "Nullable(UInt32)",
        "drift": "Nullable(Float64)",
        "run_group": "String",
        "selection": "String",
    },
)

TABLES = (
    RUNS,
    STEPS,
    CANDIDATES,
    MODELS,
    CLUSTERS,
    FLOWS,
    PUBLISHED,
    NAMES,
    REPORTS,
    TRACKED_MEANS,
    PARTITIONS,
    FAMILIES,
    GROUPS,
)
