"""The profile scan against NumPy, and its sample under every way of reading the same rows."""

import logging
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest

from airflow_kmeans import Feature
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.features.profile import TableProfile
from airflow_kmeans.features.profile_columns import build_raw_columns
from airflow_kmeans.features.sampling import FREQUENT_SHARE, Sampler, SamplingPlan, thin_rows
from airflow_kmeans.scans.preparation import SourceProfiler
from airflow_kmeans.scans.profile import ProfileRequest, profile_source, scan_profile
from airflow_kmeans.scans.row_reader import RowReader
from airflow_kmeans.scans.source import open_training_source
from airflow_kmeans.spec import Execution

ROW_COUNT, SAMPLE_SIZE = 30_000, 600
UNIFORM = "(cityHash64(id) % 1000003) / 1000003"
#: The pilot reads the ids from 595 to 3,155 of each 3,750. SQL for the column `x`, and the settings of the spec.
CASES = {
    "long tail": (f"exp(8 * {UNIFORM})", {}),
    "placeholder": (f"if(id % 3 = 0, 0, {UNIFORM})", {}),
    "placeholder in one range": (f"if(id < 100, 0.5, {UNIFORM})", {}),
    "low cardinality": ("id % 50", {}),
    "low cardinality in the pilot only": (f"if(id % 3750 BETWEEN 500 AND 3250, id % 5, 4 * {UNIFORM})", {}),
    "variance in the pilot only": (f"({UNIFORM} - 0.5) / if(id % 3750 BETWEEN 600 AND 3150, 1, 1000)", {}),
    "weights": (UNIFORM, {"weight": "w"}),
    "fill": (f"if(id % 7 = 0, NULL, {UNIFORM})", {"missing": "fill"}),
    "category": ("if(id % 7 = 0, NULL, toString(id % 9))", {"features": ["x", "id"]}),
    "tags": ("arrayMap(i -> toString(cityHash64(id, i) % 40), range(id % 5))", {}),
    "map": (f"map(toString(id % 3), {UNIFORM}, 'all', 1)", {}),
    "wide Float32": ("arrayMap(i -> toFloat32(cityHash64(id, i) % 1000), range(96))", {}),
    "selective filter": (UNIFORM, {"where": "id % 8 = 0"}),
}


def create_table(workspace, column, name="data", order="id", part_count=1):
    workspace.execute_statements(
        f"CREATE TABLE {name} ENGINE = MergeTree PARTITION BY id % {part_count} ORDER BY {order} "
        f"SETTINGS allow_nullable_key = 1 AS SELECT number AS id, id % 4 AS w, {column} AS x FROM numbers({ROW_COUNT})"
    )


def open_reader(workspace, table="data", thread_count=1, **settings):
    """Return a reader of `table`, and a sampler for `SAMPLE_SIZE` rows."""
    spec = workspace.build_spec(**{"features": ["x"], "k": 2, "source": table} | settings)
    db = Connection(workspace.client).with_limits(Execution(max_threads=thread_count))
    source = open_training_source(db, spec, None)
    encodings = SourceProfiler(db, source, spec).detect_encodings(None)
    columns = build_raw_columns(encodings, spec, source.read, source.read_weight(spec.weight), arrays_as_bytes=False)
    sampler = replace(Sampler.for_spec(spec, encodings, 2), size=SAMPLE_SIZE, max_fetched_rows=5 * SAMPLE_SIZE)
    return RowReader(db, source, columns), sampler


def draw_sample(reader, sampler):
    return profile_source(reader.db, reader.source, reader.columns, sampler, reader.seed)[1]


def compute_expected_sample(reader, sampler):
    """Fetch every row, and apply the exact plan in the worker."""
    profile = scan_profile(reader, ProfileRequest(SamplingPlan(), ROW_COUNT))[()]
    return thin_rows(profile.rows, sampler.build_exact_plan(profile), profile.counts.rows), profile.counts


