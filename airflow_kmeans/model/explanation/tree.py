"""Fits a small decision tree with round thresholds to cluster labels."""

import math
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from airflow_kmeans.features.raw_rows import Indexes
from airflow_kmeans.record import Floats

#: The interval [low, high) of each variable that the path to a leaf tests, by the variable's index.
Intervals = Mapping[int, tuple[float, float]]
#: The label of a leaf, and its intervals.
Leaf = tuple[int, Intervals]
#: Returns a round threshold of the variable with this index, above the first value and at most the second.
ThresholdRounder = Callable[[int, float, float], float]

# Until the tree reproduces this share of the labels, it accepts splits that gain less.
_TARGET_ACCURACY = 0.96
# The minimum decrease in Gini impurity before and after that, relative to the row count of an average cluster.
_MIN_GAIN, _MIN_GAIN_AFTER_TARGET = 0.02, 0.1
# A split that gains fewer rows than this fits noise.
_MIN_GAIN_ROWS = 2.5
# A leaf has at least this fraction of an average cluster's rows, so that its precision can be measured.
_MIN_LEAF_SIZE = 0.05
_MAX_LEAVES_PER_CLUSTER, _MAX_EXTRA_LEAVES = 4, 16
# The share of all rows that rounding one threshold may misclassify.
_ROUNDING_TOLERANCE = 0.001


@dataclass
class _Node:
    """
    A subtree. Rows with a value below `threshold` go to the first of its `children`.

    :param gain: The decrease in Gini impurity from the split by `variable` and `threshold`, in rows.
    """

    label: int
    error_count: int
    variable: int = 0
    threshold: float = 0
    gain: float = 0
    children: tuple["_Node", ...] = ()

    def predict_labels(self, values: Floats) -> Indexes | int:
        if not self.children:
            return self.label
        below, above = (child.predict_labels(values) for child in self.children)
        return np.where(values[self.variable] < self.threshold, below, above)

    def iterate_leaves(self, intervals: Intervals) -> Iterator[Leaf]:
        if not self.children:
            yield self.label, intervals
            return
        low, high = intervals.get(self.variable, (-math.inf, math.inf))
        yield from self.children[0].iterate_leaves({**intervals, self.variable: (low, min(high, self.threshold))})
        yield from self.children[1].iterate_leaves({**intervals, self.variable: (max(low, self.threshold), high)})


def fit_tree(values: Floats, labels: Indexes, round_threshold: ThresholdRounder) -> list[Leaf]:
    """
    Return the leaves of a tree that predicts `labels`. They are disjoint, and cover all values.

    :param values: Shape (variables, rows). All rows have the same weight.
    :param labels: The cluster index of each row, below 256.
    """
    root = _grow_tree(values, labels)
    tolerance = _ROUNDING_TOLERANCE * len(labels)
    return list(_round_thresholds(root, values, labels, round_threshold, tolerance).iterate_leaves({}))


def _grow_tree(values: Floats, labels: Indexes) -> _Node:
    """Split the leaf with the highest gain until that is too low, or there are too many leaves."""
    k = np.count_nonzero(np.bincount(labels))
    min_size = math.ceil(_MIN_LEAF_SIZE * len(labels) / k)
    root = _build_leaf(values, labels, min_size)
    leaves = [(root, values, labels)]
    while len(leaves) < min(_MAX_LEAVES_PER_CLUSTER * k, k + _MAX_EXTRA_LEAVES):
        accuracy = 1 - sum(leaf.error_count for leaf, _, _ in leaves) / len(labels)
        min_gain = (_MIN_GAIN if accuracy < _TARGET_ACCURACY else _MIN_GAIN_AFTER_TARGET) * len(labels) / k
        leaves.sort(key=lambda entry: entry[0].gain)
        node, node_values, node_labels = leaves.pop()
        if node.gain < max(min_gain, _MIN_GAIN_ROWS):
            break
        parts = _partition_rows(node, node_values, node_labels)
        node.children = tuple(_build_leaf(*part, min_size) for part in parts)
        leaves += [(child, *part) for child, part in zip(node.children, parts, strict=True)]
    return root


