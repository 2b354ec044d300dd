"""Many groups of uneven size, against a scikit-learn loop that exports the rows and writes the labels back."""

import uuid
from functools import partial

import numpy as np
import pyarrow as pa
from sklearn.cluster import KMeans
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from airflow_kmeans import KMeansSpec, fit, fit_groups
from benchmarks.measure import time_call

_K = 4
_FEATURES = ["x0", "x1", "x2", "x3"]
_MEDIAN_SIZE = 200


def draw_group_sizes(group_count):
    """Return log-normal row counts: half are under 200, and one in a hundred is over 2,000."""
    return np.maximum(2 * _K, np.random.default_rng(0).lognormal(np.log(_MEDIAN_SIZE), 1, group_count).astype(int))


def create_grouped_table(client, name, sizes):
    """Create a table in which the groups' rows are shuffled, and each group has its own overlapping blobs and units."""
    random = np.random.default_rng(1)
    groups = random.permutation(np.repeat(np.arange(len(sizes), dtype="u4"), sizes))
    centers = random.normal(0, 2.5, (len(sizes), _K + 1, len(_FEATURES)))
    values = centers[groups, random.integers(_K + 1, size=len(groups))] + random.standard_normal((len(groups), 4))
    values *= random.uniform(0.5, 20, (len(sizes), len(_FEATURES)))[groups]
    columns = ", ".join(f"{feature} Float64" for feature in _FEATURES)
    client.command(f"CREATE OR REPLACE TABLE {name} (id UInt64, store UInt32, {columns}) ORDER BY id")
    features = dict(zip(_FEATURES, np.ascontiguousarray(values.T), strict=True))
    rows = pa.table({"id": np.arange(len(groups), dtype="u8"), "store": groups, **features})
    client.insert_arrow(name, rows, settings={"async_insert": 0})
    return name


def build_spec(table, **settings):
    """Return a spec with a new name and scikit-learn's scaling."""
    name = f"family_{uuid.uuid4().hex}"
    return KMeansSpec(name=name, source=table, features=_FEATURES, k=_K, scaling="standard", id_column="id", **settings)


def fit_family(client, table):
    """Fit every group of `table`, and return the name of the view with the labels."""
    spec = build_spec(table)
    fit_groups(client, spec, by="store")
    return f"kmeans_group_labels_{spec.name}"


@threadpool_limits.wrap(1)  # threads only slow such small fits
def fit_with_scikit_learn(client, table):
    """Export `table`, fit each group with the default settings, and return the name of the table with the labels."""
    frame = client.query_arrow(f"SELECT id, store, {', '.join(_FEATURES)} FROM {table}").to_pandas()
    values = frame[_FEATURES].to_numpy()
    clusters = np.empty(len(frame), "u4")
    for indexes in frame.groupby("store").indices.values():
        clusters[indexes] = KMeans(_K, random_state=0).fit(StandardScaler().fit_transform(values[indexes])).labels_
    client.command("CREATE OR REPLACE TABLE peer_labels (id UInt64, cluster UInt32) ORDER BY id")
    client.insert_arrow("peer_labels", pa.table({"id": frame["id"], "cluster": clusters}), settings={"async_insert": 0})
    return "peer_labels"


def compute_total_sse(client, table, labels):
    """Return the SSE of the partition in `labels`, with each group in its own standard deviations."""
    joined = f"{table} JOIN (SELECT id, cluster FROM {labels}) AS labels USING id"
    query = f"SELECT store, cluster, {', '.join(_FEATURES)} FROM {joined}"
    frame = client.query_arrow(query).to_pandas()
    assert len(frame) == client.command(f"SELECT count() FROM {table}")
    offsets = frame[_FEATURES] - frame.groupby(["store", "cluster"])[_FEATURES].transform("mean")
    return float((offsets**2 / frame.groupby("store")[_FEATURES].transform("var", ddof=0)).to_numpy().sum())


def benchmark_groups(bench):
    client = bench.client
    group_count = bench.rows // 10_000
    table = create_grouped_table(client, "warm_up", draw_group_sizes(3))
    fit_family(client, table)  # imports are not timed
    fit_with_scikit_learn(client, table)

    table = create_grouped_table(client, "groups", draw_group_sizes(group_count))
    bench.sheet.start_table(f"Groups of uneven size with labels, K={_K}", "Fit", "Seconds", "Total SSE")
    for title, function in {
        f"`fit_groups`, {group_count:,} groups": fit_family,
        "A scikit-learn loop with one export and one insert": fit_with_scikit_learn,
    }.items():
        seconds, labels = time_call(partial(function, client, table))
        bench.sheet.add_row(title, seconds, f"{compute_total_sse(client, table, labels):,.0f}")

    table = create_grouped_table(client, "groups", draw_group_sizes(10 * group_count))
    bench.sheet.add_row(
        f"`fit_groups`, {10 * group_count:,} groups", time_call(partial(fit_family, client, table))[0], ""
    )

    huge_size = bench.rows // 2
    table = create_grouped_table(client, "groups", np.append(huge_size, draw_group_sizes(group_count // 10)))
    seconds, _ = time_call(partial(fit, client, build_spec(table, where="store = 0")))
    bench.sheet.add_row(f"`fit`, one group of {huge_size:,} rows", seconds, "")
    seconds, _ = time_call(partial(fit_family, client, table))
    bench.sheet.add_row(f"`fit_groups`, that group and {group_count // 10:,} small ones", seconds, "")
