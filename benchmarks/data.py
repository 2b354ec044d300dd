"""Overlapping, skewed tables: real rows, resampled with noise."""

import io
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from airflow_kmeans.demo.flights import read_flights_csv

NOISE = 0.1
_CHUNK_NUMBERS = 12_000_000
_FLIGHT_COLUMNS = (
    "month day dep_time sched_dep_time dep_delay arr_time sched_arr_time arr_delay flight air_time distance minute"
)


def read_flights():
    return pd.read_csv(io.BytesIO(read_flights_csv()))[_FLIGHT_COLUMNS.split()].dropna().to_numpy(float)


def read_parquet(path, columns=None):
    """The named columns, or else the first twelve number columns."""
    frame = pd.read_parquet(path, columns=columns)
    return (frame if columns else frame.select_dtypes("number").iloc[:, :12]).dropna().to_numpy(float)


def resample_rows(base, rows, seed=0):
    """Float32 chunks of `base`'s rows, each with noise of a tenth of its column's deviation."""
    random = np.random.default_rng(seed)
    noise = (NOISE * base.std(axis=0)).astype("f4")
    base = base.astype("f4")
    chunk_rows = _CHUNK_NUMBERS // base.shape[1]
    for start in range(0, rows, chunk_rows):
        picked = base[random.integers(len(base), size=min(chunk_rows, rows - start))]
        yield picked + noise * random.standard_normal(picked.shape, dtype="f4")


@dataclass(frozen=True)
class Table:
    """An ordinary MergeTree table, with a Float32 column for each feature or with one array."""

    name: str
    width: int
    packed: bool = False

    @property
    def features(self):
        return ["vector"] if self.packed else [f"f{index}" for index in range(self.width)]

    def create(self, client):
        columns = ", ".join(f"{name} {'Array(Float32)' if self.packed else 'Float32'}" for name in self.features)
        client.command(f"CREATE OR REPLACE TABLE {self.name} ({columns}) ENGINE = MergeTree ORDER BY tuple()")

    def insert(self, client, chunk):
        arrays = [pa.FixedSizeListArray.from_arrays(chunk.ravel(), self.width)] if self.packed else list(chunk.T.copy())
        client.insert_arrow(self.name, pa.table(arrays, names=self.features), settings={"async_insert": 0})

    def stop_merges(self, client):
        """No merge may compete with a timed run."""
        client.command(f"SYSTEM STOP MERGES {self.name}")

    def merge_parts(self, client):
        """Merge the table into one part, as a server does in time."""
        client.command(f"SYSTEM START MERGES {self.name}")
        client.command(f"OPTIMIZE TABLE {self.name} FINAL")

    def export(self, client):
        """The rows as the Float32 matrix that the peers take, by the quickest way that was found."""
        reply = client.query_arrow(
            f"SELECT * FROM {self.name}", settings={"output_format_arrow_compression_method": "none"}
        )
        if self.packed:
            return np.concatenate([chunk.flatten().to_numpy() for chunk in reply[0].chunks]).reshape(-1, self.width)
        matrix = np.empty((reply.num_rows, self.width), "f4")
        start = 0
        for batch in reply.to_batches():
            np.stack([column.to_numpy() for column in batch.columns], axis=1, out=matrix[start : start + len(batch)])
            start += len(batch)
        return matrix


def create_resampled_table(client, name, base, rows, *, packed=False):
    """A table of `rows` noisy copies of `base`'s rows."""
    return create_table(client, name, base.shape[1], resample_rows(base, rows), packed=packed)


def create_table(client, name, width, chunks, *, packed=False):
    table = Table(name, width, packed)
    table.create(client)
    table.stop_merges(client)
    for chunk in chunks:
        table.insert(client, chunk)
    table.merge_parts(client)
    return table
