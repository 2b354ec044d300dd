"""Options that several commands take, and the signatures from which Typer reads a command's options."""

import re
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from datetime import datetime
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.flat import Setting, build_spec_from_flat, list_flat_settings
from airflow_kmeans.spec import KMeansSpec

Command = Callable[..., None]

_METAVARS = {list: "A,B,...", int: "INTEGER", float: "NUMBER", str: "TEXT"}
_DESCRIPTIONS = {
    "name": "The model's name. By default the table's or the file's, or 'query'.",
    "distance": "Also a SQL expression over the arrays {point} and {centroid}.",
    "init": 'How the first centroids are chosen. Also centroids, as [[1,2],[3,4]], or rows, as {"where": "..."}.',
}
_TIME_HELP = "ISO 8601, by default in UTC."


def build_option(metavar: str | None, help: str, *flags: str, **arguments: Any) -> Any:
    """Return a Typer option. Without `flags`, the flag is derived from the parameter's name."""
    return typer.Option(*flags, metavar=metavar, help=help, **arguments)


Name = Annotated[str, typer.Argument(metavar="NAME", help="The model's name.")]
Version = Annotated[int | None, build_option("INTEGER", "By default the published version.")]
QueryText = Annotated[str | None, build_option("SQL", "A SELECT whose rows are the source, in place of SOURCE.")]
AsJson = Annotated[bool, build_option(None, "Print JSON, and nothing else, on standard output.", "--json")]
Since = Annotated[
    datetime | None,
    build_option("TIME", f"Where a window without a look-back starts. {_TIME_HELP}", parser=datetime.fromisoformat),
]
Until = Annotated[
    datetime | None,
    build_option("TIME", f"Where the window ends, if not now. {_TIME_HELP}", parser=datetime.fromisoformat),
]


def add_option_groups(command: Command) -> Command:
    """Return `command` with each dataclass parameter expanded into one option for each of its fields."""
    parameters = signature(command).parameters
    groups = [name for name, parameter in parameters.items() if is_dataclass(parameter.annotation)]
    expanded: list[Parameter] = []
    for name, parameter in parameters.items():
        expanded += signature(parameter.annotation).parameters.values() if name in groups else [parameter]

    @wraps(command)
    def run_command(**values: Any) -> None:
        for name in groups:
            group_class = parameters[name].annotation
            values[name] = group_class(**{key: values.pop(key) for key in signature(group_class).parameters})
        command(**values)

    return _set_parameters(run_command, expanded)


def add_spec_options(command: Command) -> Command:
    """Return `command` with an option for each spec setting. They arrive in `**settings`, as None if unset."""
    source, *own_parameters, _ = signature(command).parameters.values()
    spec_parameters = [
        _build_parameter(setting) for setting in list_flat_settings() if setting.name not in ("source", "database")
    ]
    return _set_parameters(command, [source, *spec_parameters, *own_parameters])


def build_spec_from_options(values: dict[str, Any]) -> KMeansSpec:
    """Return the spec for the option `values`. A `KMeansError` names the option instead of the spec's field."""
    try:
        return build_spec_from_flat(values)
    except KMeansError as error:
        flags = {".".join(("kmeansspec", *setting.path)[-2:]): _get_flag(setting) for setting in list_flat_settings()}
        message = re.sub(r"\w+\.\w+(?=:)", lambda field: flags.get(field[0].lower(), field[0]), str(error))
        raise KMeansError(message.removeprefix("KMeansSpec: ")) from None


def _set_parameters(command: Command, parameters: Iterable[Parameter]) -> Command:
    keywords = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters]
    command.__signature__ = Signature(keywords)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in keywords}
    return command


def _build_parameter(setting: Setting) -> Parameter:
    description = _DESCRIPTIONS.get(setting.name, setting.description)
    if setting.default is not None:
        description += f"  [default: {setting.default}]"
    metavar = _METAVARS.get(setting.value_type)
    if setting.choices:
        metavar = "|".join([*setting.choices, "JSON"] if setting.open_ended else setting.choices)
    flag = _get_flag(setting)
    flags = [f"{flag}/--no-{flag[2:]}" if setting.value_type is bool else flag]
    if flag == "--k":
        flags.append("-k")
    typer_option = build_option(metavar, description, *flags, show_default=False)
    option_types: dict[type, Any] = {bool: bool, list: list[str]}
    annotation = Annotated[option_types.get(setting.value_type, str) | None, typer_option]  # type: ignore[valid-type]
    return Parameter(setting.name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _get_flag(setting: Setting) -> str:
    return f"--{setting.name.replace('_', '-')}"
