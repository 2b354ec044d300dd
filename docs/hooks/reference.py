"""A MkDocs hook that appends the reference to its pages, from the docstrings and from the command's options."""

import inspect
import pkgutil
import re
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from typing import Any, Literal, get_args, get_origin

import typer
from mkdocs.structure.pages import Page
from pydantic import BaseModel

import airflow_kmeans
from airflow_kmeans.cli.main import app
from airflow_kmeans.flat import list_flat_settings
from airflow_kmeans.provider_info import get_provider_info
from airflow_kmeans.spec import Settings
from airflow_kmeans.spec.kmeans_spec import DEFAULT_KS

#: Public names that `airflow_kmeans` does not export, by page.
OTHER_NAMES = {
    "operators": ["form:form_params", "form:spec_from_params", "operators.lloyd:all_converged"],
    "results": [
        "algorithms.selection.scores:Candidate",
        "algorithms.selection.search:Choice",
        "model.assessment:Assessment",
        "model.partition_reuse:PartitionReuse",
        "model.drift:Drift",
        "model.drift:Shift",
        "model.drift:Flow",
        "model.matching:Event",
        "model.topic:Topic",
        "model.comparison:Comparison",
        "model.comparison:ClusterChange",
        "model.drift:Move",
        "registry.registry:Version",
        "registry.publications:Publication",
        "pipeline.groups:GroupModels",
        "registry.families:Family",
        "registry.families:GroupStatus",
        "predictions.predict:Predictions",
        "vector_search.build:BuiltIndex",
        "vector_search.search:Hit",
        "vector_search.duplicates:Duplicates",
        "errors:UnavailableError",
    ],
}
#: Members that only the package itself uses.
INTERNAL_MEMBERS = {
    "KMeansSpec": "allows_start_of has_size_limits render_templates selection",
    "Model": "batch clusters earlier_partitions feature_summaries fingerprint fitted_on_a_file get_batch hold_cause "
    "labeller lookup_database moments parameters recent_batches typical_cost",
}
#: Each is the first entry of its page.
_FIRST_NAMES = ("KMeansSpec", "KMeansTaskGroup", "Model", "fit")
_MARKER = "<!-- `make docs` appends"
_DOCSTRING_FIELD = re.compile(r"^:(param|ivar|return|raises) ?([\w.*]*): (.*(?:\n +.*)*)\n?", re.MULTILINE)


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Return `markdown`, followed by the generated entries if it has `_MARKER`."""
    if _MARKER not in markdown:
        return markdown
    sections = render_commands() if page.file.name == "command" else map(render_entry, group_by_page()[page.file.name])
    return "\n\n".join([markdown, *sections])


def group_by_page() -> dict[str, list[Any]]:
    """Return the documented classes and functions by page name. Exported ones come first."""
    pages: dict[str, list[Any]] = {"settings": [], "functions": [], "operators": [], "results": []}
    for name in sorted(airflow_kmeans.__all__, key=lambda name: (name not in _FIRST_NAMES, name)):
        entry = getattr(airflow_kmeans, name)
        pages[_choose_page(entry)].append(entry)
    pages["operators"] += [task for task in _list_task_classes() if task not in pages["operators"]]
    for page, paths in OTHER_NAMES.items():
        pages[page] += [pkgutil.resolve_name(f"airflow_kmeans.{path}") for path in paths]
    return pages


def _choose_page(entry: Any) -> str:
    if _is_airflow_class(entry) or ".operators." in entry.__module__:
        return "operators"
    if inspect.isfunction(entry) or entry is airflow_kmeans.Registry:
        return "functions"
    return "settings" if issubclass(entry, Settings) else "results"


def _is_airflow_class(entry: Any) -> bool:
    return entry.__name__.endswith(("Operator", "Sensor", "TaskGroup"))


def _list_task_classes() -> Iterator[type]:
    info = get_provider_info()
    for module in (*info["operators"][0]["python-modules"], *info["sensors"][0]["python-modules"]):
        for name, entry in vars(import_module(module)).items():
            if name.startswith("KMeans") and inspect.isclass(entry) and entry.__module__ == module:
                yield entry


def parse_docstring(entry: Any) -> tuple[str, dict[str, str], list[str]]:
    """Return the text of a docstring, its `:param:` and `:ivar:` fields by name, and a line for each other field."""
    docstring = inspect.cleandoc(entry.__doc__ or "")
    parameters = {}
    notes = []
    for field, name, text in _DOCSTRING_FIELD.findall(docstring):
        text = " ".join(text.split())
        if field in ("param", "ivar"):
            parameters[name] = text
        else:
            notes.append(f"**Returns:** {text}" if field == "return" else f"**Raises** `{name}`: {text}")
    return _DOCSTRING_FIELD.sub("", docstring).strip(), parameters, notes


def list_arguments(entry: Any) -> dict[str, tuple[str, str]]:
    """Return the default and the description of each argument of `entry`, including inherited ones, by name."""
    if inspect.isclass(entry) and issubclass(entry, BaseModel):
        return _list_fields(entry)
    owners = _list_package_classes(entry) if inspect.isclass(entry) else [entry]
    descriptions: dict[str, str] = {}
    for owner in reversed(owners):
        descriptions |= parse_docstring(owner)[1]
    arguments = {}
    for owner in owners:
        function = vars(owner).get("__init__") if inspect.isclass(owner) else owner
        parameters = list(inspect.signature(function).parameters.values()) if function else []
        for parameter in parameters:
            description = descriptions.get(parameter.name, "").removesuffix(" Templated.")  # listed separately
            if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                if description and inspect.isfunction(entry):
                    arguments[parameter.name] = ("", description)
            elif parameter.name != "self":
                arguments.setdefault(parameter.name, (_format_default(parameter.default), description))
        if parameters and parameters[-1].kind is not inspect.Parameter.VAR_KEYWORD:
            break
    documented_order = [name for name in parse_docstring(entry)[1] if name in arguments]
    return {name: arguments[name] for name in (*documented_order, *arguments)}


def _list_attributes(result_class: type) -> dict[str, str]:
    if issubclass(result_class, BaseModel):
        return {name: description for name, (_, description) in _list_fields(result_class).items()}
    return parse_docstring(result_class)[1]


def _list_package_classes(entry: type) -> list[type]:
    return [base for base in entry.__mro__ if base.__module__.startswith("airflow_kmeans.")]


def _list_fields(model: type[BaseModel]) -> dict[str, tuple[str, str]]:
    descriptions = parse_docstring(model)[1]
    flat_names = {setting.path: setting.name for setting in list_flat_settings()}
    fields = {}
    for name, field in model.model_fields.items():
        if _is_internal(model, name):
            continue
        description = descriptions.get(name) or field.description or ""
        if choices := ", ".join(f"`{choice!r}`" for choice in _list_choices(field.annotation)):
            description += f" Choices: {choices}."
        flat_name = flat_names.get((model.__name__.lower(), name), name)
        if flat_name != name:
            description += f" The form and the command call it `{flat_name}`."
        default = inspect.Parameter.empty if field.is_required() else field.get_default(call_default_factory=True)
        fields[name] = (_format_default(default), description)
    return fields


def _list_choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for argument in get_args(annotation) for choice in _list_choices(argument)]


def _format_default(default: Any) -> str:
    if default is inspect.Parameter.empty:
        return "required"
    if default is DEFAULT_KS:
        return f"`{range(default[0], default[-1] + 1)}`"
    return f"`{type(default).__name__}()`" if isinstance(default, BaseModel) else f"`{default!r}`"


def _is_internal(owner: type, name: str) -> bool:
    return name.startswith(("_", "model_")) or name in INTERNAL_MEMBERS.get(owner.__name__, "").split()


def list_members(entry: Any) -> dict[str, Any]:
    """Return the public methods and properties that a class defines. Those of an Airflow class are for Airflow."""
    if not inspect.isclass(entry) or _is_airflow_class(entry):
        return {}
    return {
        name: member
        for name, member in vars(entry).items()
        if (inspect.isfunction(member) or isinstance(member, property | cached_property))
        and not _is_internal(entry, name)
    }


def render_entry(entry: Any, owner: type | None = None) -> str:
    """Return the Markdown section of a class or a function, or of a method of `owner`."""
    text, _, notes = parse_docstring(entry)
    name = entry.__name__
    is_exported = name in airflow_kmeans.__all__ and not owner
    is_result = inspect.isclass(entry) and _choose_page(entry) == "results"
    parts = [f"### {owner.__name__}.{name}" if owner else f"## {name}"]
    if is_exported:
        parts.append(f"`from airflow_kmeans import {name}`")
    elif not owner and (not is_result or issubclass(entry, Exception)):  # users receive a result, and never import it
        parts.append(f"`from {entry.__module__} import {name}`")
    if inspect.isfunction(entry):
        parts.append(f"```py\n{name}{_format_signature(entry)}\n```")
    parts.append(text)

    members = list_members(entry)
    properties = [(f"`{key}`", parse_docstring(value)[0]) for key, value in members.items() if not callable(value)]
    if is_result:
        attributes = _list_attributes(entry)
        properties = [(f"`{key}`", description) for key, description in attributes.items() if description] + properties
        if other_names := [f"`{key}`" for key, description in attributes.items() if not description]:
            notes.insert(0, f"**{'Other attributes' if properties else 'Attributes'}:** {', '.join(other_names)}")
    else:
        rows = [(f"`{key}`", *cells) for key, cells in list_arguments(entry).items()]
        parts.append(_render_table(("Argument", "Default", "Description"), rows))
    parts.append(_render_table(("Attribute", "Description"), properties))
    if template_fields := getattr(entry, "template_fields", ()):
        notes.insert(0, "**Templated:** " + ", ".join(f"`{field}`" for field in template_fields))
    methods = [render_entry(member, entry) for member in members.values() if callable(member) and is_exported]
    return "\n\n".join(filter(None, [*parts, *notes, *methods]))


def _format_signature(function: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def _render_table(headers: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    if not rows:
        return ""
    lines = [headers, ("---",) * len(headers), *rows]
    return "\n".join("| " + " | ".join(" ".join(cell.split()) for cell in line) + " |" for line in lines)


def render_commands() -> Iterator[str]:
    """Yield a Markdown section for each command, with the text of its `--help`."""
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        context = typer.Context(command, info_name=f"airflow-kmeans {name}", terminal_width=100)
        yield f"## {name}\n\n```text\n{command.get_help(context)}\n```"
