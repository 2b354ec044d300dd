"""A table of daily events in three segments, and a run that reuses nothing to compare with."""

from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import numpy as np

from airflow_kmeans import Window, fit
from airflow_kmeans.pipeline import incremental

FIRST_DAY = datetime(2024, 1, 1, tzinfo=UTC)
WINDOW = Window(column="ts", lookback="8 days")
COLUMNS = "ts DateTime('UTC'), id UInt64, x Float64, y Float64"
ENGINE = "MergeTree PARTITION BY toYYYYMMDD(ts) ORDER BY id"


def get_time(day_index):
    return FIRST_DAY + timedelta(day_index)


def get_partition_id(day_index):
    return f"{get_time(day_index):%Y%m%d}"


def build_events_sql(first_day, day_count=1, *, rows_per_day=300, seed=0):
    """Return a query for `ts`, `id`, `x` and `y`. Another `seed` gives as many rows with other ids and values."""

    def build_noise_sql(salt):
        return f"(cityHash64(id, {salt}) % 1000003 + cityHash64({salt}, id) % 1000003) / 1000003"

    return (
        f"SELECT toDateTime('{FIRST_DAY:%F}', 'UTC') + intDiv(number * 86400, {rows_per_day}) AS ts, "
        f"number + {seed * 10**9} AS id, cityHash64(id) % 3 * 8 + {build_noise_sql(1)} AS x, "
        f"cityHash64(id) % 3 % 2 * 8 + {build_noise_sql(2)} AS y "
        f"FROM numbers({first_day * rows_per_day}, {day_count * rows_per_day})"
    )


def insert_events(workspace, first_day, day_count=1, table="data", **options):
    query = build_events_sql(first_day, day_count, **options)
    workspace.execute_statements(f"INSERT INTO {table} (ts, id, x, y) {query}")


def create_events(workspace, day_count=12, table="data", columns=COLUMNS, engine=ENGINE, **options):
    workspace.create_table(columns, "", table, engine)
    insert_events(workspace, 0, day_count, table, **options)


def build_spec(workspace, features=("x", "y"), **settings):
    return workspace.build_spec(list(features), **{"k": 3, "window": WINDOW} | settings)


def fit_until(workspace, spec, day_index):
    return fit(workspace.client, spec, until=get_time(day_index))


def fit_without_reuse(workspace, spec, day_index):
    """Fit `spec` under another name, as if its source were too small for any reuse."""
    with patch.object(incremental, "MAX_ROWS_WITHOUT_REUSE", float("inf")):
        return fit_until(workspace, spec.replace(name="reference"), day_index)


def fit_and_compare(workspace, spec, day_index):
    """Return the next version of `spec`, after checking it against that of a name that never reuses a partition."""
    model, expected = fit_until(workspace, spec, day_index), fit_without_reuse(workspace, spec, day_index)
    for field in ("sizes", "rows", "skipped_rows", "fingerprint", "rows_changed", "clusters_kept", "published"):
        assert getattr(model, field) == getattr(expected, field), (field, model.partition_reuse)
    np.testing.assert_allclose(model.costs, expected.costs, rtol=1e-9)
    np.testing.assert_allclose(model.weights, expected.weights, rtol=1e-9)
    assert model.batch.days == expected.batch.days
    return model
