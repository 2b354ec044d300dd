"""Resolves the name that a prediction is given: that of a model, or of a family of groups."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.model.model import Model
from airflow_kmeans.predictions.group_labelling import FamilyModels, label_groups
from airflow_kmeans.predictions.labeled_rows import LabeledRows
from airflow_kmeans.registry.families import GroupStatus, list_group_statuses, load_named_models, split_into_pages
from airflow_kmeans.registry.lookup import load_model_or_family
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import load_model
from airflow_kmeans.scans.source import Source
from airflow_kmeans.spec import KMeansSpec

#: What labels the rows.
Target = Model | FamilyModels


def load_target(store: Store, name: str, version: int | None = None) -> Target:
    """
    Return `version` of the model `name`, by default the published one, or else the family's published models.

    :raises KMeansError: If there is no such model, or if a family has no published model or is given a `version`.
    """
    family = load_model_or_family(store, name, version)
    if isinstance(family, Model):
        return family
    statuses = [status for status in list_group_statuses(store, name) if status.by == family.by]
    versions = {status.name: status.published_version for status in statuses if status.published_version}
    if not versions:
        raise KMeansError(f"No group of {name!r} has a published version. Registry.groups gives the reasons.")
    return build_family_models(store, family.spec, statuses, versions)


def get_representative(target: Target) -> Model:
    """Return the model whose name, source and spec apply to all rows."""
    return target.representative if isinstance(target, FamilyModels) else target


def get_result_types(target: Target) -> dict[str, str]:
    """Return the ClickHouse type of each column that a prediction adds."""
    return target.types if isinstance(target, FamilyModels) else target.labeller.types


@contextmanager
def open_labeled_rows(
    tables: Tables, target: Target, rows: Source, copied_columns: Sequence[str], *, on_shards: bool = False
) -> Iterator[LabeledRows]:
    """Yield `rows` with the predictions of `target`. The other arguments are those of `label_groups`."""
    if isinstance(target, Model):
        definitions, results = target.labeller.build_prediction_sql(standalone=True)
        yield LabeledRows(rows, results, definitions, bool(target.names), {})
    else:
        with label_groups(tables, target, rows, copied_columns, on_shards=on_shards) as labeled:
            yield labeled


def build_family_models(
    store: Store, spec: KMeansSpec, statuses: Sequence[GroupStatus], versions: Mapping[str, int]
) -> FamilyModels:
    """
    Return the models that label the groups `statuses` of the family with `spec`.

    :param versions: The version to use, by model name, for at least one of the groups.
    """

    def load_models(names: Collection[str]) -> Iterator[Model]:
        for keys in split_into_pages([(name, versions[name]) for name in names if name in versions]):
            yield from load_named_models(store, keys).values()

    # A version that the last run stored has the family's current features.
    candidates = (status for status in statuses if status.name in versions)
    newest = max(candidates, key=lambda status: status.version == versions[status.name])
    model = load_model(store, newest.name, versions[newest.name])
    representative = model.replace(name=spec.name, spec=spec.model_copy(update={"features": model.spec.features}))
    return FamilyModels(representative, newest.by, statuses, load_models)
