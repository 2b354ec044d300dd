"""Size limits: their time against a plain fit, and their SSE against `k-means-constrained`."""

from importlib.util import find_spec

import numpy as np

from benchmarks import data
from benchmarks.measure import fit_with_cold_caches, time_call

# K, and how far a size may differ from the mean.
_CASES = [(5, 0.1), (5, 0), (20, 0.1)]
_PEER_ROWS = 5000


def benchmark_size_limits(bench):
    """The comparison with `k-means-constrained` runs only if that package is installed."""
    # The first fit with limits imports the solver, which is not timed.
    small_table = data.create_resampled_table(bench.client, "few", bench.base, _PEER_ROWS)
    _fit_model(bench, small_table, 2, size_max=0.5, n_init=1)

    headers = "Work", "Seconds", "Without limits", "Ratio", "SSE over that without limits", "Smallest", "Largest"
    bench.sheet.start_table("Size limits", *headers)
    table = bench.table
    for k, slack in _CASES:
        plain_seconds, plain = time_call(lambda k=k: _fit_model(bench, table, k))
        limits = {"size_min": (1 - slack) / k, "size_max": (1 + slack) / k}
        seconds, model = time_call(lambda k=k, limits=limits: _fit_model(bench, table, k, **limits))
        ratios = f"{seconds / plain_seconds:.2f}x", f"{model.sse / plain.sse:.4f}"
        title = f"{bench.shape}, K={k}, within {slack:.0%}"
        bench.sheet.add_row(title, seconds, plain_seconds, *ratios, f"{min(model.sizes):,}", f"{max(model.sizes):,}")
    if find_spec("k_means_constrained"):
        _compare_with_peer(bench, small_table)


def _compare_with_peer(bench, table):
    from k_means_constrained import KMeansConstrained

    bench.sheet.start_table("Against k-means-constrained", "Work", "Our seconds", "Its seconds", "Our SSE over its")
    points = table.export(bench.client).astype(float)
    points = (points - points.mean(axis=0)) / points.std(axis=0)
    for k, slack in _CASES:
        limits = {"size_min": round((1 - slack) * _PEER_ROWS / k), "size_max": round((1 + slack) * _PEER_ROWS / k)}
        seconds, model = time_call(lambda k=k, limits=limits: _fit_model(bench, table, k, **limits))
        peer = KMeansConstrained(k, random_state=0, **limits)
        peer_seconds, labels = time_call(lambda peer=peer: peer.fit_predict(points))
        peer_sse = sum(points[labels == label].var(axis=0).sum() * np.sum(labels == label) for label in range(k))
        title = f"{_PEER_ROWS:,} x {table.width}, K={k}, within {slack:.0%}"
        bench.sheet.add_row(title, seconds, peer_seconds, f"{model.sse / peer_sse:.4f}")


def _fit_model(bench, table, k, **settings):
    return fit_with_cold_caches(bench.client, table, k=k, scaling="standard", **settings)
