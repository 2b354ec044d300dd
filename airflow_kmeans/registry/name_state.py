"""Reads what a fit or a publish needs to know about model names in one statement."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

from airflow_kmeans.model.drift import Move
from airflow_kmeans.model.model import Model
from airflow_kmeans.registry import runs, views
from airflow_kmeans.registry.families import find_family
from airflow_kmeans.registry.group_labels import count_group_moves
from airflow_kmeans.registry.labels import count_moves, have_comparable_labels
from airflow_kmeans.registry.schema import CLUSTERS, GROUPS, MODELS, NAMES, PUBLISHED, Table
from airflow_kmeans.registry.store import FAMILY_SEPARATOR, Row, Store, Subquery
from airflow_kmeans.registry.versions import (
    VersionKey,
    build_model_subqueries,
    build_name_condition,
    load_versions,
    parse_models,
    read_model,
)


class VersionStatus(NamedTuple):
    """The columns of a version's row that do not need its model."""

    run_id: str
    is_labeled: bool = False
    is_kept_back: bool = False


@dataclass(frozen=True)
class NameState:
    """
    What was stored under `name` when it was read. It stays current only while the lease on `name` is held.

    :param stack: The published versions in order, without those that were rolled back.
    :param history: The same with those. The last one is published now, unless `is_retired`.
    :param is_retired: The name's group has vanished, so no version is published.
    :param versions: The status of every version that is not pruned.
    :param next_version: A version number that the name has never used.
    :param next_cluster_id: The lowest id above all that the name has used.
    :param cluster_names: The users' names by numbering and cluster id.
    :param models: The versions that `load_model` need not read again.
    :param has_orphan_clusters: A run died after storing clusters for `next_version`.
    :param catalog: The existing views and the source's columns. Only `load_state_for_update` reads them.
    :param publication_records: The JSON of each `Publication`. Only `load_state_for_update` reads them.
    :param family: The family of which the name is a group. Only `load_state_for_update` reads it.
    :param has_later_family_run: The name has no published version, and its family has had a run on later data than
        the model that was given to `load_state_for_update`.
    :param label_moves: By old and new version, what `count_moves` need not query again.
    """

    name: str
    stack: Sequence[int] = ()
    history: Sequence[int] = ()
    is_retired: bool = False
    versions: Mapping[int, VersionStatus] = field(default_factory=dict)
    next_version: int = 1
    next_cluster_id: int = 0
    cluster_names: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    models: Mapping[int, Model] = field(default_factory=dict)
    has_orphan_clusters: bool = False
    catalog: views.ViewCatalog | None = None
    publication_records: Sequence[str] = ()
    family: str | None = None
    has_later_family_run: bool = False
    label_moves: Mapping[tuple[int, int], tuple[Move, ...]] = field(default_factory=dict)

    @property
    def published_version(self) -> int | None:
        """The version that readers see, if any."""
        return self.history[-1] if self.history and not self.is_retired else None

    @property
    def stored_versions(self) -> list[int]:
        """The versions that are not pruned, in ascending order."""
        return sorted(self.versions)

    def attach_names(self, model: Model) -> Model:
        """Return `model` with the names that its clusters have."""
        names = self.cluster_names.get(model.numbering, {})
        return model.replace(names={id_: names[id_] for id_ in model.cluster_ids if id_ in names})

    def with_new_version(self, model: Model) -> "NameState":
        """Return the state after `model` has been stored as `next_version`."""
        return replace(
            self,
            versions={**self.versions, model.version: VersionStatus(model.run_id)},
            next_version=model.version + 1,
            next_cluster_id=max(self.next_cluster_id, max(model.cluster_ids) + 1),
            models={**self.models, model.version: model},
            has_orphan_clusters=False,
        )

    def load_model(self, store: Store, version: int) -> Model:
        """Return `version` from `models`, or else read it from `store`."""
        model = self.models.get(version) or read_model(store, self.name, version)
        return self.attach_names(model).replace(published=version == self.published_version)

    def load_published(self, store: Store) -> Model | None:
        """Return the published version, or None. For a retired group it is the one that was published last."""
        return self.load_model(store, self.history[-1]) if self.history else None

    def load_latest(self, store: Store) -> Model | None:
        """Return the newest version that is not pruned, or None."""
        versions = self.stored_versions
        return self.load_model(store, versions[-1]) if versions else None

    def count_moves(self, store: Store, old: Model, new: Model) -> tuple[Move, ...]:
        """Return the moves of ids between two versions from `label_moves`, or else query them."""
        if not have_comparable_labels(old, new):
            return ()
        moves = self.label_moves.get((old.version, new.version))
        return count_moves(store, old, new) if moves is None else moves


