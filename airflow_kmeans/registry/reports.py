"""Stores the serialized data of each version's report."""

from airflow_kmeans.model.model import Model
from airflow_kmeans.registry.schema import REPORTS
from airflow_kmeans.registry.store import Store


def save_report_json(store: Store, model: Model, report_json: str) -> None:
    """Store `report_json` for the version `model`, replacing any earlier one."""
    store.write(REPORTS, {"name": model.name, "version": model.version, "figures": report_json})


def find_report_json(store: Store, model: Model) -> str | None:
    """Return the stored report data of the version `model`, or None."""
    rows = store.read(REPORTS, "figures", name=model.name, version=model.version)
    return rows[0]["figures"] if rows else None
