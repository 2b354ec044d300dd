"""The spec as one flat list of simple settings, for the DAG's form and the command's options."""

import json
import re
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.spec import KMeansSpec, Settings

# A nested setting keeps its field name, except where that would be ambiguous.
_FLAT_NAMES: dict[tuple[str, ...], str] = {
    ("outliers", "action"): "outliers",
    ("outliers", "quantile"): "outlier_quantile",
    ("outliers", "margin"): "outlier_margin",
    ("window", "column"): "time_column",
    ("profile", "columns"): "profile_columns",
}


@dataclass(frozen=True)
class Setting:
    """
    One setting of the spec, as a form field or a command option.

    :param path: The field names that lead to it from `KMeansSpec`.
    :param value_type: bool, int, float, list (of names) or str.
    :param choices: Its literal values. If `open_ended`, it also accepts other text.
    """

    name: str
    path: tuple[str, ...]
    description: str
    default: Any
    value_type: type
    choices: tuple[str, ...]
    open_ended: bool


def list_flat_settings(model: type[Settings] = KMeansSpec, parent: tuple[str, ...] = ()) -> Iterator[Setting]:
    """Yield the user-facing settings of `model`, recursively. `parent` is the path of `model` in the spec."""
    for name, field in model.model_fields.items():
        path = (*parent, name)
        members = list(_list_union_members(field.annotation))
        if name in ("file", "file_options", "missing_text", "template"):  # the command and the operators set them
            continue
        if field.description is None:
            yield from list_flat_settings(members[0], path)
            continue
        choices = tuple(choice for member in members if get_origin(member) is Literal for choice in get_args(member))
        value_type: type = str
        if name in ("features", "columns"):
            value_type = list
        elif members[0] in (bool, int, float):
            value_type = members[0]
        default = None if field.is_required() or isinstance(field.default, tuple) else field.default
        yield Setting(
            _FLAT_NAMES.get(path, name), path, field.description, default, value_type, choices, len(members) > 1
        )


def _list_union_members(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from _list_union_members(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, types.UnionType):
        for member in get_args(annotation):
            if member is not type(None):
                yield from _list_union_members(member)
    else:
        yield annotation


def build_spec_from_flat(values: Mapping[str, Any]) -> KMeansSpec:
    """
    Return the spec for `values`, keyed by setting name. Empty values keep their defaults.

    JSON text is parsed into an object such as a `Feature`.
    :raises KMeansError: If a value is invalid.
    """
    nested: dict[str, Any] = {}
    for setting in list_flat_settings():
        value = values.get(setting.name)
        if value is None or value in ("", [], ()):
            continue
        if setting.value_type is list:
            value = split_names(value)
        elif setting.name == "distance" and isinstance(value, str) and re.match(r"[^{]*\{(point|centroid)\}", value):
            value = {"sql": value}
        elif setting.open_ended:
            value = _parse_if_json(value)
        *parents, name = setting.path
        section = nested.setdefault(parents[0], {}) if parents else nested
        section[name] = value
    return KMeansSpec(**nested)


def split_names(names: Any) -> list[Any]:
    """Return the names in a text or in a list of texts, which commas separate. A name in JSON may hold commas."""
    if isinstance(names, list | tuple):
        return [name for item in names for name in split_names(item)]
    if not isinstance(names, str):
        return [] if names is None else [names]
    if re.match(r'\s*\[\s*["{]', names):
        return list(_parse_json(names))
    if re.match(r'\s*\{\s*"', names):
        return list(_parse_json(f"[{names}]"))
    return [name.strip() for name in re.split("[,\n]", names) if name.strip()]


def _parse_if_json(value: Any) -> Any:
    return _parse_json(value) if isinstance(value, str) and re.match(r'\s*(\{\s*"|\[\s*[-\d[])', value) else value


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise KMeansError(f"{text!r} starts like JSON but is not valid: {error}.") from None
