import re
import sqlite3
from functools import cache

import duckdb
import numpy as np
import pytest
from sklearn.tree import DecisionTreeClassifier

from airflow_kmeans import Feature, Registry
from airflow_kmeans.features.sample import Sample
from airflow_kmeans.model.explain import explain_model
from tests.model.builders import build_model
from tests.support.mixed_rows import POSITION
from tests.support.tables import generate_blobs

# `segment` is 0, 1 or 2. `jitter` is uniform in [0, 1), and independent of it.
GENERATED_ROWS = (
    "SELECT number AS id, number % 3 AS segment, cityHash64(number) % 100000 / 100000 AS jitter FROM numbers({})"
)


def create_table(workspace, columns, row_count=600):
    workspace.execute_statements(
        "CREATE OR REPLACE TABLE data ENGINE = MergeTree ORDER BY id AS "
        f"SELECT id, {columns} FROM ({GENERATED_ROWS.format(row_count)})"
    )


def query_labeled_rows(workspace, model):
    return workspace.client.query_df(f"SELECT *, {model.cluster_sql()} AS label FROM data WHERE label IS NOT NULL")


def sum_by_rule(model, query_row, weight="1"):
    """Return, for each rule, the weight in `labeled` of its hits, its matches, its cluster and all rows."""
    sums = [
        f"SUM(CASE WHEN {condition} THEN {weight} ELSE 0 END)"
        for rule in model.rules
        for is_member in [f"label = {rule.cluster_id}"]
        for condition in (f"{rule.sql} AND {is_member}", rule.sql, is_member, "1 = 1")
    ]
    select_list = ", ".join(f"{sum_sql} AS sum_{index}" for index, sum_sql in enumerate(sums))
    return np.array(query_row(f"SELECT {select_list} FROM labeled"), float).reshape(-1, 4)


def measure_rules(model, query_row, weight="1"):
    """Return each rule's precision and recall on the table `labeled`, and the share of it that the rules reproduce."""
    hits, *totals = sum_by_rule(model, query_row, weight).T
    measures = (hits / totals).T
    return measures[:, :2], measures[:, 2].sum()


def assert_rules_hold(workspace, model, *, engines=(), held_out_share=1 / 3, min_accuracy=0.98):
    """Assert the stated measures, up to their sampling error, in ClickHouse and on a copy of the rows in `engines`."""
    workspace.execute_statements(
        "CREATE OR REPLACE TABLE labeled ENGINE = Memory AS "
        f"SELECT *, {model.cluster_sql()} AS label FROM data WHERE label IS NOT NULL"
    )
    weight = model.spec.weight or "1"
    query_row = cache(lambda query: workspace.query_rows(query)[0])
    measures, accuracy = measure_rules(model, query_row, weight)
    for rule, measure, counts in zip(model.rules, measures, sum_by_rule(model, query_row)[:, 1:3], strict=True):
        standard_errors = np.sqrt(measure * (1 - measure) / (counts * held_out_share))
        assert (np.abs([rule.precision, rule.recall] - measure) <= 3 * standard_errors + 1e-9).all(), (rule, measure)
    assert accuracy >= min_accuracy
    assert {rule.cluster_id for rule in model.rules} == set(model.cluster_ids)
    match_count = " + ".join(f"ifNull({rule.sql}, 0)" for rule in model.rules)
    assert workspace.query_column(f"SELECT max({match_count}) FROM data") == [1]
    rows = workspace.client.query_df("SELECT * FROM labeled") if engines else None
    for engine in engines:
        connection = engine.connect(":memory:")
        if engine is duckdb:
            connection.register("labeled", rows)
        else:
            rows.to_sql("labeled", connection)
        actual, _ = measure_rules(model, lambda query, db=connection: db.execute(query).fetchone(), weight)
        np.testing.assert_allclose(actual, measures)
        connection.close()


BOTH = (duckdb, sqlite3)
LONGITUDE = re.escape("lon - 360 * FLOOR(lon / 360.0 + 0.5)")
NULL_SOMETIMES = "if(id % 10 = 0, NULL, {})"


