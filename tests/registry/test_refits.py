"""What a second run of a name does with the first."""

from collections import Counter
from datetime import UTC, datetime

import numpy as np
import pendulum
import pytest

from airflow_kmeans import KMeansError, KMeansSpec, Refresh, Registry, Window, fit
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.demo.flights import load_flights
from tests.support import reference
from tests.support.tables import assert_same_model, generate_blobs

THREE = [(0, 0), (20, 0), (0, 20)]


def refit_model(workspace, centers, seed=0, rows=900, **settings):
    features = workspace.create_points_table(generate_blobs(rows, centers, seed=seed)[0])
    return workspace.fit_model(features, **{"k": len(centers)} | settings)


def find_nearest_id(model, point):
    return model.cluster_ids[reference.find_nearest(np.array([point], float), model.centroids)[0]]


def test_a_planted_split_merge_and_new_cluster_are_each_reported(workspace):
    before = refit_model(workspace, [(0, 0), (40, 0), (0, 38), (0, 44), (40, 40)])
    after = refit_model(workspace, [(0, 0), (36, 0), (45, 0), (0, 40.6), (40, 40), (100, 100)], seed=1)

    for persisting in [(0, 0), (40, 40)]:
        assert find_nearest_id(after, persisting) == find_nearest_id(before, persisting)
    halves = [find_nearest_id(after, center) for center in [(36, 0), (45, 0)]]
    smaller_half = min(halves, key=lambda cluster_id: after.sizes[after.cluster_ids.index(cluster_id)])
    assert {(event.kind, event.cluster_id, event.other) for event in after.drift.events} == {
        ("split", smaller_half, find_nearest_id(before, (40, 0))),
        ("merged", find_nearest_id(before, (0, 44)), find_nearest_id(before, (0, 38))),
        ("new", find_nearest_id(after, (100, 100)), None),
    }
    assert set(after.cluster_ids) - set(before.cluster_ids) == {5, 6}


def test_drift_gives_each_shift_and_share_and_how_rows_move(workspace):
    old = refit_model(workspace, THREE)
    points = generate_blobs(900, [(0, 0), (14, 0), (0, 20)], spread=3, seed=1)[0]
    new = workspace.fit_model(workspace.create_points_table(points), k=3)

    moves = Counter(zip(workspace.predict_clusters(old), workspace.predict_clusters(new), strict=True))
    assert {(flow.source, flow.target): flow.rows for flow in new.drift.flows} == moves
    assert len(moves) > 3
    shifts = np.linalg.norm((new.centroids - old.centroids) / points.std(axis=0), axis=1)
    np.testing.assert_allclose([shift.shift for shift in new.drift.shifts], shifts)
    np.testing.assert_allclose(
        [(shift.share_before, shift.share) for shift in new.drift.shifts], np.c_[old.sizes, new.sizes] / 900
    )
    published_sse = (((points - old.centroids[workspace.predict_clusters(old)]) / points.std(axis=0)) ** 2).sum()
    assert new.drift.published_sse == pytest.approx(published_sse)
    assert sum(workspace.query_column("SELECT rows FROM kmeans_flows WHERE version = 2")) == 900


@pytest.mark.parametrize("change", [{"scaling": "minmax"}, {"init": THREE}], ids=["scaling", "given centroids"])
def test_ids_survive_other_settings(workspace, change):
    refit_model(workspace, THREE, scaling="none", init=THREE[::-1])  # in an order that no new model has by itself
    new = refit_model(workspace, THREE, seed=1, **change)
    assert [find_nearest_id(new, centre) for centre in THREE] == [2, 1, 0]
    assert new.published


def test_tiers_keep_their_names_only_among_the_same_tiers(workspace):
    line, registry = [(0, 0), (10, 0), (20, 0)], Registry(workspace.client)
    refit_model(workspace, line)
    registry.name_clusters("model", {0: "a plain cluster"})
    tiers = refit_model(workspace, line, tiers="x0")
    assert (tiers.cluster_ids, tiers.names) == ([0, 1, 2], {})
    assert "do not carry over" in tiers.warnings[-1]

    registry.name_clusters("model", {2: "gold"})
    assert refit_model(workspace, line, seed=1, tiers="x0").names == {2: "gold"}
    assert refit_model(workspace, [*line, (30, 0)], tiers="x0").names == {}
    plain = refit_model(workspace, line)
    assert (plain.cluster_ids, plain.names) == ([0, 1, 2], {0: "a plain cluster"})


