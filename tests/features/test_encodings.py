import re
from collections import Counter
from datetime import UTC, datetime

import numpy as np
import pytest
from sklearn.preprocessing import OneHotEncoder

from airflow_kmeans import Feature, KMeansError
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.settings import append_settings
from airflow_kmeans.features.inputs import build_input_sql
from airflow_kmeans.scans.preparation import SourceProfiler
from airflow_kmeans.scans.source import open_training_source
from tests.support import reference
from tests.support.points import assert_model_describes, query_scaled_points
from tests.support.tables import generate_blobs

READS = [{"execution": {"read": read}} for read in ("snapshot", "in_place")]
INTEGERS = [f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64, 128, 256)]
NUMBERS = [
    *INTEGERS,
    *("Float32", "Float64", "BFloat16", "Decimal(9, 2)", "Decimal(38, 10)", "Decimal(76, 3)"),
    *("Nullable(Int64)", "LowCardinality(UInt32)", "LowCardinality(Nullable(Float32))"),
]
VALUES = np.array([0, 1, 3, 7, 90, 100, 101, 120.0])


def create_data_table(workspace, columns, rows=8):
    """The columns are SQL over `id` and `n`, which runs through VALUES."""
    select_list = ", ".join(f"{expression} AS {name}" for name, expression in columns.items())
    workspace.execute_statements(
        f"CREATE TABLE data ENGINE = MergeTree ORDER BY id AS WITH {VALUES.astype(int).tolist()}[id + 1] AS n "
        f"SELECT number AS id, {select_list} FROM numbers({rows}) "
        "SETTINGS allow_suspicious_low_cardinality_types = 1"
    )
    return list(columns)


@pytest.mark.parametrize("read", READS)
def test_every_number_type_is_read_alone_in_arrays_and_in_tuples(workspace, read):
    columns = {f"s{i}": f"CAST(n, '{column_type}')" for i, column_type in enumerate(NUMBERS)}
    columns |= {f"a{i}": f"CAST([n, n], 'Array({column_type})')" for i, column_type in enumerate(NUMBERS)}
    columns |= {
        "unnamed": f"tuple({', '.join(f'a{i}[1]' for i in range(len(NUMBERS)))})",
        "named": "CAST((n, n), 'Tuple(`x, y` Decimal(9, 2), z Nullable(UInt8))')",
        "place": "CAST((n, n), 'Point')",
        "total": "CAST(n, 'SimpleAggregateFunction(sum, UInt64)')",
        "flags": "[n > 50 ? true : false]",
    }
    model = workspace.fit_model(create_data_table(workspace, columns), k=2, scaling="none", id_column="id", **read)

    points = np.column_stack([*[VALUES] * (4 * len(NUMBERS) + 5), VALUES > 50])
    assert_model_describes(workspace, model, points)
    np.testing.assert_allclose(model.centroids, [points[:4].mean(axis=0), points[4:].mean(axis=0)])
    assert {"named.x, y", "named.z", "unnamed.1", "a0[2]"} < set(model.dimensions)


@pytest.mark.parametrize("read", READS)
def test_times_are_seconds(workspace, read):
    columns = {
        "date": "toDate('2024-01-01') + n",
        "old": "toDate32('1950-01-01') + n",
        "moment": "toDateTime(1700000000 + n, 'Asia/Tokyo')",
        "fine": "toNullable(toDateTime64(1700000000 + n / 4, 3, 'UTC'))",
        "clock": "CAST(n * 60, 'Time')",
        "fine_clock": "CAST(n / 4, 'Time64(3)')",
    }
    model = workspace.fit_model(create_data_table(workspace, columns), k=2, id_column="id", **read)

    starts = [datetime(year, 1, 1, tzinfo=UTC).timestamp() for year in (2024, 1950)]
    seconds = VALUES[:, None] * [86400, 86400, 1, 0.25, 60, 0.25] + [*starts, 1.7e9, 1.7e9, 0, 0]
    assert_model_describes(workspace, model, reference.standardize_points(seconds))
    np.testing.assert_allclose(model.centroids[0], seconds[:4].mean(axis=0), rtol=1e-12)
    descriptions = model.space.describe(model.centroids[0])
    assert (descriptions["old"], descriptions["clock"]) == ("1950-01-03 18:00 UTC", "00:02")


