import pkgutil
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import airflow_kmeans

HEAVY_MODULES = {
    "numpy",
    "pandas",
    "pyarrow",
    "chdb",
    "clickhouse_connect",
    "sklearn",
    "scipy",
    "plotly",
    "duckdb",
    "nanoarrow",
}


def list_imported_modules(code):
    """Return the top-level modules that are imported after `code` runs in a new interpreter."""
    script = f"{code}\nimport sys; print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    return {module.split(".")[0] for module in output.split()}


def test_parsing_the_example_dags_loads_nothing_heavy():
    dags = sorted(map(str, (Path(__file__).parents[1] / "dags").glob("*.py")))
    modules = list_imported_modules(f"import runpy\nfor dag in {dags}: runpy.run_path(dag)")
    assert "airflow_kmeans" in modules
    assert not modules & HEAVY_MODULES


def test_the_engine_needs_neither_airflow_nor_the_extra_local():
    names = "KMeansSpec, Registry, fit, fit_groups, predict, save_report, track_group_means"
    assert not list_imported_modules(f"from airflow_kmeans import {names}") & {
        "airflow",
        "chdb",
        "duckdb",
        "pandas",
        "pyarrow",
    }


def test_every_public_name_loads():
    assert [getattr(airflow_kmeans, name).__name__ for name in airflow_kmeans.__all__] == airflow_kmeans.__all__


def test_airflow_lists_the_provider():
    from airflow.providers_manager import ProvidersManager

    assert ProvidersManager().providers["airflow-kmeans"].version == airflow_kmeans.__version__
    assert version("airflow-kmeans") == airflow_kmeans.__version__


def list_task_modules(package):
    """Return the modules of `package` that define a public operator or sensor."""
    directory = Path(airflow_kmeans.__file__).with_name(package)
    return [
        f"airflow_kmeans.{package}.{path.stem}"
        for path in sorted(directory.glob("*.py"))
        if re.search(r"^class KMeans\w*(Operator|Sensor)\(", path.read_text(), re.MULTILINE)
    ]


def test_the_provider_lists_its_operators_sensors_hooks_and_plugin():
    from airflow.providers_manager import ProvidersManager

    info = ProvidersManager().providers["airflow-kmeans"].data  # validated against Airflow's schema
    for package in ("operators", "sensors"):
        assert info[package][0]["python-modules"] == list_task_modules(package)
    assert [pkgutil.resolve_name(module).__name__ for module in info["hooks"][0]["python-modules"]] == [
        "airflow_kmeans.hooks.kmeans"
    ]
    (plugin,) = info["plugins"]
    assert pkgutil.resolve_name(plugin["plugin-class"]).name == plugin["name"]
