"""Publishes a version, rolls one back, retires one, or records why one is kept back."""

import shlex
import uuid
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from airflow_kmeans.clickhouse.leases import Lease
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.model.model import Model
from airflow_kmeans.registry.label_history import (
    choose_valid_from,
    end_label_history,
    get_history_view_name,
    write_label_changes,
)
from airflow_kmeans.registry.name_state import NameState, load_state_for_update
from airflow_kmeans.registry.publications import Action, Publication, get_default_actor
from airflow_kmeans.registry.schema import MODELS, PUBLISHED
from airflow_kmeans.registry.store import Row, Store
from airflow_kmeans.registry.versions import build_not_found_error, load_model, save_hold
from airflow_kmeans.registry.views import switch_views

_MAX_HISTORY_LENGTH = 1000
# Every run reads and writes the records of all groups. A label history needs all of its own.
_MAX_GROUP_RECORD_COUNT = 100


def publish_version(store: Store, lease: Lease, state: NameState, model: Model) -> Model:
    """
    Publish `model` for its own run, and return it. Publishing the published version only renews its views.

    :param state: The name's state, from `load_state_for_update` under `lease`.
    :raises KMeansError: If the version is pruned or its labels are incomplete.
    """
    reason = "The run kept the clusters." if model.clusters_kept else "The run fitted the clusters."
    publication = _build_publication(store, state, model, "run", None, reason)
    _move_pointer(store, lease, state, model, state.stack, publication)
    if state.versions[model.version].is_kept_back and model.version not in state.history:
        # An earlier attempt of the run kept it back, and this one has revised that decision.
        store.update(MODELS, {"kept_back": "NULL"}, name=model.name, version=model.version)
    return model.replace(published=True, kept_back=None)


def publish_manually(
    store: Store, name: str, version: int, *, actor: str | None = None, reason: str | None = None
) -> Model:
    """Run `Registry.publish` on an open `store`, with the same arguments, result and errors."""
    model = load_model(store, name, version)
    with store.acquire_lease(name) as lease:
        state = load_state_for_update(store, model, model)
        publication = _build_publication(store, state, model, "publish", actor, reason)
        _move_pointer(store, lease, state, model, state.stack, publication)
    return model.replace(published=True)


def roll_back(store: Store, name: str, *, actor: str | None = None, reason: str | None = None) -> Model:
    """Run `Registry.roll_back` on an open `store`, with the same arguments, result and errors."""
    published = load_model(store, name)
    with store.acquire_lease(name) as lease:
        state = load_state_for_update(store, published, published)
        stored_versions = set(state.stored_versions)
        earlier_versions = [version for version in state.stack[:-1] if version in stored_versions]
        if not earlier_versions:
            current_version = state.stack[-1] if state.stack else published.version
            raise KMeansError(
                f"No stored version of {name!r} was published before version {current_version}. "
                "Publish one by its number."
            )
        model = state.load_model(store, earlier_versions[-1])
        publication = _build_publication(store, state, model, "rollback", actor, reason)
        _move_pointer(store, lease, state, model, earlier_versions, publication)
    return model.replace(published=True)


def renew_views(store: Store, lease: Lease, state: NameState, published: Model, *, creates_all: bool = False) -> None:
    """Renew the views of the `published` version. With `creates_all`, a group gets those that it lacks."""
    _move_pointer(store, lease, replace(state, family=None) if creates_all else state, published, state.stack, None)


def retire_version(store: Store, lease: Lease, state: NameState, published: Model, reason: str) -> None:
    """Leave the name of `published` without a published version, until a run or a user publishes one."""
    publication = _build_publication(store, state, published, "retire", None, reason)
    assert publication
    if _has_label_history(state):
        end_label_history(store, lease, published, publication)
    store.write(PUBLISHED, _build_pointer(state, 0, state.stack, publication))


