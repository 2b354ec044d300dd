"""Prints model families and their groups."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_kmeans.cli.display import create_console, create_table, escape_control_characters, print_json, print_model
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.pipeline.groups import GroupModels
from airflow_kmeans.registry.families import GroupStatus
from airflow_kmeans.report.group_list import count_states, sort_groups
from airflow_kmeans.scans.groups import GroupKey

_MAX_PRINTED_MODELS = 20
_MAX_PRINTED_GROUPS = 200
_INTERNAL_FIELDS = {"types", "hex_values", "run_group", "selection"}


def print_families(statuses_by_family: Mapping[str, Sequence[GroupStatus]]) -> None:
    """Print a row for each family, with the number of its groups in each state."""
    table = create_table("family", "groups", text_columns=2)
    for name, statuses in statuses_by_family.items():
        table.add_row(escape_control_characters(name), _format_state_counts(statuses))
    create_console().print(table)


def print_group_statuses(statuses: Sequence[GroupStatus], as_json: bool) -> None:
    """Print a table of the groups, with those that need attention first, and the reasons for their states."""
    if as_json:
        print_json(list(map(_convert_to_dict, statuses)))
        return
    printed = sort_groups(statuses)[:_MAX_PRINTED_GROUPS]
    table = create_table("name", "state", "rows", "K", "drift", "published version", text_columns=2)
    for status in printed:
        drift = "" if status.drift is None else f"{status.drift:.1%}"
        numbers = (f"{status.row_count:,}", str(status.k or ""), drift, str(status.published_version or ""))
        table.add_row(escape_control_characters(status.name), status.state, *numbers)
    create_console().print(table)
    print(f"\nGroups: {_format_state_counts(statuses)}.")
    if len(statuses) > len(printed):
        print(f"The first {len(printed)} are listed. --json lists all.")
    for status in printed:
        if status.reason:
            print(escape_control_characters(f"{status.name}: {status.reason}"))


def print_fitted_groups(
    by: Sequence[str], models: GroupModels, failures: Mapping[GroupKey, KMeansError], as_json: bool
) -> None:
    """Print the result of a fit by the columns `by`: the table of groups, after the models if they are few."""
    statuses = list(models.statuses.values())
    if as_json:
        print_json(
            {
                "group_by": by[0] if len(by) == 1 else by,
                "models": [{"value": key, **model.to_dict()} for key, model in models.items()],
                "failures": [{"value": key, "error": str(error)} for key, error in failures.items()],
                "groups": list(map(_convert_to_dict, statuses)),
            }
        )
        return
    for model in models.values() if len(models) <= _MAX_PRINTED_MODELS else ():
        print_model(model, warnings_logged=True)
        print()
    print_group_statuses(statuses, as_json=False)


def _convert_to_dict(status: GroupStatus) -> dict[str, Any]:
    return {"value": status.key, **status.model_dump(mode="json", exclude=_INTERNAL_FIELDS)}


def _format_state_counts(statuses: Sequence[GroupStatus]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in count_states(statuses).items())