def test_unchanged_rows_give_the_same_model_again(workspace):
    features = workspace.create_points_table(np.random.default_rng(0).random((2000, 2)))
    first, second = workspace.fit_model(features, k=5), workspace.fit_model(features, k=5)
    assert_same_model(first, second)
    assert (second.version, second.published, second.drift.moved_share) == (2, True, 0)


def test_unchanged_rows_repeat_a_model_that_started_warm(workspace):
    points, _ = generate_blobs(3000, [[0, 0], [2, 0], [0, 2], [2, 2]])
    features = workspace.create_points_table(points[:2800])
    workspace.fit_model(features, k=4, moved_threshold=0.02)
    workspace.create_points_table(points)
    warm, again = (workspace.fit_model(features, k=4, moved_threshold=0.02) for _ in range(2))
    assert warm.warm_started
    assert_same_model(warm, again)


def test_a_warm_start_is_used_unless_it_is_stale(workspace):
    refit_model(workspace, THREE, scaling="none")
    assert refit_model(workspace, THREE, seed=1, scaling="none").warm_started
    fresh_start = Refresh(warm_start=False, min_improvement=0)
    assert not refit_model(workspace, THREE, seed=2, scaling="none", refresh=fresh_start).warm_started

    # Lloyd steps from the published centroids would split the first group, and lump the two others together.
    moved = [(10, -10), (0, 170), (0, 230)]
    refit_model(
        workspace, [(9, -10), (11, -10), (0, 200)], init=[(9, -10), (11, -10), (0, 200)], scaling="none", name="stale"
    )
    fresh = refit_model(workspace, moved, scaling="none", name="stale")
    assert not fresh.warm_started
    np.testing.assert_allclose(sorted(fresh.centroids.tolist(), key=lambda centroid: centroid[1]), moved, atol=0.3)


def test_the_published_k_stays_until_another_is_clearly_better(workspace):
    assert refit_model(workspace, THREE, k=range(2, 6)).k == 3
    shapeless = workspace.fit_model(
        workspace.create_points_table(generate_blobs(900, [(7, 7)], spread=8)[0]), k=range(2, 6)
    )
    assert shapeless.k == 3
    assert refit_model(workspace, [*THREE, (20, 20)], k=range(2, 6)).k == 4


def test_a_worse_model_is_stored_but_not_published(workspace):
    refit_model(workspace, THREE)
    worse = workspace.fit_model(["x0", "x1"], init=[(0, 10), (20, 1), (20, -1)])
    assert (worse.version, worse.published) == (2, False)
    assert worse.kept_back.startswith("Its SSE is")
    assert Registry(workspace.client).load("model").version == 1


@pytest.mark.parametrize(
    ("strict", "loose"),
    [
        ({"max_shift": 0.5}, {"max_shift": 3}),
        ({"max_moved_share": 0.01}, {"max_moved_share": 0.5}),
        ({"min_cluster_share": 0.4}, {"min_cluster_share": 0.2}),
        ({"publish": "never"}, {"publish": "always"}),
    ],
    ids=lambda limit: next(iter(limit)),
)
def test_a_limit_keeps_the_published_version(workspace, strict, loose):
    refit_model(workspace, THREE)
    moved = [(0, 0), (10, 0), (0, 20)]
    kept = refit_model(workspace, moved, refresh=Refresh(**strict))
    assert not kept.published
    ((setting, value),) = strict.items()
    reason = "never to publish" if setting == "publish" else f"{setting}={value}"
    assert f" {reason}. To publish it anyway" in kept.kept_back
    assert refit_model(workspace, moved, refresh=Refresh(**loose)).published


def test_versions_keep_their_ids_while_none_is_published(workspace):
    refit_model(workspace, THREE, init=THREE[::-1], refresh=Refresh(publish="never"))
    second = refit_model(workspace, THREE, seed=1, refresh=Refresh(publish="never"))
    assert [find_nearest_id(second, centre) for centre in THREE] == [2, 1, 0]


