"""Weighted points in ClickHouse. Every scan reads them through a `PointRelation`, whichever table stores them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Unpack

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.location import Location
from airflow_kmeans.clickhouse.settings import Settings
from airflow_kmeans.features.vector import Part, Vector

POINT = "_km_point"
#: `max_block_size` for arrays of unknown length. A default block of 5,000 Float64 a row takes 2.6 GB.
ARRAY_BLOCK_ROWS = 1024

# Compiled arithmetic is faster, but a smaller table does not win back the time that compiling takes.
COMPILE_FROM_ROWS = 25_000_000
_NUMBERS_PER_CHARACTER = 2000
_NUMBERS_PER_BLOCK = 2**21
# ClickHouse gives a small table to one thread, however much work each row is.
_MIN_ROWS_FOR_PARALLEL_READ = 2_000_000
_PARALLEL_READ_SETTINGS = {
    "merge_tree_min_rows_for_concurrent_read": 1,
    "merge_tree_min_bytes_for_concurrent_read": 1,
    "merge_tree_min_read_task_size": 1,
}


@dataclass(frozen=True)
class PointRelation:
    """
    A table whose rows are weighted points.

    :param condition: Selects the rows that have a point and a weight above 0.
    :param size: An estimate of the rows that a scan reads.
    :param weight: SQL for a row's weight, unless all are 1.
    :param count: SQL for how many of the source's rows it stands for, unless just for one.
    :param scatter: SQL for those rows' weighted squared distance to this point, which is their mean.
    :param candidates: SQL for the only clusters that it can belong to, as a rising array.
    :param release: The server's version, where its newer functions are worth using.
    """

    location: Location
    condition: str
    vector: Vector
    size: int
    weight: str | None = None
    count: str | None = None
    scatter: str | None = None
    candidates: str | None = None
    release: tuple[int, int] = (0, 0)

    @classmethod
    def from_scratch_table(
        cls,
        location: Location,
        width: int,
        size: int,
        weight: str | None = "weight",
        *,
        count: str | None = None,
        scatter: str | None = None,
        candidates: str | None = None,
    ) -> "PointRelation":
        """Return the rows of a scratch table with the columns `point` and `weight`."""
        return cls(
            location, "1", Vector((Part("point", width, is_array=True),)), size, weight, count, scatter, candidates
        )

    @property
    def compiled(self) -> bool:
        """Whether scans compile their expressions."""
        return self.size >= COMPILE_FROM_ROWS

    @property
    def total_weight(self) -> str:
        """The aggregate for the weight of a group of rows."""
        return f"toFloat64({f'sum({self.weight})' if self.weight else 'count()'})"

    @property
    def point_sums(self) -> str:
        """The aggregate for the weighted sum of a group of points."""
        return self.vector.multiply(self.weight).aggregate("sum")

    def apply_weight(self, value: str) -> str:
        """Return SQL for `value` times the row's weight."""
        return f"{self.weight} * {value}" if self.weight else value

    def build_select(
        self,
        columns: Mapping[str, str],
        *,
        definitions: Mapping[str, str] = {},
        where: str = "1",
        on_shard: bool = False,
        **clauses: Unpack[sql.Clauses],
    ) -> str:
        """Return a query in which `POINT` is the row's point. With `on_shard`, it reads one shard's local table."""
        table = (on_shard and self.location.local) or self.location.table
        point = self.vector.array
        # ClickHouse analyses an alias again at each use. A join makes the point a column, at the price of a copy.
        use_count = sum(expression.count(POINT) for expression in (*columns.values(), *definitions.values()))
        if use_count * len(point) * _NUMBERS_PER_CHARACTER > self.size * self.vector.width and len(point) > 200:
            table = f"{table}\nARRAY JOIN [{point}] AS {POINT}"
        else:
            definitions = {POINT: point, **definitions}
        return sql.build_select(
            columns, table, definitions=definitions, where=sql.join_conditions(self.condition, where), **clauses
        )

    def build_settings(self, centroids: int = 1) -> Settings:
        """Return the settings for a scan that compares each row with this number of `centroids`."""
        width = self.vector.width  # with candidates, a row and a centroid are copied for each of a few
        return build_scan_settings(self.size, 12 * width if self.candidates else width + 2 * centroids)


def build_scan_settings(size: int, numbers_per_row: int) -> Settings:
    """Return the settings for a scan of `size` rows that computes `numbers_per_row` values for each."""
    needs_parallel_read = size * numbers_per_row > _NUMBERS_PER_BLOCK and size < _MIN_ROWS_FOR_PARALLEL_READ
    return {
        **(_PARALLEL_READ_SETTINGS if needs_parallel_read else {}),
        "compile_expressions": int(size >= COMPILE_FROM_ROWS),
        "compile_aggregate_expressions": int(size >= COMPILE_FROM_ROWS),
        "min_count_to_compile_expression": 0,
        "min_count_to_compile_aggregate_expression": 0,
        "max_block_size": max(256, min(65_409, _NUMBERS_PER_BLOCK // numbers_per_row)),
    }


def build_weight_condition(weight: str | None) -> str | None:
    """Return the condition that `weight` is usable, or None without a weight."""
    return weight and f"isFinite({weight}) AND {weight} > 0"
