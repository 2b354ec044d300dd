"""A table of stores whose rows form two clusters, and readers for the views of its family."""

from airflow_kmeans import fit_groups

ROWS_PER_STORE = 60


class Stores:
    """The table `data` in `workspace`, and the family `model` on it."""

    def __init__(self, workspace, stores=(1, 2, 3), **settings):
        self.workspace = workspace
        self.spec = workspace.build_spec(["x", "y"], k=2, id_column="id", **settings)
        workspace.create_table("id UInt32, store UInt16, x Float64, y Float64", "")
        self.add_stores(*stores)

    def add_stores(self, *stores, shift=0):
        """Insert rows of which the even ids lie near 10 and the odd ones near 50. `shift` is SQL that is added to x."""
        self.workspace.execute_statements(
            f"INSERT INTO data SETTINGS async_insert = 0 SELECT store * 1000 + number AS id, "
            f"arrayJoin({list(stores)}) AS store, 10 + 40 * (number % 2) + number / 30 + {shift}, "
            f"store + 20 * (number % 2) + number % 7 / 4 FROM numbers({ROWS_PER_STORE})"
        )

    def replace_rows(self, *stores, shift=0):
        self.workspace.execute_statements("TRUNCATE TABLE data")
        self.add_stores(*stores, shift=shift)

    def fit_family(self, until=None, **changes):
        return fit_groups(self.workspace.client, self.spec.replace(**changes), by="store", until=until)

    def read_versions(self):
        """Return each store's version in the views, after checking that both show all of that version."""
        sizes = self.workspace.query_rows(
            "SELECT store, version, cluster, cluster_name, size FROM kmeans_group_clusters_model ORDER BY ALL"
        )
        counts = self.workspace.query_rows(
            "SELECT store, version, cluster, cluster_name, count() FROM kmeans_group_labels_model "
            "GROUP BY ALL ORDER BY ALL"
        )
        assert sizes == counts
        versions = {store: version for store, version, *_ in sizes}
        assert len(sizes) == 2 * len(versions)
        return versions
