"""Independent answers in NumPy and SciPy."""

import numpy as np
from scipy.spatial.distance import cdist


def compute_squared_distances(points, centroids):
    return cdist(points, centroids, "sqeuclidean")


def find_nearest(points, centroids):
    return compute_squared_distances(points, centroids).argmin(axis=1)


def compute_sse(points, centroids, weights=1):
    return float((weights * compute_squared_distances(points, centroids).min(axis=1)).sum())


def run_lloyd(points, centroids, steps, weights=None):
    """Return each step's centroids and moved row count, until no row moves or a cluster would be empty."""
    weights = np.ones(len(points)) if weights is None else weights
    history = []
    previous_labels = None
    for _ in range(steps):
        labels = find_nearest(points, centroids)
        if len(np.unique(labels)) < len(centroids):
            break
        centroids = np.array([np.average(points[labels == j], 0, weights[labels == j]) for j in range(len(centroids))])
        history.append((centroids, None if previous_labels is None else int((labels != previous_labels).sum())))
        if history[-1][1] == 0:
            break
        previous_labels = labels
    return history


def standardize_points(points):
    return (points - points.mean(axis=0)) / points.std(axis=0)


def get_log_scale(values):
    """Return the documented quantile of the non-zero finite magnitudes."""
    values = values[np.isfinite(values) & (values != 0)]
    level = 0.05 + 1.5 * min((values < 0).mean(), (values > 0).mean())
    return np.quantile(abs(values), level - 1e-9, method="inverted_cdf")


def apply_log(values, scale=None):
    """Return the signed logarithm, by default with the scale of each column."""
    scale = np.apply_along_axis(get_log_scale, 0, values) if scale is None else scale
    return np.sign(values) * np.log1p(abs(values) / scale)
