"""Suggests a short name for each cluster, from the features in which its centroid differs most from all rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from airflow_kmeans.features.encodings import (
    OTHER,
    Array,
    Category,
    Code,
    Coordinates,
    Cycle,
    Encoding,
    Map,
    Number,
    Tags,
    Time,
    Tuple,
    format_number,
)
from airflow_kmeans.features.space import Space
from airflow_kmeans.record import Floats

# In standard deviations from the mean of all rows: the least for a trait, and for one that is called "very".
_MIN_DEVIATIONS = 0.4
_VERY_DEVIATIONS = 1.5
_MIN_TRAITS, _MAX_TRAITS = 2, 3
_MAX_TEXT_LENGTH = 24
# A few traits cannot distinguish more clusters.
_MAX_K = 200


class _Trait(NamedTuple):
    """
    What one feature says about one cluster.

    :param deviations: The distance from the mean of all rows, in standard deviations.
    :param phrase: Such as "high spend". It is empty if no phrase is true.
    :param exact_phrase: Such as "spend near 1,900".
    """

    deviations: float
    phrase: str
    exact_phrase: str


def suggest_names(
    space: Space, centroids: Floats, means: Floats, weights: Floats, variances: Floats | None
) -> list[str]:
    """
    Return a distinct name for each cluster, or an empty string where the features give none.

    :param centroids: In scaled units, of shape (clusters, dimensions).
    :param means: The same in the source's units, with the real mean for a logarithmic dimension.
    :param weights: The weight of each cluster.
    :param variances: Of all rows before scaling, for each dimension. By default those of the centroids.
    """
    if not 1 < len(centroids) <= _MAX_K:
        return [""] * len(centroids)
    shares = weights / weights.sum()
    offsets = centroids - shares @ centroids
    variances = shares @ offsets**2 if variances is None or space.unit_length else variances * space.factor**2
    deviations = np.divide(offsets, np.sqrt(variances), out=np.zeros_like(offsets), where=variances > 0)
    features = [
        list(_iterate_traits(encoding, deviations[:, span], means[:, span], shares))
        for encoding, span in space.iterate_spans()
        if not isinstance(encoding, Array)
    ]
    ranked = [sorted(traits, key=lambda trait: -trait.deviations) for traits in zip(*features, strict=True)]
    if not ranked:
        return [""] * len(centroids)
    is_whole = len(features) == len(space.encodings)
    names = [
        _format_name(traits, _MIN_TRAITS, is_exact=False)
        if not is_whole or traits[0].deviations >= _MIN_DEVIATIONS
        else "near average"
        for traits in ranked
    ]
    for trait_count, is_exact in ((_MAX_TRAITS, False), (1, True), (_MAX_TRAITS, True)):
        counts = Counter(names)
        names = [
            name if name and counts[name] == 1 else _format_name(traits, trait_count, is_exact=is_exact)
            for name, traits in zip(names, ranked, strict=True)
        ]
    counts = Counter(names)
    return [name if counts[name] == 1 else "" for name in names]


def _format_name(traits: Sequence[_Trait], trait_count: int, *, is_exact: bool) -> str:
    if is_exact:
        phrases = [trait.exact_phrase for trait in traits]
    else:
        phrases = [trait.phrase for trait in traits if trait.deviations >= _MIN_DEVIATIONS]
    return ", ".join([phrase for phrase in phrases if phrase][:trait_count])


def _iterate_traits(encoding: Encoding, deviations: Floats, means: Floats, shares: Floats) -> Iterator[_Trait]:
    """Yield the trait of each cluster in one feature. `deviations` and `means` have shape (clusters, dimensions)."""
    label = _shorten_text(encoding.label)
    overall_means = shares @ means
    for cluster_deviations, cluster_means in zip(deviations, means, strict=True):
        if isinstance(encoding, Code):
            share = min(max(float(shares @ (means[:, 0] == cluster_means[0])), 1e-9), 1)
            phrase = f"{label} {_shorten_text(encoding.describe(cluster_means))}" if share < 0.999 else ""
            yield _Trait(((1 - share) / share) ** 0.5, phrase, phrase)
        elif isinstance(encoding, Category):
            is_common = cluster_means > 0.5
            index = int(np.where(is_common, cluster_deviations, -np.inf).argmax())
            value = _shorten_text((*encoding.values, OTHER)[index])
            verb = " has" if isinstance(encoding, Tags) else ""
            phrase = f"{label}{verb} {value}" if is_common.any() else ""
            yield _Trait(cluster_deviations[index], phrase, phrase)
        elif isinstance(encoding, Number | Time | Tuple | Map) and encoding.width:
            index = int(np.abs(cluster_deviations).argmax())
            name, is_high = _shorten_text(encoding.dimensions[index]), bool(cluster_deviations[index] > 0)
            adjective = (("early", "late") if isinstance(encoding, Time) else ("low", "high"))[is_high]
            if abs(cluster_deviations[index]) >= _VERY_DEVIATIONS:
                adjective = f"very {adjective}"
            # A cluster can lie above the mean of the logarithms, and below the real mean.
            phrase = f"{adjective} {name}" if is_high == (cluster_means[index] > overall_means[index]) else ""
            value = (
                encoding.describe(cluster_means)
                if isinstance(encoding, Time)
                else format_number(float(f"{cluster_means[index]:.3g}"))
            )
            yield _Trait(abs(cluster_deviations[index]), phrase, f"{name} near {value}")
        else:
            subject = "" if isinstance(encoding, Coordinates) else f"{label} "
            is_spread = isinstance(encoding, Cycle) and np.hypot(*cluster_means) < 0.5
            phrase = "" if is_spread else f"{subject}near {encoding.describe(cluster_means)}"
            yield _Trait(float(np.abs(cluster_deviations).max(initial=0)), phrase, phrase)


def _shorten_text(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_LENGTH else text[: _MAX_TEXT_LENGTH - 1] + "…"
