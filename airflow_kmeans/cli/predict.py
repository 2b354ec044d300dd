"""The command `predict`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from airflow_kmeans.cli.connection import ConnectionOptions
from airflow_kmeans.cli.options import AsJson, Name, QueryText, Since, Until, Version, build_option
from airflow_kmeans.cli.paths import check_outputs, resolve_source
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.files.formats import is_file_path
from airflow_kmeans.files.options import ReadOptions
from airflow_kmeans.flat import split_names
from airflow_kmeans.spec import Window


def predict(
    name: Name,
    source: Annotated[
        str | None, typer.Argument(metavar="[SOURCE]", help="A table, a view or a file. By default the model's own.")
    ] = None,
    *,
    query: QueryText = None,
    into: Annotated[
        str | None, build_option("TABLE|FILE", "Where the result goes. A table is created if missing.")
    ] = None,
    columns: Annotated[
        list[str] | None,
        build_option(
            "A,B,...",
            "A table's columns to copy. By default the id column, or else the spec's columns (all, for a file).",
        ),
    ] = None,
    where: Annotated[str | None, build_option("SQL", "A condition that rows must meet.")] = None,
    time_column: Annotated[str | None, build_option("COLUMN", "Label only one window of this time column.")] = None,
    lookback: Annotated[str | None, build_option("TEXT", "The window's length, such as '1 day'.")] = None,
    since: Since = None,
    until: Until = None,
    overwrite: Annotated[
        bool,
        build_option(
            None, "Replace all of this model's rows in the table or window, whatever their filter.", "--overwrite"
        ),
    ] = False,
    version: Version = None,
    read_options: ReadOptions,
    connection: ConnectionOptions,
    as_json: AsJson = False,
) -> None:
    """Label the rows of a table, a query or a file with their cluster, distance and anomaly score."""
    resolved_source = resolve_source(source, query, connection.url)
    path = resolved_source if isinstance(resolved_source, Path) else None
    output = Path(into).expanduser() if into and is_file_path(into) else None
    if path and not output:
        raise KMeansError("A file's rows are written to another file. Name it, as in --into labelled.csv.")
    if path and columns:
        raise KMeansError("All of a file's columns are written back. Leave out --columns.")
    if (lookback or since or until) and not time_column:
        raise KMeansError("--lookback, --since and --until need --time-column.")
    check_outputs(path, {"--into": output})

    from airflow_kmeans.cli.display import show_progress
    from airflow_kmeans.cli.version_display import print_predictions
    from airflow_kmeans.period import resolve_period
    from airflow_kmeans.predictions.predict import write_predictions
    from airflow_kmeans.predictions.targets import load_target

    period = resolve_period(Window(column=time_column, lookback=lookback) if time_column else None, since, until)
    selection: dict[str, Any] = {"columns": split_names(columns) or None, "where": where, "period": period}
    with show_progress(), connection.open_store() as store:
        target = load_target(store, name, version)
        if output:
            from airflow_kmeans.files.labeling import write_predictions_file

            predictions = write_predictions_file(store, target, resolved_source, read_options, output, **selection)
        else:
            assert not isinstance(resolved_source, Path)
            predictions = write_predictions(
                store.db, target, resolved_source, into=into, overwrite=overwrite, **selection
            )
    print_predictions(predictions, as_json)
