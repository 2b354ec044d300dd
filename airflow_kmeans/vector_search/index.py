"""
A stored index: its description, and reads of its tables.

The index is an inverted file. Each of the model's clusters is split into cells, and the vectors are stored in the
order of their cells, so that a search reads only the cells nearest to its vector.
"""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.deployments import Layout
from airflow_kmeans.clickhouse.replies import to_matrix
from airflow_kmeans.clickhouse.settings import Settings
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.space import Space
from airflow_kmeans.model.model import Model
from airflow_kmeans.record import Floats, Record, StoredFloats
from airflow_kmeans.registry.indexes import get_index_view_name
from airflow_kmeans.vector_search.recall import DEFAULT_RECALL, DEFAULT_TOP, RecallCurves

Float32Array = NDArray[np.float32]
Integers = NDArray[np.int64]

#: The approximate number of vector elements that the worker reads in one query.
BATCH_VALUES = 2**22
#: Table settings that compress each granule separately, so that it can be read alone.
GRANULE_READ_SETTINGS: Settings = {"min_bytes_for_wide_part": 0, "min_compress_block_size": 1}
CENTROID_COLUMNS = {"position": "UInt16", "centroid": "Array(Float32)"}
CENTROID_LAYOUT = Layout(order_by="position")


class Compression(Record):
    """A compressed search re-ranks `shortlist` vectors per hit, and retains the share `recall` of the hits."""

    shortlist: int
    recall: float


class Index(Record):
    """
    The description of one build of an index.

    :param trained: The name prefix of the tables that later builds can share: the centroids and the codebook.
    :param built: The name prefix of this build's own tables: the rows and the codes.
    :param source: The SQL for the source after FROM. `cluster` is set if the rows are kept on its shards.
    :param condition: The SQL for the filter on the source's rows. It is None in an index of format 2.
    :param lookup_database: The database in which unqualified names in `source` and `condition` resolve, if needed.
    :param mean: What is subtracted from each point, so that Float32 is precise enough far from the origin.
    :param cells: The number of cells of each cluster.
    :param trained_rows: The source's row count when the cells were trained.
    :param trained_probes: The probe count of a default search after training. It is None in an index of format 2.
    :param unmeasured_rows: The rows added or removed since `curves` were measured on the whole index.
    :param unmeasured_sample_size: The number of added vectors in the table "unmeasured", which await a measurement.
    """

    name: str
    version: int
    database: str
    trained: str
    built: str
    source: str
    condition: str | None = None
    lookup_database: str | None = None
    cluster: str | None
    id_column: str
    id_type: str
    space: Space
    mean: StoredFloats
    compress: bool
    wanted_cells: int | None
    trained_rows: int
    trained_probes: int | None = None
    cells: list[int] = []
    rows: int = 0
    unmeasured_rows: int = 0
    unmeasured_sample_size: int = 0
    curves: RecallCurves = RecallCurves()
    compression: Compression | None = None

    @property
    def tables(self) -> dict[str, str]:
        """The name of the table for each purpose."""
        owners = dict.fromkeys(("centroids", "codebook"), self.trained)
        owners |= dict.fromkeys(("rows", "codes", "unmeasured"), self.built)
        return {purpose: f"{owner}_{purpose}" for purpose, owner in owners.items()}

    def get_table_path(self, purpose: str) -> str:
        """Return the quoted, qualified name of the table for `purpose`, a key of `tables`."""
        return sql.quote_identifier(self.database, self.tables[purpose])

    @property
    def width(self) -> int:
        """The number of dimensions."""
        return len(self.mean)

    @property
    def default_probes(self) -> int:
        """The number of cells that a search with the default `top` and `recall` reads."""
        return self.curves.get_probe_count(DEFAULT_TOP, DEFAULT_RECALL, sum(self.cells))

    def build_stored_vector_sql(self, point: str) -> str:
        """Return SQL that converts `point` of `space` to the stored form: centered, in Float32."""
        return f"CAST({point} - {sql.format_floats(self.mean)}, 'Array(Float32)')"

    def build_distance_sql(self, vector: str, column: str = "vector") -> str:
        """Return SQL for the distance of `column` from `vector`. For unit vectors, 1 - cos is half the squared L2."""
        return (
            f"L2SquaredDistance({column}, {vector}) / 2"
            if self.space.unit_length
            else f"L2Distance({column}, {vector})"
        )


class Vectors(NamedTuple):
    """Distinct stored vectors, each with its cell and its checksum."""

    cells: Integers
    checksums: NDArray[np.uint64]
    values: Floats