def test_a_cycle_is_a_point_on_a_circle_in_the_columns_own_time_zone(workspace):
    monday = "toDateTime('2024-01-01 00:00:00', 'Asia/Tokyo')"
    create_data_table(
        workspace,
        {"at": f"{monday} + n * 3600", "day": "toDate32('2024-01-01') + n", "x": "n", "t": "CAST(n * 60, 'Time')"},
    )
    turns = {
        ("at", "day"): VALUES / 24,
        ("at", "week"): VALUES / 168,
        ("at", "year"): VALUES / 24 / 365.25,
        ("day", "week"): VALUES / 7,
        ("day", "year"): VALUES / 365.25,
        ("t", "day"): VALUES / 1440,
        ("x", 360): VALUES / 360,
    }
    model = workspace.fit_model(
        [Feature(column=column, cycle=cycle, name=f"{column} {cycle}") for column, cycle in turns], k=3
    )
    angles = 2 * np.pi * np.array(list(turns.values()))
    assert_model_describes(workspace, model, np.column_stack([f(angle) for angle in angles for f in (np.cos, np.sin)]))


@pytest.mark.parametrize("column_type", ["DateTime", "Nullable(DateTime64(3))", "LowCardinality(Nullable(DateTime))"])
def test_a_cycle_means_the_same_in_any_readers_session(workspace, column_type):
    create_data_table(workspace, {"at": f"CAST(toDateTime([1, 2, 13, 14][id % 4 + 1] * 3600), '{column_type}')"})
    model = workspace.fit_model([Feature(column="at", cycle="day")], k=2)
    for zone in ("Asia/Tokyo", "America/Denver"):
        settings = Connection(workspace.client).filter_supported_settings(
            {"session_timezone": zone, "sql_compatible_division_for_integers": 1}
        )
        query = append_settings(f"SELECT {model.cluster_sql()} FROM data ORDER BY id", settings)
        assert workspace.query_column(query) == workspace.predict_clusters(model)
    assert model.sizes == [4, 4]


def test_late_evening_lies_beside_midnight(workspace):
    hours = (23, 0, 1, 11, 12, 13)
    workspace.create_table(
        "id UInt8, at DateTime('UTC')", ", ".join(f"({i}, {hour * 3600})" for i, hour in enumerate(hours))
    )
    model = workspace.fit_model([Feature(column="at", cycle="day")], k=2)
    assert workspace.predict_clusters(model) == [1, 1, 1, 0, 0, 0]
    assert [model.space.describe(centroid)["at"] for centroid in model.centroids] == ["12:00", "00:00"]


@pytest.mark.parametrize("read", READS)
def test_categories_are_one_hot_and_unscaled_beside_scaled_numbers(workspace, read):
    word = "['it\\'s', 'b\\\\', '{x}%s'][id % 3 + 1]"
    columns = {
        "text": word,
        "low": f"toLowCardinality(toNullable({word}))",
        "fixed": f"toFixedString({word}, 6)",
        "choice": "CAST(id % 2, 'Enum8(\\'no\\' = 0, \\'yes (really)\\' = 1)')",
        "code": "id % 2",
        "x": "n",
    }
    *texts, _, _ = create_data_table(workspace, columns)
    model = workspace.fit_model([*texts, Feature(column="code", category=True), "x"], k=3, id_column="id", **read)

    words = np.array(["it's", "b\\", "{x}%s"])[np.arange(8) % 3]
    categories = [words] * 3 + [np.arange(8) % 2] * 2
    one_hot = [
        np.c_[OneHotEncoder(sparse_output=False).fit_transform(values[:, None]), np.zeros(8)] for values in categories
    ]
    assert_model_describes(workspace, model, np.column_stack([*one_hot, reference.standardize_points(VALUES)]))
    assert model.dimensions[8:12] == ["fixed = b\\", "fixed = it's", "fixed = {x}%s", "fixed = (other)"]


def test_rare_surplus_unreadable_and_unseen_values_are_pooled(workspace):
    value = "multiIf(id < 900, 'a', id < 1500, 'b', id < 1600, 'c', id < 1800, '(other)', id < 1999, '\\xff', 'rare')"
    create_data_table(workspace, {"few": value, "all": value}, rows=2000)
    model = workspace.fit_model([Feature(column="few", max_categories=2), "all"], k=2)

    assert [encoding.values for encoding in model.space.encodings] == [("a", "b"), ("a", "b", "c")]
    workspace.create_table(
        "id UInt8, few Nullable(String), all String", "(1, 'c', 'rare'), (2, 'new', ''), (3, NULL, 'a')", "new"
    )
    np.testing.assert_array_equal(
        query_scaled_points(workspace, model, "new"), [[0, 0, 1, 0, 0, 0, 1]] * 2 + [[np.nan] * 7]
    )


