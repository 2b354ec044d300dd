"""The peers that work on an exported matrix. Each takes the points, K and a seed, and returns centroids."""

from functools import partial

import numpy as np


def fit_scikit_learn(points, k, seed, **options):
    from sklearn.cluster import KMeans

    return KMeans(k, random_state=seed, **options).fit(points).cluster_centers_


def fit_intelex(points, k, seed):
    from sklearnex.cluster import KMeans

    return KMeans(k, random_state=seed).fit(points).cluster_centers_


def fit_sample_then_refine(points, k, seed):
    """Run scikit-learn-intelex on 250,000 rows, and then three iterations on all rows."""
    from sklearnex.cluster import KMeans

    sample = points[np.random.default_rng(seed).choice(len(points), min(250_000, len(points)), replace=False)]
    return KMeans(k, init=fit_intelex(sample, k, seed), n_init=1, max_iter=3).fit(points).cluster_centers_


def fit_faiss(points, k, seed):
    import faiss

    model = faiss.Kmeans(points.shape[1], k, seed=seed, max_points_per_centroid=len(points))
    model.train(points)
    model.assign(points)
    return model.centroids


def fit_e_means(points, k, seed, epoch_count):
    from faiss.contrib.e_means import NumpyEmeans

    model = NumpyEmeans(points.shape[1], k, nepochs=epoch_count, seed=seed)
    centroids, _ = model.train(points)
    model.assign(points)
    return centroids


def fit_super_kmeans(points, k, seed, quantizer):
    from superkmeans import SuperKMeans

    model = SuperKMeans(k, points.shape[1], seed=seed, quantizer=quantizer)
    centroids = model.train(points)
    model.assign(points, centroids)
    return centroids


POLISH = "Sample, then polish"
#: In rising order of time.
E_MEANS = {f"e-means, {count} epochs": partial(fit_e_means, epoch_count=count) for count in (2, 3, 5)}
SUPER_K_MEANS = {
    f"SuperKMeans, {quantizer}": partial(fit_super_kmeans, quantizer=quantizer)
    for quantizer in ("f32", "sq8", "lvq4", "rabitq")
}
#: Each ends with one assignment of all rows, which gives the sizes and the SSE. scikit-learn's `fit` includes that.
PEERS = {
    POLISH: fit_sample_then_refine,
    **E_MEANS,
    **SUPER_K_MEANS,
    "scikit-learn-intelex": fit_intelex,
    "faiss": fit_faiss,
    "scikit-learn": fit_scikit_learn,
}


def compute_sse(points, centroids):
    """Over all rows in Float64, with no code of the product's or of a peer's."""
    centroids = np.asarray(centroids, float)
    total = 0.0
    squares = (centroids**2).sum(axis=1)[:, None]
    chunk_rows = max(1000, 100_000 // len(centroids))
    for start in range(0, len(points), chunk_rows):
        chunk = points[start : start + chunk_rows].astype(float)
        scores = -2 * centroids @ chunk.T
        scores += squares
        total += scores.min(axis=0).sum() + np.vdot(chunk, chunk)
    return float(total)
