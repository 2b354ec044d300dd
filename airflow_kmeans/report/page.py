"""The report: one HTML page that loads nothing from the network."""

import logging
import secrets
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np
from clickhouse_connect.driver.client import Client
from plotly.offline import get_plotlyjs

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.errors import KMeansError, UnavailableError
from airflow_kmeans.features.encodings import Coordinates
from airflow_kmeans.features.encodings.coordinates import has_only_geo_point
from airflow_kmeans.model.comparison import compute_changed_share
from airflow_kmeans.model.model import Model
from airflow_kmeans.registry.families import Family
from airflow_kmeans.registry.lookup import load_model_or_family
from airflow_kmeans.registry.steps import load_sse_by_step
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import load_cluster_names
from airflow_kmeans.report import history
from airflow_kmeans.report.cards import MAX_CARDS, MAX_DETAILED_CLUSTERS, MAX_TABLE_ROWS, Cards
from airflow_kmeans.report.changes import describe_events, describe_moves
from airflow_kmeans.report.charts import flows, scatter, search
from airflow_kmeans.report.charts.base import Chart
from airflow_kmeans.report.charts.dendrogram import build_dendrogram_chart
from airflow_kmeans.report.charts.sizes import build_sizes_chart
from airflow_kmeans.report.coordinates import suggest_map_columns
from airflow_kmeans.report.data import ReportData
from airflow_kmeans.report.family import write_family_report
from airflow_kmeans.report.statement import build_sizes_statement
from airflow_kmeans.report.stored import load_report_data, measure_and_store_report
from airflow_kmeans.report.templating import Link, Problem, Progress, render_template, write_page
from airflow_kmeans.report.wording import get_cost_name

log = logging.getLogger(__name__)

_MAX_LOADINGS = 10


def save_report(
    client: Client,
    name: str | Model,
    path: str | PathLike[str],
    *,
    version: int | None = None,
    database: str | None = None,
) -> Path:
    """
    Write the report of a stored model to an HTML file.

    :param client: A ClickHouse client.
    :param name: A model's name, or a `Model`, which also supplies the version and the database. A family's name
        gives the list of its groups, and a file beside it for each of the first 100.
    :param path: The output file. Missing directories are created, and an existing file is replaced.
    :param version: The model's version. By default the published one.
    :param database: The database that stores the model. By default the client's.
    :return: The file's absolute path.
    :raises KMeansError: If the model does not exist or `path` is not writable.
    :raises UnavailableError: If ClickHouse is unavailable.
    """
    if isinstance(name, Model):
        version, database, name = version or name.version, database or name.database, name.name
    store = Store(Connection(client), database)
    return write_report(store, load_model_or_family(store, name, version), path)


def write_report(store: Store, model: Model | Family, path: str | PathLike[str]) -> Path:
    """
    Write the report of `model` to `path`, and return the absolute path. It raises the errors of `save_report`.

    Report data that is not stored yet is measured. If the source cannot be read, the page shows only the model.
    """
    if isinstance(model, Family):
        return write_family_report(store, model, path, write_report)
    report_data = load_report_data(store, model)
    no_data_reason = ""
    try:
        report_data = report_data or measure_and_store_report(store, model)
    except UnavailableError:
        raise
    except KMeansError as error:
        cause = "A file is read only during its fit, so give --report then." if model.fitted_on_a_file else error
        no_data_reason = f"The source could not be read. {cause}"
        log.warning("%s The report shows the model alone.", no_data_reason)
    return write_page(path, _render_page(store, model, report_data, no_data_reason))


def render_stored_page(
    store: Store,
    model: Model,
    *,
    links: Sequence[Link] = (),
    problems: Sequence[Problem] = (),
    progress: Progress | None = None,
) -> str:
    """
    Return the report's HTML from stored data only. It reads no source and writes nothing.

    :param links: The models that the reader can switch to.
    :param problems: The failures to show above the report.
    :param progress: The state of the run, if it is unfinished.
    """
    if progress:
        no_data_reason = "The run has not measured them yet."
    else:
        no_data_reason = "The command 'airflow-kmeans report' measures them."
    return _render_page(store, model, load_report_data(store, model), no_data_reason, links, problems, progress)


