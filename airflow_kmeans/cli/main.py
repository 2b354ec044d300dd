"""The program's entry point, and its list of commands."""

import re
import signal
import sys
from io import TextIOWrapper
from typing import Annotated

import typer

from airflow_kmeans.cli import demo, export, fit, predict, vectors, versions
from airflow_kmeans.cli.options import Command, add_option_groups
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.version import __version__

_LOCAL_EXTRA_MODULES = ("duckdb", "pyarrow", "python_calamine")
# Matches a password in a full URL, in a URL inside SQL or without a scheme, or in a query string.
_PASSWORD = re.compile(r"^(-\S*=)?\w+://[^/]*:.*@|(:/+|^|^-\S*=)[^\s/:'\"]*:\S+@|[?&]password=", re.IGNORECASE)

# Plain help starts faster, and a pretty traceback could show a password among its local variables.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
_COMMANDS: dict[str, Command] = {
    "fit": fit.fit,
    "predict": predict.predict,
    "index": vectors.index,
    "search": vectors.search,
    "duplicates": vectors.duplicates,
    "report": versions.report,
    "export": export.export,
    "list": versions.list_versions,
    "show": versions.show,
    "compare": versions.compare,
    "name": versions.name_clusters,
    "publish": versions.publish,
    "rollback": versions.rollback,
    "history": versions.list_publications,
    "prune": versions.prune,
    "delete": versions.delete_model,
    "demo": demo.demo,
    "airflow": demo.airflow,
}
for name, command in _COMMANDS.items():
    app.command(name)(add_option_groups(command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print("airflow-kmeans", __version__)
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """k-means inside ClickHouse."""


def _sanitize_arguments(arguments: list[str]) -> list[str]:
    """
    Reject a password outside the URL options, because any other argument may be printed or stored.

    Return `arguments` with the URL options first, so that an option without a value cannot consume one.
    """
    urls = []
    other_arguments = []
    remaining = iter(arguments)
    for argument in remaining:
        url = next(remaining, None) if argument in ("--url", "--shard-url") else None
        if url is not None:
            urls.append(f"{argument}={url}")
        elif argument.startswith(("--url=", "--shard-url=")):
            urls.append(argument)
        elif _PASSWORD.search(argument):
            raise KMeansError(
                "An argument holds a URL with a password. Give a server with --url, or in CLICKHOUSE_URL."
            )
        else:
            other_arguments.append(argument)
    return [*other_arguments[:1], *urls, *other_arguments[1:]]


def main() -> None:
    """Run a command. The exit code is 1 for a `KMeansError`, 2 for a usage error and 130 after SIGINT or SIGTERM."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM also drops scratch tables
    if isinstance(sys.stdout, TextIOWrapper):  # an unencodable character must not abort the command
        sys.stdout.reconfigure(errors="replace")
    try:
        app(_sanitize_arguments(sys.argv[1:]), prog_name="airflow-kmeans")
    except (KMeansError, OSError) as error:
        _exit_with_error(str(error))
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in _LOCAL_EXTRA_MODULES:
            raise
        _exit_with_error("Reading and writing files needs more packages. Run: pip install 'airflow-kmeans[local]'")


def _exit_with_error(message: str) -> None:
    from airflow_kmeans.cli.display import escape_control_characters

    print("Error: " + "\n".join(map(escape_control_characters, message.split("\n"))), file=sys.stderr)
    sys.exit(1)
