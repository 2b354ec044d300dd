import pytest

from airflow_kmeans import KMeansSpec
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.files.columns import RequiredColumns
from airflow_kmeans.files.loading import ROW_INDEX, load_file
from airflow_kmeans.files.options import ReadOptions
from airflow_kmeans.registry.store import Store


@pytest.fixture(scope="session")
def files_store(client):
    return Store(Connection(client), "loaded_files")


@pytest.fixture
def read_file(files_store, tmp_path):
    """A function that writes a file and returns its loaded columns. `read_file.warnings` has the last warnings."""

    def read_file(content, features=("a", "b"), name="data.csv", spec={}, **options):
        path = tmp_path / name
        spec = KMeansSpec(name="model", source="file", features=features, **spec)
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        with load_file(files_store, path, ReadOptions(**options), RequiredColumns(spec)) as loaded_file:
            read_file.warnings = loaded_file.warnings
            query = f"SELECT * EXCEPT {ROW_INDEX} FROM {loaded_file.table} ORDER BY {ROW_INDEX}"
            return files_store.db.client.query_arrow(query, use_strings=True).to_pydict()

    return read_file
