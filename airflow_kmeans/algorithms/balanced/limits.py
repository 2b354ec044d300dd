"""The spec's `size_min` and `size_max` as absolute limits for one K."""

import math
from dataclasses import dataclass, replace

import numpy as np

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.record import Floats
from airflow_kmeans.spec import KMeansSpec

# The relative rounding error of a sum of weights, or of a fraction such as 1/3.
_TOLERANCE = 1e-12


@dataclass(frozen=True)
class SizeLimits:
    """
    The inclusive limits on the size of each of `k` clusters.

    :param total: The size of all clusters together.
    :param is_weighted: A size is a total weight, and not a row count.
    """

    k: int
    minimum: float
    maximum: float
    total: float
    is_weighted: bool

    @classmethod
    def from_spec(cls, spec: KMeansSpec, k: int, total: float, unit_weight: float) -> "SizeLimits":
        """Return the limits of `spec` for rows of `total` weight. No cluster may have less than `unit_weight`."""
        minimum, maximum = (
            limit * total if limit < 1 else limit for limit in (spec.size_min or 0, spec.size_max or math.inf)
        )
        limits = cls(k, max(minimum, unit_weight), min(maximum, total), total, is_weighted=bool(spec.weight))
        if limits.is_weighted:
            return limits
        # Fractions round inwards, but must admit sizes that are as equal as whole rows allow.
        minimum = math.ceil(limits.minimum * (1 - _TOLERANCE))
        maximum = math.floor(limits.maximum * (1 + _TOLERANCE))
        if limits.is_feasible:
            minimum = min(minimum, math.floor(total / k)) if (spec.size_min or 0) < 1 else minimum
            maximum = max(maximum, math.ceil(total / k)) if (spec.size_max or 0) < 1 else maximum
        return replace(limits, minimum=minimum, maximum=maximum)

    @property
    def is_feasible(self) -> bool:
        """Whether `k` sizes within the limits can add up to `total`."""
        return not self.compute_violations(np.array([self.total / self.k])).any()

    def compute_violations(self, sizes: Floats) -> Floats:
        """Return by how much each of `sizes` lies outside the limits, or 0."""
        violations = np.maximum(sizes - self.maximum, self.minimum - sizes)
        return np.where(violations > _TOLERANCE * sizes, violations, 0)

    def check_feasible(self) -> None:
        """Raise a `KMeansError` unless `is_feasible`."""
        if self.is_feasible:
            return
        is_too_small = self.maximum < self.total / self.k
        raise KMeansError(
            f"k={self.k} cannot meet the size limits of {self}: the source has {self.format_size(self.total)}, "
            f"which is {self.total / self.k:,.10g} for each cluster. "
            + ("Raise size_max or k." if is_too_small else "Lower size_min or k.")
        )

    def check_total(self, total: float) -> None:
        """Raise a `KMeansError` if a scan found a `total` that the limits do not admit."""
        if not replace(self, total=total).is_feasible:
            raise self.build_changed_rows_error()

    def build_changed_rows_error(self) -> KMeansError:
        """Return the error for limits that do not hold because two scans read different rows."""
        return KMeansError(
            f"k={self.k} does not meet the size limits of {self}, because the source's rows changed during the run. "
            "Run it again, with read='snapshot'."
        )

    def build_indivisible_error(self, size: float) -> KMeansError:
        """Return the error for a point of `size` that would have to be split between clusters."""
        return KMeansError(
            f"k={self.k} cannot meet the size limits of {self}: one point has {self.format_size(size)}, and would have "
            "to be split. Rows with equal features always share a cluster. Widen the range from size_min to size_max, "
            "or add a feature that distinguishes those rows."
        )

    def format_size(self, size: float) -> str:
        """Return `size` with its unit."""
        return f"a weight of {size:,.10g}" if self.is_weighted else f"{size:,.0f} rows"

    def __str__(self) -> str:
        return f"{self.minimum:,.10g} to {self.maximum:,.10g} {'in weight' if self.is_weighted else 'rows'}"
