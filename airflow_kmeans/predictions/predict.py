"""Labels any table with a stored model. A call replaces only the rows of its own model, filter and window."""

import logging
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import NamedTuple

from clickhouse_connect.driver.client import Client

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.column_types import get_storable_type
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.deployments import Layout
from airflow_kmeans.clickhouse.results import ResultTable
from airflow_kmeans.clickhouse.shards import check_shard_connections
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings import can_read
from airflow_kmeans.features.inputs import wrap_user_sql
from airflow_kmeans.features.relation import build_scan_settings
from airflow_kmeans.model.model import Model
from airflow_kmeans.period import Period, resolve_period
from airflow_kmeans.predictions.group_labelling import FamilyModels
from airflow_kmeans.predictions.labeled_rows import LabeledRows
from airflow_kmeans.predictions.replacement import build_weekly_layout, replace_rows
from airflow_kmeans.predictions.scopes import SCOPE_COLUMNS, Replacement, Scope
from airflow_kmeans.predictions.targets import (
    Target,
    get_representative,
    get_result_types,
    load_target,
    open_labeled_rows,
)
from airflow_kmeans.predictions.templates import Renderer, find_identifiers, resolve_selection
from airflow_kmeans.record import Record
from airflow_kmeans.registry.outputs import SOURCE_SEPARATOR, get_local_predictions_name, get_predictions_table_name
from airflow_kmeans.registry.store import Store
from airflow_kmeans.scans.source import Source, open_source, query_readable_columns, use_database
from airflow_kmeans.spec import Query, Window

log = logging.getLogger(__name__)

COUNTS = {"rows": "count()", "skipped_rows": "countIf(kmeans_cluster IS NULL)", "outliers": "countIf(kmeans_outlier)"}


class Predictions(Record):
    """
    The row counts of one call.

    :param table: The table or file with the result.
    :param name: The name of the model or the family.
    :param version: The model's version, or None for a family, whose rows have their own in `kmeans_version`.
    :param rows: The number of rows that were written.
    :param skipped_rows: Those of them without a cluster.
    :param outliers: Those of them that are outliers.
    :param rows_without_model: For a family, the skipped rows whose group has no published model, by the group's state.
    """

    table: str
    name: str
    version: int | None
    rows: int
    skipped_rows: int
    outliers: int
    rows_without_model: dict[str, int] = {}


class InputRows(NamedTuple):
    """The rows to label, the columns to copy, and the filter as SQL without the window."""

    source: Source
    copied_columns: list[str]
    condition: str


def predict(
    client: Client,
    model: Model | str,
    source: str | Query | None = None,
    *,
    into: str | None = None,
    columns: Sequence[str] | None = None,
    where: str | None = None,
    window: Window | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    overwrite: bool = False,
    database: str | None = None,
    shards: Sequence[Client] = (),
) -> Predictions:
    """
    Write each row's cluster, distance, anomaly score and outlier flag to a table.

    :param client: A clickhouse-connect client.
    :param model: A `Model`, or a name, whose published version is loaded from `database`. With the name of a
        family of groups, each row is labelled by its group's published version.
    :param source: A table, view or query with the model's features. By default the model's, under the spec's `where`.
    :param into: The table for the result, as `table` or `database.table`. It is created if it is missing.
    :param columns: The source's columns to copy. By default the spec's `id_column`, or else its other columns.
        A family's `by` columns are always copied.
    :param where: A SQL condition on the source's rows.
    :param window: Label only one period. Other periods stay as they are.
    :param since: The start of the period, if `window` has no lookback.
    :param until: The exclusive end of the period. By default now.
    :param overwrite: Replace all of this model's rows in the window, whatever their source and filter, even with none.
    :param database: For a name, the spec's `database`. By default the connection's.
    :param shards: For a Distributed source, a client for each shard. With them, the result stays there.
    :return: The table's name, the model's version and the row counts.
    :raises KMeansError: If the source lacks a feature, `into` is no prediction table, or stored rows would be lost
        or duplicated. The stored rows are then unchanged.
    """
    db = Connection(client, shards=shards)
    period = resolve_period(window, since, until)
    if not isinstance(model, Model | str):
        raise KMeansError(f"model must be a Model or a model's name, not {type(model).__name__}.")
    target = load_target(Store(db, database), model) if isinstance(model, str) else model
    return write_predictions(
        db, target, source, into=into, columns=columns, where=where, period=period, overwrite=overwrite
    )