@pytest.mark.parametrize(
    ("columns", "features", "settings", "engines", "expected_sql"),
    [
        ("segment * 10 + jitter AS spend", ["spend"], {}, BOTH, "spend >= 6 AND spend < 15"),
        ("toInt8(segment) - 1 AS visits", ["visits"], {}, BOTH, "visits >= 0 AND visits < 1"),
        ("(segment + 1) * 1e-7 + jitter * 1e-9 AS x", ["x"], {}, BOTH, "x < 0.00000015"),
        ("1e12 + segment AS x", ["x"], {"scaling": "none"}, BOTH, "x < 1000000000000.5"),
        ("exp(segment * 5 + jitter) AS x", [Feature(column="x", log=True)], {}, BOTH, r"x < \d+"),
        ("segment + jitter / 9 AS `order`", ["order"], {}, BOTH, '"order" < 0.6'),
        ('segment + jitter / 9 AS `Net "€"`', ['Net "€"'], {}, BOTH, '"Net ""€""" < 0.6'),
        ("segment AS a, 2 AS b", [Feature(expression="a * b -- note")], {}, BOTH, r"\(a \* b -- note\n\) < 1"),
        ("['DE', 'it''s', '100%'][segment + 1] AS land", ["land"], {}, BOTH, "land = 'it''s'|land = '100%'"),
        ("['a\\\\', 'b\\\\''', 'c\\\\n'][segment + 1] AS path", ["path"], {}, (), "path = .*"),
        ("segment * 7 AS zip", [Feature(column="zip", category=True)], {}, BOTH, "zip = (0|7|14)"),
        ("toBool(segment = 1) AS vip", ["vip"], {"k": 2}, BOTH, "vip = (TRUE|FALSE)"),
        (
            "if(segment = 2, toString(id % 8), ['a', 'b'][segment + 1]) AS plan",
            [Feature(column="plan", max_categories=2)],
            {},
            BOTH,
            r"plan NOT IN \('.', '.'\)",
        ),
        (
            "['a', 'b', NULL][segment + 1] AS plan",
            ["plan"],
            {"missing": "fill", "algorithm": "prototypes"},
            BOTH,
            r"\(plan NOT IN \('.', '.'\) OR plan IS NULL\)",
        ),
        (
            f"{NULL_SOMETIMES.format('toInt32(segment * 10)')} AS x",
            ["x"],
            {"missing": "fill"},
            BOTH,
            r"\(\(x >= 5 AND x < 15\) OR x IS NULL\)",
        ),
        ("if(id % 10 = 0, nan, segment * 10) AS x", ["x"], {"missing": "fill"}, (), r".* OR x <> x\)"),
        (f"{NULL_SOMETIMES.format('segment * 10')} AS x", ["x"], {}, BOTH, "x < 5"),
        ("if(id < 1, 1e9, segment * 10 + jitter) AS x", ["x"], {"outliers": "clip"}, BOTH, "x < 5"),
        ("toDate('2024-01-01') + segment * 100 + id % 40 AS day", ["day"], {}, BOTH, "day < '2024-03-01'"),
        (
            "toDateTime('2024-01-01 00:00:00', 'Asia/Kolkata') + segment * 7200 + id % 1800 AS seen",
            ["seen"],
            {},
            (),
            "seen < '2024-01-01 01:00:00'",
        ),
        (
            "toDateTime('2024-01-01 00:00:00') + id * 86400 + [7, 8, 20][segment + 1] * 3600 AS seen",
            [Feature(column="seen", cycle="day")],
            {},
            (duckdb,),
            r"EXTRACT\(HOUR FROM seen\) < 8",
        ),
        (
            "toDate('2024-01-01') + id * 7 + [0, 1, 6][segment + 1] AS day",
            [Feature(column="day", cycle="week")],
            {},
            (),
            r"toDayOfWeek\(day\) < 2",
        ),
        (
            "makeDate(2000 + id % 9, [1, 2, 200][segment + 1]) AS day",
            [Feature(column="day", cycle="year")],
            {},
            (duckdb,),
            r"dayOfYear\(day\) < 2",
        ),
        ("[12, 1, 6][segment + 1] AS month", [Feature(column="month", cycle=12)], {}, BOTH, "month % 12 < 1"),
        ("segment * 120 - 170 + jitter AS angle", [Feature(column="angle", cycle=360)], {}, (duckdb,), ".*FLOOR.*"),
        (
            "[170, -170, -170][segment + 1] + jitter AS lon, [10, 10, 40][segment + 1] + jitter AS lat",
            [POSITION],
            {},
            BOTH,
            f"{LONGITUDE} < 0 AND lat >= 30",
        ),
        ("[10, 280, 300][segment + 1] + jitter AS lon, jitter AS lat", [POSITION], {}, BOTH, f"{LONGITUDE} < -70"),
        (
            "[-200, 180, -20 + id % 2 * 360][segment + 1] AS lon, 0 AS lat",
            [POSITION],
            {},
            BOTH,
            f"{LONGITUDE} < -100",
        ),
        (
            f"segment * 20 + jitter AS lon, {NULL_SOMETIMES.format('jitter')} AS lat",
            [POSITION],
            {"missing": "fill"},
            BOTH,
            rf"{LONGITUDE} < 10 AND ABS\(lon\) <= 360 AND ABS\(lat\) <= 90",
        ),
        (
            "if(id % 10 = 0, -999, segment * 20 + jitter) AS lon, if(id % 10 = 1, nan, jitter) AS lat",
            [POSITION],
            {"missing": "fill"},
            (),
            r".* OR NOT \(ABS\(lon\) <= 360 AND ABS\(lat\) <= 90\)\)",
        ),
        (
            "segment * 10 + 1 AS spend, id % 10 > 0 AS orders",
            [Feature(expression="spend / orders")],
            {"missing": "fill"},
            (),
            r".* >= 1\d AND \(spend / orders\s*\) \* 0 = 0",
        ),
        (
            "if(segment = 0, map('toys', 1), map('food', toNullable(segment * 10), 'toys', 1)) AS basket",
            ["basket"],
            {},
            (),
            r"ifNull\(basket\['food'\], 0\) < 5",
        ),
        (
            f"(1, {NULL_SOMETIMES.format('segment * 10')}) AS pair",
            ["pair"],
            {"missing": "fill"},
            (),
            r".* OR tupleElement\(pair, 2\) IS NULL\)",
        ),
        (
            "[1, multiIf(id % 10 = 0, NULL, id % 10 = 1, nan, segment * 10)] AS v",
            ["v"],
            {"missing": "fill"},
            (),
            r".* OR v\[2\] IS NULL OR v\[2\] <> v\[2\]\)",
        ),
        (
            "if(segment = 0, 5, id % 11 + (id % 11 > 4) + segment * 100 - 100) AS x",
            ["x", Feature(column="x", category=True, max_categories=1, name="code")],
            {},
            BOTH,
            r"x < \d+ AND x (=|<>) 5",
        ),
        ("[['a'], ['a', 'b'], []][segment + 1] AS tags", ["tags"], {}, (), r".*NOT has\(tags, '.'\).*"),
        ("map('food', segment * 10, 'toys', 1) AS basket", ["basket"], {}, (), r"basket\['food'\] < 5"),
        ("(jitter, segment * 10) AS pair", ["pair"], {"scaling": "none"}, (), r"tupleElement\(pair, 2\) < 5"),
        ("if(id % 10 = 0, [], [jitter, segment * 10]) AS v", ["v"], {"missing": "fill"}, (), r"v\[2\] < 5 AND .*"),
    ],
)
def test_each_encoding_gives_sql_with_the_stated_measures(
    workspace, columns, features, settings, engines, expected_sql
):
    create_table(workspace, columns)
    model = workspace.fit_model(features, **{"k": 3} | settings)
    assert_rules_hold(workspace, model, engines=engines)
    assert any(re.fullmatch(expected_sql, rule.sql) for rule in model.rules), model.rules


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "gaussian"},
        {"algorithm": "ward"},
        {"algorithm": "prototypes"},
        {"distance": "manhattan"},
        {"size_max": 0.5},
    ],
    ids=str,
)
def test_each_algorithm_has_rules_and_importances(workspace, settings):
    create_table(workspace, "20 - segment * 10 + jitter AS x, ['a', 'b'][(segment = 1) + 1] AS plan")
    model = workspace.fit_model(["x", "plan"], k=3, **settings)
    assert_rules_hold(workspace, model)
    assert min(model.feature_importances.values()) > 0.1