def keep_back(store: Store, state: NameState, model: Model, reason: str) -> Model:
    """Store the `reason` why `model` is not published, with the command that publishes it anyway, and return it."""
    name_arguments = ["--", model.name] if model.name.startswith("-") else [model.name]
    command = ["airflow-kmeans", "publish", "--database", model.database, *name_arguments, str(model.version)]
    model = model.replace(kept_back=f"{reason} To publish it anyway: {shlex.join(command)}", published=False)
    if status := state.versions.get(model.version):
        save_hold(store, model, is_labeled=status.is_labeled)
    return model


def _build_publication(
    store: Store, state: NameState, model: Model, action: Action, actor: str | None, reason: str | None
) -> Publication | None:
    """Return the record of publishing `model`, or None if it is published already."""
    for parameter, value in {"actor": actor, "reason": reason}.items():
        if not isinstance(value, str | None):
            raise KMeansError(f"{parameter} must be a string or None, not {value!r}.")
    previous_version = state.published_version
    if previous_version == model.version and action != "retire":
        return None
    last = _parse_last_publication(state)
    now = datetime.now(UTC)
    return Publication(
        id=uuid.uuid4().hex,
        name=model.name,
        sequence=last.sequence + 1 if last else 1,
        version=model.version,
        previous_version=previous_version,
        action=action,
        actor=actor or get_default_actor(store),
        reason=reason,
        published_at=now,
        valid_from=choose_valid_from(model.data_date, _find_valid_from(store, state), now),
        tags=dict(store.db.tags),
    )


def _parse_last_publication(state: NameState) -> Publication | None:
    return Publication.model_validate_json(state.publication_records[-1]) if state.publication_records else None


def _find_valid_from(store: Store, state: NameState) -> datetime | None:
    """Return the time from which the published version is valid, or None if there is none."""
    if last := _parse_last_publication(state):
        return last.valid_from
    published = state.load_published(store)  # formats 1 and 2 recorded no publication
    return choose_valid_from(published.data_date, None, published.created_at) if published else None


def _move_pointer(
    store: Store, lease: Lease, state: NameState, model: Model, stack: Sequence[int], publication: Publication | None
) -> None:
    """Write the one row that all the views follow, with `model` on top of `stack` and `publication` appended."""
    status = state.versions.get(model.version)
    if not status:
        raise build_not_found_error(store, model.name, model.version)
    if model.spec.id_column and not status.is_labeled:
        raise KMeansError(f"Version {model.version} of {model.name!r} has no complete labels. Finish its run first.")
    pointer = _build_pointer(state, model.version, stack, publication)
    assert state.catalog
    if state.family and not state.catalog.has_views(model.name):
        lease.check()
        store.write(PUBLISHED, pointer)
        return
    store.flush(MODELS)
    last_published = state.load_published(store)
    if not state.family or _has_label_history(state):
        published = None if state.is_retired else last_published
        write_label_changes(store, lease, published, _find_valid_from(store, state), model, publication)
    with switch_views(store, lease, last_published, model, state.catalog):
        lease.check()
        store.write_now(PUBLISHED, pointer)


def _build_pointer(state: NameState, version: int, stack: Sequence[int], publication: Publication | None) -> Row:
    """Return the row that publishes `version`, or none if that is 0."""
    history = list(state.history)
    records = list(state.publication_records)
    if publication:
        records.append(publication.model_dump_json())
    if publication and version:
        history.append(version)
    if state.family and len(records) > _MAX_GROUP_RECORD_COUNT and not _has_label_history(state):
        records = records[-_MAX_GROUP_RECORD_COUNT:]
    return {
        "name": state.name,
        "version": version,
        "earlier_versions": [earlier for earlier in stack if earlier != version][-_MAX_HISTORY_LENGTH:],
        "history": history[-_MAX_HISTORY_LENGTH:],
        "publications": records,
    }


def _has_label_history(state: NameState) -> bool:
    assert state.catalog
    return get_history_view_name(state.name) in state.catalog.comments
