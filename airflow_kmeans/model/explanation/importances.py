"""Measures how much the clusters differ in each feature."""

from typing import NamedTuple

import numpy as np

from airflow_kmeans.algorithms.clusters import Clusters
from airflow_kmeans.algorithms.prototypes.prototypes import Prototypes
from airflow_kmeans.algorithms.sums import sum_by_cluster
from airflow_kmeans.features.encodings import Code
from airflow_kmeans.features.space import Space
from airflow_kmeans.model.explanation.labeled_sample import LabeledSample, balance_shares
from airflow_kmeans.record import Floats

# A feature is noise if the clusters explain less than this share of its variance, beyond what chance gives.
_MAX_NOISE_SHARE = 0.02
# With fewer rows in an average cluster, a weak feature cannot be distinguished from noise.
_MIN_ROWS_PER_CLUSTER = 30
# Bounds the memory for the covariance matrices. The clusters of a wider mixture are compared by their means only.
_MAX_COVARIANCE_VALUES = 2**22


class Importances(NamedTuple):
    """Each feature's share of the variance between the clusters, and the features that are noise, by label."""

    shares: dict[str, float]
    noise_features: list[str]


def compute_importances(space: Space, clusters: Clusters, sample: LabeledSample) -> Importances:
    """
    Return the importances of the features of `space` for `clusters`.

    The variance is in scaled units, in which a distance weighs the features. A mixture is independent of scale, so
    there it is relative to the feature's own variance, and includes the differences between the covariances.
    """
    weights = sample.weights / sample.weights.sum()
    shares = np.bincount(sample.labels, weights, sample.k).astype(float)
    member_weights = weights / shares[sample.labels]
    offsets = sample.points.astype(float) - sample.points[0]  # which makes a constant dimension exactly 0
    offsets -= weights @ offsets
    variances = weights @ offsets**2
    squares = sum_by_cluster(offsets, sample.labels, member_weights, sample.k) ** 2
    covariances = clusters.get_covariances() if sample.k * len(variances) ** 2 <= _MAX_COVARIANCE_VALUES else None
    if covariances is not None:
        is_measured = space.map_dimensions(lambda encoding: encoding.measured)
        differences = (covariances - np.tensordot(shares, covariances, 1)) * np.outer(is_measured, is_measured)
        squares += differences**2 @ _invert(variances) / 2

    row_count = sample.copies.sum()
    max_noise_share = _MAX_NOISE_SHARE + 2 * (sample.k - 1) / row_count
    balanced_shares = balance_shares(shares)
    scores, noise_features = {}, []
    for encoding, span in space.iterate_spans():
        feature_squares, feature_variances, factor = squares[:, span], variances[span], 1.0
        if isinstance(encoding, Code) and isinstance(clusters, Prototypes):
            feature_squares, feature_variances = _compare_codes(sample, span.start, member_weights, shares)
            factor = clusters.mismatch[span.start] / 2  # two indicator vectors have a squared distance of 2
        elif clusters.has_density:
            factor = 1 / (feature_variances.sum() or 1)
        scores[encoding.label] = float(factor * (shares @ feature_squares).sum())
        # The maximum counts, since one rare category or one small cluster can depend on the feature.
        if feature_variances.any() and (balanced_shares @ feature_squares <= max_noise_share * feature_variances).all():
            noise_features.append(encoding.label)
    total = sum(scores.values()) or 1
    is_decidable = row_count >= _MIN_ROWS_PER_CLUSTER * sample.k and len(noise_features) < len(scores)
    return Importances(
        {label: score / total for label, score in scores.items()}, noise_features if is_decidable else []
    )


def _invert(values: Floats) -> Floats:
    inverses: Floats = np.divide(1, values, out=np.zeros(len(values)), where=values > 0)
    return inverses


def _compare_codes(
    sample: LabeledSample, dimension: int, member_weights: Floats, shares: Floats
) -> tuple[Floats, Floats]:
    """Return the squared offset of each cluster's mean, and the variance, of the indicator of each code."""
    codes = sample.points[:, dimension].round().astype(np.intp)
    codes -= codes.min()
    count = codes.max() + 1
    means = np.bincount(sample.labels * count + codes, member_weights, sample.k * count).reshape(sample.k, count)
    overall = shares @ means
    if count == 1:
        return np.zeros((sample.k, 1)), np.zeros(1)
    return (means - overall) ** 2 * (shares > 0)[:, None], overall * (1 - overall)