def test_rules_reproduce_skewed_segments_as_well_as_a_tree_of_their_size(workspace):
    random = np.random.default_rng(0)
    orders = np.ceil(random.lognormal(1, 1, 12000))
    points = np.column_stack(
        [random.exponential(300 / orders).round(), orders, orders * random.lognormal(5, 0.7, 12000)]
    )
    features = workspace.create_points_table(points)
    model = workspace.fit_model(features, k=4)
    rows = query_labeled_rows(workspace, model)
    tree = DecisionTreeClassifier(max_leaf_nodes=len(model.rules)).fit(rows[features], rows.label)
    min_accuracy = tree.score(rows[features], rows.label) - 0.01
    assert_rules_hold(workspace, model, engines=BOTH, min_accuracy=min_accuracy)
    assert len(model.rules) <= 16
    thresholds = re.findall(r"[<=] ([\d.]+)", " ".join(rule.sql for rule in model.rules))
    assert max(len(threshold.replace(".", "").strip("0")) for threshold in thresholds) <= 3


def test_the_measures_are_not_those_of_the_rows_that_shaped_the_rules(workspace):
    """Two clusters in 30 independent dimensions have no good rule, but a tree finds one for its training rows."""
    features = workspace.create_points_table(np.random.default_rng(0).standard_normal((150, 30)))
    model = workspace.fit_model(features, k=2)
    rows = query_labeled_rows(workspace, model)
    with duckdb.connect() as connection:
        connection.register("labeled", rows)
        measures, _ = measure_rules(model, lambda query: connection.execute(query).fetchone())
    assert sum(rule.recall for rule in model.rules) < measures[:, 1].sum() - 0.1


