"""Encodings of values without an order: one-hot, as tags, or as codes."""

from typing import Literal

import numpy as np

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.features.encodings.base import BaseEncoding, cast_to_float
from airflow_kmeans.features.encodings.value_indexes import build_index_graph, look_up_texts
from airflow_kmeans.features.graph import Graph, Tensor
from airflow_kmeans.features.raw_rows import TextColumn
from airflow_kmeans.features.vector import Part
from airflow_kmeans.record import Floats

OTHER = "(other)"
BOOLEANS = ("false", "true")
#: The code of a value that the model has not seen.
UNSEEN = -1
# A comparison for each value is faster to compute, and one look-up is faster to plan.
_MAX_SCALAR_CATEGORIES = 24


class _Discrete(BaseEncoding):
    """
    A feature whose values are compared as text.

    :param boolean: The column is a Bool, which may later be given as a number or as text.
    """

    measured = False
    values: tuple[str, ...] = ()
    boolean: bool = False

    def build_text_sql(self, column: str) -> str:
        """Return SQL for a row's value as text, or NULL."""
        return f"{sql.format_strings(BOOLEANS)}[toBool({column}) + 1]" if self.boolean else f"toString({column})"

    def _build_index_sql(self, column: str, unknown: int) -> str:
        """Return SQL for the index of a row's value in `values`, or NULL."""
        if self.boolean:
            return f"toUInt8(toBool({column}))"
        arguments = f"{sql.format_strings(self.values)}, range({len(self.values)}), {unknown}"
        index = f"transform({self.build_text_sql(column)}, {arguments})" if self.values else unknown
        return f"if({column} IS NULL, NULL, {index})"

    def _build_index_graph(self, graph: Graph, unknown: int) -> Tensor:
        """Return the index of each row's value in `values`, as a double, with NaN for a missing value."""
        if self.boolean:
            flags = graph.read_scalar(self.input_name)
            return flags.is_finite().select((~flags.equals(0.0)).cast_to_float(), np.nan)
        return build_index_graph(graph, self.input_name, self.values, unknown)


class Category(_Discrete):
    """One dimension for each common value, and one for all rare and unseen values."""

    kind: Literal["category"] = "category"

    @property
    def dimensions(self) -> list[str]:
        return [f"{self.label} = {value}" for value in (*self.values, OTHER)]

    def build_parts(self, column: str) -> list[Part]:
        text = self.build_text_sql(column)
        if self.boolean:
            true = cast_to_float(self._build_index_sql(column, 0))
            return [Part(f"(1 - {true})"), Part(true), Part(f"(0 * {true})")]
        if len(self.values) > _MAX_SCALAR_CATEGORIES:
            count = len(self.values)
            zeros = f"arrayWithConstant(ifNull({self._build_index_sql(column, count)}, {count}), 0.)"
            up_to_index = f"arrayPushBack({zeros}, if({text} IS NULL, nan, 1.))"
            return [Part(f"arrayResize({up_to_index}, {count + 1})", count + 1, is_array=True)]
        common = [Part(cast_to_float(f"{text} = {sql.quote_string(value)}")) for value in self.values]
        other = f"{text} NOT IN {sql.format_strings(self.values)}" if self.values else "1"
        return [*common, Part(cast_to_float(f"if({text} IS NULL, NULL, {other})"))]

    def build_graph(self, graph: Graph) -> Tensor:
        index = self._build_index_graph(graph, len(self.values))
        return index.is_finite().select(index.equals(np.arange(self.width, dtype=float)).cast_to_float(), np.nan)

    def encode_texts(self, column: TextColumn) -> Floats:
        """Return what `build_parts` gives for the rows of `column`."""
        values = np.zeros((len(column.lengths), len(self.values) + 1))
        values[column.row_indexes, column.find_value_indexes(self.values, len(self.values))] = 1
        if not isinstance(self, Tags):
            values[column.lengths == 0] = np.nan
        return values

    def describe(self, values: Floats) -> str:
        return f"{(*self.values, OTHER)[values.argmax()]} ({values.max():.0%})"


class Tags(Category):
    """An array of text. Each common tag has a dimension that is 1 where a row has it, and all others share one."""

    kind: Literal["tags"] = "tags"  # type: ignore[assignment]

    @property
    def dimensions(self) -> list[str]:
        return [f"{self.label} has {value}" for value in (*self.values, OTHER)]

    def build_texts_sql(self, column: str) -> str:
        """Return SQL for a row's tags, each once and without NULL."""
        return f"arrayDistinct(arrayMap(_km_tag -> toString(_km_tag), {column}))"

    def build_parts(self, column: str) -> list[Part]:
        count = len(self.values)
        index = self._build_index_sql("_km_tag", count)
        if count <= _MAX_SCALAR_CATEGORIES:
            # One look-up for each tag of a row, where `has` would take one for each dimension.
            bits = f"arrayMap(_km_tag -> ifNull(bitShiftLeft(toUInt64(1), {index}), 0), {column})"
            return [Part(f"toFloat64(bitTest(arrayReduce('groupBitOr', {bits}), {bit}))") for bit in range(count + 1)]
        flags = f"arrayMap(_km_index -> toFloat64(has(_km_indexes, _km_index)), range({count + 1}))"
        return [
            Part(
                sql.bind_value("_km_indexes", f"arrayMap(_km_tag -> {index}, {column})", flags),
                count + 1,
                is_array=True,
            )
        ]

    def build_graph(self, graph: Graph) -> Tensor:
        tags = graph.read_array(self.input_name, None, str)
        indexes = look_up_texts(tags, self.values, len(self.values), is_nullable=True)  # NULL pads the shorter rows
        matches = indexes.insert_axis(2).equals(np.arange(self.width, dtype=float))
        return matches.cast_to_float().reduce("ReduceSum", 1).apply("Min", 1.0)

    def describe(self, values: Floats) -> str:
        names = (*self.values, OTHER)
        indexes = [index for index in np.argsort(-values, kind="stable")[:3] if values[index] >= 0.005]
        return ", ".join(f"{names[index]} ({values[index]:.0%})" for index in indexes) or "none"


class Code(_Discrete):
    """
    One dimension that holds the index of a row's value in `values`. Codes are only ever compared for equality.

    A value that is not there gets `UNSEEN`, and a missing one that is filled gets the code after the last.
    """

    kind: Literal["code"] = "code"

    def build_parts(self, column: str) -> list[Part]:
        return [Part(cast_to_float(self._build_index_sql(column, UNSEEN)))]

    def build_graph(self, graph: Graph) -> Tensor:
        return self._build_index_graph(graph, UNSEEN)

    def encode_texts(self, column: TextColumn) -> Floats:
        """Return what `build_parts` gives for the rows of `column`."""
        codes = np.full((len(column.lengths), 1), np.nan)
        codes[column.row_indexes, 0] = column.find_value_indexes(self.values, UNSEEN)
        return codes

    def describe(self, values: Floats) -> str:
        return self.decode_value(values[0])

    def decode_value(self, code: float) -> str:
        """Return the text that `code` stands for."""
        return self.values[round(code)] if 0 <= round(code) < len(self.values) else OTHER

    def convert_codes(self, codes: Floats, old: "Code") -> Floats:
        """Return the codes that this encoding gives to the values for which `old` has `codes`."""
        known = {value: code for code, value in enumerate(self.values)}
        table = np.array([*(known.get(value, UNSEEN) for value in old.values), len(self.values), UNSEEN], dtype=float)
        converted: Floats = table[np.round(codes).astype(int)]
        return converted
