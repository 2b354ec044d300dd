"""
Merges the rows that cannot move, so that steps skip them.

A row with only one candidate cluster cannot move. One pass merges all such rows of a cluster into a single weighted
point, and copies the others. A step over that small table is exactly a step over all rows. Among many clusters, each
row also lists its candidates, and a step measures it against them alone.
"""

from airflow_kmeans.algorithms.kmeans.region import CANDIDATES_FROM_K, Region
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.scratch import Scratch, count_stored_rows
from airflow_kmeans.features.relation import POINT, PointRelation
from airflow_kmeans.features.vector import Part, Vector
from airflow_kmeans.scans.candidate_clusters import build_candidates_query

_COLUMNS = {"point": "Array(Float64)", "weight": "Float64", "rows": "UInt64", "scatter": "Float64"}
_SPILL_BYTES = 400 * 2**20


def condense(scratch: Scratch, purpose: str, rows: PointRelation, region: Region) -> PointRelation:
    """Return a new scratch table that gives the same sums as `rows` for any centroids within `region`."""
    k, width = region.anchors.shape
    with_candidates = k >= CANDIDATES_FROM_K
    spill_bytes = min(_SPILL_BYTES, int(scratch.db.limits.get("max_memory_usage", 2**62)) // 4)
    location = scratch.fill(
        purpose,
        _COLUMNS | ({"candidates": "Array(UInt16)"} if with_candidates else {}),
        build_condense_sql(rows, region, with_candidates),
        cluster=rows.location.cluster,
        settings={**rows.build_settings(k), "max_bytes_before_external_group_by": spill_bytes},
    )
    columns = {"count": "rows", "scatter": "scatter", "candidates": "candidates" if with_candidates else None}
    return PointRelation.from_scratch_table(location, width, count_stored_rows(scratch.db, location), **columns)


def build_condense_sql(rows: PointRelation, region: Region, with_candidates: bool) -> str:
    """Return the query that groups the rows with one candidate by cluster, and keeps each other row apart."""
    k = len(region.anchors)
    scalars = rows.vector.scalars
    coordinates = {f"x{index}": scalar for index, scalar in enumerate(scalars)} if scalars else {"point": POINT}
    point = Vector(tuple(Part(sql.get_output_alias(key), is_array=not scalars) for key in coordinates))
    weight = rows.weight and sql.get_output_alias("weight")
    count = rows.count and sql.get_output_alias("rows")
    scatter = sql.get_output_alias("scatter")
    amounts = {"weight": rows.weight or "1", "rows": rows.count or "1", "scatter": rows.scatter or "0."}
    candidates = build_candidates_query(rows, region, coordinates | amounts)
    anchor = f"{sql.format_array(sql.format_rows(region.anchors))}[least(key + 1, {k})]"
    cost = f"sum(at_anchor{f' * {weight}' if weight else ''}{f' + {scatter}' if rows.scatter else ''})"
    around_mean = f"greatest({cost} - weight * L2SquaredDistance(point, {anchor}), 0)"
    columns = [
        f"{point.multiply(weight).aggregate('sum')} / weight AS point",
        f"{f'sum({weight})' if weight else 'count()'} AS weight",
        f"{f'sum({count})' if count else 'count()'} AS rows",
        f"if(count() = 1, sum({scatter}), {around_mean}) AS scatter",
        *([f"{candidates.build_array_sql('any')} AS candidates"] if with_candidates else []),
    ]
    select_list = ",\n    ".join(columns)
    key = f"if({candidates.has_one_candidate}, toUInt64({candidates.only_cluster}), rowNumberInAllBlocks() + {k})"
    return f"""WITH {key} AS key
SELECT
    {select_list}
FROM ({candidates.query})
GROUP BY key"""