def _partition_rows(node: _Node, values: Floats, labels: Indexes) -> list[tuple[Floats, Indexes]]:
    is_below = values[node.variable] < node.threshold
    return [(values.compress(mask, axis=1), labels[mask]) for mask in (is_below, ~is_below)]


def _build_leaf(values: Floats, labels: Indexes, min_size: int) -> _Node:
    """Return the leaf for these rows, with its best split into two of at least `min_size` rows."""
    counts = np.bincount(labels)
    row_count = len(labels)
    label = int(counts.argmax())
    leaf = _Node(label, row_count - int(counts[label]))
    if 2 * leaf.error_count < _MIN_GAIN_ROWS:  # that bounds the impurity
        return leaf
    variables = np.arange(len(values))[:, None]
    order = values.argsort(axis=1)
    sorted_values = values[variables, order]
    sorted_labels = labels.astype(np.uint8)[order]
    # The impurity of a side follows from the sum of its squared label counts. The row with rank r among those of its
    # label adds 2r + 1 to that sum on the lower side.
    ranks = np.arange(row_count) - (counts.cumsum() - counts).repeat(counts)
    increments = np.empty(values.shape)
    increments[variables, sorted_labels.argsort(axis=1, kind="stable")] = 2 * ranks + 1
    total_squares = float(counts @ counts)
    lower_squares = increments.cumsum(axis=1)[:, :-1]
    upper_squares = total_squares - 2 * counts[sorted_labels].cumsum(axis=1)[:, :-1] + lower_squares
    lower_sizes = np.arange(1.0, row_count)
    purities = lower_squares / lower_sizes + upper_squares / lower_sizes[::-1]
    purities[sorted_values[:, 1:] == sorted_values[:, :-1]] = 0
    purities[:, : min_size - 1] = purities[:, max(row_count - min_size, 0) :] = 0
    leaf.variable, index = divmod(int(purities.argmax()), row_count - 1)
    leaf.threshold = sorted_values[leaf.variable, index + 1]
    leaf.gain = purities[leaf.variable, index] - total_squares / row_count
    return leaf


def _round_thresholds(
    node: _Node, values: Floats, labels: Indexes, round_threshold: ThresholdRounder, tolerance: float
) -> _Node:
    """
    Return `node` with round thresholds, and without the splits that change no label.

    Each threshold first moves to where its subtrees are most accurate, which the greedy split could not know.

    :param tolerance: The number of rows that rounding one threshold may misclassify.
    """
    if not node.children or not len(labels):
        return _Node(node.label, node.error_count)
    is_correct_below, is_correct_above = (child.predict_labels(values) == labels for child in node.children)
    order = values[node.variable].argsort()
    sorted_values = values[node.variable, order]
    indexes = np.flatnonzero(sorted_values[1:] != sorted_values[:-1])
    if not len(indexes):
        child = node.children[int(sorted_values[0] >= node.threshold)]
        return _round_thresholds(child, values, labels, round_threshold, tolerance)
    scores = np.subtract(is_correct_below, is_correct_above, dtype=int)[order].cumsum()[indexes]
    best = int(scores.argmax())
    worse = [-1, *np.flatnonzero(scores < scores[best] - tolerance).tolist(), len(scores)]
    end = bisect(worse, best)
    low, high = sorted_values[indexes[worse[end - 1] + 1]], sorted_values[indexes[worse[end] - 1] + 1]
    node.threshold = round_threshold(node.variable, float(low), float(high))
    parts = _partition_rows(node, values, labels)
    below, above = node.children = tuple(
        _round_thresholds(child, *part, round_threshold, tolerance)
        for child, part in zip(node.children, parts, strict=True)
    )
    return below if not (below.children or above.children) and below.label == above.label else node
