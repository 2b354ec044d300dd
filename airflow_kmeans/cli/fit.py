"""The command `fit`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from airflow_kmeans.cli.connection import ConnectionOptions
from airflow_kmeans.cli.features import FeatureOptions
from airflow_kmeans.cli.options import (
    AsJson,
    QueryText,
    Since,
    Until,
    add_spec_options,
    build_option,
    build_spec_from_options,
)
from airflow_kmeans.cli.paths import check_outputs, resolve_source
from airflow_kmeans.errors import KMeansError, SourceNotFoundError
from airflow_kmeans.exports.formats import check_export_path
from airflow_kmeans.files.formats import strip_compression_suffix
from airflow_kmeans.files.options import ReadOptions
from airflow_kmeans.flat import split_names
from airflow_kmeans.spec import Query

_MAX_LISTED_COLUMNS = 30


@add_spec_options
def fit(
    source: Annotated[
        str | None,
        typer.Argument(metavar="[SOURCE]", help="A table or view, or a file, a directory or a pattern of files."),
    ] = None,
    *,
    query: QueryText = None,
    feature_options: FeatureOptions,
    group_by: Annotated[
        list[str] | None, build_option("A,B,...", "Fit one model for each value of these columns.")
    ] = None,
    since: Since = None,
    until: Until = None,
    read_options: ReadOptions,
    labels: Annotated[Path | None, build_option("FILE", "Write the rows with their cluster.")] = None,
    report: Annotated[Path | None, build_option("FILE", "Write the report, as one HTML page.")] = None,
    export: Annotated[Path | None, build_option("FILE", "Write the model, unless rejected: .onnx or .json.")] = None,
    connection: ConnectionOptions,
    as_json: AsJson = False,
    **settings: Any,
) -> None:
    """Cluster a table, a query or a file, and store the model as a new version."""
    from airflow_kmeans.cli.display import show_progress
    from airflow_kmeans.cli.fit_runs import FitRun
    from airflow_kmeans.period import resolve_run_dates

    resolved_source = resolve_source(source, query, connection.url)
    if not resolved_source:
        raise typer.BadParameter("Give a table, a file or --query.", param_hint="SOURCE")
    path = resolved_source if isinstance(resolved_source, Path) else None
    features = feature_options.build_features(settings["features"])
    if not features:
        message = "Name the columns to cluster by, as in --features distance,fare."
        if path:
            message += f" {path} has {_format_header(path, read_options)}."
        raise KMeansError(message)
    settings |= {"source": "file" if path else resolved_source, "features": features, "database": connection.database}
    spec = build_spec_from_options(settings | {"name": settings["name"] or _get_default_name(resolved_source)})
    if since and not spec.window:
        raise KMeansError("--since needs --time-column, which names the column that it applies to.")
    period, data_date = resolve_run_dates(spec.window, since, until)
    check_outputs(path, {"--labels": labels, "--report": report, "--export": export})
    if export:
        check_export_path(export)
    if path or labels:  # they need the extra [local]
        from airflow_kmeans.files.columns import RequiredColumns
        from airflow_kmeans.files.loading import load_file
        from airflow_kmeans.files.stored_options import store_options

    by = split_names(group_by)
    with ExitStack() as progress, ExitStack() as stack:
        progress.enter_context(show_progress())
        store = stack.enter_context(connection.open_store())
        loaded_file = None
        if path:
            loaded_file = stack.enter_context(load_file(store, path, read_options, RequiredColumns(spec, by)))
            file = loaded_file.file.path.absolute().name
            spec = store_options(spec.replace(source=loaded_file.table, file=file), read_options, loaded_file.file.path)
        run = FitRun(store, spec, period, data_date, loaded_file, labels, report, export, as_json, progress)
        try:
            if by:
                run.fit_family(by)
            else:
                run.fit_model()
        except SourceNotFoundError:
            if connection.url or query:
                raise
            advice = "Embedded ClickHouse has no such table either. For a table on a server, give --url."
            raise KMeansError(f"There is no such file: {source}. {advice}") from None


def _get_default_name(source: Path | str | Query) -> str:
    from airflow_kmeans.clickhouse.sql import split_table

    if isinstance(source, Path):  # a glob pattern takes the name of its directory
        return next(
            strip_compression_suffix(path).stem for path in (source, *source.absolute().parents) if "*" not in path.name
        )
    return "query" if isinstance(source, Query) else split_table(source)[1]


def _format_header(path: Path, options: ReadOptions) -> str:
    """Return the first column names of the file `path`, separated by commas."""
    from airflow_kmeans.files.reader import open_file

    with open_file(path, options) as file:
        names = [name for name in file.header if name]
    if len(names) > _MAX_LISTED_COLUMNS:
        names[_MAX_LISTED_COLUMNS:] = ["..."]
    return ", ".join(names)