def test_a_backfill_neither_displaces_the_newer_model_nor_disturbs_its_ids(workspace):
    workspace.create_table("day Date, x Float64", "")
    for day, centers in [(1, [0, 500, 900]), (2, [0, 100, 200]), (3, [1, 101, 201])]:
        workspace.execute_statements(
            f"INSERT INTO data SELECT '2024-01-0{day}', {centers}[number % 3 + 1] + number / 90 FROM numbers(90)"
        )
    spec = workspace.build_spec(
        ["x"], k=3, window=Window(column="day", lookback="1 day"), refresh=Refresh(publish="always")
    )
    newer, backfill, newest = (
        fit(workspace.client, spec, until=datetime(2024, 1, day, tzinfo=UTC)) for day in (3, 2, 4)
    )

    assert (backfill.published, backfill.cluster_ids) == (False, [0, 3, 4])
    assert (newest.published, newest.cluster_ids, newest.drift.against_version) == (True, newer.cluster_ids, 1)
    with pytest.raises(KMeansError, match="has no rows with day from 2024-01-08"):
        fit(workspace.client, spec, until=datetime(2024, 1, 9, tzinfo=UTC))
    assert Registry(workspace.client).load("model").version == 3


def test_a_window_into_the_future_does_not_hold_off_later_runs(workspace):
    workspace.create_table("time DateTime DEFAULT now() - 60, x Float64", "(DEFAULT, 0), (DEFAULT, 9)")
    spec = workspace.build_spec(["x"], k=2, window=Window(column="time", lookback="2 years"))
    fit(workspace.client, spec, until=pendulum.now().add(years=1))
    assert fit(workspace.client, spec).published


def test_twelve_months_of_flights_are_all_published_and_keep_their_ids(workspace):
    load_flights(Connection(workspace.client), workspace.database)
    spec = KMeansSpec(
        name="flights",
        source="flights",
        features=["dep_delay", "distance", "hour"],
        k=4,
        window=Window(column="time_hour", lookback="1 month"),
    )
    february = pendulum.datetime(2013, 2, 1, tz="America/New_York")
    models = [fit(workspace.client, spec, until=february.add(months=month)) for month in range(12)]

    def roles(model):
        """The late, the long, the early and the evening flights."""
        delay, distance, hour = model.centroids.T
        late, long, early = delay.argmax(), distance.argmax(), hour.argmin()
        (evening,) = set(range(4)) - {late, long, early}
        return tuple(model.cluster_ids[index] for index in (late, long, early, evening))

    assert len(set(map(roles, models))) == 1
    assert all(model.published for model in models)
    months = workspace.query_column("SELECT count() FROM flights GROUP BY month ORDER BY month")
    assert [model.rows + model.skipped_rows for model in models] == months


@pytest.mark.parametrize(
    "settings",
    [
        {"features": ["x", "kind"], "outliers": "drop", "weight": "w"},
        {"features": ["v"], "distance": "cosine"},
        {"features": ["x", "v"], "distance": "manhattan", "missing": "fill"},
    ],
    ids=["new category", "cosine", "manhattan"],
)
def test_flows_agree_with_both_models_over_shards(sharded, settings):
    def fill(kinds, stretch):
        for index, node in enumerate(sharded.nodes):
            node.create_table("x Nullable(Float64), kind String, v Array(Float32), w Float64", "", name="data_local")
            node.execute_statements(
                f"INSERT INTO data_local SELECT nullIf(number % 50, 7) * {stretch}, toString(number % {kinds}), "
                f"[sin(number), cos(number * {stretch})], 1 + number % 3 FROM numbers({100 * index}, 100)"
            )
        sharded.create_distributed_table()
        return sharded.fit_model(k=3, moved_threshold=0.05, **settings)

    old, new = fill(kinds=2, stretch=1), fill(kinds=3, stretch=3)
    crossed = sharded.query_rows(f"SELECT {old.cluster_sql()}, {new.cluster_sql()} FROM data")
    assert {(flow.source, flow.target): flow.rows for flow in new.drift.flows} == Counter(
        pair for pair in crossed if pair[1] is not None
    )
