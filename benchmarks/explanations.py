"""What the rules and the feature importances add to a fit, and how well the rules reproduce the labels."""

from functools import partial
from statistics import median
from unittest.mock import patch

from airflow_kmeans.pipeline import select
from benchmarks.measure import Runs, fit_with_cold_caches

_CASES = {
    "k-means, K=5": {"k": 5},
    "k-means, K=14": {"k": 14},
    "Gaussian mixture, K=5": {"k": 5, "algorithm": "gaussian"},
    "Ward, K=5": {"k": 5, "algorithm": "ward"},
}


def benchmark_explanations(bench):
    """The time is measured inside each fit, and includes labelling the sample. The accuracy is that of all rows."""
    headers = "Case", "Fit, seconds", "Of which explaining", "Added to the fit", "Rules", "Labels reproduced"
    bench.sheet.start_table(f"Rules and importances, {bench.shape}", *headers)
    for case, settings in _CASES.items():
        fits, explanations = Runs(), Runs()
        with patch.object(select, "explain_model", partial(_measure_explanation, explanations, select.explain_model)):
            for seed in bench.seeds:
                model = fits.measure_call(
                    partial(fit_with_cold_caches, bench.client, bench.table, seed=seed, **settings)
                )
        added = median(part / (whole - part) for part, whole in zip(explanations.seconds, fits.seconds, strict=True))
        branches = " ".join(f"WHEN {rule.sql} THEN {rule.cluster_id}" for rule in model.rules)
        accuracy = bench.client.command(
            f"SELECT countIf(CASE {branches} END = {model.cluster_sql()}) / count() FROM {bench.table.name}"
        )
        seconds = fits.median_seconds, explanations.median_seconds
        bench.sheet.add_row(case, *seconds, f"{added:.1%}", len(model.rules), f"{float(accuracy):.1%}")


def _measure_explanation(runs, explain_model, *arguments):
    return runs.measure_call(partial(explain_model, *arguments))
