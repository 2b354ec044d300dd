"""Timing, and the table of results."""

import time
import uuid
from dataclasses import dataclass, field
from statistics import median

from airflow_kmeans import KMeansSpec, fit


@dataclass
class Runs:
    """The seconds and the independent SSE of each seed."""

    seconds: list = field(default_factory=list)
    sses: list = field(default_factory=list)

    def measure_call(self, function, compute_sse=None):
        """Record the duration of `function()` and `compute_sse` of its result, and return the result."""
        seconds, result = time_call(function)
        self.seconds.append(seconds)
        if compute_sse:
            self.sses.append(compute_sse(result))
        return result

    @property
    def median_seconds(self):
        return median(self.seconds)

    @property
    def median_sse(self):
        return median(self.sses)


def time_call(function):
    """Return the duration of `function()` in seconds, and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def build_spec(table, **settings):
    """Return a spec for `table` with a unique name, so that no run starts warm."""
    return KMeansSpec(**{"name": uuid.uuid4().hex, "source": table.name, "features": table.features} | settings)


def fit_with_cold_caches(client, table, shards=(), **settings):
    """Drop ClickHouse's caches, fit `table` with `settings`, and return the model."""
    for node in (client, *shards):
        node.command("SYSTEM DROP COMPILED EXPRESSION CACHE")
        node.command("SYSTEM DROP QUERY CONDITION CACHE")
    return fit(client, build_spec(table, **settings), shards=shards)


class Sheet:
    """Markdown tables, printed as they grow. `bars` are the rows for the chart."""

    def __init__(self):
        self.lines = []
        self.bars = []

    def start_table(self, title, *headers):
        self._write_line(f"\n### {title}\n")
        self.add_row(*headers)
        self.add_row(*["---"] * len(headers))

    def add_row(self, *cells):
        self._write_line(f"| {' | '.join(f'{cell:.3g}' if isinstance(cell, float) else str(cell) for cell in cells)} |")

    def _write_line(self, line):
        self.lines.append(line)
        print(line, flush=True)
