"""Gaussian mixtures, k-prototypes and Ward's method against the libraries that people use for them."""

import fastcluster
import numpy as np
from kmodes.kprototypes import KPrototypes
from scipy.cluster.hierarchy import fcluster
from sklearn.mixture import GaussianMixture

from airflow_kmeans.algorithms.ward.algorithm import CELL_COUNT
from benchmarks.data import Table, create_resampled_table
from benchmarks.measure import fit_with_cold_caches, time_call

K = 5
_HEADERS = "Work", "Our seconds", "Peer", "Its seconds with export", "We are faster by", "Our result", "Its result"
_CATEGORIES = {"f0": 12, "f1": 31, "f8": 2000, "f11": 4}
_SCIKIT_LEARN_ROWS, _KMODES_ROWS, _FASTCLUSTER_ROWS = 1_000_000, 1_000_000, 50_000


def benchmark_mixture(bench):
    """Full covariance. The result is the mean log-likelihood, which scikit-learn computes for both models."""
    bench.sheet.start_table("Gaussian mixtures: mean log-likelihood", *_HEADERS)
    rows = min(bench.rows, _SCIKIT_LEARN_ROWS)
    table = create_resampled_table(bench.client, "few", bench.base, rows)
    seconds, model = time_call(lambda: _fit_model(bench, table, algorithm="gaussian"))
    export, points = _export_standardized(bench, table)
    peer_seconds, peer = time_call(lambda: GaussianMixture(K, random_state=0).fit(points))
    points = points.astype(float)
    peer_score = peer.score(points)
    peer.means_, peer.weights_ = model.clusters.means, model.clusters.weights
    peer.precisions_cholesky_ = model.clusters.whitening.swapaxes(1, 2)
    _add_result_row(
        bench,
        f"{rows:,} x {table.width}, K={K}",
        seconds,
        "scikit-learn",
        export + peer_seconds,
        peer.score(points),
        peer_score,
    )

    table = bench.table
    seconds, _ = time_call(lambda: _fit_model(bench, table, algorithm="gaussian"))
    kmeans, _ = time_call(lambda: _fit_model(bench, table))
    _add_result_row(bench, f"{bench.shape}, K={K}", seconds, "our k-means", kmeans, "", "")


def benchmark_prototypes(bench):
    """Four of the twelve columns are cut into categories. The result is the cost for each row."""
    bench.sheet.start_table("k-prototypes: cost for each row", *_HEADERS)
    table = _create_categorical_table(bench, "mixed", bench.rows)
    seconds, model = time_call(lambda: _fit_model(bench, table, algorithm="prototypes"))
    kmeans, _ = time_call(lambda: _fit_model(bench, bench.table))
    _add_result_row(
        bench, f"{bench.shape}, K={K}", seconds, "our k-means on the numbers", kmeans, model.sse / model.rows, ""
    )

    rows = min(bench.rows, _KMODES_ROWS)
    table = _create_categorical_table(bench, "mixed", rows)
    seconds, model = time_call(lambda: _fit_model(bench, table, algorithm="prototypes"))
    coded = [table.features.index(column) for column in _CATEGORIES]
    columns = ", ".join(f"CAST({column}, 'Float32') AS {column}" for column in table.features)
    bench.client.command(f"CREATE OR REPLACE TABLE coded ENGINE = MergeTree ORDER BY () AS SELECT {columns} FROM mixed")
    export, points = _export_standardized(bench, Table("coded", table.width))
    # It takes hours at its defaults. One start that is cut short is a lower bound on its time.
    peer = KPrototypes(K, gamma=1, n_init=1, max_iter=1, random_state=0)
    peer_seconds, _ = time_call(lambda: peer.fit(points, categorical=coded))
    title = f"{rows:,} x {table.width}, K={K}"
    name = "kmodes, one start and one step"
    _add_result_row(bench, title, seconds, name, export + peer_seconds, model.sse / rows, peer.cost_ / rows)


def benchmark_ward(bench):
    """The result is the SSE for each row."""
    bench.sheet.start_table("Ward's method: SSE for each row", *_HEADERS)
    table = bench.table  # creating it is not timed
    seconds, model = time_call(lambda: _fit_model(bench, table, algorithm="ward"))
    kmeans, _ = time_call(lambda: _fit_model(bench, table, k=CELL_COUNT))
    _add_result_row(
        bench, f"{bench.shape}, K={K}", seconds, f"our k-means, K={CELL_COUNT:,}", kmeans, model.sse / model.rows, ""
    )

    table = Table("few", bench.table.width)
    rows = min(bench.rows, _FASTCLUSTER_ROWS)
    table.create(bench.client)
    bench.client.command(f"INSERT INTO few SELECT * FROM {bench.table.name} LIMIT {rows}")
    seconds, model = time_call(lambda: _fit_model(bench, table, algorithm="ward"))
    export, points = _export_standardized(bench, table)
    peer_seconds, labels = time_call(lambda: fcluster(fastcluster.linkage_vector(points, "ward"), K, "maxclust"))
    sse = sum(
        points[labels == label].astype(float).var(axis=0).sum() * np.mean(labels == label) for label in set(labels)
    )
    _add_result_row(
        bench, f"{rows:,} x {table.width}, K={K}", seconds, "fastcluster", export + peer_seconds, model.sse / rows, sse
    )


def _fit_model(bench, table, **settings):
    return fit_with_cold_caches(bench.client, table, **{"k": K, "scaling": "standard"} | settings)


def _export_standardized(bench, table):
    """The seconds of the export alone, and the scaled points."""
    seconds, points = time_call(lambda: table.export(bench.client))
    return seconds, ((points - points.mean(axis=0, dtype=float)) / points.std(axis=0, dtype=float)).astype("f4")


def _create_categorical_table(bench, name, rows):
    source = bench.table.name
    cuts = ", ".join(
        f"toLowCardinality(toString(toUInt32(({column} - (SELECT min({column}) FROM {source})) * {values} / "
        f"(SELECT max({column}) - min({column}) FROM {source})))) AS {column}"
        for column, values in _CATEGORIES.items()
    )
    query = f"SELECT * REPLACE ({cuts}) FROM {source} LIMIT {rows}"
    bench.client.command(f"CREATE OR REPLACE TABLE {name} ENGINE = MergeTree ORDER BY () AS {query}")
    table = Table(name, bench.table.width)
    table.stop_merges(bench.client)
    return table


def _add_result_row(bench, title, seconds, peer, peer_seconds, product_result, peer_result):
    results = (result and f"{result:.4f}" for result in (product_result, peer_result))
    bench.sheet.add_row(title, seconds, peer, peer_seconds, f"{peer_seconds / seconds:.2f}x", *results)
