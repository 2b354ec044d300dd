"""The rules that choose K. Each is a function with an entry in `RULES`."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from airflow_kmeans.algorithms.selection.curve import find_elbow, find_knee
from airflow_kmeans.algorithms.selection.gaps import SIGNIFICANT_DEPTH, Gaps
from airflow_kmeans.algorithms.selection.scores import Candidate
from airflow_kmeans.algorithms.selection.search import Choice, Search
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings import format_number

_SCORE_NAMES = {"silhouette": "the silhouette", "calinski_harabasz": "Calinski-Harabasz"}

# A score must be this many times higher, or a BIC this much lower, to replace the published K.
_SCORE_MARGIN, _BIC_MARGIN = 1.1, 10
# Clusters that remove less of the SSE than this say little about their rows.
_MIN_EXPLAINED_SHARE = 0.15
# An even grid that is cut into squares has a simplified silhouette of about 0.6.
_COMPACT_SILHOUETTE = 0.7
# Lower than a significant depth, since a score has proposed the K.
_LIKELY_GAP_DEPTH = 2.5
# Beside a cluster with more of the weight, the others are outliers, such as placeholders for missing values.
_MAX_CLUSTER_SHARE = 0.95
_BIC_RULES = ("bic", "separated_bic")


def choose_k(
    candidates: Sequence[Candidate],
    baseline: float,
    rule: str = "auto",
    published: int | None = None,
    gaps: Mapping[int, Gaps] = {},
) -> Choice:
    """
    Return the choice among `candidates`, in ascending order of K. `Search` describes `baseline` and `gaps`.

    :param rule: A key of `RULES`.
    :param published: The K in use, which only a clearly better one replaces.
    :raises KMeansError: If a candidate has a negative cost.
    """
    if len(candidates) == 1:
        return Choice(k=candidates[0].k, reason=f"K={candidates[0].k} was the only one tried.", clear=True)
    costs = [candidate.sse for candidate in candidates]
    if min(costs) < -1e-9 * max(map(abs, costs)):
        raise KMeansError(
            f"The distance gives a negative total cost ({min(costs):.4g}), so K cannot be searched. Set k to one value."
        )
    search = Search(candidates, baseline, gaps)
    rule = "separated_bic" if rule == "auto" and search.get_scores("bic") else rule
    choice = RULES[rule](search)
    caveat = _find_caveat(search, choice.k, rule) if choice.clear else None
    if caveat:
        choice = choice.replace(reason=f"{choice.reason} It is not clear, because {caveat}.", clear=False)
    if (
        published is None
        or published not in search.get_scores("k")
        or _replaces_published(search, rule, choice, published)
    ):
        return choice
    reason = f"K={published} stays as published, because K={choice.k} is not clearly better. {choice.reason}"
    return Choice(k=published, reason=reason, clear=False)


def _find_caveat(search: Search, k: int, rule: str) -> str | None:
    """Return the reason why the clusters of `k`, which `rule` chose, are not distinct groups, if there is one."""
    largest_share = search.get_scores("largest_share").get(k, 0)
    if k > 1 and largest_share > _MAX_CLUSTER_SHARE:
        return f"one cluster holds {math.floor(100 * largest_share)}% of the rows, and the others may be outliers"
    if rule in _BIC_RULES:
        return None
    explained = search.compute_explained_share(k)
    if explained < _MIN_EXPLAINED_SHARE:
        return f"the clusters explain only {explained:.0%} of the variance"
    if k in search.gaps and not _has_gaps(search, k):
        return "some of the clusters have no significant gap between them"
    return None


def _has_gaps(search: Search, k: int) -> bool:
    """Return True if all neighbors of `k` have a gap. Compact clusters may have too few rows for a significant one."""
    is_compact = search.get_scores("silhouette").get(k, 0) >= _COMPACT_SILHOUETTE
    return search.gaps[k].min_depth > (0 if is_compact else _LIKELY_GAP_DEPTH)


def _replaces_published(search: Search, rule: str, choice: Choice, published: int) -> bool:
    if choice.k == published:
        return True
    if rule == "separated_bic" and search.get_scores("gap_depth").get(published) == 0:
        icl = search.get_scores("icl")
        if icl[published] - icl[choice.k] >= _BIC_MARGIN:
            return True
    if rule in _BIC_RULES:
        return search.get_scores("bic")[published] - search.get_scores("bic")[choice.k] >= _BIC_MARGIN
    return choice.clear and any(
        not {choice.k, published} <= set(scores) or scores[choice.k] > _SCORE_MARGIN * scores[published]
        for scores in map(search.get_scores, _SCORE_NAMES)
    )


def choose_elbow(search: Search) -> Choice:
    """Return the K of `search` at which the SSE curve bends most sharply."""
    sse = search.get_scores("sse")
    if exact := _find_exact_fit(search):
        return exact
    # Under a custom distance, the cost at the mean of all rows may be infinite.
    baseline = {1: search.baseline} if math.isfinite(search.baseline) else {}
    if elbow := find_elbow(baseline | sse):
        k, sharpness = elbow
        ratio = f"{sharpness:.1f}" if sharpness < 100 else "over 100"
        reason = f"The elbow is at K={k}: SSE falls {ratio} times faster up to it than after."
        return Choice(k=k, reason=reason, clear=True)
    curve = ", ".join(f"{format_number(value)} at K={k}" for k, value in list(sse.items())[:: 1 + (len(sse) - 1) // 12])
    reason = f"No clear elbow: SSE is {curve}. K={find_knee(sse)} is where more clusters begin to gain less."
    return Choice(k=find_knee(sse), reason=reason, clear=False)


def _find_exact_fit(search: Search) -> Choice | None:
    sse, silhouettes = search.get_scores("sse"), search.get_scores("silhouette")
    ks = (k for k in sse if 0 <= sse[k] <= max(sse.values()) * 1e-24 and silhouettes.get(k, 0) > 0.99)
    return next((Choice(k=k, reason=f"At K={k} every row sits on its centroid.", clear=True) for k in ks), None)


def choose_highest_score(score: str, search: Search) -> Choice:
    """Return the K of `search` with the highest `score`. It is clear unless it lies at an end of the range."""
    if not (scores := search.get_scores(score)):
        return choose_elbow(search)
    k = max(scores, key=scores.__getitem__)
    is_inside = min(scores) < k < max(scores)
    edge = "" if is_inside else ", at the edge of the range"
    return Choice(k=k, reason=f"K={k} is best by {_SCORE_NAMES[score]}{edge}.", clear=is_inside)


def choose_lowest_bic(search: Search) -> Choice:
    """Return the K of `search` with the lowest BIC. It is clear if it has a margin and is not at an open end."""
    scores = search.get_scores("bic")
    k, runner_up = sorted(scores, key=scores.__getitem__)[:2]
    margin = scores[runner_up] - scores[k]
    at_edge = k == max(scores) or k == min(scores) > 2
    reason = f"K={k} has the lowest BIC, {format_number(margin)} below that of K={runner_up}"
    reason += ", at the edge of the range." if at_edge else "."
    return Choice(k=k, reason=reason, clear=margin >= _BIC_MARGIN and not at_edge)


def choose_separated_bic(search: Search) -> Choice:
    """
    Return the K with the lowest BIC among the Ks whose components are separate groups.

    Given enough rows, the BIC alone adds components to fit any skewed or discrete column. A K qualifies if all its
    neighbouring components have a significant density gap, or if it has the lowest ICL, as crossing groups do.
    """
    bic, icl, depths = search.get_scores("bic"), search.get_scores("icl"), search.get_scores("gap_depth")
    unrestricted = choose_lowest_bic(search)
    if not icl:
        return unrestricted
    qualified = [k for k in bic if icl[k] == min(icl.values()) or depths[k] >= SIGNIFICANT_DEPTH]
    k = min(qualified, key=bic.__getitem__)
    if k == unrestricted.k:
        return unrestricted
    reason = (
        f"K={k} has the lowest BIC among the Ks whose components are separate. K={unrestricted.k} has a lower BIC, "
        "but some of its components have no significant gap between them."
    )
    has_margin = all(bic[other] - bic[k] >= _BIC_MARGIN for other in qualified if other != k)
    at_edge = k == max(bic) or k == min(bic) > 2
    return Choice(k=k, reason=reason, clear=has_margin and depths[k] >= SIGNIFICANT_DEPTH and not at_edge)


def choose_by_consensus(search: Search) -> Choice:
    """
    Return the first K that has gaps between all its clusters, of those that the other rules propose.

    Gaps only confirm a K, because the arcs of a ring or the parts of a band can have them at any K. Where they are not
    measured, a second rule must confirm the elbow.
    """
    if exact := _find_exact_fit(search):
        return exact
    elbow = choose_elbow(search)
    peaks = {score: choose_highest_score(score, search) for score in _SCORE_NAMES if search.get_scores(score)}
    votes = {"the elbow": elbow.k} if elbow.clear else {}
    votes |= {_SCORE_NAMES[score]: peak.k for score, peak in peaks.items()}
    max_k = search.candidates[-1].k
    if not search.gaps and elbow.clear and (len(peaks) < 2 or list(votes.values()).count(elbow.k) > 1):
        return elbow
    if k := next((k for k in votes.values() if search.gaps and _has_gaps(search, k)), None):
        voters = " and ".join(name for name, vote in votes.items() if vote == k)
        reason = f"K={k} is best by {voters}, and all its clusters have gaps between them."
    else:
        estimate = _estimate_k(search, elbow, peaks.get("calinski_harabasz", elbow))
        reason = f"No K stands out. {estimate.reason}"
    chosen_k = k or estimate.k
    if others := ", and ".join(f"{name} prefers K={vote}" for name, vote in votes.items() if vote != chosen_k):
        reason += f" But {others}."
    if k == max_k or {peak.k for peak in peaks.values()} == {max_k}:
        reason += " The scores are highest at the end of the range, so try larger Ks too."
    return Choice(k=chosen_k, reason=reason, clear=bool(k) and k != max_k)


def _estimate_k(search: Search, elbow: Choice, peak: Choice) -> Choice:
    """Return the best K if none is confirmed. `peak` is the choice by Calinski-Harabasz."""
    is_rising = peak.k == search.candidates[-1].k and not elbow.clear
    group_count = search.gaps[peak.k].group_count if peak.k in search.gaps else 1
    if group_count in search.gaps and (is_rising or _has_gaps(search, group_count)):
        reason = f"The clusters of K={peak.k} form {group_count} groups with gaps between them."
        return Choice(k=group_count, reason=reason, clear=False)
    return elbow if is_rising or (elbow.clear and not peak.clear) else peak


RULES: dict[str, Callable[[Search], Choice]] = {
    "auto": choose_by_consensus,
    "bic": choose_lowest_bic,
    "separated_bic": choose_separated_bic,
    "elbow": choose_elbow,
    "calinski_harabasz": partial(choose_highest_score, "calinski_harabasz"),
    "silhouette": partial(choose_highest_score, "silhouette"),
}
