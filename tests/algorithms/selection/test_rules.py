from dataclasses import replace

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_wine, make_moons
from sklearn.metrics import calinski_harabasz_score
from sklearn.preprocessing import scale

from airflow_kmeans import CustomDistance, KMeansError
from airflow_kmeans.algorithms.scoring import Solution, compute_silhouette
from airflow_kmeans.algorithms.selection.rules import choose_k
from airflow_kmeans.algorithms.selection.scores import Candidate
from airflow_kmeans.algorithms.selector import KSelector
from tests.algorithms.support import build_algorithm, compute_statistics
from tests.support import reference
from tests.support.tables import generate_blobs


@pytest.mark.parametrize("rule", ["auto", "elbow"])
@pytest.mark.parametrize("curve", [[50, 40, 30, 20, 10], [1200 / k for k in range(1, 11)]])
def test_a_curve_without_a_bend_is_said_to_have_no_clear_elbow(curve, rule):
    choice = choose_k([Candidate(k=k, sse=sse) for k, sse in enumerate(curve, 1)], curve[0], rule)
    assert not choice.clear
    assert "No clear elbow" in choice.reason
    assert f"{curve[2]:g} at K=3" in choice.reason


RANDOM = np.random.default_rng(0)


def search_k(points, max_k=7, **settings):
    """Return the choice among 2 to `max_k` clusters of `points`."""
    algorithm = build_algorithm(points, k=range(2, max_k + 1), n_init=1, **settings)
    sample = algorithm.sample
    solutions = []
    for k in algorithm.spec.k:
        centroids = algorithm.initialize(k, None, None).parameters
        costs = reference.compute_squared_distances(sample.points, centroids)
        summary = algorithm.summarize(centroids, compute_statistics(sample.points, sample.weights, costs))
        solution = Solution(algorithm.build_clusters(centroids), summary)
        nearest = solution.clusters.find_two_nearest(algorithm.points, len(sample))
        silhouette = compute_silhouette(*nearest, summary.weights, unit_weight=1)
        solutions.append(replace(solution, candidate=algorithm.compute_scores(solution).replace(silhouette=silhouette)))
    return KSelector.build(algorithm, solutions, None).choose()


@pytest.mark.parametrize(
    ("points", "k"),
    [
        pytest.param(generate_blobs(1500, 8 * np.eye(4))[0], 4, id="round clusters"),
        pytest.param(generate_blobs(1500, 8 * np.eye(80)[:3] * 1.5)[0], 3, id="many dimensions"),
        pytest.param(generate_blobs(24, [[0, 0], [10, 0], [0, 10], [20, 20]])[0], 4, id="few rows"),
        pytest.param(RANDOM.random((2000, 2)) * [2, 1] + [[0, 0], [0, 2]] * 1000, 2, id="two long rectangles"),
        pytest.param(generate_blobs(3000, [[0, 0], [3.2, 0]])[0], 2, id="two groups without a sharp elbow"),
    ],
)
def test_clusters_with_gaps_between_them_are_counted(points, k):
    choice = search_k(points)
    assert (choice.k, choice.clear) == (k, True)


def generate_rings(centers):
    random = np.random.default_rng(0)
    angles = random.uniform(0, 2 * np.pi, (len(centers), 1000))
    offsets = np.stack([np.cos(angles), np.sin(angles)], axis=2) * random.normal(1, 0.03, (*angles.shape, 1))
    return (np.array(centers)[:, None] + offsets).reshape(-1, 2)


@pytest.mark.parametrize("centers", [[[0, 0], [4, 0], [2, 4]], [[0, 0], [3, 0], [0, 3], [3, 3]]], ids=len)
def test_the_arcs_of_rings_are_not_counted_although_they_have_gaps(centers):
    choice = search_k(generate_rings(centers), max_k=10)
    assert (choice.k, choice.clear) == (len(centers), True)


@pytest.mark.parametrize(
    "points",
    [
        pytest.param(make_moons(3000, noise=0.06, random_state=0)[0], id="moons"),
        pytest.param(np.random.default_rng(0).random((3000, 2)) * [10, 0.3] + [[0, 0], [0, 2]] * 1500, id="bands"),
    ],
)
def test_groups_that_no_k_separates_are_counted_but_not_clear(points):
    choice = search_k(points, max_k=10)
    assert (choice.k, choice.clear) == (2, False)
    assert "form 2 groups" in choice.reason


@pytest.mark.parametrize(("load_dataset", "k"), [(load_wine, 3), (load_breast_cancer, 2)])
def test_the_classes_of_real_data_are_counted(load_dataset, k):
    assert search_k(scale(load_dataset().data)).k == k


@pytest.mark.parametrize("algorithm", ["kmeans", "gaussian", "ward"])
def test_a_cluster_of_placeholders_makes_no_k_clear(workspace, algorithm):
    """One group of positions, of which 1% are zero for unknown."""
    points, _ = generate_blobs(1000, [[-74, 40.7]], spread=0.03)
    points[:10] = 0
    model = workspace.fit_model(workspace.create_points_table(points), k=range(2, 5), algorithm=algorithm)
    assert not model.choice.clear
    assert "one cluster holds 99% of the rows" in model.choice.reason


