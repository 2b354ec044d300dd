"""Builds each cluster's title, color, traits and description."""

from collections import defaultdict
from functools import cached_property

import numpy as np

from airflow_kmeans.features.encodings import Code
from airflow_kmeans.model.model import Model
from airflow_kmeans.model.remoteness import find_tiny_clusters
from airflow_kmeans.report.colors import get_cluster_color
from airflow_kmeans.report.coordinates import (
    describe_locations,
    find_mapped_geo_point,
    get_map_columns,
    list_geo_points,
)
from airflow_kmeans.report.data import ReportData
from airflow_kmeans.report.traits import Contrast, Trait, Traits
from airflow_kmeans.report.wording import Phrase, join_phrases

#: Up to this K the page has legends, values in the heat map and all flows. Above it, it has a table of the clusters.
MAX_DETAILED_CLUSTERS = 12
#: The number of clusters, largest first, that get a card.
MAX_CARDS = 40
#: The number of clusters, largest first, that get a row in the cluster table.
MAX_TABLE_ROWS = 5000
_MAX_FEATURES = 12
_MAX_EXTRAS = 8
_MAX_PHRASES = 4
_TOPIC_WORD_COUNT = 5
# In standard deviations of all rows. A profile column whose scores are all lower is omitted from the heat map.
_MIN_EXTRA_SCORE = 0.2


class Card:
    """The displayed values of the cluster at `index` in the model's arrays."""

    def __init__(self, cards: "Cards", index: int) -> None:
        model, report_data = cards.model, cards.report_data
        self._cards = cards
        self.index = index
        self.id = model.cluster_ids[index]
        self.color = get_cluster_color(self.id)
        self.title = cards.format_title(self.id)
        self.suggested_name = cards.suggested_names.get(self.id)
        self.topic = model.topics.get(self.id)
        self.size = (report_data or model).sizes[index]
        self.share = self.size / cards.row_count
        self.typical = report_data.typical.rows[index] if report_data and report_data.typical else []
        self.typical_texts = self.topic.texts if self.topic and model.spec.profile.show_rows else []

    @cached_property
    def features(self) -> list[Trait]:
        """The traits of the features."""
        model = self._cards.model
        modes = {
            encoding.label: encoding.decode_value(model.scaled_centroids[self.index, span.start])
            for encoding, span in model.space.iterate_spans()
            if isinstance(encoding, Code)
        }
        return self._cards.features.build_cluster_traits(
            self.index, _MAX_FEATURES, include_embeddings=not self.topic, modes=modes
        )

    @cached_property
    def extras(self) -> list[Trait]:
        """The traits of the profile's columns."""
        return self._cards.extras.build_cluster_traits(self.index, _MAX_EXTRAS) if self._cards.extras else []

    @property
    def description(self) -> str:
        """The description, which is unique among the clusters."""
        return self._cards.descriptions[self.index]

    @property
    def search_terms(self) -> list[str]:
        """The topic words and the category values, which the search must find although the table may omit them."""
        traits = [*self.features, *self.extras]
        values = [f"{trait.label} = {value}" for trait in traits for value, *_ in trait.shares]
        return [*(self.topic.words if self.topic else []), *values]

    @cached_property
    def phrases(self) -> list[Phrase]:
        """The most notable differences from all rows, after the topic's words. Another cluster may have the same."""
        traits = [*self.features, *self.extras]
        scored = [
            (abs(trait.score), trait.phrase)
            for trait in traits
            if trait.phrase and trait.label not in self._cards.located_labels
        ]
        if location := self._cards.locations.get(self.index):
            scored.append(location)
        topic = [Phrase(", ".join(self.topic.words[:_TOPIC_WORD_COUNT]))] if self.topic and self.topic.words else []
        return [*topic, *(phrase for _, phrase in sorted(scored, key=lambda pair: -pair[0]))][:_MAX_PHRASES]


