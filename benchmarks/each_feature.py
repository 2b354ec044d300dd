"""Each feature and each shape of table against a plain fit, so that none is much slower than the rest."""

import subprocess
import sys
import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet

from airflow_kmeans import CustomDistance, Feature, save_report, track_group_means
from benchmarks import data, vectors
from benchmarks.measure import Runs, fit_with_cold_caches, time_call


def _time_fit(bench, table, **settings):
    runs = Runs()
    for seed in bench.seeds:
        model = runs.measure_call(
            partial(fit_with_cold_caches, bench.client, table, **{"k": 5, "seed": seed} | settings)
        )
    return runs.median_seconds, model


def _create_derived_table(bench, name, query):
    """A table with the features of `bench.table`, from a query over it."""
    table = replace(bench.table, name=name)
    bench.client.command(f"CREATE OR REPLACE TABLE {name} ENGINE = MergeTree ORDER BY tuple() AS {query}")
    table.stop_merges(bench.client)
    return table


def benchmark_features(bench):
    plain = bench.table.features
    extra = (
        "rowNumberInAllBlocks() AS id, 1 + id % 3 AS w, toDateTime(1e9 + cityHash64(f0) % 1e7, 'UTC') AS time, "
        "toLowCardinality(toString(cityHash64(f1) % 3)) AS kind, if(id % 20, f0, NULL) AS gappy"
    )
    table = _create_derived_table(bench, "typed", f"SELECT *, {extra} FROM rows")
    cases = {
        "Plain": {},
        "The default scaling, with its automatic logarithm": {"scaling": None},
        "Snapshot": {"execution": {"read": "snapshot"}},
        "Row weights": {"weight": "w"},
        "Min-max scaling": {"scaling": "minmax"},
        "Robust scaling": {"scaling": "robust"},
        "Logarithm of three features": {
            "features": [*(Feature(column=name, log=True) for name in plain[:3]), *plain[3:]]
        },
        "Clipping outliers": {"outliers": "clip"},
        "Dropping outliers": {"outliers": "drop"},
        "Filling missing values": {"features": ["gappy", *plain[1:]], "missing": "fill"},
        "A cyclic time": {"features": [Feature(column="time", cycle="day"), *plain[2:]]},
        "A category": {"features": ["kind", *plain[4:]]},
        "Cosine": {"distance": "cosine", "scaling": "standard"},
        "Manhattan": {"distance": "manhattan"},
        "A custom distance (`L2Distance`)": {"distance": CustomDistance(sql="L2Distance")},
        "Labels and tiers": {"id_column": "id", "tiers": "origin"},
    }
    bench.sheet.start_table(f"{bench.shape}, K=5, with each feature", "", "Seconds", "Against plain", "Steps")
    baseline = None
    for title, settings in cases.items():
        seconds, model = _time_fit(bench, table, **{"scaling": "standard"} | settings)
        baseline = baseline or seconds
        bench.sheet.add_row(title, seconds, f"{seconds / baseline:.1f}x", model.iterations)


def benchmark_report(bench):
    client = bench.client
    tables = {
        "Unsorted": bench.table,
        "Sorted by a feature": _create_derived_table(bench, "by_feature", "SELECT * FROM rows ORDER BY f2"),
        "Sorted by day and hour": _create_derived_table(
            bench, "by_time", "SELECT * FROM rows ORDER BY round(f0), round(f1), f2"
        ),
    }
    bench.sheet.start_table(f"{bench.shape}, K=2..10, with a report", "Table", "`fit`, s", "Report, s", "Adds")
    for title, table in tables.items():
        fits, reports = Runs(), Runs()
        for seed in bench.seeds:
            model = fits.measure_call(partial(fit_with_cold_caches, client, table, seed=seed))
            reports.measure_call(partial(save_report, client, model, bench.directory / "report.html"))
        fit_seconds, report_seconds = fits.median_seconds, reports.median_seconds
        bench.sheet.add_row(title, fit_seconds, report_seconds, f"{report_seconds / fit_seconds:.0%}")