def write_predictions(
    db: Connection,
    target: Target,
    source: str | Query | None = None,
    *,
    into: str | None = None,
    columns: Sequence[str] | None = None,
    where: str | None = None,
    period: Period | None = None,
    overwrite: bool = False,
    render: Renderer | None = None,
) -> Predictions:
    """Run `predict` on the connection `db` for `period`. `render` updates the run dates in the spec's templates."""
    model = get_representative(target)
    db = db.with_limits(model.spec.execution).with_tags(model=model.name)
    database, name = sql.split_table(into) if into else (None, _get_default_table_name(model, source))
    tables = Tables(db, database or model.database)
    with use_database(db, model.lookup_database if source is None else None):
        rows, copied_columns, condition = open_rows(
            db, target, source, columns, where, period, only_named=True, render=render
        )
        scope = Scope(
            model_database=model.database,
            source=f"query {sql.compute_digest(rows.location.table)}" if rows.is_query else rows.location.table,
            default_source=source is None,
            condition=condition,
        )
        replacement = Replacement(
            model_name=model.name,
            scope=scope,
            source=rows,
            window_condition=period.build_condition(rows.get_type(period.column)) if period else "1",
            id_column=model.spec.id_column if model.spec.id_column in copied_columns else None,
            overwrite=overwrite,
        )
        copied_types = {column: get_storable_type(rows.get_type(column)) for column in copied_columns}
        types = copied_types | get_result_types(target) | SCOPE_COLUMNS
        table = _ensure_prediction_table(tables, name, types, rows, period)
        constants = [model.name, scope.model_dump_json()]
        settings = build_scan_settings(rows.size, len(model.dimensions) + 2 * model.k)
        with (
            open_labeled_rows(tables, target, rows, copied_columns, on_shards=table.on_shards) as labeled,
            table.stage_rows(labeled.build_query(copied_columns, constants, table.on_shards), settings) as staging,
        ):
            counts = staging.query_totals(COUNTS)
            replace_rows(staging, partial(replacement.build_condition, staging, counts["rows"]))
    predictions = summarize_predictions(f"{tables.database}.{name}", target, labeled, counts)
    log.info("Wrote %s rows to %s", f"{predictions.rows:,}", predictions.table)
    for state, row_count in predictions.rows_without_model.items():
        log.warning("%s rows have no cluster: their group has no model (state %r).", f"{row_count:,}", state)
    if invalid_count := predictions.skipped_rows - sum(predictions.rows_without_model.values()):
        log.warning("%s rows have no cluster: a value is missing or does not fit.", f"{invalid_count:,}")
    return predictions


def summarize_predictions(table: str, target: Target, labeled: LabeledRows, counts: Mapping[str, int]) -> Predictions:
    """Return the result of a call that wrote the `labeled` rows, with the totals `counts`, to `table`."""
    name = get_representative(target).name
    version = target.version if isinstance(target, Model) else None
    return Predictions(table=table, name=name, version=version, rows_without_model=labeled.rows_without_model, **counts)


