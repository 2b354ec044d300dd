"""python -m benchmarks [--quick] [--data FILE] [SECTION ...]"""

import argparse
import logging
import tempfile
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path

from airflow_kmeans.clickhouse.embedded import open_embedded_client
from benchmarks import (
    against_peers,
    chart,
    daily_refit,
    data,
    distortions,
    each_feature,
    explanations,
    groups,
    on_servers,
    other_algorithms,
    peers,
    predictions,
    real_sets,
    recurring,
    segments,
    size_limits,
    vector_search,
)
from benchmarks.measure import Sheet, fit_with_cold_caches
from tests.support.nodes import Nodes

SECTIONS = {
    "fit": against_peers.benchmark_default_fit,
    "search": against_peers.benchmark_search,
    "narrow": partial(against_peers.benchmark_real_sets, real_sets.NARROW, packed=False),
    "narrow-kept-aside": partial(against_peers.benchmark_real_sets, real_sets.NARROW_KEPT_ASIDE, packed=False),
    "vectors": partial(against_peers.benchmark_real_sets, real_sets.VECTORS, packed=True),
    "vectors-kept-aside": partial(against_peers.benchmark_real_sets, real_sets.VECTORS_KEPT_ASIDE, packed=True),
    "distortions": distortions.benchmark_distortions,
    "same-start": against_peers.benchmark_same_start,
    "servers": on_servers.benchmark_scale_and_shards,
    "vectors-on-servers": on_servers.benchmark_real_vectors,
    "dag": on_servers.benchmark_dag,
    "features": each_feature.benchmark_features,
    "report": each_feature.benchmark_report,
    "shapes": each_feature.benchmark_shapes,
    "refresh": each_feature.benchmark_refresh,
    "daily-partitions": daily_refit.benchmark_daily_partitions,
    "monthly-partitions": daily_refit.benchmark_monthly_partitions,
    "partitions-dag": daily_refit.benchmark_dag,
    "year": recurring.benchmark_year,
    "groups": groups.benchmark_groups,
    "group-means": each_feature.benchmark_group_means,
    "small": each_feature.benchmark_small,
    "command": each_feature.benchmark_command,
    "explanations": explanations.benchmark_explanations,
    "choice-of-k": segments.benchmark_choice_of_k,
    "segments": segments.benchmark_costs,
    "mixture": other_algorithms.benchmark_mixture,
    "prototypes": other_algorithms.benchmark_prototypes,
    "ward": other_algorithms.benchmark_ward,
    "size-limits": size_limits.benchmark_size_limits,
    "predict": predictions.benchmark_new_rows,
    "family-predictions": predictions.benchmark_family_predictions,
    "index": vector_search.benchmark_index,
    "hnsw": vector_search.benchmark_hnsw,
}
DEFAULT_SECTIONS = ["narrow-kept-aside", "vectors-kept-aside", "search", "small"]
QUICK_SECTIONS = ["fit", "same-start", "small"]


class Bench:
    def __init__(self, options, directory, client, exit_stack):
        self.exit_stack = exit_stack
        self.directory = directory
        self.client = client
        self.sheet = Sheet()
        self.rows = options.rows or (500_000 if options.quick else 10_000_000)
        self.seeds = range(options.seeds or (1 if options.quick else 3))
        self.in_clickhouse = options.in_clickhouse
        self.peers = options.peer
        self.base = data.read_parquet(options.data, options.columns) if options.data else data.read_flights()
        fit_with_cold_caches(
            client, data.create_resampled_table(client, "first", self.base, 1000), k=2
        )  # imports are not timed
        self.shape = f"{self.rows:,} x {self.base.shape[1]}"

    @cached_property
    def node_client(self):
        client = self.exit_stack.enter_context(Nodes(self.directory / "node", 1)).create_client()
        fit_with_cold_caches(client, data.create_resampled_table(client, "first", self.base, 1000), k=2)
        return client

    @cached_property
    def table(self):
        return data.create_resampled_table(self.client, "rows", self.base, self.rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"any of {', '.join(SECTIONS)}, or all; by default {', '.join(DEFAULT_SECTIONS)}"
    )
    parser.add_argument("--quick", action="store_true", help="a few sections, fewer rows, one seed")
    parser.add_argument("--data", type=Path, help="a Parquet file whose rows are resampled, in place of the flights")
    parser.add_argument("--columns", type=lambda text: text.split(","), help="its columns, as a,b,c")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--in-clickhouse", action="store_true", help="add the peers in SQL, which take minutes")
    parser.add_argument("--peer", action="append", choices=list(peers.PEERS), help="in place of the default peers")
    parser.add_argument("--chart", type=Path, help="a PNG file to draw")
    options = parser.parse_args()
    if unknown := set(options.sections) - {"all", *SECTIONS}:
        parser.error(f"there is no section {unknown.pop()}")

    logging.getLogger("airflow_kmeans").setLevel(logging.ERROR)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bench = Bench(options, directory, stack.enter_context(open_embedded_client(directory / "clickhouse")), stack)
        sections = options.sections or (QUICK_SECTIONS if options.quick else DEFAULT_SECTIONS)
        for section in SECTIONS if "all" in sections else sections:
            SECTIONS[section](bench)
    if options.chart:
        chart.draw_chart(bench.sheet.bars, options.chart)


if __name__ == "__main__":
    main()
