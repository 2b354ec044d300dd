"""Runs all stages in one process."""

import logging
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import datetime
from functools import partial

from clickhouse_connect.driver.client import Client

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.model.model import Model
from airflow_kmeans.period import resolve_run_dates
from airflow_kmeans.pipeline.batch import FitBatch
from airflow_kmeans.pipeline.checkpoints import finish_run
from airflow_kmeans.pipeline.identify import identify, rematch
from airflow_kmeans.pipeline.initialize import initialize
from airflow_kmeans.pipeline.iterate import iterate
from airflow_kmeans.pipeline.label import label
from airflow_kmeans.pipeline.prepare import prepare
from airflow_kmeans.pipeline.publish import build_publish_step, publish
from airflow_kmeans.pipeline.score import score
from airflow_kmeans.pipeline.select import select
from airflow_kmeans.pipeline.state import FitRequest, StoredFit, Training
from airflow_kmeans.registry.runs import HEARTBEAT_SECONDS, end_runs, keep_alive
from airflow_kmeans.registry.store import Store
from airflow_kmeans.spec import KMeansSpec

log = logging.getLogger(__name__)

StoredStage = Callable[[FitBatch[StoredFit]], FitBatch[StoredFit]]


def fit(
    client: Client,
    spec: KMeansSpec,
    *,
    shards: Sequence[Client] = (),
    since: datetime | None = None,
    until: datetime | None = None,
) -> Model:
    """
    Cluster the source, store the model as a new version of its name, and publish it unless it should be kept back.

    :param client: Any clickhouse_connect client, embedded or not.
    :param spec: What to cluster, and how.
    :param shards: For a Distributed source, a client for each shard. With them, scratch tables and labels stay there.
    :param since: The start of the spec's window, if it has no `lookback`.
    :param until: The end of the spec's window, by default now. Without a window, the date of the data. A version
        with an earlier date never replaces one with a later date.
    :return: The stored version. Its `published` and `kept_back` say whether readers see it, and `is_rejected`
        whether it is kept back for broken data or a limit.
    :raises KMeansError: If the settings, the data or the grants are wrong, or ClickHouse is unavailable.
    """
    store = Store(Connection(client, shards=shards), spec.database)
    period, data_date = resolve_run_dates(spec.window, since, until)
    request = FitRequest(store, spec, period, generate_run_group(), data_date=data_date)
    return run_pipeline(store, [request]).get_only()


def generate_run_group() -> str:
    """Return a new prefix for the ids of runs."""
    return uuid.uuid4().hex[:12]


def run_pipeline(
    store: Store,
    requests: Sequence[FitRequest],
    *,
    before_publishing: StoredStage | None = None,
    check_not_stopped: Callable[[], None] = lambda: None,
    heartbeat_seconds: float = HEARTBEAT_SECONDS,
) -> FitBatch[Model]:
    """
    Run every stage for each of `requests`, which all belong to `store`.

    :param before_publishing: One more stage, such as the report. A fit that fails there is not published.
    :param check_not_stopped: As for `publish`.
    :param heartbeat_seconds: The interval at which the runs are recorded as alive.
    :return: The model or the error of each request.
    """
    finished: FitBatch[StoredFit] = FitBatch({})
    with store.buffer_writes(), ExitStack() as heartbeats:
        for request in requests:
            heartbeats.enter_context(keep_alive(store, request.run_group, heartbeat_seconds))
        try:
            finished = run_later_stages(prepare(FitBatch.from_list(requests)), before_publishing, check_not_stopped)
        finally:
            for position, request in enumerate(requests):
                _clean_up(request, finished.fits.get(position))
    return finished.map(lambda stored_fit: stored_fit.model)


def run_later_stages(
    prepared: FitBatch[Training],
    before_publishing: StoredStage | None,
    check_not_stopped: Callable[[], None],
    label_stage: StoredStage = label,
) -> FitBatch[StoredFit]:
    """
    Run every stage after `prepare`. With nothing to do between `identify` and `publish`, the two share a lease.

    :param label_stage: Takes the place of `label`. The other arguments are as for `run_pipeline`.
    """
    selected = select(score(iterate(initialize(prepared))))
    publish_stage = partial(publish, check_not_stopped=check_not_stopped)
    if before_publishing:
        return retry_if_overtaken(publish_stage, before_publishing(label_stage(identify(selected))))
    stored = identify(selected, next_step=build_publish_step(check_not_stopped))
    pending = stored.filter(lambda stored_fit: not stored_fit.is_decided)
    return stored.update(retry_if_overtaken(publish_stage, label_stage(pending)))


def retry_if_overtaken(stage: StoredStage, batch: FitBatch[StoredFit]) -> FitBatch[StoredFit]:
    """Run `stage`, which is `decide` or `publish`. A fit that another run overtook is matched and labelled again."""
    batch = stage(batch)
    while True:
        overtaken = batch.filter(lambda stored: stored.overtaken_by is not None)
        if not overtaken.fits:
            return batch
        batch = batch.update(stage(label(rematch(overtaken))))


def _clean_up(request: FitRequest, result: StoredFit | None) -> None:
    try:
        if result:
            finish_run(result.fit)
        else:
            end_runs(request.store, request.run_group)
    except KMeansError as error:  # it must hide neither the model nor the run's own error
        log.warning("The run's scratch tables were not removed, which a later run will do. %s", error)
