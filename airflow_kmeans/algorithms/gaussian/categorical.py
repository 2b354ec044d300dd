"""The categorical likelihood of categories, Bools and tags. Its logarithm is linear in their indicator dimensions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.features.encodings import Category, Tags
from airflow_kmeans.features.space import Space
from airflow_kmeans.record import Floats, Record

# Keeps the score finite for a value that does not occur in a component.
_MIN_PROBABILITY = 1e-6


class CategoricalVariable(Record):
    """
    The indicator dimensions from `start` to `stop`, each of which is 0 or `scale`.

    :param is_exclusive: Exactly one dimension is set. Tags are not exclusive, and are independent Poisson counts:
        as Bernoulli variables, tags that exclude each other would count as repeated evidence.
    """

    start: int
    stop: int
    scale: float
    is_exclusive: bool


def find_categorical_variables(space: Space) -> tuple[CategoricalVariable, ...]:
    """Return one variable for each category, Bool or array of tags in `space`."""
    return tuple(
        CategoricalVariable(
            start=span.start,
            stop=span.stop,
            scale=space.factor[span.start],
            is_exclusive=not isinstance(encoding, Tags),
        )
        for encoding, span in space.iterate_spans()
        if isinstance(encoding, Category)
    )


def get_numeric_mask(variables: Sequence[CategoricalVariable], width: int) -> NDArray[np.bool_]:
    """Return True for each of `width` dimensions that belongs to none of `variables`."""
    mask = np.ones(width, bool)
    for variable in variables:
        mask[variable.start : variable.stop] = False
    return mask


def compute_linear_scores(variables: Sequence[CategoricalVariable], means: Floats) -> tuple[Floats, Floats, Floats]:
    """
    Return the coefficients, the intercept and the minimum of -2 log(probability) for each component.

    :param means: Shape (K, dimensions). The mean of an indicator dimension is its probability times its scale.
    """
    coefficients = np.zeros(means.shape)
    intercepts = np.zeros(len(means))
    minimums = np.zeros(len(means))
    for variable in variables:
        span = slice(variable.start, variable.stop)
        probabilities = means[:, span] / variable.scale
        scores = -2 * np.log(probabilities.clip(_MIN_PROBABILITY, 1))
        coefficients[:, span] = scores / variable.scale
        if variable.is_exclusive:
            minimums += scores.min(axis=1)
        else:
            intercepts += 2 * probabilities.sum(axis=1)
            minimums += 2 * probabilities.sum(axis=1)
    return coefficients, intercepts, minimums


def count_probabilities(variables: Sequence[CategoricalVariable], mean: Floats) -> int:
    """Return the free probabilities of one component. A value whose `mean` over all rows is 0 does not count."""
    count = 0
    for variable in variables:
        shares = mean[variable.start : variable.stop] / variable.scale
        count += int(np.count_nonzero(shares > 1e-12)) - variable.is_exclusive
    return count
