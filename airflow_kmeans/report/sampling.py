"""Samples the only source rows that a report reads: the scatter plots' points, and each cluster's typical rows."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.algorithms.clusters import Assignment
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.replies import to_floats, to_matrix
from airflow_kmeans.features.encodings import Array, Number
from airflow_kmeans.features.relation import POINT, PointRelation
from airflow_kmeans.model.model import Model
from airflow_kmeans.record import Floats
from airflow_kmeans.report.coordinates import (
    compute_map_bounds,
    find_mapped_geo_point,
    get_map_columns,
    unwrap_longitudes,
)
from airflow_kmeans.report.data import TypicalRows, divide_or_zero
from airflow_kmeans.report.extras import list_extra_columns
from airflow_kmeans.scans.aggregates import AggregateSet
from airflow_kmeans.scans.source import Source
from airflow_kmeans.scans.topics import build_truncation_sql
from airflow_kmeans.spec import Feature

TYPICAL_ROW_COUNT = 3
# Another sample almost surely has `TYPICAL_ROW_COUNT` rows as near to a centroid as the nearest this many.
_RESAMPLED_CANDIDATE_COUNT = 30
_MAX_POINTS = 5000
_MAX_VALUES = 2**22
_MAX_SHOWN_FEATURES = 16
_MAX_TEXT_LENGTH = 120


@dataclass(frozen=True)
class ScatterSample:
    """Distinct points, each with its cluster's index and the total weight of the rows that it represents."""

    clusters: NDArray[np.intp]
    points: Floats
    weights: Floats
    coordinates: Floats | None
    is_complete: bool
    typical: TypicalRows | None


