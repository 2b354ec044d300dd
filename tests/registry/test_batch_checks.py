"""A broken batch is kept back, and ordinary change is not."""

import shlex
from datetime import UTC, datetime

import pytest

from airflow_kmeans import Execution, Feature, Refresh, Registry, Window, fit
from benchmarks.recurring import KNOWN_FAULTS, LATER_FAULTS, simulate_daily_runs
from tests.support.command import run_fit

NAMES = {0: "home", 1: "north", 2: "east"}
GOOD = {"x": "[0, 20, 0][n % 3 + 1] + sin(n)", "y": "[0, 0, 20][n % 3 + 1] + cos(n * n)", "kind": "char(97 + n % 3)"}


def load_rows(workspace, rows=900, n="number", **changes):
    columns = ", ".join(f"{value} AS {column}" for column, value in (GOOD | changes).items())
    workspace.execute_statements(
        "CREATE OR REPLACE TABLE data ORDER BY tuple() AS "
        f"SELECT number AS id, toDate('2024-01-01') + id % 30 AS day, {columns} "
        f"FROM (SELECT number, {n} AS n FROM numbers({rows}))"
    )


def build_nullable_sql(share):
    return f"if(n % 100 < {share}, NULL, {GOOD['x']})"


BROKEN = {
    "few rows": ({"rows": 18}, {}, "there are 18 where about 900 were expected"),
    "one category": ({"kind": "'a'"}, {}, "'kind' varied, and now has one value"),
    "mostly filled": ({"x": build_nullable_sql(70)}, {"missing": "fill"}, "70% of them have a missing 'x'"),
    "a third NULL": ({"x": build_nullable_sql(33)}, {}, "33% of them have a missing 'x'"),
    "renamed categories": ({"kind": "char(65 + n % 3)"}, {}, "'kind' has other values in 100%"),
    "Fahrenheit": ({"x": f"({GOOD['x']}) * 1.8 + 32"}, {}, "'x' has shifted"),
    "a sentinel": ({"x": f"if(n % 10 = 0, -9999, {GOOD['x']})"}, {}, "'x' is -9,999 in 10%"),
    "one cluster": ({"n": "number * 3"}, {"features": ["x", "y"]}, "2 of the 3 published clusters get almost none"),
    "junk": ({"x": "n % 21", "y": "n % 19"}, {"features": ["x", "y"]}, "times as much under the published"),
    "tens, logged": (
        {"x": f"({GOOD['x']}) / 10"},
        {"features": [Feature(column="x", log=True), "y"]},
        "as in other units",
    ),
}


@pytest.mark.parametrize(("damage", "settings", "reason"), BROKEN.values(), ids=BROKEN)
def test_a_broken_batch_is_kept_back_and_retires_no_id_or_name(workspace, caplog, damage, settings, reason):
    registry, settings = Registry(workspace.client), {"features": ["x", "y", "kind"], "k": 3} | settings
    load_rows(workspace)
    workspace.fit_model(**settings)
    registry.name_clusters("model", NAMES)
    load_rows(workspace, **damage)
    broken = workspace.fit_model(**settings)

    assert not broken.published
    assert broken.is_rejected
    assert registry.load("model", 2).is_rejected
    assert reason in broken.kept_back
    assert broken.kept_back in caplog.text
    assert registry.load("model", 2).kept_back == broken.kept_back
    assert [one.kept_back for one in registry.versions("model")] == [None, broken.kept_back]
    assert [one.version for one in registry.kept_back()] == [2]
    load_rows(workspace, 1000)
    good = workspace.fit_model(**settings)
    assert (good.published, good.cluster_ids, good.names) == (True, [0, 1, 2], NAMES)
    assert registry.kept_back() == []


ORDINARY = {
    "a quiet season": {"rows": 240},
    "growth": {"rows": 6000, "x": f"({GOOD['x']}) * 1.3"},
    "one huge outlier": {"x": f"if(n = 7, 1e6, {GOOD['x']})"},
    "a new, far cluster": {"x": f"if(n % 5 < 2, 5000 + sin(n), {GOOD['x']})"},
    "some missing": {"x": build_nullable_sql(15)},
}


@pytest.mark.parametrize("change", ORDINARY.values(), ids=ORDINARY)
def test_ordinary_change_is_published_and_so_is_the_way_back(workspace, change):
    for changes in ({}, change, {"rows": 2000}):
        load_rows(workspace, **changes)
        assert workspace.fit_model(["x", "y"], k=4).kept_back is None


def test_a_lasting_change_is_kept_back_until_the_command_in_the_reason_accepts_it(workspace):
    name, registry = "-it's", Registry(workspace.client)
    load_rows(workspace)
    workspace.fit_model(["x", "y"], k=3, name=name)
    load_rows(workspace, 30)
    *_, kept = (workspace.fit_model(["x", "y"], k=3, name=name) for _ in range(2))
    command = shlex.split(kept.kept_back.partition("anyway: ")[2])
    assert command == ["airflow-kmeans", "publish", "--database", workspace.database, "--", name, "3"]

    assert not registry.publish(name, 3).is_rejected
    assert not registry.load(name).is_rejected
    assert workspace.fit_model(["x", "y"], k=3, name=name).published


