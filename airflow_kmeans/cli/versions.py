"""The commands that show and manage stored versions."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from airflow_kmeans.cli.connection import ConnectionOptions
from airflow_kmeans.cli.options import AsJson, Name, Version, build_option
from airflow_kmeans.errors import KMeansError

if TYPE_CHECKING:
    from airflow_kmeans.model.model import Model

Actor = Annotated[str | None, build_option("TEXT", "Who makes the change. By default the operating system's user.")]
Reason = Annotated[str | None, build_option("TEXT", "Why, for the model's history.")]


def _print_model(model: "Model", as_json: bool) -> None:
    from airflow_kmeans.cli.display import print_model

    print_model(model, as_json)


def list_versions(
    name: Annotated[
        str | None,
        typer.Argument(metavar="NAME", help="A model's name for its versions, or a family's for its groups."),
    ] = None,
    *,
    connection: ConnectionOptions,
    as_json: AsJson = False,
) -> None:
    """List the models and families, the versions of a model, or the groups of a family."""
    from airflow_kmeans.cli.group_display import print_families, print_group_statuses
    from airflow_kmeans.cli.version_display import print_versions
    from airflow_kmeans.registry.lookup import find_family_unless_model
    from airflow_kmeans.registry.registry import Registry

    with connection.open_store() as store:
        registry = Registry(store.db.client, store.database)
        if name and find_family_unless_model(store, name):
            print_group_statuses(registry.groups(name), as_json)
        elif name:
            versions = registry.versions(name)
            print_versions(versions, versions, as_json)
        elif as_json:
            print_versions(registry.models(), (), as_json)
        else:
            families = {family.name: registry.groups(family.name) for family in registry.families()}
            group_names = {status.name for statuses in families.values() for status in statuses}
            models, kept_back = (
                [version for version in versions if version.name not in group_names]
                for versions in (registry.models(), registry.kept_back())
            )
            if models or not families:
                print_versions(models, kept_back, as_json)
            if families:
                print_families(families)


def show(
    name: Name,
    *,
    version: Version = None,
    sql: Annotated[bool, typer.Option("--sql", help="Print only the SQL expression for a row's cluster.")] = False,
    connection: ConnectionOptions,
    as_json: AsJson = False,
) -> None:
    """Show a version's clusters."""
    with connection.open_registry() as registry:
        model = registry.load(name, version)
    if sql and not as_json:
        print(model.cluster_sql())
    else:
        _print_model(model, as_json)


def report(
    name: Name,
    *,
    output: Annotated[
        Path | None, build_option("FILE", "By default NAME-vVERSION.html, or a family's NAME.html.", "--output", "-o")
    ] = None,
    version: Version = None,
    connection: ConnectionOptions,
) -> None:
    """Write a model's report as one HTML file, and print its path. A family's groups get their files beside it."""
    from airflow_kmeans.cli.display import show_progress
    from airflow_kmeans.clickhouse.sql import slugify
    from airflow_kmeans.model.model import Model
    from airflow_kmeans.registry.lookup import load_model_or_family
    from airflow_kmeans.report.page import write_report

    with show_progress(), connection.open_store() as store:
        subject = load_model_or_family(store, name, version)
        suffix = f"-v{subject.version}" if isinstance(subject, Model) else ""
        path = write_report(store, subject, output or f"{slugify(name)}{suffix}.html")
    print(path)


def compare(
    name: Name,
    old: Annotated[int, typer.Argument(metavar="OLD", help="The version to compare with.")],
    new: Annotated[int | None, typer.Argument(metavar="NEW", help="By default the published version.")] = None,
    *,
    connection: ConnectionOptions,
    as_json: AsJson = False,
) -> None:
    """Show what changed between two versions."""
    from airflow_kmeans.cli.version_display import print_comparison

    with connection.open_registry() as registry:
        print_comparison(registry.compare(name, old, new), as_json)


def publish(
    name: Name,
    version: Annotated[int, typer.Argument(metavar="VERSION", help="The version that readers should see.")],
    *,
    reason: Reason = None,
    actor: Actor = None,
    connection: ConnectionOptions,
    as_json: AsJson = False,
) -> None:
    """Publish a stored version."""
    with connection.open_registry() as registry:
        _print_model(registry.publish(name, version, actor=actor, reason=reason), as_json)


def rollback(
    name: Name, *, reason: Reason = None, actor: Actor = None, connection: ConnectionOptions, as_json: AsJson = False
) -> None:
    """Go back to the version that was published before."""
    with connection.open_registry() as registry:
        _print_model(registry.roll_back(name, actor=actor, reason=reason), as_json)


def list_publications(name: Name, connection: ConnectionOptions, as_json: AsJson = False) -> None:
    """List who published which version, when and why."""
    from airflow_kmeans.cli.version_display import print_publications

    with connection.open_registry() as registry:
        print_publications(registry.history(name), as_json)


def prune(
    name: Name,
    keep: Annotated[int, build_option("INTEGER", "How many of the newest versions stay.")],
    connection: ConnectionOptions,
    as_json: AsJson = False,
) -> None:
    """Remove old versions of a model, or of each group of a family. The published one and the one before it stay."""
    from airflow_kmeans.cli.display import print_json

    with connection.open_registry() as registry:
        removed = registry.prune(name, keep)
    if as_json:
        print_json({"name": name, "removed": removed})
    else:
        print(f"Removed versions: {', '.join(map(str, removed)) or 'none'}")


def delete_model(
    name: Name,
    *,
    is_confirmed: Annotated[bool, build_option(None, "Do not ask for confirmation.", "--yes")] = False,
    connection: ConnectionOptions,
    as_json: AsJson = False,
) -> None:
    """Remove a model or a family with all its versions, labels, views and history."""
    from airflow_kmeans.cli.display import print_json

    if not is_confirmed:
        if not sys.stdin.isatty():
            raise KMeansError(f"Deleting {name!r} cannot be undone. Confirm it with --yes.")
        typer.confirm(f"Delete {name!r} with all its groups, versions, labels and history?", abort=True, err=True)
    with connection.open_registry() as registry:
        registry.delete_model(name)
    if as_json:
        print_json({"name": name, "deleted": True})
    else:
        print(f"Deleted {name!r}.")


def name_clusters(
    name: Name,
    names: Annotated[list[str], typer.Argument(metavar="ID=TEXT...", help="With nothing after =, a name is removed.")],
    *,
    version: Version = None,
    connection: ConnectionOptions,
    as_json: AsJson = False,
) -> None:
    """Name clusters. The names carry over to later versions."""
    names_by_id = {}
    for pair in names:
        cluster_id, equals, text = pair.partition("=")
        if not (equals and cluster_id.isdecimal()):
            raise KMeansError(f"{pair!r} is not a cluster's id and its name, such as 0=commuters.")
        names_by_id[int(cluster_id)] = text
    with connection.open_registry() as registry:
        _print_model(registry.name_clusters(name, names_by_id, version), as_json)
