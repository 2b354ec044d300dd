"""The stored steps and scores of each K, from which any task can resume."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from airflow_kmeans.algorithms.convergence import Step, StopRule
from airflow_kmeans.algorithms.selection.scores import Candidate
from airflow_kmeans.algorithms.statistics import ClusterSummary
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.model.model import Model
from airflow_kmeans.record import Record
from airflow_kmeans.registry.schema import CANDIDATES, STEPS
from airflow_kmeans.registry.store import Store


class Position(Record):
    """
    How far one K of a run has come. Tasks hand this on, and never look for a table's newest row.

    :param start_id: Names one choice of first centroids.
    :param attempt: Names the steps that one task took from the position that it was handed.
    :param estimated: It has clearly lost on the sample, and takes no steps.
    :param finished: It has converged, or has taken the most steps allowed.
    """

    database: str
    run_id: str
    k: int
    start_id: str = ""
    warm: bool = False
    attempt: str = ""
    step: int = 0
    moved: int | None = None
    sse: float | None = None
    stopped_by: StopRule | None = None
    estimated: bool = False
    converged: bool = False
    finished: bool = False

    @property
    def key(self) -> dict[str, Any]:
        """The columns by which the steps and the scores of this start are stored."""
        return {"run_id": self.run_id, "k": self.k, "start_id": self.start_id}


def save_steps(store: Store, name: str, position: Position, steps: list[Step]) -> None:
    """Store steps under the position's start and attempt."""
    key = position.key | {"name": name, "segment": position.attempt}
    rows = [
        {
            **key,
            "step": step.number,
            "moved": step.moved,
            "sse": step.sse,
            "refilled": step.refilled,
            "improvement": step.improvement,
            "scaled_centroids": step.parameters.tolist(),
        }
        for step in steps
    ]
    store.write(STEPS, *rows)


def find_resume_position(store: Store, position: Position, trajectory_number: int) -> Position:
    """Return the last position that a task stored after `position` with this `trajectory_number`, or else its start."""
    attempt = sql.compute_digest(position.attempt, position.step, trajectory_number)
    rows = store.read(STEPS, "max(step) AS last", segment=attempt, **position.key)
    return position.replace(attempt=attempt, step=int(max(position.step, rows[0]["last"])))


def load_step(store: Store, position: Position) -> Step:
    """Return the step at `position`, with the previous parameters. A missing step raises `KMeansError`."""
    is_same_attempt = f"segment = {sql.quote_string(position.attempt)}"
    rows = store.read(
        STEPS,
        "step, moved, sse, refilled, improvement, scaled_centroids",
        where=f"step IN ({position.step - 1}, {position.step})",
        tail=f"ORDER BY step DESC, {is_same_attempt} DESC, written_at DESC LIMIT 1 BY step",
        **position.key,
    )
    if not rows or rows[0]["step"] != position.step:
        raise KMeansError(f"Step {position.step} of k={position.k} is no longer stored. Start the run again.")
    last, *before = rows
    previous = np.array(before[0]["scaled_centroids"]) if before else None
    return Step(last.pop("step"), np.array(last.pop("scaled_centroids")), previous, **last)


def find_initial_parameters(store: Store, run_id: str, k: int) -> list[list[float]] | None:
    """Return step 0 of `k` in a run, if it is still stored."""
    rows = store.read(STEPS, "scaled_centroids", tail="ORDER BY written_at DESC LIMIT 1", run_id=run_id, k=k, step=0)
    return rows[0]["scaled_centroids"] if rows else None


def save_scores(store: Store, name: str, results: Sequence[tuple[Position, ClusterSummary, Candidate | None]]) -> None:
    """Store the summary of the step at each position, and its scores if they are known."""
    rows = []
    for position, summary, candidate in results:
        unscored = Candidate(k=position.k, sse=summary.sse, iterations=position.step, converged=position.converged)
        details = {"details": candidate.model_dump_json() if candidate else "", "tally": summary.model_dump_json()}
        rows.append(
            (candidate or unscored).model_dump(include=set(CANDIDATES.fields)) | details | position.key | {"name": name}
        )
    store.write(CANDIDATES, *rows)


def load_scores(store: Store, position: Position) -> tuple[ClusterSummary | None, Candidate | None]:
    """Return the summary and the scores of the step at `position`, as far as they are stored."""
    for row in store.read(CANDIDATES, "details, tally", iterations=position.step, **position.key):
        candidate = Candidate.model_validate_json(row["details"]) if row["details"] else None
        return ClusterSummary.model_validate_json(row["tally"]), candidate
    return None, None


def load_sse_by_step(store: Store, model: Model) -> dict[int, dict[int, float]]:
    """Return the SSE by K and step number, for the run of `model`."""
    starts = {(row["k"], row["start_id"]) for row in store.read(CANDIDATES, "k, start_id", run_id=model.run_id)}
    last_steps = {candidate.k: candidate.iterations for candidate in model.candidates}
    sse_by_step: dict[int, dict[int, float]] = {}
    order = "ORDER BY k, step, written_at"  # a step that a cleared task repeated replaces the first
    for row in store.read(STEPS, "k, start_id, step, sse", where="sse > 0", tail=order, run_id=model.run_id):
        if (row["k"], row["start_id"]) in starts and row["step"] <= last_steps.get(row["k"], 0):
            sse_by_step.setdefault(row["k"], {})[row["step"]] = row["sse"]
    return sse_by_step
