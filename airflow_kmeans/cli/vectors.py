"""The commands `index`, `search` and `duplicates`."""

import json
import sys
from typing import Annotated

import typer

from airflow_kmeans.cli.connection import ConnectionOptions
from airflow_kmeans.cli.options import AsJson, Name, Version, build_option
from airflow_kmeans.errors import KMeansError


def index(
    name: Name,
    source: Annotated[
        str | None, typer.Argument(metavar="[SOURCE]", help="A table or a view. By default the model's own.")
    ] = None,
    *,
    compress: Annotated[
        bool, build_option(None, "Store codes through which a search reads fewer bytes.", "--compress")
    ] = False,
    cells: Annotated[int | None, build_option("INTEGER", "About how many cells to split the clusters into.")] = None,
    version: Version = None,
    connection: ConnectionOptions,
    as_json: AsJson = False,
) -> None:
    """Store a model's vectors by cluster for searching, or take in the rows that changed."""
    from airflow_kmeans.cli.display import escape_control_characters, print_json, show_progress
    from airflow_kmeans.registry.versions import load_model
    from airflow_kmeans.vector_search.build import write_index

    with show_progress(), connection.open_store() as store:
        summary = write_index(store.db, load_model(store, name, version), source, compress=compress, cells=cells)
    if as_json:
        print_json(summary.model_dump())
        return
    name = escape_control_characters(name)
    print(f"The index of {name}, version {summary.version}, has {summary.rows:,} rows in {summary.cells:,} cells.")
    print(
        f"{summary.added_rows:,} rows were added, "
        f"{summary.removed_rows:,} removed and {summary.skipped_rows:,} skipped."
    )


def search(
    name: Name,
    vector: Annotated[str, typer.Argument(metavar="VECTOR", help="A JSON array, or - to read it from standard input.")],
    *,
    top: Annotated[int, build_option("INTEGER", "How many rows to find.")] = 10,
    recall: Annotated[float, build_option("NUMBER", "The share of the true nearest rows to find.")] = 0.95,
    where: Annotated[str | None, build_option("SQL", "A condition that the source's rows must meet.")] = None,
    connection: ConnectionOptions,
    as_json: AsJson = False,
) -> None:
    """Find the rows nearest to a vector."""
    from airflow_kmeans.cli.display import escape_control_characters, print_json
    from airflow_kmeans.vector_search.search import search

    try:
        values = json.loads(sys.stdin.read() if vector == "-" else vector)
    except ValueError:
        raise KMeansError(f"VECTOR must be a JSON array, such as [0.1, -2.5], not {vector!r:.80}.") from None
    with connection.open_store() as store:
        hits = search(store.db.client, name, values, top, recall=recall, where=where, database=store.database)
    if as_json:
        print_json([hit._asdict() for hit in hits])
        return
    for hit in hits:
        print(f"{hit.distance:<12.6g} {escape_control_characters(str(hit.id))}")


def duplicates(
    name: Name,
    *,
    within: Annotated[float, build_option("NUMBER", "The largest distance between duplicates.")],
    into: Annotated[str | None, build_option("TABLE", "By default kmeans_duplicates_NAME.")] = None,
    connection: ConnectionOptions,
    as_json: AsJson = False,
) -> None:
    """Write each id of an index to a table, beside the id to keep among its near-duplicates."""
    from airflow_kmeans.cli.display import escape_control_characters, print_json
    from airflow_kmeans.vector_search.duplicates import write_duplicates

    with connection.open_store() as store:
        summary = write_duplicates(store, name, within, into)
    if as_json:
        print_json(summary.model_dump())
        return
    print(f"{summary.duplicates:,} of {summary.rows:,} rows are duplicates, in {summary.groups:,} groups.")
    print(f"Each id and the id to keep are in {escape_control_characters(summary.table)}.")
