"""
The assignment scan: one read of the rows that assigns each to its cluster and sums up each cluster.

It is at once the exact score of its input clusters, the next step, and the drift from an earlier version.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from airflow_kmeans.algorithms.base import UpdateAggregates
from airflow_kmeans.algorithms.clusters import Assignment, Clusters
from airflow_kmeans.algorithms.histograms import DISTANCE_BIN_COUNT, DistanceHistogram, build_distance_bin_sql
from airflow_kmeans.algorithms.statistics import ClusterStatistics, CrossTable
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.replies import Reply, to_floats, to_rows
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.relation import POINT, PointRelation
from airflow_kmeans.features.vector import Vector
from airflow_kmeans.record import Floats

# Several sets of clusters share a scan up to this many vectors in all, which bounds the size of the query.
_MAX_VECTORS_PER_SCAN = 256
_BIN, _EARLIER_POINT = "_km_bin", "_km_earlier_point"


@dataclass(frozen=True)
class ClusterRequest:
    """
    One set of clusters to assign the rows to.

    :param aggregates: The sums that the algorithm needs. Sets that share a scan must have the same.
    :param previous: Count the rows that these clusters assign differently. No labels are stored between steps.
    :param reference_distances: Build a histogram of distances that is finest near each cluster's value here.
    """

    clusters: Clusters
    aggregates: UpdateAggregates = field(default_factory=UpdateAggregates)
    previous: Clusters | None = None
    reference_distances: Floats | None = None


@dataclass(frozen=True)
class EarlierVersion:
    """
    A stored version to cross-tabulate the rows with.

    :param point: A row's point in that version's space, if it meets the condition `valid`.
    :param centroids: Its centroids in the space of the scan, for its cost. Without them that is the new cost.
    """

    version: int
    clusters: Clusters
    point: Vector
    valid: str
    centroids: Floats | None


@dataclass(frozen=True)
class ScanOptions:
    """
    What a scan computes for every set of clusters.

    :param center: Compute the cost of all rows at this point.
    :param source_values: Sum these values for each cluster, wherever they are finite.
    """

    center: Floats | None = None
    earlier: EarlierVersion | None = None
    source_values: Vector | None = None


def assign_rows(
    db: Connection, relation: PointRelation, requests: Sequence[ClusterRequest], options: ScanOptions = ScanOptions()
) -> list[ClusterStatistics]:
    """
    Return the statistics for each of `requests` over all rows of `relation`, from as few scans as possible.

    :raises KMeansError: If the relation has become empty, or a row has no finite distance to any centroid.
    """
    return [statistics[()] for statistics in assign_rows_by_key(db, relation, requests, options)]


def assign_rows_by_key(
    db: Connection,
    relation: PointRelation,
    requests: Sequence[ClusterRequest],
    options: ScanOptions = ScanOptions(),
    keys: Sequence[str] = (),
) -> list[dict[tuple[Hashable, ...], ClusterStatistics]]:
    """As `assign_rows`, but each request has statistics for each combination of the values of `keys`."""
    results: list[dict[tuple[Hashable, ...], ClusterStatistics]] = []
    while remaining := requests[len(results) :]:
        vector_counts = np.cumsum([len(request.clusters.vectors) for request in remaining])
        count = 1 if remaining[0].aggregates.soft else max(1, int((vector_counts <= _MAX_VECTORS_PER_SCAN).sum()))
        by_key = scan_assignment(db, relation, remaining[:count], options, keys)
        if not by_key:
            raise KMeansError("The source has lost all its rows during the run. Run it again, with read='snapshot'.")
        results += [{key: statistics[index] for key, statistics in by_key.items()} for index in range(count)]
    if not all(np.isfinite(statistics.costs).all() for result in results for statistics in result.values()):
        raise KMeansError("The distance is NULL, NaN or infinite from some rows to every centroid. Check its SQL.")
    return results


def scan_assignment(
    db: Connection,
    relation: PointRelation,
    requests: Sequence[ClusterRequest],
    options: ScanOptions = ScanOptions(),
    keys: Sequence[str] = (),
) -> dict[tuple[Hashable, ...], list[ClusterStatistics]]:
    """
    Assign the rows of `relation` to the clusters of each of `requests`, in one scan.

    :param keys: SQL expressions to group by.
    :return: For each combination of their values that has rows, the statistics of each request. Without keys, the only
        entry is under `()`.
    """
    aggregates = requests[0].aggregates
    relation = aggregates.soft.relation if aggregates.soft else relation
    row, definitions = _build_row_values(relation, requests)
    # With a soft assignment a row occurs once for each cluster, and counts only for its most probable one.
    group = aggregates.soft.cluster if aggregates.soft else row["cluster"]
    condition = f"{group} = {row['cluster']}" if aggregates.soft else None
    columns = {f"sum_{key}": aggregate for key, aggregate in aggregates.columns.items()}
    columns |= _build_aggregates(relation, requests, options, row, condition, definitions)
    key_columns = {f"group_{index}": key for index, key in enumerate(keys)}
    query = relation.build_select(
        key_columns | {"cluster": group} | columns,
        definitions={**definitions, **aggregates.definitions},
        group_by=[*key_columns, "cluster"],
    )
    assigned = [request.clusters for request in requests] + [request.previous for request in requests]
    assigned.append(options.earlier.clusters if options.earlier else None)
    settings = relation.build_settings(sum(len(clusters.vectors) for clusters in assigned if clusters))
    if any(clusters and clusters.needs_compilation(relation) for clusters in assigned):
        settings = {**settings, "compile_expressions": 1}
    reply = db.query_columns(query, settings)

    indexes_by_key = defaultdict(list)
    key_values = [list(reply[name].iter_py()) for name in key_columns]
    for index in range(len(reply["cluster"])):
        indexes_by_key[tuple(values[index] for values in key_values)].append(index)
    result = _ScanResult(reply, requests, options)
    return {key: result.build_statistics(np.array(indexes)) for key, indexes in indexes_by_key.items()}


def _build_row_values(
    relation: PointRelation, requests: Sequence[ClusterRequest]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return SQL for a row's cluster, cost and the like, and their aliases. Clusters are numbered across `requests`."""
    definitions: dict[str, str] = {}
    values_by_request, first_cluster = [], 0
    for index, request in enumerate(requests):
        suffix = f"_{index}" if index else ""
        soft = request.aggregates.soft
        assignment = soft.assignment if soft else request.clusters.assign(relation, f"cluster{suffix}")
        definitions |= assignment.definitions
        values = {"cluster": assignment.cluster, "cost": assignment.cost}
        if len(requests) > 1:
            values["cluster"] = f"toUInt32({assignment.cluster} + {first_cluster})"
        if assignment.log_density:
            values["log_density"] = assignment.log_density
        if request.reference_distances is not None:
            values["distance"] = assignment.distance
        if request.previous:
            previous = request.previous.assign(relation, f"previous{suffix}")
            definitions |= previous.definitions
            values["moved"] = f"{assignment.cluster} != {previous.cluster}"
        values_by_request.append(values)
        first_cluster += len(request.clusters.centroids)
    if len(requests) == 1:
        return values_by_request[0], definitions
    tuples = (f"({', '.join(values.values())})" for values in values_by_request)
    definitions["_km_request_values"] = f"arrayJoin({sql.format_array(tuples)})"
    return {
        name: f"_km_request_values.{position}" for position, name in enumerate(values_by_request[0], 1)
    }, definitions


