"""What all encodings share."""

import re
from typing import ClassVar

from airflow_kmeans.clickhouse.column_types import unwrap_type
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.graph import Graph, Tensor
from airflow_kmeans.features.vector import Part
from airflow_kmeans.record import Floats, Record
from airflow_kmeans.spec import Feature

_NUMBER = r"U?Int\d+|B?Float\d+|Decimal.*|Bool"


class BaseEncoding(Record):
    """
    How one feature becomes numbers.

    :param measured: It is scaled, filled and clipped. The others are on a fixed scale already.
    :param feature: The spec's feature, with what the run chose for it: `log` is never None here.
    :param log_scales: Each dimension's divisor inside the logarithm. Empty means 1, as in formats 1 and 2.
    """

    measured: ClassVar[bool] = True
    feature: Feature
    log_scales: tuple[float, ...] = ()

    @property
    def label(self) -> str:
        """The name of the feature in results."""
        return self.feature.label

    @property
    def input_name(self) -> str:
        """The name of the feature's column, as an input of a graph. Reading it raises `KMeansError` without one."""
        if self.feature.column is None:
            raise KMeansError(
                f"The feature {self.label!r} is a SQL expression. Compute it as a column of a view or a Query."
            )
        return self.feature.column

    @property
    def dimensions(self) -> list[str]:
        """The name of each number."""
        return [self.label]

    @property
    def width(self) -> int:
        """The number of dimensions."""
        return len(self.dimensions)

    @property
    def public_dimensions(self) -> list[str]:
        """The names of the feature's columns in `Model.centroids`."""
        return self.dimensions

    def to_public_values(self, values: Floats) -> Floats:
        """Return the values of `public_dimensions` for the `values` of `dimensions`, in the source's units."""
        return values

    def from_public_values(self, values: Floats) -> Floats:
        """Return the inverse of `to_public_values`."""
        return values

    def build_parts(self, column: str) -> list[Part]:
        """Return SQL for the dimensions of the source value `column`, with NaN for a missing value."""
        return [Part(cast_to_float(column))]

    def build_graph(self, graph: Graph) -> Tensor:
        """Return what `build_parts` gives, with the shape (rows, `width`). Raise `KMeansError` if there is no graph."""
        raise KMeansError(
            f"The feature {self.label!r} is a {type(self).__name__}, which has no ONNX input type. "
            "Give its values as columns of a view or a Query."
        )

    def describe(self, values: Floats) -> str:
        """Return a centroid's `values` of this feature, given in the source's units, as text."""
        text = ", ".join(map(format_number, values[:4]))
        if len(values) > 4:
            text += ", ..."
        return text if len(values) == 1 else f"[{text}]"


def is_number(column_type: str) -> bool:
    """Return True if `column_type` is a numeric scalar type."""
    return bool(re.fullmatch(_NUMBER, unwrap_type(column_type)))


def cast_to_float(expression: str) -> str:
    """Return SQL for `expression` as a Float64, with NaN for NULL."""
    return f"ifNull(toFloat64({expression}), nan)"


def format_number(value: float) -> str:
    """Return `value` with about four significant digits, and no exponent at everyday sizes."""
    return f"{value:,.0f}" if 999.95 <= abs(value) < 1e15 else f"{value + 0.0:.4g}"
