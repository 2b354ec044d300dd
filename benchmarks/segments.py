"""How often the right K is chosen, and what the defaults and sources for segments cost."""

from collections import Counter
from functools import partial

import numpy as np
from sklearn.preprocessing import scale

from airflow_kmeans import Feature, Query
from airflow_kmeans.algorithms.selection.rules import choose_k
from benchmarks import data
from benchmarks.labeled_sets import KS, generate_labeled_sets, generate_shaped_sets, load_real_sets
from benchmarks.measure import Runs, fit_with_cold_caches

_SINGLE_RULES = ("elbow", "calinski_harabasz", "silhouette")


def benchmark_choice_of_k(bench):
    """Each rule on the held-out generated sets and on real ones."""
    _compare_rules(bench, "generated sets", generate_labeled_sets(half=1))
    _compare_rules(bench, "rings, bands and moons", generate_shaped_sets(half=1))
    _compare_rules(bench, "real sets with labelled classes", load_real_sets())


def _compare_rules(bench, subject, labeled_sets):
    """A single rule sees the scores alone, as in a textbook."""
    counts = {rule: Counter() for rule in ("auto", *_SINGLE_RULES)}
    for labeled_set in labeled_sets:
        table = data.Table("labelled", labeled_set.points.shape[1])
        table.create(bench.client)
        table.insert(bench.client, labeled_set.points.astype("f4"))
        model = fit_with_cold_caches(bench.client, table, k=KS, scaling="none")
        baseline = np.sum(scale(labeled_set.points, with_std=False) ** 2)
        choices = {"auto": model.choice} | {rule: choose_k(model.candidates, baseline, rule) for rule in _SINGLE_RULES}
        for rule, choice in choices.items():
            if labeled_set.k is None:
                counts[rule].update(without=1, invented=choice.clear)
            else:
                counts[rule].update(
                    sets=1, right=choice.k == labeled_set.k, misled=choice.clear and choice.k != labeled_set.k
                )
    title = f"The choice of K among {KS[0]} to {KS[-1]}: {subject}"
    bench.sheet.start_table(title, "Rule", "Right K", "Wrong, and called clear", "No clusters, and called clear")
    for rule, count in counts.items():
        right, invented = f"{count['right']} of {count['sets']}", f"{count['invented']} of {count['without']}"
        bench.sheet.add_row(f"`{rule}`", right, count["misled"], invented)


def benchmark_costs(bench):
    """Each case has as many dimensions as the plain fit."""
    plain = bench.table.features
    names = "['a', 'b', 'c']"
    text = "LowCardinality(String)"
    columns = {
        **{f"tail{i}": f"toFloat32(exp(5 + 1.5 * {_build_normal_sql(f'f{i}')}))" for i in range(3)},
        "flag": "toBool(cityHash64(f3) % 2)",
        "tags": f"CAST(arrayFilter((_, i) -> bitTest(cityHash64(f4), i), {names}, [0, 1, 2]), 'Array({text})')",
        "amounts": f"CAST(mapFromArrays({names}, [f0, f1, f2]), 'Map({text}, Float32)')",
    }
    extra = ", ".join(f"{expression} AS {name}" for name, expression in columns.items())
    bench.client.command(
        f"CREATE OR REPLACE TABLE segments ENGINE = MergeTree ORDER BY tuple() AS SELECT *, {extra} FROM rows"
    )
    table = data.Table("segments", len(plain))
    table.stop_merges(bench.client)
    tails = ["tail0", "tail1", "tail2"]
    cases = {
        "Plain, with `scaling='standard'`": {"scaling": "standard"},
        "The default, which looks for long tails": {},
        "Three automatic logarithms": {
            "features": [*tails, *(Feature(column=column, log=False) for column in plain[3:])]
        },
        "A Bool": {"features": ["flag", *plain[3:]], "scaling": "standard"},
        "Three tags": {"features": ["tags", *plain[4:]], "scaling": "standard"},
        "A Map of three numbers": {"features": ["amounts", *plain[3:]], "scaling": "standard"},
        "A query as the source": {"source": Query(sql="SELECT * FROM segments"), "scaling": "standard"},
    }
    bench.sheet.start_table(f"Features for segments, {bench.shape}, K=5", "Case", "Seconds", "Times a plain fit")
    seconds = {}
    for case, settings in cases.items():
        runs = Runs()
        for seed in bench.seeds:
            runs.measure_call(partial(fit_with_cold_caches, bench.client, table, k=5, seed=seed, **settings))
        seconds[case] = runs.median_seconds
        bench.sheet.add_row(case, runs.median_seconds, runs.median_seconds / next(iter(seconds.values())))
    bench.client.command("DROP TABLE segments")


def _build_normal_sql(column):
    """SQL for a roughly normal number that depends on a column's value alone."""
    uniform = " + ".join(f"cityHash64({column}, {salt}) / 1.8446744e19" for salt in range(3))
    return f"2 * ({uniform} - 1.5)"
