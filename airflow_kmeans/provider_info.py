"""The provider's metadata, which `airflow providers get airflow-kmeans --full` shows."""

from typing import Any

from airflow_kmeans.version import __version__

_INTEGRATION_NAME = "k-means in ClickHouse"
_MODULES_BY_PACKAGE = {
    "operators": (
        "base",
        "export",
        "group_means",
        "groups",
        "index",
        "lloyd",
        "model",
        "predict",
        "prepare",
        "prune",
        "publishing",
        "report",
    ),
    "sensors": ("branch", "fresh_rows", "iterate"),
    "hooks": ("kmeans",),
}


def get_provider_info() -> dict[str, Any]:
    """Return the metadata in the schema of Airflow's `provider_info.schema.json`."""
    components = {
        package: [
            {
                "integration-name": _INTEGRATION_NAME,
                "python-modules": [f"airflow_kmeans.{package}.{module}" for module in modules],
            }
        ]
        for package, modules in _MODULES_BY_PACKAGE.items()
    }
    return {
        "package-name": "airflow-kmeans",
        "name": _INTEGRATION_NAME,
        "description": "Runs k-means inside ClickHouse.",
        "versions": [__version__],
        "integrations": [{"integration-name": _INTEGRATION_NAME, "tags": ["software"]}],
        **components,
        "plugins": [{"name": "kmeans", "plugin-class": "airflow_kmeans.plugin.KMeansPlugin"}],
        "extra-links": ["airflow_kmeans.operators.link.ReportLink"],
    }
