"""Evaluates several sets of aggregates in one query, and returns the result of each set."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.replies import to_dense, to_floats
from airflow_kmeans.clickhouse.settings import Settings
from airflow_kmeans.features.relation import PointRelation
from airflow_kmeans.scans.source import Source

Result_co = TypeVar("Result_co", covariant=True)
Sums = Mapping[str, Any]


@dataclass(frozen=True)
class AggregateSet(Generic[Result_co]):
    """
    Aggregates to take over the rows.

    :param columns: The SQL of each aggregate, under a key that need only be unique within this set.
    :param read: Makes the set's result from the aggregates' values, under the same keys.
    :param definitions: Named steps that the aggregates use. Sets that define the same name share that step.
    """

    columns: Mapping[str, str]
    read: Callable[[Sums], Result_co]
    definitions: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class DenseKey:
    """Splits a scan's rows by `index`, which is SQL for a number from 0 to `count` - 1, such as a cluster's."""

    index: str
    count: int
    definitions: Mapping[str, str] = field(default_factory=dict)


def scan_aggregates(
    db: Connection,
    rows: PointRelation | Source,
    aggregate_sets: Sequence[AggregateSet[Result_co]],
    settings: Settings,
    *,
    by: DenseKey | None = None,
) -> list[Result_co]:
    """
    Evaluate `aggregate_sets` in one query, so that all describe the same rows, and return the result of each.

    With `by`, each aggregate must be a number or an array of one length. A set then reads it as a NumPy array with a
    row for each group, which is 0 for a group without rows.
    """
    columns: dict[str, str] = {}
    definitions: dict[str, str] = {}
    for index, aggregates in enumerate(aggregate_sets):
        columns |= {f"{key}_{index}": expression for key, expression in aggregates.columns.items()}
        definitions |= aggregates.definitions
    if by is None:
        sums = db.query_row(rows.build_select(columns, definitions=definitions), settings)
    else:
        columns = {"group": by.index, **columns}
        definitions = {**by.definitions, **definitions}
        reply = db.query_columns(rows.build_select(columns, definitions=definitions, group_by=["group"]), settings)
        sums = {key: to_dense(reply[key], to_floats(reply["group"]), by.count) for key in columns}
    return [
        aggregates.read({key: sums[f"{key}_{index}"] for key in aggregates.columns})
        for index, aggregates in enumerate(aggregate_sets)
    ]
