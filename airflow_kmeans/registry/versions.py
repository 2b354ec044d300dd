"""Saves and loads the versions of each name."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.model.model import Model
from airflow_kmeans.registry.migrations import migrate_model
from airflow_kmeans.registry.schema import CLUSTERS, FAMILIES, FLOWS, MODELS, NAMES, PUBLISHED
from airflow_kmeans.registry.store import Row, Store, Subquery

#: A model's name and a version number.
VersionKey = tuple[str, int]

_NOT_IN_DETAILS = {"scaled_centroids", "names", "published", "kept_back"}


def build_name_condition(names: Collection[str]) -> str:
    """Return the SQL condition for the rows of the models `names`."""
    return f"name IN {sql.format_strings(names)}"


def build_versions_condition(keys: Collection[VersionKey], name_column: str = "name") -> str:
    """Return the SQL condition for the rows of the versions `keys`."""
    pairs = ", ".join(f"({sql.quote_string(name)}, {version})" for name, version in keys)
    return f"({name_column}, version) IN ({pairs})" if keys else "0"


def save_models(store: Store, models: Sequence[Model]) -> None:
    """Store `models` as new versions. The models table is written last, so a version exists only once it is whole."""
    models = [_remove_source_texts(model) for model in models]
    store.write(CLUSTERS, *(row for model in models for row in _build_cluster_rows(model)))
    store.write(FLOWS, *(row for model in models for row in _build_flow_rows(model)))
    store.write(MODELS, *map(_build_model_row, models))


def delete_clusters(store: Store, name: str, version: int) -> None:
    """Delete what a run that died inside `save_models` left of `version`."""
    store.delete(FLOWS, name=name, version=version)  # first, since only the clusters reveal such a run
    store.delete(CLUSTERS, name=name, version=version)


def _build_cluster_rows(model: Model) -> list[Row]:
    topics = [model.topics.get(id_) for id_ in model.cluster_ids]
    columns = {
        "cluster_id": model.cluster_ids,
        "size": model.sizes,
        "sse": model.costs,
        "centroid": model.centroids.tolist(),
        "scaled_centroid": model.scaled_centroids.tolist(),
        "parameters": model.labeller.build_stored_vectors(),
        "topic_words": [topic.words if topic else [] for topic in topics],
        "typical_texts": [topic.texts if topic else [] for topic in topics],
    }
    key = {"name": model.name, "version": model.version, "numbering": model.numbering}
    return [key | dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _build_model_row(model: Model) -> Row:
    return {column: getattr(model, column) for column in MODELS.fields if hasattr(model, column)} | {
        "window_start": model.period and model.period.start,
        "window_end": model.period and model.period.end,
        "reason": model.choice.reason,
        "labelled": False,
        "pruned": False,
        "details": model.model_dump_json(exclude=_NOT_IN_DETAILS),
    }


def save_hold(store: Store, model: Model, *, is_labeled: bool) -> None:
    """Store the `kept_back` and the `hold_cause` of a stored version. Hold the lease on its name."""
    store.write(MODELS, _build_model_row(_remove_source_texts(model)) | {"labelled": is_labeled})


def save_drift(store: Store, model: Model) -> None:
    """Replace the drift of a stored version."""
    store.delete(FLOWS, name=model.name, version=model.version)
    store.write(FLOWS, *_build_flow_rows(model))
    details = sql.quote_string(_remove_source_texts(model).model_dump_json(exclude=_NOT_IN_DETAILS))
    store.update(MODELS, {"details": details}, name=model.name, version=model.version)


def _remove_source_texts(model: Model) -> Model:
    """Return the model without typical texts, unless its spec sets `show_rows`. Every reader of a model sees them."""
    if model.spec.profile.show_rows:
        return model
    return model.replace(topics={id_: topic.replace(texts=[]) for id_, topic in model.topics.items()})


def _build_flow_rows(model: Model) -> list[Row]:
    if not model.drift:
        return []
    key = {"name": model.name, "version": model.version, "from_version": model.drift.against_version}
    return [
        key | {"from_cluster": -1 if flow.source is None else flow.source, "to_cluster": flow.target, "rows": flow.rows}
        for flow in model.drift.flows
    ]


def load_publication_history(store: Store, name: str) -> list[int]:
    """Return the versions in the order in which they were published, rollbacks included."""
    rows = store.read(PUBLISHED, "history", name=name)
    return rows[0]["history"] if rows else []


def find_published_version(store: Store, name: str) -> int | None:
    """Return the published version of `name`, or None."""
    return find_published_versions(store, [name]).get(name)


def find_published_versions(store: Store, names: Collection[str] | None = None) -> dict[str, int]:
    """Return the published version of each of `names` that has one. By default those are all names."""
    where = sql.join_conditions("version > 0", None if names is None else build_name_condition(names))
    return {row["name"]: row["version"] for row in store.read(PUBLISHED, "name, version", where=where)}


def list_stored_versions(store: Store, name: str) -> list[int]:
    """Return the versions that are not pruned, in ascending order."""
    return [row["version"] for row in store.read(MODELS, "version", where="NOT pruned", tail="ORDER BY 1", name=name)]


def list_run_versions(store: Store, name: str, run_id: str) -> list[int]:
    """Return the versions of `name` that the run `run_id` stored, without pruned ones."""
    return [row["version"] for row in store.read(MODELS, "version", where="NOT pruned", name=name, run_id=run_id)]


def find_latest(store: Store, name: str, until: datetime | None = None) -> Model | None:
    """Load the newest version, published or not. With `until`, it is that of the latest window which ends by then."""
    where = sql.join_conditions("NOT pruned", f"window_end <= {sql.format_datetime(until)}" if until else None)
    order = "ORDER BY window_end DESC, version DESC LIMIT 1" if until else "ORDER BY version DESC LIMIT 1"
    rows = store.read(MODELS, "version", where=where, tail=order, name=name)
    return load_model(store, name, rows[0]["version"]) if rows else None


def find_published(store: Store, name: str) -> Model | None:
    """Return the published version of `name`, or None."""
    version = find_published_version(store, name)
    return read_model(store, name, version).replace(published=True) if version else None


def load_model(store: Store, name: str, version: int | None = None) -> Model:
    """Return `version` of `name`, by default the published one. A missing one raises `KMeansError`."""
    published = find_published_version(store, name)
    requested = published if version is None else int(version)
    if requested is None:
        raise build_not_found_error(store, name)
    return read_model(store, name, requested).replace(published=requested == published)


def read_model(store: Store, name: str, version: int) -> Model:
    """Load a version without asking whether it is published."""
    rows = store.read(MODELS, "details, kept_back", where="NOT pruned", name=name, version=version)
    if not rows:
        raise build_not_found_error(store, name, version)
    clusters = store.read(CLUSTERS, "scaled_centroid", tail="ORDER BY cluster_id", name=name, version=version)
    return attach_names(store, parse_model(store, rows[0]["details"], clusters).replace(kept_back=rows[0]["kept_back"]))


def load_versions(store: Store, keys: Collection[VersionKey]) -> dict[VersionKey, Model]:
    """Load those of the versions `keys` that are not pruned in one statement, without their clusters' names."""
    if not keys:
        return {}
    return parse_models(store, store.read_together(build_model_subqueries(store, build_versions_condition(keys))))


