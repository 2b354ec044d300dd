"""
Stores the changes of each id's published label, and builds the view of their validity intervals.

The changes are inserted before the pointer moves, under the id of their `Publication`. The view reads only the ids
that the pointer's row lists, so that row commits them, and the rows of a failed attempt are never visible.
"""

from datetime import datetime, timedelta

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.deployments import Layout
from airflow_kmeans.clickhouse.leases import Lease
from airflow_kmeans.clickhouse.results import ResultTable
from airflow_kmeans.clickhouse.settings import append_settings
from airflow_kmeans.clickhouse.staging import create_atomically, drop_abandoned_tables, generate_staging_name
from airflow_kmeans.model.model import Model
from airflow_kmeans.registry.labels import locate_labels
from airflow_kmeans.registry.publications import Publication
from airflow_kmeans.registry.schema import NAMES, PUBLISHED, TIME
from airflow_kmeans.registry.store import Store

# `cluster` is NULL where an id's label ends. The rows that the table is created with have no `publication_id`.
_COLUMNS = {
    "cluster": "Nullable(UInt32)",
    "numbering": "LowCardinality(String)",
    "valid_from": TIME,
    "sequence": "UInt32",
    "publication_id": "LowCardinality(String)",
}
_LAYOUT = Layout(order_by="sequence, id")
# The labels are sorted by id, so two versions are compared without a hash table of all ids.
_INSERT_SETTINGS = {"optimize_aggregation_in_order": 1, "final": 0}


def get_history_view_name(name: str) -> str:
    """Return the unqualified name of the label history view of the model `name`."""
    return f"kmeans_label_history_{sql.slugify(name)}"


def get_changes_table(store: Store, name: str, id_type: str = "") -> ResultTable:
    """Return the table of the label changes of `name`. It is never on the shards, since an id can change its shard."""
    return ResultTable(store.tables, f"kmeans_label_changes_{sql.slugify(name)}", {"id": id_type, **_COLUMNS}, _LAYOUT)


def choose_valid_from(data_date: datetime | None, previous: datetime | None, published_at: datetime) -> datetime:
    """Return `data_date` if it lies between the other two, else `published_at`. The result is after `previous`."""
    if data_date and data_date <= published_at and (not previous or previous < data_date):
        return data_date
    return max(published_at, previous + timedelta(microseconds=1)) if previous else published_at


def write_label_changes(
    store: Store,
    lease: Lease,
    old: Model | None,
    old_valid_from: datetime | None,
    new: Model,
    publication: Publication | None,
) -> None:
    """
    Store how the labels of `new` differ from those of the published version `old`, and renew the view.

    :param old_valid_from: If the history does not exist yet, it starts with the labels of `old` at this time.
    :param publication: The record that will commit the changes. None if `old` is `new`.
    """
    if not (new.spec.id_column or (old and old.spec.id_column)):
        return
    history = _LabelHistory(store, new.name)
    labels_name = history.labels.table.name
    tables = store.tables
    infos = tables.describe(labels_name, history.table_name, history.view_name)
    has_labels = labels_name in infos
    if not (has_labels or history.table_name in infos):  # the user has dropped the labels
        return
    local_labels = [labels_name] if has_labels and not infos[labels_name].distributed else []
    with tables.use_synchronized_replica(history.table_name, *local_labels):
        if has_labels:
            history.ensure_table(tables.query_column_types(labels_name)["id"], old, old_valid_from)
        tables.replace_known_view(
            history.view_name, append_settings(history.build_view_sql(), tables.deployment.read), "definer"
        )
        if not publication:
            return
        history.delete_failed_attempts(lease, publication.sequence)
        if old and has_labels and history.can_compare_labels(old, new):
            moves = history.labels.build_moves_sql(str(old.version), str(new.version))
            is_changed = "ifNull(from_cluster != to_cluster, 1)"
            history.insert_changes(
                f"SELECT id, to_cluster AS cluster FROM ({moves}) WHERE {is_changed}", new, publication
            )
            return
        if old:
            history.end_labels(new, publication)
        if has_labels:
            history.insert_changes(history.build_labels_sql(new), new, publication)


def end_label_history(store: Store, lease: Lease, published: Model, publication: Publication) -> None:
    """Store that all labels of `published` end with `publication`. The history of its name must exist."""
    history = _LabelHistory(store, published.name)
    with store.tables.use_synchronized_replica(history.table_name):
        history.delete_failed_attempts(lease, publication.sequence)
        history.end_labels(published, publication)