def test_two_groups_without_a_gap_are_two_where_both_scores_say_so():
    choice = search_k(generate_blobs(1000, [[0, 0, 0], [2.4, 0, 0]])[0])
    assert (choice.k, choice.clear) == (2, False)


def test_a_k_at_the_end_of_the_range_is_found_and_larger_ones_are_suggested():
    choice = search_k(generate_blobs(1500, 8 * np.eye(7))[0])
    assert (choice.k, choice.clear, "try larger Ks" in choice.reason) == (7, False, True)


@pytest.mark.parametrize(
    ("points", "rule", "reason"),
    [
        pytest.param(RANDOM.standard_normal((3000, 1)), "auto", "No K stands out", id="a bell"),
        pytest.param(RANDOM.standard_normal((3000, 8)), "auto", "No K stands out", id="a cloud"),
        pytest.param(np.mgrid[:30, :30].reshape(2, -1).T, "auto", "No K stands out", id="a grid"),
        pytest.param(np.mgrid[:30, :30].reshape(2, -1).T, "elbow", "no significant gap", id="a grid's elbow"),
        pytest.param(
            generate_blobs(2000, 4 * np.eye(128)[:3])[0], "auto", "explain only 8% of the variance", id="embeddings"
        ),
    ],
)
def test_rows_without_clear_clusters_have_no_clear_k(points, rule, reason):
    choice = search_k(points, choose_k=rule)
    assert not choice.clear
    assert reason in choice.reason


@pytest.mark.parametrize(
    ("bics", "published", "expected"),
    [
        ([90, 50, 70], None, (3, True)),
        ([90, 50, 55], None, (3, False)),
        ([90, 70, 50], None, (4, False)),
        ([90, 50, 55], 4, (4, False)),
        ([90, 50, 55], 2, (3, False)),
    ],
)
def test_a_mixture_takes_the_lowest_bic(bics, published, expected):
    candidates = [Candidate(k=k, sse=1 / k, bic=bic) for k, bic in enumerate(bics, 2)]
    choice = choose_k(candidates, 1, "auto", published)
    assert (choice.k, choice.clear) == expected


@pytest.mark.parametrize("rising", [True, False])
def test_scores_that_still_rise_suggest_larger_ks(rising):
    scores = {k: k if rising else -k for k in range(2, 7)}
    candidates = [
        Candidate(k=k, sse=1200 / k, calinski_harabasz=score, silhouette=score) for k, score in scores.items()
    ]
    assert ("try larger Ks" in choose_k(candidates, 1200).reason) == rising


def test_a_named_rule_alone_decides():
    scores = [(2, 600, 10, 0.5), (3, 100, 20, 0.6), (4, 90, 40, 0.7), (5, 82, 30, 0.8), (6, 75, 25, 0.4)]
    candidates = [
        Candidate(k=k, sse=sse, calinski_harabasz=calinski_harabasz, silhouette=silhouette)
        for k, sse, calinski_harabasz, silhouette in scores
    ]
    assert [choose_k(candidates, 1000, rule).k for rule in ("elbow", "calinski_harabasz", "silhouette")] == [3, 4, 5]


def test_scores_equal_those_of_the_rows_repeated_by_their_weights(workspace):
    points, _ = generate_blobs(400, [[0, 0], [4, 0], [0, 5]])
    weights = np.random.default_rng(0).integers(1, 5, len(points))
    model = workspace.fit_model(workspace.create_points_table(points, weights=weights), k=3, weight="w", scaling="none")
    repeated = np.repeat(points, weights, axis=0)
    own_distances, second_distances = np.sqrt(
        np.sort(reference.compute_squared_distances(repeated, model.centroids), axis=1)[:, :2]
    ).T
    (scores,) = model.candidates
    labels = reference.find_nearest(repeated, model.centroids)
    assert scores.calinski_harabasz == pytest.approx(calinski_harabasz_score(repeated, labels), rel=1e-4)
    assert scores.silhouette == pytest.approx(np.mean(1 - own_distances / second_distances))
    assert scores.sse == pytest.approx(reference.compute_sse(repeated, model.centroids))


def test_few_distinct_points_each_get_a_cluster(workspace):
    assert workspace.fit_model(workspace.create_points_table([0, 5, 6] * 20), k=range(2, 8)).k == 3


def test_a_distance_that_cannot_reach_the_mean_of_all_rows_gives_no_false_elbow(workspace):
    half, _ = generate_blobs(600, 20 * np.eye(2))
    features = workspace.create_points_table(np.vstack([half, -half]).round())
    model = workspace.fit_model(features, k=range(2, 8), scaling="none", distance=CustomDistance(sql="cosineDistance"))
    assert model.k == 4


def test_a_search_rejects_negative_costs():
    with pytest.raises(KMeansError, match="negative total cost"):
        choose_k([Candidate(k=2, sse=-10), Candidate(k=3, sse=-20)], baseline=-1)