@pytest.mark.parametrize(("missing", "null_becomes"), [("skip", np.nan), ("fill", 1)])
def test_many_values_are_pooled_and_filled_as_few_are(workspace, missing, null_becomes):
    create_data_table(workspace, {"c": "toLowCardinality(if(id % 32 = 31, NULL, char(65 + id % 32)))"}, rows=64)
    model = workspace.fit_model([Feature(column="c", max_categories=30)], k=2, missing=missing, id_column="id")
    one_hot = np.vstack([np.eye(31), np.eye(31)[30] * null_becomes] * 2)
    np.testing.assert_array_equal(query_scaled_points(workspace, model), one_hot)
    assert model.dimensions[::30] == ["c = A", "c = (other)"]


@pytest.mark.parametrize("read", READS)
def test_a_bool_is_a_category_and_is_read_from_numbers_and_text_too(workspace, read):
    create_data_table(workspace, {"flag": "CAST(if(id = 7, NULL, n > 50), 'Nullable(Bool)')", "x": "n"})
    model = workspace.fit_model(["flag", "x"], k=2, id_column="id", **read)
    x = np.r_[reference.standardize_points(VALUES[:7]), np.nan]
    assert_model_describes(workspace, model, np.c_[VALUES < 50, VALUES > 50, np.zeros(8), x])
    assert [model.space.describe(centroid)["flag"] for centroid in model.centroids] == ["true (100%)", "false (100%)"]
    for other in ("toUInt8(flag)", "toString(flag)"):
        assert workspace.predict_clusters(
            model, f"(SELECT id, x, {other} AS flag FROM data)"
        ) == workspace.predict_clusters(model)


@pytest.mark.parametrize(
    ("column_type", "max_categories"),
    [("LowCardinality(String)", 2), ("Nullable(String)", 20), ("Nullable(String)", 70)],
)
def test_tags_are_one_for_each_tag_that_a_row_has(workspace, column_type, max_categories):
    random = np.random.default_rng(0)
    chances = 1 / np.arange(5, 85)
    rows = [
        [f"t'{tag}" for tag in random.choice(80, random.integers(6), p=chances / chances.sum())] for _ in range(400)
    ]
    workspace.create_table(f"id UInt16, tags Array({column_type})", "")
    nulls = [None] * ("Nullable" in column_type)
    workspace.client.insert("data", [(i, row + nulls) for i, row in enumerate(rows)], settings={"async_insert": 0})
    model = workspace.fit_model([Feature(column="tags", max_categories=max_categories)], k=3, id_column="id")

    counts = Counter(tag for row in rows for tag in set(row))
    common = sorted(sorted(counts, key=lambda tag: (-counts[tag], tag))[:max_categories])
    assert model.dimensions == [f"tags has {tag}" for tag in (*common, "(other)")]
    one_hot = [[*(tag in row for tag in common), bool(set(row) - set(common))] for row in rows]
    assert_model_describes(workspace, model, np.array(one_hot, float))


@pytest.mark.parametrize(
    "column_type", ["Map(LowCardinality(String), Decimal(9, 2))", "Map(UInt16, Nullable(Float32))"]
)
def test_a_map_has_a_scaled_dimension_for_each_common_key(workspace, column_type):
    pairs = "multiIf(id = 0, map('9', 5), id % 2, map('1', n, '20', id), map('1', n))"
    create_data_table(workspace, {"spend": f"CAST({pairs}, '{column_type}')"})
    model = workspace.fit_model([Feature(column="spend", max_categories=2)], k=2, id_column="id")
    assert_model_describes(
        workspace, model, reference.standardize_points(np.c_[VALUES, np.arange(8) * (np.arange(8) % 2)])
    )
    assert model.dimensions == ["spend[1]", "spend[20]"]
    assert model.space.describe(np.array([1, -2.75])) == {"spend": "20: -2.75, 1: 1"}
    assert model.warnings[0].startswith("Only the 2 commonest of the 3 keys of 'spend'")


