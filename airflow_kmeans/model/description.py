"""Formats a model's clusters as text, and as the HTML table that a notebook shows."""

from collections.abc import Iterable
from itertools import islice

import numpy as np
from jinja2 import Template

from airflow_kmeans.features.space import Space
from airflow_kmeans.record import Floats

_MAX_SHOWN_CLUSTERS = 20
_MAX_SHOWN_FEATURES = 12
_TABLE_TEMPLATE = """
<b>{{ name }}, version {{ version }}{% if published %}, published{% endif %}</b>
<table>
  <tr><th>Cluster</th><th>Rows</th>{% for feature in features %}<th>{{ feature }}</th>{% endfor %}</tr>
  {% for title, size, values in shown %}
  <tr><td>{{ title }}</td><td>{{ "{:,}".format(size) }}</td>
    {% for feature in features %}<td>{{ values[feature] }}</td>{% endfor %}</tr>
  {% endfor %}
</table>
{% if shown | length < k %}<p>The {{ shown | length }} largest of {{ k }} clusters.</p>{% endif %}
{% for note in notes %}<p>{{ note }}</p>{% endfor %}
"""


def compute_display_values(space: Space, centroids: Floats, log_feature_means: Floats | None) -> Floats:
    """Return `centroids`, which are in the source's units, with `log_feature_means` in the logarithmic dimensions."""
    values = centroids.copy()
    if log_feature_means is not None:
        mask = space.is_logarithmic
        values[:, mask] = np.where(np.isfinite(log_feature_means), log_feature_means, values[:, mask])
    return values


def describe_centroids(space: Space, centroids: Floats, log_feature_means: Floats | None) -> list[dict[str, str]]:
    """
    Return each of `centroids`, which are in the source's units, as text by feature label.

    :param log_feature_means: Shown for the logarithmic dimensions. If it is None, their labels get a suffix instead.
    """
    headings = {}
    if log_feature_means is None:
        labels = (encoding.label for encoding in space.encodings if encoding.feature.log)
        headings = {label: f"{label} (log-scale centre)" for label in labels}
    descriptions = map(space.describe, compute_display_values(space, centroids, log_feature_means))
    return [{headings.get(label, label): text for label, text in cluster.items()} for cluster in descriptions]


def render_clusters_html(
    name: str, version: int, published: bool, notes: list[str], clusters: Iterable[tuple[str, int, dict[str, str]]]
) -> str:
    """Return escaped HTML without a script. Each of `clusters` is a title, a size and a text for each feature."""
    shown = list(clusters)
    k = len(shown)
    features = list(islice(shown[0][2], _MAX_SHOWN_FEATURES))
    if k > _MAX_SHOWN_CLUSTERS:
        shown = sorted(shown, key=lambda cluster: -cluster[1])[:_MAX_SHOWN_CLUSTERS]
    template: Template = Template(_TABLE_TEMPLATE, autoescape=True)
    return template.render(
        name=name, version=version, published=published, notes=notes, shown=shown, features=features, k=k
    )