class Cards:
    """
    The cards of the clusters of `model`.

    :param report_data: The measured statistics. If None, the traits are derived from the centroids.
    :param names: User-assigned cluster names by id, including those of clusters that no longer exist.
    """

    def __init__(self, model: Model, report_data: ReportData | None, names: dict[int, str] = {}) -> None:
        self.model = model
        self.report_data = report_data
        self.names = names | model.names
        self.row_count = sum((report_data or model).sizes)
        self.features = Traits(report_data.features) if report_data else Traits.from_centroids(model)
        self.extras = Traits(report_data.extras) if report_data and report_data.extras else None
        self.suggested_names = model.suggested_names
        #: The traits that a compass direction replaces, by label, and each cluster's direction with its score.
        self.located_labels, self.locations = self._describe_locations()
        self.by_index = [Card(self, index) for index in range(model.k)]
        self.by_size = sorted(self.by_index, key=lambda card: -card.size)

    def format_title(self, id_: int) -> str:
        """Return the heading for the cluster `id_`, with its name if it has one."""
        return f"{id_} · {self.names[id_]}" if id_ in self.names else f"Cluster {id_}"

    def format_mention(self, id_: int) -> str:
        """Return the reference to the cluster `id_` for use within a sentence."""
        return f"“{self.names[id_]}”" if id_ in self.names else f"cluster {id_}"

    def get_tiny_cluster_names(self) -> dict[int, str]:
        """Return the names of the tiny clusters by id. Stored warnings refer to these clusters by id only."""
        is_tiny = find_tiny_clusters(self.model.weights / self.model.weights.sum())
        return {card.id: self.names[card.id] for card in self.by_index if is_tiny[card.index] and card.id in self.names}

    def select_contrasts(self, max_features: int, max_extras: int) -> list[Contrast]:
        """Return up to `max_features` and `max_extras` dimensions that differ most. Topics replace an embedding."""
        features = self.features.select_contrasts(max_features, include_embeddings=not self.model.topics)
        extras = self.extras.select_contrasts(max_extras) if self.extras else []
        return [*features, *(contrast for contrast in extras if np.abs(contrast.scores).max() >= _MIN_EXTRA_SCORE)]

    @cached_property
    def descriptions(self) -> dict[int, str]:
        """The description of each cluster that the page lists, by index. No two are the same."""
        if self.model.k == 1:
            return {0: join_phrases(self.by_index[0].phrases) or "all rows"}
        phrases = {card.index: card.phrases for card in self.by_size[:MAX_TABLE_ROWS] if card.size}
        # Twice, since two clusters can differ from a third in the same way.
        distinct = self._disambiguate_phrases(self._disambiguate_phrases(phrases))
        empty = {card.index: "no rows" for card in self.by_size if not card.size}
        return empty | {index: join_phrases(value) or "typical in every column" for index, value in distinct.items()}

    def _describe_locations(self) -> tuple[tuple[str, ...], dict[int, tuple[float, Phrase]]]:
        """Return `located_labels` and `locations`. With several positions, a direction names the one on the map."""
        if not self.report_data or self.report_data.dots.places is None:
            return (), {}
        geo_point = find_mapped_geo_point(self.model)
        labels = (geo_point.label,) if geo_point else get_map_columns(self.model)
        has_other_position = any(encoding is not geo_point for encoding in list_geo_points(self.model))
        subject = f"{', '.join(labels)} " if has_other_position else ""
        locations = describe_locations(self.report_data.dots.places, np.array(self.report_data.dots.clusters))
        return labels, {index: (score, Phrase(subject + text)) for index, (score, text) in locations.items()}

    def _disambiguate_phrases(self, phrases: dict[int, list[Phrase]]) -> dict[int, list[Phrase]]:
        """Return `phrases`. Clusters with the same ones, in any order, get their difference from the nearest one."""
        groups = defaultdict(list)
        extended = {}
        for index, cluster_phrases in phrases.items():
            terms = frozenset((term, column) for quality, column in cluster_phrases for term in quality.split(", "))
            groups[terms].append(index)
        for group in groups.values():
            if len(group) == 1:
                continue
            centers = self.features.positions[group]
            norms = (centers**2).sum(axis=1)
            for position, index in enumerate(group):
                distances = norms - 2 * centers @ centers[position]
                distances[position] = np.inf
                extended[index] = [*phrases[index], Phrase(self._describe_difference(index, group[distances.argmin()]))]
        return phrases | extended

    def _describe_difference(self, index: int, other: int) -> str:
        """Return the largest difference between two clusters, such as "like cluster 7, but fare is 12.3, not 8.1"."""
        dimension = int(np.abs(self.features.positions[index] - self.features.positions[other]).argmax())
        contrast = Contrast(self.features, dimension, self.features.scores[:, dimension])
        mention = self.format_mention(self.model.cluster_ids[other])
        gap = abs(contrast.get_value(index) - contrast.get_value(other))
        value, other_value = contrast.format_value(index, gap), contrast.format_value(other, gap)
        label = f"median {contrast.label}" if contrast.is_median else contrast.label
        return f"like {mention}, but {label} is {value}, not {other_value}"