@pytest.mark.parametrize(("element", "read"), [("BFloat16", READS[0]), ("Float64", READS[1])])
def test_a_qbit_is_an_array(workspace, element, read):
    if not workspace.client.min_version("26.7"):
        pytest.skip("Older releases cannot read a QBit as an array.")
    create_data_table(workspace, {"v": f"CAST(CAST([n, id, 1], 'Array({element})'), 'QBit({element}, 3)')"})
    model = workspace.fit_model(["v"], k=2, id_column="id", **read)
    assert_model_describes(workspace, model, np.c_[VALUES, np.arange(8), np.ones(8)])


def test_codes_stand_for_thousands_of_values_and_carry_over_by_value(workspace):
    def learn_space(rows):
        db, spec = (
            Connection(workspace.client),
            workspace.build_spec(features, algorithm="prototypes", where=rows, missing="fill"),
        )
        source = open_training_source(db, spec, None)
        profiler = SourceProfiler(db, source, spec)
        return profiler.learn_space(profiler.profile_features(profiler.detect_encodings(None), None, None))[0].space

    create_data_table(
        workspace, {"city": "nullIf(toString(1000 + id % 3000), '1002')", "flag": "id % 2 ? true : false"}, 6000
    )
    features = [Feature(column="city", weight=3), "flag", "id"]
    old, new = learn_space("1"), learn_space("id % 3000 != 0")
    assert (new.dimensions, new.is_code.tolist()) == (["city", "flag", "id"], [True, True, False])
    before, after = (
        np.array(workspace.query_column(f"SELECT {space.build_point(build_input_sql).array} FROM data ORDER BY id"))
        for space in (old, new)
    )
    assert after[:4, :2].tolist() == [[-1, 0], [0, 1], [2998, 0], [1, 1]]
    np.testing.assert_allclose(new.convert_from_space(before, old), after, atol=1e-12)
    assert new.describe(new.to_source_units(after[2999])) == {"city": "3999", "flag": "true", "id": "2,999"}


def test_numbers_are_described_without_float_noise(workspace):
    model = workspace.fit_model(
        workspace.create_points_table([[0, 57], [0, 57], [0, 57], [0.1, 999.99], [0.7, 999.99], [0.1, 999.99]]), k=3
    )
    assert [list(model.space.describe(centroid * (1 - 1e-15) - 1e-17).values()) for centroid in model.centroids] == [
        ["0", "57"],
        ["0.1", "1,000"],
        ["0.7", "1,000"],
    ]


def test_numbers_held_as_text_get_a_warning_unless_declared_as_categories(workspace):
    create_data_table(workspace, {"price": "toString(id % 3 + 0.5)", "zip": "toString(id % 2)"})
    (warning,) = workspace.fit_model(["price", Feature(column="zip", category=True)], k=2).warnings
    assert warning.startswith("'price' holds numbers as text")


def test_a_column_with_too_many_values_is_refused_without_reading_all_rows(workspace):
    workspace.execute_statements("CREATE VIEW data AS SELECT toString(number % 20000) AS code FROM numbers(1e15)")
    with pytest.raises(KMeansError, match="over 10,000 different values"):
        workspace.fit_model(["code"], k=2, execution={"read": "in_place"})


def test_features_that_cannot_be_clustered_are_refused_with_advice(workspace):
    columns = {
        "key": "concat('order-', toString(id))",
        "uuid": "generateUUIDv4()",
        "nested": "[['a']]",
        "state": "initializeAggregation('sumState', id)",
        "pair": "(1, 'a')",
        "lookup": "map('a', 'b')",
        "word": "'a'",
        "x": "id",
        "day": "today()",
        "nothing": "CAST(NULL, 'Nullable(Float64)')",
        "no_word": "CAST(NULL, 'Nullable(String)')",
        "empty": "CAST([], 'Array(Float64)')",
        "huge": "id * 1e200",
    }
    create_data_table(workspace, columns, rows=30)
    expected_errors = {
        "key": "30 different values in 30 rows, so it looks like an id .* id_column",
        "uuid": "UUID, so it looks like an id.* id_column",
        "nested": r"Array\(Array\(String\)\), which cannot be clustered",
        "state": "a partial aggregate and not a value. Merge the states",
        Feature(column="state", category=True): "a partial aggregate",
        "pair": "cannot be clustered",
        "lookup": "cannot be clustered",
        "nothing": "30 have a missing 'nothing'",
        "no_word": "30 have a missing 'no_word'",
        "empty": "any number in the array 'empty'",
        "huge": "'huge' are too large",
        Feature(column="word", log=True): "log needs numbers",
        Feature(column="x", cycle="day"): "no cycle 'day'",
        Feature(column="day", cycle="day"): "no cycle 'day'",
        Feature(column="word", cycle=7): "no cycle 7",
    }
    for feature, message in expected_errors.items():
        with pytest.raises(KMeansError, match=message):
            workspace.fit_model([feature, "id"], k=2)