def _build_aggregates(
    relation: PointRelation,
    requests: Sequence[ClusterRequest],
    options: ScanOptions,
    row: Mapping[str, str],
    condition: str | None,
    definitions: dict[str, str],
) -> dict[str, str]:
    """Return the aggregates over the rows that meet `condition`, and add their aliases to `definitions`."""
    clusters, count = requests[0].clusters, relation.count or "1"

    def build_call(function: str, *arguments: str, parameters: str = "") -> str:
        return f"{function}{'If' if condition else ''}{parameters}({', '.join(filter(None, [*arguments, condition]))})"

    aggregates = {
        "sizes": build_call("sum", count) if relation.count else build_call("count"),
        "costs": build_call("sum", clusters.build_weighted_cost_sql(relation, row["cost"])),
    }
    if relation.weight:
        aggregates["weights"] = build_call("sum", relation.weight)
    if "moved" in row:
        aggregates["moved"] = f"sumIf({count}, {sql.join_conditions(row['moved'], condition)})"
    if "log_density" in row:
        aggregates["log_likelihood"] = build_call("sum", relation.apply_weight(row["log_density"]))
    if options.center is not None:
        cost_at_center = clusters.build_cost_sql(POINT, sql.format_floats(options.center))
        aggregates["baseline"] = build_call("sum", clusters.build_weighted_cost_sql(relation, cost_at_center))
    if "distance" in row:
        references = np.concatenate([request.reference_distances for request in requests])
        definitions["_km_ratio"] = f"{row['distance']} * {sql.format_floats(1 / references)}[{row['cluster']} + 1]"
        definitions[_BIN] = build_distance_bin_sql("_km_ratio")
        bins = f"(0, {DISTANCE_BIN_COUNT}, 1)"
        aggregates["bin_weights"] = build_call("sumResample", relation.weight or "1", _BIN, parameters=bins)
        aggregates["bin_lows"] = build_call("minResample", row["distance"], _BIN, parameters=bins)
        aggregates["bin_highs"] = build_call("maxResample", row["distance"], _BIN, parameters=bins)
    if options.source_values:
        for key, formula in (("source_sums", "ifNotFinite(toFloat64({x}), 0)"), ("source_weights", "isFinite({x})")):
            aggregates[key] = options.source_values.map(formula).multiply(relation.weight).aggregate("sum", condition)
    if earlier := options.earlier:
        assignment = _assign_to_earlier_version(relation, earlier)
        definitions |= assignment.definitions
        earlier_cost = row["cost"]
        if earlier.centroids is not None:
            centroids = sql.format_array(sql.format_rows(earlier.centroids))
            position = f"least(abs({assignment.cluster}) + 1, {len(earlier.centroids)})"
            cost = clusters.build_cost_sql(POINT, f"{centroids}[{position}]")
            earlier_cost = f"if({assignment.cluster} < 0, {row['cost']}, {cost})"
        aggregates["earlier_cost"] = build_call("sum", relation.apply_weight(earlier_cost))
        bins = f"(0, {len(earlier.clusters.centroids) + 1}, 1)"
        aggregates["earlier_counts"] = build_call("countResample", f"{assignment.cluster} + 1", parameters=bins)
    return aggregates


