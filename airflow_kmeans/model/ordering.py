"""Numbers a model's clusters, and keeps them sorted by id."""

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.features.space import Space
from airflow_kmeans.model.explanation.rules import sort_rules
from airflow_kmeans.model.model import Model
from airflow_kmeans.record import Floats
from airflow_kmeans.spec import KMeansSpec


def compute_initial_ids(centroids: Floats, spec: KMeansSpec, space: Space, *, keeps_order: bool) -> NDArray[np.intp]:
    """
    Return the id of each of the scaled `centroids`: its rank by the spec's tiers, or else by its coordinates.

    :param keeps_order: The user gave the initial centroids, whose order then stays unless there are tiers.
    """
    if keeps_order and not spec.tiers:
        return np.arange(len(centroids))
    keys = centroids
    if spec.tiers:
        dimension = space.find_tier_dimension(spec.tiers)
        tier_scores = np.linalg.norm(centroids, axis=1) if dimension is None else centroids[:, dimension]
        keys = np.column_stack([tier_scores, centroids])
    resolution = 1e-10 * np.abs(keys).max() or 1  # smaller differences are rounding errors
    return np.argsort(np.lexsort([*keys.T[::-1], *np.round(keys / resolution).T[::-1]]))


def renumber_clusters(model: Model, ids: list[int]) -> Model:
    """Return `model` with `ids[i]` as the id of its cluster `i`, and every per-cluster field sorted by the new ids."""
    order: NDArray[np.intp] = np.argsort(ids)
    arrays = {field: values[order] for field, values in model if isinstance(values, np.ndarray)}
    new_ids = dict(zip(model.cluster_ids, ids, strict=True))
    return model.replace(
        cluster_ids=sorted(ids),
        sizes=[model.sizes[index] for index in order],
        parameters=model.clusters.reorder(order).model_dump(exclude={"centroids"}),
        topics={new_ids[old_id]: topic for old_id, topic in model.topics.items() if old_id in new_ids},
        rules=sort_rules([rule.replace(cluster_id=new_ids[rule.cluster_id]) for rule in model.rules]),
        **arrays,
    )
