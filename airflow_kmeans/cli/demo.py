"""The commands `demo` and `airflow`."""

import logging
import signal
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from airflow_kmeans.cli.connection import DEFAULT_HOME, ConnectionOptions, Home, get_embedded_directory

if TYPE_CHECKING:
    from airflow_kmeans.demo.airflow_home import AirflowHome

log = logging.getLogger(__name__)


def demo(home: Home = DEFAULT_HOME) -> None:
    """Cluster a year of real flights with the example DAG. It needs no server."""
    from airflow_kmeans.cli.display import print_model, show_progress
    from airflow_kmeans.registry.versions import find_latest
    from airflow_kmeans.report.page import write_report

    with show_progress():
        airflow_home = _prepare_airflow_home(home)
        airflow_home.initialize_database()
        log.info("Running the DAG kmeans_demo")
        list(airflow_home.run_command("dags", "test", "kmeans_demo"))
        with ConnectionOptions(home=home).open_store() as store:
            model = find_latest(store, "flight_types")
            assert model, "the DAG run succeeded, so it stored a version"
            path = write_report(store, model, home / "flights.html")
    print_model(model)
    print(f"\nReport: {path}")


def airflow(
    port: Annotated[int, typer.Option(min=1, max=65535, metavar="INTEGER", help="The port on 127.0.0.1.")] = 8080,
    home: Home = DEFAULT_HOME,
) -> None:
    """Start a local Airflow with the example DAGs. It needs no server."""
    from airflow_kmeans.cli.display import show_progress
    from airflow_kmeans.demo.services import AirflowServices

    # The services run in their own sessions, so only this process receives SIGHUP.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        with show_progress():
            services = stack.enter_context(AirflowServices(_prepare_airflow_home(home), port))
        print(
            f"\nAirflow is at {services.url}/dags/kmeans_form\n"
            f"Sign in as admin with the password {services.password}\n\n"
            "Trigger the DAG, open its run, and choose the tab 'k-means report'. Ctrl-C stops Airflow.",
            flush=True,
        )
        services.watch_services()


def _prepare_airflow_home(home: Path) -> "AirflowHome":
    from airflow_kmeans.demo.airflow_home import AirflowHome
    from airflow_kmeans.demo.flights import load_flights

    log.info("Loading the flights into embedded ClickHouse")
    with ConnectionOptions(home=home).open_store() as store:
        load_flights(store.db)
    log.info("Setting up Airflow")
    data_directory = get_embedded_directory(home)
    return AirflowHome(data_directory.with_name("airflow"), data_directory)