@pytest.mark.parametrize("settings", [*READS, {"missing": "fill"}, {"distance": "cosine", "outliers": "clip"}])
def test_ragged_vectors_are_an_error_that_names_both_lengths(workspace, settings):
    workspace.create_table("v Array(Float64)", "([1, 2]), ([3, 4, 9])")
    with pytest.raises(KMeansError, match="'v' has 2 numbers in some rows and 3 in others"):
        workspace.fit_model(["v"], k=1, **settings)


def test_an_array_of_another_length_gets_no_cluster_in_prediction(workspace):
    workspace.create_table(
        "id UInt8, v Array(Nullable(Float32))", "(1, [1, 2]), (2, []), (3, [8, 9]), (4, [NULL, 1]), (5, [9, 9])"
    )
    model = workspace.fit_model(["v"], k=2)
    workspace.execute_statements("INSERT INTO data SETTINGS async_insert = 0 VALUES (6, [1]), (7, [1, 2, 3])")
    assert (model.skipped_rows, workspace.predict_clusters(model)) == (2, [0, None, 1, None, 1, None, None])


@pytest.mark.parametrize("read", READS)
def test_odd_column_names_work_as_any_other(workspace, read):
    names = ["fare amount", "цена", "a`b", "{x}", "%s", "k", "cluster", "{y:UInt8}", "a.b", "back\\slash", "point"]
    quoted = ["`" + re.sub(r"([`\\])", r"\\\1", name) + "`" for name in names]
    columns = {name: f"n * {i + 1} + id % {i + 2}" for i, name in enumerate(quoted)}
    create_data_table(workspace, columns | {"`row id`": "id", "`{w}`": "1"})
    features = [*names, Feature(expression="`{x}` + `%s` -- a sum")]
    model = workspace.fit_model(
        features, k=2, id_column="row id", weight="{w}", outliers="clip", missing="fill", **read
    )

    points = np.column_stack([VALUES * (i + 1) + np.arange(8) % (i + 2) for i in range(len(names))])
    assert_model_describes(workspace, model, reference.standardize_points(np.c_[points, points[:, 3] + points[:, 4]]))
    assert model.dimensions[:-1] == names


def test_hundreds_of_columns_and_categories_keep_the_queries_short(workspace):
    points, _ = generate_blobs(600, np.random.default_rng(0).normal(size=(3, 300)))
    features = workspace.create_points_table(points)
    many = Feature(expression="toString(id % 256)", max_categories=256, category=True)
    model = workspace.fit_model(
        [Feature(column="x0", log=True), *features[1:], many], k=3, outliers="clip", id_column="id"
    )

    points[:, 0] = reference.apply_log(points[:, 0])
    one_hot = OneHotEncoder(sparse_output=False).fit_transform((np.arange(600) % 256).astype(str)[:, None])
    assert_model_describes(
        workspace, model, np.column_stack([reference.standardize_points(points), one_hot, np.zeros(600)])
    )
    assert len(model.cluster_sql()) < 100_000


def test_prediction_for_a_fully_prepared_embedding_fits_an_ordinary_query(workspace):
    points, truth = generate_blobs(40, np.random.default_rng(0).normal(size=(2, 1536)))
    settings = {"distance": "cosine", "scaling": "standard", "outliers": "clip", "missing": "fill"}
    model = workspace.fit_model(workspace.create_points_table(points, packed=True), k=2, **settings)
    assert workspace.predict_clusters(model) in (truth.tolist(), (1 - truth).tolist())


@pytest.mark.parametrize(
    ("length", "k", "message"),
    [(4097, 2, "4,097 dimensions, and the limit is 4,096"), (4096, 4096, "K of 1024 or less")],
)
def test_limits_are_checked_before_the_rows_are_read(workspace, length, k, message):
    workspace.execute_statements(
        f"CREATE VIEW data AS SELECT range({length}) AS v FROM numbers(1e15) SETTINGS max_block_size = 1"
    )
    with pytest.raises(KMeansError, match=message):
        workspace.fit_model(["v"], k=k, execution={"max_execution_time": 5})  # or a failure would fill the disk
