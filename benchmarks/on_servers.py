"""The product on real nodes: at scale, on shards, and under a real scheduler."""

import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from airflow_kmeans.clickhouse.server import create_server_client
from benchmarks import data, real_sets
from benchmarks.measure import Runs, build_spec, fit_with_cold_caches, time_call
from tests.support.nodes import Nodes
from tests.support.scheduler import RealAirflow

_MEMORY_LIMIT = {"max_memory_usage": 2 * 10**9}
_HEADERS = "", "One node, s", "Worker's peak, MB", "Three shards, s", "Sent between nodes, MB", "SSE on shards"


def _fit_in_this_process(url, table, seeds, settings):
    """The runs, the last SSE, and the peak of this process's memory in MB."""
    client = create_server_client(url)
    runs = Runs()
    fit_with_cold_caches(
        client, data.create_resampled_table(client, "first", np.eye(3), 100), k=2
    )  # imports are not timed
    for seed in seeds:
        model = runs.measure_call(partial(fit_with_cold_caches, client, table, seed=seed, **settings))
    return runs, model.sse, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def _query_network_bytes(client, model):
    client.command("SYSTEM FLUSH LOGS")
    return client.command(
        "SELECT sum(ProfileEvents['NetworkReceiveBytes']) FROM system.query_log "
        f"WHERE is_initial_query AND type = 'QueryFinish' AND log_comment LIKE '%{model.run_id}%'"
    )


def _compare_node_with_shards(bench, title, table, chunks, **settings):
    """A row of the table of results. `chunks()` gives the rows."""
    settings |= {"execution": _MEMORY_LIMIT}
    with Nodes(Path(tempfile.mkdtemp(dir=bench.directory)), 1) as node:
        data.create_table(node.create_client(), table.name, table.width, chunks(), packed=table.packed)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            single, sse, peak = process.submit(
                _fit_in_this_process, node.get_url(), table, bench.seeds, settings
            ).result()
    with Nodes(Path(tempfile.mkdtemp(dir=bench.directory)), 3) as nodes:
        shards = [nodes.create_client(index) for index in range(3)]
        client = nodes.create_client()
        sharded = Runs()
        for shard in shards:
            table.create(shard)
            table.stop_merges(shard)
        for chunk in chunks():
            for index, shard in enumerate(shards):
                table.insert(shard, chunk[index::3])
        client.command(f"CREATE TABLE spread AS {table.name} ENGINE = Distributed(sharded, default, {table.name})")
        for seed in bench.seeds:
            model = sharded.measure_call(
                partial(fit_with_cold_caches, client, replace(table, name="spread"), shards, seed=seed, **settings)
            )
        sent = _query_network_bytes(client, model) / 1e6
    bench.sheet.add_row(title, single.median_seconds, peak, sharded.median_seconds, sent, f"{model.sse / sse - 1:+.1e}")


def benchmark_scale_and_shards(bench):
    bench.sheet.start_table("On real nodes, with 2 GB for each query", *_HEADERS)
    table = data.Table("rows", bench.base.shape[1])
    for rows, k in ((bench.rows, 5), (bench.rows, 20), (10 * bench.rows, 5)):
        chunks = partial(data.resample_rows, bench.base, rows)
        _compare_node_with_shards(bench, f"{rows:,} x {table.width}, K={k}", table, chunks, k=k)


def benchmark_real_vectors(bench):
    bench.sheet.start_table("Real vectors on real nodes, with 2 GB for each query", *_HEADERS)
    for title, load_matrix, share, (k,) in real_sets.VECTORS:
        points = load_matrix(round(share * bench.rows))
        table = data.Table("vectors", points.shape[1], packed=True)
        chunks = partial(np.array_split, points, 10)
        _compare_node_with_shards(bench, f"{title}, K={k:,}", table, chunks, k=k)


def benchmark_dag(bench):
    with Nodes(bench.directory / "dag", 1) as node:
        client = node.create_client()
        by_fit = Runs()
        by_dag = Runs()
        table = data.create_resampled_table(client, "rows", bench.base, bench.rows)
        for seed in bench.seeds:
            by_fit.measure_call(partial(fit_with_cold_caches, client, table, seed=seed))
        dags = Path(__file__).parents[1] / "tests" / "dags"
        with RealAirflow(bench.directory / "airflow", dags, {"clickhouse_default": node.get_url()}) as airflow:
            airflow.wait_for_dag("whole")
            for seed in bench.seeds:
                conf = {"spec": build_spec(table, seed=seed).model_dump(mode="json")}
                seconds, state = time_call(lambda conf=conf: airflow.wait_for_run(airflow.trigger_dag("whole", conf)))
                assert state == "success"
                by_dag.seconds.append(seconds)
    bench.sheet.start_table(
        f"{bench.shape}, K=2..10, on a real node", "`fit`, s", "The DAG with its report, s", "More by, s"
    )
    bench.sheet.add_row(by_fit.median_seconds, by_dag.median_seconds, by_dag.median_seconds - by_fit.median_seconds)
