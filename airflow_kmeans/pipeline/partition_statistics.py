"""Splits the assignment scan by the source's partitions, and stores the result for the next run."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from airflow_kmeans.algorithms.statistics import ClusterStatistics
from airflow_kmeans.features.relation import PointRelation
from airflow_kmeans.model.partition_aggregates import PartitionStatistics
from airflow_kmeans.model.table_state import TableState
from airflow_kmeans.period import Period
from airflow_kmeans.pipeline.state import Fit, PartitionPlan
from airflow_kmeans.registry.partitions import save_aggregates
from airflow_kmeans.registry.store import Store
from airflow_kmeans.scans.assignment import ClusterRequest, ScanOptions, assign_rows, assign_rows_by_key
from airflow_kmeans.scans.partitions import (
    NotReusableError,
    PartitionListing,
    build_partition_index_sql,
    list_partitions,
)
from airflow_kmeans.scans.source import Source
from airflow_kmeans.spec import KMeansSpec

log = logging.getLogger(__name__)

#: Bounds the partitions times the clusters of one scan. Each pair has a histogram in the server and in the worker.
MAX_GROUP_COUNT = 2**14


@dataclass(frozen=True, kw_only=True)
class SplitStatistics(ClusterStatistics):
    """The statistics of all rows for `request`, with those of each partition that has usable rows."""

    request: ClusterRequest
    by_partition: Mapping[str, ClusterStatistics]

    @classmethod
    def merge_partitions(
        cls, request: ClusterRequest, by_partition: Mapping[str, ClusterStatistics]
    ) -> "SplitStatistics":
        """Return the sum of `by_partition`, which is not empty."""
        merged = reduce(ClusterStatistics.merge, by_partition.values())
        return cls(**vars(merged), request=request, by_partition=by_partition)

    def build_record(self, digest: str, state: TableState) -> PartitionStatistics:
        """Return what is stored of the partitions in `state`."""
        references = self.request.reference_distances
        assert self.histogram
        assert references is not None
        centroids = self.request.clusters.centroids
        return PartitionStatistics.build(digest, state, self.by_partition, self.histogram, centroids, references)


def build_partition_key(partition_ids: Sequence[str]) -> str:
    """Return the scan's key for `name_partitions`."""
    return build_partition_index_sql(partition_ids, range(len(partition_ids)), default=len(partition_ids))


def name_partitions(
    by_key: Mapping[tuple[object, ...], ClusterStatistics], partition_ids: Sequence[str]
) -> dict[str, ClusterStatistics]:
    """Return `by_key` by partition id, in their order. Partitions that appeared since the listing are under ""."""
    return {key: by_key[index,] for index, key in enumerate([*partition_ids, ""]) if (index,) in by_key}


def assign_source_rows(
    fit: Fit, relation: PointRelation, requests: Sequence[ClusterRequest], options: ScanOptions
) -> list[ClusterStatistics]:
    """Run `assign_rows` on the run's source. The results are `SplitStatistics` if a later run can reuse them."""
    partitions = fit.plan.partitions
    ks = [len(request.clusters.centroids) for request in requests]
    can_become_model = set(ks) <= set(fit.plan.ks) and requests[0].reference_distances is not None
    if not (partitions and can_become_model and len(partitions.ids) * sum(ks) <= MAX_GROUP_COUNT):
        return assign_rows(fit.db, relation, requests, options)
    results = assign_rows_by_key(fit.db, relation, requests, options, [build_partition_key(partitions.ids)])
    return [
        SplitStatistics.merge_partitions(request, name_partitions(by_key, partitions.ids))
        for request, by_key in zip(requests, results, strict=True)
    ]


def save_statistics(fit: Fit, results: Sequence[ClusterStatistics]) -> None:
    """Store those of `results` that are split by partition."""
    partitions = fit.plan.partitions
    split_results = [statistics for statistics in results if isinstance(statistics, SplitStatistics)]
    if partitions and split_results:
        state = query_confirmed_state(fit.store, fit.source, fit.spec, fit.plan.period, partitions)
        records = [statistics.build_record(partitions.digest, state) for statistics in split_results]
        save_aggregates(fit.store, fit.spec.name, fit.plan.run_id, *records)


def list_source_partitions(store: Store, source: Source, spec: KMeansSpec, period: Period | None) -> PartitionListing:
    """Run `list_partitions` on every server that can answer the connection of `store`."""
    deployment = store.tables.deployment
    replica_cluster = None
    if deployment.has_replicas:  # a Replicated database is also a cluster, and that of ClickHouse Cloud is `default`
        replica_cluster = store.database if deployment.replicates_parts else "default"
    return list_partitions(store.db, source, spec, period, replica_cluster)


def query_confirmed_state(
    store: Store, source: Source, spec: KMeansSpec, period: Period | None, before: PartitionPlan
) -> TableState:
    """List the partitions again after a scan, and return the state of those that are unchanged since `before` it."""
    try:
        listing = list_source_partitions(store, source, spec, period)
    except NotReusableError as error:
        log.info("The next run reads every partition. %s", error)
        return before.state.select_partitions(())
    unchanged_ids = listing.state.find_unchanged_partitions(before.state) if listing.digest == before.digest else ()
    return listing.state.select_partitions(unchanged_ids)
