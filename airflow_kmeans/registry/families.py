"""Records each model family, and the outcome of the last run for each of its groups."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal, TypeVar

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.model.model import Model
from airflow_kmeans.record import Record
from airflow_kmeans.registry.schema import FAMILIES, GROUPS, NAMES
from airflow_kmeans.registry.store import FAMILY_SEPARATOR, Row, Store
from airflow_kmeans.registry.versions import build_name_condition, find_published_versions, load_versions
from airflow_kmeans.scans.groups import Group, parse_scan_key
from airflow_kmeans.spec import KMeansSpec

Item = TypeVar("Item")

#: The maximum number of groups in one statement, and of their models in memory.
PAGE_SIZE = 1000

GroupState = Literal["pending", "published", "too_small", "kept_back", "failed", "retired"]


class Family(Record):
    """
    The models that one spec has for the groups of its source.

    :param name: The spec's name.
    :param by: The columns whose values are the groups.
    :param types: The type of each of those columns.
    :param spec: The rendered spec of the last run that was neither a backfill nor a trial with `publish="never"`.
    :param run_group: The prefix of that run's ids.
    :param data_date: The latest date of the data of any run, if one had a date.
    :param previous_run_group: The `run_group` before that one, if any.
    """

    name: str
    by: tuple[str, ...]
    types: tuple[str, ...]
    spec: KMeansSpec
    run_group: str
    data_date: datetime | None = None
    previous_run_group: str | None = None

    def is_backfill(self, data_date: datetime | None) -> bool:
        """
        Compare a run with the family's latest.

        :param data_date: The date of the run's data, if it has one.
        :return: True if that is before the family's own.
        """
        return bool(data_date and self.data_date and data_date < self.data_date)


class GroupStatus(Group):
    """
    A group of a family, with the outcome of its last run.

    :param by: The columns whose values are the groups.
    :param types: The type of each of those columns.
    :param hex_values: The bytes of each of `values` as hexadecimal digits, or None for NULL.
    :param row_count: The number of rows in that run, usable or not.
    :param family: The family's name.
    :param name: The name of the group's model.
    :param state: "published"; "too_small" for fewer clusters than the spec's K, or none; "kept_back"; "failed" if no
        model could be fitted; "retired" if the group has vanished; or "pending" until its first fit ends.
    :param reason: The cause of any state but "published" and "pending".
    :param is_rejected: Whether the version is kept back for broken data or a limit. It is False under "too_small".
    :param k: The number of clusters of `version`, or 0.
    :param version: The version that the run stored, if any.
    :param published_version: The version that is published now, if any.
    :param drift: The share of the rows that `version` puts in another cluster than its predecessor, if it has one.
    :param run_group: The prefix of the run's ids.
    :param selection: A hash of the run's source and filter.
    """

    family: str
    name: str
    state: GroupState = "pending"
    reason: str | None = None
    is_rejected: bool = False
    k: int = 0
    version: int | None = None
    published_version: int | None = None
    drift: float | None = None
    run_group: str = ""
    selection: str = ""


def build_pending_status(group: Group, spec: KMeansSpec, run_group: str) -> GroupStatus:
    """Return the status of `group` before the run `run_group` of the family's `spec` has fitted it."""
    name = group.build_model_name(spec.name)
    selection = compute_selection_digest(spec)
    return GroupStatus(**dict(group), family=spec.name, name=name, run_group=run_group, selection=selection)


def compute_selection_digest(spec: KMeansSpec) -> str:
    """Return the `GroupStatus.selection` of the runs of `spec`."""
    return sql.compute_digest(spec.selection)