def load_states(
    store: Store, names: Collection[str], *, ends_dead_runs: bool = False, with_models: bool = True
) -> dict[str, NameState]:
    """
    Return the state of each of `names`.

    :param ends_dead_runs: Also find the dead runs of any name in the same statement, and end them.
    :param with_models: Load the published version into `models`. Without one, load the two newest.
    """
    store.create()
    subqueries = _build_subqueries(store, names)
    if with_models:
        pointers = store.build_select(PUBLISHED, "name, history[-1]", where=build_name_condition(names))
        subqueries |= build_model_subqueries(store, f"(name, version) IN ({pointers})")
    results = runs.sweep_dead_runs(store, subqueries) if ends_dead_runs else store.read_together(subqueries)
    states = _parse_states(names, results)
    if not with_models:
        return states
    return _add_models(states, parse_models(store, results) | _load_unpublished(store, states, {}))


def load_state_for_update(store: Store, model: Model, *loaded: Model | None) -> NameState:
    """Run `load_states_for_update` for the name of one `model`."""
    return load_states_for_update(store, [model], loaded)[model.name]


def load_states_for_update(
    store: Store, models: Sequence[Model], loaded: Sequence[Model | None]
) -> dict[str, NameState]:
    """
    Return the state of each name of `models`, with all that storing and publishing them needs. Hold their lease.

    :param loaded: Stored versions of those names that need not be read again.
    """
    store.create()
    names = [model.name for model in models]
    where = build_name_condition(names)
    subqueries = _build_subqueries(store, names, "publications") | views.build_catalog_subqueries(store, models)
    subqueries["cluster_versions"] = _build_aggregate_subquery(store, CLUSTERS, where, last_version="max(version)")
    if any(FAMILY_SEPARATOR in name for name in names):
        subqueries["groups"] = store.build_subquery(GROUPS, "name", "family", where=where)
    results = store.read_together(subqueries)
    catalog = views.parse_catalog(models[0], results)
    cluster_versions = {row["name"]: row["last_version"] for row in results["cluster_versions"]}
    records = {row["name"]: row["publications"] for row in results["pointers"]}
    families = {row["name"]: row["family"] for row in results.get("groups", ())}
    states = {
        name: replace(
            state,
            has_orphan_clusters=cluster_versions.get(name, 0) >= state.next_version,
            catalog=catalog,
            publication_records=records.get(name, ()),
            family=families.get(name),
        )
        for name, state in _parse_states(names, results).items()
    }
    known_models = {(model.name, model.version): model for model in loaded if model}
    states = _add_models(states, known_models | _load_unpublished(store, states, known_models))
    return _add_label_moves(store, _mark_backfills(store, states, models), models)


def _build_subqueries(store: Store, names: Collection[str], *pointer_columns: str) -> dict[str, Subquery]:
    where = build_name_condition(names)
    return {
        "pointers": store.build_subquery(
            PUBLISHED, "name", "version", "earlier_versions", "history", *pointer_columns, where=where
        ),
        "versions": store.build_subquery(
            MODELS,
            "name",
            "version",
            "run_id",
            "labelled",
            is_kept_back="kept_back IS NOT NULL",
            where=f"{where} AND NOT pruned",
        ),
        "maximums": _build_aggregate_subquery(
            store, MODELS, where, last_version="max(version)", last_cluster_id="max(arrayMax(cluster_ids))"
        ),
        "names": store.build_subquery(
            NAMES, "name", "numbering", "cluster_id", "cluster_name", where=f"{where} AND cluster_name != ''"
        ),
    }