def _render_page(
    store: Store,
    model: Model,
    report_data: ReportData | None,
    no_data_reason: str,
    links: Sequence[Link] = (),
    problems: Sequence[Problem] = (),
    progress: Progress | None = None,
) -> str:
    """Return the report's HTML. `no_data_reason` is shown if `report_data` is None."""
    cards = Cards(model, report_data, load_cluster_names(store, model))
    moves = report_data.moves if report_data else None
    return render_template(
        "page.html",
        model=model,
        report_data=report_data,
        no_data_reason=no_data_reason,
        links=links,
        problems=problems,
        progress=progress,
        cards=cards,
        max_detailed=MAX_DETAILED_CLUSTERS,
        max_cards=MAX_CARDS,
        max_table_rows=MAX_TABLE_ROWS,
        max_flows=flows.MAX_FLOWS,
        cost=get_cost_name(model),
        suggested_map_columns=suggest_map_columns(model),
        explained_variance=_compute_explained_variance(model),
        loadings=_select_loadings(cards),
        events=describe_events(cards, model.drift, moves) if model.drift else [],
        moves=describe_moves(cards, moves) if moves else [],
        moved_share=compute_changed_share(moves.counts) if moves else None,
        statement=build_sizes_statement(store, model),
        moves_chart=flows.build_moves_chart(cards, moves) if moves else None,
        drift_chart=flows.build_drift_chart(cards, model.drift) if model.drift else None,
        charts=_build_charts(store, cards),
        plotly=get_plotlyjs(),
        nonce=secrets.token_urlsafe(),
    )


def _build_charts(store: Store, cards: Cards) -> dict[str, Chart]:
    """Return the charts that apply to the model, by their key in the template."""
    model, report_data = cards.model, cards.report_data
    charts = {
        **{
            score: search.build_score_chart(model, score) for score in ("bic", "sse", "calinski_harabasz", "silhouette")
        },
        "convergence": search.build_convergence_chart(model, load_sse_by_step(store, model)),
        "dendrogram": build_dendrogram_chart(cards),
        "sizes": build_sizes_chart(cards, history.load_published_sizes(store, model)),
    }
    if report_data:
        charts["map"] = scatter.build_map_chart(cards, report_data)
    if report_data and not has_only_geo_point(model.spec):  # its components would repeat the map
        charts |= {
            "plane": scatter.build_components_chart(cards, report_data, 2),
            "space": scatter.build_components_chart(cards, report_data, 3),
            "strip": scatter.build_strip_chart(cards, report_data) if len(cards.features.names) == 1 else None,
        }
    return {key: figure for key, figure in charts.items() if figure}


def _compute_explained_variance(model: Model) -> float | None:
    """Return the between-cluster share of the variance, or None if the SSE of `model` is not a variance."""
    if model.spec.distance != "euclidean" or model.k == 1 or model.space.is_code.any():
        return None
    offsets = model.scaled_centroids - np.average(model.scaled_centroids, axis=0, weights=model.weights)
    between = float(model.weights @ (offsets**2).sum(axis=1))
    return between / (between + model.sse)


def _select_loadings(cards: Cards) -> dict[str, list[float]]:
    """Return the loadings of the dimensions that contribute most to the components. A model with topics has none."""
    if not cards.report_data or cards.model.topics:
        return {}
    projection, traits = cards.report_data.projection, cards.features
    largest = np.argsort(-(projection.explained @ projection.components**2), kind="stable")[:_MAX_LOADINGS]
    return {
        traits.names[index]: projection.components[:, index].tolist()
        for index in np.sort(largest)
        if not isinstance(traits.get_encoding(index), Coordinates)  # its Cartesian axes mean nothing to a reader
    }
