"""Each row's cluster and distance. A name has a table with a partition for each version, unless it is a group."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.column_types import get_storable_type
from airflow_kmeans.clickhouse.deployments import Layout
from airflow_kmeans.clickhouse.results import ResultTable, StagingTable
from airflow_kmeans.errors import KMeansError, UnavailableError
from airflow_kmeans.features.relation import POINT
from airflow_kmeans.model.drift import Move
from airflow_kmeans.model.model import Model
from airflow_kmeans.registry import group_labels
from airflow_kmeans.registry.families import GroupStatus, find_family_name, find_group
from airflow_kmeans.registry.schema import MODELS
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import VersionKey, build_versions_condition
from airflow_kmeans.scans.source import Source
from airflow_kmeans.spec import KMeansSpec

LABELS_TABLE_PREFIX = "kmeans_labels_"

# A source that is read in place may lose this share of its rows between the scoring and the labels, as through a TTL.
_MAX_LOST_SHARE = 0.01


class StoredLabels(NamedTuple):
    """The rows of `table` that meet `condition`, which are the labels of all versions of one name."""

    table: ResultTable
    condition: str

    def build_select(self, columns: str, where: str) -> str:
        """Return the query for `columns` of the labels that meet `where`."""
        return f"SELECT {columns} FROM {self.table.path} WHERE {sql.join_conditions(self.condition, where)}"

    def build_moves_sql(self, before: str, after: str) -> str:
        """Return the query for each id's cluster in two versions, which are SQL. It is NULL in one without the id."""
        columns = (
            f"id, anyOrNullIf(cluster, version = {before}) AS from_cluster, "
            f"anyOrNullIf(cluster, version = {after}) AS to_cluster"
        )
        return f"{self.build_select(columns, f'(version = {before} OR version = {after})')} GROUP BY id"


def locate_labels(store: Store, name: str) -> StoredLabels:
    """Return where the labels of the model `name` are stored, whether or not it has any."""
    if family_name := find_family_name(store, name):
        table = group_labels.get_group_labels_table(store, family_name)
        return StoredLabels(table, f"model_name = {sql.quote_string(name)}")
    return StoredLabels(get_labels_table(store, name), "1")


def get_labels_table(store: Store, name: str) -> ResultTable:
    """Return the labels table that the model `name` has unless it is a group, without its columns."""
    slug = sql.slugify(name)
    layout = Layout(order_by="id", partition_by="version")
    return ResultTable(store.tables, LABELS_TABLE_PREFIX + slug, layout=layout, local=f"kmeans_shard_labels_{slug}")


def get_label_types(id_type: str) -> dict[str, str]:
    """Return the columns of a labels table whose ids have `id_type`."""
    id_type = get_storable_type(id_type)
    return {"version": "UInt32", "id": id_type, "cluster": "UInt32", "distance": "Float64", "tier_score": "Float64"}


def create_labels_table(
    store: Store, spec: KMeansSpec, source: Source, group: GroupStatus | None = None
) -> ResultTable:
    """
    Create and return the labels table, or widen its id type for `source`. A run calls this early to fail fast.

    :param group: Use the table of this group's family. By default it is looked up by the name of `spec`.
    """
    assert spec.id_column
    columns = get_label_types(source.get_type(spec.id_column))
    if group := group or find_group(store, spec.name):
        return group_labels.create_group_labels_table(store, group.family, group, columns, source.location.cluster)
    table = replace(get_labels_table(store, spec.name), columns=columns, cluster=source.location.cluster)
    table.ensure_columns()
    return table


def filter_labeled(store: Store, keys: Collection[VersionKey]) -> set[VersionKey]:
    """Return those of the versions `keys` whose labels are all stored."""
    rows = store.read(MODELS, "name, version", where=f"labelled AND {build_versions_condition(keys)}")
    return {(row["name"], row["version"]) for row in rows}


def is_labeled(store: Store, model: Model) -> bool:
    """Return whether all labels of the version are stored."""
    return bool(filter_labeled(store, [(model.name, model.version)]))


def mark_as_labeled(store: Store, keys: Collection[VersionKey]) -> None:
    """Record that all labels of the versions `keys` are stored."""
    store.update(MODELS, {"labelled": "true"}, where=f"NOT pruned AND {build_versions_condition(keys)}")


