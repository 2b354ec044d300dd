"""Labels the rows of a file or a table with a stored model, and writes them to a file."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.features.relation import build_weight_condition
from airflow_kmeans.files.columns import RequiredColumns
from airflow_kmeans.files.loading import ROW_INDEX, LoadedFile, load_file
from airflow_kmeans.files.options import ReadOptions
from airflow_kmeans.files.stored_options import inherit_options
from airflow_kmeans.files.writing import write_rows
from airflow_kmeans.period import Period
from airflow_kmeans.predictions.group_labelling import FamilyModels
from airflow_kmeans.predictions.predict import COUNTS, Predictions, open_rows, summarize_predictions
from airflow_kmeans.predictions.targets import Target, get_representative, open_labeled_rows
from airflow_kmeans.registry.store import Store
from airflow_kmeans.scans.source import open_source, query_readable_columns, use_database
from airflow_kmeans.spec import KMeansSpec, Query, Window

log = logging.getLogger(__name__)


def write_labels(store: Store, target: Target, file: LoadedFile | None, path: Path) -> None:
    """Write every row of `file`, or the table rows that `target` read, to `path`. A skipped row has no cluster."""
    model = get_representative(target)
    spec = model.spec
    db = store.db.with_limits(spec.execution)
    copied_columns = [ROW_INDEX] if file else list(query_readable_columns(db, model.source))
    inputs = [*copied_columns, *filter(None, [spec.weight]), *(target.by if isinstance(target, FamilyModels) else ())]
    rows = open_source(db, model.source, [*spec.features, *inputs], where=spec.where, period=model.period)
    with open_labeled_rows(Tables(db, store.database), target, rows, inputs) as labeled:
        source = labeled.source
        added_columns = {"cluster": "kmeans_cluster"}
        if labeled.has_names:
            added_columns = {"cluster_name": "kmeans_cluster_name", **added_columns}
        has_weight = build_weight_condition(source.read_weight(spec.weight)) or "1"
        columns = {str(index): source.read(column) for index, column in enumerate(copied_columns)}
        columns |= {name: f"if({has_weight}, {labeled.results[key]}, NULL)" for name, key in added_columns.items()}
        query = source.build_select(columns, definitions=labeled.definitions)
        write_rows(db, [query], path, header=copied_columns, added=list(added_columns), source_file=file)


def write_predictions_file(
    store: Store,
    target: Target,
    source: Path | str | Query | None,
    options: ReadOptions,
    path: Path,
    *,
    columns: Sequence[str] | None,
    where: str | None,
    period: Period | None,
) -> Predictions:
    """
    Write the predictions of `target` to the file `path`, and return the row counts.

    :param source: A file, a table or a query. None is the model's own source.
    :param options: The options for reading a file. Unset ones are inherited from the fit.
    :param columns: The columns of a table to copy. All columns of a file are copied.
    :raises KMeansError: If `source` does not match the model's features, or `path` cannot be written.
    """
    model = get_representative(target)
    db = store.db.with_limits(model.spec.execution).with_tags(model=model.name)
    file, table = (source, None) if isinstance(source, Path) else (None, source)
    if file:
        options = inherit_options(options, model.spec, file)
    with (
        use_database(db, model.lookup_database if source is None else None),
        load_file(store, file, options, _get_required_columns(target, where, period))
        if file
        else nullcontext() as loaded_file,
    ):
        if loaded_file:
            for warning in loaded_file.warnings:
                log.warning("%s", warning)
            called = str(loaded_file.file.path)
            rows = open_rows(db, target, loaded_file.table, [ROW_INDEX], where, period, called=called).source
            copied_columns = [ROW_INDEX]
        else:
            rows, copied_columns, _ = open_rows(db, target, table, columns, where, period)
        with open_labeled_rows(Tables(db, store.database), target, rows, copied_columns) as labeled:
            query = labeled.build_query(copied_columns)
            added = list(labeled.results)
            counts = write_rows(
                db, [query], path, header=copied_columns, added=added, source_file=loaded_file, counts=COUNTS
            )
    return summarize_predictions(str(path), target, labeled, counts)


def _get_required_columns(target: Target, where: str | None, period: Period | None) -> RequiredColumns:
    """Return the columns to read. A category feature stays a category, even if the file has only numeric values."""
    model = get_representative(target)
    features = []
    for encoding in model.space.encodings:
        is_category = encoding.kind in ("category", "code") and not getattr(encoding, "boolean", False)
        feature = encoding.feature
        features.append(
            feature if feature.category == is_category else feature.model_copy(update={"category": is_category})
        )
    window = Window(column=period.column) if period else None
    return RequiredColumns(
        KMeansSpec(name=model.name, source="file", features=tuple(features), where=where, window=window),
        target.by if isinstance(target, FamilyModels) else (),
    )
