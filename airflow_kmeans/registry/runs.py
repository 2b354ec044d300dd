"""Records each run, and removes what dead runs left behind."""

import json
import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Literal

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.scratch import PREFIX, Scratch
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.registry.schema import MODELS, RUNS
from airflow_kmeans.registry.store import Row, Store, Subquery

log = logging.getLogger(__name__)

Status = Literal["running", "succeeded", "failed"]

# A run without a heartbeat for this long counts as dead. If it resumes, it rebuilds its scratch tables.
IDLE_HOURS = 24
HEARTBEAT_SECONDS = 600.0


def save_run(
    store: Store, run_id: str, name: str, started_at: datetime, plan: str = "", status: Status = "running"
) -> None:
    """Store the record of `run_id`. It may be buffered, so call `flush_runs` before creating a scratch table."""
    row = {"run_id": run_id, "name": name, "status": status, "started_at": started_at, "plan": plan}
    store.write(RUNS, row | {"tags": json.dumps(store.db.tags)})


def flush_runs(store: Store) -> None:
    """Insert the buffered records, without which the scratch tables of a dead run would never be dropped."""
    store.flush(RUNS)


def load_plan(store: Store, run_id: str) -> str:
    """Return the serialized plan of `run_id`. A run that is not stored raises `KMeansError`."""
    rows = store.read(RUNS, "plan", where="plan != ''", run_id=run_id)
    if not rows:
        raise KMeansError(f"The run {run_id} is not stored in the database {store.database!r}. Start it again.")
    return str(rows[0]["plan"])


def load_source_condition(store: Store, run_id: str) -> str:
    """Return the SQL condition that selected the source rows of the run `run_id`."""
    (run,) = store.read(RUNS, "JSONExtractString(plan, 'origin', 'condition') AS condition", run_id=run_id)
    return str(run["condition"])


def delete_run(store: Store, run_id: str) -> None:
    """Delete the record of the run `run_id`."""
    store.delete(RUNS, run_id=run_id)


def set_status(store: Store, run_id: str, status: Status) -> None:
    """Set the `status` of `run_id`, which also counts as a heartbeat."""
    store.update(RUNS, {"status": sql.quote_string(status)}, run_id=run_id)


@contextmanager
def keep_alive(store: Store, prefix: str, interval_seconds: float = HEARTBEAT_SECONDS) -> Iterator[None]:
    """Store a heartbeat every `interval_seconds` for the runs whose ids start with `prefix`."""
    stopped = threading.Event()
    # Backdated, so that this copy of the row never replaces one that is written at the same time.
    changes = {"written_at": "now64(6) - INTERVAL 1 MINUTE"}

    def send_heartbeats() -> None:
        while not stopped.wait(interval_seconds):
            try:
                thread_store = Store(store.db.clone_for_thread(), store.database)
                thread_store.update(RUNS, changes, where=_build_running_condition(prefix))
            except KMeansError as error:
                log.warning("The run's heartbeat was not stored. %s", error)

    if not store.db.embedded:  # there, no other process can sweep while this one works
        threading.Thread(target=send_heartbeats, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def end_runs(store: Store, prefix: str) -> None:
    """Cancel the runs whose ids start with `prefix`, and drop their scratch tables. One with a model has succeeded."""
    store.db.try_to_cancel(prefix)
    Scratch(store.db, store.database, prefix).drop()
    _set_final_status(store, f"startsWith(run_id, {sql.quote_string(prefix)})")


def _set_final_status(store: Store, condition: str) -> None:
    """End the running runs whose `run_id` meets `condition`."""
    where = f"{condition} AND status = 'running'"
    if store.read(RUNS, "run_id", where=where, tail="LIMIT 1"):
        with_model = store.build_select(MODELS, "run_id", where=condition)
        store.update(RUNS, {"status": f"if(run_id IN ({with_model}), 'succeeded', 'failed')"}, where=where)


def sweep_dead_runs(store: Store, subqueries: Mapping[str, Subquery] = {}) -> dict[str, list[Row]]:
    """
    End the runs that have died, and those that have ended and still have scratch tables.

    :param subqueries: Read in the statement that finds those runs.
    :return: The rows of each of `subqueries`.
    """
    results = store.read_together({**subqueries, "dead_runs": _build_dead_runs_subquery(store)})
    dead_runs = results.pop("dead_runs")
    for row in dead_runs:
        if row["has_scratch"]:
            end_runs(store, row["run_id"])
    # A chunk of groups that dies leaves a run for each, so these share their statements.
    if run_ids := [row["run_id"] for row in dead_runs if not row["has_scratch"]]:
        _set_final_status(store, f"run_id IN {sql.format_strings(run_ids)}")
    return results


def _build_dead_runs_subquery(store: Store) -> Subquery:
    shard_tables = [table for node in store.tables.on_shards for table in node.list_by_prefix(PREFIX)]
    shard_owners = sorted({table.removeprefix(PREFIX).split("_")[0] for table in shard_tables})
    local_owners = (
        f"SELECT splitByChar('_', substring(name, {len(PREFIX) + 1}))[1] FROM system.tables "
        f"WHERE database = {sql.quote_string(store.database)} AND startsWith(name, {sql.quote_string(PREFIX)})"
    )
    has_scratch = f"run_id IN ({local_owners}) OR has({sql.format_strings(shard_owners)}, run_id)"
    is_idle = f"written_at < now() - INTERVAL {IDLE_HOURS} HOUR"
    # Scratch tables without a record in this store belong to another initiator of the same shards, and are kept.
    where = f"if(status = 'running', {is_idle}, has_scratch)"
    return store.build_subquery(RUNS, "run_id", has_scratch=f"(({has_scratch}) AS has_scratch)", where=where)


def _build_running_condition(prefix: str) -> str:
    return f"startsWith(run_id, {sql.quote_string(prefix)}) AND status = 'running'"
