"""The aggregates of the source's partitions. They are stored by run, so a rollback finds those of its version."""

from airflow_kmeans.model.model import Model
from airflow_kmeans.model.partition_aggregates import PartitionProfiles, PartitionStatistics
from airflow_kmeans.registry.schema import PARTITIONS
from airflow_kmeans.registry.store import Store

# The `k` of the row that holds a run's `PartitionProfiles`.
_PROFILES_K = 0


def save_aggregates(store: Store, name: str, run_id: str, *records: PartitionProfiles | PartitionStatistics) -> None:
    """Store `records` for the run `run_id` of the model `name`."""
    rows = [
        {
            "run_id": run_id,
            "name": name,
            "k": len(record.centroids) if isinstance(record, PartitionStatistics) else _PROFILES_K,
            "aggregates": record.model_dump_json(),
        }
        for record in records
    ]
    store.write(PARTITIONS, *rows)


def find_profiles(store: Store, model: Model) -> PartitionProfiles | None:
    """Return the totals that the run of `model` stored, if any."""
    stored = _find_json(store, model, _PROFILES_K)
    return PartitionProfiles.model_validate_json(stored) if stored else None


def find_statistics(store: Store, model: Model) -> PartitionStatistics | None:
    """Return the statistics under the clusters of `model`, in their order, if its run stored any."""
    stored = _find_json(store, model, model.k)
    return PartitionStatistics.model_validate_json(stored).reorder_clusters(model.scaled_centroids) if stored else None


def _find_json(store: Store, model: Model, k: int) -> str | None:
    rows = store.read(PARTITIONS, "aggregates", run_id=model.run_id, k=k)
    return rows[0]["aggregates"] if rows else None