def build_model_subqueries(store: Store, where: str) -> dict[str, Subquery]:
    """Return the subqueries from whose results `parse_models` builds the versions that meet `where`."""
    return {
        "models": store.build_subquery(
            MODELS, "name", "version", "details", hold="ifNull(kept_back, '')", where=f"{where} AND NOT pruned"
        ),
        "centroids": store.build_subquery(CLUSTERS, "name", "version", "cluster_id", "scaled_centroid", where=where),
    }


def parse_models(store: Store, results: Mapping[str, list[Row]]) -> dict[VersionKey, Model]:
    """Return the versions in `results`, which include those of `build_model_subqueries`."""
    clusters = defaultdict(list)
    for row in sorted(results["centroids"], key=lambda row: row["cluster_id"]):
        clusters[row["name"], row["version"]].append(row)
    models = {}
    for row in results["models"]:
        key = row["name"], row["version"]
        if key in clusters:  # the tables are not read from one snapshot, so a concurrent write can separate the two
            models[key] = parse_model(store, row["details"], clusters[key]).replace(kept_back=row["hold"] or None)
    return models


def parse_model(store: Store, details: str, clusters: Sequence[Row]) -> Model:
    """Return the model with the stored `details` of any format and the rows `clusters`, which are ordered by id."""
    fields = json.loads(details) | {"database": store.database}
    return migrate_model(Model(**fields, scaled_centroids=[row["scaled_centroid"] for row in clusters]))


def load_cluster_names(store: Store, model: Model) -> dict[int, str]:
    """Return the name of every id in the model's numbering, which includes ids that it does not have."""
    key = {"name": model.name, "numbering": model.numbering}
    rows = store.read(NAMES, "cluster_id, cluster_name", where="cluster_name != ''", tail="ORDER BY 1", **key)
    return {row["cluster_id"]: row["cluster_name"] for row in rows}


def attach_names(store: Store, model: Model) -> Model:
    """Return the model with the names that its clusters have now."""
    names = load_cluster_names(store, model)
    return model.replace(names={id_: names[id_] for id_ in model.cluster_ids if id_ in names})


def build_not_found_error(store: Store, name: str, version: int | None = None) -> KMeansError:
    """Return the error for a missing name or version, which lists what there is."""
    versions = list_stored_versions(store, name)
    if not versions and store.read(FAMILIES, "name", name=name):
        return KMeansError(
            f"{name!r} is a family, which has no version of its own. Registry.groups lists the model of each group."
        )
    if not versions:
        names = ", ".join(row["name"] for row in store.read(MODELS, "DISTINCT name", tail="ORDER BY 1 LIMIT 20"))
        return KMeansError(
            f"The database {store.database!r} has no model {name!r}. It has {names or 'no models at all'}."
        )
    subject = "published version" if version is None else f"version {version}"
    if version is not None and store.read(MODELS, "version", where="pruned", name=name, version=version):
        subject += " any more: it was pruned"
    if version is None and load_publication_history(store, name):
        subject += ": its group is retired"
    latest = ", ".join(map(str, versions[-20:]))
    return KMeansError(f"The model {name!r} has no {subject}. Its latest versions are {latest}.")


def get_models_table_name() -> str:
    """Return the unqualified name of the table that has a row for each version."""
    return MODELS.name


def list_run_group_names(store: Store, run_group: str) -> list[str]:
    """Return the names for which a run of `run_group` stored a version."""
    where = f"startsWith(run_id, {sql.quote_string(run_group)})"
    return [row["name"] for row in store.read(MODELS, "DISTINCT name", where=where)]


def load_cluster_sizes(store: Store, model: Model, versions: Sequence[int]) -> dict[int, dict[int, int]]:
    """Return the row count by version and cluster id, for those `versions` with the name and numbering of `model`."""
    sizes: dict[int, dict[int, int]] = {version: {} for version in versions}
    where = f"has({sql.format_array(versions)}, version)"
    key = {"name": model.name, "numbering": model.numbering}
    for row in store.read(CLUSTERS, "version, cluster_id, size", where=where, **key):
        sizes[row["version"]][row["cluster_id"]] = row["size"]
    return {version: row_counts for version, row_counts in sizes.items() if row_counts}
