"""The scores of one K."""

from airflow_kmeans.record import Record


class Candidate(Record):
    """
    One K of a search, with its scores. A score is None where it is undefined.

    :param bic: For a mixture, the Bayesian information criterion. Lower is better.
    :param icl: For a mixture, the integrated completed likelihood: the BIC plus a penalty for overlapping components.
    :param gap_depth: For a mixture, the shallowest density gap between neighbouring components, in standard errors.
    :param largest_share: The share of the weight in the largest cluster.
    :param estimated: It was ruled out on the sample, and its scores are those of the sample.
    """

    k: int
    sse: float
    calinski_harabasz: float | None = None
    silhouette: float | None = None
    bic: float | None = None
    icl: float | None = None
    gap_depth: float | None = None
    log_likelihood: float | None = None
    largest_share: float | None = None
    estimated: bool = False
    iterations: int = 0
    converged: bool = True