def assert_same_rows(actual, expected):
    for name in ("keys", "values", "weights", "counts"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
    for label, column in expected.texts.items():
        for name in ("lengths", "texts", "amounts"):
            np.testing.assert_array_equal(getattr(actual.texts[label], name), getattr(column, name))


@pytest.mark.parametrize(("column", "settings"), CASES.values(), ids=CASES)
def test_the_sample_is_independent_of_threads_row_order_parts_and_pilot(workspace, column, settings):
    create_table(workspace, column)
    create_table(workspace, column, "sorted", order="x", part_count=3)
    workspace.execute_statements("CREATE VIEW unsized AS SELECT * FROM data")
    expected, counts = compute_expected_sample(*open_reader(workspace, **settings))
    assert expected.weights.sum() == pytest.approx(counts.weight, rel=0.2)
    assert min(counts.distinct, SAMPLE_SIZE / 3) <= len(expected.rows) < 1.5 * SAMPLE_SIZE

    for table, thread_count in (("data", 1), ("sorted", 3), ("unsized", 2)):
        reader, sampler = open_reader(workspace, table, thread_count, **settings)
        if table == "unsized":
            reader = replace(reader, source=reader.source.replace(size=0))
        sample = draw_sample(reader, sampler)
        assert_same_rows(sample.rows, expected.rows)
        np.testing.assert_allclose(sample.weights, expected.weights, rtol=1e-9)
        assert sample.is_complete == expected.is_complete


def test_a_frequent_row_is_sampled_although_the_pilot_suggests_few_distinct_rows(workspace):
    create_table(workspace, f"multiIf(id % 3750 BETWEEN 500 AND 3250, id % 5, id < 400, 2.1 + id % 8 / 99, {UNIFORM})")
    rows = draw_sample(*open_reader(workspace)).rows
    assert (rows.counts >= FREQUENT_SHARE * ROW_COUNT).sum() == 5 + 8


@pytest.mark.parametrize(("case", "is_repeated"), [("weights", False), ("variance in the pilot only", True)])
def test_only_a_misleading_pilot_costs_a_second_scan(workspace, caplog, case, is_repeated):
    column, settings = CASES[case]
    create_table(workspace, column)
    with caplog.at_level(logging.INFO):
        draw_sample(*open_reader(workspace, **settings))
    assert ("second scan" in caplog.text) == is_repeated


def test_shards_give_the_sample_of_one_server(sharded):
    column = f"if(id % 5 = 0, 0, {UNIFORM})"
    create_table(sharded, column, "whole")
    for index, node in enumerate(sharded.nodes):
        create_table(node, column, "data_local", part_count=len(sharded.nodes))
        for partition in set(range(len(sharded.nodes))) - {index}:
            node.execute_statements(f"ALTER TABLE data_local DROP PARTITION {partition}")
    sharded.create_distributed_table()
    features = ["x", Feature(expression="['a', toString(id % 2)]"), Feature(expression="[toFloat32(x), 1]")]
    expected, _ = compute_expected_sample(*open_reader(sharded, "whole", features=features))
    assert_same_rows(draw_sample(*open_reader(sharded, features=features)).rows, expected.rows)


@pytest.mark.parametrize("missing", ["skip", "fill"])
def test_profiles_by_key_merge_into_the_profile_of_all_rows(workspace, missing):
    create_table(workspace, f"if(id % 7 = 0, NULL, 1e6 + {UNIFORM} + id % 3)")
    features = ["x", Feature(expression="[toFloat32(id % 11), 1]"), Feature(expression="toString(id % 5)")]
    reader, sampler = open_reader(workspace, features=features, weight="w", missing=missing)
    plan = sampler.build_provisional_plan(*reader.read_pilot())
    request = ProfileRequest(plan, ROW_COUNT, plan.center, needs_extremes=missing == "skip")
    whole = scan_profile(reader, request)[()]
    parts = scan_profile(reader, request, ["id % 3", "id % 7 = 0"])
    merged = reduce(TableProfile.merge, parts.values())

    assert len(parts) == 6
    assert merged.counts.distinct >= whole.counts.distinct
    assert merged.counts.replace(distinct=0) == whole.counts.replace(distinct=0)
    assert (merged.skip_causes, merged.array_lengths) == (whole.skip_causes, whole.array_lengths)
    assert merged.key_counts == whole.key_counts
    np.testing.assert_array_equal(merged.extremes, whole.extremes)
    assert_same_rows(merged.rows, whole.rows.deduplicate())
    values, weights = np.array(workspace.query_rows("SELECT assumeNotNull(x), w FROM data WHERE x IS NOT NULL")).T
    mean = np.average(values, weights=weights)
    for moments in (whole.moments, merged.moments):
        assert moments.mean[0] == pytest.approx(mean, rel=1e-12)
        assert moments.variance[0] == pytest.approx(np.average((values - mean) ** 2, weights=weights), rel=1e-8)
        assert moments.variance[2] == 0
    np.testing.assert_allclose(merged.moments.variance, whole.moments.variance, rtol=1e-8)