def open_rows(
    db: Connection,
    target: Target,
    name: str | Query | None,
    copied_columns: Sequence[str] | None,
    where: str | None,
    period: Period | None,
    called: str | None = None,
    only_named: bool = False,
    render: Renderer | None = None,
) -> InputRows:
    """
    Check the rows to label, and return them with the columns to copy.

    :param name: The table or query, or None for the model's own under the spec's filter.
    :param called: The file name that errors show, if the table holds a file's rows.
    :param only_named: Without `copied_columns` and without an id, copy the columns that the spec names instead of all.
    :param render: Updates the run dates in the spec's query and filter, which apply if `name` is None.
    :raises KMeansError: If a column is missing, reserved or of an incompatible type.
    """
    model = get_representative(target)
    result_columns = get_result_types(target) | SCOPE_COLUMNS
    condition = wrap_user_sql(where) if where else "1"
    stale_templates: list[str] = []
    if name is None:
        if model.fitted_on_a_file:
            raise KMeansError(f"{model.name!r} was fitted on a file, whose rows were not kept. Name a source to label.")
        overridden_columns = find_identifiers(where or "") | ({period.column} if period else set())
        source_columns = query_readable_columns(db, model.source) if model.spec.template else {}
        selection = resolve_selection(model.spec, source_columns, overridden_columns, render)
        name = selection.source if isinstance(selection.source, Query) else model.source
        condition = sql.join_conditions(selection.where and wrap_user_sql(selection.where), condition)
        stale_templates = selection.stale_templates
    if copied_columns is None:
        readable_columns = query_readable_columns(db, name)
        spec_columns = [
            *(column for feature in model.spec.features for column in feature.columns),
            model.spec.weight,
            *model.spec.profile.columns,
        ]
        default_columns = [
            column
            for column in readable_columns
            if column not in result_columns and (column in spec_columns or not only_named)
        ]
        copied_columns = [column for column in readable_columns if column == model.spec.id_column] or default_columns
    copied_columns = [copied_columns] if isinstance(copied_columns, str) else list(copied_columns)
    if isinstance(target, FamilyModels):
        copied_columns += target.by
    if period:
        copied_columns.append(period.column)
    copied_columns = list(dict.fromkeys(copied_columns))
    if reserved_columns := [column for column in copied_columns if column in result_columns]:
        raise KMeansError(f"The result has its own column {reserved_columns[0]!r}. Remove it from columns.")
    source = open_source(
        db, name, [*model.spec.features, *copied_columns], where=None if condition == "1" else condition, period=period
    )
    if stale_templates and not db.query_rows(source.build_select({"exists": "1"}, limit=1)):
        raise KMeansError(
            f"No row matches: the query or filter of {model.name!r} has the template {stale_templates[0]!r:.200}, "
            "which keeps the value of the fit outside a scheduled DAG run. Pass source and where to select the rows."
        )
    for encoding in model.space.encodings:
        column_type = source.get_type(encoding.feature)
        if not can_read(encoding, column_type):
            advice = "Write its values as they were written there." if called else "Convert it in a view."
            raise KMeansError(
                f"The feature {encoding.label!r} has the type {column_type} in {called or name}, "
                f"unlike the column that the model was fitted on. {advice}"
            )
    return InputRows(source, copied_columns, condition)


def _get_default_table_name(model: Model, source: str | Query | None) -> str:
    """Return a table name for each source, so that labelling one never replaces the labels of another."""
    table = get_predictions_table_name(model.name)
    if source in (None, model.spec.source):
        return table
    if isinstance(source, Query):
        return f"{table}{SOURCE_SEPARATOR}query_{sql.compute_digest(source.sql)}"
    return f"{table}{SOURCE_SEPARATOR}{sql.slugify(str(source))}"


def _ensure_prediction_table(
    tables: Tables, name: str, columns: dict[str, str], rows: Source, period: Period | None
) -> ResultTable:
    """Create or widen the table `name`. Raise `KMeansError` if it exists and is no prediction table."""
    where = f"database = {sql.quote_string(tables.database)} AND name = {sql.quote_string(name)} AND engine != 'View'"
    if tables.filter_existing(name) and not (
        "kmeans_version" in tables.query_column_types(name)
        and tables.db.query_rows(f"SELECT 1 FROM system.tables WHERE {where}")
    ):
        raise KMeansError(f"{tables.database}.{name} has other columns than predictions. Write into another table.")
    local = get_local_predictions_name(name)
    table = ResultTable(
        tables, name, columns, build_weekly_layout(period) if period else Layout(), local, rows.location.cluster
    )
    tables.create_database()
    if table.on_shards:
        check_shard_connections(tables.db, tables.database, rows.location)
    table.ensure_columns()
    return table
