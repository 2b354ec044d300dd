"""Records which call wrote each row of a prediction table, and selects the rows that a later call replaces."""

from dataclasses import dataclass

from pydantic import ValidationError

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.results import StagingTable
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.record import Record
from airflow_kmeans.scans.source import Source

SCOPE_COLUMNS = {"kmeans_model": "LowCardinality(String)", "kmeans_scope": "LowCardinality(String)"}

# Rows of formats 1 and 2 have NULL in both columns.
_MODEL, _SCOPE = (f"ifNull({column}, '')" for column in SCOPE_COLUMNS)
_MAX_COMPARED_IDS = 1_000_000
_OVERWRITE_ADVICE = "Write into another table, or pass overwrite=True (--overwrite) to replace all rows of this model."


class Scope(Record):
    """
    The source rows that one call labels, apart from its window. It is stored as JSON in `kmeans_scope`.

    :param source: The quoted table name, or a digest of the query, whose text may hold credentials.
    :param default_source: True if the call had no `source` argument.
    :param condition: The effective filter as SQL: the call's `where`, and with `default_source` the spec's filter too.
    """

    model_database: str
    source: str
    default_source: bool
    condition: str

    def has_same_source_argument(self, other: "Scope") -> bool:
        """Return True if both calls had the same model and named the same source, or both used the spec's."""
        is_same_source = self.source == other.source or (self.default_source and other.default_source)
        return is_same_source and self.model_database == other.model_database


@dataclass(frozen=True)
class Replacement:
    """
    One call's request to replace rows.

    :param window_condition: SQL for the call's window, valid in the source and in the prediction table.
    :param id_column: The spec's `id_column`, if the call copies it.
    :param overwrite: Replace the model's rows of every scope, even with no rows.
    """

    model_name: str
    scope: Scope
    source: Source
    window_condition: str
    id_column: str | None
    overwrite: bool

    @property
    def _owned_condition(self) -> str:
        """SQL for the stored rows in the window that belong to this model or record none."""
        return sql.join_conditions(self.window_condition, f"{_MODEL} IN ({sql.quote_string(self.model_name)}, '')")

    def build_condition(self, staging: StagingTable, row_count: int) -> str:
        """
        Return SQL for the stored rows that the `row_count` rows of `staging` replace. Call it under the table's lease.

        :raises KMeansError: If rows would be stored twice, or replaced by none.
        """
        owned = self._owned_condition
        if self.overwrite:
            return owned
        stored_keys = {
            row["scope"]
            for part in staging.table.parts
            for row in part.tables.db.query_rows(
                sql.build_select({"scope": _SCOPE}, part.path, where=owned, distinct=True)
            )
        }
        replaced = self._select_scopes(staging, sorted(stored_keys - {""}))
        if "" in stored_keys:  # formats 1 and 2 record no scope, so only the ids can show that it was another filter
            replaced += [""] if self.scope.condition == "1" else self._find_shared_ids(staging, [""])
        if replaced and not row_count:
            raise KMeansError(
                f"{self.source.name} has no rows to label, and {staging.table.path} holds earlier predictions for this "
                "filter and window. They were kept. To delete them, pass overwrite=True (--overwrite)."
            )
        return sql.join_conditions(owned, f"has({sql.format_strings(replaced)}, {_SCOPE})") if replaced else "0"

    def _select_scopes(self, staging: StagingTable, stored_keys: list[str]) -> list[str]:
        """
        Return the stored scopes to replace: those of this call's source and filter, or of any filter if it has none.

        No other scope is ever replaced, because it may hold rows that this call does not write again.

        :raises KMeansError: If a scope that stays may hold some of this call's source rows.
        """
        path = staging.table.path
        replaced = []
        other_filters = {}
        other_spec_sources = []
        for key in stored_keys:
            try:
                scope = Scope.model_validate_json(key)
            except ValidationError:
                raise KMeansError(f"{path} has the invalid kmeans_scope {key!r:.200}. {_OVERWRITE_ADVICE}") from None
            if not scope.has_same_source_argument(self.scope):
                raise KMeansError(
                    f"{path} holds predictions of {scope.model_database}.{self.model_name} for another "
                    f"source, {scope.source}. {_OVERWRITE_ADVICE}"
                )
            if scope.source != self.scope.source:
                other_spec_sources.append(key)
            elif self.scope.condition in ("1", scope.condition):
                replaced.append(key)
            else:
                other_filters[key] = scope
        # A daily query's earlier rows must stay and a snapshot query's must go, and their texts do not show which.
        if self._find_shared_ids(staging, other_spec_sources):
            raise KMeansError(
                f"{path} holds predictions of {self.model_name!r} from before the spec's source changed, as when its "
                "query is rendered for another date, and no id_column shows that they are other rows. They were kept. "
                "To keep every date, pass a window whose periods do not overlap, with a new table as into. "
                "To replace them, pass overwrite=True (--overwrite)."
            )
        if overlaps := self._find_overlaps(staging, other_filters):
            condition = other_filters[overlaps[0]].condition
            subject = "all rows" if condition == "1" else f"the filter {condition:.200}"
            raise KMeansError(
                f"{path} holds predictions of {self.model_name!r} for {subject}. This call's filter "
                f"selects some of the same rows, which would be stored twice. {_OVERWRITE_ADVICE}"
            )
        return replaced

    def _find_overlaps(self, staging: StagingTable, scopes: dict[str, Scope]) -> list[str]:
        """Return the keys of the scopes whose filter matches a source row of this call, from one scan."""
        if not scopes:
            return []
        counts = sql.format_array(f"countIf({scope.condition})" for scope in scopes.values())
        row = staging.table.tables.db.query_row(self.source.build_select({"counts": counts}))
        return [key for key, count in zip(scopes, row["counts"], strict=True) if count]

    def _find_shared_ids(self, staging: StagingTable, keys: list[str]) -> list[str]:
        """Return the scopes in `keys` that share an id with a sample of `staging`, or that have no ids to compare."""
        if not keys or not self.id_column:
            return keys
        id_sql = f"toString({sql.quote_identifier(self.id_column)})"
        shared_keys = set()
        for part in staging.table.parts:
            staged_ids = sql.build_select(
                {"id": id_sql},
                part.tables.qualify_name(staging.name),
                order_by=[f"cityHash64({id_sql})"],
                limit=_MAX_COMPARED_IDS,
            )
            query = sql.build_select(
                {"scope": _SCOPE},
                part.path,
                where=sql.join_conditions(self._owned_condition, f"has({sql.format_strings(keys)}, {_SCOPE})"),
                group_by=["scope"],
                having=f"countIf({id_sql} IN ({staged_ids})) > 0 OR count({id_sql}) = 0",
            )
            shared_keys |= {row["scope"] for row in part.tables.db.query_rows(query)}
        return sorted(shared_keys)