@pytest.mark.parametrize(
    "change", [{"x": f"-({GOOD['x']})"}, {"x": GOOD["y"], "y": GOOD["x"]}], ids=["flipped sign", "swapped columns"]
)
def test_ids_and_names_return_after_a_fault_that_resembles_a_real_change(workspace, change):
    load_rows(workspace)
    first = workspace.fit_model(["x", "y"], k=3)
    labels = workspace.predict_clusters(first)
    Registry(workspace.client).name_clusters("model", NAMES)
    for changes in (change, {}):
        load_rows(workspace, **changes)
        model = workspace.fit_model(["x", "y"], k=3)
    assert (model.published, model.names) == (True, NAMES)
    assert workspace.predict_clusters(model) == labels


def test_junk_is_rejected_whatever_the_text_of_its_source_and_filter(workspace):
    load_rows(workspace, x=f"({GOOD['x']}) * if(n < 450, 1, 100)")
    workspace.fit_model(["x", "y"], k=3, where="id < 450")
    junk_settings = {"k": 3, "source": "data", "where": "id >= 450"}
    assert workspace.fit_model(["x", "y"], **junk_settings).is_rejected
    assert workspace.fit_model(["x", "y"], **junk_settings, refresh=Refresh(publish="always")).published


@pytest.mark.parametrize(
    ("day_sql", "read"), [("day", "in_place"), ("toNullable(toDateTime64(day, 3, 'UTC') + 3600)", "snapshot")]
)
def test_the_broken_days_of_a_long_window_are_named(workspace, day_sql, read):
    window = Window(column="time", lookback="30 days")
    spec = workspace.build_spec(["x", "y"], k=3, window=window, execution=Execution(read=read))

    def fit_window(where=None, x=GOOD["x"]):
        load_rows(workspace, 1800, n="intDiv(number, 30)", x=x, time=day_sql)
        return fit(workspace.client, spec.replace(where=where), until=datetime(2024, 1, 31, tzinfo=UTC))

    assert fit_window().published
    assert "on 2024-01-30, as in other units" in fit_window(x=f"({GOOD['x']}) * if(id % 30 = 29, 60, 1)").kept_back
    reason = fit_window("id % 30 NOT BETWEEN 10 AND 19").kept_back
    assert "10 of 30 days have no usable rows: 2024-01-11 to 2024-01-20" in reason
    assert fit_window().published


def test_an_earlier_date_is_stored_and_not_published_without_a_window(workspace):
    load_rows(workspace)
    spec = workspace.build_spec(["x", "y"], k=3)
    october, august = datetime(2011, 10, 23, tzinfo=UTC), datetime(2011, 8, 7, tzinfo=UTC)
    models = [fit(workspace.client, spec, until=until) for until in (october, august, None, august)]
    assert [model.published for model in models] == [True, False, True, False]
    backfill = Registry(workspace.client).load("model", 2)
    assert (backfill.data_date, backfill.is_rejected) == (august, False)


def test_a_join_that_shifts_the_ids_is_rejected_and_another_k_is_not(workspace):
    settings = {"features": ["x", "y"], "k": 3, "id_column": "id"}
    load_rows(workspace)
    workspace.fit_model(**settings)
    load_rows(workspace, n="number + 1")
    assert "100.0% of the ids change cluster" in workspace.fit_model(**settings).kept_back
    load_rows(workspace)
    assert workspace.fit_model(**settings | {"k": 6, "refresh": Refresh(max_moved_share=0.05)}).published


def test_a_rollback_holds_until_the_rows_change_even_after_pruning(workspace):
    registry = Registry(workspace.client)
    for row_count in (900, 1200):
        load_rows(workspace, row_count)
        workspace.fit_model(["x", "y"], k=3)
    registry.roll_back("model")
    for _ in range(2):
        held = workspace.fit_model(["x", "y"], k=3)
        assert "was rolled back" in held.kept_back
        assert not held.is_rejected
        registry.prune("model", keep=1)
    load_rows(workspace, 1300)
    assert workspace.fit_model(["x", "y"], k=3).published


def test_the_command_exits_with_1_for_a_rejection_only(workspace):
    def run_command(*arguments):
        return run_fit(workspace, f"{workspace.database}.data", "--features", "x,y", "-k", 3, *arguments)

    load_rows(workspace)
    assert run_command("--until", "2024-02-01").code == 0
    load_rows(workspace, 30)
    rejected = run_command()
    assert rejected.code == 1
    assert "rejected: version 2 of 'data'" in rejected.err
    assert run_command("--on-rejection", "warn").code == 0
    assert run_command("--until", "2024-01-01").code == 0


def test_simulated_daily_runs_publish_only_the_sound_batches_and_keep_their_names(workspace):
    faults = KNOWN_FAULTS | LATER_FAULTS
    outcome = simulate_daily_runs(workspace.client, workspace.database, faults, day_count=23, fault_interval=2)
    assert (outcome.broken_runs.total(), outcome.broken_published.total()) == (11, 0)
    assert (outcome.sound_runs, outcome.rejection_reasons) == (12, [])
    assert (outcome.misnamed_runs, outcome.unnamed_runs, outcome.final_k) == (0, 0, 5)


def test_a_broken_batch_retires_no_id_while_nothing_is_published(workspace):
    for changes in ({}, {"x": f"({GOOD['x']}) * 100"}, {}):
        load_rows(workspace, **changes)
        model = workspace.fit_model(["x", "y"], k=3, scaling="none", refresh=Refresh(publish="never"))
    assert model.cluster_ids == [0, 1, 2]