class _LabelHistory:
    """The statements on the label changes of one name."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._name = name
        self.table_name = get_changes_table(store, name).name
        self.labels = locate_labels(store, name)
        self.view_name = get_history_view_name(name)
        self._path = store.tables.qualify_name(self.table_name)

    def ensure_table(self, id_type: str, published: Model | None, valid_from: datetime | None) -> None:
        """Create the table with the labels of `published`, or widen its `id` for `id_type`."""
        tables = self._store.tables
        table = get_changes_table(self._store, self._name, id_type)
        if published and valid_from and not table.list_stored_parts():
            query = _build_changes_sql(self.build_labels_sql(published), published, valid_from, 0, "")
            writer = sql.compute_digest(table.name)
            drop_abandoned_tables(tables, writer)
            create_atomically(
                tables,
                table.name,
                table.columns,
                _LAYOUT,
                lambda path: tables.db.insert_select(path, query, _INSERT_SETTINGS),
                staging_name=generate_staging_name(writer),
            )
        table.ensure_columns()

    def delete_failed_attempts(self, lease: Lease, sequence: int) -> None:
        """Delete the rows of earlier attempts at `sequence`, which the pointer's row has not reached."""
        query = f"SELECT DISTINCT publication_id FROM {self._path} WHERE sequence = {sequence}"
        if rows := self._store.db.query_rows(query, {"final": 0}):
            lease.check()
            ids = sql.format_strings(row["publication_id"] for row in rows)
            self._store.tables.delete(self.table_name, f"sequence = {sequence} AND publication_id IN {ids}")

    def can_compare_labels(self, old: Model, new: Model) -> bool:
        """Return True if the labels of `old` are stored, and ids and clusters mean the same in `new`."""
        if (old.spec.id_column, old.numbering) != (new.spec.id_column, new.numbering):
            return False
        return bool(self._store.db.query_rows(f"{self.build_labels_sql(old)} LIMIT 1", {"final": 0}))

    def insert_changes(self, labels_query: str, model: Model, publication: Publication) -> None:
        """Insert the `id` and `cluster` of `labels_query` as changes of `publication`."""
        query = _build_changes_sql(labels_query, model, publication.valid_from, publication.sequence, publication.id)
        self._store.db.insert_select(self._path, query, _INSERT_SETTINGS)

    def end_labels(self, model: Model, publication: Publication) -> None:
        """Insert the end of every label that is still valid, as changes of `publication`."""
        open_ids = f"SELECT id, NULL AS cluster FROM ({self.build_view_sql()}) WHERE valid_to IS NULL"
        self.insert_changes(open_ids, model, publication)

    def build_labels_sql(self, model: Model) -> str:
        return self.labels.build_select("id, cluster", f"version = {model.version}")

    def build_view_sql(self) -> str:
        """Return the query in which each change ends the one before it. In one publication, an end precedes a start."""
        committed_ids = self._store.build_select(
            PUBLISHED, "JSONExtractString(arrayJoin(publications), 'id')", name=self._name
        )
        intervals = (
            "SELECT id, cluster AS cluster_id, numbering, valid_from, leadInFrame(toNullable(valid_from)) OVER "
            "(PARTITION BY id ORDER BY sequence, cluster IS NOT NULL ROWS BETWEEN CURRENT ROW AND 1 FOLLOWING) "
            f"AS valid_to FROM {self._path} WHERE publication_id = '' OR publication_id IN ({committed_ids})"
        )
        names = self._store.build_select(NAMES, "numbering, cluster_id, cluster_name AS user_name", name=self._name)
        return (
            "SELECT id, assumeNotNull(cluster_id) AS cluster, ifNull(user_name, '') AS cluster_name, valid_from, "
            f"valid_to FROM ({intervals}) AS intervals LEFT JOIN ({names}) AS names USING (numbering, cluster_id) "
            "WHERE cluster_id IS NOT NULL"
        )


def _build_changes_sql(
    labels_query: str, model: Model, valid_from: datetime, sequence: int, publication_id: str
) -> str:
    numbering, publication = map(sql.quote_string, (model.numbering, publication_id))
    constants = f"{numbering}, {sql.format_datetime(valid_from)}, {sequence}, {publication}"
    return f"SELECT id, cluster, {constants} FROM ({labels_query})"
