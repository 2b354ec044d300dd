"""The product under its default settings against other tools, on the same rows and cores."""

from collections import defaultdict
from functools import partial

import numpy as np

from benchmarks import data, peers, recipe
from benchmarks.measure import Runs, fit_with_cold_caches, time_call

# A peer's SSE may exceed ours by this share.
_SSE_MARGIN = 0.005
# The SQL recipe times out at this multiple of the product's duration.
_RECIPE_TIMEOUT_FACTOR = 25
# Below this K, e-means takes several times as long as the polish on narrow rows.
_MIN_E_MEANS_K = 50
_HEADERS = "Work", "Engine", "Our seconds", "Peer", "Its seconds, with export", "We are faster by", "Its SSE"
_EMBEDDED = "Embedded"


class Comparison:
    """One table in each of `clients`, by engine. The peers get its points as we prepare them, at no cost."""

    def __init__(self, bench, table, clients):
        self.bench = bench
        self.table = table
        self.clients = clients
        self.export_seconds = {
            engine: min(time_call(partial(table.export, client))[0] for _ in range(3))
            for engine, client in clients.items()
        }
        self.space = fit_with_cold_caches(bench.client, table, k=2).space
        self.points = table.export(bench.client)
        for chunk in np.array_split(self.points, 100):
            chunk[:] = self.convert_to_points(chunk)

    def convert_to_points(self, values):
        return self.space.scale_values(self.space.encode_values(values))

    def compute_sse(self, centroids):
        return peers.compute_sse(self.points, centroids)

    def measure_fits(self, seed, runs_by_engine, **settings):
        """Add a fit in each engine to `runs_by_engine`, and return the last model."""
        for engine, client in self.clients.items():
            model = runs_by_engine[engine].measure_call(
                partial(fit_with_cold_caches, client, self.table, seed=seed, **settings),
                lambda model: self.compute_sse(self.convert_to_points(model.centroids)),
            )
        return model

    def compare_at_k(self, title, k, names):
        """Alternate the product with the peers `names`. After the first seed, only the reference peer runs again."""
        product_runs, peer_runs = defaultdict(Runs), defaultdict(Runs)
        names = self.bench.peers or names
        for seed in self.bench.seeds:
            self.measure_fits(seed, product_runs, k=k)
            max_sse = product_runs[_EMBEDDED].median_sse * (1 + _SSE_MARGIN)
            for name in names:
                shorter_runs = [runs for other, runs in peer_runs.items() if other != name and other in peers.E_MEANS]
                if name in peers.E_MEANS and not seed and any(runs.median_sse <= max_sse for runs in shorter_runs):
                    continue
                peers.PEERS[name](self.points[:2000], 2, 0)  # imports are not timed
                peer_runs[name].measure_call(partial(peers.PEERS[name], self.points, k, seed), self.compute_sse)
            if not seed:
                names = [_choose_reference(peer_runs, max_sse)]
        self.print_results(title, product_runs, peer_runs, names[0])
        if self.bench.in_clickhouse:
            self._compare_with_sql(k, product_runs[_EMBEDDED])

    def print_results(self, title, product_runs, peer_runs, reference):
        """Print a row for each engine against the peer `reference`, and one for each other peer."""
        for engine, runs in product_runs.items():
            total = peer_runs[reference].median_seconds + self.export_seconds[engine]
            self._print_row(title, engine, runs, reference, total, peer_runs[reference].median_sse)
            self.bench.sheet.bars.append((f"{title}, {engine.lower()}", runs.median_seconds, reference, total))
        for name, runs in peer_runs.items():
            if name != reference:
                total = runs.median_seconds + self.export_seconds[_EMBEDDED]
                self._print_row("", "", product_runs[_EMBEDDED], name, total, runs.median_sse)

    def _print_row(self, title, engine, runs, peer, peer_seconds, peer_sse):
        ratio, sse_difference = peer_seconds / runs.median_seconds, peer_sse / runs.median_sse - 1
        self.bench.sheet.add_row(
            title, engine, runs.median_seconds, peer, peer_seconds, f"{ratio:.2f}x", f"{sse_difference:+.2%}"
        )

    def _compare_with_sql(self, k, runs):
        client = self.bench.client
        recipe.create_points_table(client, self.points)
        timeout = _RECIPE_TIMEOUT_FACTOR * runs.median_seconds
        for name, function in {
            "`hierarchicalKMeans`, a sample": partial(recipe.fit_hierarchical, client, k),
            "The SQL recipe": partial(recipe.fit_published_recipe, client, k, 0, timeout),
        }.items():
            seconds, centroids = time_call(function)
            self._print_row("", "", runs, name, seconds, self.compute_sse(centroids))