def _build_aggregate_subquery(store: Store, table: Table, where: str, **aggregates: str) -> Subquery:
    """Return the subquery for the `aggregates` of each name's rows in `table` that meet `where`."""
    select_list = ", ".join(f"{aggregate} AS {alias}" for alias, aggregate in aggregates.items())
    rows = f"{store.build_select(table, f'name, {select_list}', where=where)} GROUP BY name"
    return Subquery(
        {column: column for column in ("name", *aggregates)}, lambda arrays: f"SELECT {arrays} FROM ({rows})"
    )


def _parse_states(names: Collection[str], results: Mapping[str, list[Row]]) -> dict[str, NameState]:
    fields: dict[str, dict[str, Any]] = {name: {"versions": {}, "cluster_names": {}} for name in names}
    for row in results["names"]:
        cluster_names = fields[row["name"]]["cluster_names"].setdefault(row["numbering"], {})
        cluster_names[row["cluster_id"]] = row["cluster_name"]
    for row in results["versions"]:
        status = VersionStatus(row["run_id"], bool(row["labelled"]), bool(row["is_kept_back"]))
        fields[row["name"]]["versions"][row["version"]] = status
    for row in results["maximums"]:
        fields[row["name"]] |= {"next_version": row["last_version"] + 1, "next_cluster_id": row["last_cluster_id"] + 1}
    for row in results["pointers"]:
        stack = [version for version in (*row["earlier_versions"], row["version"]) if version]
        fields[row["name"]] |= {"stack": stack, "history": row["history"], "is_retired": not row["version"]}
    return {name: NameState(name, **fields[name]) for name in names}


def _load_unpublished(
    store: Store, states: Mapping[str, NameState], known_keys: Collection[VersionKey]
) -> dict[VersionKey, Model]:
    """Load the versions among which `find_predecessor` chooses for the names that were never published."""
    keys = [
        (name, version) for name, state in states.items() if not state.history for version in state.stored_versions[-2:]
    ]
    return load_versions(store, [key for key in keys if key not in known_keys])


def _add_models(states: Mapping[str, NameState], models: Mapping[VersionKey, Model]) -> dict[str, NameState]:
    models_by_name: defaultdict[str, dict[int, Model]] = defaultdict(dict)
    for (name, version), model in models.items():
        models_by_name[name][version] = model
    return {name: replace(state, models=models_by_name[name]) for name, state in states.items()}


def _mark_backfills(store: Store, states: dict[str, NameState], models: Sequence[Model]) -> dict[str, NameState]:
    """Set `has_later_family_run`, with a query for each family at most."""
    load_family = cache(partial(find_family, store))
    for model in models:
        state = states[model.name]
        if state.family and model.data_date and not state.published_version:
            family = load_family(state.family)
            states[model.name] = replace(
                state, has_later_family_run=bool(family and family.is_backfill(model.data_date))
            )
    return states


def _add_label_moves(store: Store, states: dict[str, NameState], models: Sequence[Model]) -> dict[str, NameState]:
    """Add the moves from each group's published version to its one in `models`, with a query for each family."""
    pairs_by_family: defaultdict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
    for model in models:
        state = states[model.name]
        published = state.models.get(state.history[-1]) if state.history else None
        if not (state.family and published and published.version != model.version):
            continue
        statuses = (state.versions.get(version) for version in (published.version, model.version))
        if have_comparable_labels(published, model) and all(status and status.is_labeled for status in statuses):
            pairs_by_family[state.family][model.name] = published.version, model.version
    for family, pairs in pairs_by_family.items():
        for name, moves in count_group_moves(store, family, pairs).items():
            states[name] = replace(states[name], label_moves={pairs[name]: moves})
    return states
