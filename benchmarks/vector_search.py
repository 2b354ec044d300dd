"""Search and near-duplicates on real vectors, beside a full scan, ClickHouse's HNSW index and faiss."""

import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa

from airflow_kmeans import KMeansSpec, fit
from airflow_kmeans.vector_search.build import build_index
from airflow_kmeans.vector_search.duplicates import find_duplicates
from airflow_kmeans.vector_search.search import search
from benchmarks import vectors
from benchmarks.measure import time_call

QUERIES, TOP, K = 200, 10, 256


class Corpus:
    """Vectors in a table of their own name, and queries that are not among them."""

    def __init__(self, bench, name, points):
        points = np.random.default_rng(1).permutation(points)
        self.client = bench.client
        self.sheet = bench.sheet
        self.name = name
        self.queries, self.points = points[:QUERIES], points[QUERIES:]
        self.shape = f"{len(self.points):,} x {points.shape[1]}"
        self.client.command(f"CREATE OR REPLACE TABLE {name} (id UInt64, vector Array(Float32)) ORDER BY id")
        arrays = pa.FixedSizeListArray.from_arrays(self.points.ravel(), points.shape[1])
        self.client.insert_arrow(name, pa.table({"id": np.arange(len(self.points), dtype="u8"), "vector": arrays}))
        self.wait_for_merges()
        half_squared_norms = np.einsum("ij,ij->i", self.points, self.points) / 2
        shortlists = [
            shortlist
            for batch in np.array_split(self.queries, 4)
            for shortlist in np.argpartition(half_squared_norms - batch @ self.points.T, 100, axis=1)[:, :100]
        ]
        self.limits = [
            np.sort(self.compute_distances(*pair))[TOP - 1] for pair in zip(self.queries, shortlists, strict=True)
        ]

    def wait_for_merges(self):
        """No merge may compete with a timed search."""
        while self.client.command("SELECT count() FROM system.merges"):
            time.sleep(0.2)

    def start_table(self, title):
        columns = ("Method", "Build, s", f"Recall at {TOP}", "ms a query", "Beside a full scan", "KB read")
        self.sheet.start_table(f"{title}, {self.shape}", *columns)
        self.scan = None
        self.measure_search("Full scan", "", self.search_with_sql, queries=20)

    def measure_search(self, method, build, find, queries=QUERIES):
        """A row of the table. A hit counts if it is no further than the last true one, since rows may tie."""
        self.wait_for_merges()
        find(self.queries[0])
        before = _get_bytes_read()
        seconds, hits = zip(*(time_call(partial(find, query)) for query in self.queries[:queries]), strict=True)
        kilobytes_read = (_get_bytes_read() - before) // queries // 1000
        hit_counts = [
            (self.compute_distances(query, ids) <= limit * (1 + 1e-6)).sum()
            for query, ids, limit in zip(self.queries, hits, self.limits, strict=False)
        ]
        self.scan = self.scan or median(seconds)
        speed = f"{self.scan / median(seconds):.1f}x"
        self.sheet.add_row(
            method, build, sum(hit_counts) / (TOP * queries), 1000 * median(seconds), speed, f"{kilobytes_read:,}"
        )

    def search_with_sql(self, query):
        order = f"ORDER BY L2Distance(vector, CAST('{query.tolist()}', 'Array(Float32)')) LIMIT {TOP}"
        return list(map(int, self.client.raw_query(f"SELECT id FROM {self.name} {order}").split()))

    def search_with_index(self, query, **options):
        return [hit.id for hit in search(self.client, self.name, query, TOP, **options)]

    def compute_distances(self, query, ids):
        return np.linalg.norm(self.points[ids] - query.astype(float), axis=1)


def _get_bytes_read():
    """All that this process, and so embedded ClickHouse, has read from files."""
    return int(Path("/proc/self/io").read_text().split()[1])


