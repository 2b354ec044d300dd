"""The fourth stage: give each K its exact SSE and its other scores."""

import logging
from dataclasses import replace

from airflow_kmeans.algorithms.scoring import Solution
from airflow_kmeans.pipeline.batch import FitBatch
from airflow_kmeans.pipeline.checkpoints import save_results
from airflow_kmeans.pipeline.evaluation import compute_candidate, summarize_exactly
from airflow_kmeans.pipeline.state import Training, Trajectory

log = logging.getLogger(__name__)


def score(batch: FitBatch[Training]) -> FitBatch[Training]:
    """Score and store each K's last parameters. Those without a summary share one scan, and an estimate stays."""
    return batch.map(_score_fit)


def _score_fit(training: Training) -> Training:
    if unsummarized := [trajectory for trajectory in training.trajectories if not trajectory.summary]:
        summaries = summarize_exactly(training, [trajectory.step.parameters for trajectory in unsummarized])
        pairs = zip(unsummarized, summaries, strict=True)
        training = training.with_trajectories([replace(trajectory, summary=summary) for trajectory, summary in pairs])
    training = training.with_trajectories([_add_scores(training, trajectory) for trajectory in training.trajectories])
    save_results(training)
    return training


def _add_scores(training: Training, trajectory: Trajectory) -> Trajectory:
    position, candidate = trajectory.position, trajectory.candidate
    assert trajectory.summary
    if not candidate:
        solution = Solution(training.algorithm.build_clusters(trajectory.step.parameters), trajectory.summary)
        candidate = compute_candidate(training, solution).replace(
            iterations=position.step, converged=position.converged
        )
    outcome = f"{'converged' if position.converged else 'stopped without converging'} after {position.step} steps"
    log.info(
        "k=%d: %s, SSE %s",
        position.k,
        "ruled out on the sample" if candidate.estimated else outcome,
        f"{candidate.sse:,.10g}",
    )
    return replace(trajectory, position=position.replace(sse=candidate.sse), candidate=candidate)
