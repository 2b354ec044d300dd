"""Rejects the default scaling under a custom distance whose result depends on the units of its arguments."""

import numpy as np

from airflow_kmeans.algorithms.kmeans.distances.custom import Custom
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.replies import to_floats
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.fitting import find_scaled_dimensions
from airflow_kmeans.features.space import Space
from airflow_kmeans.spec import CustomDistance, KMeansSpec

_PROBE_PAIR_COUNT = 64
# Probe values lie within ±1.25, and within ±80 after this factor, so they are valid latitudes. A power of 2 is exact.
_UNIT_FACTOR = 64


def check_custom_scaling(db: Connection, spec: KMeansSpec, space: Space) -> None:
    """Raise a `KMeansError` if `scaling` is unset and z-scores would change the meaning of a `CustomDistance`."""
    if not isinstance(spec.distance, CustomDistance) or spec.scaling or not find_scaled_dimensions(space, spec).any():
        return
    if _depends_on_units(db, Custom(spec.distance.sql), len(space.dimensions)):
        raise KMeansError(
            "This CustomDistance depends on the units or the order of the dimensions, so it needs an explicit scaling. "
            "Set scaling='none' to pass it the source's values, such as degrees, or scaling='standard' for z-scores."
        )


def _depends_on_units(db: Connection, distance: Custom, dimension_count: int) -> bool:
    """
    Return whether the ranking of pseudo-random pairs of points changes once they are rescaled and rotated.

    A norm or a dot product keeps it. A geographic distance, a threshold or a formula for each dimension does not.
    The SQL is evaluated and not parsed, because a user-defined function hides its body.
    """
    arrays = {}
    for seed, name in enumerate(("_km_a", "_km_b")):
        uniform = f"sipHash64({seed}, _km_pair, _km_index) / {2.0**64!r}"
        arrays[name] = f"arrayMap(_km_index -> 2.5 * {uniform} - 1.25, range({dimension_count}))"
        arrays[f"{name}_changed"] = f"arrayMap(_km_value -> _km_value * {_UNIT_FACTOR}, arrayRotateLeft({name}, 1))"
    costs = {
        "original": distance.build_cost_sql("_km_a", "_km_b"),
        "changed": distance.build_cost_sql("_km_a_changed", "_km_b_changed"),
    }
    pairs = f"(SELECT arrayJoin(range({_PROBE_PAIR_COUNT})) AS _km_pair)"
    reply = db.query_columns(sql.build_select(costs, pairs, definitions=arrays))
    original, changed = (to_floats(reply[column]) for column in costs)
    return not np.array_equal(np.less.outer(original, original), np.less.outer(changed, changed))
