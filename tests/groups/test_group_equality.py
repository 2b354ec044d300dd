"""Each group's model and labels equal those of a plain fit on its rows."""

import itertools
import uuid
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_kmeans import Feature, GeoPoint, StartRows, fit, fit_groups
from airflow_kmeans.features import sampling
from tests.support.tables import assert_same_model

COLUMNS = "id UInt32, store UInt8, x Nullable(Float64), spend Float64, kind String, vector Array(Float32), w UInt8"
ALGORITHMS = {
    "kmeans": {},
    "cosine": {"distance": "cosine"},
    "manhattan": {"distance": "manhattan"},
    "gaussian": {"algorithm": "gaussian"},
    "prototypes": {"algorithm": "prototypes"},
    "ward": {"algorithm": "ward"},
}
SETTINGS = st.fixed_dictionaries(
    {
        "features": st.sampled_from(
            [["x", "spend", "kind"], ["x", "vector"], [Feature(column="spend", log=True), "x"]]
        ),
        "k": st.sampled_from([2, 3, (2, 3)]),
        "weight": st.sampled_from([None, "w"]),
        "missing": st.sampled_from(["skip", "fill"]),
        "outliers": st.sampled_from(["keep", "clip", "drop"]),
        "scaling": st.sampled_from([None, "minmax", "robust"]),
    }
)
SIZES = st.lists(st.integers(15, 150), min_size=2, max_size=3)


def generate_rows(sizes, seed):
    """Return rows with NULLs, duplicates and a long tail. Each store has its own units and its own vector length."""
    random = np.random.default_rng(seed)
    ids = itertools.count()
    rows = []
    for store, size in enumerate(sizes):
        for segment in random.integers(3, size=size).tolist():
            x = "NULL" if random.random() < 0.05 else (store + 1) * (5 * segment + random.normal())
            spend = np.exp(3 + segment + random.normal(0, 0.1 + store))
            vector = (segment + random.normal(size=2 + store // 2)).tolist()
            values = (
                f"{store}, {x}, {spend}, '{'abcd'[segment + random.integers(2)]}', {vector}, {random.integers(1, 4)}"
            )
            rows += [f"({next(ids)}, {values})" for _ in range(1 + (random.random() < 0.1))]
    return rows


def assert_groups_equal_plain_fits(grouped, plain, options, shards=()):
    """Compare the family on the table `data` of `grouped` with plain fits on that of `plain`."""
    name = options["name"]
    models = fit_groups(grouped.client, grouped.build_spec(**options), by="store", shards=shards)
    assert list(models) == plain.query_column("SELECT toString(store) FROM data GROUP BY store ORDER BY store")
    for store, model in models.items():
        expected = fit(
            plain.client, plain.build_spec(**options | {"name": f"{name}_{store}", "where": f"store = {store}"})
        )
        assert_same_model(model, expected)
        for field in ("dimensions", "skipped_rows", "published", "clusters_kept", "version"):
            assert getattr(model, field) == getattr(expected, field), field
        np.testing.assert_allclose(model.outlier_distances, expected.outlier_distances, atol=1e-7)
        select = "SELECT id, cluster, distance FROM"
        np.testing.assert_allclose(
            grouped.query_rows(f"{select} kmeans_group_labels_{name} WHERE store = {store} ORDER BY id"),
            plain.query_rows(f"{select} kmeans_current_labels_{name}_{store} ORDER BY id"),
            atol=1e-7,
        )


def build_options(algorithm, drawn):
    return {"name": f"m{uuid.uuid4().hex}", "id_column": "id", **ALGORITHMS[algorithm], **drawn}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_group_equals_a_plain_fit(workspace, algorithm):
    @settings(max_examples=6 if algorithm == "kmeans" else 2)
    @given(SIZES, st.integers(0, 2**32), SETTINGS)
    def check_property(sizes, seed, drawn):
        workspace.create_table(COLUMNS, ", ".join(generate_rows(sizes, seed)))
        assert_groups_equal_plain_fits(workspace, workspace, build_options(algorithm, drawn))

    check_property()


@pytest.mark.parametrize(
    "options",
    [
        {"features": [GeoPoint(longitude="x", latitude="w")], "k": 2},
        {"features": ["x", "spend"], "k": 2, "size_min": 0.45, "tiers": "origin"},
        {
            "features": ["x", "spend"],
            "init": StartRows(where="id IN (2, 3, 100, 101)"),
            "profile": {"columns": ["kind"]},
        },
    ],
)
def test_each_group_equals_a_plain_fit_under_rarer_settings(workspace, options):
    workspace.create_table(COLUMNS, ", ".join(generate_rows([60, 70], 0)))
    assert_groups_equal_plain_fits(workspace, workspace, build_options("kmeans", options))


def test_each_group_has_the_daily_totals_of_a_plain_fit(workspace):
    workspace.create_table(
        f"{COLUMNS}, day Date MATERIALIZED toDate('2024-01-01') + id % 9", ", ".join(generate_rows([200, 300], 0))
    )
    spec = workspace.build_spec(["x", "spend"], k=2, window={"column": "day", "lookback": "8 days"})
    until = datetime(2024, 1, 9, tzinfo=UTC)
    days = fit_groups(workspace.client, spec, by="store", until=until)["1"].batch.days
    expected = fit(workspace.client, spec.replace(where="store = 1"), until=until).batch.days
    assert expected
    assert days == expected


def test_a_refit_of_each_group_equals_a_plain_refit(workspace):
    options = build_options("kmeans", {"features": ["x", "spend", "kind"], "k": 3})
    for seed in range(2):
        workspace.create_table(COLUMNS, ", ".join(generate_rows([120, 150], seed)))
        assert_groups_equal_plain_fits(workspace, workspace, options)


def test_sampled_and_large_groups_among_small_ones_equal_plain_fits(workspace, monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_SAMPLE_SIZE", 300)
    monkeypatch.setattr(sampling, "_MAX_FETCHED_ROWS", 1400)
    workspace.create_table(COLUMNS, ", ".join(generate_rows([40, 500, 2000, 30], 0)))
    assert_groups_equal_plain_fits(workspace, workspace, build_options("kmeans", {"features": ["x", "spend"], "k": 3}))


@pytest.mark.parametrize(
    ("algorithm", "connected"),
    [
        ("kmeans", True),
        ("kmeans", False),
        *(pytest.param(algorithm, True, marks=pytest.mark.slow) for algorithm in list(ALGORITHMS)[1:]),
    ],
)
def test_each_group_on_shards_equals_a_plain_fit_on_one_server(workspace, sharded, algorithm, connected):
    @settings(max_examples=2)
    @given(SIZES, st.integers(0, 2**32), SETTINGS)
    def check_property(sizes, seed, drawn):
        rows = generate_rows(sizes, seed)
        workspace.create_table(COLUMNS, ", ".join(rows))
        for index, node in enumerate(sharded.nodes):
            node.create_table(COLUMNS, ", ".join(rows[index :: len(sharded.nodes)]), "data_local")
        sharded.create_distributed_table("data")
        shards = sharded.clients if connected else ()
        assert_groups_equal_plain_fits(sharded, workspace, build_options(algorithm, drawn), shards)
        assert not sharded.list_scratch_tables()

    check_property()
