"""The peers that work inside ClickHouse, on a table `points` of scaled arrays that is made for them beforehand."""

import sys
import time

import numpy as np

from benchmarks import data

MOVED_THRESHOLD = 1000
MAX_STEPS = 300


def create_points_table(client, points):
    data.create_table(client, "packed", points.shape[1], np.array_split(points, 10), packed=True)
    client.command("CREATE OR REPLACE VIEW points AS SELECT vector AS point FROM packed")


def fit_hierarchical(client, k):
    return np.array(client.query(f"SELECT hierarchicalKMeans({k})(point) FROM points").first_row[0])


def fit_published_recipe(client, k, seed, timeout_seconds):
    """
    K random rows are the seeds. Each step sorts a row's distances to all centroids, and feeds `avgForEachState`
    through a Null table and a materialized view. After the first step and every fifth, a query counts the moved points.
    """
    for statement in (
        "DROP TABLE IF EXISTS recipe_feed",
        "CREATE OR REPLACE TABLE recipe_assigned (step UInt32, cluster UInt32, point Array(Float32)) ENGINE = Null",
        "CREATE OR REPLACE TABLE recipe_centroids (step UInt32, cluster UInt32, "
        "mean AggregateFunction(avgForEach, Array(Float32))) ENGINE = AggregatingMergeTree ORDER BY (step, cluster)",
        "CREATE MATERIALIZED VIEW recipe_feed TO recipe_centroids AS "
        "SELECT step, cluster, avgForEachState(point) AS mean FROM recipe_assigned GROUP BY step, cluster",
        "INSERT INTO recipe_assigned SELECT 0, rowNumberInAllBlocks(), point "
        f"FROM (SELECT point FROM points ORDER BY cityHash64(point, {seed}) LIMIT {k})",
    ):
        client.command(statement)
    deadline = time.monotonic() + timeout_seconds
    for step in range(1, MAX_STEPS + 1):
        client.command(
            f"INSERT INTO recipe_assigned SELECT {step}, {_build_nearest_sql(step - 1)}.1, point FROM points"
        )
        if time.monotonic() > deadline:
            print(f"The recipe at K={k} was cut off, unfinished, after {step} steps.", file=sys.stderr)
            break
        if step == 1 or step % 5 == 0:
            moved = client.command(
                f"SELECT countIf({_build_nearest_sql(step - 1)}.1 != {_build_nearest_sql(step)}.1) FROM points"
            )
            if moved < MOVED_THRESHOLD:
                break
    client.command(f"SELECT sum(pow(L2Distance(point, {_build_nearest_sql(step)}.2), 2)) FROM points")
    return np.array([centroid for _, centroid in client.query(f"SELECT {_build_centroids_sql(step)}").first_row[0]])


def _build_centroids_sql(step):
    centroid = "CAST(avgForEachMerge(mean), 'Array(Float32)')"
    means = f"SELECT cluster, {centroid} AS centroid FROM recipe_centroids WHERE step = {step} GROUP BY cluster"
    return f"(SELECT groupArray((cluster, centroid)) FROM ({means}))"


def _build_nearest_sql(step):
    return f"(arraySort(entry -> L2Distance(point, entry.2), {_build_centroids_sql(step)})[1])"