def _choose_reference(peer_runs, max_sse):
    """Return the fastest peer with an SSE up to `max_sse`, or else the best. The polish counts at any SSE."""
    qualified = [name for name, runs in peer_runs.items() if runs.median_sse <= max_sse or name == peers.POLISH]
    if not qualified:
        return min(peer_runs, key=lambda name: peer_runs[name].median_sse)
    return min(qualified, key=lambda name: peer_runs[name].median_seconds)


def _choose_narrow_peers(k):
    return [peers.POLISH, *(list(peers.E_MEANS)[:1] if k >= _MIN_E_MEANS_K else [])]


def benchmark_real_sets(real_sets, bench, *, packed):
    bench.sheet.start_table("Real vectors" if packed else "Real narrow rows", *_HEADERS)
    for real_set in real_sets:
        matrix = real_set.load_matrix(round(real_set.share * bench.rows))
        row_count, width = matrix.shape
        clients = {_EMBEDDED: bench.client, "Node": bench.node_client}
        for client in clients.values():
            table = data.create_table(client, "real", width, np.array_split(matrix, 5), packed=packed)
        del matrix
        comparison = Comparison(bench, table, clients)
        for k in real_set.ks:
            names = [*peers.E_MEANS, *peers.SUPER_K_MEANS] if packed else _choose_narrow_peers(k)
            comparison.compare_at_k(f"{real_set.title}, {row_count:,} x {width}, K={k}", k, names)


def benchmark_default_fit(bench):
    bench.sheet.start_table("Resampled rows", *_HEADERS)
    comparison = Comparison(bench, bench.table, {_EMBEDDED: bench.client})
    for k in (5, 20, 100):
        comparison.compare_at_k(f"{bench.shape}, K={k}", k, _choose_narrow_peers(k))


def benchmark_search(bench):
    """The SSE is that of the K which we choose. The peer fits every K, and choosing is not counted against it."""
    bench.sheet.start_table("A search over K", *_HEADERS)
    comparison = Comparison(bench, bench.table, {_EMBEDDED: bench.client})
    ks = range(2, 21)
    product_runs, peer_runs = defaultdict(Runs), Runs()
    peers.fit_sample_then_refine(comparison.points[:2000], 2, 0)  # imports are not timed

    def fit_every_k(seed, chosen_k):
        return {k: peers.fit_sample_then_refine(comparison.points, k, seed) for k in ks}[chosen_k]

    for seed in bench.seeds:
        model = comparison.measure_fits(seed, product_runs, k=ks)
        peer_runs.measure_call(partial(fit_every_k, seed, model.k), comparison.compute_sse)
    comparison.print_results(f"{bench.shape}, K=2..20", product_runs, {peers.POLISH: peer_runs}, peers.POLISH)


def benchmark_same_start(bench):
    bench.sheet.start_table("Steps from a given start", *_HEADERS)
    comparison = Comparison(bench, bench.table, {_EMBEDDED: bench.client})
    product_runs, peer_runs = defaultdict(Runs), Runs()
    for seed in bench.seeds:
        start = comparison.points[5 * seed : 5 * seed + 5]
        given = comparison.space.to_source_units(start.astype(float))
        comparison.measure_fits(seed, product_runs, init=given, max_iterations=40, moved_threshold=1)
        peer_runs.measure_call(
            partial(peers.fit_scikit_learn, comparison.points, 5, seed, init=start, tol=0, max_iter=40),
            comparison.compute_sse,
        )
    comparison.print_results(f"{bench.shape}, K=5, 40 steps", product_runs, {"scikit-learn": peer_runs}, "scikit-learn")
