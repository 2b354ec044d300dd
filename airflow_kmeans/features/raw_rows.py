"""Rows before the preparation, as the profile scan returns them. Logarithms and categories are chosen on these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.record import Floats

Indexes = NDArray[np.intp]


@dataclass(frozen=True)
class TextColumn:
    """
    A feature with any number of strings in each row: a category, tags, or the keys of a Map.

    :param lengths: The number of entries of each row. A category has none where it is NULL.
    :param texts: The entries of all rows, as `bytes` objects.
    :param amounts: The value of each entry: that of the Map, or else 1.
    """

    lengths: Indexes
    texts: NDArray[np.object_]
    amounts: Floats

    @property
    def row_indexes(self) -> Indexes:
        """The row of each entry."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def take(self, indexes: Indexes) -> "TextColumn":
        """Return the rows at `indexes`."""
        starts, lengths = np.cumsum(self.lengths) - self.lengths, self.lengths[indexes]
        entries = np.repeat(starts[indexes] - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
        return TextColumn(lengths, self.texts[entries], self.amounts[entries])

    def find_value_indexes(self, values: Sequence[str], default: int) -> Indexes:
        """Return each entry's index in `values`, or `default` if it is not among them."""
        indexes = {value.encode(): index for index, value in enumerate(values)}
        return np.fromiter((indexes.get(text, default) for text in self.texts), np.intp, len(self.texts))


@dataclass(frozen=True)
class RawRows:
    """
    Rows of the source, each with the number of its copies.

    :param keys: A seeded 64-bit hash of each row's features and weight. It decides whether the row is sampled.
    :param values: The dimensions of the features without a vocabulary, of shape (rows, dimensions).
    :param texts: The other features, by label.
    :param weights: The weight of one copy of each row.
    """

    keys: NDArray[np.uint64]
    values: Floats
    texts: Mapping[str, TextColumn]
    weights: Floats
    counts: Floats

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, indexes: Indexes) -> "RawRows":
        """Return the rows at `indexes`."""
        texts = {label: column.take(indexes) for label, column in self.texts.items()}
        values = self.values.take(indexes, axis=0)
        return RawRows(self.keys[indexes], values, texts, self.weights[indexes], self.counts[indexes])

    def concatenate(self, other: "RawRows") -> "RawRows":
        """Return these rows followed by those of `other`."""
        texts = {
            label: TextColumn(
                np.concatenate([column.lengths, other.texts[label].lengths]),
                np.concatenate([column.texts, other.texts[label].texts]),
                np.concatenate([column.amounts, other.texts[label].amounts]),
            )
            for label, column in self.texts.items()
        }
        return RawRows(
            np.concatenate([self.keys, other.keys]),
            np.concatenate([self.values, other.values]),
            texts,
            np.concatenate([self.weights, other.weights]),
            np.concatenate([self.counts, other.counts]),
        )

    def count_copies(self) -> tuple[Indexes, Floats]:
        """Return the index of one copy of each distinct row, and its number of copies, in the order of the keys."""
        order = np.argsort(self.keys)
        keys = self.keys[order]
        starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]][: len(keys)])
        return order[starts], np.add.reduceat(self.counts[order], starts)

    def deduplicate(self) -> "RawRows":
        """Return each distinct row once, in the order of the keys, which is independent of the order of the scan."""
        indexes, counts = self.count_copies()
        return replace(self.take(indexes), counts=counts)
