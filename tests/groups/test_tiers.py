import numpy as np
import pytest

from airflow_kmeans import Feature, KMeansError
from tests.support import reference
from tests.support.dag_runs import EXAMPLES
from tests.support.tables import generate_blobs

CENTRES = [[0, 500], [3, 100], [10, 900], [7, 0]]
POINTS = generate_blobs(200, CENTRES, spread=np.array([0.2, 20]))[0]


def scale_min_max(values, of):
    return (values - of.min(axis=0)) / np.ptp(of, axis=0)


def ranked(workspace):
    """The ids of each tier, by rank."""
    rows = workspace.query_rows("SELECT cluster, rank, id FROM kmeans_current_labels_model ORDER BY cluster, rank")
    tiers = [[row for row in rows if row[0] == tier] for tier in sorted({row[0] for row in rows})]
    assert all([row[1] for row in tier] == list(range(1, len(tier) + 1)) for tier in tiers)
    return [[row[2] for row in tier] for tier in tiers]


def compute_expected_ranks(points, centroids, score):
    assert (np.diff(score(centroids)) > 0).all()
    labels, order = reference.find_nearest(points, centroids), np.argsort(-score(points))
    return [order[labels[order] == tier].tolist() for tier in range(len(centroids))]


def compute_norms(points):
    return np.linalg.norm(points, axis=1)


@pytest.mark.parametrize(("tiers", "score"), [("origin", compute_norms), ("x1", lambda points: points[:, 1])])
def test_tiers_rise_and_rows_are_ranked_from_the_highest_down(workspace, tiers, score):
    model = workspace.fit_model(
        workspace.create_points_table(POINTS), k=4, tiers=tiers, scaling="minmax", id_column="id"
    )
    assert model.cluster_ids == [0, 1, 2, 3]
    assert ranked(workspace) == compute_expected_ranks(
        scale_min_max(POINTS, POINTS), scale_min_max(model.centroids, POINTS), score
    )
    assert workspace.predict_clusters(model) == workspace.query_column(
        "SELECT cluster FROM kmeans_current_labels_model ORDER BY id"
    )


def test_ranks_run_across_shards(sharded):
    model = sharded.fit_model(
        sharded.create_sharded_points(POINTS), connected=True, k=4, tiers="origin", scaling="none", id_column="id"
    )
    assert ranked(sharded) == compute_expected_ranks(POINTS, model.centroids, compute_norms)


def test_a_refresh_numbers_by_order_when_two_clusters_pass_each_other(workspace):
    workspace.fit_model(workspace.create_points_table([[0, 1], [100, 2]]), k=2, tiers="x1", scaling="none")
    model = workspace.fit_model(workspace.create_points_table([[0, 2], [100, 1]]), k=2, tiers="x1", scaling="none")
    assert (model.version, model.cluster_ids, model.centroids.tolist()) == (2, [0, 1], [[100, 1], [0, 2]])


def test_tiers_at_the_same_height_are_numbered_alike_from_any_start(workspace):
    features = workspace.create_points_table([[0, 1], [1, 0]])
    first, second = (
        workspace.fit_model(features, name=str(init), init=init, tiers="origin", scaling="none")
        for init in ([[0, 1], [1, 0]], [[1, 0], [0, 1]])
    )
    assert first.centroids.tolist() == second.centroids.tolist()


def test_a_feature_of_several_numbers_cannot_order_the_tiers(workspace):
    workspace.create_points_table(POINTS)
    with pytest.raises(KMeansError, match="'x0' is not one number"):
        workspace.fit_model([Feature(column="x0", cycle=24)], k=2, tiers="x0")


def test_the_example_dag_lists_the_countries_of_four_tiers(client, load_dag):
    import plotly.data

    run = load_dag("kmeans_tiers", EXAMPLES).test()
    assert run.state == "success"
    tiers = run.get_task_instance("list_members").xcom_pull(task_ids="list_members")

    year = plotly.data.gapminder(year=2007, return_type="pyarrow")
    people, income = year["pop"].to_numpy(), year["gdpPercap"].to_numpy()
    logs, countries = reference.apply_log(np.c_[people, income, people * income]), year["country"].to_pylist()
    points = scale_min_max(logs, logs)
    members = [[countries.index(country) for country in tiers[f"Tier {tier}"]] for tier in range(4)]
    means = np.array([points[rows].mean(axis=0) for rows in members])
    assert members == compute_expected_ranks(points, means, compute_norms)
