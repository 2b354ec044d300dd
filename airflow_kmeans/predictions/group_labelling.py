"""
Labels each row with its group's model.

One scan copies the rows into a table that is sorted by group. Each later statement reads only the groups of one batch
of models, whose SQL differs only in its numbers.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.column_types import get_storable_type
from airflow_kmeans.clickhouse.deployments import Layout
from airflow_kmeans.clickhouse.location import Location
from airflow_kmeans.clickhouse.results import ResultTable
from airflow_kmeans.clickhouse.settings import Settings
from airflow_kmeans.clickhouse.staging import (
    discard_staging_table,
    drop_abandoned_tables,
    fill_staging_table,
    generate_staging_name,
)
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings import can_read
from airflow_kmeans.features.inputs import build_input_sql
from airflow_kmeans.features.relation import build_scan_settings
from airflow_kmeans.model.model import Model
from airflow_kmeans.predictions.labeled_rows import LabeledRows
from airflow_kmeans.predictions.literals import SplitQuery, merge_queries, split_literals
from airflow_kmeans.registry.families import GroupStatus
from airflow_kmeans.scans.groups import build_group_key_sql
from airflow_kmeans.scans.source import Source
from airflow_kmeans.spec import Feature

STATE_COLUMN = "kmeans_group_state"
#: The state of a group that no run of the family has seen.
UNKNOWN_STATE = "unknown"

# The group's position in `FamilyModels.statuses`, from 1. It is 0 for an unknown group.
_GROUP = "_km_group"
_SORTED_BY_GROUP = Layout(order_by=_GROUP, settings={"index_granularity": 1024})
_CHARACTERS_PER_NUMBER = 20
_MAX_BATCH_CHARACTERS = 2**20
_MAX_PENDING_CHARACTERS = 2**24
# In a batch, a model's numbers are copied for each row. Beyond this many copies, planning its own query costs less.
_MAX_COPIED_NUMBERS = 20_000_000


@dataclass(frozen=True)
class FamilyModels:
    """
    The models that label the rows of a family.

    :param representative: One of the models, with the family's name and source.
    :param by: The columns that identify a group.
    :param statuses: Every group of the family, with or without a model.
    :param load_models: Yields the models with the given names. It omits a name that has none.
    """

    representative: Model
    by: Sequence[str]
    statuses: Sequence[GroupStatus]
    load_models: Callable[[Collection[str]], Iterable[Model]]

    @property
    def types(self) -> dict[str, str]:
        """The ClickHouse type of each result column."""
        return self.representative.labeller.types | {STATE_COLUMN: "LowCardinality(String)"}


@contextmanager
def label_groups(
    tables: Tables, family: FamilyModels, rows: Source, copied_columns: Sequence[str], *, on_shards: bool = False
) -> Iterator[LabeledRows]:
    """
    Yield `copied_columns` and the predictions for `rows`. A row whose group has no model gets NULLs and version 0.

    :param tables: The database of the temporary tables.
    :param rows: Its inputs include `family.by` and `copied_columns`.
    :param on_shards: Each shard labels its own rows, and has its own result table.
    :raises KMeansError: If a model cannot read the type of a feature.
    """
    with ExitStack() as stack:
        yield _GroupLabeller(tables, family, rows, copied_columns, on_shards, stack).label_rows()


class _GroupQuery(NamedTuple):
    """The query of one model, and the SQL of the values that it reads as columns."""

    group: int
    query: SplitQuery
    values: Mapping[str, str]


@dataclass
class _Batch:
    """Queries with equal fragments on the sorted table `inputs`."""

    inputs: ResultTable
    queries: list[_GroupQuery] = field(default_factory=list)
    character_count: int = 0


class _GroupLabeller:
    """The state of one call of `label_groups`. `stack` drops its tables."""

    def __init__(
        self,
        tables: Tables,
        family: FamilyModels,
        rows: Source,
        copied_columns: Sequence[str],
        on_shards: bool,
        stack: ExitStack,
    ) -> None:
        self._tables = tables
        self._family = family
        self._rows = rows
        self._cluster = rows.location.cluster if on_shards else None
        self._stack = stack
        self._copies = {build_input_sql(column): f"_km_copy_{index}" for index, column in enumerate(copied_columns)}
        self._result_types = family.types
        self._sorted_tables: dict[tuple[str, ...], ResultTable] = {}
        self._batches: dict[object, _Batch] = {}
        self._pending_characters = 0
        copy_types = {copy: get_storable_type(rows.types[column]) for column, copy in self._copies.items()}
        self._results = self._create_table("results", copy_types | self._result_types, Layout())

    def label_rows(self) -> LabeledRows:
        """Fill the result table."""
        statuses = self._family.statuses
        inputs = self._ensure_sorted_table(self._family.representative)
        row_counts = self._count_rows(inputs)
        groups = {statuses[group - 1].name: group for group in sorted(row_counts) if group}
        has_names = False
        for model in self._family.load_models(groups):
            has_names |= bool(model.names)
            self._add_model(model, groups[model.name], row_counts.pop(groups[model.name]))
        self._flush_batches(list(self._batches))

        groups_by_state = defaultdict(list)
        for group in row_counts:
            groups_by_state[statuses[group - 1].state if group else UNKNOWN_STATE].append(group)
        for state, state_groups in groups_by_state.items():
            select = self._build_select({"kmeans_version": "0", STATE_COLUMN: sql.quote_string(state)})
            self._insert_results(f"{select}\nFROM {inputs.path} WHERE {_build_group_condition(state_groups)}")
        source = self._rows.replace(location=Location(table=self._results.path), condition="1", copies=self._copies)
        counts = {state: sum(row_counts[group] for group in groups) for state, groups in groups_by_state.items()}
        results = {column: column for column in self._result_types}
        return LabeledRows(source, results, {}, has_names, counts)

    def _add_model(self, model: Model, group: int, row_count: int) -> None:
        """Add the query of `model` to its batch, and run the batches that are full."""
        inputs = self._ensure_sorted_table(model)
        query = split_literals(self._build_model_select(model))
        values = {
            "_km_version": str(model.version),
            "_km_state": sql.quote_string(self._family.statuses[group - 1].state),
            "_km_named_ids": sql.format_array([*model.names] or [0]),
            "_km_names": sql.format_strings([*model.names.values()] or [""]),
        }
        character_count = sum(map(len, query.literals))
        is_large = row_count * character_count > _MAX_COPIED_NUMBERS * _CHARACTERS_PER_NUMBER
        # The numbers in a custom distance are the user's, and stay constants.
        key = (inputs.name, query.fragments, repr(model.spec.distance), is_large and group)
        batch = self._batches.setdefault(key, _Batch(inputs))
        if batch.queries:
            query = query._replace(fragments=batch.queries[0].query.fragments)  # one copy in memory
        else:
            character_count += sum(map(len, query.fragments))
        batch.queries.append(_GroupQuery(group, query, values))
        batch.character_count += character_count
        self._pending_characters += character_count
        if batch.character_count > _MAX_BATCH_CHARACTERS:
            self._flush_batches([key])
        if self._pending_characters > _MAX_PENDING_CHARACTERS:
            self._flush_batches(list(self._batches))

    def _build_model_select(self, model: Model) -> str:
        """Return the query of `model` on its sorted table, without FROM."""
        encodings = tuple(
            encoding.replace(feature=_redirect_feature(encoding.feature, _get_input_column(index)))
            for index, encoding in enumerate(model.space.encodings)
        )
        labeller = replace(model.labeller, space=model.space.replace(encodings=encodings))
        definitions, results = labeller.build_prediction_sql(standalone=True)
        name = f"_km_names[indexOf(_km_named_ids, {results['kmeans_cluster']})]"
        results |= {
            "kmeans_cluster_name": f"if(_km_valid, {name}, NULL)",
            "kmeans_version": "_km_version",
            STATE_COLUMN: "_km_state",
        }
        return self._build_select(results, definitions)

    def _build_select(self, results: Mapping[str, str], definitions: Mapping[str, str] = {}) -> str:
        """Return a query without FROM for the result table's columns. Those that are not in `results` are NULL."""
        columns = {copy: copy for copy in self._copies.values()}
        columns |= {column: results.get(column, "NULL") for column in self._result_types}
        return sql.build_select(columns, "", definitions=definitions)

    def _flush_batches(self, keys: Iterable[object]) -> None:
        for batch in map(self._batches.pop, keys):
            self._pending_characters -= batch.character_count
            select, columns = merge_queries([entry.query for entry in batch.queries])
            columns |= {column: [entry.values[column] for entry in batch.queries] for column in batch.queries[0].values}
            groups = [entry.group for entry in batch.queries]
            index = f"transform({_GROUP}, {sql.format_array(groups)}, range(1, {len(groups) + 1}), 0) AS _km_entry"
            lookups = [f"{sql.format_array(values)}[_km_entry] AS {column}" for column, values in columns.items()]
            # In a subquery each array is analysed once. An alias would be analysed again at each use.
            rows = (
                f"SELECT *, {', '.join([index, *lookups])} "
                f"FROM {batch.inputs.path} WHERE {_build_group_condition(groups)}"
            )
            numbers_per_row = 1 + batch.character_count // len(groups) // _CHARACTERS_PER_NUMBER
            self._insert_results(f"{select}\nFROM ({rows})", build_scan_settings(0, numbers_per_row))

    def _insert_results(self, query: str, settings: Settings = {}) -> None:
        self._results.run_on_parts(lambda part: part.tables.db.insert_select(part.path, query, settings))

    def _count_rows(self, inputs: ResultTable) -> Counter[int]:
        row_counts: Counter[int] = Counter()
        query = sql.build_select({"group": _GROUP, "rows": "count()"}, inputs.path, group_by=["group"])
        for part in inputs.parts:
            row_counts.update({row["group"]: row["rows"] for row in part.tables.db.query_rows(query)})
        return row_counts

    def _ensure_sorted_table(self, model: Model) -> ResultTable:
        """Return the sorted copy with the features of `model`. A group that kept an old version may have others."""
        expressions = tuple(build_input_sql(encoding.feature) for encoding in model.space.encodings)
        if expressions not in self._sorted_tables:
            self._sorted_tables[expressions] = self._copy_rows(expressions)
        table = self._sorted_tables[expressions]
        for index, encoding in enumerate(model.space.encodings):
            column_type = table.columns[_get_input_column(index)]
            if not can_read(encoding, column_type):
                raise KMeansError(
                    f"The feature {encoding.label!r} has the type {column_type} in {self._rows.name}, unlike the "
                    f"column that {model.name!r} was fitted on. Convert it in a view."
                )
        return table

    def _copy_rows(self, expressions: Sequence[str]) -> ResultTable:
        rows = self._rows
        columns = {copy: column for column, copy in self._copies.items()}
        columns |= {_get_input_column(index): expression for index, expression in enumerate(expressions)}
        described = self._tables.db.query_rows(f"DESCRIBE ({rows.build_select(columns)})")
        types = {column: get_storable_type(row["type"]) for column, row in zip(columns, described, strict=True)}
        keys = [status.scan_key for status in self._family.statuses]
        key = build_group_key_sql(rows, self._family.by)
        columns[_GROUP] = f"transform({key}, {sql.format_strings(keys)}, range(1, {len(keys) + 1}), 0)"
        table = (self._cluster and rows.location.local) or rows.location.table
        query = sql.build_select(columns, table, where=rows.condition)
        settings = build_scan_settings(0, len(self._family.representative.space.dimensions))
        purpose = f"inputs{len(self._sorted_tables)}"
        return self._create_table(purpose, types | {_GROUP: "UInt32"}, _SORTED_BY_GROUP, query, settings)

    def _create_table(
        self, purpose: str, columns: Mapping[str, str], layout: Layout, query: str = "", settings: Settings = {}
    ) -> ResultTable:
        """Create a temporary table with the rows of `query`. If the process dies, a later prediction drops it."""
        writer = sql.compute_digest(purpose, self._family.representative.name, self._tables.db.owner)
        name = generate_staging_name(writer)
        table = ResultTable(self._tables, name, columns, layout, name, self._cluster)

        def fill_part(part: ResultTable) -> None:
            def insert_rows(path: str) -> None:
                if query:
                    part.tables.db.insert_select(path, query, settings)

            drop_abandoned_tables(part.tables, writer)
            create_table = partial(part.tables.create, columns=columns, layout=layout)
            fill_staging_table(part.tables, name, create_table, insert_rows)

        for part in table.parts:
            self._stack.callback(discard_staging_table, part.tables, name)
        table.run_on_parts(fill_part)
        return table


def _redirect_feature(feature: Feature, column: str) -> Feature:
    """Return a feature with the transformations of `feature`, whose source value is in `column`."""
    return Feature.model_construct(column=column, log=feature.log, cycle=feature.cycle)


def _get_input_column(index: int) -> str:
    return f"_km_input_{index}"


def _build_group_condition(groups: Sequence[int]) -> str:
    return f"{_GROUP} IN {sql.format_array(groups)}"
