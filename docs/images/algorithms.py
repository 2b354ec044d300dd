"""Draws algorithms.png: each algorithm's own result on generated data that suits it."""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pyarrow as pa

from airflow_kmeans import KMeansSpec, fit
from airflow_kmeans.clickhouse.embedded import open_embedded_client

random = np.random.default_rng(0)
group, noise = random.integers(6, size=900), random.standard_normal((900, 2))
ROUND = np.array([[0, 0], [5, 1], [2, 5]])[group % 3] + noise
LONG = noise * [5, 0.3] @ [[1, 0.4], [0, 1]] + np.outer(group % 3, [0, 2])
ANSWERS = np.where(random.random((900, 2)) < 0.45, random.integers(5, size=(900, 2)), 2 * (group[:, None] % 3))
NESTED = np.array([[0, 0], [3, 2], [0, 4], [12, 0], [15, 2], [12, 4]])[group] + 0.55 * noise
PANELS = [
    ("kmeans", "round groups", ROUND, 3),
    ("gaussian", "long groups", LONG, 3),
    ("prototypes", "two categories", ANSWERS, 3),
    ("ward", "6 groups (colour) within 2 (shape)", NESTED, 6),
]

figure, axes = plt.subplots(1, len(PANELS), figsize=(14, 3.6), layout="constrained")
with tempfile.TemporaryDirectory() as directory, open_embedded_client(Path(directory) / "clickhouse") as client:
    for panel, (algorithm, title, points, k) in zip(axes, PANELS, strict=True):
        is_categorical = algorithm == "prototypes"
        client.command("CREATE OR REPLACE TABLE points (id UInt32, x Float64, y Float64) ORDER BY id")
        client.insert_arrow("points", pa.table({"id": range(900), "x": 1.0 * points[:, 0], "y": 1.0 * points[:, 1]}))
        features = [{"column": column, "category": is_categorical} for column in "xy"]
        spec = KMeansSpec(name=algorithm, source="points", features=features, k=k, algorithm=algorithm, scaling="none")
        model = fit(client, spec)
        coarse = model.cluster_sql(2) if algorithm == "ward" else "0"
        labels, shapes = np.array(
            client.query(f"SELECT {model.cluster_sql()}, {coarse} FROM points ORDER BY id").result_columns
        )
        jitter = random.uniform(-0.3, 0.3, points.shape)
        shown = points + jitter if is_categorical else points
        for shape, marker in enumerate("o^"):
            panel.scatter(*shown[shapes == shape].T, c=plt.cm.tab10(labels[shapes == shape]), s=9, marker=marker)
        panel.set(title=f"{algorithm}: {title}", xticks=[], yticks=[])
figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)
