"""
Product quantization: one byte encodes eight elements of a vector's offset from its cell's centroid.

Each subvector of eight elements has 256 centroids. Row `j` of the codebook holds centroid `j` of every subvector.
"""

import numpy as np

from airflow_kmeans.algorithms.kmeans.quick import run_quick_kmeans
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.deployments import Layout
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.record import Floats
from airflow_kmeans.vector_search.index import (
    BATCH_VALUES,
    CENTROID_COLUMNS,
    CENTROID_LAYOUT,
    GRANULE_READ_SETTINGS,
    Float32Array,
    Index,
    LoadedIndex,
    format_float32_array,
    query_cell_sizes,
    read_vectors,
    split_into_batches,
    write_centroids,
)

_SUBVECTOR_WIDTH = 8
_CODE_COUNT = 256
_SAMPLE_SIZE = 32 * _CODE_COUNT
#: `norm` is the squared length of the vector that the codes encode.
_COLUMNS = {"cell": "UInt16", "checksum": "UInt64", "norm": "Float32", "codes": "Array(UInt8)"}
_LAYOUT = Layout(order_by="cell", settings={**GRANULE_READ_SETTINGS, "index_granularity": 64})


def train_codebook(tables: Tables, loaded: LoadedIndex) -> None:
    """Train and store the centroids of each subvector, from a sample of the rows of `loaded`."""
    index = loaded.index
    size = min(_SAMPLE_SIZE, 2 * BATCH_VALUES // index.width)
    sample = read_vectors(tables.db, index.get_table_path("rows"), index.width, sample_size=size)
    subvectors = _split_subvectors(sample.values - loaded.centroids[sample.cells])
    codebooks = [
        np.resize(run_quick_kmeans(subvector, _CODE_COUNT, seed=0), (_CODE_COUNT, _SUBVECTOR_WIDTH))
        for subvector in subvectors
    ]
    tables.create(index.tables["codebook"], CENTROID_COLUMNS, CENTROID_LAYOUT)
    write_centroids(tables.db, index.get_table_path("codebook"), np.hstack(codebooks))


def write_codes(tables: Tables, loaded: LoadedIndex, previous: Index | None) -> None:
    """Store the codes of each distinct vector of `loaded`. Codes that `previous` has are copied from it."""
    db = tables.db
    index = loaded.index
    rows, codes = index.get_table_path("rows"), index.get_table_path("codes")
    tables.create(index.tables["codes"], _COLUMNS, _LAYOUT)
    if previous:
        is_retained = f"(cell, checksum) IN (SELECT cell, checksum FROM {rows})"
        db.insert_select(codes, f"SELECT * FROM {previous.get_table_path('codes')} WHERE {is_retained}")
    codebook = _split_subvectors(loaded.codebook)

    def build_missing_condition(cells: str = "1") -> str:
        return f"{cells} AND (cell, checksum) GLOBAL NOT IN (SELECT cell, checksum FROM {codes} WHERE {cells})"

    sizes = query_cell_sizes(db, rows, len(loaded.centroids), build_missing_condition())
    for cells in split_into_batches(np.flatnonzero(sizes), sizes * max(index.width, _CODE_COUNT)):
        vectors = read_vectors(db, rows, index.width, build_missing_condition(f"cell IN {sql.format_array(cells)}"))
        centers = loaded.centroids[vectors.cells]
        nearest_codes = [
            ((centroids**2).sum(axis=1) - subvector @ (2 * centroids.T)).argmin(axis=1)
            for subvector, centroids in zip(_split_subvectors(vectors.values - centers), codebook, strict=True)
        ]
        offsets = np.hstack([centroids[code] for centroids, code in zip(codebook, nearest_codes, strict=True)])
        norms = ((centers + offsets[:, : index.width]) ** 2).sum(axis=1)
        columns = (
            array.tolist() for array in (vectors.cells, vectors.checksums, norms, np.column_stack(nearest_codes))
        )
        db.insert(codes, _COLUMNS, [dict(zip(_COLUMNS, row, strict=True)) for row in zip(*columns, strict=True)])


def build_shortlist_sql(loaded: LoadedIndex, vector: Float32Array, cells: list[int], size: int) -> str:
    """Return a condition for the `size` vectors in `cells` whose codes are nearest to `vector`."""
    code_products = np.einsum("rcn,rn->rc", _split_subvectors(loaded.codebook), _split_subvectors(vector[None])[:, 0])
    centroid_products = np.einsum("ij,j->i", loaded.centroids[cells], vector)
    starts = f"range(1, {code_products.size}, {_CODE_COUNT})"
    product = (
        f"{format_float32_array(centroid_products)}[indexOf({sql.format_array(cells)}, cell)] + "
        f"arraySum((code, start) -> {format_float32_array(code_products)}[start + code], codes, {starts})"
    )
    return (
        f"(cell, checksum) GLOBAL IN (SELECT cell, checksum FROM {loaded.index.get_table_path('codes')} "
        f"WHERE cell IN {sql.format_array(cells)} ORDER BY norm - 2 * ({product}) LIMIT {size})"
    )


def _split_subvectors(vectors: Floats | Float32Array) -> Float32Array:
    """Return `vectors` with the shape (subvectors, vectors, elements). The last subvector is zero-padded."""
    padded = np.pad(vectors.astype(np.float32), [(0, 0), (0, -vectors.shape[1] % _SUBVECTOR_WIDTH)])
    return padded.reshape(len(vectors), -1, _SUBVECTOR_WIDTH).swapaxes(0, 1)
