"""Fits a model family in one process: one model for each group of the source's rows."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

from clickhouse_connect.driver.client import Client

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.model.model import Model
from airflow_kmeans.period import Period, resolve_run_dates
from airflow_kmeans.pipeline.families import finish_family as finish_family
from airflow_kmeans.pipeline.families import plan_family as plan_family
from airflow_kmeans.pipeline.fit import generate_run_group
from airflow_kmeans.pipeline.group_chunks import Chunk as Chunk
from airflow_kmeans.pipeline.group_chunks import fit_chunk as fit_chunk
from airflow_kmeans.registry.families import PAGE_SIZE, GroupStatus, load_named_models
from airflow_kmeans.registry.store import Store
from airflow_kmeans.scans.groups import GroupKey, parse_group_columns
from airflow_kmeans.spec import KMeansSpec

_MAX_LISTED_FAILURES = 10


class GroupModels(Mapping[GroupKey, Model]):
    """
    The models that one run of a family has stored, by the group's value as text.

    NULL is None, and with several columns a key is a tuple. Up to 1,000 models are in memory. Any other is loaded when
    it is accessed, so the client must still be open then.

    :ivar statuses: The `GroupStatus` of every group of the run by the same keys, including those without a model.
    """

    def __init__(self, store: Store, statuses: Sequence[GroupStatus], loaded: Mapping[str, Model]) -> None:
        self.statuses = {status.key: status for status in statuses}
        self._store = store
        self._stored = [status for status in statuses if status.version]
        self._indexes = {status.key: index for index, status in enumerate(self._stored)}
        self._loaded = loaded

    def __getitem__(self, key: GroupKey) -> Model:
        index = self._indexes[key]
        status = self._stored[index]
        if status.name not in self._loaded:
            start = index - index % PAGE_SIZE
            page = self._stored[start : start + PAGE_SIZE]
            self._loaded = load_named_models(self._store, [(item.name, item.version or 0) for item in page])
        if status.name not in self._loaded:
            raise KMeansError(f"Version {status.version} of {status.name!r} has been pruned or deleted since its run.")
        return self._loaded[status.name].replace(published=status.version == status.published_version)

    def __contains__(self, key: object) -> bool:
        return key in self._indexes

    def __iter__(self) -> Iterator[GroupKey]:
        return iter(self._indexes)

    def __len__(self) -> int:
        return len(self._indexes)

    def __repr__(self) -> str:
        return f"GroupModels(groups={len(self.statuses)}, models={len(self)})"


class GroupsError(KMeansError):
    """
    The fits of some groups failed. Those keep their published versions.

    :param by: The columns whose values are the groups.
    :param models: The models of the other groups, which are stored.
    :param failures: The error of each group that failed, by its key in `models.statuses`.
    """

    def __init__(self, by: Sequence[str], models: GroupModels, failures: dict[GroupKey, KMeansError]) -> None:
        causes = [f"\n  {'NULL' if key is None else repr(key)}: {error}" for key, error in failures.items()]
        columns = ", ".join(map(repr, by))
        message = f"No model was made for {len(failures):,} of the {len(models.statuses):,} values of {columns}."
        if models:
            message += " The models of the others are stored."
        message += "".join(causes[:_MAX_LISTED_FAILURES])
        if len(causes) > _MAX_LISTED_FAILURES:
            message += "\n  ..."
        super().__init__(message)
        self.models = models
        self.failures = failures


def fit_groups(
    client: Client,
    spec: KMeansSpec,
    *,
    by: str | Sequence[str],
    shards: Sequence[Client] = (),
    since: datetime | None = None,
    until: datetime | None = None,
) -> GroupModels:
    """
    Fit one model for each group, as `fit` does, and retire the groups that have vanished.

    A group that is too small for K gets fewer clusters or none. A group that fails does not stop the others.

    :param client: Any clickhouse_connect client, embedded or not.
    :param spec: What to cluster, and how. Its name is the family's. A group's has a suffix, as in `trips:region=north`.
    :param by: The column whose values are the groups, or a list of columns.
    :param shards: As for `fit`.
    :param since: As for `fit`.
    :param until: As for `fit`.
    :return: The models by value, with each group's state.
    :raises GroupsError: If some groups failed, once all have been tried.
    :raises KMeansError: If the settings or the source are wrong, there are more than 100,000 groups, or ClickHouse is
        unavailable.
    """
    store = Store(Connection(client, shards=shards), spec.database)
    period, data_date = resolve_run_dates(spec.window, since, until)
    return run_family(store, spec, by, period, data_date=data_date)


def run_family(
    store: Store,
    spec: KMeansSpec,
    by: str | Sequence[str],
    period: Period | None,
    warnings: Sequence[str] = (),
    data_date: datetime | None = None,
) -> GroupModels:
    """Run `fit_groups` on an open `store`. `period`, `warnings` and `data_date` are those of a `FitRequest`."""
    loaded: dict[str, Model] = {}

    def keep_first_page(status: GroupStatus, model: Model) -> None:
        if len(loaded) < PAGE_SIZE:
            loaded[status.name] = model

    chunks = plan_family(store, spec, by, period, generate_run_group(), data_date)
    statuses = []
    for chunk in chunks:
        statuses += fit_chunk(
            store, spec, chunk, period, data_date=data_date, warnings=warnings, on_model=keep_first_page
        )
    finish_family(store, spec, chunks, period)
    models = GroupModels(store, statuses, loaded)
    if failures := {status.key: KMeansError(status.reason) for status in statuses if status.state == "failed"}:
        raise GroupsError(parse_group_columns(by), models, failures)
    return models
