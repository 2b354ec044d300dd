"""Manages the condensed tables on which a long descent skips the rows that cannot move."""

import logging
import uuid
from itertools import takewhile
from typing import NamedTuple

from airflow_kmeans.algorithms.convergence import Step, StopCriteria
from airflow_kmeans.algorithms.kmeans.forecast import forecast_region
from airflow_kmeans.algorithms.kmeans.region import Region
from airflow_kmeans.clickhouse.scratch import Scratch
from airflow_kmeans.features.relation import PointRelation
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.scans.condense import condense

log = logging.getLogger(__name__)

# Rows times centroids times dimensions. Below this, a plain step is faster than creating a table.
_MIN_OPERATION_COUNT = 10_000_000


class _CondensedTable(NamedTuple):
    """It derives from the table before it, and is therefore valid within the regions of all up to itself."""

    purpose: str
    region: Region
    relation: PointRelation


class Skipping:
    """The condensed tables of one K, whose steps over `source` end by `criteria`. `sample` gives the forecasts."""

    def __init__(self, scratch: Scratch, source: PointRelation, sample: Sample, criteria: StopCriteria) -> None:
        self._scratch = scratch
        self._source = source
        self._sample = sample
        self._moved_threshold = criteria.moved_threshold
        self._tables: list[_CondensedTable] = []

    def find_relation(self, step: Step) -> PointRelation:
        """Return the smallest table on which the step after `step` has the same sums as on the source."""
        previous = step.previous if self._moved_threshold else None
        valid = list(takewhile(lambda table: table.region.covers(step.parameters, previous), self._tables))
        return valid[-1].relation if valid else self._source

    def condense_if_faster(self, step: Step, last_step: int) -> PointRelation:
        """Return `find_relation(step)`, after condensing it if that speeds up the steps up to `last_step`."""
        relation, scratch, k = self.find_relation(step), self._scratch, len(step.parameters)
        steps_left = last_step - step.number
        is_possible = step.previous is not None and not step.refilled and scratch.can_colocate(relation.location)
        if not is_possible or steps_left < 2 or relation.size * step.parameters.size < _MIN_OPERATION_COUNT:
            return relation
        plan = forecast_region(self._sample, step, self._moved_threshold, steps_left, relation, self._source)
        self.drop_tables(after=relation)
        row_bytes = 8 * (relation.vector.width + 4)
        if not plan or not scratch.has_disk_space(relation.location, plan.share * self._source.size * row_bytes):
            return relation
        purpose = _get_purpose_prefix(k) + uuid.uuid4().hex[:8]
        condensed = condense(scratch, purpose, relation, plan.region)
        self._tables.append(_CondensedTable(purpose, plan.region, condensed))
        log.info("k=%d: the next steps read only %s rows that may still move", k, f"{condensed.size:,}")
        return self.find_relation(step)

    def drop_tables(self, after: PointRelation | None = None) -> None:
        """Drop the tables that derive from `after`, or by default all."""
        while self._tables and self._tables[-1].relation is not after:
            self._scratch.drop(self._tables.pop().purpose)


def drop_condensed_tables(scratch: Scratch, k: int) -> None:
    """Drop the condensed tables that any task has made for `k`, such as a try that was killed."""
    scratch.drop(_get_purpose_prefix(k))


def _get_purpose_prefix(k: int) -> str:
    return f"steps_{k}_"
