"""Adds the rules and the feature importances to a new model."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.features.profile_columns import describe_missing_value
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.model.explanation.importances import compute_importances
from airflow_kmeans.model.explanation.labeled_sample import LabeledSample
from airflow_kmeans.model.explanation.rules import MAX_K, Rule, RuleFinder
from airflow_kmeans.model.explanation.variables import UnusableValues, Variable, build_variables
from airflow_kmeans.model.model import Model
from airflow_kmeans.model.summaries import BatchSummary


def explain_model(
    model: Model, sample: Sample, assign_sample: Callable[[], NDArray[np.intp]], kept_model: Model | None = None
) -> Model:
    """
    Return `model`, whose cluster ids are still its indexes, with its rules, importances and noise features.

    :param sample: The run's rows, in the model's space.
    :param assign_sample: Returns the cluster index of each point of `sample`. It is called once at most.
    :param kept_model: The version whose clusters `model` keeps. Its rules stay too, and are measured again.
    """
    if model.k == 1:
        return model
    space = model.space
    variables = _list_variables(model)
    if not variables and len(space.encodings) == 1:  # such as an embedding
        return model.replace(feature_importances={space.encodings[0].label: 1.0})
    labeled_sample = LabeledSample.draw(sample, assign_sample(), model.k)
    importances = compute_importances(space, model.clusters, labeled_sample)
    kept_rules: list[Rule] = []
    if kept_model:
        kept_rules = [
            rule.replace(cluster_id=kept_model.cluster_ids.index(rule.cluster_id)) for rule in kept_model.rules
        ]
    return model.replace(
        rules=RuleFinder(space, variables, labeled_sample).find_rules(kept_rules) if variables else [],
        feature_importances=importances.shares,
        noise_features=importances.noise_features,
    )


def _list_variables(model: Model) -> list[tuple[Variable, slice]]:
    """Return what a rule can test. A normalized point has lost the source's values, so it has no variables."""
    if model.k > MAX_K or model.space.unit_length:
        return []
    variables: dict[str, tuple[Variable, slice]] = {}
    for encoding, span in model.space.iterate_spans():
        unusable = _get_unusable_values(model.batch, encoding.label)
        for variable in build_variables(encoding, model.column_types, model.time_zone, unusable):
            variables.setdefault(variable.key, (variable, span))  # two features can read the same column
    return list(variables.values())


def _get_unusable_values(batch: BatchSummary | None, label: str) -> UnusableValues:
    batch = batch or BatchSummary(row_count=0)
    return UnusableValues(
        has_missing=describe_missing_value(label) in (batch.missing_shares or {}),
        has_infinite=label in batch.infinite_features,
    )
