"""A computation graph of ONNX operators, as plain values. Building one does not need the `onnx` package."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.errors import KMeansError

#: A tensor of the graph, or a constant. ONNX converts no types, so a number beside doubles must be a float.
Operand: TypeAlias = "Tensor | ArrayLike"


class Node(NamedTuple):
    """One application of an ONNX operator, with its tensors by name."""

    operator: str
    inputs: list[str]
    output: str
    attributes: dict[str, Any]


class GraphInput(NamedTuple):
    """The type of a source column's input: `float` or `str`, and its shape after the axis of the rows."""

    element_type: type
    row_shape: tuple[int | None, ...]


@dataclass
class Graph:
    """
    The nodes and constants that compute tensors from a source's columns. A tensor's first axis is the rows.

    :param column_types: The ClickHouse type of each source column.
    """

    column_types: Mapping[str, str]
    inputs: dict[str, GraphInput] = field(default_factory=dict)
    constants: dict[str, NDArray[Any]] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)

    def read_scalar(self, column: str, element_type: type = float) -> "Tensor":
        """Return the input `column`, which has one value in each row, with the shape (rows, 1)."""
        return self._add_input(column, GraphInput(element_type, ())).insert_axis(1)

    def read_array(self, column: str, length: int | None, element_type: type = float) -> "Tensor":
        """Return the input `column` of shape (rows, `length`). None allows any length."""
        return self._add_input(column, GraphInput(element_type, (length,)))

    def apply(self, operator: str, *operands: Operand, **attributes: Any) -> "Tensor":
        """Add a node of the ONNX `operator`, and return its output."""
        inputs = [operand.name if isinstance(operand, Tensor) else self._add_constant(operand) for operand in operands]
        self.nodes.append(Node(operator, inputs, f"{sql.ALIAS_PREFIX}node_{len(self.nodes)}", attributes))
        return Tensor(self, self.nodes[-1].output)

    def concatenate(self, tensors: Sequence["Tensor"]) -> "Tensor":
        """Return `tensors` joined along their second axis."""
        return self.apply("Concat", *tensors, axis=1)

    def _add_input(self, column: str, graph_input: GraphInput) -> "Tensor":
        if self.inputs.setdefault(column, graph_input) != graph_input:
            raise KMeansError(f"Two features read the column {column!r} as different types, and ONNX allows one.")
        return Tensor(self, column)

    def _add_constant(self, values: ArrayLike) -> str:
        name = f"{sql.ALIAS_PREFIX}constant_{len(self.constants)}"
        self.constants[name] = np.asarray(values)
        return name


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in `graph`. Operators and methods add nodes, and broadcast as in NumPy."""

    graph: Graph
    name: str

    def apply(self, operator: str, *operands: Operand, **attributes: Any) -> "Tensor":
        """Return the ONNX `operator` of this tensor and `operands`."""
        return self.graph.apply(operator, self, *operands, **attributes)

    def __add__(self, other: Operand) -> "Tensor":
        return self.apply("Add", other)

    def __sub__(self, other: Operand) -> "Tensor":
        return self.apply("Sub", other)

    def __mul__(self, other: Operand) -> "Tensor":
        return self.apply("Mul", other)

    def __truediv__(self, other: Operand) -> "Tensor":
        return self.apply("Div", other)

    def __matmul__(self, other: Operand) -> "Tensor":
        return self.apply("MatMul", other)

    def __le__(self, other: Operand) -> "Tensor":
        return self.apply("LessOrEqual", other)

    def __ge__(self, other: Operand) -> "Tensor":
        return self.apply("GreaterOrEqual", other)

    def __and__(self, other: Operand) -> "Tensor":
        return self.apply("And", other)

    def __invert__(self) -> "Tensor":
        return self.apply("Not")

    def __abs__(self) -> "Tensor":
        return self.apply("Abs")

    def equals(self, other: Operand) -> "Tensor":
        """Return whether each element equals `other`."""
        return self.apply("Equal", other)

    def is_finite(self) -> "Tensor":
        """Return whether each element is neither NaN nor infinite."""
        return abs(self).apply("Less", math.inf)

    def select(self, if_true: Operand, if_false: Operand) -> "Tensor":
        """Return `if_true` where this condition holds, and `if_false` elsewhere."""
        return self.apply("Where", if_true, if_false)

    def cast_to_float(self) -> "Tensor":
        """Return the elements as doubles."""
        return self.apply("Cast", to=np.dtype(float))

    def insert_axis(self, axis: int) -> "Tensor":
        """Return this tensor with an axis of length 1 at `axis`."""
        return self.apply("Unsqueeze", [axis])

    def reduce(self, operator: str, axis: int, *, keep_axis: bool = False) -> "Tensor":
        """Return the reduction `operator`, such as "ReduceSum", along `axis`."""
        return self.apply(operator, [axis], keepdims=int(keep_axis))

    def look_up(self, table: ArrayLike) -> "Tensor":
        """Return the entry of `table` at each of these indexes."""
        return self.graph.apply("Gather", table, self)

    def compute_cosine(self) -> "Tensor":
        """Return the cosine. Not every release of onnxruntime has `Cos` for doubles."""
        return (self + math.pi / 2).apply("Sin")

    def find_interval(self, starts: ArrayLike) -> "Tensor":
        """Return the index of the last of the ascending `starts` that each element reaches, or else 0."""
        starts = np.asarray(starts, float)
        step_count = len(starts).bit_length()
        padded = np.pad(starts, (0, 2**step_count - len(starts)), constant_values=np.nan)
        index = self.graph.apply("Identity", 0)
        for step in reversed(range(step_count)):  # a binary search, whose memory does not depend on `starts`
            candidate = index + 2**step
            index = (self >= candidate.look_up(padded)).select(candidate, index)
        return index
