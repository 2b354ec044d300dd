"""The trigger form of a DAG whose spec is entered at trigger time."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import Param
from pydantic import ValidationError

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.flat import Setting, build_spec_from_flat, list_flat_settings
from airflow_kmeans.spec import MAX_K, KMeansSpec, Query

if TYPE_CHECKING:
    from airflow.sdk import Context

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", str: "string"}
#: The enum value for a setting that is None.
_AUTOMATIC = "automatic"
#: The fields that come before the sections.
_TOP_LEVEL_FIELDS = ("source", "features", "k")
_ROWS_SECTION = "Name, rows and labels"
_SECTIONS = {
    **dict.fromkeys(("name", "query", "where", "id_column"), _ROWS_SECTION),
    **dict.fromkeys(("weight", "scaling", "missing", "outliers"), "Preparing the features"),
    **dict.fromkeys(("window", "refresh"), "Time window and publishing"),
    **dict.fromkeys(("database", "execution"), "Storage and limits"),
    **dict.fromkeys(("profile", "outlier_share"), "Report"),
}
_TITLES = {
    "name": "Model name",
    "source": "Table",
    "where": "Row filter",
    "moved_threshold": "Stop below",
    "weight": "Weight column",
    "missing": "Missing values",
    "init": "First centroids",
    "n_init": "Starts for each K",
    "choose_k": "Rule for K",
    "final": "Read with FINAL",
    "database": "Results database",
}
_DESCRIPTIONS = {
    "name": "Each run adds a version of it. By default the table's name.",
    "source": "A table, view or Distributed table, as table or database.table.",
    "features": 'The columns to cluster by. A position on the globe is {"longitude": "lon", "latitude": "lat"}.',
}
_K_FIELDS = {
    "k_min": (2, "Smallest K", "The fewest clusters to try."),
    "k_max": (10, "Largest K", "The most clusters to try. For one fixed K, make the two equal."),
}
_QUERY = Setting("query", ("query",), "A SELECT to cluster in place of the table.", None, str, (), False)


def form_params(**defaults: Any) -> dict[str, Param]:
    """
    Build a DAG's `params`, with a field for each setting. `k` becomes `k_min` and `k_max`.

    :param defaults: Default values by field name.
    :return: A `Param` for each field, by name.
    :raises KMeansError: If a key of `defaults` is not a field.
    """
    params = {}
    settings = {setting.name: setting for setting in (*list_flat_settings(), _QUERY)}
    for setting in sorted(
        settings.values(),
        key=lambda setting: (setting.name not in _TOP_LEVEL_FIELDS, _get_section(setting) != _ROWS_SECTION),
    ):
        if setting.name == "k":
            for name, (default, title, description) in _K_FIELDS.items():
                params[name] = Param(
                    defaults.pop(name, default), description, title=title, type="integer", minimum=1, maximum=MAX_K
                )
        else:
            params[setting.name] = _build_param(setting, defaults.pop(setting.name, setting.default))
    if defaults:
        raise KMeansError(f"The form has no setting {next(iter(defaults))!r}. It has {', '.join(params)}.")
    return params


def _get_section(setting: Setting) -> str:
    return _ROWS_SECTION if setting.name in _TOP_LEVEL_FIELDS else _SECTIONS.get(setting.path[0], "Algorithm")


def _get_title(name: str) -> str:
    return _TITLES.get(name, name.replace("_", " ").capitalize())


def _build_param(setting: Setting, default: Any) -> Param:
    json_type = _JSON_TYPES[setting.value_type]
    is_optional = setting.default is None and setting.name != "features"
    schema: dict[str, Any] = {
        "type": [json_type, "null"] if is_optional else json_type,
        "title": _get_title(setting.name),
        "description": _DESCRIPTIONS.get(setting.name, setting.description),
    }
    if json_type == "array":
        schema["description"] += " One on each line, or with commas between them."
    if setting.choices and setting.open_ended:
        schema["examples"] = list(setting.choices)
    elif setting.choices:
        choices = [_AUTOMATIC, *setting.choices] if is_optional else list(setting.choices)
        schema |= {"type": json_type, "enum": choices}
        default = default or _AUTOMATIC
    if setting.name not in _TOP_LEVEL_FIELDS:
        schema["section"] = _get_section(setting)
    if setting is _QUERY:
        schema["format"] = "multiline"
    return Param(**schema) if default is None and not is_optional else Param(default, **schema)


def spec_from_params(context: Context) -> KMeansSpec:
    """
    Build a spec from the submitted form. Pass this function as a task group's `spec`.

    :param context: The task's context, whose `params` come from `form_params`.
    :return: The validated spec.
    :raises KMeansError: If a field is invalid. The message uses the form's labels.
    """
    params: dict[str, Any] = {
        name: value.strip() if isinstance(value, str) else value for name, value in context["params"].items()
    }
    params |= {
        setting.name: None
        for setting in list_flat_settings()
        if setting.choices and params.get(setting.name) == _AUTOMATIC
    }
    if params["k_min"] > params["k_max"]:
        raise KMeansError(f"The smallest K ({params['k_min']}) is above the largest ({params['k_max']}).")
    name, table, query = (params.get(field) or "" for field in ("name", "source", "query"))
    if query and not name:
        raise KMeansError(f"A query needs a model name. Give one under {_ROWS_SECTION!r}.")
    if not (query or table):
        raise KMeansError("Give the table to cluster.")
    params |= {
        "name": name or table.rpartition(".")[2].strip("`"),
        "source": Query(sql=query) if query else table,
        "k": range(params["k_min"], params["k_max"] + 1),
    }
    try:
        return build_spec_from_flat(params)
    except KMeansError as error:
        validation_error = error.__context__
        if not isinstance(validation_error, ValidationError):
            raise
        messages = [_format_problem(validation_error.title, problem) for problem in validation_error.errors()]
        # No message means an error inside a JSON value, whose keys are the spec's own names.
        raise KMeansError(" ".join(messages) if all(messages) else str(error)) from None


def _format_problem(class_name: str, problem: Any) -> str:
    """Return a validation problem of a settings class in terms of the form's labels, or "" if it has no field."""
    parent = () if class_name == KMeansSpec.__name__ else (class_name.lower(),)
    settings = {setting.path[-1]: setting for setting in list_flat_settings() if setting.path[:-1] == parent}
    message = str(problem["ctx"]["error"]) if problem["type"] == "value_error" else problem["msg"]
    if settings and not problem["loc"]:  # a conflict between fields, which the message names outside quotes
        titles = {name: repr(_get_title(setting.name)) for name, setting in settings.items()}
        titles = {name: title for name, title in titles.items() if name not in ("algorithm", "features", "name", "k")}
        message = re.sub(r"'[^']*'|\w+", lambda token: titles.get(token[0], token[0]), message)
        return f"The form's fields conflict: {message}."
    if not settings or problem["loc"][0] not in settings:
        return ""
    label = _format_label(settings[problem["loc"][0]])
    return f"Fill in {label}." if problem["type"] in ("missing", "too_short") else f"{label}: {message}."


def _format_label(setting: Setting) -> str:
    if setting.name == "k":
        return " and ".join(repr(title) for _, title, _ in _K_FIELDS.values())
    title = repr(_get_title(setting.name))
    return title if setting.name in _TOP_LEVEL_FIELDS else f"{title} under {_get_section(setting)!r}"
