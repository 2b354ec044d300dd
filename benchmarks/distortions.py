"""The time of a default fit after a table is shifted, scaled, duplicated, skewed or sorted."""

from functools import partial

import numpy as np

from benchmarks import data, real_sets
from benchmarks.measure import fit_with_cold_caches, time_call

_REPEAT_COUNT = 2


def _skew_values(matrix):
    return np.exp(2 * (matrix - matrix.mean(axis=0, dtype="f8")) / matrix.std(axis=0, dtype="f8")).clip(max=1e9)


def _sort_by_distance(matrix):
    return matrix[np.argsort(((matrix - matrix.mean(axis=0, dtype="f8").astype("f4")) ** 2).sum(axis=1))]


_DISTORTIONS = {
    "None": lambda matrix: matrix,
    "Shifted by 1,000 deviations": lambda matrix: matrix + (1000 * matrix.std(axis=0, dtype="f8")).astype("f4"),
    "Scaled by 1e-20": lambda matrix: matrix * 1e-20,
    "Scaled by 1e20": lambda matrix: matrix * 1e20,
    "Each row 10 times": lambda matrix: np.tile(matrix[::10], (10, 1)),
    "Half of the rows equal": lambda matrix: np.where(np.arange(len(matrix))[:, None] % 2, matrix, matrix[0]),
    "Skewed: the exponential of twice each z-score": _skew_values,
    "Sorted by the first column": lambda matrix: matrix[np.argsort(matrix[:, 0])],
    "Sorted by the distance from the mean": _sort_by_distance,
}


def benchmark_distortions(bench):
    cases = [
        (real_sets.NARROW[0].load_matrix(bench.rows // 2), 10, False),
        (real_sets.VECTORS[0].load_matrix(bench.rows // 20), 256, True),
    ]
    titles = [f"{len(matrix):,} x {matrix.shape[1]}, K={k}" for matrix, k, _ in cases]
    bench.sheet.start_table("Distorted tables", "Distortion", *titles)
    baselines = None
    for title, distort in _DISTORTIONS.items():
        durations = []
        for matrix, k, packed in cases:
            chunks = np.array_split(distort(matrix).astype("f4", copy=False), 5)
            table = data.create_table(bench.client, "distorted", matrix.shape[1], chunks, packed=packed)
            fit_table = partial(fit_with_cold_caches, bench.client, table, k=k)
            durations.append(min(time_call(fit_table)[0] for _ in range(_REPEAT_COUNT)))
        baselines = baselines or durations
        pairs = zip(durations, baselines, strict=True)
        bench.sheet.add_row(title, *(f"{seconds:.2f} s, {seconds / baseline:.2f}x" for seconds, baseline in pairs))
