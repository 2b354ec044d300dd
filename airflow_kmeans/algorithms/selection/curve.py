"""Analyzes the curve of the SSE against K."""

import math
from collections.abc import Mapping
from itertools import pairwise
from statistics import fmean

# At an elbow, the SSE falls at least this many times faster before K than after it.
_MIN_SHARPNESS = 1.8


def _compute_sharpness(sse: Mapping[int, float]) -> dict[int, float]:
    """
    Return the ratio of the slopes before and after each inner K of `sse`.

    Without clusters the SSE follows a power of K, which resembles an elbow on linear axes. The slopes are therefore
    taken on logarithmic axes, where it is straight.
    """
    ks = [k for k in sorted(sse) if sse[k] > 0]
    slopes = [math.log(sse[a] / sse[b]) / math.log(b / a) for a, b in pairwise(ks)]
    return {k: slopes[i] / max(fmean(slopes[i + 1 : i + 3]), 1e-3) for i, k in enumerate(ks[1:-1])}


def find_elbow(sse: Mapping[int, float]) -> tuple[int, float] | None:
    """Return the K and the sharpness of the sharpest elbow in `sse`, or None if there is no clear one."""
    elbows = [(k, sharpness) for k, sharpness in _compute_sharpness(sse).items() if sharpness >= _MIN_SHARPNESS]
    return max(elbows, key=lambda elbow: elbow[1], default=None)


def find_knee(sse: Mapping[int, float]) -> int:
    """Return the K that lies farthest below the straight line between the ends of `sse`."""
    first, last = min(sse), max(sse)
    slope = (sse[last] - sse[first]) / max(last - first, 1)
    return min(sorted(sse), key=lambda k: round((sse[k] - slope * (k - first)) / (sse[first] or 1), 9))
