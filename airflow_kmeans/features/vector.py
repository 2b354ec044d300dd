"""A vector in SQL, held as scalar expressions, arrays, or a mix, so that each formula is written once for all."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.record import Floats

# Scalars are faster to compute, but ClickHouse takes ever longer to plan a query with a formula for each.
_MAX_SCALARS = 64
# About how many constants a query holds for each dimension.
_CONSTANTS_PER_DIMENSION = 8


@dataclass(frozen=True)
class Part:
    """A Float64 expression, or an array of `width` floats. A `ragged` array has that width only in valid rows."""

    sql: str
    width: int = 1
    is_array: bool = False
    ragged: bool = False

    @property
    def even(self) -> str:
        """The array at its full width in every row, so that arithmetic on an invalid row cannot throw."""
        return f"arrayResize({self.sql}, {self.width}, toFloat32(nan))" if self.ragged else self.sql


@dataclass(frozen=True)
class Vector:
    """
    The concatenation of `parts`.

    :param arrays_as_bytes: Hash arrays as strings, which is five times faster on a server that supports it.
    """

    parts: tuple[Part, ...]
    arrays_as_bytes: bool = False

    @classmethod
    def from_scalars(cls, *scalars: str) -> "Vector":
        """Return the vector of the SQL expressions `scalars`."""
        return cls(tuple(map(Part, scalars)))

    @property
    def width(self) -> int:
        """The number of dimensions."""
        return sum(part.width for part in self.parts)

    @property
    def scalars(self) -> list[str] | None:
        """The SQL of each dimension, or None if a part is an array."""
        return None if any(part.is_array for part in self.parts) else [part.sql for part in self.parts]

    @property
    def array(self) -> str:
        """SQL for all dimensions as one array."""
        return self._join_parts(lambda part: part.sql)

    @property
    def even_array(self) -> str:
        """As `array`, with the full width in invalid rows too."""
        return self._join_parts(lambda part: part.even)

    @property
    def total(self) -> str:
        """SQL for the sum of all dimensions."""
        return sql.build_sum([f"arraySum({part.sql})" if part.is_array else part.sql for part in self.parts])

    @property
    def hash(self) -> str:
        """SQL for a 64-bit hash of all dimensions."""
        array = "reinterpretAsString({})" if self.arrays_as_bytes else "{}"
        arguments = (array.format(part.sql) if part.is_array else part.sql for part in self.parts)
        return f"cityHash64({', '.join(arguments)})"

    def pack_scalars(self) -> "Vector":
        """Return the same vector with its scalars joined into arrays, if they are many."""
        if len(self.parts) <= _MAX_SCALARS:
            return self
        parts: list[Part] = []
        for is_array, group in groupby(self.parts, lambda part: part.is_array):
            run = Vector(tuple(group))
            parts += run.parts if is_array else [Part(run.array, run.width, is_array=True)]
        return Vector(tuple(parts))

    def aggregate(self, function: str, condition: str | None = None) -> str:
        """Return SQL for an array with the aggregate `function` of each dimension, over the rows with `condition`."""
        suffix, extra = ("If", f", {condition}") if condition else ("", "")
        return self._join_parts(
            lambda part: f"{function}{'ForEach' if part.is_array else ''}{suffix}({part.sql}{extra})"
        )

    def map(self, formula: str, *, only: NDArray[np.bool_] | None = None, **constants: Floats) -> "Vector":
        """Apply `formula` to each dimension `{x}`, or `only` to some. Constants have a value for each dimension."""

        def map_part(part: Part, dimensions: slice) -> Part:
            if only is not None and not only[dimensions].any():
                return part
            if not part.is_array:
                values = {key: sql.format_float(values[dimensions.start]) for key, values in constants.items()}
                return replace(part, sql=formula.format(x=part.sql, **values))
            names = {key: sql.ALIAS_PREFIX + key for key in ("x", *constants)}
            literals = (
                sql.format_floats(constant[dimensions], among=_CONSTANTS_PER_DIMENSION * self.width)
                for constant in constants.values()
            )
            arrays = ", ".join([part.even, *literals])
            mapped = f"arrayMap(({', '.join(names.values())}) -> {formula.format(**names)}, {arrays})"
            return replace(part, sql=mapped, ragged=False)

        return Vector(tuple(map_part(part, dimensions) for part, dimensions in self._iterate_spans()))

    def multiply(self, factor: str | None) -> "Vector":
        """Return this vector times the SQL `factor`, or unchanged for None."""
        return Vector(tuple(replace(part, sql=f"({part.sql} * {factor})") for part in self.parts)) if factor else self

    def build_squared_distance_sql(self, center: Floats, factor: Floats | None = None) -> str:
        """Return SQL for the squared distance to `center`, with each difference multiplied by `factor`."""
        if self.scalars is None and (factor is None or np.ptp(factor) == 0):
            distance = f"L2SquaredDistance({self.even_array}, {sql.format_floats(center)})"
            return distance if factor is None else f"({distance} * {sql.format_float(factor[0] ** 2)})"
        if factor is None:
            return self.map("({x} - {c}) * ({x} - {c})", c=center).total
        return self.map("({x} - {c}) * ({x} - {c}) * {f}", c=center, f=factor**2).total

    def _iterate_spans(self) -> Iterator[tuple[Part, slice]]:
        start = 0
        for part in self.parts:
            yield part, slice(start, start + part.width)
            start += part.width

    def _join_parts(self, render: Callable[[Part], str]) -> str:
        if self.scalars is not None:
            return sql.format_array(map(render, self.parts))
        arrays = [render(part) if part.is_array else f"[{render(part)}]" for part in self.parts]
        return arrays[0] if len(arrays) == 1 else f"arrayConcat({', '.join(arrays)})"
