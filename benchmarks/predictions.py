"""What predictions cost: a window beside the rest of its week, and a family of groups."""

from datetime import UTC, datetime, timedelta
from functools import partial
from statistics import median

from airflow_kmeans import KMeansSpec, Window, fit, fit_groups, predict
from benchmarks.measure import time_call

_START = datetime(2024, 1, 1, tzinfo=UTC)
_DAY = 86_400


def benchmark_new_rows(bench):
    client = bench.client
    bench.sheet.start_table("`predict` for 1,000 rows", "Rows in their week", "New rows, s", "The same rows again, s")
    for rows in (bench.rows // 25, 4 * bench.rows):
        old = f"SELECT number AS id, intDiv(number * {_DAY}, {rows}) AS second FROM numbers({rows})"
        new = f"SELECT number + {rows}, {_DAY} + intDiv(number, 1000) FROM numbers(5000)"
        client.command(
            "CREATE OR REPLACE TABLE events ORDER BY time AS SELECT id, "
            f"toDateTime('2024-01-01', 'UTC') + second AS time, id % 97 AS x FROM ({old} UNION ALL {new})"
        )
        client.command("SYSTEM STOP MERGES events")
        model = fit(client, KMeansSpec(name="events", source="events", features="x", k=3, where="id < 10000"))

        def time_prediction(start, end, into=f"labelled_{rows}", model=model):
            since, until = (_START + timedelta(seconds=offset) for offset in (start, end))
            options = {"columns": ["id"], "window": Window(column="time"), "since": since, "until": until}
            return time_call(lambda: predict(client, model, "events", into=into, **options))[0]

        time_prediction(0, _DAY)
        first, again = (
            median(time_prediction(_DAY + offset, _DAY + offset + 1) for offset in range(5)) for _ in range(2)
        )
        assert client.command(f"SELECT count() FROM labelled_{rows}") == rows + 5000
        bench.sheet.add_row(f"{rows:,}", first, again)


def benchmark_family_predictions(bench):
    client = bench.client
    headers = "Groups", "The family, s", "One model on the same rows, s", "One group alone, s"
    bench.sheet.start_table("`predict` with a family's name, 200 rows in each group, K=3", *headers)
    for group_count in (bench.rows // 10_000, bench.rows // 1000):
        client.command(
            f"CREATE OR REPLACE TABLE sales ORDER BY id AS SELECT number AS id, number % {group_count} AS store, "
            f"cityHash64(number) % 1000 AS x, cityHash64(number, 1) % 1000 AS y FROM numbers({200 * group_count})"
        )
        spec = KMeansSpec(name=f"stores_{group_count}", source="sales", features=["x", "y"], k=3)
        group_model = fit_groups(client, spec, by="store")["0"]
        single_model = fit(client, spec.replace(name=f"single_{group_count}"))
        timings = [
            time_call(partial(predict, client, model, columns=["id"]))
            for model in (spec.name, single_model, group_model)
        ]
        assert (timings[0][1].rows, timings[0][1].skipped_rows) == (200 * group_count, 0)
        bench.sheet.add_row(f"{group_count:,}", *(seconds for seconds, _ in timings))
