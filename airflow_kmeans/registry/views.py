"""The views through which readers follow the published version of a name."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.leases import Lease
from airflow_kmeans.clickhouse.settings import append_settings
from airflow_kmeans.clickhouse.tables import COMMENT, FORMAT_VERSION
from airflow_kmeans.errors import KMeansError, UnavailableError
from airflow_kmeans.model.model import Model
from airflow_kmeans.registry.label_history import get_history_view_name
from airflow_kmeans.registry.labels import StoredLabels, locate_labels
from airflow_kmeans.registry.rows_view import RowsQuery, build_rows_query
from airflow_kmeans.registry.schema import CLUSTERS, MODELS, NAMES, PUBLISHED
from airflow_kmeans.registry.store import Row, Store, Subquery
from airflow_kmeans.scans.source import query_readable_columns, use_database

log = logging.getLogger(__name__)

VIEW_TYPES = ("clusters", "labels", "moves", "rows")


class ViewCatalog(NamedTuple):
    """
    The system tables' entries that a publish needs.

    :param comments: The comment of each existing table or view that has the name of one of the model's views.
    :param source_columns: The type of each readable column, by source table.
    """

    comments: Mapping[str, str]
    source_columns: Mapping[str, dict[str, str]]

    def has_views(self, name: str) -> bool:
        """Return True if one of the views of the model `name` exists."""
        return bool(self.comments) and any(view in self.comments for view in list_view_names(name))


def get_view_name(view_type: str, name: str) -> str:
    """Return the name of a view of the model `name`. `view_type` is "clusters", "labels", "moves" or "rows"."""
    return f"kmeans_current_{view_type}_{sql.slugify(name)}"


def list_view_names(name: str) -> list[str]:
    """Return the names of all views that the model `name` can have, its label history included."""
    return [*(get_view_name(view_type, name) for view_type in VIEW_TYPES), get_history_view_name(name)]


def build_catalog_subqueries(store: Store, models: Sequence[Model]) -> dict[str, Subquery]:
    """Return the subqueries from whose results `parse_catalog` builds the catalog for publishing `models`."""
    model = models[0]
    is_requested = f"name IN {sql.format_strings(list_view_names(model.name))}"
    if len(models) > 1:  # their names would be longer than the result
        is_requested = "match(name, '^kmeans_(current|label_history)_')"
    views = f"FROM system.tables WHERE database = {sql.quote_string(store.database)} AND {is_requested}"
    subqueries = {"views": Subquery({"name": "name", "comment": "comment"}, lambda arrays: f"SELECT {arrays} {views}")}
    database, table = sql.split_table(model.source) if isinstance(model.source, str) else (None, "")
    if database:
        columns = (
            f"FROM system.columns WHERE database = {sql.quote_string(database)} "
            f"AND table = {sql.quote_string(table)} AND default_kind != 'EPHEMERAL'"
        )
        selected = {column: column for column in ("name", "type", "position")}
        subqueries["source_columns"] = Subquery(selected, lambda arrays: f"SELECT {arrays} {columns}")
    return subqueries


def parse_catalog(model: Model, results: Mapping[str, list[Row]]) -> ViewCatalog:
    """Return the catalog in `results`, which include those of `build_catalog_subqueries` from `model` on."""
    source_columns = {}
    if "source_columns" in results:
        rows = sorted(results["source_columns"], key=lambda row: row["position"])
        source_columns[str(model.source)] = {row["name"]: row["type"] for row in rows}
    return ViewCatalog({row["name"]: row["comment"] for row in results["views"]}, source_columns)


@contextmanager
def switch_views(store: Store, lease: Lease, old: Model | None, new: Model, catalog: ViewCatalog) -> Iterator[None]:
    """
    Make the views valid for `old` and `new`, let the caller move the pointer, and then reduce them to `new`.

    So all views change at once, and an error or a crash at any point leaves each showing one whole version.

    :param catalog: Read under `lease`.
    """
    views = _Views(store, new.name, catalog)
    formats = views.load_formats(views.clusters, views.labels, views.moves)
    if formats.get(views.clusters) != FORMAT_VERSION:
        views.replace_view(views.clusters, views.build_clusters_sql())
    was_ranked = bool(old and old.spec.tiers)
    if new.spec.id_column:
        views.replace_view(views.labels, views.build_labels_sql(ranked=was_ranked or bool(new.spec.tiers)))
        views.replace_view(views.moves, views.build_moves_sql(new.spec.id_column))
    if old and old.version != new.version:
        views.show_both_in_rows_view(old, new)

    yield

    lease.check()
    if not new.spec.id_column:
        store.tables.drop_known(*{views.labels, views.moves} & set(formats))
    elif was_ranked and not new.spec.tiers:
        views.replace_view(views.labels, views.build_labels_sql(ranked=False))
    views.show_only_in_rows_view(new)


class _Views:
    """The names and the SQL of one model's views."""

    def __init__(self, store: Store, name: str, catalog: ViewCatalog) -> None:
        self.store = store
        self.tables = store.tables
        self.name = name
        self.clusters, self.labels, self.moves, self.rows = (get_view_name(view_type, name) for view_type in VIEW_TYPES)
        self._catalog = catalog
        self.version = f"({store.build_select(PUBLISHED, 'version', name=name)})"
        # With an id that no cluster has, because `transform` takes no empty arrays.
        pairs = "groupArray((cluster, cluster_name))"
        ids, names = f"arrayPushBack({pairs}.1, 4294967295)", f"arrayPushBack({pairs}.2, '')"
        self.names = f"assumeNotNull((SELECT ({ids}, {names}) FROM {self.tables.qualify_name(self.clusters)}))"

    @cached_property
    def stored_labels(self) -> StoredLabels:
        return locate_labels(self.store, self.name)

    def load_formats(self, *views: str) -> dict[str, int | None]:
        """Return the format of those `views` that exist. A user's table with such a name raises `KMeansError`."""
        existing = [view for view in views if view in self._catalog.comments]
        if all(f"COMMENT {sql.quote_string(self._catalog.comments[view])}" == COMMENT for view in existing):
            return dict.fromkeys(existing, FORMAT_VERSION)
        return {view: info.format for view, info in self.tables.describe(*existing).items()}

    def replace_view(self, view: str, query: str) -> None:
        """Make a view that reads with its definer's rights, so that its readers need no grant on the stored tables."""
        self.tables.replace_known_view(view, append_settings(query, self.tables.deployment.read), "definer")

    def build_clusters_sql(self) -> str:
        clusters = self.store.build_select(CLUSTERS, "*", where=f"version = {self.version}", name=self.name)
        names = self.store.build_select(NAMES, "numbering, cluster_id, cluster_name AS user_name", name=self.name)
        return (
            "SELECT cluster_id AS cluster, ifNull(user_name, '') AS cluster_name, size, centroid, version, "
            f"topic_words, typical_texts FROM ({clusters}) AS clusters "
            f"LEFT JOIN ({names}) AS names USING (numbering, cluster_id)"
        )

    def build_labels_sql(self, ranked: bool) -> str:
        rank = ", row_number() OVER (PARTITION BY cluster ORDER BY tier_score DESC, id) AS rank" if ranked else ""
        columns = f"id, cluster, distance, version{rank}, transform(cluster, names.1, names.2, '') AS cluster_name"
        return f"WITH {self.names} AS names {self.stored_labels.build_select(columns, f'version = {self.version}')}"

    def build_moves_sql(self, id_column: str) -> str:
        """Return the query for the moves view. An earlier version with another id column has no id in common."""
        earlier = f"version = ({self.store.build_select(PUBLISHED, 'history[-2]', name=self.name)})"
        same_ids = f"JSONExtractString(details, 'spec', 'id_column') = {sql.quote_string(id_column)}"
        before = self.store.build_select(
            MODELS, "max(version)", where=sql.join_conditions(earlier, same_ids), name=self.name
        )
        return self.stored_labels.build_moves_sql(f"({before})", self.version)

    def show_both_in_rows_view(self, old: Model, new: Model) -> None:
        """Make the rows view follow the pointer. Where one view cannot hold both versions, the old one stays."""
        if old.fitted_on_a_file or new.fitted_on_a_file:
            return
        if old.lookup_database != new.lookup_database:  # one view resolves unqualified tables in one database
            return
        with (
            _log_permanent_error(logging.DEBUG, "The rows view changes after the others."),
            use_database(self.store.db, new.lookup_database),
        ):
            if not self.load_formats(self.rows):
                return
            before = self._build_rows_query(old)
            after = self._build_rows_query(new)
            if [*before.columns.items()] == [*after.columns.items()]:
                both = f"SELECT * FROM ({before.sql}) WHERE {self.version} != {new.version}\nUNION ALL\n"
                both += f"SELECT * FROM ({after.sql}) WHERE {self.version} = {new.version}"
                self.tables.replace_known_view(self.rows, both, columns=after.columns)

    def show_only_in_rows_view(self, model: Model) -> None:
        """Make the rows view show `model`. After a permanent error, drop the view, which would show another version."""
        if not model.fitted_on_a_file:
            with (
                _log_permanent_error(logging.WARNING, f"There is no view {self.rows} of version {model.version}."),
                use_database(self.store.db, model.lookup_database),
            ):
                self.load_formats(self.rows)  # raises for a user's table
                query = self._build_rows_query(model)
                self.tables.replace_known_view(self.rows, query.sql, columns=query.columns)
                return
        self.tables.drop_known(*{self.rows} & set(self.tables.list_by_prefix(self.rows)))

    def _build_rows_query(self, model: Model) -> RowsQuery:
        columns = self._catalog.source_columns.get(model.source) if isinstance(model.source, str) else None
        return build_rows_query(
            self.tables, model, columns or query_readable_columns(self.store.db, model.source), self.names
        )


@contextmanager
def _log_permanent_error(level: int, consequence: str) -> Iterator[None]:
    """Log a permanent error, so that it blocks no publish. A transient one is raised, for a retry."""
    try:
        yield
    except UnavailableError:
        raise
    except KMeansError as error:
        log.log(level, "%s %s", consequence, error)
