"""The warnings about a new version: its convergence, its source, noise features, and tiny, remote clusters."""

from collections.abc import Sequence

import numpy as np

from airflow_kmeans.features.encodings import Coordinates, Encoding
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.features.tails import needs_logarithm
from airflow_kmeans.model.model import Model
from airflow_kmeans.model.remoteness import compute_remoteness, find_tiny_clusters
from airflow_kmeans.record import Floats

# An isolated cluster may be a true group, unless it is below this share or this many standard deviations away.
_MAX_ERROR_SHARE = 0.001
_MIN_ERROR_DEVIATIONS = 25
_MAX_REPORTED_CLUSTERS = 3
_MAX_REPORTED_FEATURES = 10
# A warning changes no label, so it also covers clusters of twice the size whose rows are flagged as outliers.
_SIZE_FACTOR = 2
_NOT_CONVERGED = {
    "cycle": "the centroids cycle under this distance",
    "max_iterations": "max_iterations was reached",
    "max_passes": "max_passes was reached",
}


def build_warnings(model: Model, predecessor: Model | None, sample: Sample, profiled_row_count: int) -> list[str]:
    """Return the warnings about `model`, whose source had `profiled_row_count` usable rows when its run began."""
    warnings = []
    if predecessor and predecessor.numbering != model.numbering:
        warnings.append(f"The tiers differ from version {predecessor.version}, so its ids and names do not carry over.")
    elif predecessor and not (model.drift or model.spec.tiers):
        warnings.append(
            f"Version {predecessor.version} labels none of these rows, since its features cannot be read from them and "
            "no id_column links them. Its ids and names do not carry over, so this starts afresh."
        )
    if cause := _NOT_CONVERGED.get(str(model.stopped_by)):
        warnings.append(f"K={model.k} stopped after {model.iterations} steps without converging: {cause}.")
    if model.rows_changed:
        warnings.append(
            f"The source changed during the run, from {profiled_row_count:,} usable rows to {model.rows:,}."
        )
    warnings += build_outlier_warnings(model, sample)
    return [*warnings, describe_noise_features(model.noise_features)] if model.noise_features else warnings


def describe_noise_features(labels: Sequence[str]) -> str:
    """Return the advice to drop the features with these `labels`."""
    listed = ", ".join(map(repr, labels[:_MAX_REPORTED_FEATURES]))
    if len(labels) > _MAX_REPORTED_FEATURES:
        listed += f" and {len(labels) - _MAX_REPORTED_FEATURES:,} more"
    subject, pronoun = ("that feature is", "it") if len(labels) == 1 else ("those features are", "them")
    return f"The clusters hardly differ in {listed}, so {subject} noise for this model. Drop {pronoun} from features."


def build_outlier_warnings(model: Model, sample: Sample) -> list[str]:
    """Return a warning for each tiny, remote cluster whose rows in `sample` look like errors or like a long tail."""
    shares = model.weights / model.weights.sum()
    is_large = ~find_tiny_clusters(shares, _SIZE_FACTOR)
    # A rare category is no extreme value, so only the measured dimensions count.
    centroids = model.scaled_centroids * model.space.map_dimensions(lambda encoding: encoding.measured)
    remoteness = compute_remoteness(centroids, shares, model.radii, _compute_euclidean_distances, _SIZE_FACTOR)
    center = np.average(centroids[is_large], axis=0, weights=shares[is_large])
    offsets = centroids - center
    warnings = []
    for index in np.argsort(-remoteness)[: min(_MAX_REPORTED_CLUSTERS, np.count_nonzero(remoteness))]:
        dimension = int(np.abs(offsets[index]).argmax())
        offset = offsets[index, dimension]
        if not offset or (offsets[is_large, dimension] / offset > 0.5).any():
            continue  # it lies among the large clusters, so its values are not extreme
        if diagnosis := _diagnose_cluster(model, sample, dimension, center[dimension], offset, shares[index]):
            size = model.sizes[index]
            unit = "row" if size == 1 else "rows"
            warnings.append(f"Cluster {model.cluster_ids[index]} holds only {size:,} {unit}, {diagnosis}")
    return warnings


def _compute_euclidean_distances(first: Floats, second: Floats) -> Floats:
    distances: Floats = np.linalg.norm(first[:, None] - second, axis=2)
    return distances


def _diagnose_cluster(
    model: Model, sample: Sample, dimension: int, center: float, offset: float, share: float
) -> str | None:
    """Return advice on a cluster that lies `offset` from the large clusters' `center` in `dimension`, or None."""
    space = model.space
    weights = sample.weights
    encoding: Encoding = next(encoding for encoding, span in space.iterate_spans() if dimension < span.stop)
    is_position = isinstance(encoding, Coordinates)
    name = repr(encoding.label if is_position else space.dimensions[dimension])
    scaled = sample.points[:, dimension].astype(float)
    positions = (scaled - center) / offset  # 0 at the center and 1 at the cluster
    is_far = positions > 0.5
    if not is_far.any() or is_far.all():
        return None
    far_weight = weights[is_far].sum()
    others_vary = np.ptp(positions[~is_far]) > 0
    deviation = np.sqrt(np.cov(positions[~is_far], aweights=weights[~is_far], ddof=0))
    is_isolated = weights[(positions > 0.2) & ~is_far].sum() < 0.1 * far_weight
    _, value_indexes = np.unique(scaled[is_far], return_inverse=True)
    is_constant = np.bincount(value_indexes, weights[is_far]).max() >= max(0.9 * far_weight, 3 * weights.min())
    if is_isolated and is_constant and others_vary:
        return (
            f"which share one value of {name}, far from all other rows. That looks like a placeholder for a missing "
            "value. If it is, filter those rows out with where, or set outliers to 'drop'."
        )
    values = space.centre[dimension] + scaled / space.factor[dimension]
    if not (encoding.feature.log or is_position) and needs_logarithm(values, weights):
        return (
            f"the end of a long tail of {name}. They look like true values, so keep them. "
            "For clusters of more even sizes, set log=True in that Feature."
        )
    if is_isolated and (share < _MAX_ERROR_SHARE or (others_vary and _MIN_ERROR_DEVIATIONS * deviation < 1)):
        return (
            f"with extreme values of {name} and no rows between them and the rest. Look at them: "
            "if they are errors, filter them out with where, and if they are true, outliers='clip' keeps them."
        )
    return None
