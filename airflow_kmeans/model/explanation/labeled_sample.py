"""The bounded part of a run's sample on which a model is explained."""

from dataclasses import dataclass

import numpy as np

from airflow_kmeans.features.raw_rows import Indexes
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.record import Floats

_MAX_POINTS, _MAX_VALUES = 50_000, 2**20
# A smaller cluster is oversampled to this fraction of an average cluster, so that it gets a rule too.
_MIN_RELATIVE_SIZE = 0.2
_MAX_TRAINING_SHARE = 2 / 3
# More rows do not move a rounded threshold.
_MIN_TRAINING_ROWS, _TRAINING_ROWS_PER_CLUSTER = 3000, 200


@dataclass(frozen=True)
class LabeledSample:
    """
    Distinct points with their cluster, sorted by it.

    :param labels: The index of each point's cluster.
    :param weights: The total weight of the rows that each point represents.
    :param copies: The number of rows that equal each point.
    :param k: The number of clusters, some of which may have no point.
    """

    points: Floats
    labels: Indexes
    weights: Floats
    copies: Floats
    k: int

    @classmethod
    def draw(cls, sample: Sample, labels: Indexes, k: int) -> "LabeledSample":
        """Return a bounded number of the points of `sample`, which have `labels`, with unbiased weights."""
        size = min(_MAX_POINTS, _MAX_VALUES // sample.points.shape[1])
        indexes, weights = np.arange(len(sample)), sample.weights
        if len(sample) > size:
            balanced = _scale_clusters(weights, labels, balance_shares(np.bincount(labels, weights, k) / weights.sum()))
            probabilities = np.minimum(1, balanced * (size / balanced.sum()))
            indexes = np.flatnonzero(_round_cumulatively(probabilities))
            weights = weights / probabilities
        indexes = indexes[labels[indexes].astype(np.uint16).argsort(kind="stable")]
        return cls(sample.points[indexes], labels[indexes], weights[indexes], sample.copies[indexes], k)

    def split_rows(self) -> tuple[Indexes, Floats]:
        """
        Split the rows into a training set and a held-out set. The copies of one point are divided between both.

        :return: The point of each training row, resampled to equal weights, and the held-out weight of each point.
        """
        max_row_count = max(_MIN_TRAINING_ROWS, _TRAINING_ROWS_PER_CLUSTER * self.k)
        # A large cluster needs only a small share of its points for training, which leaves more for the measures.
        point_counts = np.bincount(self.labels, minlength=self.k)
        shares = np.minimum(_MAX_TRAINING_SHARE, max_row_count / point_counts.clip(1, None) / 2)
        training_copies = _round_cumulatively(self.copies * shares[self.labels])
        training_weights = self.weights * (training_copies / self.copies)
        cluster_shares = np.bincount(self.labels, self.weights, self.k) / self.weights.sum()
        balanced = _scale_clusters(training_weights, self.labels, balance_shares(cluster_shares))
        row_count = min(max_row_count, training_copies.sum())
        repeats = _round_cumulatively(balanced * (row_count / balanced.sum()))
        held_out_weights = _scale_clusters(self.weights - training_weights, self.labels, cluster_shares)
        return np.arange(len(repeats)).repeat(repeats.astype(np.intp)), held_out_weights


def balance_shares(shares: Floats) -> Floats:
    """Return the clusters' `shares` of the weight, with those of small clusters raised."""
    return np.maximum(shares, _MIN_RELATIVE_SIZE / len(shares))


def _scale_clusters(weights: Floats, labels: Indexes, shares: Floats) -> Floats:
    """Return `weights`, scaled so that the total of each cluster that has any weight is its entry in `shares`."""
    totals = np.bincount(labels, weights, len(shares))
    scaled: Floats = weights * (shares / np.where(totals > 0, totals, 1))[labels]
    return scaled


def _round_cumulatively(amounts: Floats) -> Floats:
    """Return integers whose running total is the rounded running total of `amounts`, as in systematic sampling."""
    totals: Floats = np.floor(amounts.cumsum() + 0.5)
    totals[1:] -= totals[:-1].copy()
    return totals