class ScatterSampler:
    """
    Samples `rows`. A first scan aggregates `columns` for each cluster, and `query_sample` takes the results.

    :param is_sample: `rows` are themselves a random sample, which differs between the two queries.
    """

    def __init__(
        self, model: Model, source: Source, rows: PointRelation, assignment: Assignment, *, is_sample: bool
    ) -> None:
        self.candidate_count = _RESAMPLED_CANDIDATE_COUNT if is_sample else TYPICAL_ROW_COUNT
        self.model = model
        self.source = source
        self.rows = rows
        self.assignment = assignment
        self.coordinate_sql = _build_coordinate_sql(model, source)
        # A row's cost depends on its point alone, and is far quicker to hash.
        self.hash = f"cityHash64({', '.join([assignment.cost, *self.coordinate_sql])})"

    @property
    def columns(self) -> dict[str, str]:
        """The per-cluster aggregates that `query_sample` needs."""
        return {
            "distinct": f"uniq({self.hash})",
            "typical_cost": f"arrayMax(groupArraySorted({self.candidate_count})({self.assignment.cost}))",
        }

    def query_sample(self, db: Connection, distinct_counts: Floats, typical_costs: Floats) -> ScatterSample:
        """Return the sample, given each cluster's `distinct_counts` and the highest cost among its typical rows."""
        k = self.model.k
        width = self.rows.vector.width
        cluster, cost = self.assignment.cluster, self.assignment.cost
        max_points = min(_MAX_POINTS, _MAX_VALUES // width)
        max_rows = 2 * max_points
        # Quotas are proportional to size to preserve density, with a minimum that keeps small clusters visible.
        quotas = np.maximum(max_points * distinct_counts / distinct_counts.sum(), max(max_points / 4 / k, 1))
        probabilities = np.minimum(divide_or_zero(quotas, distinct_counts), 1)
        show_rows = self.model.spec.profile.show_rows
        shown_columns = self._list_shown_columns() if show_rows else {}
        texts = f"CAST({sql.format_array(map(self._build_text_sql, shown_columns.values()))}, 'Array(String)')"
        query = self.rows.build_select(
            {
                "cluster": cluster,
                "point": POINT,
                "coordinates": f"CAST({sql.format_array(self.coordinate_sql)}, 'Array(Float64)')",
                "cost": f"min({cost})",
                "typical": "max(_km_typical)",
                "sampled": "max(_km_sampled)",
                "weight": f"sum({self.rows.weight or '1.'})",
                "row": f"minIf({texts}, _km_typical)",
            },
            definitions={
                **self.assignment.definitions,
                "_km_typical": f"{cost} <= {sql.format_floats(typical_costs * (1 + 1e-12))}[{cluster} + 1]",
                "_km_sampled": f"{self.hash} / {2.0**64!r} <= {sql.format_floats(probabilities)}[{cluster} + 1]",
            },
            where="(_km_typical OR _km_sampled)",
            # Points with equal costs have equal hashes and are all sampled together, so the limits bound the reply.
            group_by=["cluster", "point", "coordinates"],
            order_by=[
                sql.order_descending("typical"),
                f"{sql.get_output_alias('cost')} * {sql.get_output_alias('typical')}",
                f"cityHash64({sql.get_output_alias('point')}, {sql.get_output_alias('coordinates')})",
            ],
            limit=f"{max_rows} BY {sql.get_output_alias('cluster')} LIMIT {max_rows + 2 * self.candidate_count * k}",
        )
        reply = db.query_columns(query, self.rows.build_settings(len(self.model.clusters.owners)))
        clusters = to_floats(reply["cluster"]).astype(np.intp)
        is_sampled = to_floats(reply["sampled"])
        typical: list[list[list[str]]] = [[] for _ in range(k)]
        float_flags = ["Float" in self.source.get_type(column) for column in shown_columns.values()]
        for index, row in zip(clusters, reply["row"].to_pylist(), strict=True):
            if row and len(typical[index]) < TYPICAL_ROW_COUNT:
                typical[index].append(
                    [
                        _round_decimals(text) if is_float else text
                        for text, is_float in zip(row, float_flags, strict=True)
                    ]
                )
        weights = divide_or_zero(to_floats(reply["weight"]) * is_sampled, probabilities[clusters])
        if not weights.any():
            weights = to_floats(reply["weight"])
        # Surplus candidates for the typical rows would show as a dense spot at each centroid.
        is_kept = is_sampled > 0
        is_kept[np.unique(clusters, return_index=True)[1]] = True
        return ScatterSample(
            clusters=clusters[is_kept],
            points=to_matrix(reply["point"], width)[is_kept],
            weights=weights[is_kept],
            coordinates=unwrap_longitudes(to_matrix(reply["coordinates"], 2)[is_kept]) if self.coordinate_sql else None,
            is_complete=bool((probabilities[distinct_counts > 0] == 1).all()) and len(clusters) < max_rows,
            typical=TypicalRows(columns=list(shown_columns), rows=typical) if show_rows else None,
        )

    def build_off_map_aggregates(self, sample: ScatterSample) -> AggregateSet[int]:
        """Return an aggregate that counts the rows outside the map bounds of `sample`."""
        if sample.coordinates is None:
            return AggregateSet({}, lambda _: 0)
        longitude, latitude = self.coordinate_sql
        (west, south), (east, north) = (
            map(sql.format_float, corner) for corner in compute_map_bounds(sample.coordinates)
        )
        inside = sql.join_conditions(
            f"({longitude} + 720 - {west}) % 360 <= {east} - {west} AND abs({longitude}) <= 360",
            f"{latitude} BETWEEN {south} AND {north}",
        )
        return AggregateSet({"rows": f"count() - countIf({inside})"}, lambda sums: int(sums["rows"]))

    def _list_shown_columns(self) -> dict[str, Feature | str]:
        """Return the columns of a typical row, by title."""
        spec = self.model.spec
        names = {column: column for column in filter(None, [spec.id_column, *list_extra_columns(self.model)])}
        # Arrays are omitted if an id or a profile column identifies the row.
        features = [
            encoding.feature for encoding in self.model.space.encodings if not (names and isinstance(encoding, Array))
        ]
        return {**names, **{feature.label: feature for feature in features[:_MAX_SHOWN_FEATURES]}}

    def _build_text_sql(self, column: Feature | str) -> str:
        return build_truncation_sql(f"toValidUTF8(ifNull(toString({self.source.read(column)}), ''))", _MAX_TEXT_LENGTH)


def _build_coordinate_sql(model: Model, source: Source) -> list[str]:
    """Return SQL for a row's longitude and latitude on the map of `model`, or nothing if it has no map."""
    if encoding := find_mapped_geo_point(model):
        return list(encoding.build_degrees_sql(source.read(encoding.feature)))
    return [
        part.sql
        for column in get_map_columns(model)
        for part in Number(feature=Feature(column=column)).build_parts(source.read(column))
    ]


def _round_decimals(text: str) -> str:
    """Return `text` with each decimal number rounded to six significant digits, but at least two decimals."""

    def round_match(match: re.Match[str]) -> str:
        value = float(match[0])
        return f"{value:.2f}".rstrip("0").rstrip(".") if 1e4 <= value < 1e15 else f"{value:.6g}"

    return re.sub(r"\d+\.\d+(e-?\d+)?", round_match, text)