@dataclass(frozen=True)
class LoadedIndex:
    """An index with the arrays that a search needs in memory. `codebook` is empty unless it is compressed."""

    index: Index
    centroids: Float32Array
    squared_norms: Float32Array
    codebook: Float32Array

    @classmethod
    def load_tables(cls, db: Connection, index: Index) -> "LoadedIndex":
        """Read the centroids and the codebook of `index`, and return the loaded index."""
        centroids = read_centroids(db, index.get_table_path("centroids"))
        codebook = read_centroids(db, index.get_table_path("codebook")) if index.compression else centroids[:0]
        return cls(index, centroids, np.einsum("ij,ij->i", centroids, centroids), codebook)

    def compute_cell_scores(self, vector: Float32Array) -> Float32Array:
        """Return a score for each cell that increases with its centroid's distance from `vector`."""
        # A matrix product would leave BLAS threads spinning while ClickHouse searches.
        scores: Float32Array = self.squared_norms - 2 * np.einsum("ij,j->i", self.centroids, vector)
        return scores


def resolve_model_name(model: str | Model, database: str | None) -> tuple[str, str | None]:
    """Return the name and the database of a model that is given as a `Model` or by its name."""
    if isinstance(model, Model):
        return model.name, database or model.database
    return model, database


def find_index(tables: Tables, name: str) -> Index | None:
    """Return the current index of the model `name`, or None."""
    if not tables.filter_existing(get_index_view_name(name)):
        return None
    rows = tables.db.query_rows(f"SELECT details FROM {tables.qualify_name(get_index_view_name(name))}")
    return Index.model_validate_json(rows[0]["details"]) if rows else None


def require_index(tables: Tables, name: str) -> Index:
    """Return the current index of the model `name`, or raise `KMeansError` if the user can see none."""
    if not (index := find_index(tables, name)):
        raise KMeansError(
            f"The database {tables.database!r} has no index for {name!r}, or this user has no SELECT grant on it. "
            "Build one with build_index, or with the command airflow-kmeans index."
        )
    return index


def read_centroids(db: Connection, table: str) -> Float32Array:
    """Return `table`, which has `CENTROID_COLUMNS`, as a matrix. It is read in batches."""
    count, width = db.query_row(f"SELECT count() AS count, max(length(centroid)) AS width FROM {table}").values()
    centroids = np.empty((count, width), np.float32)
    step = BATCH_VALUES // width
    for start in range(0, count, step):
        query = f"SELECT centroid FROM {table} WHERE position BETWEEN {start} AND {start + step - 1} ORDER BY position"
        centroids[start : start + step] = to_matrix(db.query_columns(query)["centroid"], width)
    return centroids


def write_centroids(db: Connection, table: str, centroids: Floats, first_position: int = 0) -> None:
    """Insert `centroids` into `table`, at consecutive positions from `first_position`."""
    rows = [
        {"position": first_position + offset, "centroid": centroid}
        for offset, centroid in enumerate(centroids.tolist())
    ]
    db.insert(table, CENTROID_COLUMNS, rows)


def read_vectors(db: Connection, table: str, width: int, where: str = "1", sample_size: int = 0) -> Vectors:
    """Return the distinct vectors of `table` that match `where`, by cell. A nonzero `sample_size` limits them."""
    if sample_size:
        lowest = f"SELECT DISTINCT checksum FROM {table} WHERE {where} ORDER BY checksum LIMIT {sample_size}"
        where = f"{where} AND checksum GLOBAL IN ({lowest})"
    reply = db.query_columns(
        f"SELECT cell, checksum, vector FROM {table} WHERE {where} ORDER BY cell, checksum LIMIT 1 BY checksum"
    )
    cells = np.array(reply["cell"].to_pylist(), np.int64)
    checksums = np.array(reply["checksum"].to_pylist(), np.uint64)
    return Vectors(cells, checksums, to_matrix(reply["vector"], width))


def query_cell_sizes(db: Connection, table: str, cell_count: int, where: str = "1") -> Integers:
    """Return the number of rows of `table` that match `where` in each of `cell_count` cells."""
    sizes = np.zeros(cell_count, np.int64)
    for row in db.query_rows(f"SELECT cell, count() AS size FROM {table} WHERE {where} GROUP BY cell"):
        sizes[row["cell"]] = row["size"]
    return sizes


def split_into_batches(
    items: Sequence[int] | Integers, value_counts: Integers, batch_values: int = BATCH_VALUES
) -> Iterator[list[int]]:
    """Yield consecutive batches of `items` whose `value_counts`, indexed by item, sum to about `batch_values`."""
    batch_indices = np.cumsum(value_counts[items]) // batch_values
    return (batch.tolist() for batch in np.split(items, np.flatnonzero(np.diff(batch_indices)) + 1) if len(batch))


def format_float32_array(values: Floats | Float32Array) -> str:
    """Return `values` as an Array(Float32) literal, in the form that ClickHouse parses fastest."""
    return f"reinterpret(base64Decode('{base64.b64encode(values.astype('<f4').tobytes()).decode()}'), 'Array(Float32)')"
