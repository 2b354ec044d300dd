"""Test data in a database of its own."""

import numpy as np
import pyarrow as pa

from airflow_kmeans import KMeansSpec, fit


class Workspace:
    """A fresh database, which is the client's current one."""

    def __init__(self, client, database):
        self.client, self.database = client, database

    def execute_statements(self, *statements):
        for statement in statements:
            self.client.command(statement)

    def query_rows(self, query):
        return self.client.query(query).result_rows

    def query_column(self, query):
        return [row[0] for row in self.query_rows(query)]

    def create_table(self, columns, rows, name="data", engine="MergeTree ORDER BY tuple()"):
        """`columns` and `rows` are SQL, as in `create_table("x Float64", "(1), (2)")`."""
        self.execute_statements(f"CREATE OR REPLACE TABLE {name} ({columns}) ENGINE = {engine}")
        if rows:
            self.execute_statements(f"INSERT INTO {name} SETTINGS async_insert = 0 VALUES {rows}")

    def create_points_table(self, points, name="data", *, packed=False, weights=None, row_mask=None):
        """Create a table of `id`, `w`, and `x0`, `x1`, ... or the array `vector`. Return the features' names."""
        points = np.asarray(points)
        points = points.reshape(len(points), -1).astype("f4" if points.dtype == "f4" else "f8")
        column_type = "Float32" if points.dtype == "f4" else "Float64"
        if packed:
            features = {"vector": pa.FixedSizeListArray.from_arrays(points.ravel(), points.shape[1])}
            column_type = f"Array({column_type})"
        else:
            features = {f"x{index}": column.copy() for index, column in enumerate(points.T)}
        columns = ["id UInt64, w Float64", *(f"{feature} {column_type}" for feature in features)]
        self.create_table(", ".join(columns), "", name)
        weights = np.ones(len(points)) if weights is None else np.asarray(weights, float)
        arrow = pa.table({"id": np.arange(len(points), dtype="u8"), "w": weights, **features})
        if row_mask is not None:
            arrow = arrow.filter(row_mask)
        self.client.insert_arrow(name, arrow, settings={"async_insert": 0})
        return list(features)

    def build_spec(self, features, **settings):
        defaults = {"name": "model", "source": f"{self.database}.data", "database": self.database}
        return KMeansSpec(features=features, **defaults | settings)

    def fit_model(self, features, **settings):
        return fit(self.client, self.build_spec(features, **settings))

    def predict_clusters(self, model, table="data", order="id"):
        return self.query_column(f"SELECT {model.cluster_sql()} FROM {table} ORDER BY {order}")

    def list_scratch_tables(self):
        return self.query_column(
            f"SELECT name FROM system.tables WHERE database = '{self.database}' "
            "AND match(name, '^kmeans_(scratch|lease|draft|widened)_')"
        )


def generate_blobs(rows, centres, spread=1.0, seed=0):
    """Return `rows` Gaussian points around `centres`, and the index of each point's center."""
    random = np.random.default_rng(seed)
    centres = np.asarray(centres, float)
    labels = random.integers(len(centres), size=rows)
    return centres[labels] + spread * random.standard_normal((rows, centres.shape[1])), labels


def assert_same_model(actual, expected):
    assert actual.cluster_ids == expected.cluster_ids
    assert (actual.sizes, actual.iterations) == (expected.sizes, expected.iterations)
    np.testing.assert_allclose(actual.centroids, expected.centroids, rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(actual.sse, expected.sse, rtol=1e-9)
