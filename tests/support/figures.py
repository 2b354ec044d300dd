"""The report's figures and cards of a fitted model."""

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.registry.store import Store
from airflow_kmeans.report.cards import Cards
from airflow_kmeans.report.stored import measure_and_store_report


def measure_report_data(workspace, model):
    return measure_and_store_report(Store(Connection(workspace.client), model.database), model)


def build_cards(workspace, model):
    """Largest first."""
    return Cards(model, measure_report_data(workspace, model)).by_size