def split_into_pages(items: Sequence[Item], size: int = PAGE_SIZE) -> list[Sequence[Item]]:
    """Return consecutive slices of `items`, each of `size` at most."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def save_family(store: Store, family: Family) -> None:
    """Store `family`, replacing any earlier record of its name."""
    store.write(FAMILIES, {"name": family.name, "definition": family.model_dump_json()})


def list_families(store: Store, **equal: str) -> list[Family]:
    """Return the families whose columns have the values `equal`, by name."""
    rows = store.read(FAMILIES, "definition", where="1", tail="ORDER BY name", **equal)
    return [Family.model_validate_json(row["definition"]) for row in rows]


def find_family(store: Store, name: str) -> Family | None:
    """Return the family `name`, or None."""
    return next(iter(list_families(store, name=name)), None)


def save_group_statuses(store: Store, statuses: Sequence[GroupStatus]) -> None:
    """Store `statuses` in one insert."""
    columns = {column: "by" if column == "group_by" else column for column in GROUPS.fields}
    store.write(GROUPS, *({column: getattr(status, name) for column, name in columns.items()} for status in statuses))


def find_group(store: Store, model_name: str) -> GroupStatus | None:
    """Return the stored status of the group whose model is `model_name`, or None for a model of no family."""
    rows = store.read(GROUPS, "*", name=model_name) if FAMILY_SEPARATOR in model_name else []
    return _parse_status(rows[0]) if rows else None


def find_family_name(store: Store, model_name: str) -> str | None:
    """Return the name of the family that the model `model_name` belongs to, or None."""
    group = find_group(store, model_name)
    return group.family if group else None


def list_group_names(store: Store, family_name: str, *, includes_retired: bool = True) -> list[str]:
    """Return the model name of each group of a family, in ascending order."""
    where = "1" if includes_retired else "state != 'retired'"
    return [row["name"] for row in store.read(GROUPS, "name", where=where, tail="ORDER BY name", family=family_name)]


def build_family_condition(store: Store, family_name: str) -> str:
    """Return the SQL condition for the rows of a stored table that belong to the models of a family."""
    return f"name IN ({store.build_select(GROUPS, 'name', family=family_name)})"


def load_group_statuses(store: Store, names: Sequence[str]) -> list[GroupStatus]:
    """Return the current status of the groups whose models are `names`, by name."""
    rows = store.read(GROUPS, "*", where=build_name_condition(names), tail="ORDER BY name")
    return attach_published_versions(store, list(map(_parse_status, rows)))


def attach_published_versions(store: Store, statuses: Sequence[GroupStatus]) -> list[GroupStatus]:
    """Return `statuses` with the versions that are published now, which a user may have changed since their run."""
    published_versions = find_published_versions(store, [status.name for status in statuses])
    results = []
    for status in statuses:
        version = published_versions.get(status.name)
        is_overridden = version and (
            status.state == "retired" or (status.state, status.version) == ("kept_back", version)
        )
        changes = {"state": "published", "reason": None, "is_rejected": False} if is_overridden else {}
        results.append(status.replace(published_version=version, **changes))
    return results


def list_group_statuses(store: Store, family_name: str) -> list[GroupStatus]:
    """Return the current status of each group of a family, retired ones included, by model name."""
    pages = split_into_pages(list_group_names(store, family_name))
    return [status for names in pages for status in load_group_statuses(store, names)]


def load_named_models(store: Store, keys: Sequence[tuple[str, int]]) -> dict[str, Model]:
    """Return, by name, the versions `keys` that are not pruned, with their clusters' names. No name occurs twice."""
    where = f"{build_name_condition([name for name, _ in keys])} AND cluster_name != ''"
    cluster_names = {
        (row["name"], row["numbering"], row["cluster_id"]): row["cluster_name"]
        for row in store.read(NAMES, "*", where=where)
    }
    models = {}
    for (name, _), model in load_versions(store, keys).items():
        names = {id_: cluster_names.get((name, model.numbering, id_)) for id_ in model.cluster_ids}
        models[name] = model.replace(names={id_: text for id_, text in names.items() if text})
    return models


def _parse_status(row: Row) -> GroupStatus:
    return GroupStatus(**row, by=row["group_by"], hex_values=parse_scan_key(row["scan_key"]))
