"""Builds models in memory, without a database."""

from datetime import UTC, datetime, timedelta

import numpy as np
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from airflow_kmeans import Feature, KMeansSpec, Model
from airflow_kmeans.algorithms.selection.search import Choice
from airflow_kmeans.features.encodings import Number
from airflow_kmeans.features.scalings import Moments
from airflow_kmeans.features.space import Space
from airflow_kmeans.model.summaries import summarize_numbers
from airflow_kmeans.period import Period

CREATED_AT = datetime(2024, 2, 1, tzinfo=UTC)
seeds = st.integers(0, 2**32 - 1)


def build_model(centroids, *, sizes=None, radius=0.5, columns=None, settings=None, **fields):
    """Return an unscaled model on `columns`, by default x0, x1, ... `settings` go to its spec, `fields` to it."""
    centroids = np.array(centroids, float).reshape(len(centroids), -1)
    k, width = centroids.shape
    sizes = np.full(k, 100) if sizes is None else np.array(sizes)
    columns = columns or [f"x{index}" for index in range(width)]
    features = [Feature(column=column, log=False) for column in columns]
    costs = sizes * np.square(radius)
    defaults = {
        "name": "model",
        "version": 1,
        "database": "db",
        "run_id": "run",
        "created_at": CREATED_AT,
        "spec": KMeansSpec(**{"name": "model", "source": "data", "features": features, "k": k} | (settings or {})),
        "period": None,
        "space": Space.from_encodings([Number(feature=feature) for feature in features]),
        "cluster_ids": list(range(k)),
        "scaled_centroids": centroids,
        "sizes": sizes.tolist(),
        "weights": sizes,
        "costs": costs,
        "outlier_distances": np.full(k, 2.0) * radius,
        "sse": costs.sum(),
        "iterations": 3,
        "converged": True,
        "warm_started": False,
        "rows": int(sizes.sum()),
        "skipped_rows": 0,
        "rows_changed": False,
        "fingerprint": "",
        "candidates": [],
        "choice": Choice(k=k, reason="", clear=True),
        "drift": None,
        "warnings": [],
    }
    return Model(**defaults | fields)


def build_model_from_points(points, centroids=None, **options):
    """Return the model that assigns `points` to `centroids`, by default to their mean, with its batch statistics."""
    points = np.array(points, float).reshape(len(points), -1)
    centroids = [points.mean(axis=0)] if centroids is None else np.reshape(centroids, (-1, points.shape[1]))
    costs = cdist(points, centroids, "sqeuclidean")
    labels = costs.argmin(axis=1)
    sizes = np.bincount(labels)
    model = build_model(
        centroids, sizes=sizes, radius=np.sqrt(np.bincount(labels, costs.min(axis=1)) / sizes), **options
    )
    return model.replace(
        moments=Moments(mean=points.mean(axis=0), variance=points.var(axis=0)),
        batch=model.get_batch().replace(
            features={f"x{index}": summarize_numbers(points[:, [index]]) for index in range(points.shape[1])}
        ),
    )


def build_model_for_spec(workspace, spec, centroids=(0.5, 10.5)):
    """Return a model of the one-dimensional `spec` that `predict` accepts, without the cost of a fit."""
    columns = [feature.column for feature in spec.features]
    database = workspace.database
    return build_model(
        centroids, columns=columns, spec=spec, name=spec.name, database=database, current_database=database
    )


def build_period(days, end=CREATED_AT):
    return Period(column="day", start=end - timedelta(days=days), end=end)
