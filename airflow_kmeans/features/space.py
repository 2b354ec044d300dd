"""The prepared features of a model: the way from a source's row to a point, and back to the source's units."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings import Array, Code, Encoding, Number
from airflow_kmeans.features.graph import Graph, Tensor
from airflow_kmeans.features.tails import signed_log
from airflow_kmeans.features.vector import Part, Vector
from airflow_kmeans.record import Floats, Record, StoredFloats
from airflow_kmeans.spec import Feature, StartFrame

Reader = Callable[[Feature], str]

# Naming an array in a lambda copies it, which only pays where writing it twice would make a query too long.
_MAX_REPEATED_SQL_LENGTH = 10_000
# Undoing the scaling leaves about this share of a dimension's scale where the true value is 0.
_ZERO_TOLERANCE = 1e-11


class Space(Record):
    """
    Encode, take logarithms, fill, clip or drop, scale, and for the cosine distance normalise, in that order.

    Each array has one value for each dimension. A scaled value is `(x - centre) * factor`.
    """

    encodings: tuple[Encoding, ...]
    centre: StoredFloats
    factor: StoredFloats
    fill: StoredFloats | None = None
    outliers: Literal["keep", "clip", "drop"] = "keep"
    low: StoredFloats | None = None
    high: StoredFloats | None = None
    unit_length: bool = False
    arrays_as_bytes: bool = False

    @classmethod
    def from_encodings(cls, encodings: Sequence[Encoding]) -> "Space":
        """Return the space that only applies `encodings`."""
        width = sum(len(encoding.dimensions) for encoding in encodings)
        return cls(encodings=tuple(encodings), centre=np.zeros(width), factor=np.ones(width))

    @property
    def dimensions(self) -> list[str]:
        """The name of each dimension."""
        return [dimension for encoding in self.encodings for dimension in encoding.dimensions]

    @property
    def public_dimensions(self) -> list[str]:
        """The name of each column of `to_public_values`."""
        return [dimension for encoding in self.encodings for dimension in encoding.public_dimensions]

    @property
    def automatic_logs(self) -> list[str]:
        """The features that got a logarithm for their long tails, without the spec asking for one."""
        return [encoding.label for encoding in self.encodings if isinstance(encoding, Number) and encoding.long_tailed]

    @property
    def log_scales(self) -> Floats:
        """Each dimension's `scale` in sign(x) * log(1 + |x| / scale). It is 1 where there is no logarithm."""
        return np.concatenate(
            [encoding.log_scales or np.ones(span.stop - span.start) for encoding, span in self.iterate_spans()]
        )

    @property
    def is_code(self) -> NDArray[np.bool_]:
        """Which dimensions hold a category's code. They are never scaled, not even by their feature's weight."""
        return self.map_dimensions(lambda encoding: isinstance(encoding, Code))

    @property
    def is_identity(self) -> bool:
        """Whether a point is the source's values as they are."""
        is_scaled = self.centre.any() or (self.factor != 1).any() or self.unit_length
        return not (is_scaled or self.is_logarithmic.any() or self.fill is not None or self.outliers != "keep")

    @property
    def is_invertible(self) -> bool:
        """Whether `to_source_units` restores a row's values from its point, apart from rounding."""
        return self.fill is None and self.outliers == "keep" and not self.unit_length

    def iterate_spans(self) -> Iterator[tuple[Encoding, slice]]:
        """Yield each encoding with the slice of its dimensions."""
        start = 0
        for encoding in self.encodings:
            end = start + encoding.width
            yield encoding, slice(start, end)
            start = end

    def split_by_feature(self) -> Iterator["Space"]:
        """Yield the space of each feature alone."""
        for encoding, span in self.iterate_spans():
            arrays = {key: values[span] for key, values in self if isinstance(values, np.ndarray)}
            yield self.replace(encodings=(encoding,), **arrays)

    def map_dimensions(self, value: Callable[[Encoding], Any]) -> NDArray[Any]:
        """Return `value` of each encoding, repeated for each of its dimensions."""
        widths = [encoding.width for encoding in self.encodings]
        return np.array([value(encoding) for encoding in self.encodings]).repeat(widths)

    def build_encoded_vector(self, read: Reader) -> Vector:
        """Return the values before scaling. `read` gives the SQL for a feature's source value."""
        vector = Vector(
            tuple(part for encoding in self.encodings for part in encoding.build_parts(read(encoding.feature)))
        )
        formula = "(sign({x}) * log1p(abs(toFloat64({x})) / {scale}))"
        vector = vector.map(formula, only=self.is_logarithmic, scale=self.log_scales).pack_scalars()
        if self.fill is not None:
            vector = vector.map("ifNotFinite(toFloat64({x}), {fill})", fill=self.fill)
        if self.outliers == "clip":  # the last term keeps a missing value missing
            vector = self._apply_limits(vector, "(least(greatest({x}, {low}), {high}) + 0 * {x})")
        if self.outliers == "drop":
            vector = self._apply_limits(vector, "if({x} BETWEEN {low} AND {high}, {x}, nan)")
        return Vector(vector.parts, self.arrays_as_bytes)

    def build_point(self, read: Reader) -> Vector:
        """Return a row's fully prepared point."""
        scaled = self._build_scaled_vector(read)
        if not self.unit_length:
            return scaled
        array = _cast_to_float64(scaled.even_array)
        unit = f"({array} / L2Norm({array}))"
        if len(array) > _MAX_REPEATED_SQL_LENGTH:
            unit = f"arrayMap(_km_array -> _km_array / L2Norm(_km_array), [{array}])[1]"
        return Vector((Part(unit, scaled.width, is_array=True),))

    def build_valid_sql(self, read: Reader) -> str:
        """Return the condition that a row has a point."""
        direction = (
            f"L2SquaredNorm({_cast_to_float64(self._build_scaled_vector(read).even_array)}) > 0"
            if self.unit_length
            else None
        )
        unclipped = self.replace(outliers="keep") if self.outliers == "clip" else self
        return sql.join_conditions(
            self.build_length_condition(read), f"isFinite({unclipped.build_encoded_vector(read).total})", direction
        )

    def build_length_condition(self, read: Reader) -> str:
        """Return the condition that a row's arrays have the model's lengths, or are empty and will be filled."""
        empty = "" if self.fill is None else "0, "
        arrays = [encoding for encoding in self.encodings if isinstance(encoding, Array)]
        return sql.join_conditions(
            *(f"length({read(encoding.feature)}) IN ({empty}{encoding.length})" for encoding in arrays)
        )

    def build_log_inputs(self, read: Reader) -> Vector | None:
        """Return the source's values of the logarithmic dimensions, or None if there are none."""
        parts = [
            part
            for encoding in self.encodings
            if encoding.feature.log
            for part in encoding.build_parts(read(encoding.feature))
        ]
        return Vector(tuple(parts)) if parts else None

    def build_graph(self, graph: Graph) -> tuple[Tensor, Tensor]:
        """
        Return the tensors for `build_point` and `build_valid_sql`. An invalid row's point is all zeros.

        :raises KMeansError: If a feature has no graph.
        """
        values = graph.concatenate([encoding.build_graph(graph) for encoding in self.encodings])
        if self.is_logarithmic.any():
            logarithms = values.apply("Sign") * (abs(values) / self.log_scales + 1.0).apply("Log")
            values = graph.apply("Where", self.is_logarithmic, logarithms, values)
        if self.fill is not None:
            values = values.is_finite().select(values, self.fill)
        is_usable = values.is_finite()
        if self.outliers != "keep":
            assert self.low is not None
            assert self.high is not None
            if self.outliers == "drop":
                is_usable &= (values >= self.low) & (values <= self.high)
            values = values.apply("Max", self.low).apply("Min", self.high)
        is_valid = (~is_usable).cast_to_float().reduce("ReduceSum", 1).equals(0.0)
        points = (values - self.centre) * self.factor
        if self.unit_length:
            lengths = points.reduce("ReduceSumSquare", 1).apply("Sqrt")
            is_valid &= ~lengths.equals(0.0)
            points /= lengths.insert_axis(1)
        return is_valid.insert_axis(1).select(points, 0.0), is_valid

    def encode_values(self, values: Floats) -> Floats:
        """Return what `build_encoded_vector` gives for rows with these `values` in the source's units."""
        values = self._apply_logarithms(values)
        if self.fill is not None:
            values = np.where(np.isfinite(values), values, self.fill)
        if self.outliers != "keep":
            clipped = np.where(np.isfinite(values), np.clip(values, self.low, self.high), np.nan)
            values = clipped if self.outliers == "clip" else np.where(clipped == values, values, np.nan)
        return values

    def scale_values(self, values: Floats) -> Floats:
        """Return what `build_point` gives for rows with these encoded `values`."""
        points: Floats = (values - self.centre) * self.factor
        return normalize_vectors(points) if self.unit_length else points

    def to_source_units(self, points: Floats) -> Floats:
        """Return `points` with the scaling and the logarithms undone."""
        values = self.centre + np.divide(points, self.factor, out=np.zeros_like(points), where=self.factor != 0)
        is_logarithmic = self.is_logarithmic
        if is_logarithmic.any():
            logs = values[..., is_logarithmic]
            values[..., is_logarithmic] = np.sign(logs) * np.expm1(np.abs(logs)) * self.log_scales[is_logarithmic]
        return values

    def from_source_units(self, values: Floats) -> Floats:
        """Return the points for `values` in the source's units."""
        return self.scale_values(self._apply_logarithms(values))

    def to_public_values(self, points: Floats) -> Floats:
        """Return `points` as users see them: in the source's units, and with a `GeoPoint` in degrees."""
        values = self.to_source_units(points)
        return np.concatenate(
            [encoding.to_public_values(values[..., span]) for encoding, span in self.iterate_spans()], axis=-1
        )

    def from_public_values(self, values: Floats) -> Floats:
        """Return the points for `values`, which have a column for each of `public_dimensions`."""
        ends = np.cumsum([len(encoding.public_dimensions) for encoding in self.encodings])
        features = zip(self.encodings, np.split(values, ends[:-1], axis=-1), strict=True)
        return self.from_source_units(
            np.concatenate([encoding.from_public_values(part) for encoding, part in features], axis=-1)
        )

    def convert_given_centroids(self, init: StartFrame | tuple[tuple[float, ...], ...]) -> Floats:
        """
        Return the points for `init`, which is in the source's units. A frame's columns are matched by name.

        :raises KMeansError: If its dimensions differ, or a centroid has no direction under the cosine distance.
        """
        dimensions = self.public_dimensions
        listed = ", ".join(dimensions[:20])
        if isinstance(init, StartFrame):
            if missing_names := [name for name in dimensions if name not in init.columns]:
                raise KMeansError(
                    f"init has no column of numbers named {missing_names[0]!r}. It needs these: {listed}."
                )
            values = np.array(init.rows)[:, [init.columns.index(name) for name in dimensions]]
        elif (values := np.array(init)).shape[1] != len(dimensions):
            raise KMeansError(
                f"Each centroid of init has {values.shape[1]} numbers, but the features have {len(dimensions)} "
                f"dimensions: {listed}."
            )
        points = self.from_public_values(values)
        if self.unit_length and not points.any(axis=1).all():
            raise KMeansError("A centroid of init is all zeros once scaled, which has no direction. Give another.")
        return points

    def convert_from_space(self, points: Floats, old: "Space") -> Floats:
        """Return `points` of the space `old`, which has the same features, in this space. A new category gets 0."""
        values = dict(zip(old.dimensions, old.to_source_units(points).T, strict=True))
        old_codes = {encoding.label: encoding for encoding in old.encodings if isinstance(encoding, Code)}
        for encoding in self.encodings:
            if isinstance(encoding, Code) and encoding.label in old_codes:
                values[encoding.label] = encoding.convert_codes(values[encoding.label], old_codes[encoding.label])
        return self.from_source_units(
            np.column_stack([values.get(name, np.zeros(len(points))) for name in self.dimensions])
        )

    def find_tier_dimension(self, tiers: str) -> int | None:
        """Return the dimension named `tiers`, or None if there is none. Raise a `KMeansError` unless it is a number."""
        for encoding, span in self.iterate_spans():
            if encoding.label == tiers:
                if span.stop - span.start > 1 or isinstance(encoding, Code):
                    raise KMeansError(f"The feature {tiers!r} is not one number, so it cannot order the tiers.")
                return int(span.start)
        return None

    def describe(self, centroid: Floats) -> dict[str, str]:
        """Return `centroid`, given in the source's units, as a text for each feature."""
        spread = np.divide(1, self.factor, out=np.zeros(len(centroid)), where=~np.isin(self.factor, (0, 1)))
        values = np.where(np.abs(centroid) < _ZERO_TOLERANCE * (np.abs(self.centre) + spread), 0, centroid)
        return {encoding.label: encoding.describe(values[span]) for encoding, span in self.iterate_spans()}

    @property
    def is_logarithmic(self) -> NDArray[np.bool_]:
        """Which dimensions have a logarithm."""
        return self.map_dimensions(lambda encoding: encoding.feature.log)

    def _apply_logarithms(self, values: Floats) -> Floats:
        result, is_logarithmic = values.astype(float), self.is_logarithmic
        if is_logarithmic.any():
            result[..., is_logarithmic] = signed_log(result[..., is_logarithmic], self.log_scales[is_logarithmic])
        return result

    def _build_scaled_vector(self, read: Reader) -> Vector:
        changed = (self.centre != 0) | (self.factor != 1)
        formula = "(({x} - {centre}) * {factor})"
        return self.build_encoded_vector(read).map(formula, only=changed, centre=self.centre, factor=self.factor)

    def _apply_limits(self, vector: Vector, formula: str) -> Vector:
        assert self.low is not None
        assert self.high is not None
        return vector.map(formula, only=np.isfinite(self.low), low=self.low, high=self.high)


def _cast_to_float64(array: str) -> str:
    """The norm of a Float32 array is itself only a Float32."""
    return f"CAST({array}, 'Array(Float64)')"


def normalize_vectors(points: Floats) -> Floats:
    """Return `points` scaled to length 1. A zero vector is unchanged."""
    lengths = np.linalg.norm(points, axis=-1, keepdims=True)
    unit: Floats = np.divide(points, lengths, out=np.zeros_like(points), where=lengths > 0)
    return unit
