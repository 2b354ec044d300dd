"""A year of daily runs with weekends, growth, drift, a new segment and broken batches."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa

from airflow_kmeans import KMeansError, KMeansSpec, Registry, fit

_FIRST_DAY = datetime(2023, 1, 2, tzinfo=UTC)
_FEATURES = ["spend", "minutes", "temperature"]
_CENTERS = np.array([[20.0, 10, 12], [60, 15, 20], [25, 45, 22], [70, 50, 8], [110, 30, 28]])
_SPREADS = np.array([4, 3, 1.5])
_SEGMENT_SHARES = np.array([0.3, 0.25, 0.2, 0.15, 0.1])
_NEW_SEGMENT = 4
_CUSTOMER_COUNT = 12_000


def _replace_share(rows, column, share, value, random):
    return rows.assign(**{column: rows[column].mask(random.random(len(rows)) < share, value)})


#: The faults that were known while the policy was written. Each maps a day's rows and a generator to broken rows.
KNOWN_FAULTS = {
    "Cents for euros": lambda rows, random: rows.assign(spend=rows.spend * 100),
    "A flipped sign": lambda rows, random: rows.assign(minutes=-rows.minutes),
    "10% of -9999": lambda rows, random: _replace_share(rows, "spend", 0.1, -9999.0, random),
    "A third NULL": lambda rows, random: _replace_share(rows, "minutes", 1 / 3, np.nan, random),
    "A join that shifts the ids": lambda rows, random: rows.assign(id=np.roll(rows.id, 1)),
}
#: The faults that were written after the policy. It has since been changed to reject the last two.
LATER_FAULTS = {
    "A column shuffled across rows": lambda rows, random: rows.assign(minutes=random.permutation(rows.minutes)),
    "Values capped at 30": lambda rows, random: rows.assign(spend=rows.spend.clip(upper=30)),
    "Half of the rows in another unit": lambda rows, random: rows.assign(minutes=rows.minutes * 60 ** (rows.id % 2)),
    "A join that triples the sums": lambda rows, random: rows.assign(spend=rows.spend * 3, minutes=rows.minutes * 3),
    "One column copied over another": lambda rows, random: rows.assign(temperature=rows.minutes),
    "A fifth of the rows all zero": lambda rows, random: rows.assign(**rows[_FEATURES].mul(rows.id % 5 > 0, axis=0)),
}
#: The faults that took no part in the policy's design.
HELD_OUT_FAULTS = {
    "Fahrenheit for Celsius": lambda rows, random: rows.assign(temperature=rows.temperature * 1.8 + 32),
    "A noisy sensor": lambda rows, random: rows.assign(minutes=rows.minutes + random.normal(0, 30, len(rows))),
    "A running total": lambda rows, random: rows.assign(minutes=rows.minutes.cumsum()),
    "An overflow at 32": lambda rows, random: rows.assign(spend=rows.spend % 32),
}


@dataclass
class Outcome:
    """
    The counts of a simulation.

    :param broken_runs: The runs with each fault, and `broken_published` those that went live.
    :param misnamed_runs: The sound runs after which a name was on a cluster of mostly other members.
    :param unnamed_runs: The sound runs after which a name was on no cluster.
    """

    sound_runs: int = 0
    rejection_reasons: list = field(default_factory=list)
    broken_runs: Counter = field(default_factory=Counter)
    broken_published: Counter = field(default_factory=Counter)
    misnamed_runs: int = 0
    unnamed_runs: int = 0
    final_k: int = 0


def generate_day(day_index, day_count, segments, random):
    """Return the rows of the customers who are active on one day, with their true `segment`."""
    progress = day_index / 365
    is_weekend = (_FIRST_DAY + timedelta(day_index)).weekday() >= 5
    activity = 0.15 if is_weekend else 1
    if day_index % 50 == 17:  # a busy day
        activity *= 6
    # Customers are active in the order of their ids, so consecutive days share most of them.
    ids = np.arange(min(_CUSTOMER_COUNT, int(1000 * (1 + progress) * activity * random.uniform(0.9, 1.1))))
    if day_index < day_count // 2:
        ids = ids[segments[ids] != _NEW_SEGMENT]
    centers = _CENTERS * [1 + 0.25 * progress, 1, 1] + [0, 0, 3 * np.sin(2 * np.pi * progress)]
    values = centers[segments[ids]] + _SPREADS * random.standard_normal((len(ids), len(_FEATURES)))
    return pd.DataFrame(values, columns=_FEATURES).assign(id=ids, segment=segments[ids])


def simulate_daily_runs(client, database, faults, day_count=365, fault_interval=9, seed=0):
    """Fit `day_count` days, of which every `fault_interval`-th has the next of `faults`, and return the `Outcome`."""
    random = np.random.default_rng(seed)
    segments = random.choice(len(_CENTERS), _CUSTOMER_COUNT, p=_SEGMENT_SHARES)
    table = f"{database}.daily_rows"
    columns = ", ".join(f"{feature} Nullable(Float64)" for feature in _FEATURES)
    client.command(f"CREATE DATABASE IF NOT EXISTS {database}")
    client.command(f"CREATE OR REPLACE TABLE {table} ({columns}, id Int64, segment Int64) ORDER BY id")
    spec = KMeansSpec(
        name=f"daily_{seed}", source=table, database=database, features=_FEATURES, k=range(3, 7), id_column="id"
    )
    registry = Registry(client, database=database)
    outcome = Outcome()
    expected_names = set()
    for day_index in range(day_count):
        rows = generate_day(day_index, day_count, segments, random)
        fault = None
        if day_index % fault_interval == fault_interval - 1:
            fault = list(faults)[day_index // fault_interval % len(faults)]
            rows = faults[fault](rows, random)
        client.command(f"TRUNCATE TABLE {table}")
        client.insert_arrow(table, pa.Table.from_pandas(rows, preserve_index=False), settings={"async_insert": 0})
        try:
            model = fit(client, spec, until=_FIRST_DAY + timedelta(day_index + 1))
        except KMeansError:
            if not fault:
                raise
            model = None
        if fault:
            outcome.broken_runs[fault] += 1
            outcome.broken_published[fault] += bool(model and model.published)
            continue
        outcome.sound_runs += 1
        if not model.published:
            outcome.rejection_reasons.append(f"Day {day_index}: {model.kept_back}")
            continue
        query = f"SELECT {model.cluster_sql()} AS cluster, topK(1)(segment)[1] FROM {table} GROUP BY cluster"
        true_names = {cluster_id: f"segment {segment}" for cluster_id, segment in client.query(query).result_rows}
        outcome.misnamed_runs += any(true_names.get(id_, name) != name for id_, name in model.names.items())
        outcome.unnamed_runs += not expected_names <= set(model.names.values())
        if new_names := {id_: name for id_, name in true_names.items() if name not in expected_names}:
            registry.name_clusters(spec.name, model.names | new_names)
            expected_names |= set(new_names.values())
        outcome.final_k = model.k
        if day_index % 30 == 0:
            registry.prune(spec.name, keep=10)
    return outcome


def benchmark_year(bench):
    outcome = simulate_daily_runs(bench.client, "recurring", KNOWN_FAULTS | LATER_FAULTS | HELD_OUT_FAULTS)
    bench.sheet.start_table("365 daily runs", "Batch", "Runs", "Published")
    bench.sheet.add_row("Sound", outcome.sound_runs, outcome.sound_runs - len(outcome.rejection_reasons))
    for fault, run_count in outcome.broken_runs.items():
        title = f"{fault} (held out)" if fault in HELD_OUT_FAULTS else fault
        bench.sheet.add_row(title, run_count, outcome.broken_published[fault])
    bench.sheet.start_table("Names over those runs", "Runs with a name on other members", "Runs with a lost name")
    bench.sheet.add_row(outcome.misnamed_runs, outcome.unnamed_runs)