def benchmark_shapes(bench):
    client = bench.client
    rows = bench.rows
    names = bench.table.features
    by_cluster = fit_with_cold_caches(client, bench.table, k=5).cluster_sql()
    far = ", ".join(f"toFloat32(1e5 + {name} / 1e4) AS {name}" for name in names)
    client.command(
        "CREATE OR REPLACE TABLE rates ENGINE = Log "
        "AS SELECT toUInt8(number) AS key, 1 + number / 1e3 AS rate FROM numbers(256)"
    )
    client.command(
        "CREATE OR REPLACE VIEW joined AS SELECT * REPLACE (f0 * rate AS f0) FROM rows JOIN rates ON toUInt8(f1) = key"
    )
    wide = data.create_table(client, "wide", 128, np.array_split(vectors.load_patches(rows // 10), 10))
    texts = _create_derived_table(
        bench, "texts", "SELECT f0, f1, toString(toInt32(f8) % 500) AS a, toString(toInt32(f10 / 100)) AS b FROM rows"
    )
    cases = {
        "Sorted by cluster": (_create_derived_table(bench, "sorted", f"SELECT * FROM rows ORDER BY {by_cluster}"), {}),
        "Each row 20 times": (
            _create_derived_table(
                bench, "copies", f"SELECT r.* FROM (FROM rows SELECT * LIMIT {rows // 20}) AS r, numbers(20) AS n"
            ),
            {},
        ),
        "With 200 far rows": (
            _create_derived_table(bench, "far", f"SELECT * FROM rows UNION ALL (SELECT {far} FROM rows LIMIT 200)"),
            {},
        ),
        "A view with a join": (replace(bench.table, name="joined"), {}),
        "Two text columns of many values": (texts, {"features": ["f0", "f1", "a", "b"]}),
        "128 columns": (wide, {}),
        "K=4,096": (data.create_resampled_table(client, "three", bench.base[:, 8:11], 50_000), {"k": 4096}),
    }
    bench.sheet.start_table(
        "Other shapes of table, K=5", "", "Rows", "Dimensions", "Seconds", "Steps", "Smallest cluster"
    )
    for title, (table, settings) in cases.items():
        seconds, model = time_call(
            partial(fit_with_cold_caches, client, table, **{"k": 5, "scaling": "standard"} | settings)
        )
        bench.sheet.add_row(
            title, f"{model.rows:,}", len(model.dimensions), seconds, model.iterations, f"{min(model.sizes):,}"
        )


def benchmark_refresh(bench):
    client = bench.client
    runs = {"first": Runs(), "cold": Runs(), "warm": Runs()}
    grown = _create_derived_table(bench, "grown", "SELECT * FROM rows")
    for chunk in data.resample_rows(bench.base, bench.rows // 20, seed=1):
        grown.insert(client, chunk)
    for seed in bench.seeds:
        name = uuid.uuid4().hex
        runs["first"].measure_call(partial(fit_with_cold_caches, client, bench.table, name=name, k=20, seed=seed))
        for start in ("cold", "warm"):
            settings = {"warm_start": start == "warm", "publish": "never"}
            runs[start].measure_call(
                partial(fit_with_cold_caches, client, grown, name=name, k=20, seed=seed, refresh=settings)
            )
    first, cold, warm = (case_runs.median_seconds for case_runs in runs.values())
    bench.sheet.start_table(
        f"{bench.shape}, K=20, then 5% more rows", "First fit, s", "Cold refit, s", "Warm refit, s", "Faster by"
    )
    bench.sheet.add_row(first, cold, warm, f"{cold / warm:.1f}x")


def benchmark_group_means(bench):
    client = bench.client
    names = bench.table.features
    bench.sheet.start_table(
        f"{bench.shape}, the means of all groups", "Groups", "`GROUP BY`, ms", "Kept means, ms", "Faster by"
    )
    for groups in (100, 10_000):
        source = f"grouped_{groups}"
        _create_derived_table(bench, source, f"SELECT toUInt32(cityHash64(f0, f1) % {groups}) AS customer, * FROM rows")
        view = track_group_means(client, source, source=source, group_by="customer", features=names, incremental=True)
        direct = f"SELECT customer, {', '.join(f'avg({name})' for name in names)} FROM {source} GROUP BY customer"
        stored = f"SELECT customer, {', '.join(names)} FROM {view}"
        direct_seconds, stored_seconds = (
            min(time_call(partial(client.raw_query, query, fmt="Native"))[0] for _ in range(7))
            for query in (direct, stored)
        )
        np.testing.assert_allclose(*(sorted(client.query(query).result_rows) for query in (direct, stored)), atol=1e-9)
        bench.sheet.add_row(
            f"{groups:,}", 1000 * direct_seconds, 1000 * stored_seconds, f"{direct_seconds / stored_seconds:.0f}x"
        )


def benchmark_small(bench):
    table = data.create_resampled_table(bench.client, "small", bench.base, 10_000)
    bench.sheet.start_table("Small work", "", "Seconds")
    for title, k in (("K=5", 5), ("K=2..10", range(2, 11))):
        bench.sheet.add_row(f"`fit`, 10,000 rows, {title}", _time_fit(bench, table, k=k)[0])


def benchmark_command(bench):
    table = data.create_resampled_table(bench.client, "small", bench.base, 10_000)
    bench.sheet.start_table("The command", "", "Seconds")

    def time_command(*arguments, repeats=3):
        return min(
            time_call(partial(subprocess.run, arguments, check=True, capture_output=True))[0] for _ in range(repeats)
        )

    program = Path(sys.executable).with_name("airflow-kmeans")
    bench.sheet.add_row("`airflow-kmeans --help`", time_command(program, "--help"))
    for source, rows, k, suffix in [
        (table, 10_000, "2..10", "csv"),
        *((bench.table, bench.rows, "5", s) for s in ("parquet", "csv")),
    ]:
        path = bench.directory / f"{source.name}.{suffix}"
        reply = bench.client.query_arrow(f"SELECT * FROM {source.name}")
        (pyarrow.csv.write_csv if suffix == "csv" else pyarrow.parquet.write_table)(reply, path)
        options = ["--features", ",".join(source.features), "--k", k, "--home", bench.directory / "home"]
        bench.sheet.add_row(
            f"`airflow-kmeans fit`, {rows:,} rows of {suffix}, K={k}",
            time_command(program, "fit", path, *options, repeats=1),
        )

    parse = (
        "import runpy, time; from airflow.sdk import DAG, BaseOperator; "
        "start = time.perf_counter(); runpy.run_path('dags/kmeans_form.py'); print(time.perf_counter() - start)"
    )
    added = min(float(subprocess.check_output([sys.executable, "-c", parse]).split()[-1]) for _ in range(3))
    bench.sheet.add_row("Parsing `dags/kmeans_form.py`, once Airflow is imported", added)