def _create_patch_corpus(bench):
    return Corpus(bench, "patches", vectors.load_patches(bench.rows // 10 + QUERIES))


def benchmark_index(bench):
    for title, corpus, within in [
        ("Fashion-MNIST patches", lambda: _create_patch_corpus(bench), 30),
        ("WordNet embeddings", lambda: Corpus(bench, "wordnet", vectors.load_embeddings()), 0.3),
    ]:
        _compare_with_faiss(corpus(), title, within)


def _compare_with_faiss(corpus, title, within):
    import faiss

    client = corpus.client
    points = corpus.points
    corpus.start_table(title)
    spec = KMeansSpec(name=corpus.name, source=corpus.name, features="vector", k=K, id_column="id")
    fit_seconds, model = time_call(lambda: fit(client, spec))
    build_seconds, built = time_call(lambda: build_index(client, model))
    corpus.measure_search(
        f"`search`, {built.probes} of {built.cells:,} cells",
        f"{fit_seconds:.1f} + {build_seconds:.1f}",
        corpus.search_with_index,
    )
    corpus.measure_search("`search(recall=0.99)`", "", partial(corpus.search_with_index, recall=0.99))
    corpus.measure_search("`search(recall=1)`", "", partial(corpus.search_with_index, recall=1), queries=20)
    view = f"SELECT id FROM {built.view}(vector = {{}}, top = {TOP})"
    corpus.measure_search(
        "The SQL view", "", lambda query: list(map(int, client.raw_query(view.format(query.tolist())).split()))
    )
    duplicates_seconds, duplicates = time_call(lambda: find_duplicates(client, corpus.name, within))
    pairs, joined = _count_joined_pairs(corpus, duplicates.table, within)
    build_seconds, _ = time_call(lambda: build_index(client, model, compress=True))
    corpus.measure_search("`search`, compressed", f"{fit_seconds:.1f} + {build_seconds:.1f}", corpus.search_with_index)

    peer = faiss.index_factory(points.shape[1], f"IVF{built.cells},Flat")
    peer.cp.max_points_per_centroid, peer.cp.niter, peer.nprobe = 40, 10, built.probes
    build_seconds, _ = time_call(lambda: (peer.train(points), peer.add(points)))
    corpus.measure_search(
        "faiss IVF, the same cells and probes", build_seconds, lambda query: peer.search(query[None], TOP)[1][0]
    )

    corpus.sheet.start_table(
        f"{title}, duplicates within {within}", "s", "Duplicates", "Pairs checked", "Of those in one group"
    )
    corpus.sheet.add_row(duplicates_seconds, f"{duplicates.duplicates:,}", f"{pairs:,}", f"{joined / pairs:.2%}")


def _count_joined_pairs(corpus, table, within, rows=1000):
    """The pairs that brute force finds for some rows, and how many of them share an id to keep."""
    keep_ids = corpus.client.query_arrow(f"SELECT keep_id FROM {table} ORDER BY id")[0].to_numpy()
    half_squared_norms = np.einsum("ij,ij->i", corpus.points, corpus.points) / 2
    pairs = joined = 0
    for batch in np.array_split(np.arange(rows), 20):
        candidates = (
            half_squared_norms - corpus.points[batch] @ corpus.points.T <= within**2 - half_squared_norms[batch, None]
        )
        for row, near in zip(batch, map(np.flatnonzero, candidates), strict=True):
            near = near[(near != row) & (corpus.compute_distances(corpus.points[row], near) <= within)]
            pairs, joined = pairs + len(near), joined + (keep_ids[near] == keep_ids[row]).sum()
    return pairs, joined


def benchmark_hnsw(bench):
    corpus = _create_patch_corpus(bench)
    corpus.start_table("ClickHouse's HNSW index on Fashion-MNIST patches")
    index_type = f"vector_similarity('hnsw', 'L2Distance', {corpus.points.shape[1]})"
    bench.client.command(f"ALTER TABLE {corpus.name} ADD INDEX hnsw vector TYPE {index_type}")
    build = f"ALTER TABLE {corpus.name} MATERIALIZE INDEX hnsw SETTINGS mutations_sync = 1"
    corpus.measure_search(
        "HNSW, default settings", time_call(lambda: bench.client.command(build))[0], corpus.search_with_sql
    )