def write_labels(store: Store, model: Model, source: Source) -> None:
    """Store the version's labels. No row is doubled by another attempt, even one that is still writing."""
    assert model.spec.id_column
    rows = source.build_relation(model.space, model.spec.weight)
    group = find_group(store, model.name)
    table = create_labels_table(store, model.spec, source, group)
    nearest = model.clusters.assign(rows)
    labels = model.labeller.build_columns_sql(nearest)
    columns = {
        **(group_labels.build_group_columns_sql(group, group_labels.get_partition(model.run_id)) if group else {}),
        "version": str(model.version),
        "id": source.read(model.spec.id_column),
        "cluster": labels["kmeans_cluster"],
        "distance": labels["kmeans_distance"],
        "tier_score": _build_tier_score_sql(model),
    }
    query = rows.build_select(columns, definitions=nearest.definitions, on_shard=table.on_shards)
    keys = [(model.name, model.version)]
    with table.stage_rows(query, rows.build_settings(model.k), run_id=model.run_id) as staging:
        if not source.copies:
            _check_labels(staging, model)
        if group:
            group_labels.attach_labels(staging, keys)
        else:
            staging.replace_partition(model.version)
    mark_as_labeled(store, keys)


def has_outdated_labels(store: Store, model: Model, source: Source) -> bool:
    """Return True if the version has stored labels that differ from those of the current rows of `source`."""
    if not (model.spec.id_column and is_labeled(store, model)):
        return False

    def build_checksum_sql(id_sql: str, cluster: str, distance: str) -> dict[str, str]:
        # Plus 1, because near 0 the rounding errors of the worker and of ClickHouse differ in every bit.
        return {"checksum": f"sum(cityHash64(toString({id_sql}), toUInt32({cluster}), toFloat32(1 + {distance})))"}

    relation = source.build_relation(model.space, model.spec.weight)
    assignment = model.clusters.assign(relation)
    columns = model.labeller.build_columns_sql(assignment)
    current = build_checksum_sql(
        source.read(model.spec.id_column), columns["kmeans_cluster"], columns["kmeans_distance"]
    )
    current_query = relation.build_select(current, definitions=assignment.definitions)
    checksum = build_checksum_sql("id", "cluster", "distance")["checksum"]
    stored_query = locate_labels(store, model.name).build_select(
        f"{checksum} AS checksum", f"version = {model.version}"
    )
    return store.db.query_row(current_query, relation.build_settings(model.k)) != store.db.query_row(stored_query)


def have_comparable_labels(old: Model, new: Model) -> bool:
    """Return True if both versions label their rows by the same `id_column`."""
    return bool(new.spec.id_column) and new.spec.id_column == old.spec.id_column


def count_moves(store: Store, old: Model, new: Model) -> tuple[Move, ...]:
    """Count the ids by their stored clusters in two versions. There are none unless both have labels by one column."""
    if not (have_comparable_labels(old, new) and is_labeled(store, old) and is_labeled(store, new)):
        return ()
    pairs = locate_labels(store, new.name).build_moves_sql(str(old.version), str(new.version))
    query = f"SELECT from_cluster, to_cluster, count() AS rows FROM ({pairs}) GROUP BY 1, 2 ORDER BY 1, 2"
    return tuple(Move(**row) for row in store.db.query_rows(query))


def _check_labels(staging: StagingTable, model: Model) -> None:
    """Raise an error if a source that was read in place has lost rows or gained a repeated id since it was scored."""
    row_count = staging.query_totals({"rows": "count()"})["rows"]
    if row_count == model.rows:
        return
    advice = "Run it again once the source is complete, or set read to 'snapshot'."
    if row_count < (1 - _MAX_LOST_SHARE) * model.rows:
        raise UnavailableError(
            f"The source shrank during the run, from {model.rows:,} usable rows to {row_count:,}. {advice}"
        )
    for part in staging.table.parts:
        table = part.tables.qualify_name(staging.name)
        query = f"SELECT 1 FROM {table} GROUP BY id HAVING count() > 1 OR id IS NULL LIMIT 1"
        if part.tables.db.query_rows(query, {"optimize_aggregation_in_order": 1}):
            raise KMeansError(f"id_column={model.spec.id_column!r} became NULL or repeated during the run. {advice}")


def _build_tier_score_sql(model: Model) -> str:
    if model.spec.tiers is None:
        return "0"
    dimension = model.space.find_tier_dimension(model.spec.tiers)
    return f"L2Norm({POINT})" if dimension is None else f"{POINT}[{dimension + 1}]"