def test_a_sampled_source_gives_the_measures_of_all_rows(workspace):
    """A third of the rows are one point, and 40 rows are a cluster."""
    x = "multiIf(id < 40, 500 + jitter, segment = 0, 0, jitter * 4 + id * 1e-9)"
    create_table(workspace, f"{x} AS x, if(segment = 0, 0, cityHash64(id, 1) % 1000 / 250) AS y", 300_000)
    model = workspace.fit_model(["x", "y"], k=4, scaling="none")
    assert min(model.sizes) == 40
    assert_rules_hold(workspace, model, held_out_share=0.1, min_accuracy=0.93)


def test_the_measures_count_weight(workspace):
    points, _ = generate_blobs(9000, [[0, 0], [2, 2]])
    features = workspace.create_points_table(points, weights=np.where(points[:, 0] > points[:, 1], 20, 1))
    assert_rules_hold(
        workspace, workspace.fit_model(features, k=2, weight="w"), held_out_share=1 / 6, min_accuracy=0.93
    )


def test_rules_are_stored_and_follow_the_ids_and_stay_while_the_clusters_do(workspace):
    centers = np.array([[0, 0], [6, 3], [12, 0]])
    features = workspace.create_points_table(generate_blobs(3000, centers[1:])[0])
    workspace.fit_model(features, k=2)
    workspace.create_points_table(generate_blobs(4000, centers, spread=1.3)[0])
    first = workspace.fit_model(features, k=3)
    assert first.centroids[:, 0].argsort().tolist() == [2, 0, 1]
    assert_rules_hold(workspace, first, min_accuracy=0.96)
    stored = Registry(workspace.client, workspace.database).load("model", first.version)
    assert (stored.rules, stored.feature_importances) == (first.rules, first.feature_importances)

    workspace.create_points_table(generate_blobs(4000, centers, spread=1.3, seed=1)[0])
    second = workspace.fit_model(features, k=3)
    assert second.clusters_kept
    assert {(rule.cluster_id, rule.sql) for rule in second.rules} == {
        (rule.cluster_id, rule.sql) for rule in first.rules
    }
    assert [rule.precision for rule in second.rules] != [rule.precision for rule in first.rules]


def test_a_time_zone_that_python_lacks_leaves_the_other_features_their_rules(workspace):
    create_table(workspace, "segment * 10 AS x, toDateTime(segment, 'Fixed/UTC+05:30:00') AS seen")
    model = workspace.fit_model(["seen", "x"], k=3)
    assert {rule.sql for rule in model.rules} == {"x < 5", "x >= 5 AND x < 15", "x >= 15"}


def test_kept_clusters_get_new_rules_once_one_matches_no_row():
    points = np.repeat([0.0, 1, 10, 11], 30)[:, None]
    sample, labels = Sample(points, np.ones(120)), np.repeat([0, 1], 60)
    model = explain_model(build_model([0.5, 10.5]), sample, lambda: labels)
    stale = model.replace(rules=[model.rules[0], model.rules[1].replace(intervals={"x0": (50, np.inf)})])
    assert explain_model(model, sample, lambda: labels, stale).rules == model.rules


@pytest.mark.parametrize(
    ("width", "settings"), [(20, {"k": 2}), (3, {"k": 2, "distance": "cosine"}), (3, {"k": 51})], ids=str
)
def test_embeddings_and_many_clusters_have_no_rules(workspace, width, settings):
    features = workspace.create_points_table(generate_blobs(200, 9 * np.eye(width)[:2])[0], packed=True)
    model = workspace.fit_model(features, **settings)
    assert (model.rules, model.feature_importances) == ([], {"vector": 1})