def _assign_to_earlier_version(relation: PointRelation, earlier: EarlierVersion) -> Assignment:
    """Return a row's cluster in `earlier`, which is -1 if it has none."""
    assignment = earlier.clusters.assign(replace(relation, vector=earlier.point), "earlier", _EARLIER_POINT)
    definitions = {
        _EARLIER_POINT: earlier.point.even_array,
        **assignment.definitions,
        "_km_earlier_or_none": f"if({earlier.valid}, {assignment.cluster}, -1)",
    }
    return replace(assignment, definitions=definitions, cluster="_km_earlier_or_none")


class _ScanResult:
    """The reply of an assignment scan, which has a row for each key and cluster."""

    def __init__(self, reply: Reply, requests: Sequence[ClusterRequest], options: ScanOptions) -> None:
        self._requests, self._options = requests, options
        self._clusters = to_floats(reply["cluster"]).astype(int)
        self._columns = {name: to_rows(column) for name, column in reply.items() if not name.startswith("group_")}

    def build_statistics(self, indexes: np.ndarray) -> list[ClusterStatistics]:
        """Return each request's statistics, from the rows of the reply at `indexes`."""
        ends = np.cumsum([len(request.clusters.centroids) for request in self._requests])
        dense = {}
        for name, values in self._columns.items():  # GROUP BY omits the empty clusters
            dense[name] = np.zeros((ends[-1], *values.shape[1:]))
            dense[name][self._clusters[indexes]] = values[indexes]
        spans = map(slice, [0, *ends], ends)
        return [
            self._build_request_statistics({name: values[span] for name, values in dense.items()}) for span in spans
        ]

    def _build_request_statistics(self, columns: Mapping[str, Floats]) -> ClusterStatistics:
        totals = {name: float(values.sum()) for name, values in columns.items() if values.ndim == 1}
        histogram = source_sums = cross_table = None
        if "bin_weights" in columns:
            histogram = DistanceHistogram(columns["bin_weights"], columns["bin_lows"], columns["bin_highs"])
        if "source_sums" in columns:
            source_sums = np.stack([columns["source_sums"], columns["source_weights"]], axis=1)
        if earlier := self._options.earlier:
            counts = columns["earlier_counts"].T
            cells = [(int(old) - 1, int(new), int(counts[old, new])) for old, new in np.argwhere(counts)]
            cross_table = CrossTable(
                version=earlier.version, cells=cells, earlier_cost=totals["earlier_cost"], cost=totals["costs"]
            )
        return ClusterStatistics(
            sizes=columns["sizes"],
            weights=columns.get("weights", columns["sizes"]),
            costs=columns["costs"],
            sums={name.removeprefix("sum_"): values for name, values in columns.items() if name.startswith("sum_")},
            moved=int(totals["moved"]) if "moved" in totals else None,
            baseline=totals.get("baseline", 0),
            log_likelihood=totals.get("log_likelihood"),
            histogram=histogram,
            cross_table=cross_table,
            source_sums=source_sums,
        )
