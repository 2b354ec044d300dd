"""Finds rules in the source's units that reproduce the cluster labels, and measures them on held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from airflow_kmeans.algorithms.sums import sum_by_cluster
from airflow_kmeans.features.raw_rows import Indexes
from airflow_kmeans.features.space import Space
from airflow_kmeans.model.explanation.labeled_sample import LabeledSample
from airflow_kmeans.model.explanation.tree import Intervals, Leaf, fit_tree
from airflow_kmeans.model.explanation.variables import Variable
from airflow_kmeans.record import Floats, Record

#: More clusters have no short list of rules.
MAX_K = 50
# The tree sees those variables in which the clusters differ most.
_MAX_VARIABLES = 32


class Rule(Record):
    """
    A condition that approximates one cluster, or a part of it. No row matches two rules of a model.

    The shares are measured on sampled rows that did not shape the rule. They count weight if the spec has one.

    :param cluster_id: The cluster that it describes.
    :param sql: The condition, over the source's columns and in their units.
    :param precision: The share of the matching rows that are in the cluster.
    :param recall: The share of the cluster's rows that match.
    :param intervals: The condition as data: the interval [low, high) of each tested value.
    """

    cluster_id: int
    sql: str
    precision: float
    recall: float
    intervals: dict[str, tuple[float, float]]

    def __repr_args__(self) -> list[tuple[str, object]]:
        return [(name, value) for name, value in self if name != "intervals"]


@dataclass(frozen=True)
class RuleFinder:
    """
    Fits and measures the rules of one model. A rule's `cluster_id` is the cluster's index here.

    :param variables: Those that a rule may test, each with the dimensions of its feature in `space`.
    """

    space: Space
    variables: Sequence[tuple[Variable, slice]]
    sample: LabeledSample

    def find_rules(self, existing: Sequence[Rule] = ()) -> list[Rule]:
        """
        Return the rules by cluster and descending recall. One that no held-out row matches is left out.

        :param existing: Rules for the same clusters and space. They stay, with new measures, if all still match rows.
        """
        training_indexes, held_out_weights = self.sample.split_rows()
        source_values = self._convert_to_source_units(self.sample.points)
        indexes = {variable.key: index for index, (variable, _) in enumerate(self.variables)}
        if existing and all(key in indexes for rule in existing for key in rule.intervals):
            leaves: list[Leaf] = [
                (rule.cluster_id, {indexes[key]: interval for key, interval in rule.intervals.items()})
                for rule in existing
            ]
            rules = self._measure_leaves(leaves, source_values, held_out_weights)
            if len(rules) == len(existing):
                return rules
        leaves = self._fit_leaves(source_values[training_indexes], self.sample.labels[training_indexes])
        return self._measure_leaves(leaves, source_values, held_out_weights)

    def _measure_leaves(self, leaves: Sequence[Leaf], source_values: Floats, held_out_weights: Floats) -> list[Rule]:
        used_indexes = {index for _, intervals in leaves for index in intervals}
        values = {index: self._compute_values(index, source_values) for index in used_indexes}
        cluster_weights = np.bincount(self.sample.labels, held_out_weights, self.sample.k)
        rules = []
        for label, intervals in leaves:
            weights = held_out_weights
            for index, (low, high) in intervals.items():
                weights = weights * ((values[index] >= low) & (values[index] < high))
            matched = np.bincount(self.sample.labels, weights, self.sample.k)
            if intervals and matched[label]:
                rules.append(
                    Rule(
                        cluster_id=label,
                        sql=self._build_sql(intervals),
                        precision=matched[label] / matched.sum(),
                        recall=matched[label] / cluster_weights[label],
                        intervals={self.variables[index][0].key: interval for index, interval in intervals.items()},
                    )
                )
        return sort_rules(rules)

    def _convert_to_source_units(self, points: Floats) -> Floats:
        """Round each value up by more than its conversion error, so that one equal to a threshold reaches it."""
        error = max(float(np.finfo(points.dtype).eps), 1e-14) * np.abs(points)
        return self.space.to_source_units(points + (error + 1e-14 * np.abs(self.space.centre * self.space.factor)))

    def _compute_values(self, index: int, source_values: Floats) -> Floats:
        variable, span = self.variables[index]
        return np.ascontiguousarray(variable.compute_values(source_values[:, span]))

    def _fit_leaves(self, source_values: Floats, labels: Indexes) -> list[Leaf]:
        indexes = list(range(len(self.variables)))
        values = np.array([self._compute_values(index, source_values) for index in indexes])
        if len(indexes) > _MAX_VARIABLES:
            offsets = (values - values.mean(axis=1, keepdims=True)).T
            weights = np.bincount(labels).astype(float)[labels] ** -0.5
            sums = sum_by_cluster(offsets, labels, weights, self.sample.k)
            explained_shares = (sums**2).sum(axis=0) / np.maximum((offsets**2).sum(axis=0), 1e-300)
            indexes = np.argsort(-explained_shares, kind="stable")[:_MAX_VARIABLES].tolist()

        def round_threshold(index: int, low: float, high: float) -> float:
            return self.variables[indexes[index]][0].round_threshold(low, high)

        return [
            (label, {indexes[index]: interval for index, interval in intervals.items()})
            for label, intervals in fit_tree(values[indexes], labels, round_threshold)
        ]

    def _build_sql(self, intervals: Intervals) -> str:
        by_operand: dict[tuple[int, str], dict[int, tuple[float, float]]] = {}
        for index in sorted(intervals):
            variable, span = self.variables[index]
            by_operand.setdefault((span.start, variable.operand), {})[index] = intervals[index]
        conditions = chain.from_iterable(map(self._build_operand_conditions, by_operand.values()))
        return " AND ".join(dict.fromkeys(conditions))

    def _build_operand_conditions(self, intervals: Intervals) -> list[str]:
        """Return the conditions for `intervals`, whose variables share a feature and an operand."""
        bounds = [(self.variables[index][0], *interval) for index, interval in intervals.items()]
        variable = bounds[0][0]
        conditions = variable.build_conditions(bounds)
        if self.space.fill is None or not variable.missing_tests:
            return conditions
        filled = self._convert_to_source_units(self.space.scale_values(self.space.fill[None]))
        if not all(low <= self._compute_values(index, filled)[0] < high for index, (low, high) in intervals.items()):
            return [*conditions, *variable.present_tests]
        condition = f"({' AND '.join(conditions)})" if len(conditions) > 1 else conditions[0]
        return [f"({' OR '.join([condition, *variable.missing_tests])})"]


def sort_rules(rules: Sequence[Rule]) -> list[Rule]:
    """Return `rules` by cluster id and descending recall."""
    return sorted(rules, key=lambda rule: (rule.cluster_id, -rule.recall))
