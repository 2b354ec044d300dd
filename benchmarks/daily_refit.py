"""A refit of a 90-day window after one more day, against exporting that window and fitting it again."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa

from airflow_kmeans import Registry, Window, fit
from benchmarks import data, peers
from benchmarks.measure import build_spec, time_call
from tests.support.nodes import Nodes
from tests.support.scheduler import RealAirflow

_DAY_COUNT = 90
_K = 14
# The window of the first refit holds 16 days of January, two whole months, and 14 days of April.
_FIRST_DAY = datetime(2024, 1, 15, tzinfo=UTC)
_HEADERS = "Run", "Partitions reused", "Partitions read", "Rows read, of the window", "Seconds"


class Events:
    """A table that gets a tenth of `bench.rows` each day, sorted by time. `partition_by` is a function's name."""

    def __init__(self, bench, client, partition_by):
        self.bench = bench
        self.client = client
        self.table = data.Table(f"events_{partition_by}", bench.base.shape[1])
        self.rows_per_day = bench.rows // 10
        self.day_count = 0
        window = Window(column="ts", lookback=f"{_DAY_COUNT} days")
        self.spec = build_spec(self.table, k=_K, scaling="standard", window=window)
        columns = ", ".join(f"{feature} Float32" for feature in self.table.features)
        client.command(
            f"CREATE OR REPLACE TABLE {self.table.name} (ts DateTime('UTC'), {columns}) "
            f"ENGINE = MergeTree PARTITION BY {partition_by}(ts) ORDER BY ts"
        )
        self.table.stop_merges(client)
        for _ in range(_DAY_COUNT):
            self.insert_day()

    @property
    def end(self):
        return _FIRST_DAY + timedelta(self.day_count)

    def insert_day(self):
        values = np.concatenate(list(data.resample_rows(self.bench.base, self.rows_per_day, self.day_count)))
        times = int(self.end.timestamp()) + np.arange(len(values)) * 86_400 // len(values)
        block = pa.table([times.astype("u4"), *values.T.copy()], names=["ts", *self.table.features])
        self.client.insert_arrow(self.table.name, block, settings={"async_insert": 0})
        self.day_count += 1

    def measure_run(self, run):
        """Return the duration of `run()`, the rows that the server read as a share of the window, and its result."""
        query = "SELECT sum(value) FROM system.events WHERE event = 'SelectedRows'"
        count_before = int(self.client.command(query))
        seconds, result = time_call(run)
        return seconds, (int(self.client.command(query)) - count_before) / (_DAY_COUNT * self.rows_per_day), result

    def measure_fit(self):
        self.client.command("SYSTEM DROP COMPILED EXPRESSION CACHE")
        self.client.command("SYSTEM DROP QUERY CONDITION CACHE")
        return self.measure_run(partial(fit, self.client, self.spec, until=self.end))

    def add_result(self, title, seconds, read_share, model):
        reuse = model.partition_reuse
        self.bench.sheet.add_row(title, reuse.reused_count, reuse.scanned_count, f"{read_share:.1%}", seconds)

    def measure_daily_refits(self, title):
        """Print the first fit and a refit for each seed. Return the refits' median duration and the last model."""
        self.bench.sheet.start_table(f"{title}: {_DAY_COUNT} x {self.rows_per_day:,} rows, K={_K}", *_HEADERS)
        self.add_result("The first fit", *self.measure_fit())
        durations = []
        for _ in self.bench.seeds:
            self.insert_day()
            seconds, read_share, model = self.measure_fit()
            self.add_result("A refit after one more day", seconds, read_share, model)
            durations.append(seconds)
        return median(durations), model


def benchmark_daily_partitions(bench):
    events = Events(bench, bench.client, "toDate")
    seconds, model = events.measure_daily_refits("Daily partitions")
    window = f"(SELECT * EXCEPT ts FROM {events.table.name} WHERE {model.period.build_condition('DateTime')})"
    export_seconds, points = time_call(partial(replace(events.table, name=window).export, bench.client))
    for chunk in np.array_split(points, 1000):  # the peer's scaling is free
        chunk[:] = model.space.scale_values(chunk)
    polish = peers.PEERS[peers.POLISH]
    polish(points[:2000], 2, 0)  # imports are not timed
    peer_seconds, centroids = time_call(partial(polish, points, _K, 0))
    headers = "Our seconds", "Its export", "Its fit", "We are faster by", "Its SSE"
    bench.sheet.start_table(f"The last refit against {peers.POLISH!r}", *headers)
    ratio = (export_seconds + peer_seconds) / seconds
    sse_difference = peers.compute_sse(points, centroids) / model.sse - 1
    bench.sheet.add_row(seconds, export_seconds, peer_seconds, f"{ratio:.1f}x", f"{sse_difference:+.2%}")


def benchmark_monthly_partitions(bench):
    Events(bench, bench.client, "toYYYYMM").measure_daily_refits("Monthly partitions")


def benchmark_dag(bench):
    node = bench.exit_stack.enter_context(Nodes(bench.directory / "refit-node", 1))
    events = Events(bench, node.create_client(), "toDate")
    bench.sheet.start_table(f"The whole DAG on a real node: {_DAY_COUNT} x {events.rows_per_day:,} rows", *_HEADERS)
    events.add_result("The first fit, without Airflow", *events.measure_fit())
    events.insert_day()
    connections = {"clickhouse_default": node.get_url()}
    with RealAirflow(bench.directory / "refit", Path(__file__).with_name("dags"), connections) as airflow:
        airflow.wait_for_dag("daily_refit")
        body = {"logical_date": events.end.isoformat(), "conf": {"spec": events.spec.model_dump(mode="json")}}

        def run_dag():
            run = airflow.request_api("POST", "/dags/daily_refit/dagRuns", body)
            return airflow.wait_for_run(airflow.get_run_path(run))

        seconds, read_share, state = events.measure_run(run_dag)
    assert state == "success"
    model = Registry(events.client).load(events.spec.name)
    events.add_result("The sensor, the refit and the report", seconds, read_share, model)
